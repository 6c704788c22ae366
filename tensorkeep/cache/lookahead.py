"""What stands in for the RAM tier when that is off, so that a line does not cost a request."""

from collections.abc import Sequence
from functools import partial

from ..util.buffers import filled_bytes
from .source import Source

_GROWTH = 4


class Lookahead:
    """A source whose small sequential reads come from one buffer, of up to `limit` bytes."""

    def __init__(self, source: Source, limit: int) -> None:
        self._source, self._limit = source, limit
        self._held = 0, b""  # An offset and its bytes, replaced together for the sake of threads.
        self._expected = self._streak = 0

    def read(self, offset: int, out: memoryview) -> int:
        size = len(out)
        self._streak = self._streak + size if offset == self._expected else size
        self._expected = offset + size
        start, data = self._held
        if not start <= offset <= start + len(data) - size:
            wanted = min((self._streak - size) * _GROWTH, self._limit)
            if wanted < 2 * size:
                return self._source.read(offset, out)
            self._held = start, data = (
                offset,
                filled_bytes(wanted, partial(self._source.read, offset)),
            )
        part = memoryview(data)[offset - start : offset - start + size]
        out[: len(part)] = part
        return len(part)

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        return self._source.read_many(offset, buffers)

    def close(self) -> None:
        self._held = 0, b""
        self._source.close()
