PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 4

CUDA ?= cuda13

NOTEBOOKS ?= $(sort $(wildcard notebooks/*.ipynb))
EXECUTE = $(BIN)/jupyter nbconvert --to notebook --execute --ExecutePreprocessor.timeout=300 \
	--ExecutePreprocessor.record_timing=False

.PHONY: demo test test-slow lint lab notebooks store-notebooks benchmark gpu

demo: $(VENV)/has-core
	$(BIN)/python -m contract

test: $(VENV)/has-test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It serves the whole checkout, so that the notebooks' links into docs/ work.
lab: $(VENV)/has-notebooks
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks $(ARGS)

# Each notebook asserts its own results. This leaves the stored outputs as they are.
notebooks: $(VENV)/has-notebooks
	$(EXECUTE) --output-dir build/notebooks $(NOTEBOOKS)

store-notebooks: $(VENV)/has-notebooks
	$(EXECUTE) --inplace $(NOTEBOOKS)

benchmark: $(VENV)/has-peers $(VENV)/has-bayesian
	$(BIN)/python -m benchmarks $(ARGS)

# On a GPU machine: does a kernel launch, then all tests on the CPU and on the GPU, then the times.
gpu: $(VENV)/has-test
	$(BIN)/python -m pip install --quiet "jax[$(CUDA)]"
	JAX_PLATFORMS=cuda $(BIN)/python -c "from contract.backends.cuda import probe; probe.main()"
	JAX_PLATFORMS=cpu $(PYTEST)
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST)
	$(BIN)/python -m benchmarks gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Of pgmpy only the files of its networks are read, so its many dependencies are left out.
$(VENV)/has-bayesian: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bayesian]"
	$(BIN)/python -m pip install --quiet --no-deps "pgmpy==1.1.2"
	touch $@

# One stamp for each group of optional dependencies.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
