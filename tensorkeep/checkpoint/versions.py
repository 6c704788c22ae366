"""Keeping to one version of a file, and telling an overwrite from damage."""

import errno
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ..filesystem import FileChangedError, Stat
from ..filesystem.handles import Reader
from ..filesystem.location import Location
from ..filesystem.store import Caching
from .errors import CorruptCheckpointError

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
