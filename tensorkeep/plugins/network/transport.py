"""The way to one endpoint: its address, any proxy before it, and whose certificates to trust."""

import base64
import collections
import contextlib
import errno
import http.client
import os
import re
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead
from urllib.parse import SplitResult, unquote, urlsplit

from tensorkeep import filesystem as fs

from .errors import printable
from .sockets import TICK_SECONDS, Wire

_DEFAULT_PORTS = {"http": 80, "https": 443}
_TUNNEL_DENIED = re.compile(r"Tunnel connection failed: (403|407)")  # http.client has no more.
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a certificate of another host or address.


class Route:
    def __init__(
        self,
        endpoint: str,
        *,
        authorities: str | None = None,
        trust_variable: str = "SSL_CERT_FILE",
    ) -> None:
        """`authorities` is the only CA bundle to trust. Users name one in `trust_variable`."""
        self.url = url = _parse(endpoint)
        name = url.hostname or ""
        name = f"[{name}]" if ":" in name else name
        self.host = f"{name}:{_port(url)}".removesuffix(f":{_DEFAULT_PORTS[url.scheme]}")
        """As the Host header has it, and as signatures cover it."""
        self._proxy = _proxy_for(url.scheme, self.host)
        self._tls = _tls_context(authorities) if url.scheme == "https" else None
        self._trust_variable = trust_variable

    def address(self, target: str) -> tuple[str, dict[str, str]]:
        """What to request for `target`, and the headers that get it there."""
        if self._proxy and not self._tls:
            return f"http://{self.host}{target}", {"Host": self.host, **_proxy_login(self._proxy)}
        return target, {"Host": self.host}

    def connect(self, timeout: float) -> socket.socket:
        first_hop = self._proxy or self.url
        host, port = first_hop.hostname or "", _port(first_hop)
        connection: http.client.HTTPConnection
        if self._tls:
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
            if self._proxy:
                login = _proxy_login(self._proxy)
                connection.set_tunnel(self.url.hostname or "", _port(self.url), login)
        else:
            connection = http.client.HTTPConnection(host, port, timeout=timeout)
        try:
            # On a thread of its own, since nothing can cut short a look-up or a handshake.
            return fs.BackgroundCall(lambda: _socket_of(connection)).result()
        except ssl.SSLCertVerificationError as error:
            remedy = f"name its CA in {self._trust_variable}"
            raise OSError(
                errno.EPROTO,
                f"The certificate of {self.host} ({error.verify_message}) is not trusted; "
                + ("check the endpoint" if error.verify_code in _WRONG_NAME else remedy),
            ) from error
        except (OSError, http.client.HTTPException) as error:
            if denied := _TUNNEL_DENIED.match(str(error)):
                raise self.denied_by_proxy(int(denied[1])) from None
            raise self.broken(error) from error

    def broken(self, error: Exception) -> OSError:
        """`error` as one that `RetryPolicy` takes to be worth another try."""
        kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
        return kind(f"{self}: {printable(str(error)) or type(error).__name__}")

    def denied_by_proxy(self, status: int) -> OSError:
        remedy = f"check the login in {self.url.scheme}_proxy, or list the host in no_proxy"
        return PermissionError(errno.EACCES, f"The way to {self} was denied ({status}); {remedy}")

    def __str__(self) -> str:
        if self._proxy:
            return f"{self.host} through the proxy {self._proxy.hostname}:{_port(self._proxy)}"
        return self.host


def _socket_of(connection: http.client.HTTPConnection) -> socket.socket:
    with contextlib.closing(connection):
        connection.connect()
        connected: socket.socket = connection.sock
        connection.sock = None
        return connected


def _parse(address: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(address.strip() if "://" in address else f"http://{address.strip()}")
        if url.scheme in _DEFAULT_PORTS and url.hostname and _port(url) and " " not in url.netloc:
            return url
    shown = address.rpartition("@")[2]
    raise ValueError(f"The endpoint must look like https://host or http://host:port, not {shown!r}")


def _port(url: SplitResult) -> int:
    return url.port or _DEFAULT_PORTS[url.scheme]


def _proxy_for(scheme: str, host: str) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    kind = scheme if scheme in proxies else "all"
    if kind not in proxies or urllib.request.proxy_bypass(host):
        return None
    with contextlib.suppress(ValueError):
        proxy = _parse(proxies[kind])
        # A bare "/" in a password would make the user's name pass for the host.
        if proxy.scheme == "http" and "@" not in proxy.path + proxy.query + proxy.fragment:
            return proxy
    raise ValueError(
        f"{kind}_proxy must look like http://host:port, with any login percent-encoded. SOCKS and "
        f"https:// proxies are not supported; to do without one, list {host} in no_proxy"
    )


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}


