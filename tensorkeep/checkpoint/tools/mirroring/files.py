"""Copying a checkpoint that has no manifest: a single file, or a folder in another tool's format.

Each file is verified under a hidden name, and takes its own only once all have been. The file by
which loaders find the checkpoint comes last.
"""

import errno
from itertools import compress

from ....filesystem import Stat, run_parallel
from ....filesystem.location import Location
from ....filesystem.store import Caching
from ....filesystem.transfer import Job, move_file, prepare_tree
from ....filesystem.uri import as_prefix
from ...foreign.detect import open_file
from ...foreign.folders import find_entry, is_index
from ...foreign.huggingface import ADAPTER_ENTRIES, MODEL_ENTRIES
from ...foreign.model_files import SHARD_NAME
from ...foreign.opening import OneFileSource, find_file, read_start
from ...foreign.safetensors import SUFFIX
from ...format import manifest
from ...load.source import Source
from ...load.versions import confirm_version, read_exactly, version_of
from ...run.guarding import spare_runs
from ...save.commit import lost, refuse_unsafe
from ..verifying import verify_checkpoint
from . import BLOCK_SIZE, FILES_AT_ONCE, SourceDamaged, Sync, find_all, garbled

_HIDDEN = ".tensorkeep-sync."
_ENTRIES = (*MODEL_ENTRIES, *ADAPTER_ENTRIES)
_DIGEST_END = 128
"""In a single file of ours, the digest of all its checksums lies before this byte."""


def sync_files(sync: Sync, source: Source, origin: Location, target: Location) -> None:
    """Mirror `source`, which was opened at `origin`."""
    is_one_file = isinstance(source, OneFileSource) and find_file(origin)
    entry = origin if find_file(origin) else find_entry(origin)[0]
    if not (is_one_file or entry.path.startswith(as_prefix(origin.path))):
        raise ValueError(f"{origin} is only a part of a checkpoint; name the folder that holds it")
    jobs, rivals = _plan(origin, target)
    found = find_all(to for _, _, to in jobs)
    same = run_parallel(
        lambda at: _is_copy(*jobs[at], found[at], read_all=sync.recheck),
        range(len(jobs)),
        workers=FILES_AT_ONCE,
    )
    due = [(job, seen) for job, seen, is_same in zip(jobs, found, same, strict=True) if not is_same]
    # A sync that was killed inside a move may have left the file under both names.
    done = [_hidden(to) for (_, _, to), is_same in zip(jobs, same, strict=True) if is_same]
    for hidden in compress(done, find_all(done)):
        hidden.delete()
    if not (due or rivals):
        _delete_old_shards(sync, origin, target)
        return
    replaced = [(to, seen) for (_, _, to), seen in due if seen]
    for to, seen in replaced + rivals:
        if seen.is_directory:
            raise to.error(errno.EISDIR, "This is a folder; name the file that the copy is to be")
        if not sync.overwrite:
            raise to.error(errno.EEXIST, "This differs from the source; --overwrite replaces it")
        refuse_unsafe(to, seen, overwrite=True)

    def check_source() -> None:
        if damage := verify_checkpoint(origin, sync.meter).damage:
            raise SourceDamaged(damage)

    # Other formats may have checksums of their own, which only their readers know.
    if SUFFIX not in entry.name:
        check_source()
    entries = [job for job in jobs if _is_entry(job[0].name) and job[0].path != entry.path]
    entries += [job for job in jobs if job[0].path == entry.path]
    # Files cannot be replaced together, so loaders must find no model while the others change.
    must_hide = len(replaced) > 1 or any(seen and job not in entries for job, seen in due)
    moving = [job for job, _ in due if job not in entries]
    moving += entries if must_hide else [job for job, _ in due if job in entries]
    staged = [(file, stat, _hidden(to)) for file, stat, to in moving]
    checked = _stage(sync, staged)
    if wrong := [job for job, stat in zip(staged, checked, strict=True) if not stat]:
        for _, _, to in wrong:
            to.delete()
        _confirm_unchanged(jobs)
        check_source()
        raise garbled(wrong[0][2])
    _confirm_unchanged(jobs)
    # Another sync uses the same hidden names, and may have published meanwhile.
    now = find_all(to for _, _, to in jobs + staged)
    if list(map(version_of, now)) != list(map(version_of, found + checked)):
        raise lost(target, overwrite=True)
    old_entries = [to for to, _ in reversed(rivals)]  # The one that loaders prefer goes last.
    for old in [to for _, _, to in entries] + old_entries if must_hide else ():
        old.parent.delete_files([old.name])
    for (_, _, hidden), (_, _, to), ours in zip(staged, moving, checked, strict=True):
        # Another sync stages all of its files before it moves one, so this shows that too.
        if not (stat := hidden.find(Caching.REFRESH)) or version_of(stat) != version_of(ours):
            raise lost(target, overwrite=True)
        move_file(hidden, stat, to)
    for old in () if must_hide else old_entries:
        target.delete_files([old.name])
    _delete_old_shards(sync, origin, target)


