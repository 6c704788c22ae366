"""Whether an operation is collective, and finding its team."""

import contextlib

from ...filesystem.errors import redact
from ...filesystem.location import Location
from ...runtime.containers import is_stateful, unpack
from ...runtime.ranks import current_job
from ...runtime.registry import runtime_of, runtimes_in_use
from .relay import Relay
from .team import ALONE, Team


def subject_of(verb: str, location: Location) -> str:
    """Words that are the same on all ranks just when they mean the same place."""
    place = redact(f"{location.store.scheme}://{location.path}")
    return f"{verb} {place}".encode(errors="backslashreplace").decode()


def join(subject: str) -> Team:
    """This process's place in its job's next operation, which all ranks describe as `subject`.

    It waits for nobody. Operations pair up in the order of these calls, whichever thread then
    carries them out.
    """
    job = current_job()
    return ALONE if job is None or job.size == 1 else Relay(job, subject)


def spreads_shards(device: object) -> bool:
    """Whether a load to `device` gives each rank only a part of a tensor."""
    if device is None:
        return False
    return any(ops.spans_ranks(device) for ops in runtimes_in_use() if ops.spans_ranks)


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
