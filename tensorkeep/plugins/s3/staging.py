"""The memory in which streamed bytes wait to become parts, bounded for the whole store."""

import mmap
import threading
import time
import weakref

from tensorkeep import filesystem as fs

from .sockets import POLL_SECONDS

_FREE_BYTES = 256 << 10  # A small file neither waits for the budget nor uses it up.
_FILLING_SECONDS = 1.0


class Stage:
    """One part's buffer. Its pages cost nothing until they are written."""

    def __init__(self, budget: "Budget", size: int) -> None:
        self.size = size
        self.filled = 0
        self.sending = False
        self._budget = budget
        self._memory = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))

    def take(self, data: memoryview) -> memoryview:
        """Copy what fits of `data`, and return the rest."""
        count = min(len(data), self.size - self.filled)
        if self.filled <= _FREE_BYTES < self.filled + count:
            self._budget.admit(self)
        self._memory[self.filled : self.filled + count] = data[:count]
        self.filled += count
        return data[count:]

    def contents(self) -> memoryview:
        return self._memory[: self.filled]

    def release(self) -> None:
        self._memory = memoryview(b"")
        self._budget.release(self)


class Budget:
    """Makes writers wait while too much is staged, but only for room that is on its way.

    S3 takes no small part, so a half-filled stage cannot be sent to make room. If all the room is
    held by writers that are idle, or are this thread's own, waiting would be a deadlock, and the
    limit gives way instead.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._admitted = weakref.WeakKeyDictionary[Stage, tuple[int, float]]()
        self._changed = threading.Condition()

    def admit(self, stage: Stage) -> None:
        with self._changed:
            while self._is_full(stage.size) and self._room_is_coming():
                fs.check_cancelled()
                self._changed.wait(POLL_SECONDS)
            self._admitted[stage] = threading.get_ident(), time.monotonic()

    def release(self, stage: Stage) -> None:
        with self._changed:
            if self._admitted.pop(stage, None):
                self._changed.notify()

    def _is_full(self, wanted: int) -> bool:
        return sum(stage.size for stage in list(self._admitted)) + wanted > self.limit

    def _room_is_coming(self) -> bool:
        me, recently = threading.get_ident(), time.monotonic() - _FILLING_SECONDS
        return any(
            stage.sending or (thread != me and since > recently)
            for stage, (thread, since) in list(self._admitted.items())
        )
