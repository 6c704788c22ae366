"""Choosing the step to resume from, alone or as a team, and reading it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from ...filesystem import FileChangedError
from ...filesystem.location import Location
from ...runtime.scope import Scope
from ...runtime.tree.names import printable
from ..format.attempts import is_run_id
from ..format.errors import CorruptCheckpointError, add_to_message
from ..load import pipeline as loading
from ..load.census import CalledOff, Census
from ..load.manifest_file import ManifestFile
from ..load.native import NativeSource
from ..load.source import ReadOptions
from ..load.targets import Placement
from ..load.versions import changed
from ..progress import Progress, metering
from ..ranks.team import ALONE, Team
from . import names
from .index import Entry, Index
from .index_store import metrics_in
from .other_tools import why_no_first_run
from .retention import METRICS_KEY
from .steps import ATTEMPTS, Run, describe_unlisted, no_step, verify

_Result = TypeVar("_Result")


class _Damage(Struct, frozen=True):
    rank: int
    uri: str
    problem: str
    tensors: tuple[str, ...]


class _Outcome(Struct, frozen=True):
    """Whose manifest a rank read, or the damage it found. With neither, the step has changed."""

    attempt: str | None = None
    damage: _Damage | None = None


class TeamRun:
    """A `Run` that every rank sees alike, so that all of them resume from the same step.

    The leader reads the index for all, and damage that one rank finds is raised on each.
    """

    def __init__(self, run: Run, team: Team) -> None:
        self.root = run.root
        self._run, self._team = run, team

    def survey(self) -> tuple[Index, set[str]]:
        return self._team.lead(self._run.survey, tuple[Index, set[str]])

    def index_if_followed(self, step: int) -> Index | None:
        """The index alone, if `follow` has just yielded `step`, which every rank then knows."""
        is_followed = step == self._run.followed
        return self._team.lead(self._run.file.read_settled, Index) if is_followed else None

    def entry(self, index: Index, step: int) -> Entry | None:
        entry, listed = self._run.entry(index, step), index.entry(step)
        if entry and entry.attempt in self._run.pinned_files:
            return entry
        # A rewind that began before the pin has replaced the pinned step's manifest in place.
        return listed if entry and listed and entry.folder == listed.folder else entry

    def unlisted_steps(self, index: Index, steps: range) -> list[str]:
        return self._team.lead(lambda: self._run.unlisted_steps(index, steps), list[str])

    def why_no_first_run(self) -> str | None:
        return self._team.lead(lambda: why_no_first_run(self.root), str | None)

    def verify(self, entry: Entry) -> None:
        share = slice(self._team.rank, None, self._team.size)
        self._read_together(
            entry, lambda source: self._team.guard(lambda: verify(source, share)), Census(ALONE)
        )

    def read(
        self, entry: Entry, reader: Callable[[NativeSource, Census], _Result], *, is_whole: bool
    ) -> _Result:
        """As `Run.read`. `is_whole` says that the ranks' readers check every byte between them."""
        census = Census(self._team)
        result, skipped = self._read_together(
            entry, lambda source: (reader(source, census), source.skipped_bytes), census
        )
        if is_whole and not skipped:  # A target that held a delta's base spared reading that.
            self._run.damaged.pop(entry.attempt, None)  # It may have been repaired.
            if not self.root.store.tables.disk:  # A cached copy says nothing of the store's.
                self._run.sound.add(entry.attempt)
        return result

    def _read_together(
        self, entry: Entry, reader: Callable[[NativeSource], _Result], census: Census
    ) -> _Result:
        def read(source: NativeSource) -> tuple[ManifestFile, _Result]:
            return source.file, reader(source)

        outcome, own_error, has_tried = _Outcome(), None, True
        try:
            file, result = self._run.read(entry, read)
            outcome = _Outcome(file.head.attempt)
        except CorruptCheckpointError as error:
            uri, problem = printable(error.uri), printable(error.problem)  # A message is UTF-8.
            damage = _Damage(self._team.rank, uri, problem, tuple(error.tensors))
            outcome, own_error = _Outcome(damage=damage), error
        except FileChangedError:
            pass
        except CalledOff:
            has_tried = False
        census.call_off()
        said = outcome if has_tried else None
        outcome = self._team.decide(said, _combine, _Outcome | None, _Outcome)
        if found := outcome.damage:
            self._run.damaged[entry.attempt] = entry, found.problem
            problem = f"{found.problem} (on rank {found.rank})"
            raise own_error or CorruptCheckpointError(found.uri, problem, found.tensors)
        if outcome.attempt is None:
            raise changed(self.root / entry.folder)
        if (entry.step, entry.attempt) in self._run.pins:
            self._run.pinned_files[entry.attempt] = file
        return result


def _combine(said: list[_Outcome | None]) -> _Outcome:
    """The team's outcome. If the step changed under any rank, no rank's result or damage counts."""
    outcomes = list(filter(None, said))
    attempts = {outcome.attempt for outcome in outcomes if not outcome.damage}
    if None in attempts or len(attempts) > 1:
        return _Outcome()
    return next((outcome for outcome in outcomes if outcome.damage), outcomes[0])


_SPOILED = "A damaged step may have left the targets given as into= partly overwritten."


