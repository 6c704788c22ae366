"""A save, from top to bottom: plan, stage, write, commit.

plan     Decide which rank writes which tensors. A lone process writes them all.
stage    Copy this rank's share, so that the program can go on. Only a background save does.
write    Every rank stores its share in shards with new names, which no reader looks for yet.
commit   The leader publishes the manifest, which is the one step that a reader can see.

The kinds of save differ only in their arguments. A collective save has a `Team` of several ranks.
A manager's save has the `Destination` of a step, whose `ShardStore` passes over unchanged tensors
if the run is incremental.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

from ...filesystem.location import Location
from ..progress import Progress, metering
from ..ranks.team import ALONE, Team
from .background import SaveQueue
from .commit import Destination, Ticket, folder_destination
from .payloads import Contents, SendOptions, WriteOptions
from .plan import Share, plan

Export: TypeAlias = Callable[[Contents, SendOptions], None]
"""Writes and commits in another format than our folders. It takes no plan, and only one rank."""


def save(
    queue: SaveQueue,
    what: Location | str,
    contents: Contents,
    target: Destination[Any] | Export,
    team: Team,
    progress: Progress,
) -> None:
    """Plan, write and commit, while the caller waits."""

    def work() -> None:
        with metering(progress, "Saving") as meter:
            _write_and_commit(_plan(contents, target, team), target, team, SendOptions(meter=meter))

    queue.run(what, team, work)


def save_async(
    queue: SaveQueue,
    what: Location | str,
    contents: Contents,
    target: Destination[Any] | Export,
    team: Team,
) -> Future[None]:
    """Plan and stage while the caller waits. Then write and commit in the background."""
    options = SendOptions(in_background=True)
    return queue.submit(
        what,
        team,
        plan=partial(_plan, contents, target, team),
        stage=Share.stage,
        finish=lambda share: _write_and_commit(share, target, team, options),
    )


def write_folder(directory: Location, contents: Contents, options: WriteOptions) -> None:
    """Plan, write and commit at once, for a lone caller that has no queue."""
    destination = folder_destination(directory, overwrite=options.overwrite, guard=options.guard)
    _write_and_commit(plan(contents, ALONE), destination, ALONE, options)


def _plan(contents: Contents, target: Destination[Any] | Export, team: Team) -> Share:
    return plan(contents, team) if isinstance(target, Destination) else Share(contents)


def _write_and_commit(
    share: Share, target: Destination[Any] | Export, team: Team, options: SendOptions
) -> None:
    if not isinstance(target, Destination):
        target(share.contents, options)
        return
    shards, committer, undo = target.shards, target.committer, ExitStack()

    def begin() -> Ticket:
        ticket: Ticket = committer.begin()
        undo.callback(committer.abandon)
        return ticket

    def commit(parts: list[bytes]) -> None:
        manifest = share.manifest(ticket.attempt, parts)
        undo.pop_all()  # A commit that fails may yet land, so now only the committer may delete.
        committer.commit(manifest)

    # After a failure the team is left first, so that no rank still writes when the shards go.
    with undo, team:
        payloads = share.payloads()
        ticket = team.lead(begin, committer.ticket_type)
        pieces = team.guard(lambda: shards.write(ticket, payloads, options))
        team.decide(share.part(pieces), commit, bytes)
