"""The layer that caches blocks and versions, and forgets them when we write."""

import contextlib
import enum
import math
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ...cache import CacheConfig
from ...cache.expiring import ExpiringMap
from ...cache.file import CachedFile
from ...cache.ram import RamTier
from ...cache.source import Delivering, Source, Tally
from ...cache.tiers import Lookahead, Tiers
from ...process.threads import shielded
from ..errors import FileChangedError, PluginError, redact
from ..ops import WRITER_SLOTS, FilesystemOps, RandomAccessFileOps, Stat, Version
from ..parallel import check_cancelled
from . import offline
from .catalog import MOST_LISTED, Answer, Catalog, is_trusted, note_changes
from .intercept import Op, intercept

if TYPE_CHECKING:
    from ...cache.disk import DiskTier
    from ...cache.draft import Draft

_MOST_STATS = 4096
_ADOPTED_SECONDS = 60.0
_OPENS_WRITER = {"new_writable_file", "new_appendable_file"}
_APPENDS: dict[str, Callable[[Any], Sequence[memoryview]]] = {
    "append": lambda data: [data],
    "append_many": lambda buffers: buffers,
}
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
    """Ask the store itself. Reading a file this way also drops what is wrongly cached of it."""


class Tables(dict[Caching, Any]):
    """The complete table for each way of caching, and the disk tier that they share."""

    disk: "DiskTier | None" = None
    catalog = Catalog(None, "")
    max_staleness = 0.0

    def is_known_empty(self, prefix: str) -> bool:
        """Whether `max_staleness` lets us trust that no path begins with `prefix`."""
        seconds = self.max_staleness
        return bool(seconds and _may_trust.get()) and self.catalog.was_empty(prefix, seconds)


_may_trust = ContextVar("tensorkeep_may_trust", default=True)
_may_use_disk = ContextVar("tensorkeep_may_use_disk", default=True)


def asking_for_versions() -> contextlib.AbstractContextManager[None]:
    """In this block, `max_staleness` counts for nothing. Cached blocks are still used."""
    return _switched_off(_may_trust)


@contextlib.contextmanager
def reading_the_store() -> Iterator[None]:
    """In this block, `BULK` means `REFRESH`: for a check of the store's own copy."""
    with asking_for_versions(), _switched_off(_may_use_disk):
        yield


