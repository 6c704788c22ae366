"""Telling a log that has grown from a file that was rewritten in place, and made longer."""

import os

from xxhash import xxh3_64_intdigest as digest

_TAIL_BYTES = 4096
_BLOCK_BYTES = 64 << 10
_MOST_RECORDS = 1 << 16


class AppendCheck:
    """What a reader has seen of a file's first `size` bytes, all of which appending leaves alone.

    Once the file has grown, its size and time can vouch for nothing more. So the digest of every
    block is taken then, and later reads must match those.
    """

    def __init__(self, fd: int, size: int) -> None:
        self._fd, self._size = fd, size
        tail = max(size - _TAIL_BYTES, 0)
        self._seen = {(tail, size - tail, digest(self._bytes(tail, size - tail)))}
        self._is_complete = True
        self._blocks: list[int] | None = None

    def record(self, offset: int, data: memoryview | None) -> None:
        """Note bytes that are about to be returned. After None, no growth is accepted."""
        if self._blocks is not None:
            return
        if data is None or len(self._seen) >= _MOST_RECORDS:
            self._is_complete = False
        elif data := data[: max(self._size - offset, 0)]:
            self._seen.add((offset, len(data), digest(data)))

    def read_original(self, offset: int, out: memoryview) -> int | None:
        """Fill `out` from the file as it was opened, or return None if those bytes have changed."""
        if (blocks := self._blocks or self._take_blocks()) is None:
            return None
        end = min(offset + len(out), self._size)
        for start in (
            range(offset - offset % _BLOCK_BYTES, end, _BLOCK_BYTES) if end > offset else ()
        ):
            block = self._bytes(start, _BLOCK_BYTES)
            if digest(block) != blocks[start // _BLOCK_BYTES]:
                return None
            first = max(start, offset)
            part = block[first - start : end - start]
            out[first - offset : first - offset + len(part)] = part
        return max(end - offset, 0)

    def _take_blocks(self) -> list[int] | None:
        if not self._is_complete:
            return None
        starts = range(0, self._size, _BLOCK_BYTES)
        blocks = [digest(self._bytes(start, _BLOCK_BYTES)) for start in starts]
        # Checked last, so that a rewrite while the blocks were being read shows too.
        if any(digest(self._bytes(at, size)) != seen for at, size, seen in self._seen.copy()):
            return None
        self._blocks = blocks
        return blocks

    def _bytes(self, offset: int, size: int) -> bytes:
        size = min(size, self._size - offset)
        return os.pread(self._fd, size, offset) if size else b""
