PYTHON ?= python3
BIN := .venv/bin

# These name a PyTorch: see tools/install.py.
export TORCH TORCH_INDEX

.PHONY: run test test-all lint named

run: .venv/.runnable
	$(BIN)/solvent find

test: .venv/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 16

test-all: .venv/.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 16 --thorough

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Running needs none of the tests' model libraries, which may have no release for the user's PyTorch.
.venv/.runnable: EXTRAS := plot,cluster
.venv/.installed: EXTRAS := dev
.venv/.runnable .venv/.installed: pyproject.toml constraints.txt $(if $(TORCH)$(TORCH_INDEX),named)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Solvent needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) tools/install.py $(EXTRAS)
	touch .venv/.runnable $@
