"""Collecting what dead writers left in the runs and checkpoints below a URI, beside live ones."""

import errno
import time
from collections.abc import Iterator
from functools import partial

from ...filesystem import Stat, Upload
from ...filesystem.location import Location
from ...filesystem.store import Caching
from ...filesystem.uri import as_prefix
from ..format import attempts, manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..load.manifest_file import ManifestFile
from ..load.versions import find_surely
from . import names
from .collecting import collect_run
from .sweep import Garbage

DEFAULT_MIN_AGE = 24 * 3600.0
_END_OF_TIME = 1 << 80
_NEEDS_INDEX = (
    f"only its run's index can tell whether it is dead; collect the run's root, or if {names.INDEX}"
    " is lost, save a step there first"
)


def collect(
    location: Location,
    *,
    dry_run: bool = False,
    min_age: float = DEFAULT_MIN_AGE,
    no_writers: bool = False,
) -> Garbage:
    """Delete the dead files of each run and checkpoint at or below `location`, and name them.

    It retires no step, and touches no file whose name a save would not have given it. What cannot
    be read or deleted is named among the failures, and does not stop the rest.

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
    garbage = Garbage()
    for folder, is_run in _places(location, garbage):
        work = partial(
            collect_run if is_run else _collect_folder,
            location / folder if folder else location,
            stale_before_ns=stale_before_ns,
            no_writers=no_writers,
            dry_run=dry_run,
        )
        try:
            garbage.add(work(), folder)
        except (OSError, NewerFormatError) as error:
            if not folder:
                raise
            garbage.failed[folder] = f"cannot be collected: {error}"
    return garbage


def is_shard(name: str) -> bool:
    """Whether a save of ours, plain or a manager's, gave a file this name."""
    return bool(attempts.attempt_of(name) or names.attempt_of(name))


def _places(top: Location, garbage: Garbage) -> list[tuple[str, bool]]:
    """The folders that have something to collect, and for each whether it is a run."""
    entries = dict(_walk(top, garbage))
    uploads = [u.path.removeprefix(as_prefix(top.path)) for u in garbage.uploads_in(top)]
    if not (entries or uploads or top.stat().is_directory):
        raise top.error(errno.ENOTDIR, "Only a folder can be collected")
    paths = [path.rpartition("/")[::2] for path in (*entries, *uploads)]
    runs = {folder for folder, name in paths if name == names.INDEX}

    below_runs = tuple(f"{run}/" if run else "" for run in runs)

    def is_collected_alone(folder: str, name: str) -> bool:
        above, _, own_name = folder.rpartition("/")
        if names.EVIDENCE_FOLDER.fullmatch(own_name):
            return False
        if attempts.attempt_of(name):
            return True
        if above in runs and (own_name == manifest.POOL or names.STEP_FOLDER.fullmatch(own_name)):
            return False
        return name == manifest.NAME or is_shard(name)

    plain = {folder for folder, name in paths if is_collected_alone(folder, name)}
    for path, stat in entries.items():
        if stat.is_directory and stat.is_symlink and not path.startswith(below_runs):
            garbage.spared[path] = "links are not followed; collect what it leads to by itself"
    return sorted([(folder, True) for folder in runs] + [(folder, False) for folder in plain])


def _walk(top: Location, garbage: Garbage) -> Iterator[tuple[str, Stat]]:
    """The files and links below `top`. A folder that may not be read hides no other."""
    if not top.capabilities.real_directories:
        yield from top.files()
        return
    pending = list(top.children())
    while pending:
        path, stat = pending.pop()
        if stat.is_directory and not stat.is_symlink:
            with garbage.noting(path, "listed"):
                pending += [(f"{path}/{name}", inner) for name, inner in (top / path).children()]
        else:
            yield path, stat


def _collect_folder(
    folder: Location, *, stale_before_ns: int, no_writers: bool, dry_run: bool
) -> Garbage:
    garbage = Garbage()
    files = {name: stat for name, stat in folder.children() if not stat.is_directory}
    shards = [name for name in files if is_shard(name)]
    try:
        seen = find_surely(folder / manifest.NAME)
        file = ManifestFile.find(folder, Caching.REFRESH) if seen else None
        used = {shard.name for shard in file.shards() if not shard.pooled} if file else set()
    except (CorruptCheckpointError, NewerFormatError):
        reason = "the manifest, which may use it, is unreadable"
        return Garbage(spared=dict.fromkeys(shards, reason))
    # If the manifest's own shards are gone, it may be an old one out of a mount's cache.
    is_current = used <= files.keys()

    def is_dead(attempt: str, written_ns: int | None) -> bool:
        if no_writers or file is None:
            return no_writers
        if (is_conditional := attempts.is_conditional(attempt)) is None:
            # The id does not say how its save commits. One that is overwriting unconditionally
            # wrote its shards after the manifest, so the clock may only ever speak for sparing.
            is_older = (written_ns or _END_OF_TIME) < (file.stat.mtime_ns or 0)
            is_conditional = is_older and folder.capabilities.conditional_commit
        return is_conditional and attempts.has_lost_to(attempt, file.head.attempt)

    def is_abandoned(upload: Upload) -> bool:
        name = upload.path.removeprefix(as_prefix(folder.path))
        is_stale = no_writers or (upload.mtime_ns or _END_OF_TIME) < stale_before_ns
        if attempt := attempts.attempt_of(name):
            return is_stale or is_dead(attempt, upload.mtime_ns)
        return is_stale and name == manifest.NAME

    for name in sorted(set(shards) - used):
        if (attempt := attempts.attempt_of(name)) is None:
            garbage.spared[name] = _NEEDS_INDEX
        elif not is_current:
            garbage.spared[name] = "the manifest lacks shards, or has just been replaced"
        elif is_dead(attempt, files[name].mtime_ns):
            garbage.files[name] = files[name].size
        else:
            garbage.spared[name] = "its save could still commit; --no-writers says that none will"
    garbage.uploads = list(filter(is_abandoned, garbage.uploads_in(folder)))
    if not dry_run:
        garbage.delete(folder)
    return garbage
