"""Choosing the step to resume from, alone or as a team, and reading it."""

import errno
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import msgspec

from ...filesystem import FileChangedError
from ...filesystem.location import Location
from ...runtime.scope import Scope
from ..format.errors import CorruptCheckpointError, add_to_message
from ..load import pipeline as loading
from ..load.native import NativeSource
from ..load.source import ReadOptions
from ..load.targets import Placement
from ..load.versions import changed
from ..progress import Progress, metering
from ..ranks.team import Team
from . import names
from .index import Entry, Index
from .index_store import metrics_in
from .other_tools import why_no_first_run
from .retention import METRICS_KEY
from .steps import ATTEMPTS, Run, verify

_Result = TypeVar("_Result")


class TeamRun:
    """What one rank finds, all find: the same steps, and the same damage."""

    def __init__(self, run: Run, team: Team) -> None:
        self.root = run.root
        self._run, self._team = run, team

    def survey(self) -> tuple[Index, set[str]]:
        found = self._team.lead(lambda: msgspec.to_builtins(self._run.survey()))
        return msgspec.convert(found, tuple[Index, set[str]])

    def added_by_hand(self, index: Index, steps: range) -> list[str]:
        return list(self._team.lead(lambda: self._run.added_by_hand(index, steps)))

    def whole_but_claimed(self, index: Index) -> list[str]:
        return list(self._team.lead(lambda: self._run.whole_but_claimed(index)))

    def why_no_first_run(self) -> str | None:
        reason: str | None = self._team.lead(lambda: why_no_first_run(self.root))
        return reason

    def verify(self, entry: Entry) -> None:
        share = slice(self._team.rank, None, self._team.size)
        self._read_together(entry, lambda source: verify(source, share))

    def read(
        self, entry: Entry, reader: Callable[[NativeSource], _Result], *, is_whole: bool
    ) -> _Result:
        """As `Run.read`. `is_whole` says that the ranks' readers check every byte between them."""
        result = self._read_together(entry, reader)
        if is_whole:
            self._run.damaged.pop(entry.attempt, None)  # It may have been repaired.
            self._run.sound.add(entry.attempt)
        return result

    def _read_together(self, entry: Entry, reader: Callable[[NativeSource], _Result]) -> _Result:
        def read(source: NativeSource) -> tuple[str, _Result]:
            return source.file.head.attempt, reader(source)

        attempt, damage, own_error = None, None, None
        try:
            attempt, result = self._team.guard(lambda: self._run.read(entry, read))
        except CorruptCheckpointError as error:
            own_error, damage = error, [error.uri, error.problem, error.tensors]
        except FileChangedError:
            pass
        has_changed, finder, damage = self._team.decide([attempt, damage], _judge)
        if has_changed:
            raise changed(self.root / entry.folder)
        if damage:
            uri, problem, tensors = damage
            self._run.damaged[entry.attempt] = entry, problem
            raise own_error or CorruptCheckpointError(uri, f"{problem} (on rank {finder})", tensors)
        return result


def _judge(reports: list[Any]) -> list[Any]:
    """Whether the step changed under any rank; and the first rank to find damage, with that."""
    attempts = {attempt for attempt, damage in reports if not damage}
    findings = [(rank, damage) for rank, (_, damage) in enumerate(reports) if damage]
    return [None in attempts or len(attempts) > 1, *next(iter(findings), (None, None))]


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
    _is_spoiled: bool = False
    _has_filled: bool = False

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
        index, gone = run.survey()
        steps = [entry for entry in index.steps if entry.attempt not in gone]
        if (entry := index.entry(self.step)) in steps and entry:
            return self._read(run, entry)
        latest = ", ".join(str(entry.step) for entry in steps[-10:])
        has = f"the latest are {latest}" if latest else "the run has none"
        reason = f"There is no step {self.step} here; {has}"
        if strangers := _strangers(run, index, range(self.step, self.step + 1)):
            reason += f". {strangers[:-1]}"
        raise run.root.error(errno.ENOENT, reason)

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
        strangers = _strangers(run, index, later)
        if restored:
            if strangers:
                _warn(strangers)
            return restored
        past = {entry.attempt for entry in (*index.steps, *index.damaged, *index.evidence)}
        if past - gone or self._failures:
            raise _none_intact(run.root, list(self._failures.values()), strangers)
        if index.steps and not strangers:
            # An index that was copied during a save lists the steps that this save then retired.
            strangers = _unlisted(run, run.whole_but_claimed(index))
        if mistake := strangers or run.why_no_first_run():
            raise ValueError(mistake)
        return None

    def _read(self, run: TeamRun, entry: Entry) -> Restored:
        # An earlier step might not overwrite all that a damaged one has spoiled.
        if self.into is not None and not self.strict:
            run.verify(entry)
        return run.read(entry, partial(self._load, entry), is_whole=self.scope.is_whole)

    def _load(self, entry: Entry, source: NativeSource) -> Restored:
        self._has_filled = self.into is not None
        with metering(self.progress, "Loading") as meter:
            options = ReadOptions(thorough=self.scope.is_whole, meter=meter)
            state = loading.restore(
                source, options, self.placement, self.scope, into=self.into, strict=self.strict
            )
        # A rewind replaces a step before it tells the index, and may never get that far.
        is_as_listed = source.file.head.attempt == entry.attempt
        metrics = dict(entry.metrics) if is_as_listed else metrics_in(source.file)
        metadata = source.build(source.metadata)
        if metrics:  # So that the rest can go to the next save.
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


def _strangers(run: TeamRun, index: Index, steps: range) -> str:
    """What to say of the checkpoints that were put among the run's by hand, if there are any."""
    return _unlisted(run, run.added_by_hand(index, steps))


def _unlisted(run: TeamRun, folders: list[str]) -> str:
    if not folders:
        return ""
    return (
        f"The index of {run.root} does not list {', '.join(folders[:10])}; to have the run take "
        f"on every folder that it has, delete {names.INDEX} while nothing is saving."
    )


def _none_intact(
    root: Location, failures: list[CorruptCheckpointError], strangers: str
) -> CorruptCheckpointError:
    problem = "it has had steps, and none is intact"
    error = CorruptCheckpointError(root, problem, failures[0].tensors if failures else ())
    if failures:
        add_to_message(error, f"In the latest, {failures[0].uri}: {failures[0].problem}.")
        error.__cause__ = failures[0]
    add_to_message(
        error, strangers or "To start over, use a new root, or delete the steps' folders."
    )
    return error
