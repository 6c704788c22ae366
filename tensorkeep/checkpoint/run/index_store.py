"""The stored index: read past every cache, changed only conditionally, and rebuilt if lost."""

import contextlib
import errno
import io
import random
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ...filesystem import FileChangedError, Stat, run_parallel
from ...filesystem.location import Location
from ...filesystem.parallel import sleep
from ...filesystem.store import Caching
from ...runtime.tree import build
from ..format import attempts, manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError, parsing
from ..format.pieces import Shard, digest
from ..load.manifest_file import ManifestFile
from ..load.native import NativeSource
from ..load.versions import (
    changed,
    confirm_version,
    find_surely,
    read_exactly,
    read_twice_if_damaged,
)
from . import expiry, names, scores
from .index import WRITER_VERSION, Entry, Index
from .index_format import MAX_BYTES, Encoder, decode
from .retention import METRICS_KEY, checked_metrics, release

_ATTEMPTS = 50
_MISSES = 3
_BACK_OFF_SECONDS = 0.02
_CANNOT_WRITE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT)

_Result = TypeVar("_Result")
_jitter = random.SystemRandom()


class _Reading(NamedTuple):
    content: Index
    """Shared with later readings, so only a copy may be changed."""
    seen: Stat | None
    problem: str | None = None
    """Why the index had to be rebuilt, if it had."""
    is_recovered: bool = False
    """Whether `content` lists a step that the stored index has only as a claim."""


class _Decoded(NamedTuple):
    data: bytes
    content: Index
    seen: Stat | None
    """None for bytes that we wrote, since a write does not return the new version."""


