PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install

PEERS ?= .venv-peers

.PHONY: demo test test-long quick lint docs bench

demo: $(VENV)/.core
	$(BIN)/parmod train ppo CartPole-v1 --steps 100k --jobdir runs/demo
	$(BIN)/parmod eval runs/demo

# Compiled first, since the tests start many processes, and Python may be set to keep no bytecode.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q parmod tests/support
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder --durations 10

# One at a time, since some of them time how soon a job stops.
test-long: $(VENV)/.dev
	$(BIN)/pytest -m "long or without_xla" --xla --durations 10

quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow and not long"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: $(VENV)/.bench $(PEERS)/.installed
	$(BIN)/python -m benchmarks.speed --peers $(PEERS)/bin/python $(PARTS)

$(PEERS)/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -c constraints.txt -r benchmarks/peers.txt
	touch $@

$(VENV)/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e ".[bench]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt uv

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/.core
