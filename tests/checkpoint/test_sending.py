"""Checksums describe the bytes that were written, whatever happens to the tensors meanwhile."""

import math
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import tensorkeep
from tensorkeep.testing import Faults
from tests.support.internals import commit, sending, shards
from tests.support.internals import plugins_memory as memory
from tests.support.trees import assert_same

WRITES = ("append", "append_many", "write_file")
NAMES = {"folder": None, "one.safetensors": None, "export": "huggingface"}


@pytest.fixture(autouse=True)
def never_slow(monkeypatch):
    """A slow save looks for its shards, which the stores of `remote` do not keep."""
    monkeypatch.setattr(commit, "_SLOW_SECONDS", math.inf)


def tensors():
    sizes = {"small": 10, "empty": 0, "medium": 50_000, "large": 700_001}
    return {name: np.arange(size, dtype=np.float32) for name, size in sizes.items()}


def remote(register, receive, **limits):
    """The root of a remote store that shows `receive` each write's buffers, and keeps nothing."""
    ops = replace(
        memory.OPS,
        capabilities=replace(memory.OPS.capabilities, local=False, **limits),
        write_file=lambda store, path, buffers, **conditions: receive(buffers),
        writable_file=replace(
            memory.OPS.writable_file,
            append_many=lambda file, buffers: receive(buffers),
            commit=lambda file: None,
        ),
    )
    return f"{register(ops)}://bucket"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("store", ["local", "memory", "gcs", "s3", "fsspec"])
def test_a_tensor_that_changes_and_changes_back_is_stored_whole(request, store, name):
    uri, state, faults = f"{request.getfixturevalue(f'{store}_root')}/{name}", tensors(), Faults()

    def negate(call):
        for tensor in state.values():
            np.negative(tensor, out=tensor)

    # One write at a time, so that no other thread looks while the tensors are changed.
    writing = threading.Lock()
    faults.before(lambda call: writing.acquire() and negate(call), slot=WRITES)
    faults.after(lambda call: (negate(call), writing.release()), slot=WRITES)
    tensorkeep.save(faults.mount(uri), state, format=NAMES[name])
    loaded = tensorkeep.load(uri)
    assert_same({name: loaded[name] for name in state}, tensors())


@pytest.fixture
def traceable(monkeypatch):
    """tracemalloc does not see mapped memory."""
    monkeypatch.setattr(sending, "mapped_bytes", lambda size: np.empty(size, np.uint8))


@pytest.mark.usefixtures("traceable")
@pytest.mark.parametrize("shapes", [[(1 << 16,)] * 64, [(1 << 22,)]], ids=["many", "one"])
@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_copies_take_a_request_for_each_connection_and_no_more(register, shapes, name):
    sizes, budget = [], 4 * (256 << 10)
    root = remote(
        register,
        lambda buffers: sizes.append(sum(map(len, buffers))),
        request_size=256 << 10,
        concurrency=4,
    )
    state = [np.ones(shape, np.float32) for shape in shapes]
    tensorkeep.save(f"{root}/{name}", state)  # The first save also imports what it needs.
    sizes.clear()
    tracemalloc.start()
    try:
        tensorkeep.save(f"{root}/{name}", state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) >= 16 * budget and max(sizes) >= budget
    assert peak < 2 * budget


def test_copied_shards_still_use_every_connection(register):
    barrier = threading.Barrier(4, timeout=60)
    root = remote(
        register,
        lambda buffers: len(buffers[-1]) == 1 << 20 and barrier.wait(),
        request_size=1 << 20,
        concurrency=4,
    )
    tensorkeep.save(root, [np.ones(1 << 20, np.uint8) for _ in range(8)])
    assert not barrier.broken


def test_biases_between_large_tensors_share_a_shard(register):
    sent = []
    root = remote(
        register, lambda buffers: sent.append(len(buffers[-1])), request_size=1 << 20, concurrency=8
    )
    tensorkeep.save(root, [np.ones(size, np.uint8) for size in (2 << 20, 4096) * 4])
    assert sorted(size for size in sent if not size % 4096) == [4 * 4096] + [2 << 20] * 4


def test_copies_of_uneven_shards_share_memory_and_never_a_byte(gcs_root, monkeypatch):
    mapped = []
    monkeypatch.setattr(
        sending, "mapped_bytes", lambda size: mapped.append(size) or np.empty(size, np.uint8)
    )
    for module in (sending, shards):
        monkeypatch.setattr(module, "MAX_COPY_BYTES", budget := 1 << 20)
    random = np.random.default_rng(0)
    state = [
        random.integers(256, size=n, dtype=np.uint8) for n in random.integers(300_000, size=80)
    ]
    tensorkeep.save(gcs_root, state)
    assert_same(tensorkeep.load(gcs_root), state)
    assert mapped == [budget]


@pytest.mark.usefixtures("traceable")
def test_copies_for_a_bucket_are_bounded_and_keep_many_connections(register, monkeypatch):
    """With S3's limits, and every size divided by 64."""
    assert sending.MAX_COPY_BYTES == 144 << 20
    for module in (sending, shards):
        monkeypatch.setattr(module, "MAX_COPY_BYTES", budget := 3 << 20)
    barrier, names = threading.Barrier(24, timeout=60), []
    root = remote(
        register,
        lambda buffers: len(buffers[-1]) % (32 << 10) or names.append(barrier.wait()),
        request_size=256 << 10,
        concurrency=48,
    )
    state = [np.ones(32 << 10, np.uint8) for _ in range(24 * 4 * 4)]
    tracemalloc.start()
    try:
        tensorkeep.save(root, state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(names) == 24 * 4
    assert peak < 1.5 * budget


@pytest.mark.parametrize("size", [10, 50_000, 700_001], ids=["small", "medium", "large"])
@pytest.mark.parametrize("store", ["local", "memory"])
def test_a_tensor_that_changes_while_it_is_written_is_named(request, store, size):
    uri, faults = request.getfixturevalue(f"{store}_root"), Faults()
    state = {"still": np.zeros(size, np.float32), "moving": np.zeros(size, np.float32)}
    faults.before(lambda call: np.add(state["moving"], 1, out=state["moving"]), slot=WRITES)
    with pytest.raises(RuntimeError, match="'moving' changed"):
        tensorkeep.save(faults.mount(uri), state)


def test_a_snapshot_is_sent_without_another_copy(register):
    sent = []
    root = remote(register, lambda buffers: sent.extend(map(len, buffers)))
    state = [np.ones(size, np.uint8) for size in (100_001, 100_002)]
    tensorkeep.save_async(root, state).result()
    assert {100_001, 100_002} <= set(sent)
