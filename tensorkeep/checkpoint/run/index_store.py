"""The stored index: read past every cache, changed only conditionally, and rebuilt if lost."""

import contextlib
import errno
import random
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from ...filesystem import FileChangedError, Stat, run_parallel
from ...filesystem.location import Location
from ...filesystem.parallel import sleep
from ...filesystem.store import Caching
from ...runtime.tree import build
from ..format import manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..format.pieces import Shard, digest
from ..load.manifest_file import ManifestFile
from ..load.versions import changed, confirm_version, find_surely, read_exactly
from . import names
from .index import Entry, Index
from .index_format import MAX_BYTES, VERSION, Encoder, decode
from .retention import METRICS_KEY, checked_metrics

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


def folders_of(root: Location) -> dict[str, int]:
    """The folders that are named as a run's, each with its step."""
    steps = {
        name: names.step_of(name) for name, stat in root.children("step_") if stat.is_directory
    }
    return {name: step for name, step in steps.items() if step is not None}


def rebuild(root: Location) -> Index:
    found = run_parallel(
        lambda folder: describe(root, *folder),
        folders_of(root).items(),
        workers=root.capabilities.concurrency,
    )
    entries = sorted(filter(None, found), key=lambda entry: (entry.step, entry.time_ns))
    evidence = [entry for entry in entries if names.EVIDENCE_FOLDER.fullmatch(entry.folder)]
    steps = {entry.step: entry for entry in entries if names.STEP_FOLDER.fullmatch(entry.folder)}
    return Index(steps=list(steps.values()), evidence=evidence)


def describe(root: Location, folder: str, step: int) -> Entry | None:
    """What the folder's own manifest says, if it has one."""
    location = root / folder / manifest.NAME
    if (stat := find_surely(location)) is None:
        return None
    # A stand-in owns no file, so what a plain save wrote is listed but never deleted.
    stand_in = f"run-{digest(f'{folder} {stat}'.encode()).hex()[:20]}"
    try:
        file = ManifestFile(location, stat, Caching.REFRESH)
        pooled = pooled_names(file.shards())
    except CorruptCheckpointError:
        return Entry(step, folder, stand_in, stat.mtime_ns or 0, pooled=None)
    metrics = metrics_in(file)
    attempt = file.head.attempt if names.is_attempt(file.head.attempt) else stand_in
    return Entry(step, folder, attempt, stat.mtime_ns or 0, metrics, pooled, is_complete=True)


def metrics_in(file: ManifestFile) -> dict[str, float]:
    with contextlib.suppress(TypeError, ValueError):  # Somebody else's idea of metrics.
        return checked_metrics(build(file.head.metadata, raw=True).get(METRICS_KEY))
    return {}


def pooled_names(shards: Iterable[Shard]) -> tuple[str, ...]:
    return tuple(sorted({s.name for s in shards if s.pooled and names.attempt_of(s.name)}))
