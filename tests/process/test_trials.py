"""Ctrl-C, a save from a signal handler, and a fork, at sampled instants of the main calls."""

import json
import os
import subprocess
import sys

import pytest

from tests.process.trials import lay_out
from tests.support.stores import read_tree
from tests.support.web import WebServer

SEED = os.environ.get("TENSORKEEP_TEST_SEED", "0")
STORES = ["local", "memory", "gcs", "gcs+disk", "s3", "s3+disk", "fsspec", "http", "http+disk"]


@pytest.fixture
def http_root(memory_root):
    lay_out(memory_root)
    with WebServer() as server:
        server.files = {f"/{name}": data for name, data in read_tree(memory_root).items()}
        yield server.url


def run_trials(request, store, count):
    """How many of the disturbances came during their call. Polling makes its length vary."""
    name, _, disk = store.partition("+")
    root, settings = request.getfixturevalue(f"{name}_root"), {}
    # With so few connections, one that is never given back soon stops everything.
    if name == "gcs":
        settings = {"connections": 2}
    elif name == "s3":
        settings = {"connections": 1, "endpoint": request.getfixturevalue("moto_endpoint")}
    options = json.dumps({"settings": settings, "disk": bool(disk)})
    arguments = [root, request.getfixturevalue("tmp_path"), SEED + store, str(count), options]
    command = [sys.executable, "-m", "tests.process.trials", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    outcomes = json.loads(ended.stdout)
    print(store, outcomes)
    assert not [outcome for outcome in outcomes if "failed" in outcome], ended.stderr
    return sum(times for outcome, times in outcomes.items() if "landed" in outcome)


@pytest.mark.parametrize("store", ["local", "memory", "gcs+disk", "fsspec", "http+disk"])
def test_a_few_instants(request, store):
    assert run_trials(request, store, 6)


@pytest.mark.interop
@pytest.mark.timeout(900)  # Each trial has a deadline of its own, which is what finds a hang.
@pytest.mark.parametrize("store", STORES)
def test_many_instants(request, store):
    count = int(os.environ.get("TENSORKEEP_TEST_TRIALS", 120))
    assert run_trials(request, store, count) > count / 2
