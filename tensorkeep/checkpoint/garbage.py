"""Collecting what dead writers left in a run or in a checkpoint's folder, beside live ones."""

import errno
import re
import time

from ..filesystem import Upload
from ..filesystem.location import Location
from ..filesystem.store import Caching
from . import manifest
from .commit import base_tag
from .errors import CorruptCheckpointError, NewerFormatError
from .manager import names
from .manager.collecting import collect_run
from .manager.sweeping import Garbage
from .manifest_file import ManifestFile

DEFAULT_MIN_AGE = 24 * 3600.0
_SHARD = re.compile(r"([0-9a-f]{8})-[0-9a-f]{20}(-[0-9]+)+\.safetensors")
_END_OF_TIME = 1 << 80


def collect(
    location: Location,
    *,
    dry_run: bool = False,
    min_age: float = DEFAULT_MIN_AGE,
    no_writers: bool = False,
) -> Garbage:
    """Delete the dead files of the run or the checkpoint at `location`, and say which they were.

    It retires no step, and touches no file whose name a save would not have given it.

    Args:
        dry_run: Change nothing.
        min_age: The seconds after which an unfinished save is made to fail, where that can be
            done. Too low a value costs a slow writer its save, and never harms a checkpoint.
        no_writers: The caller's word that nothing is saving here, which lets the files go that
            could not be proved dead.
    """
    if not min_age >= 0:
        raise ValueError(f"min_age is a number of seconds, at least 0, not {min_age!r}")
    now = time.time_ns()
    stale_before_ns = _END_OF_TIME if no_writers else now - int(min(min_age * 1e9, now))
    if (location / names.INDEX).find(Caching.REFRESH):
        return collect_run(
            location, stale_before_ns=stale_before_ns, no_writers=no_writers, dry_run=dry_run
        )
    garbage = _garbage_in_folder(location, stale_before_ns, no_writers)
    if not dry_run:
        garbage.delete(location)
    return garbage


def _garbage_in_folder(folder: Location, stale_before_ns: int, no_writers: bool) -> Garbage:
    # Listed before the manifest is read, so the version that each shard's save replaces is not
    # a later one than we see.
    files = {name: stat.size for name, stat in folder.children()}
    uploads = list(folder.uploads())
    if not (files or uploads or folder.stat().is_directory):
        raise folder.error(errno.ENOTDIR, "Only a run or a checkpoint's folder can be collected")
    shards = {name: match[1] for name in files if (match := _SHARD.fullmatch(name))}
    try:
        file = ManifestFile.find(folder, Caching.REFRESH)
        used = {shard.name for shard in file.shards()} if file else set()
    except (CorruptCheckpointError, NewerFormatError):
        return Garbage(
            spared=dict.fromkeys(shards, "the manifest, which may use it, is unreadable")
        )
    current = base_tag(file.stat if file else None)

    def is_dead(tag: str) -> bool:
        return no_writers or (folder.capabilities.conditional_commit and tag != current)

    def is_abandoned(upload: Upload) -> bool:
        name = upload.path.removeprefix(folder.path).lstrip("/")
        is_stale = no_writers or (upload.mtime_ns or _END_OF_TIME) < stale_before_ns
        if match := _SHARD.fullmatch(name):
            return is_stale or is_dead(match[1])
        return is_stale and name == manifest.NAME

    garbage = Garbage(uploads=list(filter(is_abandoned, uploads)))
    for name in sorted(shards.keys() - used):
        if is_dead(shards[name]):
            garbage.files[name] = files[name]
        else:
            garbage.spared[name] = "its save could still commit, until another one has"
    return garbage
