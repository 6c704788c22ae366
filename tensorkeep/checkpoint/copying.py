"""Private copies of the bytes that a save is writing, which no other thread can change."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from ..filesystem import Capabilities, check_cancelled
from ..process.threads import POLL_SECONDS
from ..runtime.dtypes import Array
from .payloads import Payload
from .pieces import digest, digests_of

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
