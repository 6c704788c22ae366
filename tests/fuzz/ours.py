"""Targets for our own formats. Checksums are made to hold, so that what they guard is reached."""

import argparse
import base64
import collections
import contextlib
import datetime
import decimal
import errno
import fractions
import gzip
import json
import pathlib
import random
import struct
import types
import uuid
from functools import cache

import msgspec
import numpy as np
from xxhash import xxh3_128_digest as digest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.fuzz.oracle import ROOT, attempt, is_printable, read, read_every_way, stored
from tests.support.chains import Chain, nudged
from tests.support.internals import (
    Box,
    NewerFormatError,
    Piece,
    Shard,
    Spec,
    UnreadableError,
    digests_of,
    flatten,
    frames,
    index_format,
    manifest,
    tree,
)
from tests.support.manifests import with_checksums, without_checksums
from tests.support.stores import read_tree
from tests.support.trees import assert_same

_INDEX = "tensorkeep.run"
_TIED = np.arange(6.0).reshape(2, 3)
STATES = [
    {"a": _TIED, "b": [np.arange(3, dtype="u1"), _TIED], "c": np.zeros((0, 2)), "d": np.array(1)},
    {"a": np.array([["x", ""], ["é", "yz"]], object), (1, "k"): np.array(["ab", "c"])},
    {"a": [1 << 70, "\ud800", np.float32(1)], np.str_("k"): (None, np.ones(2)), 7: {}},
]
CODED = [
    *({1, 2}, frozenset("a"), bytearray(b"ab"), 1j, range(1, 9, 2), slice(None, 2)),
    *(collections.Counter("a"), collections.defaultdict(list, a=[1]), collections.deque([1], 3)),
    *(pathlib.Path("a"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("a")),
    *(decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=5), np.dtype("f4")),
    *(datetime.date(2020, 1, 2), datetime.time(1), datetime.timedelta(1), datetime.UTC),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), tensorkeep.PerRank(1)),
    *(types.SimpleNamespace(a=1), argparse.Namespace(a=1), random.Random(0)),
    np.random.RandomState(0),
    *(
        np.random.Generator(getattr(np.random, name)(0))
        for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    ),
]
_CODED_NODES = [flatten(value)[0] for value in CODED]
_STEPS = [{"a": np.linspace(0, 1, 600, dtype="f2").reshape(20, 30), "b": np.array([77], "u1")}]
for _share in (0.1, 1):  # A sparse delta, then a dense one.
    _STEPS.append(_STEPS[-1] | {"a": nudged(_STEPS[-1]["a"], _share)})
_COSTLY = [range(1 << 60), decimal.Decimal("1e999999999"), ("1e999999999",), 1 << 40_000, -1]
NODES = [
    *(flatten(value)[0] for value in (*_COSTLY, [], {}, None, 0.5, "a", b"a", {1}, np.str_("a"))),
    *(0, 1, ["scalar", "U1", b"\xff" * 4], ["scalar", "datetime64[0s]", bytes(8)]),
]


def native(choices):
    """A manifest."""
    return choices.one_of([_format_1, _format_1, _format_2])(choices)


def _format_1(choices):
    files = choices.one_of([*map(_saved, range(len(STATES))), _in_boxes(), _in_boxes()])
    head, parts = without_checksums(files[manifest.NAME])
    match choices.below(4):
        case 0:
            head["tree"], head["metadata"] = _pair(choices, head["tree"], head["metadata"], NODES)
        case 1:
            head = choices.edit(head)
        case _:
            head["layouts"], parts = _pair(choices, head["layouts"], parts)
    version = choices.one_of([1] * 30 + [0, 3])
    encoded = with_checksums(
        head, parts, lambda section: _offline(choices.perhaps_scramble(section)), version=version
    )
    files = files | {manifest.NAME: encoded}
    return read(choices, {name: choices.perhaps_scramble(it) for name, it in files.items()})


def _format_2(choices):
    """A compressed checkpoint, with all that a head may have beyond the first release's."""
    files = _compressed()
    head, parts = without_checksums(files[manifest.NAME])
    extras = {"files": head["files"], "versions": [[[0, 1], {"": {"version": 1}}]]}
    extras["stages"] = [[[0], ["a"]], [[1], ["b/w"]]]
    if choices.below(2):
        head |= choices.edit(extras)
    else:
        head["layouts"], parts = _pair(choices, head["layouts"], parts)
    encoded = with_checksums(
        head, parts, lambda section: _offline(choices.perhaps_scramble(section)), version=2
    )
    files = files | {manifest.NAME: encoded}
    if choices.is_thorough:
        with stored(files):
            attempt(tensorkeep.load, ROOT, into={"a": _STEPS[0]["a"].copy()}, strict=False)
    return read(choices, files)


