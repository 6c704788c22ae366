"""A socket that gives up only when nothing moves, and notices cancellation while it waits."""

import contextlib
import errno
import io
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from http.client import HTTPConnection
from typing import Any

from tensorkeep import filesystem as fs

if sys.platform == "linux":
    import fcntl
    import termios

TICK_SECONDS = 0.1


def dial(connection: HTTPConnection) -> "Wire":
    """Connect on a thread of its own, since nothing can cut short a look-up or a handshake."""
    failures: list[Exception] = []
    done = threading.Event()

    def connect() -> None:
        try:
            connection.connect()
        except Exception as error:
            connection.close()
            failures.append(error)
        done.set()

    try:
        threading.Thread(target=connect, name="tensorkeep", daemon=True).start()
    except RuntimeError:  # No new threads once the interpreter is exiting.
        connect()
    while not done.wait(TICK_SECONDS):
        fs.check_cancelled()
    if failures:
        raise failures[0]
    return Wire(connection.sock)


class Wire(io.RawIOBase):
    """As much of a socket as `http.client` uses. It outlives a reply that closes its reader."""

    def __init__(self, connected: socket.socket) -> None:
        self.patience = 0.0
        """Seconds without progress, after which a call raises `TimeoutError`."""
        self.failure: OSError | None = None
        self._socket = connected
        connected.settimeout(TICK_SECONDS)

    def sendall(self, data: bytes | memoryview) -> None:
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[self._persist(self._socket.send, unsent) :]

    def readinto(self, buffer: Any) -> int:
        """Reports a failure as the end of the stream, and keeps it in `failure`.

        An exception would make the buffered reader above forget the bytes that it had delivered.
        """
        try:
            if not self.failure and (count := self._persist(self._socket.recv_into, buffer)):
                return count
            self.failure = self.failure or ConnectionError("The other side closed the connection")
        except OSError as error:
            self.failure = error
        return 0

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

    def _persist(self, move: Callable[[memoryview], int], buffer: memoryview) -> int:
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
            elif time.monotonic() - quiet_since >= self.patience:
                raise TimeoutError(f"The connection was silent for {self.patience:g} s")

    def _backlog(self) -> bytes:
        """Changes while the kernel is still delivering what we sent, which is progress too."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        return b""
