"""Choosing the step to resume from."""

import errno
import warnings
from collections.abc import Callable
from typing import TypeVar

from ...filesystem import FileChangedError
from ..errors import CorruptCheckpointError
from ..formats.native import NativeSource
from ..reading import changed
from . import names
from .index import Entry, Index
from .run import ATTEMPTS
from .team_run import TeamRun

_Result = TypeVar("_Result")


def read_latest(
    run: TeamRun, step: int | None, reader: Callable[[NativeSource], _Result]
) -> tuple[Entry, _Result] | None:
    """Read the latest step that is intact, or exactly `step`. None only for a run with no past."""
    failures: dict[str, CorruptCheckpointError] = {}
    for _ in range(ATTEMPTS):
        index = run.index()
        try:
            for entry in _candidates(run, index, step):
                if entry.attempt in failures:
                    continue
                try:
                    return entry, run.read(entry, reader)
                except CorruptCheckpointError as error:
                    if step is not None:
                        raise
                    failures[entry.attempt] = error
                    warnings.warn(f"Passing over step {entry.step}: {error}", stacklevel=3)
        except FileChangedError:
            continue
        if not (index.steps or index.damaged or index.evidence):
            return None
        raise _none_intact(run, list(failures.values()))
    raise changed(run.root)


def _candidates(run: TeamRun, index: Index, step: int | None) -> list[Entry]:
    if step is None:
        return index.steps[::-1]
    if entry := index.entry(step):
        return [entry]
    latest = ", ".join(str(entry.step) for entry in index.steps[-10:])
    has = f"the latest are {latest}" if latest else "the run has none"
    raise run.root.error(errno.ENOENT, f"There is no step {step} here; {has}")


def _none_intact(run: TeamRun, failures: list[CorruptCheckpointError]) -> CorruptCheckpointError:
    problem = "it has had steps, and none is intact"
    error = CorruptCheckpointError(run.root, problem, failures[0].tensors if failures else ())
    if failures:
        error.add_consequence(f"In the latest, {failures[0].uri}: {failures[0].problem}.")
        error.__cause__ = failures[0]
    error.add_consequence(f"To start over, use a new root, or delete this one with {names.INDEX}.")
    return error
