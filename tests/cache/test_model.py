"""The cache against a plain model: whatever happened before, a read gives its version's bytes."""

import functools
import random
import tempfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tensorkeep.cache import BlockCache
from tests.support.fetchers import Files, content
from tests.support.internals import folder

NAMES = st.sampled_from("abc")
DISK_CAP = 40 << 10
SETTINGS = settings(max_examples=40, stateful_step_count=30, deadline=None, database=None)


class Versions:
    """Every version of every file, as a function of the two."""

    failing = False

    @staticmethod
    @functools.cache
    def bytes_of(name, version):
        return content(random.Random(f"{name}{version}").randrange(120), f"{name}{version}")

    def __call__(self, name, offset, out, *, version):
        if self.failing:
            raise ConnectionError
        part = self.bytes_of(name, version)[offset : offset + len(out)]
        out[: len(part)] = part
        return len(part)


@seed(3)
class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.store, self.versions = Versions(), dict.fromkeys("abc", 0)

    @initialize(block=st.integers(1, 40), cap=st.integers(0, 200), on_disk=st.booleans())
    def start(self, block, cap, on_disk):
        self.cap, disk_dir = cap, self.directory.name if on_disk else None
        self.cache = BlockCache(
            self.store, block_size=block, max_bytes=cap, disk_dir=disk_dir, disk_max_bytes=DISK_CAP
        )

    @rule(name=NAMES, offset=st.integers(0, 130), size=st.integers(0, 130), behind=st.booleans())
    def read(self, name, offset, size, behind):
        version = self.versions[name] - behind
        expected = Versions.bytes_of(name, version)[offset : offset + size]
        assert self.cache.read(name, offset, size, version=version) == expected

    @rule(name=NAMES, sizes=st.lists(st.integers(0, 30), max_size=6), knows_size=st.booleans())
    def stream_then_scatter(self, name, sizes, knows_size):
        data = Versions.bytes_of(name, self.versions[name])
        size = len(data) if knows_size else None
        file = self.cache.open(name, version=self.versions[name], size=size)
        buffers, offset = [memoryview(bytearray(size)) for size in sizes], 0
        for buffer in buffers:
            offset += file.read(offset, buffer)
        assert b"".join(buffers)[:offset] == data[: sum(sizes)]
        count = file.read_many(7, buffers)
        assert b"".join(buffers)[:count] == data[7 : 7 + sum(sizes)]

    @rule(name=NAMES, offset=st.integers(0, 100))
    def read_in_an_outage(self, name, offset):
        self.store.failing = True
        try:
            self.read(name, offset, 50, behind=False)
        except ConnectionError:
            pass
        finally:
            self.store.failing = False

    @rule(name=NAMES)
    def replace(self, name):
        self.versions[name] += 1

    @rule(name=NAMES)
    def invalidate(self, name):
        self.cache.invalidate(name)

    @rule()
    def clear(self):
        self.cache.clear()

    @rule(keep=st.integers(0, 40), junk=st.binary(max_size=4))
    def damage_the_disk(self, keep, junk):
        for path in list(Path(self.directory.name).glob("*/*/*"))[::2]:
            try:
                with path.open("r+b") as file:
                    file.truncate(keep)
                    file.write(junk)
            except FileNotFoundError:  # Evicted by a read ahead.
                continue

    @invariant()
    def caps_hold(self):
        assert self.cache.stats()["bytes"] <= self.cap
        assert folder.usage(self.directory.name).bytes <= DISK_CAP

    def teardown(self):
        self.directory.cleanup()


TestMachine = Machine.TestCase
TestMachine.settings = SETTINGS


@seed(3)
@SETTINGS
@given(st.lists(st.tuples(NAMES, st.integers(-1, 3)), min_size=50, max_size=400))
def test_eviction_is_exactly_least_recently_used(steps):
    files, model = Files(**dict.fromkeys("abc", bytes(64))), OrderedDict()
    cache = BlockCache(files, block_size=16, max_bytes=80)
    for name, index in steps:
        if index < 0:
            cache.invalidate(name)
            model = OrderedDict.fromkeys(key for key in model if key[0] != name)
            continue
        files.calls.clear()
        cache.read(name, index * 16, 1)
        assert bool(files.calls) == ((name, index) not in model)
        model[name, index] = model.pop((name, index), None)
        if len(model) > 5:
            model.popitem(last=False)


@pytest.mark.parametrize("on_disk", [False, True])
def test_threads_that_read_replace_and_invalidate(tmp_path, on_disk):
    disk = {"disk_dir": tmp_path, "disk_max_bytes": DISK_CAP} if on_disk else {}
    cache = BlockCache(Versions(), block_size=16, max_bytes=96, **disk)

    def work(number):
        chance = random.Random(number)
        for _ in range(150):
            name, version = chance.choice("ab"), chance.randrange(2)
            offset, size = chance.randrange(120), chance.randrange(50)
            expected = Versions.bytes_of(name, version)[offset : offset + size]
            assert cache.read(name, offset, size, version=version) == expected
            assert cache.stats()["bytes"] <= 96
            if chance.random() < 0.05:
                cache.invalidate(name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
