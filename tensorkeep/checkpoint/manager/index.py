"""A run's index, and the changes that it allows. No I/O happens here.

Each change may be applied again to an index that already has it, as follows a lost reply.
"""

from collections.abc import Collection, Iterable
from itertools import filterfalse

from msgspec import Struct, field
from msgspec.structs import replace

from . import names

NOBODY = ""
"""Holds a lock that two collectors took, and that neither can therefore release."""


class Entry(Struct, frozen=True, omit_defaults=True):
    """A step, or a try at one, and the files that are its own."""

    step: int
    folder: str
    attempt: str
    time_ns: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    pooled: tuple[str, ...] | None = ()
    """The shards that it uses in the pool. None if that is unknown, which protects them all."""
    is_complete: bool = False
    """Whether all of its shards were written, so that `pooled` has them and none is in transit."""
    successors: tuple[str, ...] = ()
    """Attempts that were allowed to replace its manifest in place, and so may have."""

    @property
    def attempts(self) -> tuple[str, ...]:
        return (self.attempt, *self.successors)


class RevokedError(Exception):
    """The attempt's claim is gone, so it must not commit."""


class Index(Struct, omit_defaults=True):
    steps: list[Entry] = field(default_factory=list)
    """Committed, in order."""
    claims: list[Entry] = field(default_factory=list)
    """Being written."""
    damaged: list[Entry] = field(default_factory=list)
    """On their way to `evidence`."""
    evidence: list[Entry] = field(default_factory=list)
    trash: list[Entry] = field(default_factory=list)
    """Retired or revoked, with files that may still exist."""
    locks: dict[str, str] = field(default_factory=dict)
    """The folders whose manifest a collector may delete at any moment, and that collector."""

    def entry(self, step: int) -> Entry | None:
        return next((entry for entry in self.steps if entry.step == step), None)

    def entries(self) -> list[Entry]:
        return [*self.steps, *self.claims, *self.damaged, *self.evidence, *self.trash]

    def folders(self) -> set[str]:
        return {entry.folder for entry in self.entries()}

    def is_committed(self, attempt: str) -> bool:
        return any(entry.attempt == attempt for entry in self.steps)

    def claim_of(self, attempt: str) -> Entry:
        for claim in self.claims:
            if claim.attempt == attempt:
                return claim
        raise RevokedError

    def claim(self, step: int, attempt: str, time_ns: int, *, borrow: bool) -> Entry:
        """Take `step` over from any other writer. With `borrow`, hold what a base step uses."""
        self.revoke(c for c in self.claims if c.step == step and c.attempt != attempt)
        _take(self.claims, [claim for claim in self.claims if claim.attempt == attempt])
        folder = names.step_folder(step)
        if standing := self.entry(step):
            folder = standing.folder
        elif folder in self.locks:
            folder = names.spare_folder(step, attempt)
        borrowed: set[str] = set()
        if borrow and (base := self.base_for(step)):
            suspects = self.damaged + self.evidence
            borrowed = set(base.pooled or ()).difference(*(e.pooled or () for e in suspects))
        self.claims.append(Entry(step, folder, attempt, time_ns, pooled=tuple(sorted(borrowed))))
        return self.claims[-1]

    def base_for(self, step: int) -> Entry | None:
        """The step that `step` is likely to share the most with."""
        return next((entry for entry in reversed(self.steps) if entry.step < step), None)

    def allow_manifest(self, new: Entry) -> None:
        """If `new` replaces a step in place, have that step hold the files of both."""
        self.claim_of(new.attempt)
        old = self.entry(new.step)
        if old and new.attempt not in old.attempts:
            pooled = None if old.pooled is None else tuple({*old.pooled, *(new.pooled or ())})
            both = replace(old, pooled=pooled, successors=(*old.successors, new.attempt))
            self.steps[self.steps.index(old)] = both

    def commit(self, new: Entry) -> None:
        """List `new` as the latest step. Later steps go, and claims that can no longer commit."""
        claim = self.claim_of(new.attempt)
        self.claims.remove(claim)
        undone = [entry for entry in self.steps if entry.step >= new.step]
        self.retire(undone)
        self.revoke(claim for claim in self.claims if undone or claim.step <= new.step)
        self.steps.append(new)
        # It may have borrowed more than it used, from a step that was retired meanwhile.
        if spare := tuple(filterfalse(Holdings(self).holds_pooled, claim.pooled or ())):
            self.trash.append(replace(new, pooled=spare))

    def retire(self, entries: Iterable[Entry]) -> None:
        self.trash += _take(self.steps, entries)

    def revoke(self, claims: Iterable[Entry]) -> None:
        self.trash += _take(self.claims, claims)

    def abandon(self, claim: Entry) -> None:
        """Its writer gives up, and may have written more since it was revoked and collected."""
        _take(self.claims, [claim])
        if not self.is_committed(claim.attempt) and claim not in self.trash:
            self.trash.append(claim)

    def mark_damaged(self, attempts: Collection[str]) -> None:
        for entry in _take(self.steps, [e for e in self.steps if e.attempt in attempts]):
            self.revoke(claim for claim in self.claims if claim.step == entry.step)
            self.damaged.append(entry)

    def keep_as_evidence(self, entry: Entry) -> None:
        """The files of the damaged `entry` now lie in its evidence folder."""
        if _take(self.damaged, [entry]):
            folder = names.evidence_folder(entry.step, entry.attempt)
            self.evidence.append(replace(entry, folder=folder))
            self.trash.append(entry)

    def forget(self, attempts: Collection[str]) -> None:
        """Let go of the steps and the evidence whose folders the user has deleted."""
        for entries in (self.steps, self.evidence):
            self.trash += _take(entries, [e for e in entries if e.attempt in attempts])

    def lock_trash(self, collector: str) -> None:
        """Let `collector` delete the manifests of the trash, in folders that nothing else uses."""
        in_use = {entry.folder for entry in (*self.steps, *self.claims, *self.damaged)}
        for folder in {entry.folder for entry in self.trash} - in_use:
            if self.locks.setdefault(folder, collector) != collector:
                self.locks[folder] = NOBODY

    def sweepable(self, collector: str) -> set[str]:
        """Valid only for the index that `collector` wrote or found after `lock_trash`."""
        return {folder for folder, holder in self.locks.items() if holder in (collector, NOBODY)}

    def finish_sweep(self, collector: str, swept: Collection[Entry], *, unlock: bool) -> None:
        self.trash = [entry for entry in self.trash if entry not in swept]
        if unlock:
            self.locks = {folder: who for folder, who in self.locks.items() if who != collector}


class Holdings:
    """The shards that an index protects. One that exists and is not held will never be again."""

    def __init__(self, index: Index) -> None:
        holders = [*index.steps, *index.claims, *index.damaged, *index.evidence]
        self._attempts = {attempt for entry in holders for attempt in entry.attempts}
        self._writing = {claim.attempt for claim in index.claims}
        self._pooled = {name for entry in holders for name in entry.pooled or ()}
        self._unknown = {entry.folder for entry in holders if entry.pooled is None}

    def holds(self, folder: str, shard: str) -> bool:
        return folder in self._unknown or names.attempt_of(shard) in self._attempts

    def holds_pooled(self, shard: str) -> bool:
        is_used = shard in self._pooled or names.attempt_of(shard) in self._writing
        return is_used or bool(self._unknown)


def _take(entries: list[Entry], wanted: Iterable[Entry]) -> list[Entry]:
    attempts = {entry.attempt for entry in wanted}
    taken = [entry for entry in entries if entry.attempt in attempts]
    entries[:] = [entry for entry in entries if entry.attempt not in attempts]
    return taken
