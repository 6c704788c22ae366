"""Files that arrived so late that their save had been swept, or set aside as damaged."""

import contextlib
from collections.abc import Collection, Iterator

from ...filesystem.location import Location
from ...filesystem.readable import ReadableFile
from ...filesystem.store import Caching
from ..format import manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..load.manifest_file import ManifestFile
from . import names
from .index import Entry, Holdings, Index
from .unlisted import has_all_shards

_BLOCK_SIZE = 8 << 20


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
                if is_spent and names.is_attempt(file.head.attempt) and not has_all_shards(file):
                    yield Entry(int(match[1]), folder, file.head.attempt, is_complete=True)


def echoes(root: Location, index: Index, files: Collection[str]) -> Iterator[str]:
    """The shards that are back in a step's folder, with the bytes that its evidence has.

    A backup that is being copied in looks the same, so the caller must know that nothing writes.
    """
    evidence = {e.folder for e in index.evidence if names.EVIDENCE_FOLDER.fullmatch(e.folder)}
    paths = [path.partition("/") for path in files]
    moved = {n: folder for folder, _, n in paths if folder in evidence and names.attempt_of(n)}
    holders = [*index.steps, *index.claims, *index.damaged, *index.evidence]
    for folder, _, name in paths:
        if name in moved and names.STEP_FOLDER.fullmatch(folder):
            at_home = Holdings(Index(steps=[entry for entry in holders if entry.folder == folder]))
            shard, kept = root / folder / name, root / moved[name] / name
            if not at_home.holds(folder, name) and _are_equal(shard, kept):
                yield f"{folder}/{name}"


def _are_equal(one: Location, other: Location) -> bool:
    """If they are not, the one that came back may be the only sound copy."""

    def opened(shard: Location) -> ReadableFile:
        return ReadableFile(shard, shard.stat(Caching.REFRESH), Caching.REFRESH)

    with contextlib.suppress(FileNotFoundError), opened(one) as first, opened(other) as second:
        while (block := first.read(_BLOCK_SIZE)) == second.read(_BLOCK_SIZE):
            if not block:
                return True
    return False
