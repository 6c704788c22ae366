"""TCP and TLS. This is the only module that touches a socket, so it alone chooses the library."""

import contextlib
import errno
import http.client
import io
import os
import re
import selectors
import socket
import ssl
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tensorkeep import filesystem as fs

if sys.platform == "linux":
    import fcntl
    import termios

POLL_SECONDS = 0.1
"""How often a wait checks for cancellation."""

Address = tuple[str, int]

_TUNNEL_DENIED = re.compile(r"Tunnel connection failed: (403|407)")  # Its only trace of the status.
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a certificate of another host or address.


class CertificateError(Exception):
    def __init__(self, reason: str, *, is_for_another_host: bool) -> None:
        super().__init__(reason)
        self.is_for_another_host = is_for_another_host


class TunnelDeniedError(Exception):
    """The proxy refused a CONNECT, with the HTTP status that is this error's argument."""


class WrongAddressError(ConnectionError):
    """The host's name is unknown, or the handshake failed. Most often the address is mistyped."""


class EndOfStreamError(ConnectionError):
    """The other side closed the connection in good order."""


class Connector:
    """Opens sockets to one address, with TLS if `tls` is set."""

    def __init__(self, address: Address, *, tls: bool, ca_bundle: str | None) -> None:
        self._address = address
        self._context = _tls_context(ca_bundle) if tls else None
        self._tunnel: tuple[str, int, dict[str, str]] | None = None

    def tunnel_to(self, address: Address, headers: Mapping[str, str]) -> None:
        """Treat our own address as a proxy's, and reach `address` through it by CONNECT."""
        self._tunnel = (*address, dict(headers))

    def connect(self, timeout: float) -> "Socket":
        try:
            # Nothing can interrupt a look-up or a handshake, so they get a thread of their own.
            return Socket(fs.BackgroundCall(lambda: self._open(timeout)).result())
        except ssl.SSLCertVerificationError as error:
            wrong_name = error.verify_code in _WRONG_NAME
            raise CertificateError(error.verify_message, is_for_another_host=wrong_name) from error
        except OSError as error:
            if denied := _TUNNEL_DENIED.match(str(error)):
                raise TunnelDeniedError(int(denied[1])) from None
            is_unknown = isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME
            if is_unknown or type(error) is ssl.SSLError:  # Its subclasses mean a lost connection.
                raise WrongAddressError(str(error)) from error
            raise

    def _open(self, timeout: float) -> socket.socket:
        connection = (
            http.client.HTTPSConnection(*self._address, timeout=timeout, context=self._context)
            if self._context
            else http.client.HTTPConnection(*self._address, timeout=timeout)
        )
        if self._tunnel:
            connection.set_tunnel(*self._tunnel)
        with contextlib.closing(connection):
            connection.connect()
            connected: socket.socket = connection.sock
            connection.sock = None
            return connected


def _tls_context(ca_bundle: str | None) -> ssl.SSLContext:
    """Trusts `ca_bundle` alone, or else the system's authorities and those of `requests`."""
    import certifi

    path = ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where()
    # From Python 3.13 on, the default context refuses private CAs that boto accepts.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not ca_bundle:
        context.load_default_certs()
    try:
        context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
    except OSError as error:  # A FileNotFoundError would be taken for a missing object.
        raise ValueError(f"The CA bundle {path!r} cannot be loaded: {error}") from None
    return context


class Socket(io.RawIOBase):
    """As much of a socket as `http.client` uses.

    It times out only when no byte moves, however slow a transfer is, and it notices cancellation
    while it waits.
    """

    def __init__(self, connected: socket.socket) -> None:
        self.stall_timeout = 0.0
        self.failure: OSError | None = None
        self._socket = connected
        self._peeked = b""
        connected.settimeout(POLL_SECONDS)

    def sendall(self, data: bytes | memoryview) -> None:
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[self._transfer(self._socket.send, unsent, self.stall_timeout) :]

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
            if count := self._transfer(self._socket.recv_into, buffer, self.stall_timeout):
                return count
            self.failure = EndOfStreamError("The other side closed the connection")
        except OSError as error:
            self.failure = error.with_traceback(None)  # The traceback would keep `buffer` alive.
        return 0

    def peek(self, timeout: float) -> bytes:
        """The start of what arrives within `timeout`, if anything does. It stays to be read."""
        scratch = memoryview(bytearray(64))
        with contextlib.suppress(TimeoutError):
            count = self._transfer(self._socket.recv_into, scratch, timeout)
            self._peeked = bytes(scratch[:count])
        return self._peeked

    def has_input(self, timeout: float) -> bool:
        """Whether the other side sends something, or disconnects, within `timeout`."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return bool(selector.select(timeout))

    def readable(self) -> bool:
        return True

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def close(self) -> None:
        """Does nothing, since `http.client` calls it after each reply. See `disconnect`."""

    def disconnect(self) -> None:
        self._socket.close()

    def _transfer(
        self, move: Callable[[memoryview], int], buffer: memoryview, stall_timeout: float
    ) -> int:
        backlog, quiet_since = None, 0.0
        while True:
            fs.check_cancelled()
            try:
                return move(buffer)
            except TimeoutError as error:
                if error.errno == errno.ETIMEDOUT:  # The kernel gave up; our poll has no errno.
                    raise
            if (queued := self._send_backlog()) != backlog:
                backlog, quiet_since = queued, time.monotonic()
            elif time.monotonic() - quiet_since >= stall_timeout:
                raise TimeoutError(f"The connection was silent for {stall_timeout:g} s")

    def _send_backlog(self) -> bytes:
        """Changes while the kernel is still delivering what we sent, which is progress too."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        return b""
