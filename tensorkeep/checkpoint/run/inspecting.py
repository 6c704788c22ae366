"""Recognising a run and describing its steps, for tools."""

from typing import NamedTuple

from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format import manifest
from . import names
from .rebuilding import folders_of
from .run import Run


class StepInfo(NamedTuple):
    step: int
    location: Location
    metrics: dict[str, float]
    time_ns: int
    """When its save began."""


def is_run(root: Location) -> bool:
    """Whether `root` has a run's index, or has lost it and still has a step."""
    if (root / names.INDEX).find(Caching.REFRESH):
        return True
    return any((root / folder / manifest.NAME).find() for folder in folders_of(root))


def list_steps(root: Location) -> list[StepInfo]:
    """The committed steps, in order, in a number of requests that does not grow with them."""
    return [StepInfo(e.step, root / e.folder, e.metrics, e.time_ns) for e in Run(root).steps()]
