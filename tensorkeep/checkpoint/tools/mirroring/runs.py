"""Mirroring a run. Each step is saved to the mirror as a trainer would: claim, publish, commit.

The claim of a step that could not be finished stays, so that the next sync finds its shards held.
"""

import contextlib
import errno
import time
import warnings
from bisect import insort
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import replace

from ....filesystem import FileChangedError, run_parallel
from ....filesystem.files import is_link
from ....filesystem.location import Location, Reader
from ....filesystem.store import Caching
from ...foreign.opening import find_file
from ...format import attempts, manifest
from ...format.errors import CorruptCheckpointError
from ...format.pieces import Shard, digest
from ...load.fetch import TensorsByShard
from ...load.manifest_file import ManifestFile
from ...load.native import NativeSource
from ...load.source import ReadOptions
from ...load.versions import changed
from ...run import names, scores
from ...run.amending import discard
from ...run.expiry import outdated
from ...run.index import WRITER_VERSION, Entry, Holdings, Index, RevokedError
from ...run.index_store import pooled_names, suffix_in
from ...run.pins import pin
from ...run.retention import release
from ...run.steps import Run, is_runs_own
from ...save.commit import refuse_unsafe
from ..verifying import lost_latest
from . import (
    Range,
    SourceDamaged,
    Sync,
    copy_shards,
    pieces_in,
    publish,
    ranges_in,
    sections_of,
    standing_in,
)

_MOST_OPEN_FILES = 512
_ROUNDS = 5
"""How often a sync starts over because the trainer has moved on, before it gives up."""


class Steps(Struct):
    """What became of each step."""

    copied: set[int] = field(default_factory=set)
    present: set[int] = field(default_factory=set)
    missed: set[int] = field(default_factory=set)
    """Retired at the source before they could be copied."""
    damaged: set[int] = field(default_factory=set)
    undone: set[int] = field(default_factory=set)
    """Removed from the mirror, after a rewind at the source or as told to overwrite."""
    retired: set[int] = field(default_factory=set)
    kept: set[int] = field(default_factory=set)
    """Left in the mirror, though the source no longer has them."""


class _Plan(Struct):
    steps: list[Entry]
    """The source's."""
    run_id: str
    seen: set[str]
    """The attempts that the mirror listed before the source was read."""
    stale: set[str]
    """The attempts that earlier syncs have claimed, and the source has retired since."""
    undone: set[str]
    """The mirror's attempts that cannot stand beside the source's steps from `fork` on."""
    fork: int


def sync_run(sync: Sync, source: Location, target: Location) -> Steps:
    return _Mirror(sync, source, target).bring_up_to_date()


