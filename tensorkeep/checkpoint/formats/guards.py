"""What is checked of another tool's file before memory is allocated for its tensors."""

import contextlib
import os
import resource
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from ...runtime.dtypes import byte_size
from ...runtime.table import Spec
from ..source import Source

UNREADABLE = Spec("bytes", ())
"""Stands for a value that is in a source's `refusals`."""

MAX_INFLATION = 32
"""Compressed bytes count as at most this many times their size, unless memory is plentiful."""

_SPARE_BYTES = 1 << 30
_MAX_VIEWS = 4  # A file may well hold a flat buffer, its parts, and their transposes.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
    if total <= _SPARE_BYTES:
        return
    # A large mask compresses as well as a bomb does, so only the memory at hand tells them apart.
    affordable = min(_SPARE_BYTES + inflated, _memory_size() // 2)
    if total > (limit := max(_SPARE_BYTES + _MAX_VIEWS * stored_bytes(), affordable)):
        [name, *_] = source.names_of([max(tensors, key=lambda n: sizes[source.specs[n]])])
        others = f" and {counts.total() - 1:,} more" if counts.total() > 1 else ""
        remedy = "load a part at a time with select=" if others else "store its bytes in full"
        raise ValueError(
            f"{name!r:.200}{others} in {source.location} cannot be loaded at once: the file "
            f"stretches its bytes to {total:,}, by expanding, sharing or compressing them, and "
            f"the limit for its size and this process's memory is {limit:,}; {remedy}"
        )


def _memory_size() -> int:
    """The least of the machine's memory, its container's, and the limits on this process."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    sizes += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            sizes.append(int(Path(path).read_text()))
    return min(size for size in sizes if size > 0)
