"""Writing local files."""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence

from tensorkeep import filesystem as fs

from . import lookup, system
from .directories import device_of, link_exclusively, with_parents
from .locking import Lock, discard_staged
from .staging import staging_path
from .versions import find, stamp, stat_path

_WRITE_BACK_BYTES = 4 << 20
_DEFAULT_MODE = 0o666
# These may look like regular files, but stand for open descriptors and kernel settings.
_NOT_REPLACEABLE = ("/dev/fd/", "/dev/stdout", "/dev/stderr", "/proc/", "/sys/")
_devices_that_rename: set[int] = set()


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
        self,
        target: str,
        mode: int,
        *,
        replaced: os.stat_result | None,
        if_absent: bool,
        if_version: fs.Version | None,
    ) -> None:
        _check_can_rename(target)
        super().__init__(staging_path(target), os.O_CREAT | os.O_EXCL, mode)
        self._target, self._replaced = target, replaced
        self._if_absent, self._if_version = if_absent, if_version
        self._size = self._written_back = 0

    def commit(self) -> None:
        try:
            if self._replaced:
                self._inherit_access(_status(self._target) or self._replaced)
            system.sync(self._fd)
            self._close()
        except FileNotFoundError:  # FUSE says so of an open file that another host has deleted.
            raise _cancelled() from None
        try:
            if not self._create_without_lock():
                Lock(self._target).hold(self._path, self._publish)
            system.sync_directory(os.path.dirname(self._target))
        except OSError as error:
            if error.errno in system.NO_RENAME:
                raise system.cannot_commit("cannot rename") from None
            if error.errno not in lookup.GONE:
                raise
            # Not `FileChangedError`, which would say that the file was never published.
            raise _cancelled() from None

    def abort(self) -> None:
        with contextlib.suppress(OSError):  # A failed write may be reported again on closing.
            self._close()
        discard_staged(self._path)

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
        ours, refusals = os.fstat(self._fd), {*system.UNSUPPORTED, errno.EPERM, errno.EACCES}
        if _access_of(ours) == _access_of(replaced):
            return
        with system.ignoring(refusals):
            os.fchown(self._fd, -1, replaced.st_gid)
        with system.ignoring(refusals):
            os.fchmod(self._fd, replaced.st_mode & 0o777)
        with system.ignoring(refusals):
            os.fchown(self._fd, replaced.st_uid, -1)

    def _create_without_lock(self) -> bool:
        """Most files, such as shards, replace nothing. A link that fails if they do is enough."""
        if self._replaced or self._if_absent or self._if_version is not None:
            return False
        stamp(self._path, None)
        with contextlib.suppress(FileExistsError):
            if link_exclusively(self._path, self._target):
                self._drop_staged_name(self._path)
                return True
        return False

    def _publish(self, inside: str) -> None:
        """Runs under the lock, where the staged file has the path `inside`."""
        if self._if_absent:
            stamp(inside, None)
            if link_exclusively(inside, self._target):
                self._drop_staged_name(inside)
                return
            if lookup.exists(self._target):
                raise FileExistsError(self._target)
        else:
            current = find(self._target)
            if self._if_version not in (None, current and current.version):
                raise fs.FileChangedError(self._target)
            stamp(inside, current)
        # This also makes sure that the lock was not broken long ago: libfuse takes an open target
        # away before it tries a rename, and does not put it back.
        ours = stat_path(None, inside)
        try:
            os.replace(inside, self._target)
        except OSError as error:
            # A rename that was sent twice finds its source gone.
            is_gone = error.errno in lookup.GONE and not lookup.exists(self._path)
            if not (is_gone and find(self._target) == ours):
                raise

    def _drop_staged_name(self, path: str) -> None:
        """The file is published, so nothing may fail now. At worst, `gc` removes this name."""
        try:
            os.unlink(path)
        except OSError:
            with contextlib.suppress(OSError):
                discard_staged(self._path)


def new_writer(
    store: None,
    path: str,
    *,
    if_absent: bool,
    if_version: fs.Version | None,
    mode: int = _DEFAULT_MODE,
) -> DirectWriter:
    """A writer that accepts and refuses what Python's `open` does. `mode` is for a new file.

    Only a write without conditions goes through a symbolic link. Any other is about the name
    itself: in a copy that is made of links, what they lead to belongs to the original.
    """
    is_conditional = if_absent or if_version is not None
    current = _status(path, follow=False)
    is_link = bool(current and stat.S_ISLNK(current.st_mode))
    if is_link:
        current = _status(path)
    if current and stat.S_ISDIR(current.st_mode):
        raise (FileExistsError if if_absent else IsADirectoryError)(path)
    if is_link and if_version is not None and path.startswith(_NOT_REPLACEABLE):
        raise OSError(errno.EINVAL, "This name stands for an open file, and cannot be replaced")
    replaced = None if if_absent or (is_link and is_conditional) else current
    if replaced:
        is_special = not stat.S_ISREG(replaced.st_mode) or path.startswith(_NOT_REPLACEABLE)
        if is_special and not is_conditional:
            return DirectWriter(path, os.O_TRUNC)
        if not os.access(path, os.W_OK, effective_ids=True):
            # A rename would ignore the file's permissions. This raises the true reason.
            with system.ignoring(lookup.GONE):
                os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        mode = replaced.st_mode & 0o777
    elif current and is_link:
        mode = current.st_mode & 0o777 | stat.S_IWUSR  # As private as the original, but ours.
    target = os.path.realpath(path) if is_link and not is_conditional else path
    return with_parents(
        target,
        lambda: StagedWriter(
            target, mode, replaced=replaced, if_absent=if_absent, if_version=if_version
        ),
    )


def new_appender(store: None, path: str) -> DirectWriter:
    lookup.refresh(path)  # A mount would otherwise append at the size that it has cached.
    return with_parents(path, lambda: DirectWriter(path, os.O_CREAT | os.O_APPEND))


def _check_can_rename(target: str) -> None:
    """Refuse a mount such as Mountpoint for S3 before any bytes go to it. Tried once for each."""
    device = device_of(os.path.dirname(target))
    if device in _devices_that_rename:
        return
    names = [staging_path(target), staging_path(target)]
    try:
        os.close(os.open(names[0], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        os.rename(*names)
        _devices_that_rename.add(device)
    except OSError as error:  # The write itself will meet any other trouble, and report it.
        if error.errno in system.NO_RENAME:
            raise system.cannot_commit("cannot rename") from None
    finally:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(name)


def _status(path: str, *, follow: bool = True) -> os.stat_result | None:
    with system.ignoring(lookup.GONE):
        lookup.refresh(path)
        return os.stat(path, follow_symlinks=follow)
    return None


def _access_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_uid, status.st_gid, status.st_mode & 0o777


def _cancelled() -> OSError:
    reason = "The file or its folder was deleted before its commit ended; write it again"
    return OSError(errno.ECANCELED, reason)


def _no_progress() -> int:
    raise OSError(errno.ENOSPC, "The device takes no more bytes")
