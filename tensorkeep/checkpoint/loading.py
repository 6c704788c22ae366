"""`load`."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..filesystem.location import locate
from ..filesystem.uri import URI
from ..runtime.dtypes import RAGGED, dtype_named
from ..runtime.matching import Matching
from ..runtime.selection import Selection
from ..runtime.tree import Node, tensors_in
from .boxes import boxes_of_range
from .errors import add_to_message
from .formats import open_source
from .placement import Placement, fills_of
from .progress import Progress, metering
from .source import Fill, ReadOptions, Source

_COMPARED_AT_ONCE = 1 << 21
_PARTLY_OVERWRITTEN = "The targets given as into= are partly overwritten."


def load(
    uri: URI,
    *,
    framework: str | None = None,
    select: str | Iterable[str] | None = None,
    dtype: Any = None,
    device: Any = None,
    into: Any = None,
    strict: bool = True,
    verify: bool = True,
    progress: Progress = False,
) -> Any:
    """The state that was saved at `uri`, with the same structure and the same kinds of tensor.

    Args:
        framework: Whose tensors to return: "numpy", "torch", "jax", "tensorflow", or another's.
        select: fnmatch patterns over names, in which `*` crosses `/`. Other dict entries are left
            out, and other list items are None.
        dtype: Casts the floating-point tensors, and no others.
        device: Where to place the tensors, as their framework names it.
        into: A tree like the saved one. Its tensors and modules are filled in place, and the rest
            is replaced. Names and shapes are checked before anything changes.
        strict: If False, `into` may have entries that the checkpoint lacks, and lack some.
        verify: If False, skip the checksums, to salvage what is left of a damaged checkpoint.
        progress: True for a bar on standard error, or a function of (bytes done, bytes in all).
    """
    placement = Placement(framework, dtype, device)
    selection = None if select is None else Selection(select)
    with open_source(locate(uri)) as source, metering(progress, "Loading") as meter:
        options = ReadOptions(verify=verify, thorough=selection is None, meter=meter)
        return restore(source, options, placement, selection, into=into, strict=strict)


def restore(
    source: Source,
    options: ReadOptions,
    placement: Placement,
    selection: Selection | None = None,
    *,
    into: Any = None,
    strict: bool = True,
) -> Any:
    """`load`, from a source that is already open."""
    tree = source.tree
    if selection:
        tree, unmatched = selection.apply(tree)
        if unmatched:
            message = f"select={unmatched!r:.500} matches no name in {source.location}"
            warnings.warn(message, stacklevel=3)
    if into is not None:
        return _restore_into(source, tree, options, placement, selection, into, strict)
    tensors = list(dict.fromkeys(tensors_in(tree)))
    fills, finish = placement.allocate(source, tensors)
    source.read(fills, options)
    return source.build(tree, dict(zip(tensors, finish(), strict=True)))


def _restore_into(
    source: Source,
    tree: Node,
    options: ReadOptions,
    placement: Placement,
    selection: Selection | None,
    target: Any,
    strict: bool,
) -> Any:
    matching = Matching(source.specs, selection, placement.device)
    try:
        finish_targets = matching.run(tree, target)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot load {source.location}: {error}") from error
    for first, second in matching.rivals:
        if not _are_equal(source, first.tensor, second.tensor, options):
            matching.misfits.add(
                first.name, f"and {second.name!r} differ, but their targets are tied"
            )
    if problems := matching.problems(strict=strict):
        remedy = "" if matching.misfits.fatal else " (strict=False would load the rest)"
        raise ValueError(
            f"{source.location} does not fit into=, so nothing was changed{remedy}:{problems}"
        )
    if matching.misfits.are_on_both_sides and not (matching.landings or matching.fresh):
        message = f"No tensor in {source.location} has a name that into= has, so none is loaded"
        warnings.warn(message, stacklevel=4)
    fills, finish_fresh = placement.allocate(source, list(matching.fresh))
    in_place = [fill for pair in matching.landings for fill in fills_of(*pair)]
    source.check(sorted({fill.tensor for fill in in_place if fill.start is None}))
    fills += in_place
    try:
        source.read(fills, options)
        matching.fresh.update(zip(list(matching.fresh), finish_fresh(), strict=True))
        return finish_targets()
    except BaseException as error:
        add_to_message(error, _PARTLY_OVERWRITTEN)
        raise


def _are_equal(source: Source, first: int, second: int, options: ReadOptions) -> bool:
    """Whether two stored tensors have the same bits, reading a few MiB at a time if need be."""
    one, other = source.specs[first], source.specs[second]
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if (fingerprint := source.fingerprint(first)) and fingerprint == source.fingerprint(second):
        return True
    options, total = ReadOptions(verify=options.verify), math.prod(one.shape)
    for begin in range(0, total, _COMPARED_AT_ONCE):
        for box in boxes_of_range(one.shape, begin, min(begin + _COMPARED_AT_ONCE, total)):
            a, b = (np.empty(box.shape, dtype_named(one.dtype)) for _ in range(2))
            source.read([Fill(first, a, box.start), Fill(second, b, box.start)], options)
            if a.tolist() != b.tolist() if one.dtype in RAGGED else a.tobytes() != b.tobytes():
                return False
    return True
