"""Writing local files."""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence

from tensorkeep import filesystem as fs

from . import system
from .directories import with_parents
from .locking import locked
from .staging import staging_path
from .versions import stamp, version_of

_WRITE_BACK_BYTES = 4 << 20
_DEFAULT_MODE = 0o666
# These may look like regular files, but stand for open descriptors and kernel settings.
_NOT_REPLACEABLE = ("/dev/fd/", "/dev/stdout", "/dev/stderr", "/proc/", "/sys/")


class DirectWriter:
    """Writes in place: to the end of a file, or to a device or a pipe."""

    def __init__(self, path: str, flags: int, mode: int = _DEFAULT_MODE) -> None:
        self._fd = os.open(path, os.O_WRONLY | flags, mode)
        self._path = path
        self._name_is_durable = not flags & os.O_CREAT

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        for _ in system.transfer(self._write, buffers):
            fs.check_cancelled()

    def sync(self) -> None:
        system.sync(self._fd)
        if not self._name_is_durable:
            system.sync_directory(os.path.dirname(os.path.realpath(self._path)))
            self._name_is_durable = True

    def commit(self) -> None:
        self.sync()
        self._close()

    def abort(self) -> None:
        self._close()

    def _write(self, batch: list[memoryview], done: int) -> int:
        return os.writev(self._fd, batch) or _no_progress()

    def _close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class StagedWriter(DirectWriter):
    """Writes a hidden file beside the target, and renames it into place."""

    def __init__(
        self, target: str, mode: int, *, if_absent: bool, if_version: fs.Version | None
    ) -> None:
        super().__init__(staging_path(target), os.O_CREAT | os.O_EXCL, mode)
        self._target, self._if_absent, self._if_version = target, if_absent, if_version
        self._size = self._written_back = 0

    def commit(self) -> None:
        if replaced := _status(self._target):
            self._inherit_access(replaced)
        system.sync(self._fd)
        self._close()
        directory = os.path.dirname(self._target)
        try:
            with locked(directory):
                self._publish()
            system.sync_directory(directory)
        except FileNotFoundError:
            reason = "The file or its folder was deleted before its commit ended; write it again"
            raise OSError(errno.ECANCELED, reason) from None

    def abort(self) -> None:
        with contextlib.suppress(OSError):  # A failed write may be reported again on closing.
            self._close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)

    def _write(self, batch: list[memoryview], done: int) -> int:
        count = os.pwritev(self._fd, batch, self._size) or _no_progress()
        self._size += count
        # Whole blocks only: a page that is on its way to disk may make the next write wait.
        end = self._size - self._size % _WRITE_BACK_BYTES
        if end > self._written_back:
            system.start_write_back(self._fd, self._written_back, end - self._written_back)
            self._written_back = end
        return count

    def _inherit_access(self, replaced: os.stat_result) -> None:
        """Keep the group, mode and owner, as far as this user and this filesystem can."""
        refusals = {*system.UNSUPPORTED, errno.EPERM, errno.EACCES}
        with system.ignoring(refusals):
            os.fchown(self._fd, -1, replaced.st_gid)
        with system.ignoring(refusals):
            os.fchmod(self._fd, replaced.st_mode & 0o777)
        with system.ignoring(refusals):
            os.fchown(self._fd, replaced.st_uid, -1)

    def _publish(self) -> None:
        current = _status(self._target)
        if self._if_version not in (None, current and version_of(current)):
            raise fs.FileChangedError(self._target)
        stamp(self._path, current)
        if self._if_absent:
            system.rename_exclusively(self._path, self._target)
        else:
            os.replace(self._path, self._target)


def new_writer(
    store: None,
    path: str,
    *,
    if_absent: bool,
    if_version: fs.Version | None,
    mode: int = _DEFAULT_MODE,
) -> DirectWriter:
    """A writer that accepts and refuses what Python's `open` does. `mode` is for a new file."""
    current = _status(path)
    if current and stat.S_ISDIR(current.st_mode):
        raise (FileExistsError if if_absent else IsADirectoryError)(path)
    if current and not if_absent:
        is_special = not stat.S_ISREG(current.st_mode) or path.startswith(_NOT_REPLACEABLE)
        if is_special and if_version is None:
            return DirectWriter(path, os.O_TRUNC)
        if not os.access(path, os.W_OK, effective_ids=True):
            # A rename would ignore the file's permissions. This raises the true reason.
            os.close(os.open(path, os.O_WRONLY))
        mode = current.st_mode & 0o777
    if not if_absent and os.path.islink(path):
        path = os.path.realpath(path)
    return with_parents(
        path, lambda: StagedWriter(path, mode, if_absent=if_absent, if_version=if_version)
    )


def new_appender(store: None, path: str) -> DirectWriter:
    return with_parents(path, lambda: DirectWriter(path, os.O_CREAT | os.O_APPEND))


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _no_progress() -> int:
    raise OSError(errno.ENOSPC, "The device takes no more bytes")
