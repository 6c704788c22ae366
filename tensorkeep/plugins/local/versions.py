"""A file's version is its size and modification time, which are the same on every host.

Inode numbers are no part of it: some mounts make them up for each host, and again after eviction.

The kernel's clock ticks slowly, so each commit sets the time itself: to the nanosecond, and later
than that of the file it replaces. Where a filesystem rounds times, a file that is deleted and
written again can still get the same one, so there a digest of its first bytes is added. A
manifest, an index and a single-file checkpoint all begin with a checksum of their content.
"""

import errno
import os
import stat
import time

from xxhash import xxh3_64_hexdigest

from tensorkeep import filesystem as fs

from . import lookup
from .system import UNSUPPORTED, ignoring, opened

_COARSE_NS = 10**7
_TICKS_NS = (1, 10**3, _COARSE_NS, 10**9, 2 * 10**9)  # From ext4's resolution up to FAT's.
_MAX_LEAD_NS = 3600 * 10**9  # A time further ahead than this was not set by us.
_DIGESTED_BYTES = 64 << 10
_KERNEL_TICK_SECONDS = 0.02


class _CoarseVersion(str):
    """The version of a file whose time is rounded: "size-time+digest", or "size-time+".

    A listing leaves the digest out, or it would have to open every file. Such a version matches
    any that has the same size and time.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str) or "+" not in other:
            return False
        return self.startswith(other) or other.startswith(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.partition("+")[0])


def version_of(status: os.stat_result, fd: int | None = None) -> str | None:
    """The version of a regular file, which is exact if `fd` is open on it."""
    if not stat.S_ISREG(status.st_mode):
        return None
    version = f"{status.st_size:x}-{status.st_mtime_ns:x}"
    if status.st_mtime_ns % _COARSE_NS:
        return version
    if fd is None or not status.st_size:
        return _CoarseVersion(f"{version}+")
    return _CoarseVersion(f"{version}+{xxh3_64_hexdigest(os.pread(fd, _DIGESTED_BYTES, 0))}")


def describe(status: os.stat_result, fd: int | None = None, *, is_symlink: bool = False) -> fs.Stat:
    is_directory = stat.S_ISDIR(status.st_mode)
    return fs.Stat(
        0 if is_directory else status.st_size,
        version_of(status, fd),
        status.st_mtime_ns,
        is_directory=is_directory,
        is_symlink=is_symlink,
    )


def stat_path(store: None, path: str) -> fs.Stat:
    """What is at `path` now. The error for a broken link has its target as `filename2`."""
    status = lookup.fresh_lstat(path)
    if is_symlink := stat.S_ISLNK(status.st_mode):
        try:
            status = lookup.fresh_stat(path)
        except FileNotFoundError as error:
            with ignoring({errno.ENOENT, errno.EINVAL}):  # The link itself has just gone.
                error.filename2 = os.readlink(path)
            raise
    if isinstance(version_of(status), _CoarseVersion):
        unreadable = {errno.EACCES, errno.EPERM, *lookup.GONE}
        with ignoring(unreadable), opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
            return describe(os.fstat(fd), fd, is_symlink=is_symlink)
    return describe(status, is_symlink=is_symlink)


def find(path: str) -> fs.Stat | None:
    try:
        return stat_path(None, path)
    except FileNotFoundError:
        return None


def stamp(path: str, replaced: fs.Stat | None) -> None:
    """Give the file at `path` a modification time that no earlier version has had."""
    now, refusals = time.time_ns(), {*UNSUPPORTED, errno.EPERM}
    floor = replaced.mtime_ns if replaced else None
    with ignoring(refusals):
        os.utime(path, ns=(now, now))
        if floor is None or not -_TICKS_NS[-1] <= floor - now <= _MAX_LEAD_NS:
            return
        for tick in _TICKS_NS:
            if os.stat(path).st_mtime_ns > floor:
                return
            os.utime(path, ns=(now, floor + tick))
        return
    # A mount that takes no time from us can still be asked for its own, once that has moved on.
    if floor is not None and os.stat(path).st_mtime_ns == floor:
        time.sleep(_KERNEL_TICK_SECONDS)
        with ignoring(refusals):
            os.utime(path)
