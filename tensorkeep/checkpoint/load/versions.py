"""Keeping to one version of a file, and telling an overwrite from damage."""

import errno
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ...filesystem import FileChangedError, Stat
from ...filesystem.handles import Reader
from ...filesystem.location import Location
from ...filesystem.parallel import sleep
from ...filesystem.store import Caching
from ..format.errors import CUT_SHORT, TELLTALE_BYTES, CorruptCheckpointError, impostor

_Result = TypeVar("_Result")


def changed(location: Location) -> FileChangedError:
    return FileChangedError(
        errno.ESTALE, "It was overwritten or deleted while being read; open it again", str(location)
    )


def confirm_version(location: Location, stat: Stat) -> None:
    """Raise `FileChangedError` unless `location` is still the file that `stat` describes."""
    now = location.find(Caching.REFRESH)
    if now is None or (now.version, now.size) != (stat.version, stat.size):
        raise changed(location)


def read_twice_if_damaged(
    read: Callable[[Caching], _Result], caching: Caching, confirm_unchanged: Callable[[], None]
) -> _Result:
    """Damage counts only if it is there past every cache, and no overwrite explains it."""
    with suppress(CorruptCheckpointError):
        return read(caching)
    try:
        return read(Caching.REFRESH)
    except CorruptCheckpointError:
        confirm_unchanged()
        raise


def read_exactly(reader: Reader, offset: int, size: int) -> memoryview:
    """`size` bytes that a stat has shown to be there."""
    out = np.empty(size, np.uint8).data
    if reader.read_parallel(offset, out) < size:
        raise changed(reader.location)
    return out


_WAITS = (0, 0.1, 0.4, 1.5, 4.0)
"""In seconds. Together they outlast the 5 for which gcsfuse remembers a missing file."""


def find_surely(location: Location) -> Stat | None:
    """Like `Location.find`, for a caller that will set aside or delete on the word "missing".

    Raises `BlockingIOError` if the file is listed, and stays out of reach.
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


def impostor_at(location: Location, stat: Stat) -> str | None:
    start = memoryview(bytearray(min(stat.size, TELLTALE_BYTES)))
    with location.open(stat, Caching.REFRESH) as reader:
        return impostor(bytes(start[: reader.read(0, start)]))


def why_not_whole(location: Location, stat: Stat | None, size: int) -> str:
    """What is wrong with a file that should have `size` bytes, and has not."""
    if stat is None or stat.is_directory:
        return "it is missing"
    sizes = f"it has {stat.size:,} bytes instead of {size:,}"
    if stat.size > size:
        return impostor_at(location, stat) or sizes
    return impostor_at(location, stat) or f"{sizes}, {CUT_SHORT}"
