# Each target installs what it needs into a virtual environment. With a GPU: make test JAX='jax[cuda13]'
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
JAX_VERSION = $$($(BIN)/python -c 'from importlib.metadata import version; print(version("jax"))')

.PHONY: demo test bench lint docs gpu-check

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# Many tests start a process, which would compile the source again wherever Python keeps no bytecode.
test: $(VENV)/installed-test
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

# It installs nothing: $(PYTHON) must have JAX for CUDA and the extra `test`.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable . '$(JAX)'
	touch $@

# The CUDA plugin holds XLA's GPU compiler and runtime, which some tests use without a GPU. It may come out
# later than JAX, as JAX's libraries may, and none must hold JAX back.
$(VENV)/installed-test: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[test]' '$(JAX)'
	$(INSTALL) "jax[cuda13-local]==$(JAX_VERSION)" 2>/dev/null || \
		echo "No CUDA plugin could be installed for jax $(JAX_VERSION), so the tests that need it will be skipped."
	$(INSTALL) blackjax tinygp "jax==$(JAX_VERSION)" || echo "Their tests will be skipped."
	touch $@

$(VENV)/installed-bench: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[bench]' '$(JAX)'
	$(INSTALL) --editable '.[libraries]' "jax==$(JAX_VERSION)" || echo "The benchmark will leave these libraries out."
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[$*]' '$(JAX)'
	touch $@
