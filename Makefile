PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test lint install

run: $(READY)
	$(BIN)/purerl train dqn-cartpole-per

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"purerl needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev,bullet,dask,gymnax,tune,wandb]"
	touch $@
