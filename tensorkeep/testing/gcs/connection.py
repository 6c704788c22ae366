"""One client's connection: HTTP in and out, and the faults that happen on the wire."""

import contextlib
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, Any

import numpy as np

from .messages import ApiError, Reply, Request
from .mishaps import Mishap

if TYPE_CHECKING:
    from .server import Listener

_DRIP_SECONDS = 0.05
_HTML = b"<!DOCTYPE html><html><title>Error</title><p>The server encountered an error.</html>"


class Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Listener"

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
