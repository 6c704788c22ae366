"""`save_async`."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..filesystem.location import locate
from ..filesystem.uri import URI
from . import lane
from .formats import format_for
from .saving import Enlistment, write


def save_async(
    uri: URI,
    state: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = True,
    format: str | None = None,
    collective: bool = False,
    from_rank0: str | Iterable[str] = (),
) -> Future[None]:
    """Like `save`, but returns as soon as it has a snapshot, and `state` may change again.

    One save is in flight at a time: this first waits for the previous one, and if that failed and
    nobody has asked its future, this stores `state` and then raises the failure. The process waits
    for the save before it exits. A collective save also waits until every rank has its snapshot.
    """
    with Enlistment(state, collective=collective, from_rank0=from_rank0) as enlistment:
        location = locate(uri)
        contents = enlistment.take_apart(location, metadata)
        format = format_for(location, format)
    team = enlistment.join()
    store = partial(write, location, format, team=team, overwrite=overwrite)
    return lane.PLAIN.submit(location, contents, store, team, may_recur=True)
