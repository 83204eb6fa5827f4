# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
RUN = PYTHONPATH=examples $(VENV)/bin/python

.PHONY: demo test test-slow lint bench bench-tunix
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-plot
	$(RUN) examples/quickstart.py $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -q -n 2 -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -q -n 2 -m slow $(ARGS)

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