class _Mirror:
    def __init__(self, sync: Sync, source: Location, target: Location) -> None:
        self._sync, self._steps = sync, Steps()
        self._source, self._run = Run(source, read_only=True), Run(target)
        self._sound: set[Range] = set()
        self._whole: set[str] = set()
        """The attempts that the mirror has already, with all of their files."""

    def bring_up_to_date(self) -> Steps:
        root = self._run.root
        if find_file(root) or (root / manifest.NAME).find(Caching.REFRESH):
            raise root.error(
                errno.EEXIST, "This is a checkpoint or a file, and the source is a run"
            )
        for round in range(_ROUNDS):
            # Read the mirror first, or another sync could make it seem ahead of the source.
            index, gone = self._run.survey()
            self._run.file.refuse_newer(index)
            mirrored = [entry for entry in index.steps if entry.attempt not in gone]
            plan = self._plan(index, mirrored)
            # The trash may have names that are about to be used again.
            if index.trash or outdated(index):
                self._tidy(lambda index: release(index, outdated(index)))
            self._whole = set() if self._sync.recheck else self._find_whole(mirrored)
            try:
                self._copy_steps(plan, is_outrun=round > 0)
            except (FileChangedError, FileNotFoundError):
                if round + 1 == _ROUNDS:
                    raise
            else:
                self._tidy(partial(self._conclude, plan, gone))
                break
        if (self._source.root / names.SCORES).find(Caching.REFRESH):
            scores.back_up(root, self._run.file.read)
        return self._steps

    def _plan(self, index: Index, mirrored: list[Entry]) -> _Plan:
        source, gone = self._source.survey()
        steps = self._source.steps_in(source, gone)
        self._source.file.refuse_newer(source)
        if source.steps and (last := source.steps[-1]).attempt in gone:
            self._sync.note(SourceDamaged([lost_latest(self._source.root, last)]))
            self._steps.damaged.add(last.step)
        ours, theirs = {e.attempt for e in mirrored}, {e.attempt for e in steps}
        # A run that only the first release has written has no id, so its place stands in.
        place = digest(str(self._source.root).rstrip("/").encode()).hex()
        claimed = [claim for claim in index.claims if claim.attempt not in theirs]
        stale = {claim.attempt for claim in claimed if claim.is_copy}
        plan = _Plan(steps, source.run_id or place, set(map(_ID, index.steps)), stale, set(), 0)
        for claim in claimed:
            if not claim.is_copy and all(entry.step < claim.step for entry in mirrored[-1:]):
                self._refuse(f"has a trainer's unfinished save of step {claim.step}")
        if not (mirrored and steps):
            return plan
        latest, new = mirrored[-1], [entry for entry in steps if entry.attempt not in ours]
        is_same_run = not ours.isdisjoint(entry.attempt for entry in source.entries())
        is_same_run |= bool(source.run_id) and source.run_id == index.run_id
        if not is_same_run and index.run_id != place:
            self._refuse("holds another run")
            return replace(plan, undone=ours)
        # A rewind shows as a step that was saved after the mirror's latest, and is not past it.
        # Clocks differ, but nothing before a step that both ends still have can have undone any.
        shared = max((entry.step for entry in steps if entry.attempt in ours), default=-1)
        taken = {entry.step for entry in mirrored}
        later = [e.step for e in new if e.saved_ns > latest.saved_ns and e.step > shared]
        plan.fork = min([*later, *(e.step for e in new if e.step in taken), steps[-1].step + 1])
        undone = [e for e in mirrored if e.step >= plan.fork and e.attempt not in theirs]
        if latest.attempt not in theirs and not latest.is_copy:
            self._refuse(f"has step {latest.step}, which sync did not bring and the source lacks")
        elif undone and not (is_same_run and later and all(entry.is_copy for entry in undone)):
            self._refuse(
                f"has step {undone[-1].step}, which the source lacks, and no rewind explains"
            )
        return replace(plan, undone={entry.attempt for entry in undone})

    def _refuse(self, problem: str) -> None:
        if not self._sync.overwrite:
            reason = (
                f"This {problem}; sync elsewhere, or pass --overwrite to replace what conflicts"
            )
            raise self._run.root.error(errno.EEXIST, reason)

    def _copy_steps(self, plan: _Plan, *, is_outrun: bool) -> None:
        """Copy the latest first, which is worth the most and is the last to be retired."""
        steps = self._steps
        for entry in reversed(plan.steps):
            sent = self._sync.file_count
            try:
                if entry.attempt not in self._whole:
                    copy = self._copy_holding if is_outrun else self._copy
                    with self._pinning(entry) if is_outrun else contextlib.nullcontext():
                        self._source.read(entry, partial(copy, plan, entry))
            except CorruptCheckpointError as error:
                self._sync.note(error)
                steps.damaged.add(entry.step)
            except (FileChangedError, FileNotFoundError):
                if self._source.file.read().is_committed(entry):
                    raise
                steps.missed.add(entry.step)
                if entry is plan.steps[-1]:
                    reason = (
                        "The trainer retires each step before it can be copied; let sync write "
                        "here, so that it can pin one, or have the trainer keep more"
                    )
                    raise FileChangedError(errno.ESTALE, reason, str(self._source.root)) from None
            else:
                (steps.copied if sent < self._sync.file_count else steps.present).add(entry.step)
        steps.present -= steps.copied
        steps.missed -= steps.copied

    def _pinning(self, entry: Entry) -> contextlib.ExitStack:
        """A pin on the source's step, or none if the source does not let us write."""
        stack = contextlib.ExitStack()
        # The first release stores no rules, and a pin would make its next save fail.
        if not self._source.file.read().retention:
            return stack
        with contextlib.suppress(OSError):  # If the step is gone, reading it will say so.
            stack.enter_context(pin(self._source, entry.step))
        return stack

    def _copy_holding(self, plan: _Plan, entry: Entry, source: NativeSource) -> None:
        """`_copy`, for a trainer that is faster. On a disk, an open file outlives its deletion."""
        shards = list(source.file.shards()) if source.location.capabilities.local else []
        source.check_shards(shards, TensorsByShard(pieces_in(source)), ReadOptions())
        with contextlib.ExitStack() as stack:
            held = {
                shard: stack.enter_context(source.shard_location(shard).open(None, Caching.BULK))
                for shard in shards[:_MOST_OPEN_FILES]
            }
            self._copy(plan, entry, source, held)

    def _find_whole(self, mirrored: list[Entry]) -> set[str]:
        """Those of the mirror's steps whose files are all there, with their sizes."""
        root = self._run.root
        sizes = {name: stat.size for name, stat in root.files()} if mirrored else {}

        def is_whole(entry: Entry) -> bool:
            with contextlib.suppress(FileChangedError):
                if file := standing_in(root / entry.folder)[1]:
                    return all(
                        sizes.get(f"{manifest.POOL if s.pooled else entry.folder}/{s.name}")
                        == s.size
                        for s in file.shards()
                    )
            return False

        found = run_parallel(is_whole, mirrored, workers=root.capabilities.concurrency)
        return {entry.attempt for entry, is_good in zip(mirrored, found, strict=True) if is_good}

    def _copy(
        self, plan: _Plan, entry: Entry, source: NativeSource, held: Mapping[Shard, Reader] = {}
    ) -> None:
        root, sections, author = self._run.root, sections_of(source.file), source.file.head.attempt
        copy = Entry(
            step=entry.step,
            folder=entry.folder,
            attempt=entry.attempt,
            time_ns=entry.saved_ns,
            metrics=entry.metrics,
            metrics_of=entry.metrics_of,
            is_complete=True,
            # The manifest may be that of a rewind which has not committed yet.
            successors=(author,) if author != entry.attempt and attempts.is_run_id(author) else (),
            is_copy=True,
        )
        index, (copy, shards) = self._run.file.update(partial(_claim, plan, copy, source.file))
        holder = _holder_of(copy, index)
        # Another sync may be deleting the files of a step that was retired before this claim.
        if not self._source.file.read().is_committed(entry):
            raise changed(source.location)
        folder = root / copy.folder
        seen, old = standing_in(folder)
        if seen and not (old and old.head.attempt == author):
            self._check_replaceable(folder, old, index)
            refuse_unsafe(folder, seen, overwrite=True)
        self._trust_neighbours(index, entry)
        is_new = not index.is_committed(copy)
        copy_shards(
            self._sync, source, folder, shards, self._sound, is_published=not is_new, held=held
        )
        try:
            self._run.file.update(partial(_allow_manifest, copy, holder))
            publish(self._sync, folder, manifest.renamed(sections, author, shards), seen)
            undone = {e.step for e in index.steps if _is_undone(e, plan, copy)}
            self._run.file.update(partial(_commit, plan, copy, holder))
        except RevokedError:
            reason = f"Another writer overtook the copy of step {copy.step}; sync again"
            raise FileChangedError(errno.ESTALE, reason, str(root)) from None
        self._steps.undone |= undone
        self._steps.copied |= {copy.step} if is_new else set()

    def _check_replaceable(self, folder: Location, old: ManifestFile | None, index: Index) -> None:
        if is_link(folder):
            reason = "This is a link to a checkpoint that may be another run's; remove the link"
            raise folder.error(errno.EEXIST, reason)
        if old and not is_runs_own(old, index):
            self._refuse(f"has a checkpoint in {folder.name} that its index does not list")

    def _trust_neighbours(self, index: Index, entry: Entry) -> None:
        """Spare reading back the pooled bytes that an earlier sync verified for a nearby step."""
        at = index.count_before(entry.step)
        for near in index.steps[max(at - 1, 0) : at + 1]:
            if near.is_copy and near.pooled and near.attempt in self._whole:
                folder = self._run.root / near.folder
                if file := standing_in(folder)[1]:
                    self._sound.update(ranges_in(pieces_in(NativeSource(folder, file))))

    def _conclude(self, plan: _Plan, gone: set[str], index: Index) -> None:
        """Take over the source's metrics and rules, and let go of what the source has let go of."""
        source, steps = self._source.file.read(), self._steps
        listed = {entry.attempt: entry for entry in source.steps}
        index.retention = source.retention
        index.forget(gone - listed.keys())
        index.revoke([c for c in index.claims if c.is_copy and c.attempt not in listed])
        index.steps = [_with_scores(e, listed.get(e.attempt, e)) for e in index.steps]
        # A step that has gone since the plan was made stays, as its successor is not here yet. So
        # does one that the source has found damaged, of which this may be the only good copy.
        planned = set(map(_ID, plan.steps))
        wanted = planned.union(map(_ID, (*source.steps, *source.damaged, *source.evidence)))
        extra = [entry for entry in index.steps if entry.attempt not in wanted]
        if plan.steps and not steps.damaged:
            latest = plan.steps[-1].step
            undone = [entry for entry in extra if entry.attempt in plan.undone]
            old = [e for e in extra if self._sync.delete and e.step < latest and e not in undone]
            old = [entry for entry in old if entry.attempt not in index.pinned()]
            index.retire(undone + old)
            steps.undone.update(entry.step for entry in undone)
            steps.retired.update(entry.step for entry in old)
        steps.kept = {e.step for e in index.steps if e.attempt not in planned}

    def _tidy(self, change: Callable[[Index], object]) -> None:
        """Apply `change` and empty the trash, but for pooled shards that may be copied again.

        A delete can arrive late, or from a sync that has stalled, and would hit the new copy.
        """

        def choose(index: Index) -> list[Entry]:
            change(index)
            due: set[str] = set()
            if not index.renames_copies and any(entry.pooled for entry in index.trash):
                source, held = self._source.file.read(), Holdings(index)
                used = (name for e in (*source.steps, *source.claims) for name in e.pooled or ())
                due = {name for name in used if not held.holds_pooled(name)}
            return [entry for entry in index.trash if due.isdisjoint(entry.pooled or ())]

        if complaint := discard(self._run, choose).complaint(self._run.root):
            warnings.warn(complaint, stacklevel=2)


