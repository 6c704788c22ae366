"""Which steps a run has: the index, checked against the folders, which users also change by hand.

An *unlisted* step is a whole checkpoint in a step's folder that the index does not name. It was
copied in, or the index is an old copy. It is never overwritten, and never loses a shard.
"""

import contextlib
import errno
import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec.structs import replace

from ...filesystem import FileChangedError, run_parallel
from ...filesystem.layers.caching import asking_for_versions, reading_the_store
from ...filesystem.layers.offline import not_cached
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format import attempts, manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..load.manifest_file import ManifestFile
from ..load.native import NativeSource
from ..load.source import ReadOptions
from ..load.versions import changed
from . import names
from .index import Entry, Index
from .index_store import (
    IndexFile,
    folders_of,
    has_all_shards,
    manifest_in,
    metrics_in,
    pooled_names,
)

if TYPE_CHECKING:  # It would bring much of saving into a command that only reads.
    from .deltas import Copy

_RAPID_SECONDS = 10.0
ATTEMPTS = 20
"""How often a reader starts over because writers have moved on, before it gives up."""

_STEPS_LISTED_FOR_A_STAT = 16
"""About how many folders a listing returns in the time of one stat."""

_MISSING = "it is missing"

_Result = TypeVar("_Result")


class Run:
    """A reader of one run, which remembers what it has learnt of the steps.

    Its only write is that of `IndexFile.read_settled`, and a `read_only` one makes none.
    """

    def __init__(self, root: Location, *, read_only: bool = False) -> None:
        self.root = root
        self.file = IndexFile(root)
        self._read_index = self.file.read if read_only else self.file.read_settled
        self.damaged: dict[str, tuple[Entry, str]] = {}
        """The attempts that were found damaged, and how, for the next save to set aside."""
        self.will_close = False
        """Whether the manager is in a `with` block, whose end flushes the index."""
        self._committed_at = -math.inf
        self.sound: set[str] = set()
        """The attempts that this manager wrote, or has read back whole."""
        self.copies: dict[str, Copy] = {}
        """What the manager's last save stored, from which the next makes its deltas."""
        self.unpooled: set[str] = set()
        """The unlisted folders that were found to use no pooled shard."""
        self.pins: list[tuple[int, str]] = []
        """The step and the attempt of each pin that the manager holds."""
        self.pinned_files: dict[str, ManifestFile] = {}
        """By attempt, the manifest that was read under a pin, which a rewind may yet replace."""
        self.pinned_authors: dict[str, str] = {}
        """By attempt, whose manifest the step had when it was pinned."""
        self.followed: int | None = None
        """The step whose turn it is in a loop over the manager's `follow`."""
        self._has_listed = False

    @property
    def has_saved(self) -> bool:
        return self._committed_at > -math.inf

    def entry(self, index: Index, step: int) -> Entry | None:
        """What `step` means to this manager: the save that it pinned, even after a rewind."""
        held = (entry for entry in index.held if (step, entry.attempt) in self.pins)
        return next(held, None) or index.entry(step)

    def note_commit(self) -> bool:
        """Whether the index is about to be written again, so that a change can ride with that.

        Trash that stays listed keeps its folders locked. A kill then takes their names for good,
        and `gc` would delete a backup that was put there. So it may only stay for a moment.
        """
        previous, self._committed_at = self._committed_at, time.monotonic()
        return self.will_close and self._committed_at - previous < _RAPID_SECONDS

    def steps(self) -> list[Entry]:
        """The committed steps, less those that are known to be damaged or were deleted by hand.

        Raises `ValueError` rather than return none beside an unlisted step, since the caller would
        start training over.
        """
        return self.steps_in(*self.survey())

    def steps_in(self, index: Index, gone: set[str]) -> list[Entry]:
        """`steps`, by a survey that the caller has made."""
        passed_over = gone.union(self.damaged)
        steps = [entry for entry in index.steps if entry.attempt not in passed_over]
        if not steps and (unlisted := self.unlisted_steps(index, range(names.MAX_STEP))):
            raise ValueError(describe_unlisted(self.root, unlisted))
        return steps

    def scored_steps(self) -> list[Entry]:
        """`steps`, each with the metrics of the save that it now holds."""
        return list(map(self.as_stored, self.steps()))

    def as_stored(self, entry: Entry) -> Entry:
        """A rewind replaces the manifest before it commits, and may have stopped in between."""
        with contextlib.suppress(CorruptCheckpointError, NewerFormatError, FileChangedError):
            file = manifest_in(self.root / entry.folder) if entry.successors else None
            if file and file.head.attempt in set(entry.successors) - {entry.metrics_of}:
                return replace(entry, metrics=metrics_in(file), metrics_of=file.head.attempt)
        return entry

    def survey(self) -> tuple[Index, set[str]]:
        """The index, and those of its attempts that were deleted by hand."""
        index = self._read_index()
        if self.root.store.is_offline:  # A remembered listing may be older than the index.
            if not index.steps:
                raise not_cached(str(self.root))
            return index, set()
        for _ in range(ATTEMPTS):
            gone = self.deleted_by_hand(index)
            # A writer may have retired them since we read the index, so check that it stands.
            if not gone or index.steps == (index := self._read_index()).steps:
                return index, gone
        raise changed(self.root)

    def unlisted_steps(self, index: Index, steps: range) -> list[str]:
        """The folders of the unlisted steps whose numbers are among `steps`."""
        if self.root.store.is_offline:
            return []
        # An old index may have the claim of a killed save, whose folder a later save has filled.
        numbers = unlisted_folders(self.root, replace(index, claims=[]))
        folders = [folder for folder, step in numbers.items() if step in steps]
        if found := unlisted_steps_in(self.root, _without_rewinds(index), folders):
            # A writer may have saved them since `index` was read. Such a step is in the current
            # index, or else has been retired and has lost its shards, so look once more.
            now = self.file.read()
            found = unlisted_steps_in(self.root, _without_rewinds(now), found)
            return sorted(found.keys() - {entry.folder for entry in now.steps})
        return []

    def deleted_by_hand(self, index: Index) -> set[str]:
        """The attempts whose folders are gone, given an index that was read before this call."""
        entries = [*index.steps, *index.evidence]
        folders = folders_of(self.root) if entries else {}
        self._has_listed = True
        gone = [entry for entry in entries if entry.folder not in folders]
        if self.root.capabilities.real_directories:  # A mount may have cached the listing.
            gone = [entry for entry in gone if not (self.root / entry.folder).find(Caching.REFRESH)]
        return {entry.attempt for entry in gone}

    def deleted_among(self, index: Index, entries: list[Entry]) -> set[str]:
        """Like `deleted_by_hand`, but a long run is listed only if one of `entries` is missing."""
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
            file = self.pinned_files.get(entry.attempt)
            if (file := file or ManifestFile.find(directory, Caching.REFRESH)) is None:
                raise CorruptCheckpointError(directory / manifest.NAME, _MISSING)
            # Another attempt's manifest may belong to a later save of this step, not yet committed.
            if file.head.attempt not in entry.attempts:
                self._confirm_listed(entry)
            # A step that reads back counts as sound, so its shards must still be in the store.
            with asking_for_versions(), NativeSource(directory, file) as source:
                return reader(source)
        except CorruptCheckpointError as error:
            self._confirm_listed(entry)
            if self._has_turned_up(entry, error.problem):
                raise changed(directory) from None
            self.damaged[entry.attempt] = entry, error.problem
            raise

    def review_damage(self) -> None:
        """Forget the damage of steps whose missing files have appeared, before any is set aside."""
        for entry, problem in list(self.damaged.values()):
            # A file that is listed exists, even while this host's cache still hides it.
            with contextlib.suppress(BlockingIOError):
                if not self._has_turned_up(entry, problem):
                    continue
            self.damaged.pop(entry.attempt, None)

    def latest_intact(self, steps: range) -> Entry | None:
        """The latest of `steps` that reads back whole."""
        for _ in range(ATTEMPTS):
            listed = [entry for entry in self.file.read().steps if entry.step in steps]
            try:
                return next(filter(self._is_intact, reversed(listed)), None)
            except FileChangedError:
                continue
        raise changed(self.root)

    def _has_turned_up(self, entry: Entry, problem: str) -> bool:
        """Whether a step that lacked a file now has them all. Mounts cache missing names."""
        if not problem.startswith(_MISSING):
            return False
        try:
            file = manifest_in(self.root / entry.folder)
            return file is not None and has_all_shards(file)
        except (CorruptCheckpointError, FileChangedError):
            return False

    def _confirm_listed(self, entry: Entry) -> None:
        now = self.entry(self.file.read(), entry.step)
        if now is None or (now.folder, now.attempts) != (entry.folder, entry.attempts):
            raise changed(self.root / entry.folder) from None

    def _is_intact(self, entry: Entry) -> bool:
        try:
            if entry.attempt not in self.damaged:
                with reading_the_store():
                    self.read(entry, verify)
                self.sound.add(entry.attempt)
        except CorruptCheckpointError:
            return False
        return entry.attempt not in self.damaged


