"""HTTP to one endpoint, from and into the caller's buffers, over connections that are reused.

It stands on `http.client`, whose `readinto` costs half the CPU of an asyncio client's stream.
"""

import base64
import collections
import contextlib
import errno
import http.client
import os
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from urllib.parse import SplitResult, unquote, urlsplit

from .wire import Wire, dial

Body = Sequence[bytes | memoryview]

_MAX_IDLE_SECONDS = 30.0  # Routers forget idle connections without telling either end.
_GATHER_BYTES = 256 << 10
_SETTLE_SECONDS = 1.0


class Transport:
    def __init__(self, endpoint: str) -> None:
        self._url = _parse(endpoint, "The GCS endpoint")
        self._host = self._url.netloc.rpartition("@")[2]
        self.root = self._url.path.rstrip("/").removesuffix("/storage/v1")
        self.endpoint = f"{self._url.scheme}://{self._host}{self.root}"
        self._proxy = _proxy_for(self._url.scheme, self._host)
        self._tls = _tls_context() if self._url.scheme == "https" else None
        self._idle: collections.deque[tuple[Wire, float]] = collections.deque()

    @contextlib.contextmanager
    def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Body, *, patience: float
    ) -> Iterator[http.client.HTTPResponse]:
        """Send one request. Failures that are worth a retry raise as `RetryPolicy` expects."""
        wire = self._reuse() or self._connect(patience)
        wire.patience = patience
        reusable = False
        try:
            response = self._ask(wire, method, target, headers, body)
            yield response
            reusable = response.isclosed() and not (response.will_close or response.length)
        except (http.client.HTTPException, ConnectionError) as error:
            if wire.failure or isinstance(error, http.client.HTTPException):
                raise self._broken(wire.failure or error) from error
            raise
        finally:
            if reusable:
                self._idle.append((wire, time.monotonic()))
            else:
                wire.hang_up()

    def close(self) -> None:
        while wire := self._reuse():
            wire.hang_up()

    def _ask(
        self, wire: Wire, method: str, target: str, headers: Mapping[str, str], body: Body
    ) -> http.client.HTTPResponse:
        fields = {"Host": self._host, **headers}
        if self._proxy and not self._tls:
            target = f"http://{self._host}{target}"
            fields |= _proxy_login(self._proxy)
        if method != "GET":
            fields["Content-Length"] = str(sum(map(len, body)))
        connection = http.client.HTTPConnection(self._host)
        connection.sock = wire  # type: ignore[assignment, unused-ignore]
        try:
            connection.request(method, target, headers=fields)
            for buffer in _gathered(body):
                wire.sendall(buffer)
        except OSError as error:
            raise self._broken(error) from error
        try:
            response = connection.getresponse()
        except (CancelledError, KeyboardInterrupt):
            if method != "GET":  # Let it land now, rather than after the clean-up that follows.
                wire.has_input(_SETTLE_SECONDS)
            raise
        if wire.failure:  # http.client takes headers that were cut short for whole ones.
            raise http.client.IncompleteRead(b"")
        return response

    def _reuse(self) -> Wire | None:
        while True:
            try:
                wire, since = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - since < _MAX_IDLE_SECONDS and not wire.has_input(0):
                return wire
            wire.hang_up()

    def _connect(self, patience: float) -> Wire:
        first_hop = self._proxy or self._url
        host, port = first_hop.hostname or "", _port(first_hop)
        connection: http.client.HTTPConnection
        if self._tls:
            connection = http.client.HTTPSConnection(
                host, port, timeout=patience, context=self._tls
            )
            if self._proxy:
                login = _proxy_login(self._proxy)
                connection.set_tunnel(self._url.hostname or "", _port(self._url), login)
        else:
            connection = http.client.HTTPConnection(host, port, timeout=patience)
        try:
            return dial(connection)
        except ssl.SSLCertVerificationError as error:
            raise OSError(
                errno.EPROTO,
                f"The certificate of {self._host} is not trusted ({error.verify_message}); "
                "if a proxy signs it, name the proxy's authority in SSL_CERT_FILE",
            ) from error
        except (OSError, http.client.HTTPException) as error:
            raise self._broken(error) from error

    def _broken(self, error: Exception) -> OSError:
        kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
        return kind(f"{self._host}: {str(error) or type(error).__name__!s:.200}")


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


def _parse(address: str, what: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(address.strip() if "://" in address else f"http://{address.strip()}")
        if (
            url.scheme in ("http", "https")
            and url.hostname
            and _port(url)
            and " " not in url.netloc
        ):
            return url
    shown = address.rpartition("@")[2]
    raise ValueError(f"{what} must look like https://host or http://host:port, not {shown!r}")


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _proxy_for(scheme: str, host: str) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(host):
        return None
    proxy = _parse(address, f"The proxy for {scheme}")
    if proxy.scheme != "http":
        raise ValueError(f"The proxy for {scheme} must be an http:// one; TLS runs through it")
    return proxy


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}


def _tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, and those that `requests` would."""
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where())
    return context
