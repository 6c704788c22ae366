"""Dividing payloads among shards, and writing those in parallel."""

import contextlib
import logging
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, count

from ...filesystem import Capabilities, run_parallel
from ...filesystem.location import Location
from ...runtime.table import Spec
from ...util.batching import batch_by_size
from ..format import header
from ..format.pieces import Piece, Shard, digest
from .coding import Base, can_code, write_coded
from .deferred import made
from .payloads import Payload, SendOptions, aligned
from .sending import MAX_COPY_BYTES, CopyBudget, bytes_to_copy, send_shard

_MAX_REQUESTS_PER_SHARD = 16
_MIN_COPIED_SHARDS = 24  # How many can be under way at once.
_MAX_GATHERING_SHARDS = 16  # Each holds a window of memory.
_MAX_TENSORS_PER_SHARD = 100_000  # Keeps a header far below its limit.
_log = logging.getLogger("tensorkeep.checkpoint")


def shard_size(total: int, limits: Capabilities) -> int:
    """The size that divides `total` bytes into enough shards to keep every connection busy."""
    share = total // (2 * limits.concurrency)
    return min(max(share, limits.request_size), _MAX_REQUESTS_PER_SHARD * limits.request_size)


def plan_shards(payloads: Sequence[Payload], limits: Capabilities) -> list[list[Payload]]:
    """Group whole payloads into shards."""
    sizes = [payload.size for payload in payloads]
    target = shard_size(sum(sizes), limits)
    if not limits.local and bytes_to_copy(payloads) > MAX_COPY_BYTES:
        # A shard's copy is held until it is sent, so a few large ones would use up the budget.
        target = min(target, MAX_COPY_BYTES // _MIN_COPIED_SHARDS)
    if max(sizes, default=0) > target:
        # Large payloads go alone, so each bias between two of them would cost a file as well.
        payloads = sorted(payloads, key=lambda payload: payload.size > target)
        sizes = [payload.size for payload in payloads]
    shards = batch_by_size(list(payloads), sizes, target, max_items=_MAX_TENSORS_PER_SHARD)
    return list(map(aligned, shards))


class ShardWriter:
    """The shards that one writer adds to a directory in one attempt."""

    def __init__(
        self, directory: Location, stem: str, *, pooled: bool = False, compress: bool = False
    ) -> None:
        self._directory = directory
        self._stem = stem
        self._pooled, self._compress = pooled, compress
        self._numbers = count()
        self._begun: list[str] = []
        self._gathering = threading.BoundedSemaphore(_MAX_GATHERING_SHARDS)

    def write(
        self,
        payloads: Sequence[Payload],
        options: SendOptions,
        bases: Mapping[int, Base] | None = None,
    ) -> list[Piece]:
        """Store the payloads durably, or else raise and leave nothing behind.

        Args:
            bases: What deltas build on, by a payload's `tensor`. Giving it implies `compress`.
        """
        try:
            if bases is None and not self._compress:
                return self._write_plain(payloads, options)
            coded = list(filter(can_code, payloads))
            store, limits = partial(self._write_frames, options), self._directory.capabilities
            pieces = write_coded(coded, bases or {}, store, options, limits)
            return pieces + self._write_plain([p for p in payloads if not can_code(p)], options)
        except BaseException:
            self.discard()
            raise

    def _write_plain(self, payloads: Sequence[Payload], options: SendOptions) -> list[Piece]:
        limits = self._directory.capabilities
        groups, budget = plan_shards(payloads, limits), CopyBudget(limits)
        jobs = [(sum([p.size for p in group]), self._next_name(), group) for group in groups]
        if options.meter:
            options.meter.expect(sum(size for size, _, _ in jobs))
        jobs.sort(key=lambda job: -job[0])  # The largest first, or it would be the last to end.

        def write(job: tuple[int, str, list[Payload]]) -> list[Piece]:
            with made(job[2]) as ready:
                return self._write_shard(job[1], ready, options, budget)

        written = run_parallel(write, jobs, workers=options.workers(limits))
        return [piece for pieces in written for piece in pieces]

    def discard(self) -> None:
        """Delete the shards. The caller knows that no manifest names them, or ever will."""
        names, self._begun = self._begun, []
        delete_quietly(self._directory, names)

    def _next_name(self) -> str:
        return f"{self._stem}-{next(self._numbers):05}.safetensors"

    def _write_frames(self, options: SendOptions, frames: list[memoryview]) -> Shard:
        name, size = self._next_name(), sum(map(len, frames))
        entries = header.encode_entries(["frames"], [Spec("uint8", (size,))], [size])
        head = header.encode({header.SHARD_KEY: self._stem}, entries)
        self._begun.append(name)
        (self._directory / name).write([memoryview(head), *frames])
        options.written.append(len(head) + size)
        return Shard(name, len(head) + size, len(head), digest(head), self._pooled)

    def _write_shard(
        self, name: str, payloads: list[Payload], options: SendOptions, budget: CopyBudget
    ) -> list[Piece]:
        sizes = [payload.size for payload in payloads]
        entries = header.encode_entries(
            [p.name for p in payloads], [p.spec for p in payloads], sizes
        )
        head = header.encode({header.SHARD_KEY: self._stem}, entries)
        is_gathered = any(payload.array is None for payload in payloads)
        self._begun.append(name)
        with self._gathering if is_gathered else contextlib.nullcontext():
            digests = send_shard(self._directory / name, head, payloads, options, budget)
        shard = Shard(name, len(head) + sum(sizes), len(head), digest(head), self._pooled)
        options.written.append(shard.size)
        offsets = accumulate(sizes, initial=len(head))
        return [
            Piece(payload.tensor, shard, offset, payload.size, payload.chunk_size, hashed)
            for payload, offset, hashed in zip(payloads, offsets, digests, strict=False)
        ]


def stem_of(attempt: str, rank: int) -> str:
    """How the names of one rank's shards begin."""
    return f"{attempt}-{rank}" if rank else attempt


def delete_quietly(directory: Location, names: Sequence[str]) -> None:
    """Tidy up, without failing a save that has committed or hiding why another did not."""
    try:
        directory.delete_files(names)
    except Exception as error:
        _log.warning("Unused shards remain in %s, for `tensorkeep gc`: %s", directory, error)
