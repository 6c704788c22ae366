"""GET requests for ranges, made to look synchronous, with Python's own errors."""

import asyncio
import errno
import re
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Self, TypeVar

import aiohttp
import yarl

from tensorkeep import filesystem as fs

from .generic import outlast_exit

_Result = TypeVar("_Result")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")
_READ_BUFFER_BYTES = 1 << 20
_POLL_SECONDS = 0.05


class Session:
    """Connections made with the options of an fsspec filesystem, on fsspec's event loop.

    Its own session is not used: a forked child would try to close that one, and hang.
    """

    def __init__(self, client: Any, stall_timeout: float) -> None:
        self.loop: asyncio.AbstractEventLoop = client.loop
        outlast_exit(client)
        stall = aiohttp.ClientTimeout(sock_connect=stall_timeout, sock_read=stall_timeout)
        self._options = {"timeout": stall, "read_bufsize": _READ_BUFFER_BYTES, **client.kwargs}
        # Honour proxy variables, and follow a signed redirect letter for letter.
        settings = {"trust_env": True, "requote_redirect_url": False, **client.client_kwargs}
        self._session: Any = self.run(lambda: client.get_client(**settings))

    def get(self, url: str, start: int, stop: int) -> "Reply":
        ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options = self._options | {"headers": {**self._options.get("headers", {}), **ours}}
        exact = yarl.URL(url, encoded=True)
        return Reply(self, self.run(lambda: self._session.get(exact, **options)), start)

    def close(self) -> None:
        """Waits only briefly, since the collector may call this on the loop's own thread."""
        wait([asyncio.run_coroutine_threadsafe(self._session.close(), self.loop)], _POLL_SECONDS)

    def run(self, function: Callable[[], Awaitable[_Result]]) -> _Result:
        async def translated() -> _Result:
            try:
                return await function()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise _translate(error) from None  # Its text holds the URL, secrets and all.

        future = asyncio.run_coroutine_threadsafe(translated(), self.loop)
        try:
            while True:
                fs.check_cancelled()
                if wait([future], _POLL_SECONDS).done:
                    return future.result()
        finally:
            future.cancel()


class Reply:
    """The answer to a request for bytes from `start` on, with its body still to be read."""

    def __init__(self, session: Session, response: aiohttp.ClientResponse, start: int) -> None:
        self._session, self._response = session, response
        try:
            self._interpret(self._response, start)
        except BaseException:
            self.close()
            raise

    def _interpret(self, response: Any, start: int) -> None:
        status, headers = response.status, response.headers
        if status not in (200, 206, 416):
            raise _error_for(status)
        encoded = headers.get("Content-Encoding", "identity") != "identity"
        content_range = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        self.is_whole = status == 200
        """The server ignored the range, and is sending the file from its start."""
        self.is_past_end = status == 416
        self.size: int | None = None
        """Of the whole file, if the server says."""
        if status == 206 and (encoded or not content_range or content_range[1] != str(start)):
            raise OSError(errno.EPROTO, "The server sent other bytes than the range asked for")
        if self.is_whole:
            self.size = None if encoded else response.content_length
        elif content_range and content_range[2] != "*":
            self.size = int(content_range[2])
        self.etag: str | None = headers.get("ETag")
        modified = parsedate_tz(headers.get("Last-Modified", ""))
        self.mtime_ns = mktime_tz(modified) * 10**9 if modified else None
        self.is_index = response.url.path.endswith("/") and response.content_type == "text/html"

    @property
    def version(self) -> str | None:
        """Only a strong ETag promises that the bytes are the same."""
        return self.etag if self.etag and not self.etag.startswith("W/") else None

    def next_chunk(self) -> bytes:
        """More of the body, or nothing at its end."""
        content = self._response.content
        chunk: bytes = b"" if content.at_eof() else self._session.run(content.readany)
        return chunk

    def close(self) -> None:
        self._session.loop.call_soon_threadsafe(self._response.release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _error_for(status: int) -> OSError:
    answer = f"The server answered HTTP {status}"
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, answer)
    if status in (401, 403, 407):
        return PermissionError(errno.EACCES, f"{answer}; check the URL's token, or set headers")
    if status in (408, 429, 500, 502, 503, 504):
        return ConnectionError(errno.EIO, answer)
    return OSError(errno.EIO, answer)


def _translate(error: Exception) -> OSError:
    if isinstance(error, TimeoutError):
        return TimeoutError(errno.ETIMEDOUT, "The server went silent")
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = getattr(error, "certificate_error", None) or error.os_error
        no_such_host = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME
        lasting = no_such_host or isinstance(error, aiohttp.ClientSSLError)
        kind = OSError if lasting else ConnectionError
        return kind(errno.EIO, f"Cannot connect to {error.host}:{error.port}: {cause}")
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
        return ConnectionError(errno.ECONNRESET, "The connection broke")
    return OSError(errno.EPROTO, f"The request failed with {type(error).__name__}")
