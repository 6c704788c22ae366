"""Garbage collection: deleting what dead writers left in the runs and checkpoints below a URI.

It is safe beside live writers, because it deletes only what stored bytes prove dead.
"""

import contextlib
import errno
import time
from collections.abc import Collection, Iterator
from functools import partial

from msgspec.structs import replace

from ...filesystem import FileChangedError, Stat, Upload, run_parallel
from ...filesystem.location import Location
from ...filesystem.readable import ReadableFile
from ...filesystem.store import Caching
from ...filesystem.uri import as_prefix
from ..format import attempts, manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..load.manifest_file import ManifestFile
from ..load.versions import find_surely
from . import names
from .expiry import outdated
from .index import Entry, Holdings, Index
from .index_store import describe, has_all_shards
from .retention import release
from .steps import Run, unlisted_steps_in
from .sweep import NO_ROOM, Garbage, Sweep, prune

DEFAULT_MIN_AGE = 24 * 3600.0
_END_OF_TIME = 1 << 80
_BLOCK_SIZE = 8 << 20
_NEEDS_INDEX = (
    f"only its run's index can tell whether it is dead; collect the run's root, or if {names.INDEX}"
    " is lost, save a step there first"
)


def collect(
    location: Location,
    *,
    dry_run: bool = False,
    min_age: float = DEFAULT_MIN_AGE,
    no_writers: bool = False,
) -> Garbage:
    """Delete the dead files of each run and checkpoint at or below `location`, and name them.

    It retires no step, and touches no file whose name a save would not have given it. What cannot
    be read or deleted is named among the failures, and does not stop the rest.

    Args:
        dry_run: Change nothing.
        min_age: The seconds after which an unfinished save is made to fail, where that can be
            done. Too low a value costs a slow writer its save, and never harms a checkpoint.
        no_writers: The caller's word that nothing is saving here, which lets the files go that
            could not be proved dead.
    """
    if not min_age >= 0:
        raise ValueError(f"min_age is a number of seconds, at least 0, not {min_age!r}")
    now = time.time_ns()
    stale_before_ns = _END_OF_TIME if no_writers else now - int(min(min_age * 1e9, now))
    garbage = Garbage()
    for folder, is_run in _places(location, garbage):
        work = partial(
            _collect_run if is_run else _collect_folder,
            location / folder if folder else location,
            stale_before_ns=stale_before_ns,
            no_writers=no_writers,
            dry_run=dry_run,
        )
        try:
            garbage.add(work(), folder)
        except (OSError, NewerFormatError) as error:
            if not folder:
                raise
            garbage.failed[folder] = f"cannot be collected: {error}"
    return garbage


def _places(top: Location, garbage: Garbage) -> list[tuple[str, bool]]:
    """The folders that have something to collect, and for each whether it is a run."""
    entries = dict(walk(top, garbage))
    uploads = [u.path.removeprefix(as_prefix(top.path)) for u in garbage.uploads_in(top)]
    if not (entries or uploads or top.stat().is_directory):
        raise top.error(errno.ENOTDIR, "Only a folder can be collected")
    paths = [path.rpartition("/")[::2] for path in (*entries, *uploads)]
    runs = {folder for folder, name in paths if name == names.INDEX}

    below_runs = tuple(f"{run}/" if run else "" for run in runs)

    def is_collected_alone(folder: str, name: str) -> bool:
        above, _, own_name = folder.rpartition("/")
        if names.EVIDENCE_FOLDER.fullmatch(own_name):
            return False
        if attempts.attempt_of(name):
            return True
        if above in runs and (own_name == manifest.POOL or names.STEP_FOLDER.fullmatch(own_name)):
            return False
        return name == manifest.NAME or attempts.is_shard(name)

    plain = {folder for folder, name in paths if is_collected_alone(folder, name)}
    for path, stat in entries.items():
        if stat.is_directory and stat.is_symlink and not path.startswith(below_runs):
            garbage.spared[path] = "links are not followed; collect what it leads to by itself"
    return sorted([(folder, True) for folder in runs] + [(folder, False) for folder in plain])


def walk(top: Location, garbage: Garbage) -> Iterator[tuple[str, Stat]]:
    """The files and links below `top`. A folder that may not be read hides no other."""
    if not top.capabilities.real_directories:
        yield from top.files()
        return
    pending = list(top.children())
    while pending:
        path, stat = pending.pop()
        if stat.is_directory and not stat.is_symlink:
            with garbage.noting(path, "listed"):
                pending += [(f"{path}/{name}", inner) for name, inner in (top / path).children()]
        else:
            yield path, stat


