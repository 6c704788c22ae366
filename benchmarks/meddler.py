"""A loopback HTTP proxy that makes chosen requests go wrong, for benchmarks and tests alike.

with meddling(server_url) as proxy:
    proxy.on("PUT", "partNumber=2", refuse(503, "SlowDown"), times=3)
    write_to(proxy.endpoint)
"""

import contextlib
import http.client
import math
import random
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_HOST = "127.0.0.1"
_HOP_HEADERS = {"connection", "content-length", "expect", "transfer-encoding"}


@dataclass
class Request:
    method: str
    target: str
    headers: http.client.HTTPMessage


@dataclass
class Reply:
    status: int
    headers: list[tuple[str, str]]
    body: bytes = b""


class Exchange(BaseHTTPRequestHandler):
    """One request, and the steps from which an action builds its fate."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Meddler"

    def receive(self) -> bytes:
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError
        return body

    def forward(self, body: bytes | None = None) -> Reply:
        """Have the real server answer. The Host header stays, since signatures cover it."""
        body = self.receive() if body is None else body
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS}
        with contextlib.closing(self.server.connect_upstream()) as server:
            server.request(self.command, self.path, body or None, headers)
            reply = server.getresponse()
            return Reply(reply.status, reply.getheaders(), reply.read())

    def answer(self, reply: Reply, *, up_to: int | None = None) -> None:
        """Send `reply`, or its headers and only the start of its body."""
        self.send_response_only(reply.status)
        length = str(len(reply.body))
        for name, value in reply.headers:
            if name.lower() == "content-length" and self.command == "HEAD":
                length = value
            elif name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(memoryview(reply.body)[:up_to])

    def hang_up(self) -> None:
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def go_silent(self) -> None:
        self.server.silent.set()
        self.server.closing.wait()
        self.hang_up()

    def _serve(self) -> None:
        self.server.action_for(Request(self.command, self.path, self.headers))(self)

    do_DELETE = do_GET = do_HEAD = do_PATCH = do_POST = do_PUT = _serve


Action = Callable[[Exchange], object]


@dataclass
class _Rule:
    method: str
    text: str
    action: Action
    times: float
    rate: float


class Meddler(ThreadingHTTPServer):
    """A running proxy. Give clients `endpoint` in place of the server's."""

    request_queue_size = 256

    def __init__(self, upstream: str) -> None:
        super().__init__((_HOST, 0), Exchange)
        self._upstream = urlsplit(upstream)
        self.endpoint = f"http://{_HOST}:{self.server_port}"
        self.requests: list[Request] = []
        self.meddled = 0
        self.silent, self.closing = threading.Event(), threading.Event()
        self._rules: list[_Rule] = []
        self._random = random.Random(0)
        self._lock = threading.Lock()
        self._trust = ssl.create_default_context() if self._upstream.scheme == "https" else None

    def connect_upstream(self) -> http.client.HTTPConnection:
        if self._trust:
            return http.client.HTTPSConnection(_HOST, self._upstream.port, context=self._trust)
        return http.client.HTTPConnection(_HOST, self._upstream.port)

    def on(
        self, method: str, text: str, action: Action, *, times: float = math.inf, rate: float = 1.0
    ) -> None:
        """Hand `action` the requests of `method` ("*" for any) that have `text` in their target."""
        self._rules.append(_Rule(method, text, action, times, rate))

    def fail_at_random(self, rate: float) -> None:
        """Refuse, drop, or leave unanswered this share of all requests."""
        failures = [refuse(503, "SlowDown"), refuse(429, "TooMany"), Exchange.hang_up, lose_reply]
        self.on("*", "", lambda exchange: self._random.choice(failures)(exchange), rate=rate)

    def reset(self) -> None:
        self.requests, self._rules, self.meddled = [], [], 0
        self.silent.clear()

    def action_for(self, request: Request) -> Action:
        with self._lock:
            self.requests.append(request)
            for rule in self._rules:
                matches = rule.method in ("*", request.method) and rule.text in request.target
                if matches and rule.times and self._random.random() < rule.rate:
                    rule.times -= 1
                    self.meddled += 1
                    return rule.action
        return relay

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that goes away is what many tests are about."""


@contextlib.contextmanager
def meddling(endpoint: str, tls: ssl.SSLContext | None = None) -> Iterator[Meddler]:
    """Run a proxy in front of `endpoint`, a URL on loopback."""
    with Meddler(endpoint) as proxy:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, True, do_handshake_on_connect=False)
            proxy.endpoint = f"https://localhost:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()


def relay(exchange: Exchange) -> None:
    exchange.answer(exchange.forward())


def lose_reply(exchange: Exchange) -> None:
    exchange.forward()
    exchange.hang_up()


def respond(status: int, body: str) -> Action:
    """Answer in the server's place."""

    def action(exchange: Exchange) -> None:
        exchange.receive()
        exchange.answer(Reply(status, [], body.encode()))

    return action


def refuse(status: int, code: str) -> Action:
    return respond(status, f"<Error><Code>{code}</Code><Message>Refused</Message></Error>")