def _delete_old_shards(sync: Sync, origin: Location, target: Location) -> None:
    """They are known by their names, since a killed sync may have replaced their index already."""
    if sync.overwrite and not find_file(origin):
        shards = [name for name, _ in target.children() if SHARD_NAME.fullmatch(name)]
        wanted = find_all(origin / name for name in shards)
        target.delete_files(n for n, stat in zip(shards, wanted, strict=True) if not stat)


def _plan(origin: Location, target: Location) -> tuple[list[Job], list[tuple[Location, Stat]]]:
    """The files to mirror, and those at `target` that loaders might take in their place."""
    if stat := find_file(origin):
        spare_runs(target, is_file=True)
        return [(origin, stat, target)], []
    if find_file(target):
        raise target.error(errno.ENOTDIR, "This is a file, and the checkpoint is a folder")
    spare_runs(target)
    listing = [entry for entry in origin.entries(recursive=True) if _HIDDEN not in entry[0]]
    others = [target / name for name in (manifest.NAME, *_ENTRIES) if name not in dict(listing)]
    rivals = [(file, stat) for file, stat in zip(others, find_all(others), strict=True) if stat]
    return prepare_tree(origin, listing, target), rivals


def _hidden(file: Location) -> Location:
    return file.parent / f"{_HIDDEN}{file.name}"


def _is_entry(name: str) -> bool:
    return name in _ENTRIES or is_index(name)


def _stage(sync: Sync, jobs: list[Job]) -> list[Stat | None]:
    """Copy what an earlier sync has not. Returns each copy's stat, or None if it is wrong."""

    def check(job: Job) -> Stat | None:
        seen = job[2].find(Caching.REFRESH)
        return seen if _is_copy(*job, seen, read_all=True) else None

    earlier = run_parallel(check, jobs, workers=FILES_AT_ONCE)
    due = [job for job, stat in zip(jobs, earlier, strict=True) if not stat]
    sync.send([(file, to) for file, _, to in due])
    sent = iter(run_parallel(check, due, workers=FILES_AT_ONCE))
    return [stat or next(sent) for stat in earlier]


def _confirm_unchanged(jobs: list[Job]) -> None:
    """Files of two different saves must never be published together."""
    workers = jobs[0][0].capabilities.concurrency
    run_parallel(lambda job: confirm_version(job[0], job[1]), jobs, workers=workers)


def _is_copy(
    file: Location, stat: Stat, copy: Location, seen: Stat | None, *, read_all: bool
) -> bool:
    """Whether `copy` has the bytes of `file`: by our checksums, or else by comparing them all."""
    if seen is None or seen.is_directory or seen.size != stat.size:
        return False
    if _has_our_checksums(file, stat):
        start = read_start(file, stat, _DIGEST_END, Caching.REFRESH)
        is_alike = start == read_start(copy, seen, _DIGEST_END, Caching.REFRESH)
        return is_alike and not (read_all and verify_checkpoint(copy).damage)
    with file.open(stat, Caching.REFRESH) as one, copy.open(seen, Caching.REFRESH) as other:
        for at in range(0, stat.size, BLOCK_SIZE):
            size = min(BLOCK_SIZE, stat.size - at)
            if bytes(read_exactly(one, at, size)) != bytes(read_exactly(other, at, size)):
                return False
    return True


def _has_our_checksums(file: Location, stat: Stat) -> bool:
    if not file.name.endswith(SUFFIX):
        return False
    with open_file(file, stat, is_shard=True) as source:
        return source.format == "safetensors" and source.checksummed
