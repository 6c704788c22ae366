"""`save_async`."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..filesystem.location import locate
from ..filesystem.uri import URI
from . import lane
from .formats import WRITERS, format_for
from .saving import contents_of


def save_async(
    uri: URI,
    state: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = True,
    format: str | None = None,
) -> Future[None]:
    """Like `save`, but returns as soon as it has a snapshot, and `state` may change again.

    One save is in flight at a time: this first waits for the previous one, and raises its failure
    unless that was read from its future. The process waits for the save before it exits.
    """
    location = locate(uri)
    write = partial(
        WRITERS[format_for(location, format)], location, overwrite=overwrite, meter=None
    )
    return lane.PLAIN.submit(str(location), contents_of(location, state, metadata), write)