def _collect_folder(
    folder: Location, *, stale_before_ns: int, no_writers: bool, dry_run: bool
) -> Garbage:
    garbage = Garbage()
    files = {name: stat for name, stat in folder.children() if not stat.is_directory}
    shards = [name for name in files if attempts.is_shard(name)]
    try:
        seen = find_surely(folder / manifest.NAME)
        file = ManifestFile.find(folder, Caching.REFRESH) if seen else None
        used = {shard.name for shard in file.shards() if not shard.pooled} if file else set()
    except (CorruptCheckpointError, NewerFormatError):
        reason = "the manifest, which may use it, is unreadable"
        return Garbage(spared=dict.fromkeys(shards, reason))
    # A manifest whose shards are gone may be an old one from a mount's cache. The current one may
    # use the very shards that look unused, so none can be deleted then.
    is_current = used <= files.keys()

    def is_dead(attempt: str | None, written_ns: int | None) -> bool:
        if no_writers or file is None or attempt is None:
            return no_writers
        if (is_conditional := attempts.is_conditional(attempt)) is None:
            # The first release's ids do not say how their save commits. A live unconditional save
            # has shards that are newer than the manifest, so only older ones can be dead.
            is_older = (written_ns or _END_OF_TIME) < (file.stat.mtime_ns or 0)
            is_conditional = is_older and folder.capabilities.conditional_commit
        return is_conditional and attempts.has_lost_to(attempt, file.head.attempt)

    def is_abandoned(upload: Upload) -> bool:
        name = upload.path.removeprefix(as_prefix(folder.path))
        is_stale = no_writers or (upload.mtime_ns or _END_OF_TIME) < stale_before_ns
        if attempt := attempts.attempt_of(name):
            return is_stale or is_dead(attempt, upload.mtime_ns)
        return is_stale and name == manifest.NAME

    # `sync` can make a run's step into a checkpoint that stands alone, with its shards' old names.
    is_alone = file and len(used) == len(file.shards()) and names.step_of(folder.name) is None
    for name in sorted(set(shards) - used):
        if not (attempts.attempt_of(name) or is_alone):
            garbage.spared[name] = _NEEDS_INDEX
        elif not is_current:
            garbage.spared[name] = "the manifest lacks shards, or has just been replaced"
        elif is_dead(attempts.attempt_of(name), files[name].mtime_ns):
            garbage.files[name] = files[name].size
        else:
            garbage.spared[name] = "its save could still commit; --no-writers says that none will"
    garbage.uploads = list(filter(is_abandoned, garbage.uploads_in(folder)))
    if not dry_run:
        garbage.delete(folder)
    return garbage


def _collect_run(
    root: Location, *, stale_before_ns: int, no_writers: bool, dry_run: bool
) -> Garbage:
    """Revoke the claims that were made before `stale_before_ns`, and delete all that is dead."""
    if not (root.capabilities.atomic_commit or no_writers):
        return Garbage(spared={names.INDEX: "this store could show it half written by a live save"})
    run, garbage = Run(root), Garbage()
    once = partial(_collect_run_once, run, stale_before_ns, no_writers, dry_run)
    try:
        once(garbage, may_write=True)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        once(garbage, may_write=False)
        with garbage.noting(names.INDEX, "written, so only --no-writers can give up a save"):
            once(garbage, may_write=True)
    return garbage


