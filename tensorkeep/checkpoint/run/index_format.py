"""The index, as bytes: gzipped JSON. No I/O happens here."""

import gzip
import json
import os
import re
from bisect import bisect_left
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from ..format import attempts, limits
from ..format.errors import NewerFormatError
from . import index_limits, names
from .index import WRITER_VERSION, Entry, Index

VERSION = 1
MAX_BYTES = 256 << 20
"""The limit on the JSON text, before compression."""

_STEPS_PER_MEMBER = 32
_LISTS = ("steps", "claims", "damaged", "evidence", "trash", "held")
_UNPINNED = "unpinned_writer_version"
_ENTRY_FIELDS = {*Entry.__struct_fields__} - {"unknown"}
_INDEX_FIELDS = {"version", "nonce", "step_count", *Index.__struct_fields__} - {"unknown"}


class _Member(NamedTuple):
    """A gzip member. A gzip file is any number of them, and reads as their texts joined."""

    data: bytes
    text_size: int
    fields: int
    """An upper bound on the JSON fields in its text."""

    @classmethod
    def of(cls, text: str) -> "_Member":
        data = gzip.compress(text.encode(), compresslevel=1, mtime=0)
        return cls(data, len(text), text.count('":'))

    @classmethod
    def joined(cls, members: list["_Member"]) -> "_Member":
        data, text_sizes, fields = zip(*members, strict=True)
        return cls(b"".join(data), sum(text_sizes), sum(fields))


_OPENING = _Member.of(f'{{"version": {VERSION}, "steps": [')


class Encoder:
    """Keeps the members that it has compressed, so that a save pays only for the steps it changed.

    Without that, each save of a run that keeps thousands of steps would encode them all twice.
    """

    def __init__(self) -> None:
        self._encoded: dict[int, tuple[list[Entry], _Member]] = {}
        """Groups of neighbouring steps, by the first one's number."""
        self._start: tuple[list[Entry], _Member] = [], _OPENING
        """The steps of all those groups, and the file as far as their end."""

    def encode(self, index: Index) -> bytes:
        """Raises `ValueError` for an index that `decode` would refuse for its size."""
        start, latest = self._all_but_latest(index.steps)
        # S3's versions are hashes of the content. Without a nonce, an index could return to an
        # earlier version, and a delayed conditional write would then succeed.
        rest = {"nonce": os.urandom(16).hex(), "step_count": len(index.steps)}
        rest |= _fields(msgspec.structs.replace(index, steps=[]))
        rest |= {name: list(map(_fields, getattr(index, name))) for name in _LISTS if name in rest}
        if index.pins and index.writer_version < WRITER_VERSION:
            rest |= {"writer_version": WRITER_VERSION, _UNPINNED: index.writer_version}
        end = _Member.of(f"{_listed(latest)}], {json.dumps(rest).removeprefix('{')}")
        whole = _Member.joined([start, end])
        limits.check_size("index", whole.text_size, MAX_BYTES)
        if whole.fields > index_limits.MOST_FIELDS:
            raise ValueError(
                f"its index is limited to {index_limits.MOST_FIELDS:,} numbers and ids"
            )
        return whole.data

    def _all_but_latest(self, steps: list[Entry]) -> tuple[_Member, list[Entry]]:
        """The file up to the last group of steps, and that group. Most saves change no other."""
        earlier, start = self._start
        latest = steps[len(earlier) :]
        if not 0 < len(latest) <= _STEPS_PER_MEMBER or steps[: len(earlier)] != earlier:
            *groups, latest = _grouped(steps, list(self._encoded))
            self._encoded = encoded = {g[0].step: (g, self._member(g)) for g in groups}
            start = _Member.joined([_OPENING, *(member for _, member in encoded.values())])
            self._start = steps[: len(steps) - len(latest)], start
        return start, latest

    def _member(self, group: list[Entry]) -> _Member:
        earlier = self._encoded.get(group[0].step)
        return earlier[1] if earlier and earlier[0] == group else _Member.of(f"{_listed(group)}, ")


def _grouped(steps: list[Entry], earlier_firsts: list[int]) -> list[list[Entry]]:
    """Cut `steps` where they were cut before, and merge the groups that have grown small."""
    step_of = attrgetter("step")
    cuts = [0, *(bisect_left(steps, first, key=step_of) for first in earlier_firsts)]
    cuts += [*range(cuts[-1], len(steps), _STEPS_PER_MEMBER), len(steps)]
    groups: list[list[Entry]] = [[]]
    for begin, end in pairwise(cuts):
        if groups[-1] and begin < end and len(groups[-1]) + end - begin > _STEPS_PER_MEMBER:
            groups.append([])
        groups[-1] += steps[begin:end]
    return groups


def _listed(entries: list[Entry]) -> str:
    return json.dumps(list(map(_fields, entries)))[1:-1]


def _fields(record: Entry | Index) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(record)
    if record.unknown:
        fields.update(json.loads(fields.pop("unknown")))
    return fields


def decode(data: bytes, uri: object) -> Index:
    """Raises `ValueError` for damage."""
    try:
        fields = index_limits.parse(data, MAX_BYTES)
        if fields["version"] > VERSION:
            raise NewerFormatError.about(uri, fields["version"], VERSION)
        unpinned = fields.pop(_UNPINNED, None)
        if unpinned is not None and fields["writer_version"] == WRITER_VERSION:
            fields["writer_version"] = unpinned
        _set_unknown_aside(fields, _INDEX_FIELDS)
        for name in _LISTS:
            for at, entry in enumerate(fields.get(name, ())):
                fields[name][at] = _entry(entry)  # In place, so that it is never held twice.
        index = msgspec.convert(fields, Index)
    except (msgspec.ValidationError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is malformed: {error}") from None
    if not all(
        map(attempts.run_attempt_of, set().union(*(e.pooled or () for e in index.entries())))
    ):
        raise ValueError("it names a shard that is not a run's")
    steps = [entry.step for entry in index.steps]
    # Each member has only its own CRC, so only the count shows that a whole member is lost.
    if fields.get("step_count", len(steps)) != len(steps):
        raise ValueError("it has lost some of its steps")
    if steps != sorted(set(steps)):
        raise ValueError("its steps are out of order")
    return index


def _entry(fields: dict[str, Any]) -> Entry:
    _set_unknown_aside(fields, _ENTRY_FIELDS)
    entry = msgspec.convert(fields, Entry)
    ids = (*entry.attempts, entry.metrics_of) if entry.metrics_of else entry.attempts
    if names.step_of(entry.folder) != entry.step or not all(map(attempts.is_run_id, ids)):
        raise ValueError("it names a folder that is another step's, or not a run's")
    if entry.suffix and not re.fullmatch(attempts.SUFFIX, entry.suffix):
        raise ValueError("it has a suffix that no shard's name could have")
    return entry


def _set_unknown_aside(fields: dict[str, Any], known: set[str]) -> None:
    if unknown := fields.keys() - known:
        fields["unknown"] = json.dumps({name: fields[name] for name in sorted(unknown)})