_ID = attrgetter("attempt")


def _with_scores(copy: Entry, original: Entry) -> Entry:
    """After a killed rewind the two may hold different saves, whose metrics must not mix."""
    if copy.metrics_of == original.metrics_of:
        return replace(copy, metrics=copy.metrics | original.metrics)
    if original.metrics_of in copy.successors:
        return replace(copy, metrics=original.metrics, metrics_of=original.metrics_of)
    return copy


def _claim(
    plan: _Plan, copy: Entry, file: ManifestFile, index: Index
) -> tuple[Entry, dict[Shard, Shard]]:
    """`copy` in the folder that it is to have, and its shards, which the index now holds."""
    if file.has_frames:
        index.writer_version = WRITER_VERSION
    if not index.steps:
        index.run_id = plan.run_id
    listed, earlier = index.entry(copy.step), _holder_of(copy, index)
    shards = _name_shards(file.shards(), earlier, index)
    suffix = earlier.suffix if earlier else suffix_in(shards.values())
    copy = replace(copy, pooled=pooled_names(shards.values()), suffix=suffix)
    if listed and listed.attempt == copy.attempt:  # It is being mended.
        copy = replace(copy, folder=listed.folder)
        successors = tuple(dict.fromkeys(listed.successors + copy.successors))
        pooled = tuple(sorted({*(listed.pooled or ()), *(copy.pooled or ())}))
        index.steps[index.count_before(copy.step)] = replace(
            listed, successors=successors, pooled=pooled
        )
        return copy, shards
    claim = earlier or index.claim(copy.step, copy.attempt, time.time_ns(), borrow=False)
    # The attempt's spare folder may have been used before, and be locked too.
    is_busy = claim.folder in index.locks or any(e.folder == claim.folder for e in index.damaged)
    spare = names.spare_folder(copy.step, attempts.new_run_id())
    copy = replace(copy, folder=spare if is_busy or (listed and copy.successors) else claim.folder)
    index.claims[index.claims.index(claim)] = replace(
        copy, time_ns=claim.time_ns, source_time_ns=copy.time_ns, is_complete=False
    )
    # Only now, since this claim takes over the pooled shards that those of retired steps brought.
    index.revoke([claim for claim in index.claims if claim.attempt in plan.stale])
    return copy, shards


