"""`tensorkeep sync`."""

import sys
from typing import Annotated

import msgspec
from cyclopts import Parameter

from ..checkpoint.format.errors import CorruptCheckpointError
from ..checkpoint.load.native import NativeSource
from ..checkpoint.run.aliases import open_current
from ..checkpoint.tools.mirroring import Sync, sync_folder
from ..checkpoint.tools.mirroring.files import sync_files
from ..checkpoint.tools.mirroring.runs import Steps, sync_run
from ..filesystem.location import Location, locate
from ..filesystem.uri import as_prefix
from ..util.units import format_size
from . import wording
from .checkpoints import holds_run, metered
from .problems import Status, say_damaged
from .terminal import show, show_json

_SENTENCES = {
    "copied": "Copied {}.",
    "present": "Already there: {}.",
    "missed": "The source retired {} too soon to be copied.",
    "damaged": "Not copied, for damage in the source: {}.",
    "undone": "Removed {} from the mirror, as the source's history has replaced that.",
    "retired": "Deleted {}, which the source has retired.",
    "kept": "Kept {}, which the source no longer has.",
}


def sync(
    source: Annotated[str, Parameter(name="SRC")],
    target: Annotated[str, Parameter(name="DST")],
    /,
    *,
    delete: bool = False,
    overwrite: bool = False,
    recheck: bool = False,
    json: bool = False,
) -> Status:
    """Mirror a checkpoint or a live run, verifying it, and skipping what is there.

    The copy is whole whenever this is stopped, and running it again resumes. Exits with 1 if the
    source is damaged.

    Args:
        source: A checkpoint in any format, or a run.
        target: The name that the copy is to have, in any store.
        delete: Delete the steps that the source has retired. Without this, the mirror keeps them.
        overwrite: Replace another checkpoint or run at DST, or steps that conflict with SRC's.
        recheck: Also read back what is already at DST, and copy again what is damaged there.
        json: Report as JSON.
    """
    origin, mirror = locate(source), locate(target)
    is_inside = as_prefix(mirror.path).startswith(as_prefix(origin.path))
    if is_inside and origin.store.scheme == mirror.store.scheme:
        raise ValueError(f"Cannot sync {origin} onto or inside itself, at {mirror}")
    steps = None
    with metered("Syncing") as meter:
        work = Sync(overwrite=overwrite, delete=delete, recheck=recheck, meter=meter)
        if holds_run(origin):
            steps = sync_run(work, origin, mirror)
        else:
            _sync_checkpoint(work, origin, mirror)
    fates = {fate: sorted(getattr(steps or Steps(), fate)) for fate in _SENTENCES}
    damage = msgspec.to_builtins(work.damage)
    if json:
        totals = {"file_count": work.file_count, "bytes": work.bytes}
        show_json({"from": str(origin), "to": str(mirror), **totals, **fates, "damage": damage})
    else:
        _show(work, fates, mirror)
    sys.stdout.flush()  # So that the errors come last.
    for found in damage:
        say_damaged(**found)
    return Status.FOUND if damage else Status.OK


def _sync_checkpoint(work: Sync, origin: Location, mirror: Location) -> None:
    try:
        with open_current(origin) as source:
            if isinstance(source, NativeSource):
                sync_folder(work, source, mirror)
            else:
                sync_files(work, source, origin, mirror)
    except CorruptCheckpointError as error:
        work.note(error)


def _show(work: Sync, fates: dict[str, list[int]], mirror: Location) -> None:
    for fate, sentence in _SENTENCES.items():
        if fates[fate]:
            show([sentence.format(wording.steps(fates[fate]))])
    if fates["kept"] and not (work.delete or work.damage):
        show(["Add --delete to have the mirror retire steps as the source does."])
    if work.file_count:
        sent = f"{wording.counted(work.file_count, 'file')} ({format_size(work.bytes)})"
        show([f"Sent {sent} to {mirror}."])
    elif not work.damage:
        show([f"{mirror} is up to date."])
