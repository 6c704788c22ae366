"""What is checked of another tool's file before memory is allocated for its tensors."""

from collections import Counter
from collections.abc import Callable, Sequence

from ...runtime.dtypes import byte_size
from ...runtime.table import Spec
from ..source import Source

UNREADABLE = Spec("bytes", ())
"""Stands for a value that is in a source's `refusals`."""

MAX_INFLATION = 32
"""Compressed bytes count as at most this many times their size."""

_SPARE_BYTES = 1 << 30
_MAX_VIEWS = 4  # A file may well hold a flat buffer, its parts, and their transposes.


def check_refusals(source: Source, tensors: Sequence[int]) -> None:
    if source.refusals and (refused := source.refusals.keys() & tensors):
        [name, *_] = source.names_of([min(refused)])
        others = f", like {len(refused) - 1} more" if len(refused) > 1 else ""
        raise ValueError(
            f"{name!r:.200} in {source.location} cannot be loaded{others}: "
            f"{source.refusals[min(refused)]}; load the rest with select= or exclude="
        )


def check_expansion(
    source: Source, tensors: Sequence[int], inflated: int, stored_bytes: Callable[[], int]
) -> None:
    """Refuse tensors that together take far more memory than the source's bytes account for.

    Strides of zero, views of one storage and compression each let a small file ask for any amount.
    `inflated` is how many bytes must be decompressed to get at the tensors, however small they are.
    """
    counts = Counter(map(source.specs.__getitem__, set(tensors)))
    sizes = {spec: byte_size(spec.dtype, spec.shape) for spec in counts}
    total = max(sum(sizes[spec] * count for spec, count in counts.items()), inflated)
    if total > _SPARE_BYTES and total > (limit := _SPARE_BYTES + _MAX_VIEWS * stored_bytes()):
        [name, *_] = source.names_of([max(tensors, key=lambda n: sizes[source.specs[n]])])
        others = f" and {counts.total() - 1:,} more" if counts.total() > 1 else ""
        remedy = "load a part at a time with select=" if others else "store its bytes in full"
        raise ValueError(
            f"{name!r:.200}{others} in {source.location} cannot be loaded at once: the file "
            f"stretches its bytes to {total:,}, by expanding, sharing or compressing them, and "
            f"the limit for its size is {limit:,}; {remedy}"
        )
