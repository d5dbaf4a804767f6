PYTHON ?= python3
SUITE ?= mock
OUT ?= out/demo
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/cluster-infer demo --suite "$(SUITE)" --out "$(OUT)"

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@