class IndexFile:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.location = root / names.INDEX
        self._encoder = Encoder()
        self._latest: _Decoded | None = None
        """What was last read or written. A long index is slow to decode."""
        self._written = b""
        self._claimed: set[str] = set()
        """The attempts whose claims were made through this object, and may still stand."""
        self._postponed: list[Callable[[Index], object]] = []

    @property
    def size(self) -> int:
        """In bytes, when it was last read or written."""
        return len(self._latest.data) if self._latest else 0

    def read(self) -> Index:
        """The index as it is now. Nothing is written."""
        return self._read_and_warn().content.copy()

    def read_settled(self) -> Index:
        """Like `read`, but a step that had to be recovered is first committed, where we may write.

        Until then a rival could still revoke its claim, and a step that we had listed would vanish.
        """
        may_write = self.root.capabilities.conditional_commit
        # A bucket's version says whether the index has changed, which makes a poll one request. A
        # disk is read all the same, since a mount may cache a file's `stat` until it is opened.
        reading = self._read_and_warn(trust_version=may_write and not self.root.capabilities.local)
        if reading.is_recovered and may_write and reading.content.writer_version <= WRITER_VERSION:
            try:
                return self.update(lambda index: None)[0]
            except OSError as error:
                is_refusal = isinstance(error, PermissionError | io.UnsupportedOperation)
                if not (is_refusal or error.errno in _CANNOT_WRITE):
                    raise
        return reading.content.copy()

    def problem(self) -> str | None:
        """What is wrong with the stored index, if it is missing or damaged."""
        return self._read().problem

    def update(self, change: Callable[[Index], _Result]) -> tuple[Index, _Result]:
        """Apply `change` in one step, starting over whenever another writer came between."""
        # A conditional write relies on the version, so an unchanged one need not be fetched again.
        is_conditional = self.root.capabilities.conditional_commit
        postponed = self._postponed.copy()
        for attempt in range(_ATTEMPTS):
            before, seen, problem, is_recovered = self._read_and_warn(trust_version=is_conditional)
            self.refuse_newer(before)
            index = before.copy()
            # A recovered step is stored by itself first, since `change` may refuse because of it.
            if not is_recovered:
                release(index, expiry.expired(index))
                for earlier in postponed:
                    earlier(index)
                result = change(index)
                expiry.note_pins(index)
                if index == before and not problem:
                    break
            rivals = {claim.attempt for claim in before.claims} - self._claimed
            self._claimed = {claim.attempt for claim in index.claims} - rivals
            try:
                self._write(index, seen)
            except OSError as error:
                has_lost = isinstance(error, FileExistsError | FileChangedError)
                was_aborted = error.errno == errno.ECANCELED  # A collector took it for abandoned.
                if not (has_lost or was_aborted):
                    raise
                sleep(_jitter.uniform(0, attempt * _BACK_OFF_SECONDS))
            else:
                if not is_recovered:
                    break
        else:
            raise changed(self.location)
        self._postponed = [later for later in self._postponed if later not in postponed]
        return index, result

    def postpone(self, change: Callable[[Index], object]) -> None:
        """Have `change` ride with the next update. It must be harmless to lose, or to repeat."""
        self._postponed.append(change)

    def flush(self) -> None:
        """Apply the postponed changes now."""
        if self._postponed:
            self.update(lambda index: None)

    def refuse_newer(self, index: Index) -> None:
        """Raise unless this release knows all the rules for changing the run of `index`."""
        if index.writer_version > WRITER_VERSION:
            raise NewerFormatError(
                f"This release can restore from {self.root}, but not change it: that takes format "
                f"version {index.writer_version}, and it knows {WRITER_VERSION}; upgrade "
                "tensorkeep"
            )

    def _write(self, index: Index, seen: Stat | None) -> None:
        try:
            data = self._encoder.encode(index)
        except ValueError as error:
            reason = f"The run keeps too many steps: {error}; continue under a new root"
            raise self.root.error(errno.EFBIG, reason) from None
        self._latest, self._written = _Decoded(data, index.copy(), None), data
        self.location.write([memoryview(data)], **self.location.if_still(seen))

    def _read_and_warn(self, *, trust_version: bool = False) -> _Reading:
        reading = self._read(trust_version=trust_version)
        if reading.seen and reading.problem:
            warnings.warn(
                f"{self.location} is damaged ({reading.problem}); going by the steps' own folders",
                stacklevel=2,
            )
        return reading

    def _read(self, *, trust_version: bool = False) -> _Reading:
        misses = 0
        for _ in range(_ATTEMPTS):
            seen = self.location.find(Caching.REFRESH)
            try:
                try:
                    if seen:
                        return self._read_stored(seen, trust_version)
                    problem = "it is missing"
                except CorruptCheckpointError as error:
                    problem = error.problem
                index = rebuild(self.root)
                # If the index changed meanwhile, a writer was at work and the listing may be torn.
                if self.location.find(Caching.REFRESH) == seen:
                    return _Reading(index, seen, problem)
            except FileChangedError:
                continue
            except FileNotFoundError:
                # A writer may have deleted a file that we had listed. But if that keeps happening
                # and there is no index, the bucket itself is missing.
                if not seen and (misses := misses + 1) == _MISSES:
                    raise
        raise changed(self.location)

    def _read_stored(self, seen: Stat, trust_version: bool) -> _Reading:
        latest = self._latest
        if not (trust_version and latest and latest.seen == seen):
            fetch, confirm = (
                partial(self._fetch, seen),
                partial(confirm_version, self.location, seen),
            )
            self._latest = latest = read_twice_if_damaged(fetch, Caching.REFRESH, confirm)
        # Our own save commits or abandons its claim itself.
        own = self._claimed if latest.data == self._written else ()
        if recovered := _recover(self.root, latest.content, own):
            return _Reading(recovered, seen, is_recovered=True)
        return _Reading(latest.content, seen)

    def _fetch(self, seen: Stat, caching: Caching) -> _Decoded:
        with self.location.open(seen, caching) as reader:
            data = bytes(read_exactly(reader, 0, min(seen.size, MAX_BYTES)))
        if (latest := self._latest) and latest.data == data:
            return _Decoded(data, latest.content, seen)
        with parsing(self.location):
            return _Decoded(data, decode(data, self.location), seen)


def _recover(root: Location, index: Index, own: Collection[str]) -> Index | None:
    """`index` with its latest whole claim listed as a step, if it has one and no step is left.

    Either its writer stopped between the manifest and the commit, or the index is an old copy.
    Nothing tells the two apart, and training must neither start over beside a whole step nor wait
    for a person after a crash. Listing such a step is safe in both cases, since it is what a
    delayed commit would do. A reader may not store the result, so this revokes no other claim, and
    frees only borrowed shards that the claim's own manifest does not name.
    """
    latest = index.steps[-1].step if index.steps else -1
    claims = [claim for claim in index.claims if claim.step > latest and claim.attempt not in own]
    if not claims or _has_a_listed_step(root, index):
        return None
    for claim in sorted(claims, key=lambda claim: claim.step, reverse=True):
        with contextlib.suppress(CorruptCheckpointError, NewerFormatError):
            file = manifest_in(root / claim.folder)
            if file and file.head.attempt == claim.attempt and has_all_shards(file):
                # A sync borrows nothing, and may be about to publish the names that it has claimed.
                claimed = claim.pooled if claim.is_copy else None
                pooled = tuple(sorted({*(claimed or ()), *pooled_names(file.shards())}))
                recovered = index.copy()
                recovered.append(
                    replace(claim, metrics=metrics_in(file), pooled=pooled, is_complete=True)
                )
                return recovered
    return None