def chains(choices):
    """A delta step, read cold and patched in place. Whatever loads must be what was saved."""
    files, name = _chain(), f"step_3/{manifest.NAME}"
    head, [part] = without_checksums(files[name])
    if choices.below(2):
        head["layouts"], part = _pair(choices, head["layouts"], part)
    else:
        rows = [list(row) for row in struct.iter_unpack("<3I4s4s", part["frames"])]
        shard, offset, size, *_ = row = choices.one_of(rows)
        path = f"{manifest.POOL}/{part['shards'][shard][0]}"
        spoilt = choices.scramble(files[path][offset : offset + size])[:size].ljust(size, b"\0")
        files = files | {path: files[path][:offset] + spoilt + files[path][offset + size :]}
        row[3] = digest(spoilt)[:4]
        part["frames"] = b"".join(struct.pack("<3I4s4s", *row) for row in rows)
    files = files | {name: with_checksums(head, [part], _offline, version=2)}
    target = {key: array.copy() for key, array in choices.one_of(_STEPS).items()}
    with stored(files):
        is_loaded = attempt(tensorkeep.load, f"{ROOT}/step_3", into=target) is not None
    assert any(target["a"].tobytes() == step["a"].tobytes() for step in _STEPS) or (
        head["layouts"] != without_checksums(_chain()[name])[0]["layouts"]
    )
    if choices.is_thorough:
        read_every_way(files, "step_3")
    return is_loaded


def frame(choices):
    """The codecs alone, and without checksums."""
    width, step, is_whole = choices.one_of([1, 2, 4, 8]), choices.below(2), choices.below(2)
    old, new = (it["a"].reshape(-1).view("u1").copy() for it in _STEPS[step : step + 2])
    if is_whole:
        sound, decode = frames.encode_whole(new, width), frames.decode_whole
    else:
        sound, decode = frames.encode_delta(old, new, width), _apply_delta
    spoilt = choices.scramble(sound) if choices.below(8) else sound
    with stored({"frame": b""}):
        try:
            decode(memoryview(spoilt), old)
        except UnreadableError:
            assert spoilt != sound
            return False
    if spoilt == sound:
        assert_same(old, new)
    return True


def codecs(choices):
    """A tree. One that passes its check must build, or be refused clearly."""
    node = choices.edit(choices.one_of(_CODED_NODES), NODES)
    root = ["dict", [choices.one_of(["a", "a", node])], [node]]
    if choices.is_thorough:
        read_every_way(with_tree(root, node))
    root = msgspec.msgpack.decode(_offline(msgspec.msgpack.encode(root)))
    try:
        tree.check(root, 1)
    except ValueError:
        return False
    with stored({}):
        try:
            tree.build(root, [_TIED])
        except (TypeError, ValueError) as error:  # A load adds the name of the file.
            assert is_printable(error)
            return False
    return True


def with_tree(tree, metadata=None):
    """The files of a checkpoint that has this tree, and whose tensors are those of a state."""
    head, parts = without_checksums(_saved(0)[manifest.NAME])
    head |= {"tree": tree, "metadata": ["dict", ["m"], [metadata]]}
    return _saved(0) | {manifest.NAME: with_checksums(head, parts, _offline)}


def single_file(choices):
    content = _saved(choices.below(len(STATES)), "m.safetensors")["m.safetensors"]
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    ours = header.pop("__metadata__")
    index = msgspec.msgpack.decode(base64.b64decode(ours["tensorkeep.index"]))
    if choices.below(4):
        index = choices.edit(index, choices.one_of([(), NODES]))
    else:
        header, ours["tensorkeep.version"] = _pair(choices, header, ours["tensorkeep.version"])
    packed = _offline(choices.perhaps_scramble(msgspec.msgpack.encode(index)))
    ours["tensorkeep.index"] = base64.b64encode(packed).decode()
    members = b"%b,%b" % tuple(
        msgspec.json.encode(m)[1:-1] for m in ({"__metadata__": ours}, header)
    )
    text = b"{\t\r \t%b\t\r \t}" % members
    head = len(text).to_bytes(8, "little") + text
    at = head.index(ours["tensorkeep.digest"].encode())
    head = head[:at] + digest(head[:at] + head[at + 32 :]).hex().encode() + head[at + 32 :]
    files = {"m.safetensors": choices.perhaps_scramble(head + content[end:])}
    return read(choices, files, "m.safetensors")


