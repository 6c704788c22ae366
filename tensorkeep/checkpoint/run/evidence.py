"""Moving a damaged step out of the way, with every byte that is left of it."""

import contextlib

from ...filesystem import FileChangedError, Stat
from ...filesystem.files import is_link
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...filesystem.transfer import copy_file, move_file
from ..format import attempts, manifest
from . import names
from .index import Entry


def set_aside(root: Location, entry: Entry) -> None:
    """Move a step to its evidence folder. Safe to repeat, and for two managers to do at once."""
    if is_link(source := root / entry.folder):  # What it leads to is not this run's to move.
        return
    target = root / names.evidence_folder(entry.step, entry.attempt)
    files = dict(source.files())
    own = [name for name in files if attempts.run_attempt_of(name) in entry.attempts]
    for name in own:
        _move(source / name, files[name], target / name)
    # Only the attempt's own shards have unique names. Any other file may belong to a new save by
    # now, so it is copied and not moved, and never over the copy that an earlier try made.
    shards = [] if own else [name for name in files if name.endswith(".safetensors")]
    overwrite = not root.capabilities.conditional_commit
    for name in [*shards, manifest.NAME]:
        if (stat := (source / name).find(Caching.REFRESH)) is None:
            continue
        if not (target / name).find(Caching.REFRESH):
            with contextlib.suppress(FileExistsError, FileNotFoundError, FileChangedError):
                copy_file(source / name, stat, target / name, overwrite=overwrite)


def _move(shard: Location, listed: Stat, target: Location) -> None:
    with contextlib.suppress(FileNotFoundError, FileChangedError):
        try:
            move_file(shard, listed, target)
        except FileChangedError:  # A late upload has written it again, or a rival has moved it.
            if stat := shard.find(Caching.REFRESH):
                move_file(shard, stat, target)
