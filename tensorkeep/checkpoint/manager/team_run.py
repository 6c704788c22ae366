"""A run as all ranks read it together, so that they resume from the same step."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ...filesystem import FileChangedError
from ..errors import CorruptCheckpointError
from ..formats.native import NativeSource
from ..sharding.team import Team
from ..versions import changed
from .index import Entry, Index
from .occupants import why_no_first_run
from .run import Run, verify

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
