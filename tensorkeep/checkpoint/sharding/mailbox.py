"""Messages of any size, under one prefix of an engine's key-value store."""

from typing import Any

import msgspec

from ...runtime.table import KeyValueStore

_MAX_VALUE_SIZE = 1 << 20  # The engines refuse values of a few MiB.
_COUNT_SIZE = 4


class Mailbox:
    def __init__(self, store: KeyValueStore, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def put(self, key: str, message: object) -> None:
        """Leave `message`, which is not None. It becomes visible all at once."""
        data = msgspec.msgpack.encode(message)
        first, *rest = (
            data[at : at + _MAX_VALUE_SIZE] for at in range(0, len(data), _MAX_VALUE_SIZE)
        )
        for name, value in zip(self._sequels(key, len(rest)), rest, strict=True):
            self._store.set(name, value)
        self._store.set(self._prefix + key, len(rest).to_bytes(_COUNT_SIZE) + first)

    def peek(self, key: str, kind: Any = Any) -> Any:
        """The short message under `key`, or None."""
        value = self._store.get(self._prefix + key)
        return None if value is None else msgspec.msgpack.decode(value[_COUNT_SIZE:], type=kind)

    def take(self, key: str) -> Any:
        """Remove and return the message under `key`, or None. Each key has one taker."""
        if (first := self._store.get(self._prefix + key)) is None:
            return None
        sequels = self._sequels(key, int.from_bytes(first[:_COUNT_SIZE]))
        values = [first[_COUNT_SIZE:], *(self._store.get(name) or b"" for name in sequels)]
        for name in (self._prefix + key, *sequels):
            self._store.delete(name)
        return msgspec.msgpack.decode(b"".join(values))

    def _sequels(self, key: str, count: int) -> list[str]:
        return [f"{self._prefix}{key}+{number}" for number in range(count)]
