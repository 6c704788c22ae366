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
    if step is None or folder.name != names.step_folder(step) or not _has_spare(folder):
        return None
    index = IndexFile(folder.parent).read()
    if not (listed := index.entry(step)) or listed.folder == folder.name:
        return None
    if file:
        index.unpin(expiry.expired(index) + expiry.outdated(index))
        # A pin's holder was given this very URI, and may have passed it to any process. Only one
        # that has pinned the listed save is known to mean that.
        held = {entry.attempt for entry in index.held if entry.folder == folder.name}
        means_listed = listed.attempt in PINNED_HERE and held.isdisjoint(PINNED_HERE)
        is_held = bool(held) and not means_listed
        if is_held or not is_runs_own(file, index):
            why = "is pinned" if is_held else "the run does not list"
            warnings.warn(
                f"Reading a save in {folder} that {why}, though the step was saved again, as "
                f"{listed.folder}; CheckpointManager.restore(step=) reads that",
                stacklevel=2,
            )
            return None
    return folder.parent / listed.folder


def _has_spare(folder: Location) -> bool:
    """It nearly never has, and this spares a load the reading of a long index."""
    if folder.name == folder.path.rstrip("/"):  # A bucket has nothing beside it.
        return False
    try:
        return any(folder.parent.children(f"{folder.name}.run-"))
    except (TimeoutError, ConnectionError):
        raise
    except OSError:  # A store need not be able to list, and access may be limited to the step.
        return False
