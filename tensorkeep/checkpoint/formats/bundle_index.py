"""The index of a TensorBundle: a LevelDB table whose values are protocol buffers. No I/O here."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec import Struct

from ...runtime.table import Shape
from .. import limits
from ..boxes import Box
from ..impostors import CUT_SHORT
from .crc import CRC32C
from .opening import MalformedError, UnsupportedError

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_TRAILER_SIZE = 5
_VERSION = 1
_MAX_KEY_EXPANSION = 64  # TensorFlow spells out every 16th key.
_MASK_DELTA = 0xA282EAD8
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_BEFORE_SHAPE = re.compile(rb"\x08[\x00-\x7f]\x12[\x00-\x7f]")  # The dtype, and the shape's size.
# The fields of an entry that follow its dtype and shape: shard, offset, size and CRC.
_AFTER_SHAPE = re.compile(rb"((?:\x18%b)?)\x20(%b)(\x28%b)\x35(.{4})" % ((_VARINT,) * 3), re.DOTALL)


class Entry(Struct, gc=False):
    """A tensor or a slice of one. A tensor that is in `slices` has no bytes of its own."""

    dtype: int = 0
    shape: Shape = ()
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    slices: tuple[bytes, ...] = ()


class Index(Struct):
    shard_count: int
    big_endian: bool
    entries: dict[bytes, Entry]


def decode(data: bytes) -> Index:
    if len(data) < _FOOTER_SIZE or not data.endswith(_MAGIC):
        raise MalformedError(f"it does not end as a TensorFlow index does, {CUT_SHORT}")
    try:
        table = _table(data)
        header = dict(_fields(table.pop(b"")))
        if dict(_fields(header.get(3, b""))).get(2, 0) > _VERSION:
            raise UnsupportedError("it is in a later version of TensorFlow's format")
        entries = {key: _entry(value) for key, value in table.items()}
        return Index(+header.get(1, 0), header.get(2) == 1, entries)
    except (LookupError, TypeError):  # A field is cut short, or is of the wrong kind.
        raise MalformedError("its entries are malformed") from None


def unmask(masked: int) -> int:
    """The CRC that LevelDB stores as `masked`."""
    rotated = masked - _MASK_DELTA & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends. Raises `IndexError`."""
    value = shift = 0
    while (byte := data[at]) > 0x7F:
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise IndexError(at)
    return value | byte << shift, at + 1


def slice_of(name: bytes, shape: Shape, encoded: bytes) -> tuple[bytes, Box]:
    """The key of the entry that holds one of a tensor's `slices`, and the box that it is."""
    try:
        extents = [dict(_fields(extent)) for _, extent in _fields(encoded)]
        pairs = [(+extent.get(1, 0), +extent.get(2, -1)) for extent in extents]
        sizes = tuple(whole if n < 0 else n for (_, n), whole in zip(pairs, shape, strict=True))
    except (LookupError, TypeError, ValueError):
        raise MalformedError(f"a slice of {name!r:.200} is malformed") from None
    if any(number >> 62 > 0 for pair in pairs for number in pair):
        raise MalformedError(f"a slice of {name!r:.200} lies outside it")
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(shape)]) if shape else b"\0"
    bounds = b"".join(_ordered(number) for pair in pairs for number in pair)
    return b"\0%b\0\1%b%b" % (escaped, rank, bounds), Box(tuple(at for at, _ in pairs), sizes)


def _ordered(number: int) -> bytes:
    """A signed number in bytes that sort as it does."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def _table(data: bytes) -> dict[bytes, bytes]:
    footer = data[-_FOOTER_SIZE:]
    _, at = varint(footer, varint(footer, 0)[1])  # Past the handle of an unused block.
    table: dict[bytes, bytes] = {}
    floor, budget = 0, [min(_MAX_KEY_EXPANSION * len(data), limits.MAX_SECTION_BYTES)]
    for _, handle in _block(data, footer[at:], 0, budget)[0]:
        pairs, floor = _block(data, handle, floor, budget)
        table.update(pairs)
    if len(table) > limits.MAX_TENSORS:
        raise UnsupportedError(f"it has more than {limits.MAX_TENSORS:,} tensors, the limit")
    return table


def _block(
    data: bytes, handle: bytes, floor: int, budget: list[int]
) -> tuple[list[tuple[bytes, bytes]], int]:
    """The keys and values in a block that begins no sooner than `floor`, and where it ends.

    Keys share their beginnings, so a small block can spell huge ones: they draw on `budget`.
    """
    begin, at = varint(handle, 0)
    end = begin + varint(handle, at)[0]
    if begin < floor or end + _TRAILER_SIZE > len(data):
        raise MalformedError("its blocks overlap, or lie outside it")
    stored = int.from_bytes(data[end + 1 : end + _TRAILER_SIZE], "little")
    if CRC32C.of(data[begin : end + 1]) != unmask(stored):
        raise MalformedError("its bytes do not match the checksum")
    if data[end]:
        raise UnsupportedError("it is compressed, which TensorFlow's own writer never does")
    restarts = int.from_bytes(data[end - 4 : end], "little")
    block = data[begin : max(end - 4 - 4 * restarts, begin)]
    pairs, key, at = [], b"", 0
    while at < len(block):
        shared, fresh, size = block[at], block[at + 1], block[at + 2]
        if shared | fresh | size < 0x80:
            at += 3
        else:
            shared, at = varint(block, at)
            fresh, at = varint(block, at)
            size, at = varint(block, at)
            budget[0] -= shared
            if budget[0] < 0:
                raise MalformedError("its names are impossibly long")
        key = key[:shared] + block[at : at + fresh]
        at += fresh + size
        pairs.append((key, block[at - size : at]))
    return pairs, end


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number of each field of a protocol buffer, and its value: an int, or bytes."""
    at, end = 0, len(message)
    while at < end:
        tag, at = (message[at], at + 1) if message[at] < 0x80 else varint(message, at)
        kind = tag & 7
        if kind in (0, 2):
            value, at = (message[at], at + 1) if message[at] < 0x80 else varint(message, at)
            yield tag >> 3, message[at : at + value] if kind else value
            at += value if kind else 0
        else:
            size = {1: 8, 5: 4}[kind]
            yield tag >> 3, int.from_bytes(message[at : at + size], "little")
            at += size
    if at > end:
        raise IndexError(at)


def _entry(message: bytes) -> Entry:
    """Most differ from many others only in their offset and CRC, so the rest is parsed once."""
    if _BEFORE_SHAPE.match(message):
        shape_end = 4 + message[3]
        if match := _AFTER_SHAPE.fullmatch(message, shape_end):
            shard, offset, size, crc = match.groups()
            like = _cached_entry(message[:shape_end] + shard + size)
            crc = unmask(int.from_bytes(crc, "little"))
            return Entry(like.dtype, like.shape, like.shard, varint(offset, 0)[0], like.size, crc)
    return _any_entry(message)


def _any_entry(message: bytes) -> Entry:
    fields = dict(_fields(message))
    get = fields.get
    slices = tuple(value for n, value in _fields(message) if n == 7) if 7 in fields else ()
    # A unary plus refuses bytes where a number belongs.
    shard, offset, size, crc = +get(3, 0), +get(4, 0), +get(5, 0), unmask(get(6, 0))
    return Entry(+get(1, 0), _shape(get(2, b"")), shard, offset, size, crc, slices)


_cached_entry = lru_cache(maxsize=1024)(_any_entry)


def _shape(message: bytes) -> Shape:
    return tuple(+dict(_fields(axis)).get(1, 0) for n, axis in _fields(message) if n == 2)
