PYTHON ?= python3
BIN := .venv/bin

# Python then compiles only the modules that are used. That pays unless it is told not to keep them.
LAZILY := $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)

.PHONY: run test test-all lint

run: .venv/.installed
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

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Solvent needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(LAZILY) --constraint constraints.txt --editable '.[dev,triton]'
	touch $@