def verify(source: NativeSource, share: slice = slice(None)) -> None:
    """Check every byte, or those of a share of the tensors, keeping none."""
    tensors = range(len(source.specs))[share]
    source.check(tensors)
    source.verify(tensors, ReadOptions(thorough=True))


def is_runs_own(file: ManifestFile, index: Index) -> bool:
    """Whether a writer of this run left the manifest, given an index that was read before it.

    The index forgets an attempt only after its shards are deleted. So an unknown attempt's manifest
    is a late write of ours if it lacks shards, and a step that was copied in if it has them all.
    """
    author = file.head.attempt
    if not attempts.is_run_id(author):
        return False
    # The trash comes last and is the likeliest to match, so search backwards and stop early.
    steps = (e.step for e in reversed(index.entries()) if author in e.attempts)
    if (first := next(steps, None)) is not None:
        # A known attempt's manifest under another step's number is a user's copy.
        here = names.step_of(file.location.parent.name)
        return here == first or any(step == here for step in steps)
    return not has_all_shards(file)


def _without_rewinds(index: Index) -> Index:
    """A rewind's claim never counts as committed, so its whole step must show as unlisted."""
    latest = index.steps[-1].step if index.steps else -1
    return replace(index, claims=[claim for claim in index.claims if claim.step > latest])


