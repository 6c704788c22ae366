"""The stored index: read past every cache, changed only conditionally, and rebuilt if lost."""

import errno
import random
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ...filesystem import FileChangedError, Stat
from ...filesystem.location import Location
from ...filesystem.parallel import sleep
from ...filesystem.store import Caching
from ..format.errors import NewerFormatError
from ..load.versions import changed, confirm_version, read_exactly
from . import names
from .index import Index
from .index_format import MAX_BYTES, VERSION, Encoder, decode
from .rebuilding import rebuild

_ATTEMPTS = 50
_MISSES = 3
_BACK_OFF_SECONDS = 0.02

_Result = TypeVar("_Result")
_jitter = random.SystemRandom()


class _Reading(NamedTuple):
    content: Index
    """Shared with later readings, so only a copy may be changed."""
    seen: Stat | None
    problem: str | None = None
    """Why the index had to be rebuilt, if it had."""


class IndexFile:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.location = root / names.INDEX
        self._encoder = Encoder()
        self._latest: tuple[bytes, Index | str] | None = None
        """The bytes that were last read or written, and what they say. Decoding them is slow."""

    @property
    def size(self) -> int:
        """In bytes, when it was last read or written."""
        return len(self._latest[0]) if self._latest else 0

    def read(self) -> Index:
        """The index as it is now. Nothing is written."""
        return self._read_and_warn().content.copy()

    def problem(self) -> str | None:
        """What is wrong with the stored index, if it is missing or damaged."""
        return self._read().problem

    def update(self, change: Callable[[Index], _Result]) -> tuple[Index, _Result]:
        """Apply `change` in one step, starting over whenever another writer came between."""
        for attempt in range(_ATTEMPTS):
            before, seen, problem = self._read_and_warn()
            self.refuse_newer(before)
            index = before.copy()
            result = change(index)
            if index == before and not problem:
                return index, result
            try:
                self._write(index, seen)
            except OSError as error:
                has_lost = isinstance(error, FileExistsError | FileChangedError)
                if not (has_lost or error.errno == errno.ECANCELED):  # A collector aborted it.
                    raise
                sleep(_jitter.uniform(0, attempt * _BACK_OFF_SECONDS))
            else:
                return index, result
        raise changed(self.location)

    def refuse_newer(self, index: Index) -> None:
        """Raise unless this release knows all the rules for changing the run of `index`."""
        if index.writer_version > VERSION:
            raise NewerFormatError(
                f"This release can restore from {self.root}, but not change it: that takes format "
                f"version {index.writer_version}, and it knows {VERSION}; upgrade tensorkeep"
            )

    def _write(self, index: Index, seen: Stat | None) -> None:
        try:
            data = self._encoder.encode(index)
        except ValueError as error:
            reason = f"The run keeps too many steps: {error}; continue under a new root"
            raise self.root.error(errno.EFBIG, reason) from None
        self._latest = data, index.copy()
        self.location.write([memoryview(data)], **self.location.if_still(seen))

    def _read_and_warn(self) -> _Reading:
        reading = self._read()
        if reading.seen and reading.problem:
            warnings.warn(
                f"{self.location} is damaged ({reading.problem}); going by the steps' own folders",
                stacklevel=2,
            )
        return reading

    def _read(self) -> _Reading:
        misses = 0
        for _ in range(_ATTEMPTS):
            seen = self.location.find(Caching.REFRESH)
            try:
                stored = self._read_stored(seen) if seen else "it is missing"
                if isinstance(stored, Index):
                    return _Reading(stored, seen)
                index = rebuild(self.root)
                if self.location.find(Caching.REFRESH) == seen:  # Or a writer was moving folders.
                    return _Reading(index, seen, stored)
            except FileChangedError:
                continue
            except FileNotFoundError:
                # With no index there is no writer to blame: the bucket itself may be missing.
                if not seen and (misses := misses + 1) == _MISSES:
                    raise
        raise changed(self.location)

    def _read_stored(self, seen: Stat) -> Index | str:
        """The index, or what is wrong with it."""
        for _ in range(2):  # Once may be the fault of the network.
            with self.location.open(seen, Caching.REFRESH) as reader:
                data = bytes(read_exactly(reader, 0, min(seen.size, MAX_BYTES)))
            if (latest := self._latest) is None or latest[0] != data:
                self._latest = latest = data, self._decode(data)
            if isinstance(found := latest[1], Index):
                break
            confirm_version(self.location, seen)
        return found

    def _decode(self, data: bytes) -> Index | str:
        try:
            return decode(data, self.location)
        except NewerFormatError:
            raise
        except ValueError as error:
            return str(error)
