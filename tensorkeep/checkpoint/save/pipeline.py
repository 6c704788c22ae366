"""The one way that a checkpoint is written."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

from ...filesystem.location import Location
from ...runtime.flatten import Flattener, flatten_metadata
from ...runtime.ranks import current_job
from ...runtime.registry import runtimes_in_use
from ...runtime.scope.selection import Selection
from ...runtime.tree import holds_per_rank
from ..format import limits
from ..ranks.joining import RankFlattener, join, subject_of
from ..ranks.team import ALONE, Team
from .commit import Destination
from .payloads import Contents, WriteOptions
from .shares import share_of


def write_folder(directory: Location, contents: Contents, options: WriteOptions) -> None:
    write_to(Destination(directory, options), contents)


def write_to(destination: Destination, contents: Contents, *, team: Team = ALONE) -> None:
    """The one way that a checkpoint is written. If it fails, `team` is disbanded."""
    destination.is_shared = team.size > 1
    is_ours_to_abandon = False

    def begin() -> tuple[str, Any]:
        nonlocal is_ours_to_abandon
        begun = destination.begin()
        is_ours_to_abandon = True
        return begun

    def commit(parts: list[bytes]) -> None:
        nonlocal is_ours_to_abandon
        encoded = share.manifest(attempt, parts)
        is_ours_to_abandon = False
        destination.commit(encoded)

    try:
        share = share_of(contents, team, begin)
        attempt, ticket = share.begun
        stem = f"{attempt}-{team.rank}" if team.rank else attempt
        store = partial(destination.store, stem, ticket, share.payloads)
        team.decide(share.part(team.guard(store)), commit)
    except BaseException as error:
        team.disband(error)
        if is_ours_to_abandon:
            destination.abandon()
        raise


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
