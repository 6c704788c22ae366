"""Files that arrived so late that their save had been swept, or set aside as damaged."""

import contextlib
from collections.abc import Collection, Iterator

from ...filesystem.location import Location
from ...filesystem.store import Caching
from .. import manifest
from ..errors import CorruptCheckpointError, NewerFormatError
from ..manifest_file import ManifestFile
from . import names
from .index import Entry, Holdings, Index


def orphans(root: Location, index: Index, files: Collection[str]) -> Iterator[Entry]:
    """Trash for each manifest that the index does not know, and that has lost shards.

    Any shards that it still has must be other steps' too. A step that is being copied in looks the
    same, so the caller must know that nothing writes.
    """
    held = Holdings(index)

    def is_shared(path: str) -> bool:
        folder, _, name = path.partition("/")
        return folder == manifest.POOL and held.holds_pooled(name)

    known = {entry.folder for entry in (*index.steps, *index.damaged)}
    for folder, _, name in (path.partition("/") for path in files):
        match = names.STEP_FOLDER.fullmatch(folder)
        if not match or name != manifest.NAME or folder in known:
            continue
        with contextlib.suppress(CorruptCheckpointError, NewerFormatError):
            if file := ManifestFile.find(root / folder, Caching.REFRESH):
                paths = {f"{manifest.POOL if s.pooled else folder}/{s.name}" for s in file.shards()}
                left = {path for path in paths if path in files}
                is_spent = left != paths and all(map(is_shared, left))
                if is_spent and names.is_attempt(file.head.attempt):
                    yield Entry(int(match[1]), folder, file.head.attempt, is_complete=True)


def echoes(index: Index, files: Collection[str]) -> Iterator[str]:
    """The shards that are back in a step's folder, though they were moved to its evidence.

    A backup that is being copied in looks the same, so the caller must know that nothing writes.
    """
    evidence = {e.folder for e in index.evidence if names.EVIDENCE_FOLDER.fullmatch(e.folder)}
    paths = [path.partition("/") for path in files]
    moved = {name for folder, _, name in paths if folder in evidence and names.attempt_of(name)}
    holders = [*index.steps, *index.claims, *index.damaged, *index.evidence]
    for folder, _, name in paths:
        if name in moved and names.STEP_FOLDER.fullmatch(folder):
            at_home = Index(steps=[entry for entry in holders if entry.folder == folder])
            if not Holdings(at_home).holds(folder, name):
                yield f"{folder}/{name}"
