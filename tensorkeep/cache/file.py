"""One open file over the RAM tier: reads become blocks, and sequential ones run ahead."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from ..util.buffers import Rope, filled_bytes, scatter
from .ram import Flight, RamTier
from .source import Source, check_filled

_GROWTH = 2  # Bytes fetched ahead for each byte read in sequence, which bounds the waste.
_SHARE = 3  # All read-ahead keeps to this part of the cap, so that it is not evicted unread.


class CachedFile:
    """A source with the RAM tier in front. `size`, where known, spares fetches past the end."""

    def __init__(
        self, tier: RamTier, source: Source, name: Hashable, version: Hashable, size: int | None
    ) -> None:
        self._tier, self.source = tier, source
        self._name, self._version, self._size = name, version, size
        self._end = sys.maxsize if size is None else size
        self._files, self._ticks = tier.resident.files, tier.resident.ticks
        self._tally = tier.tally
        self._block_size = tier.block_size or 1
        self._quick_size = 0 if tier.max_age else tier.block_size
        # Threads may race on these three, which only steer the read-ahead.
        self._expected: int | None = None
        self._streak = 0
        self._horizon = 0

    def read(self, offset: int, out: memoryview) -> int:
        """Fill `out` from `offset`, and return the count: short only at the end of the file."""
        size = len(out)
        if offset == self._expected or self._streak:
            self._read_ahead(offset, size)
        self._expected = offset + size
        start = offset % self._block_size
        if start + size <= self._quick_size:
            try:
                file = self._files[self._name]
                if file.version == self._version:
                    block = file.blocks[offset // self._block_size]
                    out[:] = block.view[start : start + size]
                    block.used = next(self._ticks)
                    self._tally.hits += 1
                    return size
            except (KeyError, ValueError):  # Not resident, or the file ends first.
                pass
        if offset < 0:
            raise ValueError(f"Cannot read {self._name!r} at a negative offset")
        return self.source.read(offset, out) if self.bypasses(size) else self._copy(offset, [out])

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        if len(buffers) == 1:
            return self.read(offset, buffers[0])
        if self.bypasses(sum(map(len, buffers))):
            return self.source.read_many(offset, buffers)
        return self._copy(offset, buffers)

    def close(self) -> None:
        self._tier.streams.discard(self)
        self.source.close()

    def bypasses(self, size: int) -> bool:
        """Whether a read of `size` bytes goes to the source as it is."""
        return size > 0 and (not self._tier.enabled or size > self._tier.max_bytes)

    def parts(self, offset: int, size: int) -> Iterator[memoryview]:
        """The bytes of a range, block by block, with the blocks to come being fetched meanwhile."""
        tier, step = self._tier, self._block_size
        end = min(offset + size, self._end)
        if offset >= end:
            return
        reach = min(tier.concurrency, tier.max_bytes // step) * step
        started: dict[int, Flight] = {}
        following = 0
        for at in range(offset - offset % step, end, step):
            flight = self._flight(at)
            if (block := tier.peek(flight.key)) is None:
                following = max(following, at + step)
                following = self._start(following, min(end, at + reach), started)
                block = tier.result(started.pop(at)) if at in started else tier.get(flight)
            elif started.pop(at, None) is None:
                self._tally.hits += 1
            yield memoryview(block)[max(offset - at, 0) : end - at]
            if len(block) < step:
                return

    def _copy(self, offset: int, buffers: Sequence[memoryview]) -> int:
        out, filled = Rope(buffers), 0
        for part in self.parts(offset, len(out)):
            scatter(part, out.cut(filled, filled + len(part)).buffers)
            filled += len(part)
        return filled

    def _read_ahead(self, offset: int, size: int) -> None:
        tier, step = self._tier, self._block_size
        if offset != self._expected or self.bypasses(size):
            if self._horizon:
                tier.streams.discard(self)
            self._streak = self._horizon = 0
            return
        self._streak += size
        share = tier.max_bytes // _SHARE // (len(tier.streams) or 1)
        lead = min(self._streak * _GROWTH, tier.concurrency * step, share) if size <= share else 0
        target = min(offset + size + lead, self._end)
        first = max(self._horizon, offset - offset % step + step)
        if first < target:
            tier.streams.add(self)
            self._horizon = self._start(first, target, {})

    def _start(self, at: int, end: int, started: dict[int, Flight]) -> int:
        """Begin fetching the blocks from `at` to `end`, and return how far there was room."""
        while at < end:
            flight = self._flight(at)
            found = self._tier.peek(flight.key) or self._tier.start(flight)
            if found is None:
                break
            if found is flight:
                started[at] = flight
            at += self._block_size
        return at

    def _flight(self, at: int) -> Flight:
        size = min(self._block_size, self._end - at)
        key = (self._name, self._version, at // self._block_size)
        return Flight(key, size, partial(self._fetch, at, size))

    def _fetch(self, at: int, size: int) -> bytes:
        block = filled_bytes(size, partial(self.source.read, at))
        if self._size is not None:
            check_filled(at, len(block), size)
        return block
