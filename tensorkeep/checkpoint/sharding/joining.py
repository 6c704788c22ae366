"""Whether a save is collective, even for a rank whose state cannot be saved."""

import contextlib
from collections.abc import Iterable

from ...filesystem.errors import redact
from ...filesystem.location import Location
from ...runtime.containers import is_stateful, unpack
from ...runtime.ranks import current_job
from ...runtime.registry import runtime_of
from ...runtime.table import HostTensor
from .relay import join
from .team import ALONE, Team


def subject_of(verb: str, location: Location) -> str:
    """Words that are the same on all ranks just when they mean the same place."""
    place = redact(f"{location.store.scheme}://{location.path}")
    return f"{verb} {place}".encode(errors="backslashreplace").decode()


def team_for(subject: str, tensors: Iterable[HostTensor], *, collective: bool) -> Team:
    is_collective = collective or (current_job() and any(t.data is None for t in tensors))
    return join(subject) if is_collective else ALONE


def withdraw(error: BaseException, subject: str, state: object, *, collective: bool) -> None:
    """Tell the ranks that would wait for this one, if any, that `error` keeps it from saving."""
    if collective or holds_shards(state):
        join(subject).disband(error)


def holds_shards(state: object) -> bool:
    """Whether any tensor in `state` spans ranks. What cannot be looked into is passed over."""
    pending, seen = [state] if current_job() else [], {}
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
                pending += container.values
    return False
