import gc
import os
import random
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkeep.cache import BlockCache
from tests.support.fetchers import Files, content, wait_until

DATA = content(100)


@pytest.fixture
def files():
    return Files(a=DATA, b=content(100, seed=1))


@pytest.fixture
def cache(files):
    return BlockCache(files, block_size=16, max_bytes=128)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.mark.parametrize(("block_size", "max_bytes"), [(0, 0), (16, 0), (0, 32), (64, 32), (4, 8)])
def test_what_cannot_be_cached_is_one_unchanged_fetch(files, block_size, max_bytes):
    cache = BlockCache(files, block_size=block_size, max_bytes=max_bytes)
    assert cache.read("a", 3, 9) == cache.read("a", 3, 9) == DATA[3:12]
    assert files.calls == [("a", 3, 9)] * 2


def test_every_range_is_right_and_every_block_is_fetched_once(cache, files):
    for offset in range(110):
        for size in (0, 1, 15, 16, 17, 40):
            assert cache.read("a", offset, size) == DATA[offset : offset + size]
    assert len(set(files.calls)) == len(files.calls)
    assert {(offset % 16, size) for _, offset, size in files.calls} == {(0, 16)}


def test_an_empty_read_fetches_nothing(cache, files):
    assert (cache.read("a", 5, 0), files.calls) == (b"", [])


def test_a_new_version_drops_the_old(cache, files):
    cache.read("a", 0, 32, version=1)
    files.files["a"] = b"new"
    assert cache.read("a", 0, 3, version=1) == DATA[:3]
    assert cache.read("a", 0, 3, version=2) == b"new"
    assert cache.stats()["bytes"] == 16


@pytest.mark.parametrize(
    ("first", "size", "then"), [(32, 8, 0), (32, 0, 16)], ids=["shrunk", "emptied"]
)
def test_a_short_block_before_a_cached_one_is_an_error(cache, files, first, size, then):
    cache.read("a", first, 1)
    files.files["a"] = DATA[:size]
    with pytest.raises(OSError, match="changed its size"):
        cache.read("a", then, 16)
    assert cache.read("a", 0, 48) == DATA[:size]


def test_a_hit_saves_a_block_from_eviction(files):
    cache = BlockCache(files, block_size=16, max_bytes=32)
    for offset in (0, 16, 0, 32, 0, 16):
        cache.read("a", offset, 1)
    assert [offset for _, offset, _ in files.calls] == [0, 16, 32, 16]
    assert cache.stats() == {"hits": 2, "disk_hits": 0, "misses": 4, "bytes": 32}


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tensorkeep.cache.ram.monotonic", lambda: now[0])
    return now


def test_blocks_expire_strictly_after_their_age(files, now):
    cache = BlockCache(files, block_size=16, max_bytes=64, max_age="10s")
    for now[0], fetches in ((0, 1), (10, 1), (10.1, 2), (20, 2)):
        cache.read("a", 0, 1)
        assert len(files.calls) == fetches


def test_expired_files_are_freed_whole_with_no_further_read(files, now, monkeypatch):
    monkeypatch.setattr("tensorkeep.cache.ram._PRUNE_SECONDS", 0.01)
    cache = BlockCache(files, block_size=16, max_bytes=64, max_age=10)
    cache.read("a", 0, 1)
    now[0] = 8
    cache.read("a", 16, 1), cache.read("b", 0, 1)
    now[0] = 11
    wait_until(lambda: cache.stats()["bytes"] == 16)
    tier, cache = weakref.ref(cache._tiers.ram), None
    wait_until(lambda: gc.collect() is not None and tier() is None)


def test_invalidate_spares_other_files_and_clear_spares_none(cache, files):
    for forget, expected in (
        (None, "ab"),
        (lambda: cache.invalidate("a"), "a"),
        (cache.clear, "ab"),
    ):
        files.calls.clear()
        if forget:
            forget()
        cache.read("a", 0, 1), cache.read("b", 0, 1)
        assert "".join(name for name, _, _ in files.calls) == expected


