"""Listing local directories: their files, or else the unfinished writes that are hidden in them."""

import contextlib
import errno
import os
from collections.abc import Iterator

from tensorkeep import filesystem as fs

from . import lookup
from .locking import Lock
from .staging import locked_stem, staged_stem, stem
from .system import ignoring
from .versions import describe


def list_entries(store: None, prefix: str, *, recursive: bool) -> Iterator[tuple[str, fs.Stat]]:
    directory, start = _split_prefix(prefix)
    missing = []
    for entry in _scan(directory, start, recursive=recursive):
        if _hidden_stem(entry.name) is None:
            if found := _describe(entry):
                yield entry.path, found
            else:
                missing.append(entry)
    # These were deleted while we were listing, unless the mount says "missing" from a cache that is
    # out of our reach. Then it still lists them.
    folders = {os.path.dirname(entry.path) for entry in missing}
    listed = {entry.path for folder in folders for entry in _read_directory(folder)}
    for entry in missing:
        if entry.path in listed:
            yield entry.path, _describe(entry) or fs.Stat(is_directory=entry.is_dir())


def list_uploads(store: None, prefix: str) -> Iterator[fs.Upload]:
    """Staged files and locks. The path of a target with a very long name is given cut short."""
    directory, start = _split_prefix(prefix)
    for entry in _scan(directory, start, recursive=True, also="."):
        if not (name := _hidden_stem(entry.name)):
            continue
        target = os.path.join(os.path.dirname(entry.path), name)
        if target.startswith(prefix) or target == directory + stem(start):
            yield from _uploads_at(entry, target)


def _uploads_at(entry: os.DirEntry[str], target: str) -> Iterator[fs.Upload]:
    """A file in a lock goes by its staged name, so that aborting it never hits a later holder."""
    places = {entry.path: entry.path}
    if locked_stem(entry.name):
        with contextlib.suppress(PermissionError):
            directory = os.path.dirname(entry.path)
            tokens = filter(staged_stem, Lock(target).tokens())
            places = {f"{directory}/{name}": f"{entry.path}/{name}" for name in tokens} or places
    for name, place in places.items():
        with ignoring({*lookup.GONE, errno.ENOTDIR}):
            yield fs.Upload(target, name, lookup.fresh_lstat(place).st_mtime_ns)


def _hidden_stem(name: str) -> str | None:
    return (staged_stem(name) or locked_stem(name)) if name.startswith(".") else None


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
        for entry in _read_directory(directory):
            if entry.name.startswith(start):
                is_visible = recursive and _hidden_stem(entry.name) is None
                if is_visible and entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, ""))
                yield entry
            elif also and entry.name.startswith(also):
                yield entry


def _read_directory(directory: str) -> Iterator[os.DirEntry[str]]:
    """A directory that is missing, or that another host removes meanwhile, has no more entries."""
    path = directory.rstrip("/") or "/"
    with ignoring({errno.ENOENT, errno.ENOTDIR}):
        try:
            entries = os.scandir(directory)
        except OSError as error:
            if error.errno not in lookup.GONE:
                raise
            lookup.fresh_lstat(path)  # The answer may have come from the mount's cache.
            entries = os.scandir(directory)
        try:
            with entries:
                yield from entries
        except OSError as error:
            if error.errno != errno.ESTALE or lookup.exists(path):
                raise


def _describe(entry: os.DirEntry[str]) -> fs.Stat | None:
    """None if it is missing. A broken link is listed as a file."""
    if is_symlink := entry.is_symlink():
        with contextlib.suppress(OSError):
            return describe(entry.stat(), is_symlink=True)
    try:
        # A listing brings attributes along, and asking again would cost a round trip for each file.
        status = entry.stat(follow_symlinks=False)
    except OSError:
        try:
            status = lookup.fresh_lstat(entry.path)
        except OSError as error:
            if error.errno not in {*lookup.GONE, errno.ENOTDIR}:
                raise
            return None
    return describe(status, is_symlink=is_symlink)
