"""Reading local files."""

import errno
import mmap
import os
import stat
from collections.abc import Sequence

from tensorkeep import filesystem as fs

from .system import opened, transfer
from .versions import version_of

_WITNESS_BYTES = 4096


class Reader:
    """An open descriptor, which keeps its bytes when the file is replaced or deleted.

    Other programs write in place, though, so a pinned reader looks at the file after each read.
    """

    def __init__(self, store: None, path: str, *, version: fs.Version | None) -> None:
        self._path = path
        self._pinned = version is not None
        try:
            self._fd = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            if self._pinned:
                raise fs.FileChangedError(path) from None
            raise
        try:
            self._status = os.fstat(self._fd)
            if self._pinned and version_of(self._status) != version:
                raise fs.FileChangedError(path)
            if stat.S_ISDIR(self._status.st_mode):
                raise IsADirectoryError(path)
            self._witness = self._last_bytes() if self._pinned else b""
        except BaseException:
            self.close()
            raise
        is_stream = stat.S_ISFIFO(self._status.st_mode) or stat.S_ISCHR(self._status.st_mode)
        self._stream_position = 0 if is_stream else None

    def read(self, offset: int, out: memoryview) -> int:
        return self.read_many(offset, [out])

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if self._stream_position is not None:
            if offset != self._stream_position:
                raise OSError(errno.ESPIPE, "A pipe or a device can only be read in order")
            filled = sum(transfer(lambda batch, _: os.readv(self._fd, batch), buffers))
            self._stream_position = offset + filled
            return filled
        filled = sum(transfer(lambda batch, at: os.preadv(self._fd, batch, offset + at), buffers))
        return self._of_pinned_version(offset, filled) if self._pinned else filled

    def close(self) -> None:
        os.close(self._fd)

    def _of_pinned_version(self, offset: int, filled: int) -> int:
        then, now = self._status, os.fstat(self._fd)
        if (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
            return filled
        if now.st_size > then.st_size and self._last_bytes() == self._witness:
            return max(0, min(filled, then.st_size - offset))  # A log that is being appended to.
        raise fs.FileChangedError(self._path)

    def _last_bytes(self) -> bytes:
        size = min(self._status.st_size, _WITNESS_BYTES)
        return os.pread(self._fd, size, self._status.st_size - size) if size else b""


def map_file(store: None, path: str) -> memoryview:
    with opened(path, os.O_RDONLY) as fd:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(path)
        return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ) if status.st_size else b"")
