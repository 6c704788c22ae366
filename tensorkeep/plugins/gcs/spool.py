"""Copies of the bytes that a writer has taken and not yet sent."""

import mmap

from tensorkeep import filesystem as fs

_SLAB_BYTES = 1 << 20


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
                self._slabs.append(memoryview(mmap.mmap(-1, _SLAB_BYTES, access=mmap.ACCESS_COPY)))
            part, data = data[: _SLAB_BYTES - at], data[_SLAB_BYTES - at :]
            self._slabs[-1][at : at + len(part)] = part
            self._size += len(part)

    def contents(self) -> fs.Rope:
        return fs.Rope(self._slabs).cut(0, self._size)
