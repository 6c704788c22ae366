"""The blocks that are in RAM, and which of them goes next. The caller does the locking."""

import heapq
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

_BOOKKEEPING_BYTES = 512  # The least that a block is charged, so that tiny ones are bounded too.


@dataclass(slots=True)
class Block:
    data: bytes
    view: memoryview
    used: int


@dataclass(slots=True)
class File:
    """The blocks of one name by their index, all of one version."""

    version: Hashable
    born: float
    blocks: dict[int, Block] = field(default_factory=dict)
    at_least: int = 0
    at_most: float = float("inf")
    """What the blocks so far say about the file's size."""


class Resident:
    """Least recently used, with the ordering put off until something has to go.

    A hit only sets `block.used = next(ticks)`, so it needs no lock.
    """

    def __init__(self, block_size: int) -> None:
        self.files: dict[Hashable, File] = {}
        self.ticks = itertools.count()
        self._least_charge = min(block_size, _BOOKKEEPING_BYTES)
        self.clear()

    def clear(self) -> None:
        self.files.clear()
        self.bytes = self._count = 0
        # A heap of (used, name, index). An entry may be older than its block, or outlive it.
        self._queue: list[tuple[int, Hashable, int]] = []

    def charge(self, size: int) -> int:
        return max(size, self._least_charge)

    def find(self, name: Hashable, index: int) -> Block | None:
        file = self.files.get(name)
        return file.blocks.get(index) if file else None

    def add(self, name: Hashable, index: int, data: bytes) -> None:
        """Add a block to the file of `name`, which must exist."""
        block = self.files[name].blocks[index] = Block(data, memoryview(data), next(self.ticks))
        self.bytes += self.charge(len(data))
        self._count += 1
        heapq.heappush(self._queue, (block.used, name, index))
        if len(self._queue) > 2 * self._count + 64:
            self._queue = sorted(
                (block.used, name, index)
                for name, file in list(self.files.items())
                for index, block in file.blocks.items()
            )

    def drop(self, name: Hashable) -> None:
        if file := self.files.pop(name, None):
            self.bytes -= sum(self.charge(len(block.data)) for block in file.blocks.values())
            self._count -= len(file.blocks)

    def shrink_to(self, size: int) -> None:
        while self.bytes > size:
            queued, name, index = heapq.heappop(self._queue)
            if (block := self.find(name, index)) is None:
                continue
            if block.used != queued:
                heapq.heappush(self._queue, (block.used, name, index))
            elif len(self.files[name].blocks) == 1:
                self.drop(name)
            else:
                del self.files[name].blocks[index]
                self.bytes -= self.charge(len(block.data))
                self._count -= 1
