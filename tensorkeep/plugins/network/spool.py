"""Copies of the bytes that a writer has taken and not yet sent."""

import mmap

from tensorkeep import filesystem as fs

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
