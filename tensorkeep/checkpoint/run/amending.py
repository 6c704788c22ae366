"""Changing a run's committed steps from outside a save, safely beside its trainer."""

import errno
import logging
import warnings
from collections.abc import Callable

from msgspec.structs import replace

from ...filesystem.errors import unsupported
from ...filesystem.location import Location
from ..format import attempts
from . import scores
from .expiry import PIN_SECONDS
from .index import Entry, Index
from .steps import Run, no_step
from .sweep import Garbage, sweep

_log = logging.getLogger("tensorkeep.checkpoint")


def refuse_unconditional(root: Location) -> None:
    if not root.capabilities.conditional_commit:
        reason = "This store cannot commit conditionally, so a second writer could undo a save"
        raise unsupported(reason, root.uri)


def set_metrics(run: Run, step: int, metrics: dict[str, float]) -> None:
    """Add to the metrics of `step`, and never to those of a save that has replaced it."""
    if not run.has_saved:
        refuse_unconditional(run.root)
    meant = [attempt for pinned, attempt in run.pins if pinned == step][-1:]

    def score(index: Index) -> None:
        if (entry := index.entry(step)) and entry.attempt in (meant or [entry.attempt]):
            meant[:] = [entry.attempt]
            entry = run.as_stored(entry)
            if not _is_replaced_under_pin(run, entry):
                scored = replace(entry, metrics=entry.metrics | metrics)
                index.steps[index.count_before(step)] = scored
                return
        elif not any(held.attempt in meant for held in index.held):
            raise no_step(run.root, step, [other for other in index.steps if other is not entry])
        _log.info("Step %d of %s was undone by a rewind, and takes no metrics", step, run.root)

    run.file.update(score)
    scores.back_up(run.root, run.file.read)


def _is_replaced_under_pin(run: Run, stored: Entry) -> bool:
    """Whether the manager has read a manifest that a rewind has since replaced, or may have."""
    file = run.pinned_files.get(stored.attempt)
    author = file.head.attempt if file else run.pinned_authors.get(stored.attempt)
    return bool(stored.metrics_of and author and author != stored.metrics_of)


def delete_step(run: Run, step: int) -> None:
    if not run.has_saved:
        refuse_unconditional(run.root)
    index = run.file.read()
    if not (entry := index.entry(step)):
        raise no_step(run.root, step, index.steps)
    if entry.attempt in index.pinned():
        run.file.update(lambda index: None)  # A refusal would store no note of its age.
    garbage = tidy(run, lambda now: retire_named(run.root, now, [entry]))
    if complaint := garbage.complaint(run.root):
        warnings.warn(complaint, stacklevel=2)


def retire_named(root: Location, index: Index, entries: list[Entry]) -> None:
    """Retire those of `entries` that are still listed, or none if any of them is pinned.

    They go by attempt, so that a step which a rewind has saved meanwhile is not taken for one.
    """
    doomed = {entry.attempt for entry in entries}
    listed = [entry for entry in index.steps if entry.attempt in doomed]
    if pinned := [entry.step for entry in listed if entry.attempt in index.pinned()]:
        reason = (
            f"Step {pinned[0]} is pinned; delete it once its holder has left the `with` block, or "
            f"if that has died, in {PIN_SECONDS / 60:.0f} minutes"
        )
        raise root.error(errno.EBUSY, reason)
    index.retire(listed)


def tidy(run: Run, change: Callable[[Index], object]) -> Garbage:
    """Apply `change` to the index, and then delete what it has put in the trash.

    The trainer may be emptying the rest, and a folder that two collectors lock stays locked.
    """
    own: set[str] = set()

    def choose(index: Index) -> list[Entry]:
        before = len(index.trash)
        change(index)
        # After a lost reply, an earlier try has already put them there.
        own.update(entry.attempt for entry in index.trash[before:])
        index.renames_copies |= bool(own)
        return [entry for entry in index.trash if entry.attempt in own]

    return discard(run, choose)


def discard(run: Run, choose: Callable[[Index], list[Entry]]) -> Garbage:
    """Delete the part of the trash that `choose` returns. It may change the index first."""
    collector = attempts.new_run_id()

    def decide(index: Index) -> list[Entry]:
        index.lock_trash(collector, chosen := choose(index))
        return chosen

    index, chosen = run.file.update(decide)
    return sweep(run, index, collector, chosen)
