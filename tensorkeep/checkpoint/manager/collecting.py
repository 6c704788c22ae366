"""A thorough collection of one run, which lists all of it. Saves only empty the index's trash."""

from msgspec.structs import replace

from ...filesystem import FileChangedError, Upload, run_parallel
from ...filesystem.location import Location
from .. import manifest
from ..errors import NewerFormatError
from . import names
from .index import Entry, Holdings, Index
from .orphans import echoes, orphans
from .rebuilding import describe
from .run import Run
from .sweeping import Garbage, prune, trash_of


def collect_run(
    root: Location, *, stale_before_ns: int, no_writers: bool, dry_run: bool
) -> Garbage:
    """Revoke the claims that were made before `stale_before_ns`, and delete all that is dead."""
    if not (root.capabilities.atomic_commit or no_writers):
        return Garbage(spared={names.INDEX: "this store could show it half written by a live save"})
    run, collector = Run(root), names.new_attempt()
    # Listed before the index is read, so that it has the claim of every live file among these.
    files = {name: stat.size for name, stat in root.files()}
    uploads = list(root.uploads())
    index = run.file.read()
    run.file.refuse_newer(index)
    gone = run.deleted_by_hand(index)
    # Without conditions nobody can be fenced, and a write of the index could undo a commit.
    may_decide = no_writers or root.capabilities.conditional_commit

    def decide(index: Index) -> None:
        index.revoke(claim for claim in index.claims if claim.time_ns < stale_before_ns)
        index.forget(gone & {entry.attempt for entry in index.evidence})
        if no_writers:
            index.trash += orphans(root, index, files)
        index.lock_trash(collector)

    if may_decide and not dry_run:
        index, _ = run.file.update(decide)
    else:
        index = run.file.read()
        if may_decide:
            decide(index)
    locked = index.sweepable(collector) if may_decide else set()
    garbage = trash_of(root, index, locked)
    garbage.files.update(_strays(root, index, files, garbage.spared, no_writers))
    garbage.files = {name: files.get(name, size) for name, size in garbage.files.items()}
    garbage.uploads += [
        upload
        for upload in uploads
        if upload not in garbage.uploads and _is_abandoned(upload, index, stale_before_ns)
    ]
    for claim in index.claims:
        garbage.spared[claim.folder] = "a save of this step may still be under way"
    if not dry_run:
        is_settled = garbage.delete(root)
        emptied = {name.partition("/")[0] for name in garbage.files}
        prune(root, locked | (emptied - {claim.folder for claim in index.claims}))
        if may_decide:
            run.file.update(lambda now: now.finish_sweep(collector, index.trash, unlock=is_settled))
    return garbage


def _strays(
    root: Location, index: Index, files: dict[str, int], spared: dict[str, str], no_writers: bool
) -> dict[str, int]:
    """The run's shards that nothing holds, whether or not the trash remembers them."""
    unsettled = {entry.folder for entry in (*index.claims, *index.damaged, *index.trash)}
    listed = {entry.folder: entry.attempts for entry in index.steps}

    def stranger_in(folder: str) -> Entry | None:
        """Perhaps brought back from a backup: it holds its shards like any other."""
        if (step := names.step_of(folder)) is None or folder in unsettled - listed.keys():
            return None
        try:
            found = describe(root, folder, step)
        except (NewerFormatError, FileChangedError):
            spared[folder] = "its manifest cannot be read by this release, or is changing"
            return None
        if found and found.pooled is None and any(e.folder == folder for e in index.evidence):
            return None  # Known to be damaged, and the index says which shards it used.
        return None if found and found.attempt in listed.get(folder, ()) else found

    paths = (path.partition("/") for path in files)
    folders = [folder for folder, _, name in paths if name == manifest.NAME]
    strangers = run_parallel(stranger_in, folders, workers=root.capabilities.concurrency)
    index = replace(index, evidence=[*index.evidence, *filter(None, strangers)])
    is_blocked = bool(spared)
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

    return {path: size for path, size in files.items() if is_stray(path)}


def _is_abandoned(upload: Upload, index: Index, stale_before_ns: int) -> bool:
    """Aborting an upload can only make its writer fail, so age is reason enough."""
    name = upload.path.rpartition("/")[2]
    if attempt := names.attempt_of(name):
        return all(claim.attempt != attempt for claim in index.claims)
    is_stale = upload.mtime_ns is not None and upload.mtime_ns < stale_before_ns
    return is_stale and name in (names.INDEX, manifest.NAME)
