# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# Or every test's subprocess would compile all of JAX's source again.
unexport PYTHONDONTWRITEBYTECODE
RUN = PYTHONPATH=examples $(VENV)/bin/python

.PHONY: demo test test-slow test-tpu lint bench bench-tunix bench-tpu bench-memory bench-gpu
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-plot
	$(RUN) examples/quickstart.py $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -q -n 2 -m "not slow and not tpu" $(ARGS)

test-slow: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -q -n 2 -m slow $(ARGS)

# The accelerators' compilers need no device. Their plugins ask a cloud's metadata address for
# one, so each has an environment of its own and runs where there is no network.
COMPILING = env XLA_FLAGS= JAX_PLATFORMS=cpu PYTHONPATH=$(CURDIR)/examples
TPU_PYTHON = $(COMPILING) TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
	TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 ENABLE_RUNTIME_UPTIME_TELEMETRY=0 \
	ALLOW_MULTIPLE_LIBTPU_LOAD=1 $(CURDIR)/.venv-tpu/bin/python
CUDA ?= /usr/local/cuda

test-tpu: $(VENV)/installed-dev .venv-tpu/installed
	TPU_PYTHON="$(TPU_PYTHON)" $(VENV)/bin/python -m pytest -q -m tpu $(ARGS)

bench-tpu: .venv-tpu/installed
	unshare -rn $(TPU_PYTHON) benchmarks/accelerators.py $(ARGS)

bench-memory: .venv-tpu/installed
	unshare -rn $(TPU_PYTHON) benchmarks/memory.py $(ARGS)

# GPU is the path of XLA's description of the card, such as h100_sxm.txtpb in XLA's source.
bench-gpu: .venv-cuda/installed
	unshare -rn $(COMPILING) XLA_FLAGS=--xla_gpu_cuda_data_dir=$(CUDA) .venv-cuda/bin/python \
		benchmarks/accelerators.py --gpu-config $(GPU) $(ARGS)

.venv-tpu/installed: PLUGIN = "jax[tpu]"
.venv-cuda/installed: PLUGIN = jax-cuda13-plugin jax-cuda13-pjrt
.venv-tpu/installed .venv-cuda/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable . safetensors $(PLUGIN)
	touch $@

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/installed-examples
	$(RUN) benchmarks/speed.py $(ARGS)
	$(RUN) benchmarks/growth.py 100 1000 --rounds 3

# Any other script in benchmarks/, such as `make bench-growth`.
bench-%: $(VENV)/installed-examples
	$(RUN) benchmarks/$*.py $(ARGS)

# Tunix pins jax, so it gets another environment.
bench-tunix:
	$(MAKE) bench-speed bench-post_training VENV=.venv-tunix PACKAGES=google-tunix==0.1.8
	.venv-tunix/bin/python examples/qwen3.py

$(VENV)/installed-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[$*]" $(PACKAGES)
	touch $@
