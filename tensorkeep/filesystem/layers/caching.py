"""The layer that caches blocks and versions, and forgets them when we write."""

import enum
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...cache import CacheConfig
from ...cache.expiring import ExpiringMap
from ...cache.file import CachedFile
from ...cache.ram import RamTier
from ...cache.source import Source, Tally
from ...cache.tiers import Lookahead, Tiers
from ...process.threads import shielded
from ..errors import FileChangedError, PluginError, redact
from ..ops import WRITER_SLOTS, FilesystemOps, RandomAccessFileOps, Stat, Version
from ..parallel import check_cancelled
from .intercept import Op, intercept

_MOST_STATS = 4096
_OPENS_WRITER = {"new_writable_file", "new_appendable_file"}
_PUBLISHES = {"commit", "flush", "sync"}
# The paths that each op changes, from its arguments after the store.
_CHANGES: dict[str, Callable[..., Sequence[str]]] = {
    "delete": lambda path: [path],
    "delete_many": lambda paths: paths,
    "write_file": lambda path, buffers: [path],
    "create_dir": lambda path: [path, path + "/"],
    "delete_dir": lambda path: [path, path + "/"],
    "copy": lambda source, target: [target],
    "rename": lambda source, target: [source, target],
}


class Caching(enum.Enum):
    """How a `stat` or a read may use the caches."""

    BLOCKS = enum.auto()
    """Every tier, with read-ahead: for small or repeated reads."""
    BULK = enum.auto()
    """Bytes that are read once. They use the disk tier, if there is one, and leave RAM alone."""
    REFRESH = enum.auto()
    """Ask the store itself. Opening a file this way also drops what is cached of it."""


def cached(
    ops: FilesystemOps, config: CacheConfig, *, identity: str = "", tally: Tally | None = None
) -> dict[Caching, FilesystemOps]:
    """`ops`, which has its defaults filled in, for each way of caching. All share one cache.

    `identity` tells this store's blocks from those of others on disk.
    """
    if ops.capabilities.local:
        return dict.fromkeys(Caching, ops)
    layer = _Layer(ops, config, identity, tally or Tally())
    base = replace(intercept(ops, layer.watch_writes), stat=layer.stat)
    any_source = RandomAccessFileOps(
        read=lambda file, offset, out: file.read(offset, out),
        read_many=lambda file, offset, buffers: file.read_many(offset, buffers),
        close=lambda file: file.close(),
    )
    bulk = replace(base, new_random_access_file=layer.open_bulk, random_access_file=any_source)
    blocks = replace(
        base,
        new_random_access_file=layer.open_blocks,
        random_access_file=replace(any_source, read=CachedFile.read),
    )
    if not layer.tiers.ram.enabled:
        blocks = replace(bulk, new_random_access_file=layer.open_without_ram)
    return {
        Caching.BLOCKS: blocks,
        Caching.BULK: bulk,
        Caching.REFRESH: replace(base, stat=layer.ask, new_random_access_file=layer.open_afresh),
    }


@dataclass(frozen=True, slots=True)
class _Writing:
    file: Any
    path: str


# The stat caches of all stores with a `max_staleness`. A write invalidates them all, since two
# stores can reach one file: under a second scheme or prefix, or from before a reconfiguration.
_trusted: set["weakref.ref[ExpiringMap[Stat]]"] = set()