def _collect_run_once(
    run: Run,
    stale_before_ns: int,
    no_writers: bool,
    dry_run: bool,
    total: Garbage,
    *,
    may_write: bool,
) -> None:
    """Add to `total` what is deleted. Unless it `may_write`, it needs no room on the disk."""
    root, collector = run.root, attempts.new_run_id()
    # List before reading the index. A claim precedes its files, so the index then has the claim
    # of every live file in the listing.
    stats = _files_of(root, total)
    files = {name: stat.size for name, stat in stats.items()}
    uploads = total.uploads_in(root)
    index = run.file.read()
    run.file.refuse_newer(index)
    gone = run.deleted_by_hand(index)
    # An unconditional write of the index could undo a live writer's commit, and would not stop that
    # writer. So without conditions, claims are revoked only if nothing writes.
    may_decide = no_writers or (may_write and root.capabilities.conditional_commit)
    is_recorded = may_decide and may_write and not dry_run

    def decide(index: Index) -> None:
        index.revoke(claim for claim in index.claims if claim.time_ns < stale_before_ns)
        # A step's folder may only be out of sight, as while the run is being copied or moved.
        index.forget(gone if no_writers else gone & {entry.attempt for entry in index.evidence})
        release(index, [h for h in outdated(index) if index.pins[h].time_ns < stale_before_ns])
        if no_writers:
            index.trash += _dangling_manifests(root, index, files)
        index.lock_trash(collector)
        index.renames_copies |= bool(index.trash or _unheld_shards(index, files))

    if is_recorded:
        index, _ = run.file.update(decide)
    else:
        index = run.file.read()
        if may_decide:
            decide(index)
    sweep = Sweep(run, index, index.sweepable(collector) if may_decide else set())
    garbage = sweep.garbage
    # A store without conditions, such as a bucket's mount, may show us an old index that lacks a
    # live save's claim. There, a shard that the index does not mention is deleted only once old.
    is_current = no_writers or root.capabilities.conditional_commit
    for name in _unreferenced_shards(root, index, files, garbage.spared, no_writers, total.failed):
        if is_current or (stats[name].mtime_ns or stale_before_ns) < stale_before_ns:
            garbage.files[name] = files[name]
        elif name not in garbage.files:
            garbage.spared[name] = "its save may be newer than the index that this store shows"
    garbage.files = {name: files.get(name, size) for name, size in garbage.files.items()}
    # Until `renames_copies` is stored, `sync` may bring a pooled shard back under the same name.
    is_mirror = any(entry.is_copy for entry in index.entries())
    if is_mirror and not (may_write or no_writers or index.renames_copies):
        pool = as_prefix(manifest.POOL)
        garbage.files = {n: size for n, size in garbage.files.items() if not n.startswith(pool)}
    # On a full disk, stale claims are still in the index. Abort their uploads all the same, which
    # makes the room to write their revocation.
    live = [claim for claim in index.claims if may_write or claim.time_ns >= stale_before_ns]
    garbage.uploads += [
        upload
        for upload in uploads
        # A deeper upload belongs to a nested run, whose claims are in another index.
        if upload.path.removeprefix(as_prefix(root.path)).count("/") <= 1
        if upload not in garbage.uploads and _is_abandoned(upload, live, stale_before_ns)
    ]
    for claim in live:
        garbage.spared[claim.folder] = "a save of this step may still be under way"
    for entry in index.steps:
        if entry.attempt in gone:
            garbage.spared[entry.folder] = (
                "it is missing; if you deleted it, `prune` frees the rest"
            )
    if not dry_run:
        sweep.delete()
        emptied = {name.partition("/")[0] for name in garbage.files}
        prune(root, emptied - {claim.folder for claim in index.claims})
    total.add(garbage)
    if is_recorded:
        sweep.finish(collector)


def _files_of(root: Location, garbage: Garbage) -> dict[str, Stat]:
    """The files in the run's own folders, past any folder that may not be read."""
    if not root.capabilities.real_directories:
        return dict(root.files())
    files: dict[str, Stat] = {}
    for folder, stat in root.children():
        if not stat.is_symlink and (folder == manifest.POOL or names.step_of(folder) is not None):
            with garbage.noting(folder, "listed"):
                files |= {f"{folder}/{name}": s for name, s in (root / folder).children()}
    return files


def _unheld_shards(index: Index, files: Collection[str]) -> list[str]:
    held = Holdings(index)

    def is_unheld(path: str) -> bool:
        folder, _, name = path.partition("/")
        if not attempts.run_attempt_of(name):
            return False
        if folder == manifest.POOL:
            return not held.holds_pooled(name)
        return bool(names.STEP_FOLDER.fullmatch(folder)) and not held.holds(folder, name)

    return list(filter(is_unheld, files))


def _unreferenced_shards(
    root: Location,
    index: Index,
    files: Collection[str],
    spared: dict[str, str],
    no_writers: bool,
    unread: Collection[str],
) -> list[str]:
    """The run's shards that nothing holds, whether or not the trash remembers them."""
    unsettled = {
        entry.folder for entry in (*index.claims, *index.damaged, *index.held, *index.trash)
    }
    listed = {entry.folder for entry in index.steps}

    def found_in(folder: str) -> Entry | None:
        """A manifest keeps its shards, even if the index lists another, as after a backup."""
        if (step := names.step_of(folder)) is None or folder in unsettled - listed:
            return None
        try:
            found = describe(root, folder, step)
        except (NewerFormatError, FileChangedError, PermissionError):
            spared[folder] = "its manifest cannot be read by this release, or is changing"
            return None
        if found and found.pooled is None and any(e.folder == folder for e in index.evidence):
            return None  # Known to be damaged, and the index says which shards it used.
        return found

    paths = (path.partition("/") for path in files)
    folders = [folder for folder, _, name in paths if name == manifest.NAME]
    manifests = run_parallel(found_in, folders, workers=root.capabilities.concurrency)
    holders = [*index.evidence, *filter(None, manifests)]
    # A step that the index omits may also lie in a folder that it has in the trash.
    trashed = {entry.folder for entry in index.trash}.intersection(folders) - spared.keys()
    for folder, pooled in unlisted_steps_in(root, index, trashed - listed).items():
        holders.append(Entry(0, folder, names.NO_ATTEMPT, pooled=pooled))
        spared[folder] = "it holds a whole step that the index does not list"
    index = replace(index, evidence=holders)
    unknown = set(unread) - index.folders()
    is_blocked = bool(spared) or any(map(names.STEP_FOLDER.fullmatch, unknown))
    for entry in (*index.steps, *index.damaged, *index.evidence):
        if entry.pooled is None:
            spared[entry.folder] = "its manifest cannot be read, so it may use any pooled shard"
    copies = list(_copies_of_evidence(root, index, files) if no_writers else ())
    kept = {*spared, manifest.POOL} if is_blocked else set(spared)
    return [p for p in _unheld_shards(index, files) + copies if p.partition("/")[0] not in kept]


