PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := pip install --quiet --disable-pip-version-check
PARALLEL := --numprocesses auto --dist worksteal

.PHONY: demo test test-docker lint test-exhaustive chaos bench bench-flink

demo: .venv/installed
	$(BIN)/systest -t tests/systests

test: lint
	$(BIN)/pytest $(PARALLEL)

test-docker: .venv/installed
	$(BIN)/pytest tests/docker --verbose -rs -k "$(K)"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-exhaustive: .venv/installed
	$(BIN)/pytest $(PARALLEL) --hypothesis-profile exhaustive --timeout 0 -m hypothesis

chaos: .venv/installed
	$(BIN)/systest --chaos --rounds 300 $(ARGS)

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-flink: .venv/installed .venv-flink/installed
	FLINK_PYTHON=.venv-flink/bin/python $(BIN)/python -m benchmarks flink $(ARGS)

# Some of Flink's dependencies are published only as source, so the large ones are listed.
.venv-flink/installed:
	$(PYTHON) -m venv .venv-flink
	.venv-flink/bin/$(PIP_INSTALL) --only-binary apache-beam,grpcio,numpy,pandas,pyarrow apache-flink==2.3.0
	touch $@

# With --only-binary, a missing wheel is an immediate error instead of a long, silent compilation.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/$(PIP_INSTALL) --only-binary :all: --constraint constraints.txt --editable '.[dev]'
	touch $@
