"""`tensorkeep convert`."""

import contextlib
import errno
import io
import os
import re
from typing import Literal

from ..checkpoint.foreign.folders import find_entry, names_weights
from ..checkpoint.foreign.opening import find_file
from ..checkpoint.foreign.writers import format_for
from ..checkpoint.format.manifest import POOL
from ..checkpoint.run import names
from ..checkpoint.run.aliases import open_current
from ..checkpoint.tools import converting
from ..filesystem.location import Location, locate
from ..filesystem.uri import as_prefix
from ..runtime.dtypes import floating_name
from ..runtime.scope import Scope
from ..runtime.scope.renaming import Renaming
from ..util.units import format_size
from . import wording
from .checkpoints import holds_run, metered, selection_of, size_of
from .terminal import Cell, Style, show, show_json

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def convert(
    src: str,
    dst: str,
    /,
    *,
    format: Literal["tensorkeep", "safetensors", "huggingface"] | None = None,
    dtype: str | None = None,
    select: list[str] | None = None,
    subtree: str | None = None,
    rename: list[str] | None = None,
    exclude: list[str] | None = None,
    compress: bool = False,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Write a checkpoint anew, in another format or store.

    The result stands alone, even if SRC is an incremental, a delta or a sharded step.

    Args:
        src: A checkpoint in any format.
        dst: Where to write.
        format: By default tensorkeep, or safetensors if DST ends in .safetensors.
        dtype: Cast the floating-point tensors, for instance to bfloat16.
        select: Only the names that match this pattern, such as 'encoder*'. Repeatable.
        subtree: Write only what is below this name, such as 'model', without that prefix.
        rename: Change a prefix of the names, as in 'encoder.=backbone.'. Repeatable.
        exclude: Leave out the names that match this pattern, such as 'head*'. Repeatable.
        compress: Store the tensors compressed, without loss.
        overwrite: Replace a checkpoint that is at DST.
        json: Report as JSON.
    """
    origin, target = locate(src), locate(dst)
    chosen = choose_format(target, format)
    if compress and chosen != "tensorkeep":
        raise ValueError(
            f"The {chosen} format cannot hold compressed tensors; leave out --compress"
        )
    dtype = None if dtype is None else _floating(dtype)
    scope = Scope(
        subtree=subtree,
        rename=Renaming(_prefixes(rename)) if rename else None,
        select=selection_of(select),
        exclude=selection_of(exclude),
    )
    with open_current(origin) as source:
        spare_source(target, origin, source.location)
        spare_runs(target)
        if chosen == "tensorkeep" and not overwrite:
            spare_other_formats(target)
        with metered("Converting") as meter:
            specs = converting.convert(
                source,
                target,
                chosen,
                scope,
                dtype=dtype,
                overwrite=overwrite,
                compress=compress,
                meter=meter,
            )
    size = sum(size_of(spec) or 0 for spec in specs)
    if json:
        show_json({"uri": str(target), "format": chosen, "tensor_count": len(specs), "bytes": size})
    else:
        extent = f"{wording.counted(len(specs), 'tensor')}, {format_size(size)}"
        show([Cell("Wrote ", Style.GOOD), f"{target}: {extent}, in {chosen} format"])


def _prefixes(changes: list[str]) -> dict[str, str]:
    prefixes: dict[str, str] = {}
    for change in changes:
        old, equals, new = change.partition("=")
        if not equals:
            raise ValueError(f"--rename takes OLD=NEW, such as encoder.=backbone., not {change!r}")
        if prefixes.setdefault(old, new) != new:
            raise ValueError(f"--rename gives the prefix {old!r} two new ones")
    return prefixes


def _floating(dtype: str) -> str:
    try:
        return floating_name(_SHORT_DTYPES.get(dtype.lower(), dtype))
    except ValueError:
        raise ValueError(
            f"--dtype takes a floating-point type, such as bfloat16 or float32, not {dtype!r}"
        ) from None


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
    """Refuse a run's root, and the names of its steps and pool, even those not yet in use."""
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
    """Refuse a folder with another format's checkpoint, which `load` would pass over for ours."""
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
