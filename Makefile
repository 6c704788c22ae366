PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-interop bench clean

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-interop: .venv/.interop
	$(BIN)/pytest -q -n 2 -m interop

# `make bench ONLY=local` runs one group. The peers pin versions of their own, so they live apart.
bench: .venv-bench/.bench
	.venv-bench/bin/python -m benchmarks $(ONLY)

clean:
	rm -rf .venv .venv-bench .tools

.venv/.%: requirements/%.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r $<
	touch $@

.venv-bench/.bench: requirements/bench.txt pyproject.toml
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -r $<
	touch $@
