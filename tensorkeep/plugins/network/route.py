"""The way to one endpoint: its address, any proxy before it, and whose certificates to trust."""

import base64
import contextlib
import errno
import http.client
import os
import re
import socket
import ssl
import urllib.request
from urllib.parse import SplitResult, unquote, urlsplit

from tensorkeep import filesystem as fs

from .text import printable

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
