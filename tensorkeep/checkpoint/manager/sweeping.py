"""Deleting the files of an index's trash."""

import contextlib
from collections.abc import Iterable

from msgspec import Struct, field

from ...filesystem import FileChangedError, Upload, run_parallel
from ...filesystem.counters import counters_for
from ...filesystem.files import is_link
from ...filesystem.location import Location
from ...filesystem.store import Caching
from .. import manifest
from ..errors import CorruptCheckpointError, NewerFormatError
from ..manifest_file import ManifestFile
from . import names
from .index import Entry, Holdings, Index
from .index_file import IndexFile


class Garbage(Struct):
    """What can be deleted below one folder."""

    files: dict[str, int] = field(default_factory=dict)
    """Relative names, each with its size where a listing gave it."""
    uploads: list[Upload] = field(default_factory=list)
    spared: dict[str, str] = field(default_factory=dict)
    """Relative names that no checkpoint uses, but that have to stay, and why."""

    def delete(self, root: Location) -> bool:
        """Returns False if a request to delete a manifest was given up, and so may yet arrive."""
        manifests = {name for name in self.files if name.endswith(manifest.NAME)}
        counters = counters_for(root.store.scheme)
        retries = counters.snapshot()["retries"]
        root.delete_files(sorted(manifests))  # First, so that no manifest ever lacks a shard.
        is_settled = counters.snapshot()["retries"] == retries
        root.delete_files(sorted(self.files.keys() - manifests))
        run_parallel(root.abort_upload, self.uploads, workers=root.capabilities.concurrency)
        return is_settled


def sweep(file: IndexFile, index: Index, collector: str) -> None:
    """Empty the trash of `index`, which is as `collector` left it after `lock_trash`."""
    if not index.trash:
        return
    folders = index.sweepable(collector)
    is_settled = trash_of(file.root, index, folders).delete(file.root)
    prune(file.root, folders)
    file.update(lambda now: now.finish_sweep(collector, index.trash, unlock=is_settled))


def trash_of(root: Location, index: Index, locked: set[str]) -> Garbage:
    """The files of the trash that nothing holds, and the manifests in its `locked` folders."""
    held = Holdings(index)
    dead = {(entry.folder, attempt) for entry in index.trash for attempt in entry.attempts}
    garbage = Garbage()

    def search(folder: str) -> None:
        if is_link(directory := root / folder):  # What it leads to may be another run's step.
            return
        files = {name: stat.size for name, stat in directory.files()}
        doomed = [
            n for n in files if (folder, names.attempt_of(n)) in dead and not held.holds(folder, n)
        ]
        if folder in locked and manifest.NAME in files:
            try:
                doomed += [manifest.NAME] if _is_runs_manifest(directory, index) else []
            except NewerFormatError:
                garbage.spared[folder] = "its manifest is in a newer format"
                return
        garbage.files.update({f"{folder}/{name}": files[name] for name in doomed})

    folders = {entry.folder for entry in index.trash}
    run_parallel(search, folders, workers=root.capabilities.concurrency)
    pooled = {name: 0 for entry in index.trash for name in entry.pooled or ()}
    unfinished = [entry for entry in index.trash if not entry.is_complete]
    for entry in unfinished:  # Nobody wrote down which shards it got as far as.
        listing = (root / manifest.POOL).files(entry.attempt)
        pooled |= {name: stat.size for name, stat in listing if names.attempt_of(name)}
    if not garbage.spared:
        unused = {name: size for name, size in pooled.items() if not held.holds_pooled(name)}
        garbage.files.update({f"{manifest.POOL}/{name}": size for name, size in unused.items()})
    garbage.uploads = _uploads_of(root, unfinished, locked)
    return garbage


def prune(root: Location, folders: Iterable[str]) -> None:
    """Remove those of these real directories that are empty."""
    for folder in folders if root.capabilities.real_directories else ():
        with contextlib.suppress(OSError):
            (root / folder).run("delete_dir")


def is_runs_own(file: ManifestFile, index: Index) -> bool:
    """Whether a writer of this run left the manifest, given an index that was read before it.

    A writer that the index has forgotten has lost its shards, unlike a step that was copied in.
    """
    author = file.head.attempt
    if not names.is_attempt(author):
        return False
    steps = (e.step for e in reversed(index.entries()) if author in e.attempts)  # The trash first.
    if (first := next(steps, None)) is not None:  # Under another number, it is somebody's copy.
        here = names.step_of(file.location.parent.name)
        return here == first or any(step == here for step in steps)
    own = {shard.name for shard in file.shards() if not shard.pooled}
    return not (own and own <= dict(file.location.parent.files()).keys())


def _is_runs_manifest(directory: Location, index: Index) -> bool:
    try:
        file = ManifestFile.find(directory, Caching.REFRESH)
        return file is not None and is_runs_own(file, index)
    except CorruptCheckpointError:
        return True
    except FileChangedError:  # Another collector has just deleted it.
        return False


def _uploads_of(root: Location, unfinished: list[Entry], locked: set[str]) -> list[Upload]:
    attempts = {entry.attempt for entry in unfinished}
    folders = {entry.folder for entry in unfinished} | ({manifest.POOL} if unfinished else set())
    return [
        upload
        for folder in sorted(folders)
        for upload in (root / folder).uploads()
        for name in [upload.path.rpartition("/")[2]]
        if names.attempt_of(name) in attempts or (name == manifest.NAME and folder in locked)
    ]