def test_the_blocks_of_one_read_are_fetched_together(cache, files):
    barrier = threading.Barrier(4, timeout=60)
    files.before = lambda offset: barrier.wait()
    assert cache.read("a", 1, 60) == DATA[1:61]


def test_readers_of_one_block_share_a_fetch_that_holds_up_nobody_else(cache, files, pool):
    gate = threading.Event()
    files.before = lambda offset: offset or gate.wait(60)
    reads = [pool.submit(cache.read, "a", offset, 4) for offset in range(8)]
    wait_until(lambda: files.calls)
    assert cache.read("a", 16, 4) == DATA[16:20]
    gate.set()
    assert [read.result() for read in reads] == [DATA[n : n + 4] for n in range(8)]
    assert files.offsets() == [0, 16]


@pytest.mark.parametrize("failing", [0, 16, 32])
@pytest.mark.parametrize("kind", [ConnectionError, KeyboardInterrupt])
def test_a_failure_is_raised_and_not_remembered(cache, files, failing, kind):
    def fail(offset):
        if offset == failing:
            raise kind

    files.before = fail
    with pytest.raises(kind):
        cache.read("a", 0, 48)
    files.before = None
    assert cache.read("a", 0, 48) == DATA[:48]


def test_a_block_on_its_way_does_not_survive_invalidation(cache, files, pool):
    gate = threading.Event()
    files.before = lambda offset: gate.wait(60)
    old = pool.submit(cache.read, "a", 0, 3)
    wait_until(lambda: files.calls)
    files.files["a"], files.before = b"new", None
    cache.invalidate("a")
    assert cache.read("a", 0, 3) == b"new"
    gate.set()
    assert (old.result(), cache.read("a", 0, 3)) == (DATA[:3], b"new")


def test_the_cap_holds_with_fetches_in_flight(pool):
    block, cap = 64 << 10, 256 << 10
    data = content(3 * cap)
    files = Files(**{str(n): memoryview(data) for n in range(8)})
    cache = BlockCache(files, block_size=block, max_bytes=cap)
    used = []
    files.before = lambda offset: (
        threading.Event().wait(0.002),
        used.append(cache.stats()["bytes"]),
    )

    def work(name):
        for offset in random.Random(name).choices(range(len(data)), k=40):
            assert cache.read(name, offset, 100) == data[offset : offset + 100]

    tracemalloc.start()
    list(pool.map(work, files.files))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert block < files.most_in_flight <= cap
    assert max(used) <= cap
    assert peak < cap + 8 * block + (200 << 10)  # Each reader may be copying from one more.


@pytest.mark.parametrize("returned", [None, -1, 17, 1.0])
def test_a_fetcher_that_miscounts_is_refused(returned):
    cache = BlockCache(lambda *args, version: returned, block_size=16, max_bytes=64)
    with pytest.raises(ValueError, match="bytes filled"):
        cache.read("a", 0, 1)


@pytest.mark.parametrize(("offset", "size"), [(-1, 1), (-16, 4), (4, -1)])
def test_a_negative_range_is_refused(cache, offset, size):
    cache.read("a", 0, 100)
    with pytest.raises(ValueError, match=">= 0"):
        cache.read("a", offset, size)


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_child_forked_in_the_middle_of_a_fetch_reads_that_block(files, pool, tmp_path, on_disk):
    cache = BlockCache(files, block_size=16, max_bytes=16, disk_dir=tmp_path if on_disk else None)
    gate = threading.Event()
    files.before = lambda offset: gate.wait(60)
    read = pool.submit(cache.read, "a", 0, 8, version=1)
    wait_until(lambda: files.calls)
    if (child := os.fork()) == 0:
        try:
            files.before = None
            os._exit(cache.read("a", 0, 8, version=1) != DATA[:8])
        finally:
            os._exit(2)
    if on_disk:  # There, the child rightly waits for its parent's fetch.
        gate.set()
    assert os.waitpid(child, 0)[1] == 0
    gate.set()
    assert read.result() == DATA[:8]
