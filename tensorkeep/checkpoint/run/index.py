"""A run's index, and the changes that it allows. No I/O happens here.

Each change is idempotent: after a lost reply, it is applied again to an index that may have it.
docs/run-format.md says why these changes keep every listed step whole.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Collection, Iterable
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from ...process.properties import cached_property
from ..format.attempts import run_attempt_of, suffix_of
from . import names

WRITER_VERSION = 2
"""What a release must know to change a run that has pins, or steps in format 2. An older one would
retire steps that are in use, or that it cannot read."""

NOBODY = ""
"""The holder of a lock that two collectors took. Neither may release it, because the other's
delete may still arrive."""


class Entry(Struct, frozen=True, omit_defaults=True):
    """A step, or an attempt to save one, and the files that it owns."""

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
    metrics_of: str = ""
    """The successor that `metrics` describe, if the step was scored under that one's manifest."""
    trusted_saves: int = 0
    """How many more saves in a row may build on its pooled shards without reading them back."""
    is_copy: bool = False
    """Whether `sync` brought it from another place, so that it was not trained here."""
    source_time_ns: int = 0
    """Of a copy's claim, which `time_ns` dates: when the step's save began at the source."""
    suffix: str = ""
    """What `sync` has added to the names of the shards in its folder, to make them new."""
    unknown: str = ""
    """The fields that a later release added, as JSON. They are written back as they came."""

    def __post_init__(self) -> None:
        # NaN is unequal to itself, so entries compare equal only if they share one NaN object.
        for name, value in self.metrics.items():
            if math.isnan(value):
                self.metrics[name] = math.nan

    @property
    def attempts(self) -> tuple[str, ...]:
        return (self.attempt, *self.successors)

    @property
    def author(self) -> str:
        """The attempt whose manifest `metrics` describe."""
        return self.metrics_of or self.attempt

    @property
    def saved_ns(self) -> int:
        """A mirror's first step may be a claim that a reader found whole, and listed as it was."""
        return self.source_time_ns or self.time_ns


class Pin(Struct, frozen=True, omit_defaults=True):
    """One holder's wish that a step's files stay."""

    attempt: str
    time_ns: int
    """When it was last renewed, by its holder's clock."""
    seen: dict[str, int] = field(default_factory=dict)
    """For each host that has met this renewal, when it first did, by its own steady clock."""


class RevokedError(Exception):
    """The attempt's claim is gone, so it must not commit."""


