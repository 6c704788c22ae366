"""The block cache on its own, over any function that fetches bytes."""

import operator
import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from numbers import Real

from ..util.buffers import filled_bytes
from ..util.units import parse_duration, parse_size
from .config import CacheConfig, parse_argument
from .file import CachedFile
from .ram import RamTier
from .source import Tally
from .tiers import Tiers


class BlockCache:
    """Caches what `fetcher(name, offset, out, *, version)` puts in `out`. Thread- and fork-safe.

    The fetcher returns the bytes filled: short only at the end of the file, and 0 past it. It is
    asked for aligned blocks, from up to `concurrency` threads beside those of the callers. Unless
    `max_bytes` holds at least one block, each read is one call of it.

    `max_age` expires a file's blocks, for fetchers that have no versions. With `disk_dir`, blocks
    that have a version are shared with every `BlockCache` of this user that names the same folder,
    so a name must mean the same file to all of them.
    """

    def __init__(
        self,
        fetcher: Callable[..., int],
        *,
        block_size: int | str = "1MiB",
        max_bytes: int | str = "256MiB",
        max_age: float | str | None = None,
        concurrency: int = 16,
        disk_dir: str | os.PathLike[str] | None = None,
        disk_max_bytes: int | str = "20GiB",
    ) -> None:
        if not callable(fetcher):
            raise TypeError(f"The fetcher must be callable, not {type(fetcher).__name__}")
        if operator.index(concurrency) < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency}")
        disk = CacheConfig(disk_dir=disk_dir, disk_max_bytes=disk_max_bytes)
        self._fetcher = fetcher
        self._tally = Tally()
        ram = RamTier(
            block_size=parse_argument("block_size", block_size, parse_size),
            max_bytes=parse_argument("max_bytes", max_bytes, parse_size),
            max_age=parse_argument("max_age", max_age or 0, parse_duration),
            concurrency=concurrency,
            tally=self._tally,
        )
        self._tiers = Tiers(ram, disk.disk_dir, disk.disk_max_bytes, identity="")
        self._files, self._ticks = ram.resident.files, ram.resident.ticks
        self._block_size = ram.block_size or 1
        self._quick_size = 0 if ram.max_age else ram.block_size

    def read(self, name: str, offset: int, size: int, *, version: Hashable = None) -> bytes:
        """Up to `size` bytes from `offset`: short at the end of the file, and empty past it.

        Once a block of a new version has been fetched, those of the old one are dropped.
        """
        start = offset % self._block_size
        stop = start + size
        if start < stop <= self._quick_size:
            try:
                resident = self._files[name]
                if resident.version == version:
                    block = resident.blocks[offset // self._block_size]
                    block.used = next(self._ticks)
                    self._tally.hits += 1
                    return block.data[start:stop]
            except KeyError:
                pass
        if offset < 0 or size < 0:
            raise ValueError(f"Cannot read {size} bytes at {offset} of {name!r}: both must be >= 0")
        file = self.open(name, version=version)
        if file.bypasses(size):
            return filled_bytes(size, partial(file.read, offset))
        return b"".join(file.parts(offset, size))

    def open(self, name: str, *, version: Hashable = None, size: int | None = None) -> CachedFile:
        """A handle whose `read(offset, out)` fills a memoryview, and reads ahead when sequential.

        It needs no closing. Give the file's `size`, if known, to spare fetches past its end.
        """
        if self._tiers.disk and not _is_plain(version):
            raise TypeError(
                "With disk_dir, a version must mean the same to other processes: use text, bytes, "
                f"a number or a tuple of them, not the {type(version).__name__} given for {name!r}"
            )
        source = _Fetching(self._fetcher, name, version)
        return self._tiers.through_both(source, name, version, size)

    def invalidate(self, name: str) -> None:
        """Forget one file, in RAM and on disk."""
        self._tiers.invalidate(name)

    def clear(self) -> None:
        """Forget all that is in RAM."""
        self._tiers.ram.clear()

    def stats(self) -> dict[str, int]:
        """`hits`, `disk_hits` among them, `misses`, and RAM `bytes`, resident or in flight."""
        tally = self._tally
        return {
            "hits": tally.hits + tally.disk_hits,
            "disk_hits": tally.disk_hits,
            "misses": tally.misses,
            "bytes": self._tiers.ram.used_bytes(),
        }


def _is_plain(version: Hashable) -> bool:
    if isinstance(version, tuple):
        return all(map(_is_plain, version))
    return isinstance(version, str | bytes | Real | None)


class _Fetching:
    """A fetcher, as the source of one file."""

    def __init__(self, fetcher: Callable[..., int], name: str, version: Hashable) -> None:
        self._fetcher, self._name, self._version = fetcher, name, version

    def read(self, offset: int, out: memoryview) -> int:
        filled = self._fetcher(self._name, offset, out, version=self._version)
        if not hasattr(filled, "__index__") or not 0 <= filled <= len(out):
            raise ValueError(
                f"The fetcher must return the number of bytes filled, 0 to {len(out)}, but "
                f"returned {filled!r:.40} for {self._name!r}"
            )
        return int(filled)

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        total = 0
        for buffer in filter(None, buffers):
            total += (filled := self.read(offset + total, buffer))
            if filled < len(buffer):
                break
        return total

    def close(self) -> None:
        pass
