"""Stacking the tiers in front of a source."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from ..process.threads import shielded
from .file import CachedFile
from .ram import RamTier
from .source import Source, Tally

if TYPE_CHECKING:
    from .disk import DiskTier


class Tiers:
    """A RAM tier, and a disk tier behind it if there is a `disk_dir`."""

    def __init__(
        self, ram: RamTier, disk_dir: str | None, disk_max_bytes: int, identity: str
    ) -> None:
        self.ram = ram
        self.disk: DiskTier | None = None
        if disk_dir is not None and ram.block_size and disk_max_bytes:
            from . import disk  # Most programs never need it.

            self.disk = disk.DiskTier(
                disk_dir,
                identity=identity,
                block_size=ram.block_size,
                max_bytes=disk_max_bytes,
                tally=ram.tally,
                check_cancelled=ram.check_cancelled,
            )

    def through_disk(
        self, source: Source, name: Hashable, version: Hashable, size: int | None
    ) -> Source:
        """Without a version nothing goes to disk, where it would outlive the truth."""
        if self.disk is None or version is None:
            return source
        from .disk import DiskFile

        return DiskFile(self.disk, source, name, version, size)

    def through_both(
        self, source: Source, name: Hashable, version: Hashable, size: int | None
    ) -> CachedFile:
        below = self.through_disk(source, name, version, size)
        if below is source:
            below = _Missed(source, self.ram.tally)
        return CachedFile(self.ram, below, name, version, size)

    @shielded
    def invalidate(self, name: Hashable) -> None:
        if self.disk:  # First, or RAM could be refilled from it.
            self.disk.invalidate(name)
        self.ram.invalidate(name)


class _Missed:
    """A source whose every read is a miss."""

    def __init__(self, source: Source, tally: Tally) -> None:
        self._source, self._tally = source, tally

    def read(self, offset: int, out: memoryview) -> int:
        self._tally.misses += 1
        return self._source.read(offset, out)

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        self._tally.misses += 1
        return self._source.read_many(offset, buffers)

    def close(self) -> None:
        self._source.close()
