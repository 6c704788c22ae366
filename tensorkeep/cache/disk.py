"""The disk tier, which the processes of one user share.

A block is a file: a checksum, then the bytes. The checksum also covers the block's identity, so
whatever a crash, a bad disk or a stray copy leaves behind is simply a miss. Nothing is synced.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import shutil
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence

import xxhash

from ..process.threads import POLL_SECONDS, check_interrupt, shielded
from ..util.buffers import Rope
from .folder import Folder, folder_at, is_ours, root_in
from .source import Source, Tally, check_filled

_LARGEST_BLOCK = 1 << 20  # Bounds what an unaligned read must fetch and hold beyond its range.
_SMALLEST_CAP = 16 << 10  # Files take up whole pages, so a smaller one could not be kept to.
_CHECKSUM_BYTES = 16
_PATIENCE_SECONDS = 120.0  # A process that takes longer over a block may have been stopped.
_REST_SECONDS = 60.0
_log = logging.getLogger("tensorkeep.cache")


class DiskTier:
    """The blocks of one store, told from those of others in the folder by `identity`."""

    def __init__(
        self,
        disk_dir: str,
        *,
        identity: str,
        block_size: int,
        max_bytes: int,
        tally: Tally,
        check_cancelled: Callable[[], object] = check_interrupt,
    ) -> None:
        self.root, self._identity = root_in(disk_dir), identity
        self.block_size = min(block_size, _LARGEST_BLOCK, max_bytes // 4 or 1)
        self.max_bytes = max_bytes
        self.tally, self.check_cancelled = tally, check_cancelled
        self._resting_until = 0.0
        self._failures = itertools.count()

    def directory_of(self, name: Hashable) -> str:
        return os.path.join(self.root, _digest(self._identity, name))

    def invalidate(self, name: Hashable) -> None:
        if is_ours(self.root):
            shutil.rmtree(self.directory_of(name), ignore_errors=True)

    def folder(self) -> Folder | None:
        """None while the disk cannot be used."""
        if self.max_bytes >= _SMALLEST_CAP and time.monotonic() >= self._resting_until:
            try:
                return folder_at(self.root)
            except OSError as error:
                self.rest(error)
        return None

    def rest(self, error: OSError) -> None:
        """Do without the disk for a while. Only the first time is worth a warning."""
        self._resting_until = time.monotonic() + _REST_SECONDS
        _log.info("The disk cache in %s failed: %s", self.root, error)
        if next(self._failures) == 0:
            warnings.warn(
                f"The disk cache in {self.root} cannot be used ({error.strerror}), so reads go to "
                "the store. Make room there, or change cache.disk_dir or cache.disk_max_bytes.",
                RuntimeWarning,
                stacklevel=2,
            )


class DiskFile:
    """A source with the disk tier in front."""

    def __init__(
        self, tier: DiskTier, source: Source, name: Hashable, version: Hashable, size: int | None
    ) -> None:
        self.tier, self.source, self.size = tier, source, size
        self.stem = os.path.join(tier.directory_of(name), _digest(version, tier.block_size))

    def read(self, offset: int, out: memoryview) -> int:
        return self.read_many(offset, [out])

    @shielded
    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        folder = self.tier.folder()
        if folder is None:
            self.tier.tally.misses += 1
            return self.source.read_many(offset, buffers)
        step = self.tier.block_size
        wanted = offset + sum(map(len, buffers))
        start, stop = offset - offset % step, wanted + -wanted % step
        if self.size is not None:
            stop = min(stop, self.size)
        if offset >= min(wanted, stop):
            return 0
        # Whole blocks land in the caller's buffers; only the ragged ends need room of their own.
        before, after = bytearray(offset - start), bytearray(max(stop - wanted, 0))
        padded = Rope([memoryview(before), *buffers, memoryview(after)])
        end = _Transfer(self, folder, start, padded.cut(0, stop - start)).run()
        return max(min(end, wanted) - offset, 0)

    def close(self) -> None:
        self.source.close()


class _Transfer:
    """Fills buffers with whole blocks: from disk, by fetching, or by awaiting whoever fetches."""

    def __init__(self, file: DiskFile, folder: Folder, start: int, out: Rope) -> None:
        self._file, self._tier, self._folder = file, file.tier, folder
        self._start, self._out, self._step = start, out, file.tier.block_size
        self._end = start + len(out)  # Moves up if the file turns out to end sooner.
        self._missing = set(range(start, self._end, self._step))

    def run(self) -> int:
        """Returns the offset at which the data ends."""
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while self._load(self._pending()):
            pending = self._pending()
            try:
                mine = [at for at in pending if self._claim(at)]
                self._load(mine)  # Another reader may have stored them just before our claim.
                self._fetch(sorted(set(mine).intersection(self._pending())), keep=True)
            finally:
                for at in pending:
                    self._folder.release(self._lock_of(at), self)
            # Wait only after releasing our claims, or two readers could wait for each other.
            if (left := self._pending()) and not self._await(left[0], give_up):
                self._load(left)
                self._fetch(self._pending(), keep=False)
        return self._end

    def _pending(self) -> list[int]:
        return sorted(at for at in self._missing if at < self._end)

    def _views(self, at: int, size: int) -> list[memoryview]:
        return self._out.cut(at - self._start, at - self._start + size).buffers

    def _claim(self, at: int) -> bool:
        try:
            return self._folder.claim(self._lock_of(at), self)
        except OSError as error:  # A filesystem without locks.
            self._tier.rest(error)
            return True

    def _await(self, at: int, give_up: float) -> bool:
        pause = 0.002
        try:
            while not self._claim(at):
                if time.monotonic() > give_up:
                    return False
                self._tier.check_cancelled()
                time.sleep(pause)
                pause = min(pause * 2, POLL_SECONDS)
        finally:
            self._folder.release(self._lock_of(at), self)
        return True

    def _load(self, offsets: Iterable[int]) -> bool:
        """Take these blocks from the disk where it has them, and say whether any are missing."""
        for at in offsets:
            if at < self._end and (size := self._read_block(at)) is not None:
                self._tier.tally.disk_hits += 1
                self._finish(at, size)
        return bool(self._pending())

    def _fetch(self, offsets: list[int], *, keep: bool) -> None:
        """Fetch these blocks, with one request for each run of adjacent ones."""
        for _, run in itertools.groupby(enumerate(offsets), lambda p: p[1] - p[0] * self._step):
            blocks = [at for _, at in run]
            first, size = blocks[0], min(blocks[-1] + self._step, self._end) - blocks[0]
            if size <= 0:
                return
            filled = self._file.source.read_many(first, self._views(first, size))
            if self._file.size is not None:
                check_filled(first, filled, size)
            self._tier.tally.misses += len(blocks)
            for at in blocks:
                if at <= first + filled:
                    length = min(self._step, first + filled - at)
                    if keep and self._tier.folder() is self._folder:
                        self._write_block(at, self._views(at, length))
                    self._finish(at, length)

    def _finish(self, at: int, size: int) -> None:
        self._missing.remove(at)
        if size < self._step:
            self._end = min(self._end, at + size)

    def _read_block(self, at: int) -> int | None:
        """The size of the block, or None if the disk has no sound copy."""
        path, views = self._path_of(at), self._views(at, self._step)
        try:
            with open(path, "rb") as file:
                checksum = file.read(_CHECKSUM_BYTES)
                size = sum(file.readinto(view) for view in views)
                if checksum != self._checksum(at, self._views(at, size)):
                    _log.debug("%s is unfinished or damaged", path)
                    return None
        except OSError:
            return None
        _mark_used(path)
        short = self._file.size is not None and size < sum(map(len, views))
        return None if short else size

    def _write_block(self, at: int, views: list[memoryview]) -> None:
        path, size = self._path_of(at), _CHECKSUM_BYTES + sum(map(len, views))
        checksum = self._checksum(at, views)
        try:
            with self._folder.create(path, size, self._tier.max_bytes) as file:
                file.writelines([checksum, *views])
            _mark_used(path)
        except FileNotFoundError:  # The cache is being cleared.
            pass
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(path)
            self._tier.rest(error)

    def _checksum(self, at: int, views: list[memoryview]) -> bytes:
        digest = xxhash.xxh3_128(self._label_of(at))
        for view in views:
            digest.update(view)
        return digest.digest()

    def _path_of(self, at: int) -> str:
        return f"{self._file.stem}-{at}"

    def _label_of(self, at: int) -> bytes:
        return self._path_of(at)[len(self._tier.root) :].encode()

    def _lock_of(self, at: int) -> int:
        return 1 + (xxhash.xxh3_64_intdigest(self._label_of(at)) >> 2)


def _mark_used(path: str) -> None:
    """Mark a block as used, for eviction. The filesystem's own clock is too coarse for that."""
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _digest(*values: object) -> str:
    """A file name that gives away nothing, and that nobody can make collide with another."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
