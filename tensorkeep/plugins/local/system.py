"""System calls whose best form differs between kernels and filesystems."""

import contextlib
import ctypes
import errno
import fcntl
import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
"""The ways in which a filesystem says that it lacks a call."""
NO_LINKS = {*UNSUPPORTED, errno.EPERM, errno.EMLINK, errno.EXDEV}  # AFS links within a folder only.
NO_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
NO_ROOM = {errno.ENOSPC, errno.EDQUOT}

_IOV_MAX = max(os.sysconf("SC_IOV_MAX"), 16)
_BYTES_PER_CALL = 8 << 20  # Lets write-back start early, and keeps Ctrl-C prompt.
_SYNC_FILE_RANGE_WRITE = 2
_F_FULLFSYNC: int | None = getattr(fcntl, "F_FULLFSYNC", None)
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _sync_file_range:
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


def transfer(
    call: Callable[[list[memoryview], int], int], buffers: Sequence[memoryview]
) -> Iterator[int]:
    """Repeat the vectored `call(batch, bytes_done)` until `buffers` are done or it moves nothing.

    Yields each call's count. No Python code runs per buffer, as there may be many thousands.
    """
    ends = list(accumulate(map(len, buffers)))
    done, total = 0, ends[-1] if ends else 0
    while done < total:
        first = bisect_right(ends, done)
        stop = min(bisect_right(ends, done + _BYTES_PER_CALL), first + _IOV_MAX)
        head = buffers[first][done - ends[first] :][:_BYTES_PER_CALL]
        count = call([head, *buffers[first + 1 : stop]], done)
        if not count:
            return
        done += count
        yield count


def start_write_back(fd: int, offset: int, size: int) -> None:
    """Set the disk to work on a range now, so that `sync` has little left to wait for."""
    if _sync_file_range:
        _sync_file_range(fd, offset, size, _SYNC_FILE_RANGE_WRITE)  # `sync` reports any error.


def sync(fd: int) -> None:
    """Make a file durable. On macOS, plain `fsync` stops at the drive's cache."""
    if _F_FULLFSYNC is not None:
        with ignoring({*UNSUPPORTED, errno.ENOTTY}):
            fcntl.fcntl(fd, _F_FULLFSYNC)
            return
    with ignoring(UNSUPPORTED):
        os.fsync(fd)


def sync_directory(path: str) -> None:
    """Make the names in a directory durable. One that we may not read cannot be synced."""
    refusals = {errno.EACCES, errno.EPERM, errno.EBADF}
    with ignoring(refusals), opened(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
        sync(fd)


def cannot_commit(lack: str) -> io.UnsupportedOperation:
    return io.UnsupportedOperation(
        errno.ENOTSUP,
        f"This mount {lack}, so no file can be committed on it; if it shows a bucket, use the "
        "bucket's own URI, such as s3://... or gs://...",
    )


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def ignoring(codes: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise
