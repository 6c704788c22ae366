"""Writing payloads into shards, in parallel, and hashing them on the way."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate

from ..filesystem import Capabilities, FileChangedError, Version, run_parallel
from ..filesystem.handles import Writer
from ..filesystem.location import Location
from ..filesystem.store import Caching
from . import header
from .courtesy import in_background, workers_for
from .payloads import WINDOW_SIZE, Payload, aligned
from .pieces import Piece, Shard, all_digests, digest
from .progress import Meter

_MAX_REQUESTS_PER_SHARD = 16
_MAX_STAGING_SHARDS = 16
_MAX_TENSORS_PER_SHARD = 100_000  # Keeps a header far below its limit.
_log = logging.getLogger("tensorkeep.checkpoint")


def plan_shards(payloads: Sequence[Payload], limits: Capabilities) -> list[list[Payload]]:
    """Group whole payloads, in order, into enough shards to keep every connection busy."""
    share = sum([payload.size for payload in payloads]) // (2 * limits.concurrency)
    target = min(max(share, limits.request_size), _MAX_REQUESTS_PER_SHARD * limits.request_size)
    shards: list[list[Payload]] = [[]]
    size = 0
    for payload in payloads:
        if size + payload.size > target or len(shards[-1]) == _MAX_TENSORS_PER_SHARD:
            shards.append([])
            size = 0
        shards[-1].append(payload)
        size += payload.size
    return [aligned(shard) for shard in shards if shard]


class ShardWriter:
    """The shards that one writer adds to a directory in one attempt."""

    def __init__(self, directory: Location, stem: str, *, pooled: bool = False) -> None:
        self._directory = directory
        self._stem = stem
        self._pooled = pooled
        self._begun: list[str] = []
        self._staging = threading.BoundedSemaphore(_MAX_STAGING_SHARDS)

    def write(self, payloads: Sequence[Payload], meter: Meter | None = None) -> list[Piece]:
        """Store the payloads durably, or else raise and leave nothing behind."""
        limits = self._directory.capabilities
        groups = plan_shards(payloads, limits)
        jobs = [(sum([p.size for p in group]), n, group) for n, group in enumerate(groups)]
        if meter:
            meter.expect(sum(size for size, _, _ in jobs))
        jobs.sort(key=lambda job: -job[0])  # The largest first, or it would be the last to end.
        try:
            written = run_parallel(
                lambda job: self._write_shard(
                    f"{self._stem}-{job[1]:05}.safetensors", job[2], meter
                ),
                jobs,
                workers=workers_for(limits),
            )
        except BaseException:
            self.discard()
            raise
        return [piece for pieces in written for piece in pieces]

    def discard(self) -> None:
        """Delete the shards. The caller knows that no manifest names them, or ever will."""
        names, self._begun = self._begun, []
        delete_quietly(self._directory, names)

    def _write_shard(self, name: str, payloads: list[Payload], meter: Meter | None) -> list[Piece]:
        sizes = [payload.size for payload in payloads]
        entries = header.encode_entries(
            [p.name for p in payloads], [p.spec for p in payloads], sizes
        )
        head = header.encode({header.SHARD_KEY: self._stem}, entries)
        is_staged = any(payload.view is None for payload in payloads)
        self._begun.append(name)
        with self._staging if is_staged else contextlib.nullcontext():
            digests = write_payloads(self._directory / name, head, payloads, meter)
        shard = Shard(name, len(head) + sum(sizes), len(head), digest(head), self._pooled)
        offsets = accumulate(sizes, initial=len(head))
        return [
            Piece(payload.tensor, shard, offset, payload.size, payload.chunk_size, hashed)
            for payload, offset, hashed in zip(payloads, offsets, digests, strict=False)
        ]


def write_payloads(
    location: Location,
    head: bytes,
    payloads: list[Payload],
    meter: Meter | None,
    *,
    expected: list[bytes] | None = None,
    if_absent: bool = False,
    if_version: Version | None = None,
) -> list[bytes]:
    """Write one file, and return each payload's digests, which must equal any `expected`.

    The user's memory is hashed before and after it is sent: a tensor that another thread changed
    in between would make a checkpoint that cannot be loaded.
    """
    views = [payload.view for payload in payloads if payload.view is not None]
    twice = not in_background.get()
    # A file that is published by this write has to be checked before its commit.
    if location.store.plugin.write_file and len(views) == len(payloads) and expected is None:
        chunk_sizes = [payload.chunk_size for payload in payloads]
        digests = all_digests(views, chunk_sizes)
        location.write([memoryview(head), *filter(len, views)], if_absent=if_absent)
        if twice:
            _confirm(payloads, digests, all_digests(views, chunk_sizes))
        if meter:
            meter.advance(sum(map(len, views)))
        return digests

    attempts = 0

    def attempt() -> list[bytes]:
        nonlocal attempts
        attempts += 1
        writer = location.create(if_absent=if_absent, if_version=if_version)
        with _Tally(meter) as tally, writer:
            writer.append(memoryview(head))
            if expected is None:
                return _stream_and_hash(writer, payloads, tally, twice=twice)
            _confirm(payloads, expected, _stream_and_hash(writer, payloads, tally, twice=False))
            return expected

    try:
        return location.store.retry.run(attempt)
    except (FileExistsError, FileChangedError):
        # After a lost reply it may be our own, which its header, with every checksum, would show.
        if attempts > 1 and expected is not None and begins_with(location, memoryview(head)):
            return expected
        raise


def _stream_and_hash(
    writer: Writer, payloads: list[Payload], tally: "_Tally", *, twice: bool
) -> list[bytes]:
    """Hash each batch just as it is written, while it is in the processor's cache."""
    digests: list[bytes] = []

    def send(batch: list[Payload], buffers: list[memoryview]) -> list[bytes]:
        chunk_sizes = [payload.chunk_size for payload in batch]
        is_exposed = twice and batch[0].view is not None
        before = all_digests(buffers, chunk_sizes) if is_exposed else None
        writer.append_many(list(filter(len, buffers)))
        after = all_digests(buffers, chunk_sizes)
        _confirm(batch, before or after, after)
        tally.advance(sum(map(len, buffers)))
        return after

    for batch in _batches(payloads):
        views = [payload.view for payload in batch if payload.view is not None]
        if views and batch[0].size <= WINDOW_SIZE:
            digests += send(batch, views)
        else:
            digests.append(b"".join([send(batch, [window])[0] for window in batch[0].windows()]))
    return digests


