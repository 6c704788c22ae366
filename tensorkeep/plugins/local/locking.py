"""The lock under which a directory's names change, which makes a check and a rename one step.

Every commit, rename and delete takes it, for a few system calls and never while data moves.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator

from tensorkeep import filesystem as fs

from .system import UNSUPPORTED, ignoring, opened

LOCK_NAME = ".tensorkeep-lock"
_NO_FLOCK = {*UNSUPPORTED, errno.ENOLCK, errno.EBADF, errno.EACCES}
_ABANDONED_AFTER_SECONDS = 60.0


@contextlib.contextmanager
def locked(*directories: str) -> Iterator[None]:
    """Exclude other threads and processes. Locks are taken in one order, so none can deadlock."""
    by_identity = {(s.st_ino, s.st_dev): path for path in directories for s in [os.stat(path)]}
    with contextlib.ExitStack() as stack:
        for _, directory in sorted(by_identity.items()):
            try:
                stack.enter_context(_flock(directory))
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                stack.enter_context(_marker(os.path.join(directory, LOCK_NAME)))
        yield


@contextlib.contextmanager
def _flock(directory: str) -> Iterator[None]:
    """Leaves nothing on disk, and dies with its process."""
    with opened(directory, os.O_RDONLY | os.O_DIRECTORY) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if a forked child shares `fd`.


@contextlib.contextmanager
def _marker(path: str) -> Iterator[None]:
    """Where there is no `flock`: `mkdir` has one winner on every filesystem."""
    holder, since = None, time.monotonic()
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            break
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            if holder != (seen := (status.st_ino, status.st_mtime_ns)):
                holder, since = seen, time.monotonic()
            elif time.monotonic() - since > _ABANDONED_AFTER_SECONDS:
                os.rmdir(path)  # Timed by our own clock, since the file server's may differ.
        fs.check_cancelled()
        time.sleep(0.002)
    try:
        yield
    finally:
        with ignoring({errno.ENOENT}):
            os.rmdir(path)
