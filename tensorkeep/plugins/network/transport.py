"""HTTP to one endpoint, from and into the caller's buffers, over connections that are reused.

It stands on `http.client`, whose `readinto` costs half the CPU of an asyncio client's stream.
"""

import collections
import contextlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead

from .route import Route
from .wire import Wire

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