def _batches(payloads: list[Payload]) -> Iterator[list[Payload]]:
    """Small payloads that need no staging go together. Any other goes alone."""
    batch: list[Payload] = []
    room = 0
    for payload in payloads:
        size = payload.size if payload.view is not None else WINDOW_SIZE + 1
        if size > room:
            if batch:
                yield batch
            batch, room = [], WINDOW_SIZE
        batch.append(payload)
        room -= size
    if batch:
        yield batch


def _confirm(payloads: list[Payload], before: list[bytes], after: list[bytes]) -> None:
    if before != after:
        name = next(p.name for p, a, b in zip(payloads, before, after, strict=True) if a != b)
        raise RuntimeError(
            f"{name!r} changed while it was being saved, so nothing was committed; pause whatever "
            "changes it, or use save_async, which takes a snapshot"
        )


class _Tally:
    """Takes the bytes of a failed attempt off the meter again."""

    def __init__(self, meter: Meter | None) -> None:
        self._meter, self._size = meter, 0

    def advance(self, size: int) -> None:
        if self._meter:
            self._size += size
            self._meter.advance(size)

    def __enter__(self) -> "_Tally":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind and self._size:
            self.advance(-self._size)


def begins_with(location: Location, start: memoryview) -> bool:
    """Whether the store, asked past every cache, has a file here with these first bytes."""
    stored = bytearray(len(start))
    try:
        with location.open(location.find(Caching.REFRESH), Caching.REFRESH) as reader:
            reader.read(0, memoryview(stored))
    except (FileNotFoundError, FileChangedError):
        return False
    return stored == start


def delete_quietly(directory: Location, names: Sequence[str]) -> None:
    """Tidy up, without failing a save that has committed or hiding why another did not."""
    try:
        directory.delete_files(names)
    except Exception as error:
        _log.warning("Unused shards remain in %s, for `tensorkeep gc`: %s", directory, error)
