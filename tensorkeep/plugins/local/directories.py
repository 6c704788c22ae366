"""Making, listing and removing local directories and their entries."""

import contextlib
import errno
import io
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from tensorkeep import filesystem as fs

from .locking import LOCK_NAME, locked
from .staging import staged_stem, stem
from .system import rename_exclusively, sync_directory
from .versions import describe

_Result = TypeVar("_Result")
_ATTEMPTS = 10
_MOST_REMEMBERED = 4096
_durable: dict[str, tuple[int, int]] = {}
"""The directories whose names this process has synced, all the way up, and their identities."""


def create_dir(store: None, path: str) -> None:
    os.mkdir(path)
    sync_directory(os.path.dirname(path))


def with_parents(path: str, create: Callable[[], _Result]) -> _Result:
    """Call `create` once the directories above `path` exist, and again if a rival prunes them."""
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):
            _make_parents(path)
            return create()
    return create()


def _make_parents(path: str) -> None:
    parent = os.path.dirname(path)
    try:
        status = os.stat(parent)
    except FileNotFoundError:
        _make_parents(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(parent)
        sync_directory(os.path.dirname(parent))
        _remember_durable(parent, os.stat(parent))
        return
    # Whoever made it, the user or a rival, may not have synced its name.
    if _durable.get(parent) != (status.st_dev, status.st_ino):
        if not os.path.ismount(parent):
            _make_parents(parent)
            sync_directory(os.path.dirname(parent))
        _remember_durable(parent, status)


def _remember_durable(directory: str, status: os.stat_result) -> None:
    if len(_durable) >= _MOST_REMEMBERED:
        _durable.clear()
    _durable[directory] = (status.st_dev, status.st_ino)


def delete(store: None, path: str) -> None:
    with locked(os.path.dirname(path)):
        try:
            os.unlink(path)
        except PermissionError:
            if os.path.isdir(path) and not os.path.islink(path):  # As macOS reports it.
                raise IsADirectoryError(path) from None
            raise


def rename(store: None, source: str, target: str, *, overwrite: bool) -> None:
    os.lstat(source)  # A missing source leaves no new directories behind.
    if overwrite and os.path.realpath(source) == os.path.realpath(target):
        raise ValueError(f"Cannot move {source} to {target}, which is the same file")
    directories = {os.path.dirname(source), os.path.dirname(target)}

    def move() -> None:
        with locked(*directories):
            (os.replace if overwrite else rename_exclusively)(source, target)

    try:
        with_parents(target, move)
    except OSError as error:
        if error.errno == errno.EXDEV:
            raise io.UnsupportedOperation("The target is on another device") from None
        raise
    for directory in directories:
        with contextlib.suppress(FileNotFoundError):  # Pruned, now that it is empty.
            sync_directory(directory)


def list_entries(store: None, prefix: str, *, recursive: bool) -> Iterator[tuple[str, fs.Stat]]:
    directory, start = _split_prefix(prefix)
    for entry in _scan(directory, start, recursive=recursive):
        if entry.name != LOCK_NAME and staged_stem(entry.name) is None:
            with contextlib.suppress(FileNotFoundError):  # Deleted while we were listing.
                yield entry.path, describe(_status(entry), is_symlink=entry.is_symlink())


def list_uploads(store: None, prefix: str) -> Iterator[fs.Upload]:
    """The staged files. The path of a target with a very long name is given cut short."""
    directory, start = _split_prefix(prefix)
    for entry in _scan(directory, start, recursive=True, also="."):
        name = staged_stem(entry.name)
        if name is None:
            continue
        target = os.path.join(os.path.dirname(entry.path), name)
        if target.startswith(prefix) or target == directory + stem(start):
            with contextlib.suppress(FileNotFoundError):
                yield fs.Upload(target, entry.path, _status(entry).st_mtime_ns)


def abort_upload(store: None, upload: fs.Upload) -> None:
    if staged_stem(os.path.basename(upload.id)) is None:
        raise ValueError(f"{upload.id!r} is not an unfinished write")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(upload.id)


def _split_prefix(prefix: str) -> tuple[str, str]:
    directory, slash, start = prefix.rpartition("/")
    return directory + slash, start


def _scan(
    directory: str, start: str, *, recursive: bool, also: str | None = None
) -> Iterator[os.DirEntry[str]]:
    """The entries whose names begin with `start` or `also`, and all below the first kind."""
    pending = [(directory, start)]
    while pending:
        directory, start = pending.pop()
        try:
            entries = os.scandir(directory)
        except (FileNotFoundError, NotADirectoryError):
            continue
        with entries:
            for entry in entries:
                if entry.name.startswith(start):
                    if recursive and entry.is_dir(follow_symlinks=False):
                        pending.append((entry.path, ""))
                    yield entry
                elif also and entry.name.startswith(also):
                    yield entry


def _status(entry: os.DirEntry[str]) -> os.stat_result:
    if entry.is_symlink():
        with contextlib.suppress(OSError):  # A broken link is listed as a file.
            return entry.stat()
    return entry.stat(follow_symlinks=False)
