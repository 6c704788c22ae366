"""`save`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..filesystem.location import Location, locate
from ..filesystem.uri import URI
from ..runtime.flatten import flatten, flatten_metadata
from ..runtime.selection import Selection
from . import lane, limits
from .formats import WRITERS, format_for, native
from .progress import Meter, Progress, metering
from .sharding.joining import subject_of, team_for, withdraw
from .sharding.team import Team
from .source import Contents


def save(
    uri: URI,
    state: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = True,
    format: str | None = None,
    progress: Progress = False,
    collective: bool = False,
    from_rank0: str | Iterable[str] = (),
) -> None:
    """Store `state`, a tensor or any tree of tensors and plain values, all or nothing.

    When this returns the checkpoint is durable. Until then, readers get the previous one. If
    `state` holds tensors that are spread over several ranks, every rank must make this call.

    Args:
        uri: A folder, or a name ending in `.safetensors` for one standard file.
        metadata: Small values that `open_checkpoint` gives without reading any tensor.
        overwrite: If False, raise `FileExistsError` where a checkpoint exists. Of several writers
            exactly one wins.
        format: Overrides the format that the name implies.
        progress: True for a bar on standard error, or a function of (bytes done, bytes in all).
        collective: True if every rank makes this call with the same plain tensors, as under DDP.
            They then share the writing.
        from_rank0: Patterns, as for `select`, over the values that may differ between ranks and
            of which rank 0's are to be kept.
    """
    ready = prepare(uri, state, metadata, format, collective=collective, from_rank0=from_rank0)
    with ready.team, metering(progress, "Saving") as meter:
        lane.PLAIN.wait(str(ready.location))  # Or an earlier background save could land last.
        ready.write(overwrite=overwrite, meter=meter)


class Prepared(NamedTuple):
    """A save that has yet to touch storage. Whoever holds it must disband its team."""

    location: Location
    format: str
    contents: Contents
    team: Team

    def write(self, *, overwrite: bool, meter: Meter | None = None) -> None:
        if self.team.size == 1:
            WRITERS[self.format](self.location, self.contents, overwrite=overwrite, meter=meter)
        elif WRITERS[self.format] is native.write:
            destination = native.Destination(self.location, overwrite=overwrite)
            native.write_to(destination, self.contents, meter=meter, team=self.team)
        else:
            raise ValueError(
                f"Cannot save to {self.location}: several ranks cannot write one {self.format} "
                "file; save to a folder, and convert that"
            )


def prepare(
    uri: URI | Location,
    state: Any,
    metadata: Mapping[str, Any] | None,
    format: str | None = None,
    *,
    collective: bool,
    from_rank0: str | Iterable[str],
) -> Prepared:
    """Check a save and join its team. A refusal here stops the other ranks too."""
    subject = "save"
    try:
        location = uri if isinstance(uri, Location) else locate(uri)
        subject = subject_of("save to", location)
        format = format_for(location, format)
        contents = contents_of(location, state, metadata)
        contents.from_rank0 = Selection(from_rank0).patterns
    except BaseException as error:
        withdraw(error, subject, state, collective=collective)
        raise
    team = team_for(subject, contents.tensors, collective=collective)
    return Prepared(location, format, contents, team)


def contents_of(location: Location, state: Any, metadata: Mapping[str, Any] | None) -> Contents:
    """Take `state` apart, or refuse it before anything is written."""
    try:
        tree, tensors = flatten(state)
        limits.check_tensor_count(len(tensors))
        return Contents(tree, flatten_metadata(metadata), tensors)
    except (TypeError, ValueError) as error:
        error.args = (f"Cannot save to {location}: {error}",)
        raise
