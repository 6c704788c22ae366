"""Writing payloads into one file, from private copies that their checksums describe."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from ...filesystem import Capabilities, FileChangedError, check_cancelled
from ...filesystem.handles import Writer
from ...filesystem.location import Conditions, Location
from ...filesystem.store import Caching
from ...process.threads import POLL_SECONDS
from ...runtime.dtypes import Array
from ..format.pieces import digest, digests_of
from ..progress import Meter
from .payloads import WINDOW_SIZE, Hash, Payload, WriteOptions, digests_of_all

_MAX_BYTES = 512 << 20
_SMALL_BYTES = 16 << 10  # Making views of such a tensor takes longer than copying it twice.
_CACHED_BYTES = 1 << 20


class CopyBudget:
    """The memory for one save's copies: a request for each of the store's connections."""

    def __init__(self, limits: Capabilities) -> None:
        self.size = self._left = min(limits.request_size * limits.concurrency, _MAX_BYTES)
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Wait until `size` bytes are free, or else all of them."""
        size = min(size, self.size)
        with self._changed:
            while size > self._left:
                check_cancelled()
                self._changed.wait(POLL_SECONDS)
            self._left -= size
        try:
            yield
        finally:
            with self._changed:
                self._left += size
                self._changed.notify_all()


class Copier:
    """Copies one batch after another into the same memory."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)

    def copy(self, batch: Sequence[Payload]) -> tuple[memoryview, list[bytes]]:
        """The batch's bytes, valid until the next call, and the digests of each payload's share."""
        if all(0 < payload.size <= _SMALL_BYTES <= payload.chunk_size for payload in batch):
            copies = [payload.array.tobytes() for payload in batch]  # type: ignore[union-attr]
            return memoryview(b"".join(copies)), list(map(digest, copies))
        size = sum([payload.size for payload in batch])
        if size > len(self._memory):
            self._memory = np.empty(0, np.uint8)  # First, so that two are never held.
            self._memory = np.empty(size, np.uint8)
        memory, digests, end = self._memory.data, [], 0
        for payload in batch:
            begin, end = end, end + payload.size
            digests.append(_copy_and_hash(payload.view(), memory[begin:end], payload.chunk_size))
        return memory[:size], digests


def _copy_and_hash(source: memoryview, copy: memoryview, chunk_size: int) -> bytes:
    """Hash each stretch while it is still in the processor's cache."""
    if len(source) <= _SMALL_BYTES:
        copy[:] = source
        return digests_of(copy, chunk_size)
    step = max(_CACHED_BYTES // chunk_size, 1) * chunk_size
    origin, target = np.frombuffer(source, np.uint8), np.frombuffer(copy, np.uint8)
    digests = []
    for at in range(0, len(source), step):
        target[at : at + step] = origin[at : at + step]
        digests.append(digests_of(copy[at : at + step], chunk_size))
    return b"".join(digests)


_MAX_BATCH = 256  # Few enough that their memoryviews are gone before the next collection.
_LOCAL_COPY_SIZE = 1 << 20  # It is still in the processor's cache when it is written.


def send_shard(
    location: Location,
    head: bytes,
    payloads: list[Payload],
    options: WriteOptions,
    budget: CopyBudget,
) -> list[bytes]:
    """Write a file that nothing names yet, and return each payload's digests."""
    meter = options.meter
    size, to_copy = sum([payload.size for payload in payloads]), _bytes_to_copy(payloads)
    is_in_memory = all(payload.array is not None for payload in payloads)
    if location.store.plugin.write_file and is_in_memory and to_copy <= budget.size:
        with budget.reserve(to_copy):
            digests = _send(
                payloads, lambda b: location.write([memoryview(head), *b]), Copier(), options.hash
            )
        if meter:
            meter.advance(size)
        return digests

    def attempt() -> list[bytes]:
        with _Tally(meter) as tally, location.create() as writer:
            writer.append(memoryview(head))
            return _stream(writer, payloads, tally, budget, options.hash, watch=True)

    return location.store.retry.run(attempt)


def send_hashed(
    location: Location,
    head: bytes,
    payloads: list[Payload],
    digests: list[bytes],
    conditions: Conditions,
    options: WriteOptions,
) -> None:
    """Publish a file whose `head` holds `digests`, unless the payloads no longer match them."""
    attempts = 0

    def attempt() -> None:
        nonlocal attempts
        attempts += 1
        with _Tally(options.meter) as tally, location.create(**conditions) as writer:
            writer.append(memoryview(head))
            sent = _stream(
                writer,
                payloads,
                tally,
                CopyBudget(location.capabilities),
                options.hash,
                watch=False,
            )
            _confirm(payloads, digests, sent)

    try:
        location.store.retry.run(attempt)
    except (FileExistsError, FileChangedError):
        # After a lost reply it may be our own, which its header, with every checksum, would show.
        if attempts == 1 or not begins_with(location, memoryview(head)):
            raise


def begins_with(location: Location, start: memoryview) -> bool:
    """Whether the store, asked past every cache, has a file here with these first bytes."""
    stored = bytearray(len(start))
    try:
        with location.open(location.find(Caching.REFRESH), Caching.REFRESH) as reader:
            reader.read(0, memoryview(stored))
    except (FileNotFoundError, FileChangedError):
        return False
    return stored == start


class _Tally:
    """Takes the bytes of a failed attempt off the meter again."""

    def __init__(self, meter: Meter | None) -> None:
        self._meter, self._size = meter, 0

    def advance(self, size: int) -> None:
        if self._meter:
            self._size += size
            self._meter.advance(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind and self._size:
            self.advance(-self._size)


def _stream(
    writer: Writer,
    payloads: list[Payload],
    tally: _Tally,
    budget: CopyBudget,
    hash: Hash,
    *,
    watch: bool,
) -> list[bytes]:
    """Append the payloads a batch at a time, and return the digests of each."""
    limits, plugin = writer.location.capabilities, writer.location.store.plugin
    to_copy, copier = _bytes_to_copy(payloads), Copier()
    # A remote `append_many` that gets enough at once can use every connection.
    in_bulk = not limits.local and plugin.writable_file.append_many is not None
    if in_bulk:
        limit = budget.size if to_copy else 2 * limits.request_size * limits.concurrency
    else:
        limit = _LOCAL_COPY_SIZE if to_copy and limits.local else WINDOW_SIZE

    def send(batch: list[Payload]) -> list[bytes]:
        digests = _send(batch, writer.append_many, copier, hash, watch=watch)
        tally.advance(sum([payload.size for payload in batch]))
        return digests

    digests: list[bytes] = []
    with budget.reserve(to_copy) if in_bulk else contextlib.nullcontext():
        for batch in _batches(payloads, limit):
            first = batch[0]
            if first.array is not None and first.size <= limit:
                digests += send(batch)
            else:
                parts = first.parts(WINDOW_SIZE if first.array is None else limit)
                digests.append(b"".join([send([part])[0] for part in parts]))
    return digests


def _send(
    batch: list[Payload],
    write: Callable[[list[memoryview]], object],
    copier: Copier,
    hash: Hash,
    *,
    watch: bool = True,
) -> list[bytes]:
    """Write payloads that lie in memory, and return the digests of the bytes that were written.

    Args:
        watch: Raise if a tensor no longer matches its copy afterwards. The copy would load, but it
            may be half of one state and half of the next.
    """
    if all(payload.is_stable for payload in batch):
        write([payload.view() for payload in batch if payload.size])
        return digests_of_all(batch, hash)
    copy, digests = copier.copy(batch)
    write([copy] if copy else [])
    if watch:
        _confirm(batch, digests, digests_of_all(batch, hash))
    return digests


def _bytes_to_copy(payloads: list[Payload]) -> int:
    """A batch is copied as a whole, so one payload that can change makes them all count."""
    in_memory = [payload for payload in payloads if payload.array is not None]
    is_stable = all(payload.is_stable for payload in in_memory)
    return 0 if is_stable else sum([payload.size for payload in in_memory])


def _batches(payloads: list[Payload], limit: int) -> Iterator[list[Payload]]:
    """Payloads that need no staging go together, up to `limit` bytes. Any other goes alone."""
    for at in range(0, len(payloads), _MAX_BATCH):
        batch: list[Payload] = []
        room = 0
        for payload in payloads[at : at + _MAX_BATCH]:
            size = payload.size if payload.array is not None else limit + 1
            if size > room:
                if batch:
                    yield batch
                batch, room = [], limit
            batch.append(payload)
            room -= size
        yield batch


def _confirm(payloads: list[Payload], before: list[bytes], after: list[bytes]) -> None:
    if before != after:
        name = next(p.name for p, a, b in zip(payloads, before, after, strict=True) if a != b)
        raise RuntimeError(
            f"{name!r} changed while it was being saved, so nothing was committed; pause whatever "
            "changes it, or use save_async, which takes a snapshot"
        )
