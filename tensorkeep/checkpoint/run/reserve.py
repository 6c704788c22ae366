"""Room that a save holds back on a disk, so that it can be cleared away if it is killed.

A save's shards may go only once the index says that it will never commit, and on a full disk the
index cannot be written. An unfinished write may be aborted at any time. So a save keeps one open,
which is never committed, and whose room is enough to write the index.
"""

import os

from ...filesystem.location import Location, Writer
from .sweep import NO_ROOM

_SLACK_BYTES = 16 << 10  # For the lock's folder, and for what the index may gain.
_LEAST_GAIN = 4  # A save that is not this many times as large is not worth a reserve.


class Reserve:
    def __init__(self) -> None:
        self._writer: Writer | None = None

    def hold(self, directory: Location, attempt: str, *, index_size: int, save_size: int) -> None:
        """Take the room in `directory`, under a name that marks it as `attempt`'s."""
        limits, size = directory.capabilities, index_size + _SLACK_BYTES
        if not (limits.local and limits.real_directories) or save_size < _LEAST_GAIN * size:
            return
        try:
            self._writer = (directory / f"{attempt}-0.safetensors").create()
            self._writer.append(memoryview(os.urandom(size)))  # A disk may compress zeros away.
        except OSError as error:
            self.release()
            if error.errno not in NO_ROOM:
                raise

    def release(self) -> bool:
        """Give the room back, and return whether any was held."""
        writer, self._writer = self._writer, None
        if writer:
            writer.abort()
        return writer is not None
