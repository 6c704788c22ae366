"""Copying a save's tensors, so that their owner may change them while the copy is stored."""

import math
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from ...filesystem import run_parallel
from ...process.cores import usable_cores
from ...runtime.dtypes import RAGGED, Array, dtype_named, item_size
from ...runtime.table import Block, HostTensor, Readable
from ..format.boxes import Box, boxes_of_range
from .payloads import Contents, StableArray, gather

_Copy: TypeAlias = tuple[Readable, Box | None, Array]
"""Values, the box of them to take unless it is the whole, and where they go."""

_ALIGNMENT = 64
_JOB_SIZE = 16 << 20
_MAX_THREADS = 8  # Past this, memory bandwidth is the limit.


class SnapshotBuffer:
    """Memory for one snapshot at a time. Touching fresh pages costs more than the copy itself."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)

    def take(self, contents: Contents) -> Contents:
        """A copy of `contents`, valid until the next one. Its trees share nothing mutable."""
        self._reserve(sum(map(_room_for, contents.tensors)))
        plan = _Plan(self._memory)
        tensors = list(map(plan.add, contents.tensors))
        run_parallel(_copy, plan.jobs, workers=min(usable_cores(), _MAX_THREADS))
        return replace(contents, tensors=tensors)

    def release(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def _reserve(self, size: int) -> None:
        if not size <= len(self._memory) <= 2 * size + _JOB_SIZE:
            self.release()  # First, so that two are never held.
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            self._memory = memory[-memory.ctypes.data % _ALIGNMENT :]


class _Plan:
    """Gives each tensor its place, and divides the copying into jobs of about one size."""

    def __init__(self, memory: Array) -> None:
        self.jobs: list[list[_Copy]] = []
        self._memory = memory
        self._used = self._room_in_job = 0

    def add(self, tensor: HostTensor) -> HostTensor:
        dtype = tensor.spec.dtype
        if tensor.data is not None:
            return replace(tensor, data=self._place(tensor.data, dtype))
        blocks: list[Block] = [replace(b, data=self._place(b.data, dtype)) for b in tensor.blocks]
        return replace(tensor, blocks=blocks)

    def _place(self, data: Readable, dtype: str) -> Array:
        shape = tuple(data.shape)
        if dtype in RAGGED:  # Its strings cannot change, so copying the references is enough.
            return np.array(data[Box.whole(shape).slices], dtype_named(dtype))
        out: Array = StableArray(shape, dtype_named(dtype), self._memory, self._used)
        self._used += _aligned(out.nbytes)
        if out.nbytes > _JOB_SIZE:
            step = max(_JOB_SIZE // out.itemsize, 1)
            for begin in range(0, out.size, step):
                for box in boxes_of_range(shape, begin, min(begin + step, out.size)):
                    self._schedule(data, box, box.view(out))
        elif out.nbytes:
            self._schedule(data, None, out)
        return out

    def _schedule(self, data: Readable, box: Box | None, out: Array) -> None:
        if out.nbytes > self._room_in_job:
            self.jobs.append([])
            self._room_in_job = _JOB_SIZE
        self.jobs[-1].append((data, box, out))
        self._room_in_job -= out.nbytes


def _copy(job: list[_Copy]) -> None:
    for data, box, out in job:
        if box is None and type(data) is np.ndarray and data.flags.c_contiguous:
            out[...] = data
        else:
            gather(data, box or Box.whole(out.shape), out)


def _room_for(tensor: HostTensor) -> int:
    if tensor.spec.dtype in RAGGED:
        return 0
    width = item_size(tensor.spec.dtype)
    if tensor.data is not None:
        return _aligned(math.prod(tensor.spec.shape) * width)
    return sum(_aligned(math.prod(block.data.shape) * width) for block in tensor.blocks)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