def _name_shards(shards: set[Shard], earlier: Entry | None, index: Index) -> dict[Shard, Shard]:
    """What each shard is called at the mirror. A name that the index holds is used again."""
    new = attempts.new_suffix() if index.renames_copies else ""
    pooled = set().union(*(entry.pooled or () for entry in index.holders()))
    own = (earlier and earlier.pooled) or ()
    held = {attempts.origin_of(name): name for name in (*sorted(pooled), *own)}

    def name(shard: Shard) -> str:
        if shard.pooled and (known := held.get(attempts.origin_of(shard.name))):
            return known
        if earlier and not shard.pooled:
            return attempts.with_suffix(shard.name, earlier.suffix)
        return attempts.with_suffix(shard.name, new) if new else shard.name

    return {shard: replace(shard, name=name(shard)) for shard in shards}


def _holder_of(copy: Entry, index: Index) -> Entry | None:
    """The step or the claim that has the attempt of `copy`."""
    entries = filter(None, (index.entry(copy.step), *index.claims))
    return next((e for e in entries if (e.step, e.attempt) == (copy.step, copy.attempt)), None)


def _confirm_held(copy: Entry, holder: Entry | None, index: Index) -> None:
    """Raise if the files of `copy` were given up, even if its attempt has been claimed again."""
    if not (holder and (now := _holder_of(copy, index))):
        raise RevokedError
    is_alike = now.suffix == copy.suffix and set(copy.pooled or ()) <= set(now.pooled or ())
    if not (is_alike and (index.is_committed(copy) or now.time_ns == holder.time_ns)):
        raise RevokedError


