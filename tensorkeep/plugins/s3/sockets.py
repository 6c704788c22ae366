"""Sockets that time out only for lack of progress, and let go at once when cancelled.

A plain socket's timeout covers a whole `sendall`, however steadily it moves, and a thread that
waits on a silent server cannot be reached until that timeout ends.
"""

import io
import socket
import time
from collections.abc import Callable
from typing import Any

from tensorkeep import filesystem as fs

POLL_SECONDS = 0.1


def watch_sockets(client: Any) -> None:
    """Have a boto client use such sockets. It has no public hook, so this may do nothing."""
    session = getattr(client._endpoint, "http_session", None)
    pools = getattr(session, "_pool_classes_by_scheme", {})
    for scheme, pool in pools.items():
        connection = type("Connection", (_Connection, pool.ConnectionCls), {})
        pools[scheme] = type("Pool", (pool,), {"ConnectionCls": connection})


class _Connection:
    sock: Any

    def connect(self) -> None:
        super().connect()  # type: ignore[misc]
        self.sock = _WatchedSocket(self.sock)


class _WatchedSocket:
    def __init__(self, plain: socket.socket) -> None:
        self.plain = plain
        self._patience = plain.gettimeout()
        plain.settimeout(POLL_SECONDS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def settimeout(self, seconds: float | None) -> None:
        self._patience = seconds

    def sendall(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.move(self.plain.send, rest) :]

    def makefile(self, mode: str, buffering: int = -1) -> io.IOBase:
        return _Replies(_Incoming(self)) if buffering else _Incoming(self)

    def move(self, transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
        """Send or receive some of `buffer`, and return how much."""
        start = time.monotonic()
        while True:
            fs.check_cancelled()
            try:
                return transfer(buffer)
            except TimeoutError:
                if self._patience is not None and time.monotonic() - start >= self._patience:
                    raise


class _Replies(io.BufferedReader):
    """Reports each arrival, since a read that fails cannot say how much it had received."""

    readinto = io.BufferedReader.readinto1


class _Incoming(io.RawIOBase):
    def __init__(self, source: _WatchedSocket) -> None:
        self._source = source
        # Keeps the socket open for a reply that outlives its connection.
        self._claim = source.plain.makefile("rb", 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._source.move(self._source.plain.recv_into, buffer)

    def close(self) -> None:
        self._claim.close()
        super().close()