@dataclass(frozen=True, kw_only=True)
class Restored:
    """What `CheckpointManager.restore` found."""

    step: int
    state: Any = field(repr=False)
    metrics: dict[str, float]
    metadata: dict[str, Any]
    uri: str
    """The step's folder, which is an ordinary checkpoint."""


@dataclass(kw_only=True)
class Restoration:
    """One call of `CheckpointManager.restore`."""

    step: int | None
    into: Any
    strict: bool
    placement: Placement
    scope: Scope
    progress: Progress
    _failures: dict[str, CorruptCheckpointError] = field(default_factory=dict)
    _has_filled: bool = False
    """Whether any read has begun to write into the targets."""
    _is_spoiled: bool = False
    """Whether a read that was then given up had done so."""

    def carry_out(self, run: TeamRun) -> Restored | None:
        for _ in range(ATTEMPTS):
            self._is_spoiled = self._has_filled
            try:
                return self._read_latest(run) if self.step is None else self._read_exactly(run)
            except FileChangedError:
                continue
            except Exception as error:
                if self._is_spoiled:
                    add_to_message(error, _SPOILED)
                raise
        raise changed(run.root)

    def _read_exactly(self, run: TeamRun) -> Restored:
        assert self.step is not None
        # A replica is waiting, so the run is listed for deleted folders only if the read fails.
        if (index := run.index_if_followed(self.step)) and (entry := run.entry(index, self.step)):
            try:
                return self._read(run, entry)
            except CorruptCheckpointError:
                if entry.attempt not in run.survey()[1]:
                    raise
        index, gone = run.survey()
        if (entry := run.entry(index, self.step)) and entry.attempt not in gone:
            return self._read(run, entry)
        steps = [entry for entry in index.steps if entry.attempt not in gone]
        unlisted = _note_on_unlisted(run, index, range(self.step, self.step + 1))
        raise no_step(run.root, self.step, steps, unlisted)

    def _read_latest(self, run: TeamRun) -> Restored | None:
        index, gone = run.survey()
        restored = None
        for entry in reversed(index.steps):
            if entry.attempt in gone:
                _warn(f"Passing over step {entry.step}: {run.root / entry.folder} was deleted")
            elif entry.attempt not in self._failures:
                try:
                    restored = self._read(run, entry)
                    break
                except CorruptCheckpointError as error:
                    self._failures[entry.attempt] = error
                    self._is_spoiled = self._has_filled
                    _warn(f"Passing over step {entry.step}: {error}")
        later = range(restored.step + 1 if restored else 0, names.MAX_STEP)
        unlisted = _note_on_unlisted(run, index, later)
        if restored:
            if unlisted:
                _warn(unlisted)
            return restored
        past = {entry.attempt for entry in (*index.steps, *index.damaged, *index.evidence)}
        if past - gone or self._failures:
            raise _none_intact(run.root, list(self._failures.values()), unlisted)
        if mistake := unlisted or run.why_no_first_run():
            raise ValueError(mistake)
        return None

    def _read(self, run: TeamRun, entry: Entry) -> Restored:
        # Without `strict`, the step that we fall back on may lack some targets, which would keep
        # a damaged step's values. So verify each step before it fills any.
        may_pass_over = self.into is not None and not self.strict
        if is_verified := may_pass_over and self.step is None:
            run.verify(entry)
        is_whole = is_verified or (self.scope.is_whole and not may_pass_over)
        return run.read(entry, partial(self._load, entry), is_whole=is_whole)

    def _load(self, entry: Entry, source: NativeSource, census: Census) -> Restored:
        self._has_filled = self.into is not None
        with metering(self.progress, "Loading") as meter:
            options = ReadOptions(thorough=self.scope.is_whole, meter=meter)
            state = loading.restore(
                source,
                options,
                self.placement,
                self.scope,
                into=self.into,
                strict=self.strict,
                census=census,
            )
        # A rewind replaces the manifest before it commits in the index, and may crash in between.
        # The index may then have the other save's metrics, so take the manifest's.
        author = source.file.head.attempt
        is_as_listed = author == entry.author or not is_run_id(author)
        metrics = dict(entry.metrics) if is_as_listed else metrics_in(source.file)
        metadata = source.build(source.metadata)
        if metrics:  # A save refuses this key, and users pass restored metadata to the next one.
            metadata.pop(METRICS_KEY, None)
        return Restored(
            step=entry.step,
            state=state,
            metrics=metrics,
            metadata=metadata,
            uri=source.location.uri,
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # The caller of `CheckpointManager.restore`.


def _note_on_unlisted(run: TeamRun, index: Index, steps: range) -> str:
    """What to say of the unlisted steps among `steps`, or nothing if there are none."""
    folders = run.unlisted_steps(index, steps)
    return describe_unlisted(run.root, folders) if folders else ""


def _none_intact(
    root: Location, failures: list[CorruptCheckpointError], unlisted: str
) -> CorruptCheckpointError:
    problem = "it has had steps, and none is intact"
    error = CorruptCheckpointError(root, problem, failures[0].tensors if failures else ())
    if failures:
        add_to_message(error, f"In the latest, {failures[0].uri}: {failures[0].problem}.")
        error.__cause__ = failures[0]
    add_to_message(
        error, unlisted or "To start over, use a new root, or delete the steps' folders."
    )
    return error
