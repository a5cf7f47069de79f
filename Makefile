PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable

# Compiling all of the libraries takes minutes, so Python must keep what it compiles of them.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo docs guides lint pytest check test test-cluster bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	$(BIN)/python -c "import raybatch.cli, raybatch.pipeline.run, raybatch.engine.engine"
	touch $@

demo: install
	$(BIN)/raybatch run jobs/demo.yaml

docs: install
	$(BIN)/python -m tools.reference
	$(BIN)/mkdocs build --strict

# `make guides GUIDES_BIN=DIR` tries another installation, whose `raybatch` is in DIR.
GUIDES_BIN ?= $(BIN)
guides: install
	GUIDES_BIN='$(abspath $(GUIDES_BIN))' $(BIN)/pytest tests/manual/test_guides.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

pytest: install
	$(PYTEST) $(SELECT)

# The linters run beside the tests, which leave a core idle whenever they wait for Ray.
check: install
	$(MAKE) --jobs 2 lint pytest SELECT="-m 'not slow'"

test: install
	$(MAKE) --jobs 2 lint pytest

# A job on separate hosts that fail. It needs Linux's namespaces, and SeaweedFS's `weed` on the PATH.
test-cluster: install
	$(BIN)/python -m tests.hosts $(SELECT)

# `make bench DATA=DIR` times the command on real corpora. Without DATA it times the engine on
# random weights.
bench: install $(if $(DATA),.tools/peers/installed)
	$(INSTALL) '.[bench]'
	$(BIN)/python -m benchmarks.race $(if $(DATA),--data '$(DATA)',--random) $(OPTIONS)

.tools/peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv --clear .tools/peers
	.tools/peers/bin/pip install --quiet --no-compile --no-deps --requirement $<
	touch $@
