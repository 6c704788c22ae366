"""Writing payloads into one file, and making sure that their checksums describe what was sent.

A tensor that another thread changed between hashing and sending would make a checkpoint that cannot
be loaded. So the user's memory is hashed on both sides of each write.
"""

from collections.abc import Iterator, Sequence
from typing import Self

from ..filesystem import FileChangedError
from ..filesystem.handles import Writer
from ..filesystem.location import Conditions, Location
from ..filesystem.store import Caching
from ..runtime.dtypes import bytes_of
from .courtesy import in_background
from .payloads import WINDOW_SIZE, Payload, digests_of_all
from .pieces import digests_of
from .progress import Meter

_MAX_BATCH = 256  # Few enough that their memoryviews are gone before the next collection.


def send_shard(
    location: Location, head: bytes, payloads: list[Payload], meter: Meter | None
) -> list[bytes]:
    """Write a file that nothing names yet, and return each payload's digests."""
    twice = not in_background.get()
    if location.store.plugin.write_file and all(p.array is not None for p in payloads):
        digests = digests_of_all(payloads)
        location.write([memoryview(head), *_views(payloads)])
        if twice:
            _confirm(payloads, digests, digests_of_all(payloads))
        if meter:
            meter.advance(sum([payload.size for payload in payloads]))
        return digests

    def attempt() -> list[bytes]:
        with _Tally(meter) as tally, location.create() as writer:
            writer.append(memoryview(head))
            return _stream_and_hash(writer, payloads, tally, twice=twice)

    return location.store.retry.run(attempt)


def send_hashed(
    location: Location,
    head: bytes,
    payloads: list[Payload],
    digests: list[bytes],
    meter: Meter | None,
    conditions: Conditions,
) -> None:
    """Publish a file whose `head` holds `digests`, unless the payloads no longer match them."""
    attempts = 0

    def attempt() -> None:
        nonlocal attempts
        attempts += 1
        with _Tally(meter) as tally, location.create(**conditions) as writer:
            writer.append(memoryview(head))
            _confirm(payloads, digests, _stream_and_hash(writer, payloads, tally, twice=False))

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


def _stream_and_hash(
    writer: Writer, payloads: list[Payload], tally: _Tally, *, twice: bool
) -> list[bytes]:
    """Hash each batch just as it is written, while it is in the processor's cache."""

    def send(batch: list[Payload]) -> list[bytes]:
        before = digests_of_all(batch) if twice else None
        writer.append_many(views := _views(batch))
        after = digests_of_all(batch)
        _confirm(batch, before or after, after)
        tally.advance(sum(map(len, views)))
        return after

    def send_in_windows(payload: Payload) -> Iterator[bytes]:
        for window in payload.windows():
            is_exposed = twice and payload.array is not None
            before = digests_of(window, payload.chunk_size) if is_exposed else None
            writer.append_many([window])
            after = digests_of(window, payload.chunk_size)
            _confirm([payload], [before or after], [after])
            tally.advance(len(window))
            yield after

    limits, plugin = writer.location.capabilities, writer.location.store.plugin
    # A remote `append_many` that gets enough at once can use every connection, with no copy.
    in_bulk = not limits.local and plugin.writable_file.append_many is not None
    limit = 2 * limits.request_size * limits.concurrency if in_bulk else WINDOW_SIZE
    digests: list[bytes] = []
    for batch in _batches(payloads, limit):
        if batch[0].array is None or (batch[0].size > limit and not in_bulk):
            digests.append(b"".join(send_in_windows(batch[0])))
        else:
            digests += send(batch)
    return digests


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


def _views(payloads: Sequence[Payload]) -> list[memoryview]:
    return [bytes_of(p.array) for p in payloads if p.size and p.array is not None]


def _confirm(payloads: list[Payload], before: list[bytes], after: list[bytes]) -> None:
    if before != after:
        name = next(p.name for p, a, b in zip(payloads, before, after, strict=True) if a != b)
        raise RuntimeError(
            f"{name!r} changed while it was being saved, so nothing was committed; pause whatever "
            "changes it, or use save_async, which takes a snapshot"
        )