class Index(Struct, omit_defaults=True):
    steps: list[Entry] = field(default_factory=list)
    """Committed, in order."""
    claims: list[Entry] = field(default_factory=list)
    """Being written."""
    damaged: list[Entry] = field(default_factory=list)
    """Found damaged, with files that are not yet moved to an evidence folder."""
    evidence: list[Entry] = field(default_factory=list)
    """Damaged steps that were set aside, and are kept for the user to examine."""
    trash: list[Entry] = field(default_factory=list)
    """Retired or revoked, with files that may still exist."""
    held: list[Entry] = field(default_factory=list)
    """Undone by a rewind, with files that stay for as long as they are pinned."""
    pins: dict[str, Pin] = field(default_factory=dict)
    """By their holders' random ids."""
    spared: tuple[str, ...] = ()
    """The attempts of the steps that the last save would have retired, but for their pins."""
    retention: dict[str, int | str] = field(default_factory=dict)
    """The rules of the manager that saved last."""
    locks: dict[str, str] = field(default_factory=dict)
    """The folders whose manifest a collector may delete at any moment, and that collector."""
    writer_version: int = 1
    """The format version that a release must know to change the run. Any may read it."""
    run_id: str = ""
    """The id of its first attempt, by which a mirror knows the run once they share no step."""
    renames_copies: bool = False
    """Whether files were given up that `sync` could bring back, so that it must use new names."""
    unknown: str = ""
    """The fields that a later release added, as in an entry."""

    def copy(self) -> "Index":
        """A copy that can be changed without changing this index. The entries are shared."""
        return Index(*map(copy.copy, astuple(self)))

    def count_before(self, step: int) -> int:
        return bisect_left(self.steps, step, key=attrgetter("step"))

    def entry(self, step: int) -> Entry | None:
        at = self.count_before(step)
        return self.steps[at] if at < len(self.steps) and self.steps[at].step == step else None

    def entries(self) -> list[Entry]:
        return [*self.holders(), *self.trash]

    def holders(self) -> list[Entry]:
        """The entries outside the trash."""
        return [*self.steps, *self.claims, *self.damaged, *self.evidence, *self.held]

    def pinned(self) -> set[str]:
        """The attempts that have a pin."""
        return {pin.attempt for pin in self.pins.values()}

    def folders(self) -> set[str]:
        return {entry.folder for entry in self.entries()}

    def is_committed(self, claim: Entry) -> bool:
        listed = self.entry(claim.step)
        return listed is not None and listed.attempt == claim.attempt

    def claim_of(self, attempt: str) -> Entry:
        for claim in self.claims:
            if claim.attempt == attempt:
                return claim
        raise RevokedError

    def claim(self, step: int, attempt: str, time_ns: int, *, borrow: bool) -> Entry:
        """Claim `step` for a new `attempt`, revoking any other claim on it.

        With `borrow`, the claim holds the base step's pooled shards, so that it may reuse them.
        """
        self.revoke(claim for claim in self.claims if claim.step == step)
        self.run_id = self.run_id or attempt
        folder = names.step_folder(step)
        standing, in_use = self.entry(step), {entry.folder for entry in self.held}
        if standing and standing.attempt not in self.pinned() and standing.folder not in in_use:
            folder = standing.folder
        elif standing or folder in self.locks or folder in in_use:
            folder = names.spare_folder(step, attempt)
        borrowed: set[str] = set()
        if borrow and (base := self.base_for(step)):
            suspects = self.damaged + self.evidence
            borrowed = set(base.pooled or ()).difference(*(e.pooled or () for e in suspects))
        self.claims.append(Entry(step, folder, attempt, time_ns, pooled=tuple(sorted(borrowed))))
        return self.claims[-1]

    def base_for(self, step: int) -> Entry | None:
        """The step that `step` is likely to share the most with."""
        count = self.count_before(step)
        return self.steps[count - 1] if count else None

    def allow_manifest(self, new: Entry) -> None:
        """If `new` replaces a step in place, have that step hold the files of both."""
        if not self.is_committed(new):
            self.claim_of(new.attempt)
        old = self.entry(new.step)
        if old and old.folder == new.folder and new.attempt not in old.attempts:
            pooled = None if old.pooled is None else tuple({*old.pooled, *(new.pooled or ())})
            both = replace(old, pooled=pooled, successors=(*old.successors, new.attempt))
            self.steps[self.count_before(old.step)] = both

    def commit(self, new: Entry) -> None:
        """List `new` as the latest step. Retire later steps, and revoke the claims it overtook."""
        own = self.claim_of(new.attempt)
        undone = self.steps[self.count_before(new.step) :]
        self.retire(undone)
        self.revoke(c for c in self.claims if c is not own and (undone or c.step <= new.step))
        self.append(new)

    def append(self, new: Entry) -> None:
        """Turn the claim of `new`, which comes after every listed step, into a step."""
        self.claims.remove(claim := self.claim_of(new.attempt))
        self.steps.append(new)
        # If its base step was retired meanwhile, the claim was the last holder of the shards that
        # it borrowed and did not use. They must go to the trash, or no sweep would find them.
        spare = set(claim.pooled or ()).difference(*(e.pooled or () for e in self.steps[-2:]))
        if spare:
            self.trash.append(replace(new, pooled=tuple(sorted(spare))))

    def retire(self, entries: Iterable[Entry]) -> None:
        """Move these steps, each of which must be listed, to the trash. A pinned one is held."""
        pinned = self.pinned()
        for entry in [self.steps.pop(self.count_before(entry.step)) for entry in entries]:
            (self.held if entry.attempt in pinned else self.trash).append(entry)

    def unpin(self, holders: Collection[str]) -> None:
        self.pins = {holder: pin for holder, pin in self.pins.items() if holder not in holders}
        self.trash += _take(self.held, {entry.attempt for entry in self.held} - self.pinned())

    def revoke(self, claims: Iterable[Entry]) -> None:
        self.trash += _take(self.claims, {claim.attempt for claim in claims})

    def abandon(self, claim: Entry) -> None:
        """Give up a claim. It goes to the trash even if it was revoked and swept before, because
        its writer may have stored more shards since.
        """
        _take(self.claims, {claim.attempt})
        if not self.is_committed(claim) and claim not in self.trash:
            self.trash.append(claim)

    def mark_damaged(self, attempts: Collection[str]) -> None:
        for entry in _take(self.steps, attempts):
            self.revoke(claim for claim in self.claims if claim.step == entry.step)
            self.damaged.append(entry)

    def keep_as_evidence(self, entry: Entry) -> None:
        """The files of the damaged `entry` now lie in its evidence folder."""
        if _take(self.damaged, {entry.attempt}):
            folder = names.evidence_folder(entry.step, entry.attempt)
            self.evidence.append(replace(entry, folder=folder))
            self.trash.append(entry)

    def forget(self, attempts: Collection[str]) -> None:
        """Let go of the steps and the evidence whose folders the user has deleted.

        Only their pooled shards become trash, so a folder that was merely out of sight is safe.
        """
        for entry in _take(self.steps, attempts) + _take(self.evidence, attempts):
            self.trash.append(replace(entry, attempt=names.NO_ATTEMPT, successors=()))

    def lock_trash(self, collector: str, only: list[Entry] | None = None) -> None:
        """Let `collector` delete the manifests of the trash, in folders that nothing else uses."""
        trash = self.trash if only is None else only
        listed = filter(None, (self.entry(entry.step) for entry in trash))
        in_use = {entry.folder for entry in (*listed, *self.claims, *self.damaged, *self.held)}
        for folder in {entry.folder for entry in trash} - in_use:
            if self.locks.setdefault(folder, collector) != collector:
                self.locks[folder] = NOBODY

    def sweepable(self, collector: str) -> set[str]:
        """The folders whose manifests `collector` may delete, once its `lock_trash` is stored."""
        return {folder for folder, holder in self.locks.items() if holder in (collector, NOBODY)}

    def finish_sweep(
        self, collector: str, swept: Iterable[Entry], unsettled: Collection[str]
    ) -> None:
        """Drop the `swept` entries from the trash, and release the locks of `collector`.

        The `unsettled` folders stay locked, since a delete may still be on its way there.
        """
        alike: dict[tuple[str, str], list[Entry]] = {}
        for entry in swept:
            alike.setdefault((entry.folder, entry.attempt), []).append(entry)
        self.trash = [e for e in self.trash if e not in alike.get((e.folder, e.attempt), ())]
        self.locks = {f: who for f, who in self.locks.items() if who != collector or f in unsettled}


