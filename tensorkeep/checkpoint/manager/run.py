"""What one manager knows of its run: which steps stand, and which of them are damaged."""

from collections.abc import Callable
from typing import TypeVar

from ...filesystem import FileChangedError, Stat, run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from .. import manifest
from ..errors import CorruptCheckpointError, NewerFormatError
from ..formats.native import NativeSource
from ..manifest_file import ManifestFile
from ..source import ReadOptions
from ..versions import changed
from . import names
from .index import Entry, Index
from .index_file import IndexFile
from .rebuilding import folders_of

ATTEMPTS = 20
"""How often a reader starts over because writers have moved on, before it gives up."""

_STEPS_LISTED_FOR_A_STAT = 16
"""About how many folders can be listed for the price of asking after one."""

_Result = TypeVar("_Result")


class Run:
    """Nothing here writes."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.file = IndexFile(root)
        self.damaged: set[str] = set()
        """The attempts that were found damaged, for the next save to set aside."""
        self.sound: set[str] = set()
        """The attempts that were written or read through here."""
        self._has_listed = False

    def steps(self) -> list[Entry]:
        """The committed steps, less those that are known to be damaged or were deleted by hand."""
        index, gone = self.survey()
        passed_over = gone | self.damaged
        return [entry for entry in index.steps if entry.attempt not in passed_over]

    def survey(self) -> tuple[Index, set[str]]:
        """The index, and those of its attempts that were deleted by hand."""
        index = self.file.read()
        for _ in range(ATTEMPTS):
            gone = self.deleted_by_hand(index)
            # Unless the index has stood still, they may just have been retired.
            if not gone or index.steps == (index := self.file.read()).steps:
                return index, gone
        raise changed(self.root)

    def added_by_hand(self, index: Index, steps: range) -> list[str]:
        """The whole checkpoints among `steps` that neither `index` nor a later one knows."""
        known = index.folders()
        files = {
            folder: stat
            for folder, step in folders_of(self.root).items()
            if step in steps and folder == names.step_folder(step) and folder not in known
            if (stat := (self.root / folder / manifest.NAME).find(Caching.REFRESH))
        }
        # A live writer's step is in this index, or else has lost its shards by now.
        unknown = files.keys() - self.file.read().folders() if files else ()
        return sorted(folder for folder in unknown if _is_whole(self.root / folder, files[folder]))

    def deleted_by_hand(self, index: Index) -> set[str]:
        """The attempts whose folders are gone, given an index that was read before this call."""
        entries = [*index.steps, *index.evidence]
        folders = folders_of(self.root) if entries else {}
        self._has_listed = True
        return {entry.attempt for entry in entries if entry.folder not in folders}

    def deleted_among(self, index: Index, entries: list[Entry]) -> set[str]:
        """Like `deleted_by_hand`, but a long run is listed again only if `entries` lack one."""
        if self._has_listed and len(entries) * _STEPS_LISTED_FOR_A_STAT < len(index.steps):
            folders, workers = {e.folder for e in entries}, self.root.capabilities.concurrency
            manifests = [self.root / folder / manifest.NAME for folder in folders]
            if all(run_parallel(lambda m: m.find(Caching.REFRESH), manifests, workers=workers)):
                return set()
        return self.deleted_by_hand(index)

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

    def latest_intact(self, steps: range) -> Entry | None:
        """The latest of `steps` that reads back whole."""
        for _ in range(ATTEMPTS):
            listed = [entry for entry in self.file.read().steps if entry.step in steps]
            try:
                return next(filter(self._is_intact, reversed(listed)), None)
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
                self.sound.add(entry.attempt)
        except CorruptCheckpointError:
            return False
        return entry.attempt not in self.damaged


def _is_whole(directory: Location, seen: Stat) -> bool:
    """Whether the manifest that was seen has all of its shards, as a late writer's has not."""
    try:
        file = ManifestFile(directory / manifest.NAME, seen, Caching.REFRESH)
        with NativeSource(directory, file) as source:
            shards = map(source.shard_location, file.shards())
            workers = directory.capabilities.concurrency
            return all(run_parallel(lambda s: s.find(Caching.REFRESH), shards, workers=workers))
    except NewerFormatError:
        return True
    except (CorruptCheckpointError, FileChangedError):
        return False


def verify(source: NativeSource, share: slice = slice(None)) -> None:
    """Check every byte, or those of a share of the tensors, keeping none."""
    tensors = range(len(source.specs))[share]
    source.check(tensors)
    source.verify(tensors, ReadOptions(thorough=True))
