"""Moving bytes between blocks and the buffers of a caller."""

import io
from collections.abc import Callable, Sequence


class _Holder(io.BytesIO):
    """Hands out its `bytes` to be filled, and gives them back without a copy."""

    def close(self) -> None:
        """The collector calls this, and it would fail while a traceback still holds a view."""


def filled_bytes(size: int, fill: Callable[[memoryview], int]) -> bytes:
    """What `fill` puts into a new buffer of `size` bytes. Unless it is short, nothing is copied."""
    stream = _Holder(bytes(size))
    count = fill(stream.getbuffer())
    return stream.getvalue()[:count]


class Cursor:
    """Walks through many buffers as if they were one."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        self._buffers = iter(buffers)
        self._rest = memoryview(b"")

    def take(self, size: int) -> list[memoryview]:
        """Views of the next `size` bytes, which must exist."""
        views = []
        while size:
            if not self._rest:
                self._rest = next(self._buffers)
                continue
            views.append(self._rest[:size])
            self._rest = self._rest[size:]
            size -= len(views[-1])
        return views

    def write(self, data: memoryview) -> None:
        for view in self.take(len(data)):
            view[:], data = data[: len(view)], data[len(view) :]


def section(buffers: Sequence[memoryview], start: int, size: int) -> list[memoryview]:
    """Views of `size` bytes of `buffers`, from `start`."""
    cursor = Cursor(buffers)
    cursor.take(start)
    return cursor.take(size)
