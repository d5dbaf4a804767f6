PYTHON ?= python3
SUITE ?= mock
OUT ?= out/demo
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/installed
	$(BIN)/cluster-infer demo --suite "$(SUITE)" --out "$(OUT)"

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers (PyTorch, GPyTorch, sbi and Pylians) are large, so only this target installs them.
benchmarks: .venv/installed
	$(BIN)/pip install --quiet --editable ".[benchmarks]"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@
