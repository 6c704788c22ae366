"""Deciding which bytes to read, into what, and in which requests. No I/O happens here."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import TypeAlias

import numpy as np
from msgspec import Struct

from ...filesystem.ops import Capabilities
from ...runtime.dtypes import RAGGED, Array, bytes_of, dtype_named
from ...runtime.table import Spec
from ..format.boxes import Box, boxes_of_range, ranges_of_box
from ..format.pieces import MIN_CHUNK_SIZE, Piece, Shard, decode_ragged
from .source import Fill

Found: TypeAlias = tuple[Fill, Piece, Box | None]
"""A piece that a fill needs, and the box that the piece holds, unless that is the whole tensor."""

_MIN_REQUEST_SIZE = 1 << 20
_SCRATCH_BUDGET = 64 << 20  # For all requests in flight together.
_MAX_GAP = 32 << 10  # Reading a hole this small is cheaper than another request.
_MAX_LOCAL_RUNS = 128  # Few enough that their memoryviews are gone before the next collection.


class Run(Struct, gc=False):
    """Whole chunks of a piece, read straight into `out`, or into scratch for `deliver`."""

    piece: Piece
    out: Array | memoryview | None = None
    """An array must be C-contiguous."""
    deliver: Callable[[memoryview], object] | None = None

    def buffer(self) -> memoryview:
        """Made late, since many long-lived memoryviews keep the garbage collector busy."""
        out = self.out
        return bytes_of(out) if isinstance(out, np.ndarray) else out or self.scratch()

    def scratch(self) -> memoryview:
        return np.empty(self.piece.size, np.uint8).data


class Request(Struct):
    """Runs that follow each other in one shard, and are read in one call."""

    shard: Shard
    offset: int
    size: int
    runs: list[Run]


class Planner:
    """Collects runs, and packs them into requests that suit a store."""

    def __init__(self, limits: Capabilities, total: int) -> None:
        share = max(total // limits.concurrency, _MIN_REQUEST_SIZE)
        self._request_size = min(limits.request_size, share)
        self._scratch_size = min(self._request_size, _SCRATCH_BUDGET // limits.concurrency)
        self._max_runs = _MAX_LOCAL_RUNS if limits.local else sys.maxsize
        self._limits = limits
        self._runs: list[Run] = []

    def add(self, found: Iterable[Found], specs: Sequence[Spec]) -> None:
        """Plan to read what each fill wants of its piece."""
        for fill, piece, box in found:
            out, spec = fill.out, specs[fill.tensor]
            # The destination, if stored bytes can go into it as they are.
            array = (
                out if type(out) is np.ndarray and out.dtype == dtype_named(spec.dtype) else None
            )
            if spec.dtype in RAGGED:
                deliver = partial(_deliver_ragged, fill, spec.dtype, box or Box.whole(spec.shape))
                self._runs.append(Run(piece, None, deliver))
            elif box or fill.start or array is None or not array.flags.c_contiguous:
                self._add_part(fill, spec, piece, box or Box.whole(spec.shape), array)
            elif piece.size > self._request_size:
                self._add_direct(piece, 0, bytes_of(array))
            elif piece.size:
                self._runs.append(Run(piece, array))

    def add_runs(self, runs: Iterable[Run]) -> None:
        """Plan runs that the caller has cut to size."""
        self._runs += runs

    def add_unused(self, piece: Piece) -> None:
        """Plan to verify bytes that nobody wants."""
        spans = _spans(0, piece.size, self._scratch_size, piece.chunk_size)
        self._runs += [Run(piece.cut(*span)) for span in spans]

    def _add_part(
        self, fill: Fill, spec: Spec, piece: Piece, box: Box, array: Array | None
    ) -> None:
        if (common := box.overlap(fill.box)) is None:
            return
        dtype, chunk = dtype_named(spec.dtype), piece.chunk_size
        width = dtype.itemsize
        gap = max(2 * chunk, MIN_CHUNK_SIZE) // width + 1
        ranges = [
            (a * width, b * width) for a, b in ranges_of_box(box.shape, common.within(box), gap)
        ]
        if array is not None and ranges[0][1] - ranges[0][0] == common.volume * width:
            target = common.within(fill.box).view(array)
            begin, end = ranges[0]
            first, last = begin + -begin % chunk, end if end == piece.size else end - end % chunk
            if target.flags.c_contiguous and first < last:
                # Only the chunks at the two ends, which stick out, need a copy.
                self._add_direct(piece, first, bytes_of(target)[first - begin : last - begin])
                ranges = [(a, b) for a, b in ((begin, first), (last, end)) if a < b]
        for begin, end in ranges:
            stop = min(end + -end % chunk, piece.size)
            for a, b in _spans(begin - begin % chunk, stop, self._scratch_size, chunk):
                deliver = partial(_deliver, fill, dtype, box, a // width)
                self._runs.append(Run(piece.cut(a, b), None, deliver))

    def _add_direct(self, piece: Piece, begin: int, out: memoryview) -> None:
        for a, b in _spans(begin, begin + len(out), self._request_size, piece.chunk_size):
            self._runs.append(Run(piece.cut(a, b), out[a - begin : b - begin]))

    def requests(self) -> list[Request]:
        by_shard: dict[Shard, list[Run]] = {}
        for shard, runs in groupby(self._runs, attrgetter("piece.shard")):
            by_shard.setdefault(shard, []).extend(runs)
        requests = [
            request
            for shard, runs in by_shard.items()
            for request in self._pack(shard, sorted(runs, key=attrgetter("piece.offset")))
        ]
        if not self._limits.local:  # A large request must not be the last to start.
            return sorted(requests, key=lambda request: -request.size)
        # Give each thread a stretch of its own, which the kernel can read ahead of.
        stretch = -(-len(requests) // self._limits.concurrency)
        return [request for at in range(stretch) for request in requests[at::stretch]]

    def _pack(self, shard: Shard, runs: Iterable[Run]) -> Iterator[Request]:
        packed: list[Run] = []
        begin = end = scratch = 0
        for run in runs:
            offset, size = run.piece.offset, run.piece.size
            gap = offset - end
            extra = gap if run.out is not None else gap + size
            if packed and not (
                0 <= gap <= _MAX_GAP
                and offset + size - begin <= self._request_size
                and scratch + extra <= self._scratch_size
                and len(packed) < self._max_runs
            ):
                yield Request(shard, begin, end - begin, packed)
                packed = []
            if not packed:
                begin, scratch = offset, extra - gap
            else:
                scratch += extra
                if gap:
                    packed.append(Run(Piece(-1, shard, end, gap, gap, b"")))
            packed.append(run)
            end = offset + size
        yield Request(shard, begin, end - begin, packed)


def _spans(begin: int, end: int, limit: int, chunk_size: int) -> list[tuple[int, int]]:
    step = max(limit - limit % chunk_size, chunk_size)
    return [(at, min(at + step, end)) for at in range(begin, end, step)]


def _deliver(
    fill: Fill, dtype: np.dtype[np.generic], box: Box, begin: int, data: memoryview
) -> None:
    """Hand `fill` the elements of `box` from `begin` on."""
    values = np.frombuffer(data, np.uint8).view(dtype)
    for part in boxes_of_range(box.shape, begin, begin + len(values)):
        start = tuple(a + b for a, b in zip(box.start, part.start, strict=True))
        fill.put(Box(start, part.shape), values[: part.volume].reshape(part.shape))
        values = values[part.volume :]


def _deliver_ragged(fill: Fill, dtype: str, box: Box, data: memoryview) -> None:
    fill.put(box, decode_ragged(data, dtype, box.volume).reshape(box.shape))