@contextlib.contextmanager
def _switched_off(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(False)
    try:
        yield
    finally:
        flag.reset(token)


def cached(
    ops: FilesystemOps,
    config: CacheConfig,
    *,
    identity: str = "",
    asker: str = "",
    tally: Tally | None = None,
) -> Tables:
    """`ops`, which has its defaults filled in, for each way of caching. All share one cache.

    `identity` tells this store's blocks from those of others on disk, and `asker` stands for its
    credentials.
    """
    if ops.capabilities.local:
        return Tables(dict.fromkeys(Caching, ops))
    layer = _Layer(ops, config, identity, asker, tally or Tally())
    base = layer.ops
    if not config.offline:
        base = replace(intercept(ops, layer.watch_writes), stat=layer.stat, list=layer.list)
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
    refresh = replace(bulk, stat=layer.ask, new_random_access_file=layer.open_afresh)
    if config.offline:
        refresh = replace(bulk, stat=partial(offline.stat_if_there, layer.stat))
    tables = Tables({Caching.BLOCKS: blocks, Caching.BULK: bulk, Caching.REFRESH: refresh})
    tables.disk, tables.catalog = layer.tiers.disk, layer.catalog
    tables.max_staleness = 0 if config.offline else config.max_staleness
    return tables


@dataclass(frozen=True, slots=True)
class _Writing:
    file: Any
    path: str
    began: int
    draft: "Draft | None"


# The stat caches of all stores with a `max_staleness`. A write invalidates them all, since two
# stores can reach one file: under a second scheme or prefix, or from before a reconfiguration.
_trusted: set["weakref.ref[ExpiringMap[Stat]]"] = set()


class _Layer:
    def __init__(
        self, ops: FilesystemOps, config: CacheConfig, identity: str, asker: str, tally: Tally
    ) -> None:
        self._tally, self._is_offline = tally, config.offline
        self._versioned = ops.capabilities.versioned_reads
        self._max_staleness = config.max_staleness if self._versioned and not config.offline else 0
        # Kept even when not trusted, since the size of a version never goes stale.
        self._stats: ExpiringMap[Stat] = ExpiringMap(_MOST_STATS)
        # The answers lately made a file's own on disk, which opening it again need not look at.
        self._adopted: ExpiringMap[Stat] = ExpiringMap(_MOST_STATS)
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
        self.tiers = Tiers(ram, disk_dir, config.disk_max_bytes, identity, adapts=config._adapts)
        self.catalog = Catalog(self.tiers.disk, asker)
        self.ops = offline.served_by(self.catalog, ops) if config.offline else ops
        """What the cache has behind it."""
        self._keeps_writes = config.cache_writes
        if config.cache_writes and config.disk_dir is None:
            warnings.warn("cache.cache_writes keeps nothing without cache.disk_dir", stacklevel=2)

    def stat(self, store: Any, path: str) -> Stat:
        if self._max_staleness and _may_trust.get():
            known = self._stats.get(path, self._max_staleness) or self._recall(path)
            if known and known.version is not None and not known.is_directory:
                return known
        return self.ask(store, path)

    @shielded
    def ask(self, store: Any, path: str) -> Stat:
        asked, stat = time.time_ns(), None
        try:
            stat = self._stats.refresh(path, partial(self.ops.stat, store, path))
        except FileNotFoundError:
            self._stats.discard([path])
            self._remember(path, Answer(asked, None))
            raise
        self._remember(path, Answer(asked, stat))
        return stat

    def list(self, store: Any, prefix: str, *, recursive: bool) -> Iterator[Any]:
        """The store's listing, which is remembered if it is read to its end."""
        listing = self.ops.list(store, prefix, recursive=recursive)
        if not (self._max_staleness or self.tiers.disk):
            yield from listing
            return
        asked, is_whole = time.time_ns(), True
        entries: dict[str, Stat] = {}
        for entry in listing:
            match entry:
                case str(path), Stat() as stat if len(entries) < MOST_LISTED:
                    entries[path] = stat
                case _:
                    is_whole = False
            yield entry
        if is_whole:
            self.catalog.remember_listing(prefix, recursive, asked, entries)
        if self._max_staleness:
            self._seed(prefix, asked, entries)

    def _remember(self, path: str, answer: Answer) -> None:
        if not self._is_offline:
            self.catalog.remember(path, answer)

    def _recall(self, path: str) -> Stat | None:
        """What any process on this host has lately learnt of `path`."""
        answer = self.catalog.recall(path)
        if not (answer and answer.stat and self.catalog.may_rely_on(answer)):
            return None
        self._seed(path, answer.asked, {path: answer.stat})
        return self._stats.get(path, self._max_staleness)

    def _seed(self, prefix: str, asked: int, stats: dict[str, Stat]) -> None:
        if is_trusted(prefix, asked, stats):
            self._stats.put(stats, (time.time_ns() - asked) / 1e9)
            if not is_trusted(prefix, asked, stats):  # One of our writes came in between.
                self._stats.discard(stats)

    def open_blocks(self, store: Any, path: str, *, version: Version | None) -> CachedFile:
        version, size = self._pin(store, path, version)
        # With no version to vouch for them, blocks go under a name that no other open can use.
        name = object() if version is None else path
        return self.tiers.through_both(self._open(store, path, version), name, version, size)

    def open_without_ram(self, store: Any, path: str, *, version: Version | None) -> Source:
        source = Lookahead(self._below_ram(store, path, version), self.tiers.ram.block_size)
        return Delivering(source, self._tally)

    def open_bulk(self, store: Any, path: str, *, version: Version | None) -> Source:
        if self.tiers.disk and not (_may_use_disk.get() or self._is_offline):
            return self.open_afresh(store, path, version=version)
        return Delivering(self._below_ram(store, path, version), self._tally)

    def _below_ram(self, store: Any, path: str, version: Version | None) -> Source:
        if self.tiers.disk is None:
            return self._open(store, path, version)
        version, size = self._pin(store, path, version)
        return self.tiers.through_disk(self._open(store, path, version), path, version, size)

    @shielded
    def open_afresh(self, store: Any, path: str, *, version: Version | None) -> Source:
        size = None if version is None else self._pin(store, path, version)[1]
        self._stats.discard([path])
        self.tiers.ram.invalidate(path)
        file = self._open(store, path, version)
        file.open()
        return Delivering(self.tiers.past_disk(file, path, version, size), self._tally)

    def _open(self, store: Any, path: str, version: Version | None) -> "PluginFile":
        file = PluginFile(self.ops, store, path, version, partial(self._doubt, path, version))
        # A trusted version may be served from the cache without a word to the store.
        if not (self._max_staleness or self._is_offline) or version is None:
            file.open()
        return file

    def _doubt(self, path: str, version: Version | None) -> None:
        """Have the next open ask, since a read has found `version` gone."""
        note_changes([path])
        self._stats.discard([path])
        answer = self.catalog.recall(path)
        if answer and answer.stat and answer.stat.version == version:
            self.catalog.forget_listings([path])
            self.tiers.invalidate(path)

    def _pin(
        self, store: Any, path: str, version: Version | None
    ) -> tuple[Version | None, int | None]:
        """The version to cache a file under, and its size if we have seen it."""
        if not self._versioned:
            return None, None
        known = self.stat(store, path) if version is None else self._stats.get(path, math.inf)
        is_other = version is not None and (known is None or known.version != version)
        # Without `max_staleness`, `known` was asked for, and so is the file's own answer already.
        may_be_listed = self._max_staleness and self.tiers.disk
        if is_other or (may_be_listed and self._adopted.get(path, _ADOPTED_SECONDS) is not known):
            answer = self.catalog.recall(path, adopt=not self._is_offline)
            if answer and is_other:
                known = answer.stat
            elif known and may_be_listed:
                self._adopted.put({path: known}, 0)
        if known is None or known.is_directory or known.version is None:
            return version, None
        if version not in (None, known.version):
            return version, None
        return known.version, known.size or None  # A store that cannot tell the size says 0.

    def watch_writes(self, slot: str, op: Op) -> Op:
        if slot == "write_file":
            return partial(self._write_file, op)
        if slot in _CHANGES:
            return partial(self._change, slot, op)
        if slot in _OPENS_WRITER:
            return partial(self._begin, op, slot == "new_writable_file")
        if slot in _APPENDS:
            return partial(self._append, op, _APPENDS[slot])
        if slot in _PUBLISHES:
            return partial(self._publish, op)
        if slot == "abort":
            return partial(self._abort, op)
        if slot in WRITER_SLOTS:
            return lambda writing, *args: op(writing.file, *args)
        return op

    def _draft(self, size: int | None = None) -> "Draft | None":
        return self.tiers.draft(size) if self._keeps_writes else None

    def _begin(self, op: Op, is_whole: bool, store: Any, path: str, **options: Any) -> _Writing:
        began, file = time.time_ns(), op(store, path, **options)
        return _Writing(file, path, began, self._draft() if is_whole else None)

    def _append(self, op: Op, listed: Callable[[Any], Any], writing: _Writing, data: Any) -> Any:
        result = op(writing.file, data)
        if writing.draft:
            writing.draft.append(listed(data))
        return result

    def _abort(self, op: Op, writing: _Writing) -> Any:
        if writing.draft:
            writing.draft.discard()
        return op(writing.file)

    def _keep(self, path: str, began: int, draft: "Draft", published: object) -> None:
        """Only the write's own reply names its version: a later `stat` could see a rival's.

        A reply with another size shows that a wrapper has changed the bytes on their way.
        """
        if (
            isinstance(published, Stat)
            and published.version is not None
            and published.size in (0, draft.size)
        ):
            draft.publish(path, published.version)
            # An answer without the file's time serves only offline, so it is dated long ago.
            asked = 0 if published.mtime_ns is None else began
            self.catalog.record(path, Answer(asked, replace(published, size=draft.size)))
        else:
            draft.discard()

    # A write that fails may still have taken effect, so the cache is invalidated either way.

    @shielded
    def _write_file(self, op: Op, store: Any, path: str, buffers: Any, **options: Any) -> Any:
        began, draft = time.time_ns(), self._draft(sum(map(len, buffers)))
        published = self._change("write_file", op, store, path, buffers, **options)
        if draft and published:
            draft.append(buffers)
            self._keep(path, began, draft, published)
        return published

    @shielded
    def _change(self, slot: str, op: Op, store: Any, *args: Any, **options: Any) -> Any:
        try:
            return op(store, *args, **options)
        finally:
            moves_trees = slot == "rename" and self.ops.capabilities.real_directories
            self._forget(_CHANGES[slot](*args), all_stats=moves_trees)

    @shielded
    def _publish(self, op: Op, writing: _Writing) -> Any:
        try:
            published = op(writing.file)
        finally:
            self._forget([writing.path])
        if writing.draft:
            self._keep(writing.path, writing.began, writing.draft, published)
        return published

    def _forget(self, paths: Sequence[str], *, all_stats: bool = False) -> None:
        note_changes(paths)
        self.catalog.forget_listings(paths)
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
