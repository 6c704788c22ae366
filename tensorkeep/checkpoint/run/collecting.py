"""A thorough collection of one run, which lists all of it. Saves only empty the index's trash."""

from collections.abc import Collection
from functools import partial

from msgspec.structs import replace

from ...filesystem import FileChangedError, Stat, Upload, run_parallel
from ...filesystem.location import Location
from ...filesystem.uri import as_prefix
from ..format import manifest
from ..format.errors import NewerFormatError
from . import names
from .index import Entry, Holdings, Index
from .orphans import echoes, orphans
from .rebuilding import describe
from .run import Run
from .sweep import NO_ROOM, Garbage, Sweep, prune
from .unlisted import strangers_among


def collect_run(
    root: Location, *, stale_before_ns: int, no_writers: bool, dry_run: bool
) -> Garbage:
    """Revoke the claims that were made before `stale_before_ns`, and delete all that is dead."""
    if not (root.capabilities.atomic_commit or no_writers):
        return Garbage(spared={names.INDEX: "this store could show it half written by a live save"})
    once = partial(_collect, Run(root), stale_before_ns, no_writers, dry_run)
    garbage = Garbage()
    try:
        once(garbage, may_write=True)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        once(garbage, may_write=False)
        with garbage.noting(names.INDEX, "written, so only --no-writers can give up a save"):
            once(garbage, may_write=True)
    return garbage


def _collect(
    run: Run,
    stale_before_ns: int,
    no_writers: bool,
    dry_run: bool,
    total: Garbage,
    *,
    may_write: bool,
) -> None:
    """Add to `total` what is deleted. Unless it `may_write`, it needs no room on the disk."""
    root, collector = run.root, names.new_attempt()
    # Listed before the index is read, so that it has the claim of every live file among these.
    stats = _files_of(root, total)
    files = {name: stat.size for name, stat in stats.items()}
    uploads = total.uploads_in(root)
    index = run.file.read()
    run.file.refuse_newer(index)
    gone = run.deleted_by_hand(index)
    # Only a conditional write fences a live writer, and any other could undo its commit.
    may_decide = no_writers or (may_write and root.capabilities.conditional_commit)
    is_recorded = may_decide and may_write and not dry_run

    def decide(index: Index) -> None:
        index.revoke(claim for claim in index.claims if claim.time_ns < stale_before_ns)
        index.forget(gone & {entry.attempt for entry in index.evidence})
        if no_writers:
            index.trash += orphans(root, index, files)
        index.lock_trash(collector)

    if is_recorded:
        index, _ = run.file.update(decide)
    else:
        index = run.file.read()
        if may_decide:
            decide(index)
    sweep = Sweep(run, index, index.sweepable(collector) if may_decide else set())
    garbage = sweep.garbage
    # A store that decides nothing, such as a bucket's mount, may also show us an old index, which
    # lacks a live save's claim. There a shard that the index does not mention must be old to go.
    is_current = no_writers or root.capabilities.conditional_commit
    for name in _strays(root, index, files, garbage.spared, no_writers, total.failed):
        if is_current or (stats[name].mtime_ns or stale_before_ns) < stale_before_ns:
            garbage.files[name] = files[name]
        elif name not in garbage.files:
            garbage.spared[name] = "its save may be newer than the index that this store shows"
    garbage.files = {name: files.get(name, size) for name, size in garbage.files.items()}
    # Aborting a stale writer's uploads makes the room that revoking its claim takes.
    live = [claim for claim in index.claims if may_write or claim.time_ns >= stale_before_ns]
    garbage.uploads += [
        upload
        for upload in uploads
        if upload.path.removeprefix(as_prefix(root.path)).count("/") <= 1  # Or another run's.
        if upload not in garbage.uploads and _is_abandoned(upload, live, stale_before_ns)
    ]
    for claim in live:
        garbage.spared[claim.folder] = "a save of this step may still be under way"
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


def _strays(
    root: Location,
    index: Index,
    files: Collection[str],
    spared: dict[str, str],
    no_writers: bool,
    unread: Collection[str],
) -> list[str]:
    """The run's shards that nothing holds, whether or not the trash remembers them."""
    unsettled = {entry.folder for entry in (*index.claims, *index.damaged, *index.trash)}
    listed = {entry.folder: entry.attempts for entry in index.steps}

    def stranger_in(folder: str) -> Entry | None:
        """Perhaps brought back from a backup: it holds its shards like any other."""
        if (step := names.step_of(folder)) is None or folder in unsettled - listed.keys():
            return None
        try:
            found = describe(root, folder, step)
        except (NewerFormatError, FileChangedError, PermissionError):
            spared[folder] = "its manifest cannot be read by this release, or is changing"
            return None
        if found and found.pooled is None and any(e.folder == folder for e in index.evidence):
            return None  # Known to be damaged, and the index says which shards it used.
        return None if found and found.attempt in listed.get(folder, ()) else found

    paths = (path.partition("/") for path in files)
    folders = [folder for folder, _, name in paths if name == manifest.NAME]
    strangers = run_parallel(stranger_in, folders, workers=root.capabilities.concurrency)
    holders = [*index.evidence, *filter(None, strangers)]
    # A step that the index omits may also lie in a folder that it has in the trash.
    trashed = {entry.folder for entry in index.trash}.intersection(folders) - spared.keys()
    for folder, pooled in strangers_among(root, index, trashed - listed.keys()).items():
        holders.append(Entry(0, folder, names.NO_ATTEMPT, pooled=pooled))
        spared[folder] = "it holds a whole step that the index does not list"
    index = replace(index, evidence=holders)
    unknown = set(unread) - index.folders()
    is_blocked = bool(spared) or any(map(names.STEP_FOLDER.fullmatch, unknown))
    for entry in (*index.steps, *index.damaged, *index.evidence):
        if entry.pooled is None:
            spared[entry.folder] = "its manifest cannot be read, so it may use any pooled shard"
    held, echoed = Holdings(index), set(echoes(root, index, files) if no_writers else ())

    def is_stray(path: str) -> bool:
        folder, _, name = path.partition("/")
        if not names.attempt_of(name) or folder in spared:
            return False
        if folder == manifest.POOL:
            return not (is_blocked or held.holds_pooled(name))
        is_unheld = names.STEP_FOLDER.fullmatch(folder) and not held.holds(folder, name)
        return bool(is_unheld) or path in echoed

    return list(filter(is_stray, files))


def _is_abandoned(upload: Upload, live: list[Entry], stale_before_ns: int) -> bool:
    """Aborting an upload can only make its writer fail, so age is reason enough."""
    name = upload.path.rpartition("/")[2]
    if attempt := names.attempt_of(name):
        return all(claim.attempt != attempt for claim in live)
    is_stale = upload.mtime_ns is not None and upload.mtime_ns < stale_before_ns
    return is_stale and name in (names.INDEX, manifest.NAME)
