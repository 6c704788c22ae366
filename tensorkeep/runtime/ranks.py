"""The distributed job that this process is a rank of, and the state that is one rank's own."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from .registry import runtimes_in_use
from .table import Codec, Job
from .tree import Node
from .values.codecs import taking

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


def own_node(node: Node) -> Node:
    """This rank's item in a stored `PerRank`. If it has none, a `ValueError` says why."""
    job = current_job()
    rank, size = (job.rank, job.size) if job else (0, 1)
    match node:
        case ["codec", PER_RANK.name, ["list", items]] if len(items) == size:
            return items[rank]
        case ["codec", PER_RANK.name, ["list", items]]:
            raise ValueError(f"was saved for each of {len(items)} ranks, and this job has {size}")
    raise ValueError("is a PerRank here, but was not saved as one")
