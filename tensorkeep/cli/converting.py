"""`tensorkeep convert`."""

from typing import Literal

from ..checkpoint.formats import format_for, open_source
from ..checkpoint.formats.files import names_weights
from ..checkpoint.tools import converting
from ..filesystem.location import Location, locate
from ..runtime.dtypes import floating_name
from ..runtime.selection import Selection
from . import wording
from .checkpoints import holds_run, metered, size_of
from .options import Json, Select
from .terminal import Cell, Style, show, show_json

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def convert(
    src: str,
    dst: str,
    /,
    *,
    format: Literal["tensorkeep", "safetensors", "huggingface"] | None = None,
    dtype: str | None = None,
    select: Select = None,
    subtree: str | None = None,
    overwrite: bool = False,
    json: Json = False,
) -> None:
    """Write a checkpoint anew, in another format or store.

    The result stands alone, even if SRC is an incremental or a sharded step.

    Args:
        src: A checkpoint in any format.
        dst: Where to write.
        format: By default tensorkeep, or safetensors if DST ends in .safetensors.
        dtype: Cast the floating-point tensors, for instance to bfloat16.
        subtree: Write only what is below this name, such as 'model', without that prefix.
        overwrite: Replace a checkpoint that is at DST.
    """
    origin, target = locate(src), locate(dst)
    chosen, dtype = _format_for(target, format), None if dtype is None else _floating(dtype)
    with open_source(origin) as source:
        if any(
            target.store is it.store and target.path == it.path for it in (origin, source.location)
        ):
            raise ValueError(f"Cannot convert {origin} onto itself; give the result another name")
        if holds_run(target):
            raise ValueError(f"{target} is a run; write the checkpoint to a folder of its own")
        with metered("Converting") as meter:
            specs = converting.convert(
                source,
                target,
                chosen,
                part=subtree,
                selection=Selection(select) if select else None,
                dtype=dtype,
                overwrite=overwrite,
                meter=meter,
            )
    size = sum(size_of(spec) or 0 for spec in specs)
    if json:
        show_json({"uri": str(target), "format": chosen, "tensors": len(specs), "bytes": size})
    else:
        extent = f"{wording.counted(len(specs), 'tensor')}, {wording.size(size)}"
        show([Cell("Wrote ", Style.GOOD), f"{target}: {extent}, in {chosen} format"])


def _format_for(target: Location, format: str | None) -> str:
    chosen = format_for(target, format)
    if not format and chosen == "tensorkeep" and names_weights(target.name):
        raise ValueError(
            f"{target} is named as a kind of file that tensorkeep does not write; end the name in "
            ".safetensors, or pass --format tensorkeep for a folder of this name"
        )
    return chosen


def _floating(dtype: str) -> str:
    try:
        return floating_name(_SHORT_DTYPES.get(dtype.lower(), dtype))
    except ValueError:
        raise ValueError(
            f"--dtype takes a floating-point type, such as bfloat16 or float32, not {dtype!r}"
        ) from None
