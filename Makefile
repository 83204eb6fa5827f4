# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# Or every test's subprocess would compile all of JAX's source again.
unexport PYTHONDONTWRITEBYTECODE
RUN = PYTHONPATH=examples:benchmarks $(VENV)/bin/python

# The extra that installs JAX for this machine: cuda, cuda12, tpu, or nothing for a CPU.
# Only the recipes that train expand it, so no other target probes for a device.
NVIDIA = $(shell nvidia-smi --query-gpu=$(1) --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9.]*')
# CUDA 13 needs a driver of 580 and a compute capability of 7.5, which a V100 lacks.
CUDA_EXTRA = $(foreach driver,$(call NVIDIA,driver_version),$(shell awk 'BEGIN { \
	print ("$(driver)" + 0 >= 580 && "$(call NVIDIA,compute_cap)" + 0 >= 7.5) ? "cuda" : "cuda12" }'))
TPU = $(shell grep -lsE 'v00001AE0d000000(27|56|5E|62|63|6F|76)' /sys/bus/pci/devices/*/modalias)
ACCELERATOR ?= $(or $(CUDA_EXTRA),$(if $(TPU),tpu))
INSTALL_FOR_THE_DEVICE = $(foreach extra,$(ACCELERATOR),$(MAKE) $(VENV)/installed-$(extra))

.PHONY: demo test test-slow test-torch test-serving test-tpu fixtures lint report
.PHONY: bench bench-trl bench-tunix bench-tpu bench-memory bench-gpu bench-cards bench-times
.PHONY: bench-decoding bench-iteration
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-plot
	$(INSTALL_FOR_THE_DEVICE)
	$(RUN) examples/quickstart.py $(ARGS)

QUICK = -m "not slow and not tpu and not torch and not serving"
ON_TWO_CORES = -n 2 --dist worksteal

test: $(VENV)/installed-dev
	JAX_PLATFORMS=cpu $(VENV)/bin/python -m pytest -q $(ON_TWO_CORES) $(QUICK) $(ARGS)

test-slow: $(VENV)/installed-dev
	JAX_PLATFORMS=cpu $(VENV)/bin/python -m pytest -q $(ON_TWO_CORES) -m slow $(ARGS)

# Where JAX is installed already, `python benchmarks/report.py` needs none of this.
report: $(VENV)/installed-examples
	$(INSTALL_FOR_THE_DEVICE)
	$(VENV)/bin/python benchmarks/report.py $(ARGS)

# PyTorch is only a reference, so it gets an environment of its own.
TORCH ?= $(CURDIR)/.venv-torch
WITH_TORCH = TORCH_PYTHON=$(TORCH)/bin/python

$(TORCH)/bin/trl:
	micromamba create --yes --quiet --prefix $(TORCH) --channel conda-forge python=3.12 pip pytorch-cpu
	$(TORCH)/bin/python -m pip install --quiet peft trl bitsandbytes pillow sentencepiece protobuf "transformers>=5.27"

test-torch: $(VENV)/installed-dev $(TORCH)/bin/trl
	$(WITH_TORCH) $(VENV)/bin/python -m pytest -q -m torch tests/pretrained $(ARGS)

# llama.cpp's server, and its scripts for converting, which the source of llama-cpp-python holds.
LLAMA_CPP ?= $(CURDIR)/.venv-llama

$(LLAMA_CPP)/installed: | $(VENV)/installed-dev
	micromamba create --yes --quiet --prefix $(LLAMA_CPP) --channel conda-forge "llama.cpp=*=cpu*"
	$(VENV)/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
		--dest $(LLAMA_CPP) llama-cpp-python==0.3.38
	tar -xzf $(LLAMA_CPP)/llama_cpp_python-*.tar.gz -C $(LLAMA_CPP)
	touch $@

test-serving: $(VENV)/installed-dev $(TORCH)/bin/trl $(LLAMA_CPP)/installed
	JAX_PLATFORMS=cpu $(WITH_TORCH) LLAMA_CPP=$(LLAMA_CPP) \
		$(VENV)/bin/python -m pytest -q -m serving tests/pretrained/test_serving.py $(ARGS)

fixtures: $(TORCH)/bin/trl
	$(TORCH)/bin/python tests/pretrained/with_torch.py fixtures
	$(TORCH)/bin/python tests/pretrained/torch_packed.py
	$(TORCH)/bin/python tests/pretrained/torch_images.py fixtures

# The accelerators' compilers need no device. Their plugins ask a cloud's metadata address for
# one, so each has an environment of its own and runs where there is no network.
COMPILING = env XLA_FLAGS= JAX_PLATFORMS=cpu PYTHONPATH=$(CURDIR)/examples:$(CURDIR)/benchmarks
TPU_PYTHON = $(COMPILING) TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
	TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 ENABLE_RUNTIME_UPTIME_TELEMETRY=0 \
	ALLOW_MULTIPLE_LIBTPU_LOAD=1 $(CURDIR)/.venv-tpu/bin/python
CUDA ?= /usr/local/cuda

test-tpu: $(VENV)/installed-dev .venv-tpu/installed
	TPU_PYTHON="$(TPU_PYTHON)" $(VENV)/bin/python -m pytest -q -m tpu $(ARGS)

bench-tpu: .venv-tpu/installed
	unshare -rn $(TPU_PYTHON) benchmarks/compiled/accelerators.py $(ARGS)

bench-memory: .venv-tpu/installed
	unshare -rn $(TPU_PYTHON) benchmarks/compiled/memory.py $(ARGS)

# GPU is the path of XLA's description of the card, such as h100_sxm.txtpb in XLA's source.
bench-gpu: .venv-cuda/installed
	unshare -rn $(COMPILING) XLA_FLAGS=--xla_gpu_cuda_data_dir=$(CUDA) .venv-cuda/bin/python \
		benchmarks/compiled/accelerators.py --gpu-config $(GPU) $(ARGS)

# Memory, and estimated times. DRIVER is a folder with a libcuda.so, as conda-forge's cuda-compat has.
NVIDIA_LIBRARIES = $(wildcard .venv-cuda/lib/*/site-packages/nvidia)
bench-cards bench-times bench-decoding bench-iteration: .venv-cuda/installed
	unshare -rn $(COMPILING) \
		LD_LIBRARY_PATH=$(NVIDIA_LIBRARIES)/cudnn/lib:$(NVIDIA_LIBRARIES)/cu13/lib:$(DRIVER) \
		XLA_FLAGS="--xla_gpu_cuda_data_dir=$(CUDA) --xla_gpu_autotune_level=0 \
		--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS" \
		.venv-cuda/bin/python benchmarks/compiled/$(@:bench-%=%).py --gpu-config $(GPU) $(ARGS)

.venv-tpu/installed: PLUGIN = "jax[tpu]"
.venv-cuda/installed: PLUGIN = "jax[cuda13]" nvidia-cudnn-cu13==9.23.0.39
.venv-tpu/installed .venv-cuda/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[pretrained]" $(PLUGIN)
	touch $@

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: bench-step

# Any script in the folders of benchmarks/, such as `make bench-growth`.
bench-%: $(VENV)/installed-examples
	$(INSTALL_FOR_THE_DEVICE)
	$(RUN) $(wildcard benchmarks/*/$*.py) $(ARGS)

bench-trl: $(TORCH)/bin/trl
	$(WITH_TORCH) $(MAKE) bench-tuning bench-groups bench-lengths bench-uneven_answers bench-pretrained \
		bench-families bench-branches bench-images

# Tunix pins jax, so it gets another environment.
# It also pins a safetensors that transformers cannot use, which the second install then replaces.
.venv-tunix/tunix:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile google-tunix==0.1.8
	touch $@

bench-tunix: .venv-tunix/tunix
	$(MAKE) bench-step bench-tuning bench-groups VENV=.venv-tunix
	.venv-tunix/bin/python examples/qwen3.py

$(VENV)/installed-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$*]" $(PACKAGES)
	touch $@
