"""Manifests that arrived so late that their save had been retired, or given up, and swept."""

import contextlib
from collections.abc import Collection, Iterator

from ...filesystem.location import Location
from ...filesystem.store import Caching
from .. import manifest
from ..errors import CorruptCheckpointError, NewerFormatError
from ..manifest_file import ManifestFile
from . import names
from .index import Entry, Index


def orphans(root: Location, index: Index, files: Collection[str]) -> Iterator[Entry]:
    """Trash for each manifest that the index does not know, and whose own shards are all gone.

    A step that is being copied in looks the same, so the caller must know that nothing writes.
    """
    known = {entry.folder for entry in (*index.steps, *index.damaged)}
    for folder, _, name in (path.partition("/") for path in files):
        match = names.STEP_FOLDER.fullmatch(folder)
        if not match or name != manifest.NAME or folder in known:
            continue
        with contextlib.suppress(CorruptCheckpointError, NewerFormatError):
            if file := ManifestFile.find(root / folder, Caching.REFRESH):
                own = [
                    f"{manifest.POOL if shard.pooled else folder}/{shard.name}"
                    for shard in file.shards()
                    if names.attempt_of(shard.name) == file.head.attempt
                ]
                if own and not any(path in files for path in own):
                    yield Entry(int(match[1]), folder, file.head.attempt, is_complete=True)
