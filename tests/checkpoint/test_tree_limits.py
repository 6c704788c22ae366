"""A small input that stands for a huge tree is refused before it takes the memory or the time."""

import subprocess
import sys

import numpy as np
import pytest

import tensorkeep
from tests.support.internals import manifest

CAPPED = """
import resource, sys
import numpy as np
import tensorkeep as tk

def doubled(value, wrap=lambda it: [it, it]):
    for _ in range(50):
        value = wrap(value)
    return value

def refused(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ValueError as error:
        assert "limit" in str(error), error
    else:
        raise AssertionError("it was accepted")

root, big = sys.argv[1], "x" * (1 << 20)
tk.save("memory://warm/up", {})
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (2 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
"""


def run_capped(program, root):
    subprocess.run([sys.executable, "-c", CAPPED + program, root], check=True)


def test_a_state_that_repeats_one_value_is_refused(tmp_path):
    program = """
refused(tk.save, root, [1 << (8 << 20)] * 5000)
for value in (
    [big] * 5000,
    [big.encode()] * 5000,
    [bytearray(1 << 20)] * 5000,
    [{big: n} for n in range(5000)],
    {(big, n) for n in range(5000)},
    [[0.5] * 1000] * 400_000,
    doubled([]),
    doubled(1, lambda it: {"a": it, "b": [it]}),
):
    refused(tk.save, root, value)
    refused(tk.save, root, {}, metadata={"it": value})
refused(tk.save, root, [[np.ones(())] * 1000] * 100_000)
"""
    run_capped(program, tmp_path)
    assert not list(tmp_path.iterdir())


def test_each_format_holds_the_sum_to_its_own_limit(tmp_path):
    program = """
most, weights = [big] * 500, {"w": np.ones(1)}
refused(tk.save, root, most, metadata={"it": most})
refused(tk.save, root + "/one.safetensors", most)
refused(tk.save, root + "/hf", weights, metadata={"it": most}, format="huggingface")
"""
    run_capped(program, tmp_path)


@pytest.mark.parametrize("leaf", [0, None])
def test_a_manifest_cannot_repeat_a_long_name_without_bound(tmp_path, leaf):
    tensorkeep.save(tmp_path, np.ones(1))
    data = memoryview((tmp_path / manifest.NAME).read_bytes())
    size, digest = manifest.decode_preamble(data, "")
    head = manifest.decode_head(data[manifest.PREAMBLE_SIZE :][:size], digest)
    tree = ["dict", ["k" * 100_000], [["list", [leaf] * 2_500_000]]]
    part = bytes(data[manifest.PREAMBLE_SIZE + size :])
    encoded = manifest.encode(head.attempt, tree, head.metadata, head.layouts, [part])
    (tmp_path / manifest.NAME).write_bytes(b"".join(encoded))
    program = "refused(tk.load, root, select='*')\n"
    if leaf == 0:
        program += "refused(tk.load, root, into={})\nrefused(tk.load, root, rename=str.upper)"
    run_capped(program, tmp_path)


def test_what_is_shared_within_the_limits_comes_back_as_copies(memory_root):
    row = {"text": "x" * 200, "w": np.ones(1)}
    tensorkeep.save(memory_root, [[row] * 3] * 3)
    loaded = tensorkeep.load(memory_root)
    assert loaded == [[row] * 3] * 3
    assert loaded[0][0] is not loaded[2][2]
    assert loaded[0][0]["w"] is loaded[2][2]["w"]


def test_a_shared_value_is_held_to_the_depth_limit_in_each_place(memory_root):
    deep = shared = [["x" * 200]]
    for _ in range(127):
        deep = [deep]
    with pytest.raises(ValueError, match="deeper"):
        tensorkeep.save(memory_root, [shared, deep])
