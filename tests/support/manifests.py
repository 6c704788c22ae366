"""Manifests as plain data, and back again with checksums that hold."""

import itertools
import struct

import msgspec
from xxhash import xxh3_128_digest as digest


def preamble(version, head_size, head_digest):
    fields = struct.pack("<8sIQ16s", b"\x89TKEEP\r\n", version, head_size, head_digest)
    return fields + digest(fields)


def without_checksums(data):
    """The head, less its list of parts, and the parts."""
    end = 52 + int.from_bytes(data[12:20], "little")
    head = msgspec.msgpack.decode(data[52:end])
    bounds = itertools.accumulate((size for size, _ in head.pop("parts")), initial=end)
    return head, [msgspec.msgpack.decode(data[a:b]) for a, b in itertools.pairwise(bounds)]


def with_checksums(head, parts, alter=bytes, *, version=1):
    """A manifest. `alter` may change the bytes of each section before they are hashed."""
    sections = [alter(msgspec.msgpack.encode(p)) for p in parts] if isinstance(parts, list) else []
    listed = {"parts": [(len(section), digest(section)) for section in sections]}
    encoded = alter(msgspec.msgpack.encode(listed | head))
    return preamble(version, len(encoded), digest(encoded)) + encoded + b"".join(sections)
