"""What one manager knows of its run: which steps stand, and which of them are damaged."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ...filesystem import FileChangedError
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...runtime.dtypes import Array, dtype_named
from ...runtime.table import Spec
from .. import manifest
from ..errors import CorruptCheckpointError
from ..formats.native import NativeSource
from ..manifest_file import ManifestFile
from ..reading import changed
from ..source import Fill, ReadOptions
from .index import Entry, Index
from .index_file import IndexFile
from .rebuilding import folders_of

ATTEMPTS = 20
"""How often a reader starts over because writers have moved on, before it gives up."""

_Result = TypeVar("_Result")


class Run:
    """Nothing here writes."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.file = IndexFile(root)
        self.damaged: set[str] = set()
        """The attempts that were found damaged, for the next save to set aside."""

    def steps(self) -> list[Entry]:
        """The committed steps, less those that are known to be damaged or were deleted by hand."""
        index = self.file.read()
        for _ in range(ATTEMPTS):
            gone = self.deleted_by_hand(index)
            # Unless the index has stood still, they may just have been retired.
            if not gone or index.steps == (index := self.file.read()).steps:
                return [entry for entry in index.steps if entry.attempt not in gone | self.damaged]
        raise changed(self.root)

    def deleted_by_hand(self, index: Index) -> set[str]:
        """The attempts whose folders are gone, given an index that was read before this call."""
        entries = [*index.steps, *index.evidence]
        folders = folders_of(self.root) if entries else {}
        return {entry.attempt for entry in entries if entry.folder not in folders}

    def read(self, entry: Entry, reader: Callable[[NativeSource], _Result]) -> _Result:
        """What `reader` makes of a step. Damage is noted, and raised.

        Raises `FileChangedError` if the step was retired or replaced meanwhile.
        """
        directory = self.root / entry.folder
        try:
            if (file := ManifestFile.find(directory, Caching.REFRESH)) is None:
                raise CorruptCheckpointError(directory / manifest.NAME, "it is missing")
            if file.head.attempt not in entry.attempts:  # A later save's, perhaps uncommitted.
                self._confirm_listed(entry)
            with NativeSource(directory, file) as source:
                return reader(source)
        except CorruptCheckpointError:
            self._confirm_listed(entry)
            self.damaged.add(entry.attempt)
            raise

    def intact_from(self, step: int) -> Entry | None:
        """The latest step from `step` on that reads back whole."""
        for _ in range(ATTEMPTS):
            later = [entry for entry in self.file.read().steps if entry.step >= step]
            try:
                return next(filter(self._is_intact, reversed(later)), None)
            except FileChangedError:
                continue
        raise changed(self.root)

    def _confirm_listed(self, entry: Entry) -> None:
        if self.file.read().entry(entry.step) != entry:
            raise changed(self.root / entry.folder) from None

    def _is_intact(self, entry: Entry) -> bool:
        try:
            if entry.attempt not in self.damaged:
                self.read(entry, verify)
        except CorruptCheckpointError:
            return False
        return entry.attempt not in self.damaged


def verify(source: NativeSource, share: slice = slice(None)) -> None:
    """Check every byte, or those of a share of the tensors, keeping none."""
    tensors = range(len(source.specs))[share]
    source.check(tensors)
    fills = [Fill(tensor, _Nowhere(source.specs[tensor])) for tensor in tensors]
    source.read(fills, ReadOptions(thorough=True))


class _Nowhere:
    def __init__(self, spec: Spec) -> None:
        self.shape = spec.shape
        self.dtype: np.dtype[np.generic] = dtype_named(spec.dtype)

    def __setitem__(self, index: tuple[slice, ...], values: Array, /) -> None:
        pass
