"""Where `convert` may write: nowhere that would cost its source, a run or another checkpoint."""

import contextlib
import errno
import io
import os
import re

from ..checkpoint.foreign.detect import format_for
from ..checkpoint.foreign.files import names_weights
from ..checkpoint.foreign.folders import find_entry
from ..checkpoint.foreign.opening import find_file
from ..checkpoint.format.manifest import POOL
from ..checkpoint.run import names
from ..filesystem.location import Location
from ..filesystem.uri import as_prefix
from .checkpoints import holds_run

_NEVER_READ = re.compile(r".*\.(onnx|gguf|h5|hdf5|keras|msgpack|pb|pkl|tflite|zip)", re.IGNORECASE)


def choose_format(target: Location, format: str | None) -> str:
    chosen = format_for(target, format)
    is_misleading = names_weights(target.name) or _NEVER_READ.fullmatch(target.name)
    if not format and chosen == "tensorkeep" and is_misleading:
        raise ValueError(
            f"{target} is named as a kind of file that tensorkeep does not write; end the name in "
            ".safetensors, or pass --format tensorkeep for a folder of this name"
        )
    return chosen


def spare_source(target: Location, *sources: Location) -> None:
    """`sources` are the source as it was typed, and the file or folder that this led to."""
    path = _real_path(target)
    folder = as_prefix(_real_path(target.parent))  # A shard may be a link, as in a download cache.
    for source in sources:
        if source.store is not target.store:
            continue
        if path == _real_path(source):
            raise ValueError(f"Cannot convert {source} onto itself; give the result another name")
        inside = as_prefix(_real_path(source))
        if (path.startswith(inside) or folder.startswith(inside)) and find_file(target):
            raise ValueError(f"{target} may be a part of {source}; give the result another name")


def spare_runs(target: Location) -> None:
    """A run's steps and pool change only through its index."""
    if holds_run(target):
        raise ValueError(f"{target} is a run; write the checkpoint to a folder of its own")
    for folder in (target, target.parent):
        if names.step_of(folder.name) is not None or folder.name == POOL:
            with contextlib.suppress(PermissionError):  # Access may be limited to the folder.
                if find_file(folder.parent / names.INDEX):
                    raise ValueError(
                        f"{folder} is a name that the run {folder.parent} keeps for itself; "
                        "write the checkpoint to a folder of its own"
                    )


def spare_other_formats(target: Location) -> None:
    """A folder is read in our format first, so writing that would hide what is there."""
    try:
        entry, _ = find_entry(target)
    except (FileNotFoundError, PermissionError, io.UnsupportedOperation, ValueError):
        return
    raise target.error(
        errno.EEXIST,
        f"This would hide the checkpoint {entry}; give the result another name, or pass "
        "--overwrite",
    )


def _real_path(location: Location) -> str:
    has_links = location.capabilities.local and location.capabilities.real_directories
    return os.path.realpath(location.path) if has_links else location.path
