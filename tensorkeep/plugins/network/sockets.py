"""A socket that gives up only when nothing moves, and notices cancellation while it waits."""

import contextlib
import errno
import io
import selectors
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from tensorkeep import filesystem as fs

if sys.platform == "linux":
    import fcntl
    import termios

TICK_SECONDS = 0.1


class Wire(io.RawIOBase):
    """As much of a socket as `http.client` uses. It outlives a reply that closes its reader."""

    def __init__(self, connected: socket.socket) -> None:
        self.patience = 0.0
        """Seconds without progress, after which a call raises `TimeoutError`."""
        self.failure: OSError | None = None
        self._socket = connected
        self._peeked = b""
        connected.settimeout(TICK_SECONDS)

    def sendall(self, data: bytes | memoryview) -> None:
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[self._persist(self._socket.send, unsent, self.patience) :]

    def readinto(self, buffer: Any) -> int:
        """Reports a failure as the end of the stream, and keeps it in `failure`.

        An exception would make the buffered reader above forget the bytes that it had delivered.
        """
        if self._peeked:
            count = min(len(buffer), len(self._peeked))
            buffer[:count], self._peeked = self._peeked[:count], self._peeked[count:]
            return count
        if self.failure:
            return 0
        try:
            if count := self._persist(self._socket.recv_into, buffer, self.patience):
                return count
            self.failure = ConnectionError("The other side closed the connection")
        except OSError as error:
            self.failure = error.with_traceback(None)  # Which would hold on to `buffer`.
        return 0

    def peek(self, within: float) -> bytes:
        """The start of what arrives in so many seconds, if anything does. It stays to be read."""
        scratch = memoryview(bytearray(64))
        with contextlib.suppress(TimeoutError):
            self._peeked = bytes(scratch[: self._persist(self._socket.recv_into, scratch, within)])
        return self._peeked

    def readable(self) -> bool:
        return True

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def close(self) -> None:
        pass

    def hang_up(self) -> None:
        self._socket.close()

    def has_input(self, within: float) -> bool:
        """Whether the other side sends something, or hangs up, in so many seconds."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return bool(selector.select(within))

    def _persist(
        self, move: Callable[[memoryview], int], buffer: memoryview, patience: float
    ) -> int:
        backlog, quiet_since = None, 0.0
        while True:
            fs.check_cancelled()
            try:
                return move(buffer)
            except TimeoutError as error:
                if error.errno == errno.ETIMEDOUT:  # The kernel's verdict, not our tick.
                    raise
            if (queued := self._backlog()) != backlog:
                backlog, quiet_since = queued, time.monotonic()
            elif time.monotonic() - quiet_since >= patience:
                raise TimeoutError(f"The connection was silent for {patience:g} s")

    def _backlog(self) -> bytes:
        """Changes while the kernel is still delivering what we sent, which is progress too."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        return b""
