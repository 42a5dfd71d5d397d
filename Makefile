# Every target does its own set-up, in .venv. Without make, see the README for the pip route.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: setup demo test lint

setup: .venv/installed

.venv/installed: pyproject.toml
	test -f .venv/pyvenv.cfg || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "$(TORCH)" --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	$(BIN)/petgan demo -o petgan-demo --overwrite

test: setup
	$(BIN)/python -m pytest -q

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
