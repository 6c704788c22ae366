"""Turning an index's bytes into JSON values, within limits that hold before memory is spent.

A few stored bytes can inflate to millions of values. A real index cannot be that dense: each entry
has a random id, and writers compress by at most 230 to 1. So beyond a fixed allowance, each kind of
value has to be paid for with stored bytes, at a rate that no real index falls short of.
"""

import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import limits

_FREE_TEXT, _TEXT_PER_BYTE = 32 << 20, 300
_FREE_VALUES = 1_000_000
_CONTAINERS_PER_BYTE, _ITEMS_PER_BYTE, _FIELDS_PER_BYTE = 0.5, 6, 25
_MOST_VALUES = 10_000_000
"""Of containers, and of list items. The longest real text has room for fewer."""
_MOST_FIELDS = 30_000_000
_MOST_NAMES = 2_000_000
_MOST_MEMBERS = 250_000
_MOST_DIGITS = 100
_FREE_ENTRIES, _ENTRIES_PER_ATTEMPT = 100_000, 8

_READ_SIZE, _TEXT_SIZE = 4 << 10, 1 << 20
_GZIP = zlib.MAX_WBITS | 16
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"{}[],:'))


def parse(data: bytes, max_text: int) -> Any:
    """The gzipped JSON in `data`. Raises `ValueError` for damage, and past a limit."""
    return json.loads(_text(data, max_text), object_hook=_Tally().add, parse_int=_integer)


def _text(data: bytes, max_text: int) -> str:
    limit = min(max_text, _FREE_TEXT + _TEXT_PER_BYTE * len(data))
    text, census = bytearray(), _Census(len(data))
    for more in _inflate(data):
        text += more
        limits.check_size("text", len(text), limit)
        census.add(more)
    census.finish()
    # One such character makes Python spend four bytes on each of the others.
    if not text.isascii():
        limits.check_size("text, which is not ASCII,", len(text), limit // 4)
    return text.decode("utf-8-sig")


def _inflate(data: bytes) -> Iterator[bytes]:
    """The text of any number of gzip members, in pieces of about a mebibyte."""
    member, members, text = None, 0, bytearray()
    for start in range(0, len(data), _READ_SIZE):
        rest = data[start : start + _READ_SIZE]
        while rest:
            if member is None:
                _check("gzip members", members := members + 1, _MOST_MEMBERS)
                member = zlib.decompressobj(_GZIP)
            try:
                text += member.decompress(rest)
            except zlib.error as error:
                raise ValueError(f"it does not decompress, or fails its CRC: {error}") from None
            rest, member = member.unused_data, None if member.eof else member
        if len(text) >= _TEXT_SIZE:
            yield bytes(text)
            text.clear()
    if member:
        raise ValueError("it is cut short")
    yield bytes(text)


class _Census:
    """Counts the values of a JSON text by the punctuation that lies outside its strings."""

    def __init__(self, stored_size: int) -> None:
        self._stored_size = stored_size
        self._punctuation = bytearray()
        self._containers = self._commas = self._fields = 0
        self._is_in_string = self._is_escaped = False

    def add(self, text: bytes) -> None:
        if self._is_escaped and text:
            text, self._is_escaped = text[1:], False
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._is_escaped = text.endswith(b"\\")
        marks = np.frombuffer(text.translate(None, _NOT_PUNCTUATION), np.uint8)
        if not len(marks):
            return
        is_quote = marks == ord('"')
        is_inside = np.logical_xor.accumulate(is_quote) ^ self._is_in_string
        self._is_in_string = bool(is_inside[-1])
        outside = marks[~(is_inside | is_quote)].tobytes()
        self._punctuation += outside
        self._containers += outside.count(b"{") + outside.count(b"[")
        self._commas += outside.count(b",")
        self._fields += outside.count(b":")
        items = self._commas - self._fields
        _check("lists and objects", self._containers, self._paid(_CONTAINERS_PER_BYTE))
        _check("list items", items, self._paid(_ITEMS_PER_BYTE))
        _check("fields", self._fields, self._paid(_FIELDS_PER_BYTE, _MOST_FIELDS))

    def finish(self) -> None:
        """An object is built whole before its names can be counted, so bound it here."""
        if self._fields > _MOST_NAMES and b":," * _MOST_NAMES in self._punctuation:
            raise ValueError(f"one of its objects has more than {_MOST_NAMES:,} fields")

    def _paid(self, rate: float, most: int = _MOST_VALUES) -> int:
        return min(most, _FREE_VALUES + int(rate * self._stored_size))


class _Tally:
    """Sees each object as it is parsed, and stops the parser once they cannot be a run's."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._attempts: set[str] = set()
        self._entries = 0

    def add(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._names.update(fields)
        _check("different names", len(self._names), _MOST_NAMES)
        if type(attempt := fields.get("attempt")) is str:
            self._attempts.add(attempt)
            self._entries += 1
            if self._entries > _FREE_ENTRIES + _ENTRIES_PER_ATTEMPT * len(self._attempts):
                raise ValueError("it lists the same saves over and over")
        return fields


def _integer(digits: str) -> int:
    _check("digits in a number", len(digits), _MOST_DIGITS)  # They take quadratic time.
    return int(digits)


def _check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"it has too many {what}: the limit for it is {limit:,}")