def _tls_context(authorities: str | None) -> ssl.SSLContext:
    """Trusts `authorities` alone, or else the system's and those that `requests` would."""
    import certifi

    path = authorities or os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where()
    # Not the default context, which from Python 3.13 refuses private CAs that boto accepts.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not authorities:
        context.load_default_certs()
    try:
        context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
    except OSError as error:  # As it is, it would read as a missing object.
        raise ValueError(f"The CA bundle {path!r} cannot be loaded: {error}") from None
    return context


Body = Sequence[bytes | memoryview]

_MAX_IDLE_SECONDS = 30.0  # Routers forget idle connections without telling either end.
_GATHER_BYTES = 256 << 10
_ANSWER_SECONDS = 1.0  # The wait for an answer that we can do without.
_READS = ("GET", "HEAD")
_FINAL_STATUS = re.compile(rb"HTTP/1\.\d [2-5]")


class Transport:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._idle: collections.deque[tuple[Wire, float]] = collections.deque()
        # A server that refuses an upload may hang up in the middle, and its reason may be lost.
        # Asking for leave to send costs a round trip, so it is done only after such a cut.
        self._asks_first = False

    @contextlib.contextmanager
    def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Body, *, patience: float
    ) -> Iterator[HTTPResponse]:
        """Send one request. Failures that are worth a retry raise as `RetryPolicy` expects."""
        wire = self._reuse() or Wire(self.route.connect(patience))
        wire.patience = patience
        connection = HTTPConnection(self.route.host)
        connection.sock = wire  # type: ignore[assignment, unused-ignore]
        reusable = False
        try:
            is_sent = self._send(connection, wire, method, target, headers, body)
            response = _response(connection, wire, method)
            if response.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                raise self.route.denied_by_proxy(response.status)
            if not is_sent and response.status < 300:
                raise ConnectionError(f"{self.route} accepted a request that it had not received")
            yield response
            is_read = response.isclosed() and not response.length
            reusable = is_sent and is_read and not response.will_close
        except (HTTPException, ConnectionError) as error:
            self._asks_first |= bool(body and wire.failure)
            if wire.failure or isinstance(error, HTTPException):
                error.__traceback__ = None  # From Python 3.12 on, a cycle that holds the buffers.
                raise self.route.broken(wire.failure or error) from error
            raise
        finally:
            if reusable:
                self._idle.append((wire, time.monotonic()))
            else:
                wire.hang_up()

    def close(self) -> None:
        while wire := self._reuse():
            wire.hang_up()

    def _send(
        self,
        connection: HTTPConnection,
        wire: Wire,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Body,
    ) -> bool:
        """Returns False if the server answered or hung up without waiting for the body."""
        target, fields = self.route.address(target)
        fields |= headers
        size = sum(map(len, body))
        if method not in _READS:
            fields["Content-Length"] = str(size)
        if asks_first := self._asks_first and size > 0:
            fields["Expect"] = "100-continue"
        try:
            connection.request(method, target, headers=fields)
            if asks_first:
                if _FINAL_STATUS.match(wire.peek(_ANSWER_SECONDS)):
                    return False
                self._asks_first = False
            for buffer in _gathered(body):
                wire.sendall(buffer)
        except OSError as error:
            self._asks_first |= size > 0
            if isinstance(error, TimeoutError):
                raise self.route.broken(error) from error
            return False  # What it said first can often still be read.
        return True

    def _reuse(self) -> Wire | None:
        while True:
            try:
                wire, since = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - since < _MAX_IDLE_SECONDS and not wire.has_input(0):
                return wire
            wire.hang_up()


def _response(connection: HTTPConnection, wire: Wire, method: str) -> HTTPResponse:
    try:
        response = connection.getresponse()
    except (CancelledError, KeyboardInterrupt):
        if method not in _READS:  # Let it land now, rather than after the clean-up that follows.
            wire.has_input(_ANSWER_SECONDS)
        raise
    if wire.failure:  # http.client takes headers that were cut short for whole ones.
        raise IncompleteRead(b"")
    return response


def _gathered(body: Body) -> Iterator[bytes | memoryview]:
    """`body` with runs of small buffers joined, since a copy is cheaper than a call for each."""
    run = bytearray()
    for buffer in body:
        large = len(buffer) >= _GATHER_BYTES
        if not large:
            run += buffer
        if large or len(run) >= _GATHER_BYTES:
            yield memoryview(run)
            run = bytearray()
        if large:
            yield buffer
    yield memoryview(run)


class Lanes:
    """`with lanes:` waits for a free one, so that nested parallel work stays within the limit."""

    def __init__(self, count: int) -> None:
        if count < 1:
            raise ValueError(f"The option connections must be at least 1, not {count}")
        self._free = threading.Semaphore(count)

    def __enter__(self) -> None:
        fs.check_cancelled()
        while not self._free.acquire(timeout=TICK_SECONDS):
            fs.check_cancelled()

    def __exit__(self, *exception: object) -> None:
        self._free.release()
