PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-interop soak bench chart minio fuzz clean

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-interop: .venv/.interop minio
	$(BIN)/pytest -q -n 2 -m interop

# A campaign of faults from several processes, on local disk, two FUSE mounts, a fake GCS and MinIO.
SEED ?= 0
FAULTS ?= 20000
soak: .venv/.test minio
	$(BIN)/python -m tests.soak --seed $(SEED) --faults $(FAULTS)

# `make bench ONLY=local` runs one group. The peers pin versions of their own, so they live apart.
bench: .venv-bench/.bench minio
	.venv-bench/bin/python -m benchmarks $(ONLY)

# Redraws docs/benchmarks.svg from the latest `make bench`.
chart:
	.venv-bench/bin/python -m benchmarks.chart

# The tests and benchmarks that need it start it on loopback, and stop it.
minio:
	command -v minio || test -x .tools/minio/bin/minio || \
		micromamba create -q -y -p $(CURDIR)/.tools/minio --override-channels -c conda-forge minio-server

# `make fuzz SECONDS=600 ONLY=native` spends that long on each target, or on one. It needs Linux.
SECONDS = 60
fuzz: .venv/.fuzz
	$(BIN)/python -m tests.fuzz --seconds $(SECONDS) $(ONLY)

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