def run_index(choices):
    """What is taken must survive being written back. A manager then uses the run, or changes it."""
    is_pinned = choices.below(2)
    files = _pinned_run() if is_pinned else _run()
    fields = json.loads(gzip.decompress(files[_INDEX]))
    fields["steps"][-1] |= {"successors": [f"run-{0:020}"], "metrics_of": f"run-{0:020}"}
    if is_pinned:  # Only those who change a run look at the rest of its index.
        steps = {name: fields.pop(name) for name in ("version", "nonce", "steps", "step_count")}
        data = gzip.compress(json.dumps(steps | choices.edit(fields)).encode(), mtime=0)
    else:
        text = choices.perhaps_scramble(json.dumps(choices.edit(fields)).encode())
        data = choices.perhaps_scramble(gzip.compress(text, mtime=0))
    if choices.is_thorough:
        with stored(files | {_INDEX: data}):
            attempt(_change_run, choices.one_of(_CHANGES)) if is_pinned else attempt(_use_run)
    try:
        index = index_format.decode(data, ROOT)
    except (ValueError, NewerFormatError):
        return False
    assert index_format.decode(index_format.Encoder().encode(index), ROOT) == index
    return True


def _score(manager):
    with manager.pin(1):
        manager.set_metrics(1, {"loss": 0})


_CHANGES = [_score, lambda manager: manager.save(9, {}), lambda manager: manager.delete(2)]


def _change_run(change):
    """Step 1 is the best, so no change may lose it."""
    manager = tensorkeep.CheckpointManager(ROOT, keep_last=1, keep_best=1, best_metric="loss")
    try:
        change(manager)
    except OSError as error:
        if error.errno != errno.EBUSY:  # A pinned step cannot be deleted.
            raise
    assert_same(tensorkeep.CheckpointManager(ROOT).restore(step=1).state["a"], _TIED)


def _apply_delta(frame, chunk):
    [change] = frames.decode_deltas([(frame, len(chunk))])
    change.apply(chunk)


def _use_run():
    with tensorkeep.CheckpointManager(ROOT, keep_best=1, best_metric="loss") as manager:
        steps = manager.steps()
        assert steps == sorted(set(steps))
        assert manager.best_step() in (None, *steps)
        manager.restore()


def _pair(choices, first, second, grafts=()):
    """Two values, edited as one."""
    edited = choices.edit([first, second], grafts)
    return (*edited, None, None)[:2]


def _offline(section):
    """A time zone's name is looked up on disk, where no fuzzed name is to go."""
    return section.replace(b"ZoneInfo", b"timezone")


def _files_after(write):
    write()
    files = read_tree(ROOT)
    fs.rmtree(ROOT)
    return files


@cache
def _saved(state, name=""):
    return _files_after(lambda: tensorkeep.save(f"{ROOT}/{name}", STATES[state], metadata={"m": 1}))


@cache
def _chain():
    return _files_after(lambda: list(map(Chain(ROOT).save, _STEPS)))


@cache
def _run():
    def write():
        with tensorkeep.CheckpointManager(ROOT, incremental=True) as manager:
            for step in (1, 2):
                manager.save(step, STATES[0], metrics={"loss": 1 / step})

    return _files_after(write)


@cache
def _compressed():
    state = {"a": _STEPS[0]["a"], "b": collections.OrderedDict(w=np.zeros(5000, "f4"))}
    return _files_after(lambda: tensorkeep.save(ROOT, state, files={"c": b"{}"}, compress=True))


@cache
def _pinned_run():
    """Step 2 outlives its retention by a pin, and another pin holds a step that was undone."""
    reader = tensorkeep.CheckpointManager(ROOT)
    writer = tensorkeep.CheckpointManager(ROOT, keep_last=1, keep_best=1, best_metric="loss")
    with contextlib.ExitStack() as held:
        for step in (1, 2, 4, 3):
            writer.save(step, STATES[0], metrics={"loss": step}, rewind=step == 3)
            if step % 2 == 0:
                held.enter_context(reader.pin(step))
        files = read_tree(ROOT)
    fs.rmtree(ROOT)
    return files


@cache
def _in_boxes():
    """One tensor in a grid of boxes from two writers, in chunks of two elements."""
    values = np.arange(24, dtype="u2").reshape(4, 3, 2)
    boxes = [Box((row, column, 0), (2, 1, 2)) for row in (0, 2) for column in range(3)]
    files, parts = {}, []
    for part in range(2):
        blocks = [values[box.slices].tobytes() for box in boxes[part::2]]
        shard = Shard(f"{part}.safetensors", 32, 8, digest(bytes(8)))
        files[shard.name] = bytes(8) + b"".join(blocks)
        pieces = [Piece(0, shard, 8 + 8 * n, 8, 4, digests_of(b, 4)) for n, b in enumerate(blocks)]
        parts.append(manifest.encode_part(pieces))
    homes = [(n % 2, box) for n, box in enumerate(boxes)]
    layout = manifest.Layout.of(Spec("uint16", values.shape), homes)
    sections = manifest.encode("id", ["dict", ["a"], [0]], ["dict", [], []], [layout], parts)
    return files | {manifest.NAME: b"".join(sections)}
