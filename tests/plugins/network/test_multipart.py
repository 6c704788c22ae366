"""The shared writer, over a store that only records its parts."""

import threading
from dataclasses import replace

import pytest

from tests.support.internals import MemoryBudget, ObjectWriter, PartLimits, PartUploader

MIB = 1 << 20
LIMITS = PartLimits(
    size=2 * MIB, min_size=MIB, max_size=1 << 30, max_count=40, max_at_once=40, concurrency=4
)
ZEROS = memoryview(bytes(MIB))


class Recorder(PartUploader):
    def __init__(self, limits):
        super().__init__(limits)
        self.sizes, self.published = {}, None
        self.before_part = lambda number: None

    def _upload_part(self, number, data):
        self.before_part(number)
        self.sizes[number] = len(data)

    def _complete(self):
        self.published = [self.sizes[number] for number in range(1, len(self.sizes) + 1)]

    def _discard(self):
        pass


class Writer(ObjectWriter):
    def __init__(self, budget, **changes):
        super().__init__(
            budget, max_put=0, first_part=2 * MIB, min_in_place=16 * MIB, takes_small_parts=False
        )
        self.store = Recorder(replace(LIMITS, **changes))

    def _put(self, data):
        raise AssertionError("No test writes so little")

    def _begin(self):
        return self.store


@pytest.mark.parametrize("equal_sizes", [False, True])
@pytest.mark.parametrize("budget", [0, 8 * MIB])
def test_any_mix_of_writes_makes_parts_that_the_store_allows(budget, equal_sizes):
    writer = Writer(MemoryBudget(budget), equal_sizes=equal_sizes)
    sizes = [5, 3 * MIB - 1, 17 * MIB + 3, MIB // 2, 2 * MIB + 1, 7]
    for size in sizes:
        writer.append_many([memoryview(bytes(size))])
    writer.commit()
    *parts, last = writer.store.published
    assert sum(parts) + last == sum(sizes)
    assert set(parts) == {2 * MIB} if equal_sizes else min(parts) >= LIMITS.min_size


@pytest.mark.parametrize("first_write", [1, 500], ids=["small writes", "after a huge write"])
def test_a_long_stream_does_not_run_out_of_part_numbers(first_write):
    writer = Writer(MemoryBudget(64 * MIB))
    writer.append_many([ZEROS] * first_write)
    for _ in range(100):
        writer.append_many([ZEROS])
    writer.commit()
    assert sum(writer.store.published) == (first_write + 100) * MIB


def test_equal_parts_bound_a_stream_but_not_a_whole_object():
    whole, stream = (Writer(MemoryBudget(0), equal_sizes=True) for _ in range(2))
    whole.write_whole([ZEROS] * 120)
    assert whole.store.published == [3 * MIB] * 40
    with pytest.raises(OSError, match="40 parts"):
        stream.append_many([ZEROS] * 120)


def test_a_stuck_part_does_not_hold_up_a_stream_that_has_filled_its_budget():
    writer, last_is_sent, waits = Writer(MemoryBudget(4 * MIB)), threading.Event(), []

    def before_part(number):
        if number == 1:
            waits.append(last_is_sent.wait(30))
        elif number == 6:
            last_is_sent.set()

    writer.store.before_part = before_part
    for _ in range(12):
        writer.append_many([ZEROS])
    writer.commit()
    assert (waits, writer.store.published) == ([True], [2 * MIB] * 6)


def test_a_dropped_writer_gives_its_share_back():
    budget = MemoryBudget(4 * MIB)
    for _ in range(3):
        Writer(budget).append_many([ZEROS, ZEROS[:1]])
    writer, threads = Writer(budget), set()
    writer.store.before_part = lambda number: threads.add(threading.current_thread())
    writer.append_many([ZEROS] * 2)
    writer.commit()
    assert threading.current_thread() not in threads  # With no room, it would be sent in place.
