PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

CUDA ?= cuda13

.PHONY: demo test lint benchmark gpu

demo: $(VENV)/has-core
	$(BIN)/python -m contract

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

# On a GPU machine: does a kernel launch, then all tests on the CPU and on the GPU, then the times.
gpu: $(VENV)/has-test
	$(BIN)/python -m pip install --quiet "jax[$(CUDA)]"
	JAX_PLATFORMS=cuda $(BIN)/python -c "from contract.kernels.gpu import probe; probe.main()"
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest -n auto --maxprocesses 4
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -n auto --maxprocesses 4
	$(BIN)/python -m benchmarks gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One stamp for each group of optional dependencies.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
