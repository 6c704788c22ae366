"""A part of a key-value store that no earlier start of the job has written to.

A launcher's store may outlive the ranks, with the keys of those that died, and its count of
restarts may differ from machine to machine. So rank 0 draws a prefix, and gives it to each rank in
reply to a random greeting, which tells that reply from a stale one.
"""

import atexit
import secrets
import threading

from ..table import KeyValueStore

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0
"""How long the first call waits, so as to see what the ranks that are already here have written."""


class FreshStore:
    """A `KeyValueStore` under that prefix. A rank holds its writes back until it has the prefix."""

    def __init__(self, store: KeyValueStore, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._token = secrets.token_hex(8).encode()
        self._prefix = None if rank else self._token.decode()
        self._unsent: dict[str, bytes] = {}
        self._error: ConnectionError | None = None
        self._lock, self._first_call = threading.Lock(), threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._meet, name="tensorkeep-meet", daemon=True)

    def get(self, key: str) -> bytes | None:
        self._start()
        with self._lock:
            return self._store.get(self._prefix + key) if self._prefix else self._unsent.get(key)

    def set(self, key: str, value: bytes) -> None:
        self._start()
        with self._lock:
            if self._prefix:
                self._store.set(self._prefix + key, value)
            else:
                self._unsent[key] = value

    def delete(self, key: str) -> None:
        self._start()
        with self._lock:
            if self._prefix:
                self._store.delete(self._prefix + key)
            else:
                self._unsent.pop(key, None)

    def _start(self) -> None:
        with self._first_call:
            if self._thread.ident is None:
                # A thread that is still in the store's C++ code at exit aborts the process.
                atexit.register(self._close)
                self._thread.start()
                self._thread.join(_GRACE_SECONDS)
        if self._error:
            raise ConnectionError(*self._error.args)

    def _close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _meet(self) -> None:
        try:
            (self._greet if self._rank else self._welcome)()
        except ConnectionError as error:
            self._error = error
        finally:
            atexit.unregister(self._close)

    def _welcome(self) -> None:
        awaited = list(range(1, self._size))
        while awaited := [rank for rank in awaited if not self._reply_to(rank)]:
            if self._closing.wait(_POLL_SECONDS):
                return

    def _reply_to(self, rank: int) -> bool:
        """Whether `rank` has the prefix, which it shows by saying it back."""
        greeting = self._store.get(f"tensorkeep/greeting-{rank}")
        if greeting and greeting != self._token:
            self._store.set(f"tensorkeep/reply-{rank}", greeting + self._token)
        return greeting == self._token

    def _greet(self) -> None:
        store, rank = self._store, self._rank
        store.set(f"tensorkeep/greeting-{rank}", self._token)
        while not (reply := store.get(f"tensorkeep/reply-{rank}") or b"").startswith(self._token):
            if self._closing.wait(_POLL_SECONDS):
                return
        prefix = reply.removeprefix(self._token)
        with self._lock:
            self._prefix = prefix.decode()
            # In the order of writing, since a reader takes a message's last key to mean all of it.
            while self._unsent:
                key = next(iter(self._unsent))
                store.set(self._prefix + key, self._unsent.pop(key))
        store.set(f"tensorkeep/greeting-{rank}", prefix)
