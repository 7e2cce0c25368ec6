PYTHON ?= python3
BIN := .venv/bin
PYTEST_FLAGS ?= -m "not slow"

.PHONY: demo test lint ui install

demo: install  ## train, attack and certify on the digits
	$(BIN)/robust-transfer run quickstart

ui: install  ## browse and compare the runs
	$(BIN)/robust-transfer ui

test: install
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST_FLAGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[test]"
	touch $@

.venv/dev: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
