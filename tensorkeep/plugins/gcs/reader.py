"""Ranged reads, streamed into the caller's buffers and resumed where they broke off."""

import errno
import re
from collections.abc import Sequence
from http.client import HTTPResponse

from tensorkeep import filesystem as fs

from .checksums import crc32c, encode_crc
from .client import Client
from .names import Name, object_name

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(-?\d+)/(\d+)")
_CRC = re.compile(r"crc32c=([^,\s]+)")
_SKIP_BYTES = 1 << 20


class Reader:
    def __init__(self, client: Client, path: str, *, version: fs.Version | None) -> None:
        self._client = client
        self._name = object_name(path)
        self._generation = None if version is None else str(version)

    def read(self, offset: int, out: memoryview) -> int:
        return self.read_many(offset, [out])

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        download = _Download(self._client, self._name, self._generation, offset, fs.Rope(buffers))
        self._client.retry.run(download.advance, progress=lambda: download.furthest)
        return download.filled


class _Download:
    """One range of one generation: the pinned one, or else the one that its first byte is from."""

    def __init__(
        self, client: Client, name: Name, pinned: str | None, offset: int, out: fs.Rope
    ) -> None:
        self._client, self._name, self._offset, self._out = client, name, offset, out
        self._pinned = self._generation = pinned
        self.filled = self.furthest = 0

    def advance(self) -> None:
        try:
            while self.filled < len(self._out) and self._fetch():
                pass
        except FileNotFoundError:
            if self._generation is None:
                raise
            if self._pinned is None:
                raise self._start_again("The object was replaced during the read") from None
            reason = "The object was replaced or deleted since it was opened; open it again"
            raise fs.FileChangedError(errno.ESTALE, reason) from None

    def _fetch(self) -> bool:
        """Ask for what is missing. Returns whether the object goes on after what came."""
        client, start = self._client, self._offset + self.filled
        target = client.target(
            f"/download{self._name.url}", alt="media", generation=self._generation
        )
        headers = {
            "Range": f"bytes={start}-{self._offset + len(self._out) - 1}",
            "Accept-Encoding": "gzip",  # Or an object stored as gzip comes inflated, and whole.
        }
        with client.lane(), client.request("GET", target, headers, accept=[416]) as reply:
            if reply.status == 416:
                reply.read()
                return False
            self._check_identity(reply)
            first, end, size = _extent(reply)
            if start >= size:
                return False
            if not first <= start < end:
                raise ConnectionError(f"Bytes from {start} were asked for, but {first} came")
            _skip(reply, start - first)
            self._receive(reply, end - start)
        if self._offset == 0 and self.filled == size:
            self._verify(reply)
        return end < size

    def _check_identity(self, reply: HTTPResponse) -> None:
        generation = reply.getheader("X-Goog-Generation", self._generation)
        if self._generation not in (None, generation):
            raise FileNotFoundError  # This server ignores the pin.
        self._generation = generation
        stored = reply.getheader("X-Goog-Stored-Content-Encoding", "identity")
        if (stored == "gzip") != (reply.getheader("Content-Encoding") == "gzip"):
            raise OSError(errno.EIO, "The object was recoded on its way here; check any proxy")

    def _receive(self, reply: HTTPResponse, size: int) -> None:
        for buffer in self._out.cut(self.filled, self.filled + size).buffers:
            while buffer:
                count = _read_some(reply, buffer)
                buffer = buffer[count:]
                self.filled += count
                self.furthest = max(self.furthest, self.filled)

    def _verify(self, reply: HTTPResponse) -> None:
        """The stored checksum covers a whole object, so only a whole read can use it."""
        stored = _CRC.search(reply.getheader("X-Goog-Hash", ""))
        if stored and stored[1] != encode_crc(crc32c(self._out.cut(0, self.filled))):
            raise self._start_again("The bytes that arrived do not have the object's CRC32C")

    def _start_again(self, reason: str) -> ConnectionError:
        self.filled, self._generation = 0, self._pinned
        return ConnectionError(reason)


def _extent(reply: HTTPResponse) -> tuple[int, int, int]:
    """Where the reply's bytes start and end in the object, and the object's size."""
    if match := _CONTENT_RANGE.fullmatch(reply.getheader("Content-Range", "")):
        return int(match[1]), int(match[2]) + 1, int(match[3])
    size = reply.getheader("X-Goog-Stored-Content-Length") or reply.length
    if reply.status != 200 or size is None:
        raise ConnectionError("The reply does not say which bytes it holds")
    return 0, int(size), int(size)


def _read_some(reply: HTTPResponse, buffer: memoryview) -> int:
    if not (count := reply.readinto(buffer)):
        raise ConnectionError("The connection closed in the middle of a reply")
    return count


def _skip(reply: HTTPResponse, size: int) -> None:
    """Get past the start of an object whose server ignored our range."""
    scratch = memoryview(bytearray(min(size, _SKIP_BYTES)))
    while size:
        size -= _read_some(reply, scratch[:size])
