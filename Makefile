# Each target sets up what it needs, in .venv. It takes Python 3.11 or later; set PYTHON to choose one.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/base.installed
	$(BIN)/paramhub demo

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m compileall -q src # the tests start many processes
	$(BIN)/pytest -n 2 --dist worksteal

bench: .venv/dev.installed
	$(BIN)/python benchmarks/peers/compare.py
	$(BIN)/python benchmarks/costs.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/base.installed
