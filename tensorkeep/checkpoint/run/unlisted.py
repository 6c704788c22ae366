"""Whole checkpoints that lie among a run's steps although its index does not list them.

They were copied in, or the index is an old copy. They are never overwritten, nor lose a shard.
"""

from collections.abc import Iterable

from ...filesystem import FileChangedError, run_parallel
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ..format import manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..load.manifest_file import ManifestFile
from ..load.native import NativeSource
from ..load.versions import find_surely
from . import names
from .index import Index
from .rebuilding import folders_of, pooled_names


def has_all_shards(file: ManifestFile) -> bool:
    directory = file.location.parent
    with NativeSource(directory, file) as source:
        shards = map(source.shard_location, file.shards())
        return all(run_parallel(find_surely, shards, workers=directory.capabilities.concurrency))


def manifest_in(directory: Location) -> ManifestFile | None:
    seen = find_surely(directory / manifest.NAME)
    return ManifestFile.find(directory, Caching.REFRESH) if seen else None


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
    return not has_all_shards(file)


def unlisted_folders(root: Location, index: Index) -> dict[str, int]:
    """The step folders that no step, claim or damaged step of `index` lies in."""
    in_use = {entry.folder for entry in (*index.steps, *index.claims, *index.damaged)}
    return {
        folder: step
        for folder, step in folders_of(root).items()
        if folder not in in_use and names.STEP_FOLDER.fullmatch(folder)
    }


def strangers_among(
    root: Location, index: Index, folders: Iterable[str]
) -> dict[str, tuple[str, ...] | None]:
    """Those of `folders` that hold one, each with its pooled shards, or None if it is too new."""
    found: dict[str, tuple[str, ...] | None] = {}

    def look(folder: str) -> None:
        try:
            file = manifest_in(root / folder)
            if file and not is_runs_own(file, index) and has_all_shards(file):
                found[folder] = pooled_names(file.shards())
        except NewerFormatError:
            found[folder] = None
        except (CorruptCheckpointError, FileChangedError):
            pass

    run_parallel(look, list(folders), workers=root.capabilities.concurrency)
    return found
