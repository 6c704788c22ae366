"""A file's version is its inode, size and modification time.

Inodes are reused at once and the kernel's clock ticks slowly, so two commits in a row could match
in all three. Each commit therefore sets the time itself, later than that of the file it replaces.
"""

import errno
import os
import stat
import time

from tensorkeep import filesystem as fs

from .system import UNSUPPORTED, ignoring

_TICKS_NS = (1, 10**3, 10**7, 10**9, 2 * 10**9)  # From ext4's resolution up to FAT's.
_MAX_LEAD_NS = 3600 * 10**9  # A time further ahead than this was not set by us.


def version_of(status: os.stat_result) -> str | None:
    if not stat.S_ISREG(status.st_mode):
        return None
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"


def describe(status: os.stat_result, *, is_symlink: bool = False) -> fs.Stat:
    is_directory = stat.S_ISDIR(status.st_mode)
    size = 0 if is_directory else status.st_size
    return fs.Stat(
        size,
        version_of(status),
        status.st_mtime_ns,
        is_directory=is_directory,
        is_symlink=is_symlink,
    )


def stamp(path: str, replaced: os.stat_result | None) -> None:
    """Give the file at `path` a modification time that no earlier version has had."""
    now = time.time_ns()
    with ignoring({*UNSUPPORTED, errno.EPERM}):
        os.utime(path, ns=(now, now))
        if replaced is None or replaced.st_mtime_ns > now + _MAX_LEAD_NS:
            return
        for tick in _TICKS_NS:
            if os.stat(path).st_mtime_ns > replaced.st_mtime_ns:
                return
            os.utime(path, ns=(now, replaced.st_mtime_ns + tick))
