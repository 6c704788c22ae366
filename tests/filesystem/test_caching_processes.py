"""Real processes that share a bucket, and a disk tier."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.fetchers import content, wait_until

LOAD = """
import sys, tensorkeep
tensorkeep.open_checkpoint(sys.argv[1]).close()
print("ready", flush=True)
input()
state = tensorkeep.load(sys.argv[1])
assert len(state) == 6 and all((state[f"w{n}"] == n).all() for n in range(6))
print(tensorkeep.metrics()["gs"]["bytes_read"])
"""
WRITE = """
import sys
from tensorkeep import filesystem as fs
for uri in sys.argv[1:]:
    fs.write_bytes(uri, b"theirs" * 500_000)
"""


def test_another_process_adds_a_key_and_replaces_an_open_object(gcs_root):
    uri, old = f"{gcs_root}/a", content(3_000_000)
    fs.write_bytes(uri, old)
    assert fs.listdir(gcs_root) == ["a"]
    with fs.open(uri, "rb") as file:
        assert file.read(10) == old[:10]
        subprocess.run([sys.executable, "-c", WRITE, uri, f"{gcs_root}/b"], check=True)
        assert fs.listdir(gcs_root) == ["a", "b"]
        with pytest.raises(fs.FileChangedError):
            file.read()
    assert fs.read_bytes(uri) == b"theirs" * 500_000


def test_loaders_download_a_checkpoint_once_though_the_first_is_killed(
    gcs_server, gcs_root, tmp_path
):
    state = {f"w{n}": np.full(500_001, n, np.float32) for n in range(6)}
    tensorkeep.save(gcs_root, state)
    environment = os.environ | {"TENSORKEEP_CACHE_DISK_DIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", LOAD, gcs_root]
    victim, *others = loaders = [
        subprocess.Popen(command, env=environment, **pipes) for _ in range(4)
    ]
    try:
        assert [loader.stdout.readline() for loader in loaders] == ["ready\n"] * 4
        stall = gcs_server.inject("stall", on="read", match=".safetensors")
        print(file=victim.stdin, flush=True)
        wait_until(lambda: stall.hits)
        for loader in others:
            print(file=loader.stdin, flush=True)
        victim.kill()  # With blocks claimed, which the others need.
        downloaded = sum(int(loader.stdout.readline()) for loader in others)
    finally:
        for loader in loaders:
            loader.kill()
            loader.communicate()
    assert 0 < downloaded <= 1.01 * sum(tensor.nbytes for tensor in state.values())
