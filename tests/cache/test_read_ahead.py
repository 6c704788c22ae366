import random

import pytest

from tensorkeep.cache import BlockCache
from tests.support.fetchers import Files, content, wait_until

BLOCK = 1024
DATA = content(200 * BLOCK)


def read(file, offset, size):
    out = bytearray(size)
    assert out[: file.read(offset, memoryview(out))] == DATA[offset : offset + size]


def fetched(cache, files):
    """The number of fetches, once those in the background have ended."""
    wait_until(lambda: not cache._tiers.ram._flying)
    return len(files.calls)


@pytest.fixture
def files():
    return Files(**dict.fromkeys("abcdefgh", DATA))


@pytest.fixture
def cache(files):
    return BlockCache(files, block_size=BLOCK, max_bytes=48 * BLOCK, concurrency=16)


def test_it_grows_to_a_limit_on_sequential_reads(cache, files):
    file, lead = cache.open("a"), []
    for count in range(1, 20):
        read(file, (count - 1) * BLOCK, BLOCK)
        lead.append(fetched(cache, files) - count)
    assert lead == [0, 2, 4, 6, 8, 10, 12, 14] + [16] * 11


def test_it_stops_on_random_reads(cache, files):
    file = cache.open("a")
    for index in range(5):
        read(file, index * BLOCK, BLOCK)
    before = fetched(cache, files)
    for index in random.Random(0).sample(range(50, 200), 30):
        read(file, index * BLOCK, 100)
    assert fetched(cache, files) == before + 30


@pytest.mark.parametrize("size", [100, pytest.param(BLOCK, marks=pytest.mark.interop), 5000])
def test_interleaved_streams_do_not_evict_each_other(cache, files, size):
    handles = [cache.open(name, size=len(DATA)) for name in files.files]
    for offset in range(0, len(DATA), size):
        for file in handles:
            read(file, offset, size)
    assert fetched(cache, files) <= 8 * 200 * 1.05
    assert max(files.offsets()) < len(DATA)


def test_a_failure_ahead_does_not_disturb_the_reader(cache, files):
    def fail(offset):
        if offset >= 2 * BLOCK:
            raise ConnectionError

    files.before, file = fail, cache.open("a")
    read(file, 0, BLOCK), read(file, BLOCK, BLOCK)
    assert fetched(cache, files) > 2
    files.before = None
    read(file, 2 * BLOCK, BLOCK)


def test_data_that_ends_before_the_known_size_is_not_taken_for_the_end(cache):
    with pytest.raises(OSError, match="before the size"):
        read(cache.open("a", size=len(DATA) + 1), len(DATA), 1)
