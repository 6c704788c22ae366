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

from ..format import limits

_FREE_TEXT, _TEXT_PER_BYTE = 32 << 20, 300
_FREE_VALUES = 1_000_000
_CONTAINERS_PER_BYTE, _ITEMS_PER_BYTE, _FIELDS_PER_BYTE = 0.5, 6, 25
_MOST_VALUES = 6_000_000
"""Of containers, and also of list items. A real index reaches the limit on its text first."""
_MOST_LISTS = 2_000_000
MOST_FIELDS = 12_000_000
"""A real index with many short metrics can reach this limit, so writers check it too."""
_MOST_NAMES = 2_000_000
_MOST_MEMBERS = 250_000
_MOST_DIGITS = 400
_FREE_OBJECTS, _OBJECTS_PER_ATTEMPT = 100_000, 16

_READ_SIZE, _TEXT_SIZE = 4 << 10, 1 << 20
_GZIP = zlib.MAX_WBITS | 16
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"{}[],:'))
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def parse(data: bytes, max_text: int) -> Any:
    """The gzipped JSON in `data`. Raises `ValueError` for damage, and past a limit."""
    return json.loads(_text(data, max_text), object_hook=_Tally().add)


def _text(data: bytes, max_text: int) -> str:
    limit = min(max_text, _FREE_TEXT + _TEXT_PER_BYTE * len(data))
    text, census = bytearray(), _Census(len(data))
    for more in _inflate(data):
        text += more
        limits.check_size("text", len(text), limit)
        census.add(more)
    census.finish()
    # One character outside ASCII can make Python store every character in four bytes.
    if not text.isascii():
        limits.check_size("text, which is not ASCII,", len(text), limit // 4)
    return text.decode().removeprefix("\ufeff")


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
        self._objects = self._lists = self._commas = self._fields = 0
        self._is_in_string = self._is_escaped = False

    def add(self, text: bytes) -> None:
        # A long whole number takes quadratic time to parse.
        if b"0" * (_MOST_DIGITS + 1) in text.translate(_DIGITS_AS_ZERO):
            raise ValueError(f"it has more than {_MOST_DIGITS} digits in a row")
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
        self._objects += outside.count(b"{")
        self._lists += outside.count(b"[")
        self._commas += outside.count(b",")
        self._fields += outside.count(b":")
        items = self._commas - self._fields
        _check("lists and objects", self._objects + self._lists, self._paid(_CONTAINERS_PER_BYTE))
        _check("lists", self._lists, _MOST_LISTS)
        _check("list items", items, self._paid(_ITEMS_PER_BYTE))
        _check("fields", self._fields, self._paid(_FIELDS_PER_BYTE, MOST_FIELDS))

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
        self._objects = 0

    def add(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._names.update(fields)
        _check("different names", len(self._names), _MOST_NAMES)
        if type(attempt := fields.get("attempt")) is str:
            self._attempts.add(attempt)
        self._objects += 1
        if self._objects > _FREE_OBJECTS + _OBJECTS_PER_ATTEMPT * (len(self._attempts) + 1):
            raise ValueError("it lists the same saves over and over, or objects that are no saves")
        return fields


def _check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"it has too many {what}: the limit for it is {limit:,}")
