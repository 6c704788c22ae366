"""The distributed job that this process is a rank of, and the state that is one rank's own."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from .registry import runtimes_in_use
from .table import Codec, Job, taking

_Value = TypeVar("_Value")


@dataclass
class PerRank(Generic[_Value]):
    """Marks state that differs between ranks, such as a random generator or a data loader's place.

    Every rank's `value` is saved. In `into=`, each rank gets its own back in `value`. Without
    `into=`, it loads as a list with one item for each rank.
    """

    value: _Value


PER_RANK = Codec(PerRank, "tensorkeep.per_rank", lambda own: [own.value], taking(list, list))


def current_job() -> Job | None:
    """The job of the first runtime that has one."""
    return next(filter(None, (ops.job() for ops in runtimes_in_use() if ops.job)), None)
