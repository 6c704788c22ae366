"""The server's lifetime, and what a test can ask of it."""

import collections
import contextlib
import socket
import socketserver
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from http.server import BaseHTTPRequestHandler
from typing import Any, Self

import numpy as np

from .api import Api
from .buckets import Buckets
from .messages import ApiError, Reply, Request
from .mishaps import Kind, Mishap, Mishaps

_REQUESTS_KEPT = 100_000
_DRIP_SECONDS = 0.05
_HTML = b"<!DOCTYPE html><html><title>Error</title><p>The server encountered an error.</html>"


class FakeGCS:
    """Cloud Storage's JSON API on loopback, in memory, for as long as the `with` block lasts.

    Every bucket exists, unless `buckets` names the ones that do. Paths are `bucket/name`.
    With a server's context in `tls`, it speaks HTTPS.
    """

    def __init__(
        self,
        *,
        port: int = 0,
        buckets: Iterable[str] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.token: str | None = None
        """If set, a request without this bearer token gets 401."""
        self._buckets = Buckets(buckets)
        scheme = "https" if tls else "http"
        self._listener = Listener(port, self, Api(self._buckets, scheme), tls)
        self.url = f"{scheme}://127.0.0.1:{self._listener.server_address[1]}"
        """For `endpoint=` or STORAGE_EMULATOR_HOST."""

    def __enter__(self) -> Self:
        serve = self._listener.serve_forever
        threading.Thread(target=serve, args=(0.05,), name="fake-gcs", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.stop()

    @property
    def requests(self) -> list[Request]:
        """The latest requests, each with `operation`, `bucket`, `name`, `query` and `headers`."""
        return list(self._listener.requests.copy())

    def names(self, bucket: str) -> list[str]:
        """Every object in `bucket`, sorted."""
        return sorted(self._buckets.objects(bucket).copy())

    def get(self, path: str) -> bytes:
        bucket, _, name = path.partition("/")
        try:
            return b"".join(self._buckets.get(bucket, name).chunks)
        except ApiError:
            raise FileNotFoundError(path) from None

    def put(self, path: str, data: bytes) -> None:
        """Store a new generation, as another client would."""
        bucket, _, name = path.partition("/")
        self._buckets.publish(bucket, name, [memoryview(bytes(data))], {})

    def unfinished_uploads(self) -> list[str]:
        """The paths of the resumable sessions that were neither finished nor cancelled."""
        return self._listener.api.unfinished()

    def inject(
        self,
        kind: Kind,
        *,
        on: str | None = None,
        match: str = "",
        times: int | None = 1,
        skip: int = 0,
        status: int = 503,
        after: int = 0,
        then: Callable[[], object] | None = None,
    ) -> Mishap:
        """Stage a fault, and return an object whose `hits` counts the requests that it struck.

        It concerns the operation `on` (stat, read, list, delete, batch, upload, start_upload,
        put_chunk, cancel_upload, compose, rewrite), on paths that contain `match`. It lets `skip`
        requests pass and strikes `times`, or all if None. `then` runs before the client finds out.

        - `error`, `html`: answer `status` in JSON, or with a proxy's HTML page.
        - `stall`, `cut`: go silent, or hang up, `after` bytes into an upload or a download.
        - `trickle`: move only `after` bytes every 50 ms.
        - `corrupt`: flip a bit in the request's body, or else in the reply's.
        - `lose_reply`: apply the request, and hang up.
        - `short`: keep at most `after` bytes of a resumable chunk, and say so with a 308.
        - `empty_page`: list nothing, but give a token for the next page.
        """
        mishap = Mishap(kind, on, match, times, skip, status, after, then)
        self._listener.mishaps.planned.append(mishap)
        return mishap

    def reset(self) -> None:
        """Forget the faults, the token and the requests. The objects stay."""
        self.token = None
        self._listener.mishaps.planned = []
        self._listener.requests.clear()


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port: int, fake: FakeGCS, api: Api, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", port), Connection)
        # Each handshake is left to its connection's thread, so that none holds up the rest.
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.fake = fake
        self.api = api
        self.mishaps = Mishaps()
        self.requests: collections.deque[Request] = collections.deque(maxlen=_REQUESTS_KEPT)
        self.stopping = threading.Event()
        self._clients: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._clients.add(request)
        super().process_request(request, client_address)

    def stop(self) -> None:
        self.stopping.set()
        with contextlib.suppress(OSError):  # Where it can, this ends the wait for a client at once.
            self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()
        for client in list(self._clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


class Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Listener

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The client left.
            super().handle()

    def serve(self) -> None:
        request = Request.parse(self.command, self.path, dict(self.headers.items()))
        self.server.requests.append(request)
        mishap = self.server.mishaps.draw(request)
        if mishap and mishap.kind in ("stall", "cut"):
            self._break_off(request, mishap)
            return
        drip = (mishap.after or 1) if mishap and mishap.kind == "trickle" else None
        reply = self._answer(request, self._receive_body(drip), mishap)
        if mishap and mishap.then:
            mishap.then()
        if mishap and mishap.kind == "lose_reply":
            self.close_connection = True
            return
        self._send_head(reply)
        self._send(reply.body, drip if request.operation == "read" else None)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = serve

    def _answer(self, request: Request, body: memoryview, mishap: Mishap | None) -> Reply:
        api, token = self.server.api, self.server.fake.token
        if token is not None and request.headers.get("authorization") != f"Bearer {token}":
            return ApiError(401, "Invalid Credentials").reply
        match mishap:
            case Mishap(kind="error", status=status):
                return ApiError(status, "An injected fault.").reply
            case Mishap(kind="html", status=status):
                return Reply(status, [_HTML], {"Content-Type": "text/html"})
            case Mishap(kind="short", after=after):
                return api.answer(request, body, keep=after)
            case Mishap(kind="empty_page"):
                return api.answer(request, body, empty=True)
            case Mishap(kind="corrupt") if body:
                return api.answer(request, _flipped([body]))
            case Mishap(kind="corrupt"):
                reply = api.answer(request, body)
                return Reply(reply.status, [_flipped(reply.body)], reply.headers)
        return api.answer(request, body)

    def _break_off(self, request: Request, mishap: Mishap) -> None:
        self.close_connection = True
        if length := int(self.headers.get("Content-Length", 0)):
            start = self._receive(min(mishap.after, length - 1))
            if request.operation == "put_chunk":
                self.server.api.answer(request, start, keep=len(start))
        elif request.operation == "read":
            reply = self._answer(request, memoryview(b""), None)
            self._send_head(reply)
            self._send([b"".join(reply.body)[:-1][: mishap.after]])
        if mishap.then:
            mishap.then()
        if mishap.kind == "stall":
            self.server.stopping.wait()

    def _receive_body(self, drip: int | None) -> memoryview:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._receive(int(self.headers.get("Content-Length", 0)), drip)
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0].strip() or b"0", 16):
            chunks.append(self._receive(size + 2)[:-2])
        self._receive(2)
        return memoryview(bytearray().join(chunks))

    def _receive(self, size: int, drip: int | None = None) -> memoryview:
        body = np.empty(size, np.uint8).data  # Unlike a bytearray, not zeroed, and in huge pages.
        for at in range(0, size, drip or size or 1):
            piece = body[at : at + (drip or size)]
            if self.rfile.readinto(piece) != len(piece):
                raise ConnectionError("The request was cut short")
            if drip:
                time.sleep(_DRIP_SECONDS)
        return body

    def _send_head(self, reply: Reply) -> None:
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(sum(map(len, reply.body))))
        self.end_headers()

    def _send(self, body: Sequence[bytes | memoryview], drip: int | None = None) -> None:
        for piece in filter(None, body):
            for at in range(0, len(piece), drip or len(piece)):
                self.wfile.write(piece[at : at + (drip or len(piece))])
                if drip:
                    time.sleep(_DRIP_SECONDS)


def _flipped(pieces: Sequence[bytes | memoryview]) -> memoryview:
    data = bytearray().join(pieces)
    if data:
        data[len(data) // 2] ^= 1
    return memoryview(data)