def _dangling_manifests(root: Location, index: Index, files: Collection[str]) -> Iterator[Entry]:
    """A trash entry for each manifest that arrived after its save had been revoked and swept.

    The index does not know such a manifest, and it has no shard left but those of other steps,
    retired ones included. If it stayed, a rebuilt index would list it as a damaged step. A step
    that is being copied in looks the same, so the caller must know that nothing writes.
    """
    held, trashed = Holdings(index), {name for e in index.trash for name in e.pooled or ()}

    def is_shared(path: str) -> bool:
        folder, _, name = path.partition("/")
        return folder == manifest.POOL and (name in trashed or held.holds_pooled(name))

    known = {entry.folder for entry in (*index.steps, *index.damaged, *index.held)}
    for folder, _, name in (path.partition("/") for path in files):
        match = names.STEP_FOLDER.fullmatch(folder)
        if not match or name != manifest.NAME or folder in known:
            continue
        with contextlib.suppress(CorruptCheckpointError, NewerFormatError):
            if file := ManifestFile.find(root / folder, Caching.REFRESH):
                paths = {f"{manifest.POOL if s.pooled else folder}/{s.name}" for s in file.shards()}
                left = {path for path in paths if path in files}
                is_spent = left != paths and all(map(is_shared, left))
                if is_spent and attempts.is_run_id(file.head.attempt) and not has_all_shards(file):
                    yield Entry(int(match[1]), folder, file.head.attempt, is_complete=True)


def _copies_of_evidence(root: Location, index: Index, files: Collection[str]) -> Iterator[str]:
    """The shards that a late upload wrote again after their step was moved to an evidence folder.

    A copy that differs from the evidence may be the only sound one, so it stays. A backup that is
    being copied in looks the same as a late upload, so the caller must know that nothing writes.
    """
    evidence = {e.folder for e in index.evidence if names.EVIDENCE_FOLDER.fullmatch(e.folder)}
    paths = [path.partition("/") for path in files]
    moved = {
        n: folder for folder, _, n in paths if folder in evidence and attempts.run_attempt_of(n)
    }
    holders = [*index.steps, *index.claims, *index.damaged, *index.evidence]
    for folder, _, name in paths:
        if name in moved and names.STEP_FOLDER.fullmatch(folder):
            here = Holdings(Index(steps=[entry for entry in holders if entry.folder == folder]))
            shard, kept = root / folder / name, root / moved[name] / name
            if not here.holds(folder, name) and _have_equal_bytes(shard, kept):
                yield f"{folder}/{name}"


def _have_equal_bytes(one: Location, other: Location) -> bool:
    def opened(shard: Location) -> ReadableFile:
        return ReadableFile(shard, shard.stat(Caching.REFRESH), Caching.REFRESH)

    with contextlib.suppress(FileNotFoundError), opened(one) as first, opened(other) as second:
        while (block := first.read(_BLOCK_SIZE)) == second.read(_BLOCK_SIZE):
            if not block:
                return True
    return False


def _is_abandoned(upload: Upload, live: list[Entry], stale_before_ns: int) -> bool:
    """Age is reason enough here: aborting a live upload fails its save, and harms no step."""
    name = upload.path.rpartition("/")[2]
    if attempt := attempts.run_attempt_of(name):
        return all(claim.attempt != attempt for claim in live)
    is_stale = upload.mtime_ns is not None and upload.mtime_ns < stale_before_ns
    return is_stale and name in (names.INDEX, names.SCORES, manifest.NAME)
