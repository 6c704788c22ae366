"""A second copy of the metrics, for a run whose steps were scored after their saves.

No manifest has such scores, and without them `keep_best` would delete the best step.
"""

import contextlib
import errno
from collections.abc import Callable

from msgspec.structs import replace

from ...filesystem import FileChangedError, Stat
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format.errors import CorruptCheckpointError, parsing
from ..load.versions import changed, confirm_version, read_exactly, read_twice_if_damaged
from . import names
from .index import Entry, Index
from .index_format import MAX_BYTES, Encoder, decode

_ATTEMPTS = 50


def back_up(root: Location, read_index: Callable[[], Index]) -> None:
    """Bring the copy up to date. Its version is noted first, so a slow writer undoes no score."""
    location = root / names.SCORES
    for _ in range(_ATTEMPTS):
        seen = location.find(Caching.REFRESH)
        steps = [Entry(e.step, e.folder, e.author, metrics=e.metrics) for e in read_index().steps]
        try:
            if not seen or _read(location, seen) != steps:
                data = Encoder().encode(Index(steps=steps))
                location.write([memoryview(data)], **location.if_still(seen))
            return
        except OSError as error:
            has_lost = isinstance(error, FileExistsError | FileChangedError)
            if not (has_lost or error.errno == errno.ECANCELED):
                raise
    raise changed(location)


def rescored(root: Location, steps: list[Entry]) -> list[Entry]:
    """`steps`, which were rebuilt from their manifests, with the metrics that the copy has."""
    location = root / names.SCORES
    if not (steps and (seen := location.find(Caching.REFRESH))):
        return steps
    scores = {entry.attempt: entry.metrics for entry in _read(location, seen)}
    return [replace(e, metrics=e.metrics | scores.get(e.attempt, {})) for e in steps]


def _read(location: Location, seen: Stat) -> list[Entry]:
    """A damaged copy counts as empty, so the next score replaces it."""

    def fetch(caching: Caching) -> list[Entry]:
        with location.open(seen, caching) as reader:
            data = bytes(read_exactly(reader, 0, min(seen.size, MAX_BYTES)))
        with parsing(location):
            return decode(data, location).steps

    with contextlib.suppress(CorruptCheckpointError):
        return read_twice_if_damaged(
            fetch, Caching.REFRESH, lambda: confirm_version(location, seen)
        )
    return []