def _allow_manifest(copy: Entry, holder: Entry | None, index: Index) -> None:
    _confirm_held(copy, holder, index)
    if (listed := index.entry(copy.step)) and listed.folder == copy.folder:
        index.allow_manifest(copy)


def _is_undone(entry: Entry, plan: _Plan, copy: Entry) -> bool:
    if entry.step == copy.step:
        return entry.attempt != copy.attempt
    return entry.attempt in plan.undone and copy.step >= plan.fork


def _is_across_a_rewind(entry: Entry, plan: _Plan, copy: Entry) -> bool:
    """Whether another sync has just brought `entry`, and the later of the two is the older."""
    if entry.attempt in plan.seen or any(entry.attempt == step.attempt for step in plan.steps):
        return False
    return (entry.step > copy.step) != (entry.saved_ns > copy.saved_ns)


def _commit(plan: _Plan, copy: Entry, holder: Entry | None, index: Index) -> None:
    """Unlike a save's commit, it may list a step before others."""
    _confirm_held(copy, holder, index)
    if not index.is_committed(copy):
        if any(_is_across_a_rewind(entry, plan, copy) for entry in index.steps):
            raise RevokedError  # The next round will see which of the two was undone.
        index.claims.remove(index.claim_of(copy.attempt))
        index.retire([entry for entry in index.steps if _is_undone(entry, plan, copy)])
        insort(index.steps, copy, key=attrgetter("step"))
        index.run_id = plan.run_id
