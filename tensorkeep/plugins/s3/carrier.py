"""boto builds and signs each request, and reads the answer. This carries them.

An object's bytes never pass through boto, whose own connections copy them, time out in the middle
of a slow upload, and cannot be cancelled. The hook is botocore's documented `before-send` event.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse

from tensorkeep import filesystem as fs

from ..network.route import Route
from ..network.transport import Transport
from .replies import check_success

Receiver = Callable[[HTTPResponse], object]

_cargo: ContextVar[tuple[fs.Rope | None, Receiver | None]] = ContextVar("tensorkeep_s3_cargo")


@contextlib.contextmanager
def carrying(content: fs.Rope | None, receive: Receiver | None) -> Iterator[None]:
    """Within this, a PUT sends `content`, and `receive` gets the reply to a ranged GET.

    Any other request is one that boto makes on the side, for instance to find a bucket's region.
    """
    token = _cargo.set((content, receive))
    try:
        yield
    finally:
        _cargo.reset(token)


class Carrier:
    """The connections of one store. Each bucket and region may have a host of its own."""

    def __init__(self, patience: float) -> None:
        self.authorities: str | None = None
        """The CA bundle of the AWS configuration."""
        self._patience = patience
        self._transports: dict[str, Transport] = {}
        self._lock = threading.Lock()

    def send(self, request: Any, event_name: str, **details: object) -> Any:
        content, receive = _cargo.get()
        operation = event_name.rpartition(".")[2]
        url = urlsplit(request.url)
        origin = f"{url.scheme}://{url.netloc}"
        if content is not None and request.method == "PUT":
            body = content.buffers
        else:
            body = [request.body] if request.body else []
        target, headers = request.url.removeprefix(origin), dict(request.headers)
        with self._transport(origin).exchange(
            request.method, target, headers, body, patience=self._patience
        ) as reply:
            is_success = 200 <= reply.status < 300
            if is_success and receive and "Range" in headers:
                check_success(operation, reply.headers)
                receive(reply)
                return AWSResponse(request.url, reply.status, {}, _Received(b""))
            answer = reply.read()
            if is_success:
                check_success(operation, reply.headers, answer.strip())
            return AWSResponse(request.url, reply.status, reply.headers, _Received(answer))

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def _transport(self, origin: str) -> Transport:
        with self._lock:
            if origin not in self._transports:
                route = Route(origin, authorities=self.authorities, trust_variable="AWS_CA_BUNDLE")
                self._transports[origin] = Transport(route)
            return self._transports[origin]


@dataclass
class _Received:
    """A reply's body, in the form in which boto reads one."""

    content: bytes

    def stream(self) -> Iterator[bytes]:
        yield self.content
