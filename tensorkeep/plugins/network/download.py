"""One range of an object, streamed into the caller's buffers from as many replies as it takes."""

import re
from collections.abc import Sequence
from http.client import HTTPResponse

from tensorkeep import filesystem as fs

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(-?\d+)/(\d+)")
_SKIP_BYTES = 1 << 20


class Download:
    """Keeps the position. The plugin makes the requests, and sees that all are of one version."""

    def __init__(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self.filled = 0
        self.furthest = 0
        """The most that was ever filled, which is what counts as progress."""
        self._offset, self._out = offset, fs.Rope(buffers)
        self._size: int | None = None  # Of the whole object, once a reply has said.

    @property
    def position(self) -> int:
        """Where in the object the next byte is from."""
        return self._offset + self.filled

    @property
    def is_done(self) -> bool:
        at_end = self._size is not None and self.position >= self._size
        return at_end or self.filled == len(self._out)

    @property
    def missing(self) -> str:
        """What to ask for in a Range header."""
        return f"bytes={self.position}-{self._offset + len(self._out) - 1}"

    def whole_object(self) -> fs.Rope | None:
        """What has arrived, if that is all of the object."""
        is_whole = self._offset == 0 and self.filled == self._size
        return self._out.cut(0, self.filled) if is_whole else None

    def receive(self, reply: HTTPResponse, *, stated_size: str | None = None) -> None:
        """Take what is missing from `reply`. `stated_size` serves if HTTP's headers give none."""
        first, end, self._size = _extent(reply, stated_size)
        start = self.position
        if start >= self._size:
            return
        if not first <= start < end:
            raise ConnectionError(f"Bytes from {start} were asked for, but {first} came")
        _skip(reply, start - first)
        for buffer in self._out.cut(self.filled, end - self._offset).buffers:
            while buffer:
                count = _read_some(reply, buffer)
                buffer = buffer[count:]
                self.filled += count
                self.furthest = max(self.furthest, self.filled)

    def start_again(self) -> None:
        self.filled, self._size = 0, None


def _extent(reply: HTTPResponse, stated_size: str | None) -> tuple[int, int, int]:
    """Where the reply's bytes start and end in the object, and the object's size."""
    if match := _CONTENT_RANGE.fullmatch(reply.getheader("Content-Range", "")):
        return int(match[1]), int(match[2]) + 1, int(match[3])
    size = stated_size or reply.length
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
