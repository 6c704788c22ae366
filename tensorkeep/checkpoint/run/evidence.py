"""Moving a damaged step out of the way, with every byte that is left of it."""

import contextlib

from ...filesystem import FileChangedError, Stat
from ...filesystem.files import is_link
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...filesystem.transfer import copy_file, move_file
from ..format import manifest
from . import names
from .index import Entry


def set_aside(root: Location, entry: Entry) -> None:
    """Safe to repeat after a crash, and for two managers to do at once."""
    if is_link(source := root / entry.folder):  # What it leads to is not this run's to move.
        return
    target = root / names.evidence_folder(entry.step, entry.attempt)
    files = dict(source.files())
    own = [name for name in files if names.attempt_of(name) in entry.attempts]
    for name in own:
        _move(source / name, files[name], target / name)
    # Any other name may be a new save's by now, so it is only copied, and only once.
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
