"""Whether an operation is collective, and finding its team."""

import contextlib
from collections.abc import Iterable
from typing import Any

from ...filesystem.errors import redact
from ...filesystem.location import Location
from ...runtime.flatten import Flattener
from ...runtime.ranks import PerRank, current_job
from ...runtime.registry import runtime_of, runtimes_in_use
from ...runtime.tree import Node
from ...runtime.values.containers import is_stateful, unpack
from .kv_team import KeyValueTeam
from .team import ALONE, Team


def subject_of(verb: str, location: Location) -> str:
    """Words that are the same on all ranks just when they mean the same place."""
    place = redact(f"{location.store.scheme}://{location.path}")
    return f"{verb} {place}".encode(errors="backslashreplace").decode()


def join(subject: str) -> Team:
    """The team for an operation that all ranks describe as `subject`. It has yet to `arrive`."""
    job = current_job()
    return ALONE if job is None or job.size == 1 else KeyValueTeam(job, subject)


def spreads_shards(device: object) -> bool:
    """Whether a load to `device` gives each rank only a part of a tensor."""
    if device is None:
        return False
    return any(ops.spans_ranks(device) for ops in runtimes_in_use() if ops.spans_ranks)


def holds_shards(state: object, *, skipping: Iterable[object] = ()) -> bool:
    """Whether any tensor in `state` spans ranks. What cannot be looked into is passed over."""
    pending = [state] if current_job() else []
    seen = {id(value): value for value in skipping}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        with contextlib.suppress(Exception):
            if runtime := runtime_of(value):
                if runtime.spans_ranks and runtime.spans_ranks(value):
                    return True
            elif is_stateful(value):
                pending.append(value.state_dict())  # type: ignore[attr-defined]
            elif container := unpack(value):
                pending += reversed(container.values)  # In the order that a save takes.
    return False


class RankFlattener(Flattener):
    """One rank's walk over its state. It refuses shards that would be stored as if whole."""

    def __init__(self) -> None:
        super().__init__()
        self._checks = [ops.hidden_shard for ops in runtimes_in_use() if ops.hidden_shard]
        self._is_per_rank = False
        self._finished: list[object] = []

    def node(self, value: Any, depth: int) -> Node:
        was_per_rank = self._is_per_rank
        self._is_per_rank |= type(value) is PerRank
        for check in () if self._is_per_rank else self._checks:
            if what := check(value):
                raise ValueError(
                    f"each rank has only a part of {what}. To keep every rank's part as it is, "
                    "wrap it in tensorkeep.PerRank and pass collective=True"
                )
        node = super().node(value, depth)
        self._is_per_rank = was_per_rank
        self._finished.append(value)
        return node

    def holds_shards(self, state: object) -> bool:
        """As `holds_shards`, once the walk has failed or ended.

        A `state_dict` may gather from all ranks, so a second call by one rank alone would hang.
        """
        has_met_one = any(tensor.data is None for tensor in self.tensors)
        return has_met_one or holds_shards(state, skipping=self._finished)
