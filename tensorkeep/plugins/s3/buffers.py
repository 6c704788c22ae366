"""Many buffers taken as one run of bytes."""

import base64
import bisect
import hashlib
import io
import itertools
from collections.abc import Iterator, Sequence

from fastcrc import crc32

_SEND_BYTES = 2 << 20
_GATHER_BYTES = 128 << 10


class Span:
    """The bytes of `buffers`, end to end, without a copy."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        self.buffers = [buffer for buffer in buffers if buffer]
        self._starts = [0, *itertools.accumulate(map(len, self.buffers))]
        self.size = self._starts[-1]

    def pieces(self, start: int, end: int) -> Iterator[memoryview]:
        """The views that make up the bytes from `start` to `end`, or to the end of the span."""
        index, end = bisect.bisect_right(self._starts, start) - 1, min(end, self.size)
        while start < end:
            base = self._starts[index]
            yield self.buffers[index][start - base : end - base]
            index += 1
            start = self._starts[index]

    def split(self, step: int) -> list["Span"]:
        return [Span(list(self.pieces(at, at + step))) for at in range(0, self.size, step)]

    def checksum(self, algorithm: str) -> dict[str, str]:
        """The request parameter that has the server verify these bytes."""
        if algorithm == "md5":
            md5 = hashlib.md5(usedforsecurity=False)
            for buffer in self.buffers:
                md5.update(buffer)
            return {"ContentMD5": base64.b64encode(md5.digest()).decode()}
        crc = 0
        for buffer in self.buffers:
            crc = crc32.iso_hdlc(buffer, crc)
        return {"ChecksumCRC32": base64.b64encode(crc.to_bytes(4)).decode()}


class Body:
    """A span as the file that boto sends. Large buffers go to the socket as they are."""

    def __init__(self, span: Span) -> None:
        self.tried = False
        self._span = span
        self._position = 0

    def read(self, size: int = -1) -> bytes | memoryview:
        """The next bytes: however many suit, since the sender takes whatever it gets."""
        at = self._position
        data: bytes | memoryview = next(self._span.pieces(at, at + _SEND_BYTES), b"")
        if len(data) < _GATHER_BYTES:  # A copy costs less than a system call for each.
            data = b"".join(self._span.pieces(at, at + _GATHER_BYTES))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._span.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position
