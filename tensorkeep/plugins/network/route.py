"""The way to one endpoint: its address, any proxy before it, and whose certificates to trust."""

import base64
import contextlib
import errno
import http.client
import os
import socket
import ssl
import urllib.request
from urllib.parse import SplitResult, unquote, urlsplit

from tensorkeep import filesystem as fs

from .text import printable

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Route:
    def __init__(
        self,
        endpoint: str,
        *,
        authorities: str | None = None,
        trust_variable: str = "SSL_CERT_FILE",
    ) -> None:
        """`authorities` is a CA bundle, and `trust_variable` is where users can name one."""
        self.url = url = _parse(endpoint, "The endpoint")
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
            raise OSError(
                errno.EPROTO,
                f"The certificate of {self.host} ({error.verify_message}) is not trusted; "
                f"name its CA in {self._trust_variable}",
            ) from error
        except (OSError, http.client.HTTPException) as error:
            raise self.broken(error) from error

    def broken(self, error: Exception) -> OSError:
        """`error` as one that `RetryPolicy` takes to be worth another try."""
        kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
        return kind(f"{self.host}: {printable(str(error)) or type(error).__name__}")


def _socket_of(connection: http.client.HTTPConnection) -> socket.socket:
    with contextlib.closing(connection):
        connection.connect()
        connected: socket.socket = connection.sock
        connection.sock = None
        return connected


def _parse(address: str, what: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(address.strip() if "://" in address else f"http://{address.strip()}")
        if url.scheme in _DEFAULT_PORTS and url.hostname and _port(url) and " " not in url.netloc:
            return url
    shown = address.rpartition("@")[2]
    raise ValueError(f"{what} must look like https://host or http://host:port, not {shown!r}")


def _port(url: SplitResult) -> int:
    return url.port or _DEFAULT_PORTS[url.scheme]


def _proxy_for(scheme: str, host: str) -> SplitResult | None:
    address = urllib.request.getproxies().get(scheme)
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


def _tls_context(authorities: str | None) -> ssl.SSLContext:
    """Trusts the system's authorities, and `authorities` or else those that `requests` would."""
    import certifi

    path = authorities or os.environ.get("REQUESTS_CA_BUNDLE") or certifi.where()
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
    except OSError as error:  # As it is, it would read as a missing object.
        raise ValueError(f"The CA bundle {path!r} cannot be loaded: {error}") from None
    return context