class Holdings:
    """The shards that an index protects.

    A claim precedes its shards and no name is used twice. So a shard that exists and is not held
    can never be held again, and is safe to delete at any later time.
    """

    def __init__(self, index: Index) -> None:
        self._holders = index.holders()
        self._writing = {claim.attempt for claim in index.claims}
        self._unknown = {entry.folder for entry in self._holders if entry.pooled is None}

    def holds(self, folder: str, shard: str) -> bool:
        attempt = run_attempt_of(shard)
        is_used = not self._attempts.isdisjoint({(attempt, ""), (attempt, suffix_of(shard))})
        return is_used or folder in self._unknown

    def holds_pooled(self, shard: str) -> bool:
        is_used = shard in self._pooled or run_attempt_of(shard) in self._writing
        return is_used or bool(self._unknown)

    @cached_property
    def _attempts(self) -> set[tuple[str, str]]:
        """Each with its suffix. One that has none holds its shards under any name."""
        successors = ((attempt, "") for entry in self._holders for attempt in entry.successors)
        return {(entry.attempt, entry.suffix) for entry in self._holders}.union(successors)

    @cached_property
    def _pooled(self) -> set[str]:
        return set().union(*filter(None, map(attrgetter("pooled"), self._holders)))


def _take(entries: list[Entry], attempts: Collection[str]) -> list[Entry]:
    """Remove and return the entries of these attempts."""
    taken = [entry for entry in entries if entry.attempt in attempts] if attempts else []
    if taken:
        entries[:] = [entry for entry in entries if entry.attempt not in attempts]
    return taken
