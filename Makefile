# Each target sets up what it needs, in .venv. It takes Python 3.11 or later; set PYTHON to choose one.
PYTHON ?= python3
BIN := .venv/bin
# Bytecode is written on first use: compiling all of torch, Ray and Spark at install takes a minute more.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs unit bench

demo: .venv/base.installed
	$(BIN)/paramhub demo

# mypy uses one core, so it runs beside the tests.
test: .venv/dev.installed
	$(MAKE) --no-print-directory --jobs 2 --keep-going unit lint docs

test-all: test
	$(BIN)/pytest -n 3 -m slow

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Ruff formats the signatures.
docs: .venv/dev.installed
	NO_MKDOCS_2_WARNING=1 PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/mkdocs build --strict

# The first import writes torch's bytecode, which each of pytest's processes would otherwise compile.
unit: .venv/dev.installed
	$(BIN)/python -c "import paramhub.torch"
	$(BIN)/pytest -n 3 --dist worksteal -m "not slow"

bench: .venv/dev.installed
	$(BIN)/python benchmarks/peers/compare.py
	$(BIN)/python benchmarks/costs.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[demo]"
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/pip install --quiet --no-compile --no-deps torchrec==1.8.0
	touch $@ .venv/base.installed
