"""The name `run/step_N`, which stands for the save that the run lists, wherever that lies.

A step takes a spare folder if it is saved while its usual one is pinned or locked. The usual one
then holds the undone save for a while, and afterwards nothing.
"""

import warnings

from ...filesystem.location import Location
from ..foreign.detect import open_source
from ..format import attempts
from ..load.manifest_file import ManifestFile
from ..load.native import NativeSource
from ..load.source import Source
from . import expiry, names
from .index import Entry, Index
from .index_store import IndexFile
from .steps import is_runs_own

PINNED_HERE: list[str] = []
"""The attempt of each pin that this process holds."""


def open_current(location: Location) -> Source:
    """Like `open_source`, but the usual name of a step leads to its spare folder."""
    try:
        source = open_source(location)
    except FileNotFoundError:
        if spare := _leads_to(location, None):
            return open_source(spare)
        raise
    file = source.file if isinstance(source, NativeSource) else None
    is_step = file and attempts.is_run_id(file.head.attempt)
    if is_step and (spare := _leads_to(source.location, file)):
        source.close()
        return open_source(spare)
    return source


def _leads_to(folder: Location, file: ManifestFile | None) -> Location | None:
    """The spare folder to read in place of `folder`, whose manifest is `file`."""
    step = names.step_of(folder.name)
    if step is None or folder.name != names.step_folder(step):
        return None
    # Under `max_staleness`, a step that is cached loads with no request, and so in an outage.
    spares = folder.path.rstrip("/") + names.SPARE_MARK
    if (file and folder.store.tables.is_known_empty(spares)) or not _has_spare(folder):
        return None
    try:
        index = IndexFile(folder.parent).read()
    except PermissionError:  # A role may list a whole bucket, and read only the step.
        if not file:
            raise
        _warn(folder, "may be undone", "in a run whose index may not be read")
        return None
    if not (listed := index.entry(step)) or listed.folder == folder.name:
        return None
    if file and ((is_held := _is_held(folder, listed, index)) or not is_runs_own(file, index)):
        _warn(folder, "is pinned" if is_held else "the run does not list", f"as {listed.folder}")
        return None
    return folder.parent / listed.folder


def _is_held(folder: Location, listed: Entry, index: Index) -> bool:
    """Whether a pin's holder, who was given this very URI, may have passed it to this process."""
    held = {entry.attempt for entry in index.held if entry.folder == folder.name}
    if not {listed.attempt, *held}.isdisjoint(PINNED_HERE):
        return not held.isdisjoint(PINNED_HERE)
    # Only the hosts that write have notes of a pin's age. Its date gives all ranks one answer.
    dead = expiry.outdated(index, expiry.PIN_SECONDS)
    return any(pin.attempt in held for holder, pin in index.pins.items() if holder not in dead)


def _warn(folder: Location, why: str, where: str) -> None:
    warnings.warn(
        f"Reading a save in {folder} that {why}, though the step was saved again, {where}; "
        "CheckpointManager.restore(step=) reads the save that the run lists",
        stacklevel=3,
    )


def _has_spare(folder: Location) -> bool:
    """It nearly never has, and this spares a load the reading of a long index."""
    if folder.name == folder.path.rstrip("/"):  # A bucket has nothing beside it.
        return False
    try:
        # Only a listing that is read to its end is kept for offline use.
        return bool(list(folder.parent.children(folder.name + names.SPARE_MARK)))
    except (TimeoutError, ConnectionError):
        raise
    except OSError:  # A store need not be able to list, and access may be limited to the step.
        return False
