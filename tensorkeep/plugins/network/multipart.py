"""Copies of the bytes that a writer has taken and not yet sent."""

import mmap
import threading
import time
import weakref

from tensorkeep import filesystem as fs

from .sockets import TICK_SECONDS

_SLAB_BYTES = 1 << 20
_POPULATE: int = getattr(mmap, "MAP_POPULATE", 0)  # One call, in place of a fault for each page.


class Spool:
    """Mapped rather than allocated, since an allocator would keep each thread's peak for itself."""

    def __init__(self) -> None:
        self._slabs: list[memoryview] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def append(self, data: memoryview) -> None:
        while data:
            if not (at := self._size % _SLAB_BYTES):
                flags = mmap.MAP_PRIVATE | (_POPULATE if self._slabs else 0)  # Spare small files.
                self._slabs.append(memoryview(mmap.mmap(-1, _SLAB_BYTES, flags)))
            part, data = data[: _SLAB_BYTES - at], data[_SLAB_BYTES - at :]
            self._slabs[-1][at : at + len(part)] = part
            self._size += len(part)

    def contents(self) -> fs.Rope:
        return fs.Rope(self._slabs).cut(0, self._size)


_FREE_BYTES = 256 << 10  # A small file neither waits for the budget nor uses it up.
_FILLING_SECONDS = 1.0


class Stage:
    """One part, while it fills and until it has been sent."""

    def __init__(self, budget: "Budget", size: int) -> None:
        self.size = size
        self.sending = False
        self._budget = budget
        self._spool = Spool()

    @property
    def is_full(self) -> bool:
        return len(self._spool) == self.size

    def take(self, data: memoryview) -> memoryview:
        """Copy what fits of `data`, and return the rest."""
        filled = len(self._spool)
        count = min(len(data), self.size - filled)
        if filled <= _FREE_BYTES < filled + count:
            self._budget.admit(self)
        self._spool.append(data[:count])
        return data[count:]

    def contents(self) -> fs.Rope:
        return self._spool.contents()

    def release(self) -> None:
        self._spool = Spool()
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
                self._changed.wait(TICK_SECONDS)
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
