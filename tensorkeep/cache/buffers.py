"""Moving bytes between blocks and the buffers of a caller."""

import io
import sys
from collections.abc import Callable, Sequence

# These crash if a view of a BytesIO is collected in a cycle, such as a failed read's traceback.
_VIEWS_ARE_UNSAFE = (3, 12, 0) <= sys.version_info < (3, 12, 2)


class _Holder(io.BytesIO):
    """Hands out its `bytes` to be filled, and gives them back without a copy."""

    def close(self) -> None:
        """The collector calls this, and it would fail while a traceback still holds a view."""


def filled_bytes(size: int, fill: Callable[[memoryview], int]) -> bytes:
    """What `fill` puts into a new buffer of `size` bytes. Unless it is short, nothing is copied."""
    if _VIEWS_ARE_UNSAFE:
        view = memoryview(bytearray(size))
        return bytes(view[: fill(view)])
    stream = _Holder(bytes(size))
    count = fill(stream.getbuffer())
    return stream.getvalue()[:count]


def scatter(data: memoryview, buffers: Sequence[memoryview]) -> None:
    """Copy `data` into `buffers`, in order, as far as it goes."""
    for buffer in buffers:
        part, data = data[: len(buffer)], data[len(buffer) :]
        buffer[: len(part)] = part
