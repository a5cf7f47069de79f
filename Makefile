PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable

# Compiling all of the libraries takes minutes, so Python must keep what it compiles of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test bench

install: .venv/installed
	$(BIN)/python -c "import raybatch.cli, raybatch.pipeline.run, raybatch.engine.engine"

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@

demo: install
	$(BIN)/raybatch run jobs/demo.yaml

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# `make bench DATA=DIR` times the command on real corpora. Without DATA it times the engine on
# random weights.
bench: install
	$(INSTALL) '.[bench]'
	$(BIN)/python -m benchmarks.race $(if $(DATA),--data '$(DATA)',--random) $(OPTIONS)
