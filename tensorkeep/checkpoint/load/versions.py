"""Keeping to one version of a file, and telling an overwrite from damage."""

import errno
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ...filesystem import FileChangedError, Stat
from ...filesystem.layers.caching import asking_for_versions
from ...filesystem.location import Location, Reader
from ...filesystem.parallel import sleep
from ...filesystem.store import Caching
from ..format.errors import CUT_SHORT, CorruptCheckpointError

_Result = TypeVar("_Result")

# In seconds. Together they outlast the 5 for which gcsfuse remembers that a file was missing.
_WAITS = (0, 0.1, 0.4, 1.5, 4.0)
_TELLTALE_BYTES = 512


def changed(location: Location) -> FileChangedError:
    return FileChangedError(
        errno.ESTALE, "It was overwritten or deleted while being read; open it again", str(location)
    )


def version_of(stat: Stat | None) -> object:
    """What to compare to see if a file has changed. The size helps where a store has no version."""
    return stat and (stat.version, stat.size)


def confirm_version(location: Location, stat: Stat) -> None:
    """Raise `FileChangedError` unless `location` is still the file that `stat` describes."""
    if version_of(location.find(Caching.REFRESH)) != version_of(stat):
        raise changed(location)


def read_twice_if_damaged(
    read: Callable[[Caching], _Result],
    caching: Caching,
    confirm_unchanged: Callable[[], None],
    *,
    again: Callable[[Caching], _Result] | None = None,
) -> _Result:
    """Call `read`, and if it raises `CorruptCheckpointError`, once more past every cache.

    A stale cache, a garbled transfer and an overwrite all look like damage, and a step that is
    called damaged gets set aside. So damage counts only if the second read finds it too, and
    `confirm_unchanged` raises nothing. Pass `again` if the second read must differ from the first.
    """
    with suppress(CorruptCheckpointError):
        return read(caching)
    try:
        return (again or read)(Caching.REFRESH)
    except CorruptCheckpointError:
        confirm_unchanged()
        raise


def again_if_stale(location: Location, read: Callable[[], _Result]) -> _Result:
    """Call `read`, and once more if it went by a remembered version that has turned out gone."""
    try:
        return read()
    except FileChangedError:
        if location.capabilities.local or not location.store.settings.cache.max_staleness:
            raise
    with asking_for_versions():
        return read()


def read_exactly(reader: Reader, offset: int, size: int) -> memoryview:
    """`size` bytes that a stat has shown to be there."""
    out = np.empty(size, np.uint8).data
    if reader.read_parallel(offset, out) < size:
        raise changed(reader.location)
    return out


def find_surely(location: Location) -> Stat | None:
    """Like `Location.find`, for a caller that deletes or sets things aside if it is missing.

    A mount may cache a name as missing, so this asks the folder's listing too. It raises
    `BlockingIOError` if the file is listed and stays out of reach.
    """
    for wait in (*_WAITS, None):
        if stat := location.find(Caching.REFRESH):
            return stat
        listed = dict(location.parent.children(location.name)).get(location.name)
        if listed is None or listed.is_symlink or listed.is_directory:
            return None
        if wait:
            sleep(wait)
    raise location.error(
        errno.EAGAIN,
        "Its folder lists this file, but this host still has it cached as missing; try again "
        "later, or mount with a shorter cache of missing names",
    )


def impostor_at(location: Location, stat: Stat, caching: Caching = Caching.REFRESH) -> str | None:
    """What a file that failed to load really is, if a failed download has plainly left it."""
    with location.open(stat, caching) as reader:
        buffer = memoryview(bytearray(min(stat.size, _TELLTALE_BYTES)))
        start = bytes(buffer[: reader.read(0, buffer)])
    if not start:
        return f"it is empty, {CUT_SHORT}"
    if start == bytes(_TELLTALE_BYTES):
        return "it begins with nothing but zeros, as a download does that was never finished"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"version https://git-lfs", b"version https://hawser")):
        return "it is a Git LFS pointer and not the file itself, which `git lfs pull` would fetch"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<!--")):
        return "it is an HTML page, such as a server sends for an error or a login"
    if text.startswith((b"<?xml", b"<error>")) and b"<error>" in text:
        return "it is an XML error page from a server"
    return None


def why_not_whole(location: Location, stat: Stat | None, size: int) -> str:
    """What is wrong with a file that should have `size` bytes, and has not."""
    if stat is None or stat.is_directory:
        return "it is missing"
    sizes = f"it has {stat.size:,} bytes instead of {size:,}"
    return impostor_at(location, stat) or (sizes if stat.size > size else f"{sizes}, {CUT_SHORT}")
