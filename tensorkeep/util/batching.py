"""Cutting a sequence into batches by their size in bytes."""

import itertools
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def batch_by_size(
    items: list[_Item], sizes: Iterable[int], limit: int, *, max_items: int = sys.maxsize
) -> Iterator[list[_Item]]:
    """`items` in order, in batches whose `sizes` add up to at most `limit`.

    An item that is larger than `limit` goes alone. No Python code runs for each item, since a
    checkpoint may have tens of thousands of tiny tensors.
    """
    offsets = list(itertools.accumulate(sizes, initial=0))
    begin = 0
    while begin < len(items):
        fitting = bisect_right(offsets, offsets[begin] + limit, begin) - 1
        end = min(max(fitting, begin + 1), begin + max_items)
        yield items[begin:end]
        begin = end