class _Layer:
    def __init__(
        self, ops: FilesystemOps, config: CacheConfig, identity: str, tally: Tally
    ) -> None:
        self._ops = ops
        self._versioned = ops.capabilities.versioned_reads
        self._max_staleness = config.max_staleness if self._versioned else 0
        # Kept even when not trusted, since the size of a version never goes stale.
        self._stats: ExpiringMap[Stat] = ExpiringMap(_MOST_STATS)
        if self._max_staleness:
            _trusted.add(weakref.ref(self._stats, _trusted.discard))
        ram = RamTier(
            block_size=config.block_size,
            max_bytes=config.max_bytes,
            concurrency=ops.capabilities.concurrency,
            tally=tally,
            check_cancelled=check_cancelled,
        )
        disk_dir = config.disk_dir if self._versioned else None
        self.tiers = Tiers(ram, disk_dir, config.disk_max_bytes, identity)

    def stat(self, store: Any, path: str) -> Stat:
        if self._max_staleness:
            known = self._stats.get(path, self._max_staleness)
            if known and known.version is not None and not known.is_directory:
                return known
        return self.ask(store, path)

    @shielded
    def ask(self, store: Any, path: str) -> Stat:
        try:
            return self._stats.refresh(path, partial(self._ops.stat, store, path))
        except FileNotFoundError:
            self._stats.discard([path])
            raise

    def open_blocks(self, store: Any, path: str, *, version: Version | None) -> CachedFile:
        version, size = self._pin(store, path, version)
        # With no version to vouch for them, blocks go under a name that no other open can use.
        name = object() if version is None else path
        return self.tiers.through_both(self._open(store, path, version), name, version, size)

    def open_without_ram(self, store: Any, path: str, *, version: Version | None) -> Source:
        return Lookahead(self.open_bulk(store, path, version=version), self.tiers.ram.block_size)

    def open_bulk(self, store: Any, path: str, *, version: Version | None) -> Source:
        if self.tiers.disk is None:
            return self._open(store, path, version)
        version, size = self._pin(store, path, version)
        return self.tiers.through_disk(self._open(store, path, version), path, version, size)

    @shielded
    def open_afresh(self, store: Any, path: str, *, version: Version | None) -> Any:
        self._stats.discard([path])
        self.tiers.invalidate(path)
        return self._ops.new_random_access_file(store, path, version=version)

    def _open(self, store: Any, path: str, version: Version | None) -> Source:
        file = PluginFile(self._ops, store, path, version, partial(self._stats.discard, [path]))
        # A trusted version may be served from the cache without a word to the store.
        if not self._max_staleness or version is None:
            file.open()
        return file

    def _pin(
        self, store: Any, path: str, version: Version | None
    ) -> tuple[Version | None, int | None]:
        """The version to cache a file under, and its size if we have seen it."""
        if not self._versioned:
            return None, None
        known = self.stat(store, path) if version is None else self._stats.get(path, math.inf)
        if known is None or known.is_directory or known.version is None:
            return version, None
        if version not in (None, known.version):
            return version, None
        return known.version, known.size or None  # A store that cannot tell the size says 0.

    def watch_writes(self, slot: str, op: Op) -> Op:
        if slot in _CHANGES:
            return partial(self._change, slot, op)
        if slot in _OPENS_WRITER:
            return lambda store, path, **options: _Writing(op(store, path, **options), path)
        if slot in _PUBLISHES:
            return partial(self._publish, op)
        if slot in WRITER_SLOTS:
            return lambda writing, *args: op(writing.file, *args)
        return op

    # A write that fails may still have taken effect, so the cache is invalidated either way.

    @shielded
    def _change(self, slot: str, op: Op, store: Any, *args: Any, **options: Any) -> Any:
        try:
            return op(store, *args, **options)
        finally:
            moves_trees = slot == "rename" and self._ops.capabilities.real_directories
            self._forget(_CHANGES[slot](*args), all_stats=moves_trees)

    @shielded
    def _publish(self, op: Op, writing: _Writing) -> Any:
        try:
            return op(writing.file)
        finally:
            self._forget([writing.path])

    def _forget(self, paths: Sequence[str], *, all_stats: bool = False) -> None:
        others: Iterable[ExpiringMap[Stat] | None] = (ref() for ref in _trusted.copy())
        for stats in {self._stats, *filter(None, others)}:
            if all_stats:
                stats.clear()
            else:
                stats.discard(paths)
        for path in paths:
            self.tiers.invalidate(path)


class PluginFile:
    """A plugin's open file, as the source that the cache's tiers read from.

    It opens when first needed, and stays open until the last read-ahead has ended.
    """

    def __init__(
        self,
        ops: FilesystemOps,
        store: Any,
        path: str,
        version: Version | None,
        on_stale: Callable[[], None],
    ) -> None:
        self._new = lambda: ops.new_random_access_file(store, path, version=version)
        self._ops: Any = ops.random_access_file
        self._path, self._on_stale = path, on_stale
        self._lock = threading.Lock()
        self._files: list[Any] = []  # One, unless threads raced to open it.
        self._reads, self._closed = 0, False

    def open(self) -> Any:
        if not self._files:
            self._files.append(self._call(self._new))
        return self._files[0]

    def read(self, offset: int, out: memoryview) -> int:
        return self._read(self._ops.read, offset, out, len(out))

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        return self._read(self._ops.read_many, offset, buffers, sum(map(len, buffers)))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            finished, self._files = ([], self._files) if self._reads else (self._files, [])
        for file in finished:
            self._ops.close(file)

    def _read(self, op: Op, offset: int, out: object, size: int) -> int:
        with self._lock:
            if self._closed:
                raise CancelledError
            self._reads += 1
        try:
            filled = self._call(op, self.open(), offset, out)
        finally:
            with self._lock:
                self._reads -= 1
            if self._closed:
                self.close()
        if isinstance(filled, int) and 0 <= filled <= size:
            return filled
        raise PluginError(
            f"A plugin's read must return the number of bytes filled, 0 to {size}, but returned "
            f"{filled!r:.40} for {redact(self._path)}."
        )

    def _call(self, op: Op, *args: Any) -> Any:
        try:
            return op(*args)
        except (FileChangedError, FileNotFoundError):
            self._on_stale()  # So that opening the file again works at once.
            raise
