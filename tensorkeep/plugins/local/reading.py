"""Reading local files."""

import errno
import mmap
import os
import stat
from collections.abc import Sequence

from tensorkeep import filesystem as fs

from . import lookup
from .appends import AppendCheck
from .system import opened, transfer
from .versions import version_of


class Reader:
    """An open descriptor, which on a disk keeps its bytes when the file is replaced or deleted.

    Other programs write in place, though, and other hosts can take the file away, so a pinned
    reader looks at the file after each read. `read` goes on with a log that was only appended to,
    which takes a digest of all that it returns. `read_many` fills tensors, and accepts no change.
    """

    def __init__(self, store: None, path: str, *, version: fs.Version | None) -> None:
        self._path = path
        self._pinned = version is not None
        self._fd = -1
        try:
            self._open(version)
        except BaseException as error:
            self.close()
            if self._pinned and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise fs.FileChangedError(path) from None
            raise

    def _open(self, version: fs.Version | None) -> None:
        # Only a regular file has a version. If a pipe has taken its place, opening must not wait.
        flags = os.O_RDONLY | (os.O_NONBLOCK if self._pinned else 0)
        try:
            self._fd = os.open(self._path, flags)
        except OSError as error:
            if error.errno not in lookup.GONE:
                raise
            lookup.fresh_stat(self._path)  # The answer may have come from the mount's cache.
            self._fd = os.open(self._path, flags)
        self._refresher = lookup.Refresher(self._path)
        self._refresher.refresh()  # A mount may still cache the attributes of a replaced file.
        self.status = os.fstat(self._fd)
        if self._pinned and version_of(self.status, self._fd) != version:
            raise fs.FileChangedError(self._path)
        if stat.S_ISDIR(self.status.st_mode):
            raise IsADirectoryError(self._path)
        if self._pinned:
            self._appends = AppendCheck(self._fd, self.status.st_size)
        is_stream = stat.S_ISFIFO(self.status.st_mode) or stat.S_ISCHR(self.status.st_mode)
        self._stream_position = 0 if is_stream else None

    def read(self, offset: int, out: memoryview) -> int:
        return self._read(offset, [out], may_grow=True)

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        return self._read(offset, buffers, may_grow=False)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            try:
                os.close(fd)
            except OSError as error:
                if error.errno not in lookup.GONE:
                    raise

    def _read(self, offset: int, buffers: Sequence[memoryview], *, may_grow: bool) -> int:
        if self._stream_position is not None:
            if offset != self._stream_position:
                raise OSError(errno.ESPIPE, "A pipe or a device can only be read in order")
            filled = sum(transfer(lambda batch, _: os.readv(self._fd, batch), buffers))
            self._stream_position = offset + filled
            return filled
        try:
            count = sum(
                transfer(lambda batch, at: os.preadv(self._fd, batch, offset + at), buffers)
            )
            if not self._pinned:
                return count
            self._appends.record(offset, buffers[0][:count] if may_grow else None)
            self._refresher.refresh()
            then, now = self.status, os.fstat(self._fd)
            if (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                return count
            if may_grow and now.st_size > then.st_size:
                kept = self._appends.read_original(offset, buffers[0])
                if kept is not None:
                    return kept
        except OSError as error:
            if error.errno not in lookup.GONE:
                raise
        raise fs.FileChangedError(self._path)


def map_file(store: None, path: str) -> memoryview:
    lookup.fresh_stat(path)
    with opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.ENODEV, "A pipe or a device cannot be mapped")
        return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_READ) if status.st_size else b"")
