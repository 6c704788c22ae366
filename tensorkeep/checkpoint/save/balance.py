"""Which rank writes which box. Pure functions, in time linear in the number of boxes."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.dtypes import Array, item_size
from ...runtime.table import HostTensor, Spec
from ..format.boxes import Box, tiles
from ..format.manifest import Layout

_INT = np.dtype("<i8")


class Division(NamedTuple):
    layouts: list[Layout]
    blocks: list[Array]
    """For each rank, the positions in its holding of the blocks that it writes, in order."""
    wholes: list[list[int]]
    """For each rank, the plain tensors that it writes."""


def holding_of(tensors: Sequence[HostTensor]) -> bytes:
    """A rank's blocks, one row each: the tensor, the start and the shape, padded to one width."""
    width = _width(tensors)
    rows = [
        (index, *block.start, *block.data.shape, *(0, 0) * (width - len(block.start)))
        for index, tensor in enumerate(tensors)
        for block in tensor.blocks
    ]
    return np.array(rows, _INT).tobytes()


def balance(
    tensors: Sequence[HostTensor], names: Sequence[str], holdings: Sequence[bytes], pinned: set[int]
) -> Division:
    """Give each box to one of its holders, evening out the bytes. Rank 0 writes what is `pinned`.

    Only the specs of `tensors`, and whether they are plain, are looked at.
    """
    columns = 1 + 2 * _width(tensors)
    tables = [np.frombuffer(held, _INT).reshape(-1, columns) for held in holdings]
    firsts = np.cumsum([0, *map(len, tables)])
    rows = np.concatenate(tables)
    order = np.argsort(rows[:, 0], kind="stable")
    bounds = np.searchsorted(rows[order, 0], np.arange(len(tensors) + 1)).tolist()
    # The tensor's number gives way to the holder's rank, which makes each row a layout's row.
    rows[:, 0] = np.repeat(np.arange(len(tables)), np.diff(firsts))

    sizes = [math.prod(t.spec.shape) * item_size(t.spec.dtype) for t in tensors]
    largest_first = sorted(range(len(tensors)), key=lambda index: -sizes[index])
    layouts: dict[int, Layout] = {}
    loads = np.zeros(len(tables))
    loads[0] = sum(sizes[index] for index in pinned)
    is_written = np.zeros(len(rows), bool)
    known: dict[tuple[Spec, bytes], _Replicas] = {}
    for index in largest_first:
        if tensors[index].data is None:
            spec, positions = tensors[index].spec, order[bounds[index] : bounds[index + 1]]
            held = rows[positions, : 1 + 2 * len(spec.shape)]
            if (key := (spec, held.tobytes())) not in known:
                known[key] = _Replicas(spec, held, names[index])
            chosen, layouts[index] = known[key].choose(loads)
            is_written[positions[chosen]] = True

    wholes: list[list[int]] = [[] for _ in tables]
    heap = sorted((load, rank) for rank, load in enumerate(loads.tolist()))
    whole_layouts: dict[tuple[Spec, int], Layout] = {}
    for index in largest_first:
        if index not in layouts:
            spec, rank = tensors[index].spec, 0
            if index not in pinned:
                load, rank = heap[0]
                heapq.heapreplace(heap, (load + sizes[index], rank))
            if (spec, rank) not in whole_layouts:
                whole_layouts[spec, rank] = Layout.of(spec, [(rank, Box.whole(spec.shape))])
            layouts[index] = whole_layouts[spec, rank]
            wholes[rank].append(index)
    return Division(
        [layouts[index] for index in range(len(tensors))],
        [np.flatnonzero(flags) for flags in np.split(is_written, firsts[1:-1])],
        [sorted(indices) for indices in wholes],
    )


class _Replicas:
    """The distinct boxes of a tensor, and who holds each.

    A tensor takes all of its boxes from one replica, so that tensors alike share a few layouts.
    """

    def __init__(self, spec: Spec, held: Array, name: str) -> None:
        self._spec, self._held = spec, held
        shapes = held[:, 1 + len(spec.shape) :]
        self._sizes = shapes.prod(axis=1) * item_size(spec.dtype)
        order = np.lexsort(held.T)
        order = order[shapes[order].all(axis=1)]
        boxes = held[order, 1:]
        is_first = np.ones(len(order), bool)
        is_first[1:] = (boxes[1:] != boxes[:-1]).any(axis=1)
        if not tiles(spec.shape, *np.hsplit(boxes[is_first], [len(spec.shape)])):
            raise ValueError(
                f"The ranks' shards of {name!r} overlap or leave a gap. All ranks must shard it "
                "alike, and all that hold a shard must take part"
            )
        firsts = np.flatnonzero(is_first)
        counts = np.diff(firsts, append=len(order))
        turns = np.arange(counts.max(initial=1))[:, None]
        self._choices = np.sort(order[firsts + turns % counts], axis=1)
        self._layouts: dict[int, Layout] = {}

    def choose(self, loads: Array) -> tuple[Array, Layout]:
        """The rows of the replica whose holders have least to write. It adds to their `loads`."""
        writers = self._held[self._choices, 0]
        turn = int(loads[writers].sum(axis=1).argmin())
        chosen, spec = self._choices[turn], self._spec
        loads += np.bincount(writers[turn], self._sizes[chosen], len(loads))
        if turn not in self._layouts:
            boxes = self._held[chosen].tobytes()
            self._layouts[turn] = Layout(spec.dtype, spec.shape, spec.kind, boxes)
        return chosen, self._layouts[turn]


def _width(tensors: Sequence[HostTensor]) -> int:
    return max((len(t.spec.shape) for t in tensors if t.data is None), default=0)
