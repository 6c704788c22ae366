"""Making and removing local directories, and moving and deleting their entries."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Callable
from typing import TypeVar

from tensorkeep import filesystem as fs

from . import lookup
from .locking import Lock, discard_staged, holding
from .staging import locked_stem, staged_stem
from .system import NO_LINKS, NO_RENAME, NO_ROOM, ignoring, sync_directory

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
        with ignoring(lookup.GONE):
            _make_parents(path)
            return create()
        lookup.refresh_parents(path)  # The mount may remember a directory that has gone.
        lookup.refresh(os.path.dirname(path))
    return create()


def device_of(directory: str) -> int:
    """The device of a directory that `with_parents` has just looked at."""
    identity = _durable.get(directory)
    return identity[0] if identity else os.stat(directory).st_dev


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


def delete_dir(store: None, path: str) -> None:
    """Like `os.rmdir`, but a lock that nobody holds, which no listing shows, is no obstacle."""
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        stems = list(map(locked_stem, os.listdir(path)))
        if None in stems:
            raise
        for stem in stems:
            Lock(f"{path}/{stem}").clear()
        os.rmdir(path)


def delete(store: None, path: str) -> None:
    lock = Lock(path)
    try:
        status = lookup.fresh_lstat(path)
    except FileNotFoundError:
        lock.clear_remains()  # An earlier delete may have been killed halfway.
        raise
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(path)
    if status.st_nlink > 1:
        lock.clear_remains()  # Renaming a file onto another link to itself would do nothing.
    lock.delete_file(path)


def rename(store: None, source: str, target: str, *, overwrite: bool) -> None:
    lookup.fresh_lstat(source)  # A missing source leaves no new directories behind.
    if overwrite and os.path.realpath(source) == os.path.realpath(target):
        raise ValueError(f"Cannot move {source} to {target}, which is the same file")

    def move(spelling: dict[str, str]) -> None:
        _move(source, target, spelling, overwrite=overwrite)

    def move_under_locks() -> None:
        try:
            holding([source, target], move)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            # Moving is one way to clear a full disk, on which nobody can take a lock.
            for path in (source, target):
                Lock(path).wait_until_free()
            move({source: source, target: target})

    try:
        with_parents(target, move_under_locks)
    except OSError as error:
        # gcsfuse says EMFILE of a directory that it will not rename.
        if error.errno in (errno.EXDEV, errno.EMFILE, *NO_RENAME):
            raise io.UnsupportedOperation("The filesystem cannot move this by itself") from None
        raise
    for directory in {os.path.dirname(source), os.path.dirname(target)}:
        with ignoring(lookup.GONE):  # Pruned, now that it is empty.
            sync_directory(directory)


def _move(source: str, target: str, spelling: dict[str, str], *, overwrite: bool) -> None:
    moved = lookup.fresh_lstat(source)
    if not overwrite:
        if link_exclusively(spelling[source], spelling[target], links=moved.st_nlink):
            try:
                with ignoring(lookup.GONE):
                    if lookup.fresh_lstat(source).st_mtime_ns == moved.st_mtime_ns:
                        os.unlink(source)
            except OSError:
                os.unlink(target)
                raise
            return
        if lookup.exists(target):  # For a directory, or without hard links, the lock decides.
            raise FileExistsError(target)
    try:
        os.replace(spelling[source], spelling[target])
    except FileNotFoundError:
        # A rename that was sent twice finds its source gone.
        if lookup.exists(source) or lookup.fresh_lstat(target).st_mtime_ns != moved.st_mtime_ns:
            raise


def link_exclusively(source: str, target: str, *, links: int = 1) -> bool:
    """Give `source`, which has `links` names, the name `target` too, or raise `FileExistsError`.

    Returns False where there are no hard links.
    """
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        # A link that was sent twice finds itself in the way. `cp -al` adds to the count too.
        ours = lookup.fresh_lstat(source)
        if ours.st_nlink > links and stat.S_ISREG(ours.st_mode):
            with ignoring(lookup.GONE):
                theirs = lookup.fresh_lstat(target)
                if (theirs.st_nlink, theirs.st_mtime_ns) == (ours.st_nlink, ours.st_mtime_ns):
                    return True
        raise
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        return False
    return True


def abort_upload(store: None, upload: fs.Upload) -> None:
    directory, name = os.path.split(upload.id)
    if staged_stem(name) is not None:
        discard_staged(upload.id)
    elif (stem := locked_stem(name)) is not None:
        Lock(f"{directory}/{stem}").clear()
    else:
        raise ValueError(f"{upload.id!r} is not an unfinished write")
