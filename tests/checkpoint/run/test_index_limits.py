"""Small indexes that would inflate past any memory, and dense ones that a real run has."""

import gzip
import tracemalloc

import pytest

from tensorkeep import CheckpointManager
from tensorkeep import filesystem as fs
from tests.support.internals import Entry, Index, attempts, index_format, index_limits
from tests.support.runs import filled

ENTRY = b'{"step":1,"folder":"step_1","attempt":"run-00000000000000000000"},'


def repeating(start, unit, mebibytes=100):
    middle = gzip.compress(unit * ((1 << 20) // len(unit)))
    return gzip.compress(b'{"version":1,' + start) + middle * mebibytes


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        (b'"steps":[', b"{},"),
        (b'"later":[', b"[],"),
        (b'"later":[', b'"ab",'),
        (b'"later":', b"["),
        (b'"later":"', b"text"),
        (b'"locks":{', b'"a":"b",'),
        (b'"trash":[', ENTRY),
    ],
    ids=lambda text: text[:10].decode(),
)
def test_a_bomb_is_damage_before_it_takes_memory(memory_root, start, unit):
    filled(memory_root, [1])
    fs.write_bytes(f"{memory_root}/tensorkeep.run", repeating(start, unit))
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="limit"):
            assert CheckpointManager(memory_root).steps() == [1]
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (lambda: gzip.compress(b"") * 300_000, "members"),
        (lambda: gzip.compress(b'{"version":1,"later":%b}' % (b"9" * 4000)), "digits"),
        (lambda: repeating(b'"trash":[', ENTRY, 10) + gzip.compress(b"{}]}"), "over and over"),
        (lambda: repeating(b'"later":[', b'{"a":0.5},', 2) + gzip.compress(b"0]}"), "no saves"),
    ],
)
def test_what_would_only_take_long_is_refused_too(data, problem):
    with pytest.raises(ValueError, match=problem):
        index_format.decode(data(), "index")


def steps_with(**fields):
    return [Entry(n, f"step_{n}", attempts.new_run_id(), **fields) for n in range(300)]


@pytest.mark.parametrize(
    "steps",
    [
        steps_with(),
        steps_with(metrics=dict.fromkeys(map(str, range(500)), 0.0)),
        steps_with(metrics={'[{,:"\\é' * 500: 0.0}),
        steps_with(pooled=tuple(f"run-{0:020}-{n:05}.safetensors" for n in range(100))),
    ],
    ids=["bare", "constant metrics", "punctuation in a name", "shared shards"],
)
@pytest.mark.parametrize("where", ["steps", "trash"])
def test_a_real_index_pays_its_way_however_long_it_grows(monkeypatch, steps, where):
    for allowance in ("_FREE_TEXT", "_FREE_VALUES", "_FREE_OBJECTS"):
        monkeypatch.setattr(index_limits, allowance, 0)
    monkeypatch.setattr(index_limits, "_TEXT_SIZE", 1)  # Cuts strings and escapes in two.
    index = Index(**{where: steps})
    assert index_format.decode(index_format.Encoder().encode(index), "index") == index


def test_no_index_is_written_that_has_too_many_fields_to_be_read(memory_root, monkeypatch):
    monkeypatch.setattr(index_limits, "MOST_FIELDS", 100)
    manager = filled(memory_root, [1])
    with pytest.raises(OSError, match="new root"):
        manager.save(2, {}, metrics=dict.fromkeys(map(str, range(100)), 0.0))
    assert CheckpointManager(memory_root).steps() == [1]


def test_members_may_be_cut_anywhere():
    index = Index([Entry(1, "step_1", attempts.new_run_id(), metrics={'\\"é': 1.0})])
    text = gzip.decompress(index_format.Encoder().encode(index))
    assert index_format.decode(b"".join(gzip.compress(bytes([b])) for b in text), "index") == index
