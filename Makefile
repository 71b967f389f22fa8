# Both targets share one environment, so PyTorch is downloaded once.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin

.PHONY: demo test reference

demo: .venv/installed
	$(BIN)/python -m subspace_fl.transport.launcher $(ARGS)

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -rs $(ARGS)

reference: .venv/installed
	$(BIN)/python -m subspace_fl.config.reference

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
