"""`save`."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from ..filesystem.location import Location, locate
from ..filesystem.uri import URI
from ..runtime.flatten import Flattener, flatten_metadata
from ..runtime.ranks import current_job, holds_per_rank
from ..runtime.registry import runtimes_in_use
from ..runtime.selection import Selection
from . import lane, limits
from .formats import WRITERS, format_for, native
from .progress import Meter, Progress, metering
from .sharding.joining import RankFlattener, join, subject_of
from .sharding.team import ALONE, Team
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
    with Enlistment(state, collective=collective, from_rank0=from_rank0) as enlistment:
        location = locate(uri)
        contents = enlistment.take_apart(location, metadata)
        format = format_for(location, format)
    team = enlistment.join()

    def store() -> None:
        team.meet()  # As `save_async` does, which another rank may have called.
        with metering(progress, "Saving") as meter:
            write(location, format, contents, team=team, overwrite=overwrite, meter=meter)

    lane.PLAIN.run(location, store, team)


def write(
    location: Location,
    format: str,
    contents: Contents,
    *,
    team: Team,
    overwrite: bool,
    meter: Meter | None = None,
) -> None:
    if team.size == 1:
        WRITERS[format](location, contents, overwrite=overwrite, meter=meter)
    elif WRITERS[format] is native.write:
        destination = native.Destination(location, overwrite=overwrite)
        native.write_to(destination, contents, meter=meter, team=team)
    else:
        raise ValueError(
            f"Cannot save to {location}: several ranks cannot write the {format} format; save to "
            "a folder in the default format, and convert that"
        )


class Enlistment:
    """The checks that precede a save. A failure inside `with` stops the other ranks too."""

    def __init__(self, state: Any, *, collective: bool, from_rank0: str | Iterable[str]) -> None:
        self._state, self._from_rank0 = state, from_rank0
        self.is_collective = collective
        self._subject = "save"
        self._job = job = current_job()
        self._flattener = RankFlattener() if job and job.size > 1 else Flattener()

    def take_apart(
        self, location: Location, metadata: Mapping[str, Any] | None, verb: str = "save to"
    ) -> Contents:
        self._subject = subject_of(verb, location)
        contents = _contents_of(location, self._state, metadata, self._flattener)
        contents.from_rank0 = Selection(self._from_rank0).patterns
        if (job := self._job) and not self.is_collective:
            self.is_collective = any(tensor.data is None for tensor in contents.tensors)
            if job.size > 1 and not self.is_collective and holds_per_rank(contents.tree):
                raise ValueError(
                    f"Cannot save to {location}: a PerRank keeps every rank's value, and this is "
                    f"the save of rank {job.rank} alone; have all ranks save with collective=True"
                )
        return contents

    def join(self) -> Team:
        """The save's team, which the caller must disband."""
        return join(self._subject) if self.is_collective else ALONE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            if not self.is_collective and isinstance(self._flattener, RankFlattener):
                self.is_collective = self._flattener.holds_shards(self._state)
            self.join().disband(error)


def _contents_of(
    location: Location, state: Any, metadata: Mapping[str, Any] | None, flattener: Flattener
) -> Contents:
    """Take `state` apart, or refuse it before anything is written."""
    try:
        tree, tensors = flattener.run(state, "the state"), flattener.tensors
        limits.check_tensor_count(len(tensors))
        contents = Contents(tree, flatten_metadata(metadata), tensors)
        answers = (ops.wrappers_in(state) for ops in runtimes_in_use() if ops.wrappers_in)
        contents.wrappers = next((found for found in answers if found is not None), None)
        return contents
    except (TypeError, ValueError) as error:
        error.args = (f"Cannot save to {location}: {error}",)
        raise