def unlisted_folders(root: Location, index: Index) -> dict[str, int]:
    """The step folders that no step, claim, damaged or held step of `index` lies in."""
    in_use = {entry.folder for entry in (*index.steps, *index.claims, *index.damaged, *index.held)}
    return {
        folder: step
        for folder, step in folders_of(root).items()
        if folder not in in_use and names.STEP_FOLDER.fullmatch(folder)
    }


def unlisted_steps_in(
    root: Location, index: Index, folders: Iterable[str]
) -> dict[str, tuple[str, ...] | None]:
    """Those of `folders` that hold an unlisted step, each with the pooled shards that it uses.

    None stands for the shards of a manifest in a newer format, which may use any.
    """
    found: dict[str, tuple[str, ...] | None] = {}

    def look(folder: str) -> None:
        try:
            file = manifest_in(root / folder)
            if file and not is_runs_own(file, index) and has_all_shards(file):
                found[folder] = pooled_names(file.shards())
        except NewerFormatError:
            found[folder] = None
        except (CorruptCheckpointError, FileChangedError):
            pass

    run_parallel(look, list(folders), workers=root.capabilities.concurrency)
    return found


def no_step(root: Location, step: int, steps: list[Entry], note: str = "") -> OSError:
    latest = ", ".join(str(entry.step) for entry in steps[-10:])
    has = f"the latest are {latest}" if latest else "the run has none"
    was = ", or it has been retired" if steps and step < steps[-1].step else ""
    reason = f"There is no step {step} here{was}; {has}"
    return root.error(errno.ENOENT, f"{reason}. {note[:-1]}" if note else reason)


def describe_unlisted(root: Location, folders: list[str]) -> str:
    return (
        f"The index of {root} does not list {', '.join(folders[:10])}; to have the run take "
        f"on every folder that it has, delete {names.INDEX} while nothing is saving."
    )


class StepInfo(NamedTuple):
    step: int
    location: Location
    metrics: dict[str, float]
    time_ns: int
    """When its save began."""


def is_run(root: Location) -> bool:
    """Whether `root` has a run's index, or has lost it and still has a step."""
    caching = Caching.BULK if root.store.is_offline else Caching.REFRESH
    if (root / names.INDEX).find(caching):
        return True
    return any((root / folder / manifest.NAME).find(caching) for folder in folders_of(root))


def list_steps(root: Location) -> list[StepInfo]:
    """The committed steps, in order, in a number of requests that does not grow with them."""
    entries = Run(root, read_only=True).scored_steps()
    return [StepInfo(e.step, root / e.folder, e.metrics, e.saved_ns) for e in entries]
