"""The server's lifetime, and what a test can ask of it."""

import collections
import contextlib
import socket
import socketserver
import ssl
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

from .api import Api
from .buckets import Buckets
from .connection import Connection
from .messages import ApiError, Request
from .mishaps import Kind, Mishap, Mishaps

_REQUESTS_KEPT = 100_000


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
        if (
            tls
        ):  # Each handshake is left to its connection's thread, so that none holds up the rest.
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
