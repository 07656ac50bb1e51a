PYTHON ?= python3
BIN := .venv/bin
PLAIN := .venv/.plain
READY := .venv/.installed
# The variable lets pyenv find it, and means nothing elsewhere.
NEWEST_PYTHON ?= PYENV_VERSION=3.13 python3.13
NEWEST := .venv/newest
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: run test test-long test-newest lint docs notebooks install bytecode

run: $(PLAIN)
	$(BIN)/purerl train dqn-cartpole-per

test: bytecode
	$(PYTEST) -m "not long"

test-long: bytecode
	$(PYTEST) -m long

test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/pytest -q -n 2 --dist worksteal -m "not long" \
		tests/accel tests/test_returns.py tests/test_losses.py tests/store/test_normalizers.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build

notebooks: $(READY)
	$(BIN)/python notebooks/refresh.py

install: $(READY)

# The tests start hundreds of processes, and where Python may write no bytecode, each would compile.
bytecode: $(READY)
	$(BIN)/python -m compileall -q purerl

$(PLAIN): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(READY): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev,brax,bullet,craftax,dask,data,gymnax,jaxmarl,jumanji,onnx,pettingzoo,playground,tune,wandb]"
	touch $@ $(PLAIN)

$(NEWEST)/.installed: pyproject.toml | $(BIN)/pip
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --editable . pytest pytest-xdist hypothesis
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"purerl needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