def _has_a_listed_step(root: Location, index: Index) -> bool:
    if not index.steps:
        return False
    # The latest step nearly always settles it, which spares listing a long run.
    if (root / index.steps[-1].folder / manifest.NAME).find(Caching.REFRESH):
        return True
    return not folders_of(root).keys().isdisjoint(entry.folder for entry in index.steps)


def folders_of(root: Location) -> dict[str, int]:
    """The folders that are named as a run's, each with its step."""
    steps = {
        name: names.step_of(name) for name, stat in root.children("step_") if stat.is_directory
    }
    return {name: step for name, step in steps.items() if step is not None}


def rebuild(root: Location) -> Index:
    """An index made from the folders, for a run that is new or has lost its index."""
    coded: set[int] = set()
    found = run_parallel(
        lambda folder: describe(root, *folder, on_coded=coded.add),
        folders_of(root).items(),
        workers=root.capabilities.concurrency,
    )
    entries = sorted(filter(None, found), key=lambda entry: (entry.step, entry.time_ns))
    evidence = [entry for entry in entries if names.EVIDENCE_FOLDER.fullmatch(entry.folder)]
    steps = {entry.step: entry for entry in entries if names.STEP_FOLDER.fullmatch(entry.folder)}
    version = WRITER_VERSION if coded else 1
    listed = scores.rescored(root, list(steps.values()))
    return Index(steps=listed, evidence=evidence, writer_version=version)


def describe(
    root: Location, folder: str, step: int, on_coded: Callable[[int], object] | None = None
) -> Entry | None:
    """The entry that the folder's own manifest implies, if it has one.

    Args:
        on_coded: Is given `step` if that has coded pieces.
    """
    location = root / folder / manifest.NAME
    if (stat := find_surely(location)) is None:
        return None
    # A plain save's checkpoint, or an unreadable one, gets an id that no shard's name has. So it
    # is listed as a step, and retention never deletes its shards.
    stand_in = f"run-{digest(f'{folder} {stat}'.encode()).hex()[:20]}"
    try:
        file = ManifestFile(location, stat, Caching.REFRESH)
        pooled = pooled_names(file.shards())
    except CorruptCheckpointError:
        return Entry(step, folder, stand_in, stat.mtime_ns or 0, pooled=None)
    if on_coded and file.has_frames:
        on_coded(step)
    metrics = metrics_in(file)
    attempt = file.head.attempt if attempts.is_run_id(file.head.attempt) else stand_in
    entry = Entry(step, folder, attempt, stat.mtime_ns or 0, metrics, pooled, is_complete=True)
    return replace(entry, suffix=suffix_in(file.shards()))


def has_all_shards(file: ManifestFile) -> bool:
    directory = file.location.parent
    with NativeSource(directory, file) as source:
        shards = map(source.shard_location, file.shards())
        return all(run_parallel(find_surely, shards, workers=directory.capabilities.concurrency))


def manifest_in(directory: Location) -> ManifestFile | None:
    seen = find_surely(directory / manifest.NAME)
    return ManifestFile.find(directory, Caching.REFRESH) if seen else None


def metrics_in(file: ManifestFile) -> dict[str, float]:
    with contextlib.suppress(TypeError, ValueError):  # A plain save may use the key freely.
        return checked_metrics(build(file.head.metadata, raw=True).get(METRICS_KEY))
    return {}


def suffix_in(shards: Iterable[Shard]) -> str:
    """The suffix of the shards in a step's folder, if they all have the same."""
    suffixes = {attempts.suffix_of(shard.name) for shard in shards if not shard.pooled}
    return suffixes.pop() if len(suffixes) == 1 else ""


def pooled_names(shards: Iterable[Shard]) -> tuple[str, ...]:
    return tuple(sorted({s.name for s in shards if s.pooled and attempts.run_attempt_of(s.name)}))
