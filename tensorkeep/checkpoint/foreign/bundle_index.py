"""The index of a TensorBundle: a LevelDB table whose values are protocol buffers. No I/O here."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from cramjam import DecompressionError, snappy
from msgspec import Struct

from ...runtime.table import Shape
from ..format import limits
from ..format.boxes import Box
from ..format.errors import CUT_SHORT
from .extents import CRC32C
from .opening import MalformedError, UnsupportedError

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_TRAILER_SIZE = 5
_VERSION = 1
_MAX_KEY_EXPANSION = 64  # TensorFlow spells out every 16th key.
_SNAPPY = 1
_MAX_SNAPPY_RATIO = 22  # Its longest copy makes 64 bytes of 3.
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


class _Budget(Struct):
    """The bytes that all blocks may still expand to, by compression and by shared key prefixes."""

    block_bytes: int
    key_bytes: int
    rows: int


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
    key_bytes = min(_MAX_KEY_EXPANSION * len(data), limits.MAX_SECTION_BYTES)
    floor, budget = (
        0,
        _Budget(limits.MAX_HEADER_BYTES, key_bytes, min(len(data), limits.MAX_TENSORS)),
    )
    for _, handle in _block(data, footer[at:], 0, budget)[0]:
        pairs, floor = _block(data, handle, floor, budget)
        table.update(pairs)
    return table


def _block(
    data: bytes, handle: bytes, floor: int, budget: _Budget
) -> tuple[list[tuple[bytes, bytes]], int]:
    """The keys and values in a block that begins no sooner than `floor`, and where it ends."""
    begin, at = varint(handle, 0)
    end = begin + varint(handle, at)[0]
    if begin < floor or end + _TRAILER_SIZE > len(data):
        raise MalformedError("its blocks overlap, or lie outside it")
    stored = int.from_bytes(data[end + 1 : end + _TRAILER_SIZE], "little")
    if CRC32C.of(data[begin : end + 1]) != unmask(stored):
        raise MalformedError("its bytes do not match the checksum")
    block = _decompress(data[begin:end], data[end], budget) if data[end] else data[begin:end]
    restarts = int.from_bytes(block[-4:], "little")
    block = block[: -4 - 4 * restarts]
    pairs, key, at = [], b"", 0
    while at < len(block):
        shared, fresh, size = block[at], block[at + 1], block[at + 2]
        if shared | fresh | size < 0x80:
            at += 3
        else:
            shared, at = varint(block, at)
            fresh, at = varint(block, at)
            size, at = varint(block, at)
            budget.key_bytes -= shared
            if budget.key_bytes < 0:
                raise MalformedError("its names are impossibly long")
        key = key[:shared] + block[at : at + fresh]
        at += fresh + size
        pairs.append((key, block[at - size : at]))
        if len(pairs) > budget.rows:
            raise UnsupportedError(
                f"it has more entries than bytes, or than the limit of {limits.MAX_TENSORS:,}"
            )
    budget.rows -= len(pairs)
    return pairs, end


def _decompress(block: bytes, method: int, budget: _Budget) -> bytes:
    if method != _SNAPPY:
        raise UnsupportedError(f"it is compressed by method {method}, and not by Snappy")
    size, _ = varint(block, 0)
    budget.block_bytes -= size
    if budget.block_bytes < 0 or size > _MAX_SNAPPY_RATIO * len(block):
        raise UnsupportedError(
            f"a block of {len(block):,} bytes asks for {size:,}, and the limit is "
            f"{_MAX_SNAPPY_RATIO} times its size, or {limits.MAX_HEADER_BYTES:,} in all"
        )
    try:
        return bytes(snappy.decompress_raw(block))
    except DecompressionError:
        raise MalformedError("a block of it does not decompress") from None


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
    """Many entries differ only in offset and CRC, so what they share is parsed once."""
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
