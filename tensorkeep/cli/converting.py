"""`tensorkeep convert`."""

from typing import Literal

from ..checkpoint.foreign.detect import open_source
from ..checkpoint.tools import converting
from ..filesystem.location import locate
from ..runtime.dtypes import floating_name
from ..runtime.renaming import Renaming
from ..runtime.scope import Scope
from . import destination, wording
from .checkpoints import metered, selection_of, size_of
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
    rename: list[str] | None = None,
    exclude: list[str] | None = None,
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
        rename: Change a prefix of the names, as in 'encoder.=backbone.'. Repeatable.
        exclude: Leave out the names that match this pattern, such as 'head*'. Repeatable.
        overwrite: Replace a checkpoint that is at DST.
    """
    origin, target = locate(src), locate(dst)
    chosen = destination.choose_format(target, format)
    dtype = None if dtype is None else _floating(dtype)
    scope = Scope(
        subtree=subtree,
        rename=Renaming(_prefixes(rename)) if rename else None,
        select=selection_of(select),
        exclude=selection_of(exclude),
    )
    with open_source(origin) as source:
        destination.spare_source(target, origin, source.location)
        destination.spare_runs(target)
        if chosen == "tensorkeep" and not overwrite:
            destination.spare_other_formats(target)
        with metered("Converting") as meter:
            specs = converting.convert(
                source,
                target,
                chosen,
                scope,
                dtype=dtype,
                overwrite=overwrite,
                meter=meter,
            )
    size = sum(size_of(spec) or 0 for spec in specs)
    if json:
        show_json({"uri": str(target), "format": chosen, "tensor_count": len(specs), "bytes": size})
    else:
        extent = f"{wording.counted(len(specs), 'tensor')}, {wording.size(size)}"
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
