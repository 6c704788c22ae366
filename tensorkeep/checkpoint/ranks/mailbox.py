"""Messages, failures and heartbeats, under one prefix of an engine's key-value store."""

import errno
import math
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

import msgspec
from msgspec import Struct

from ...filesystem import FileChangedError
from ...filesystem.errors import redact
from ...runtime.table import KeyValueStore
from ...runtime.tree.names import printable
from ..format.errors import CorruptCheckpointError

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
        for name, value in zip(self._continuations(key, len(rest)), rest, strict=True):
            self._store.set(name, value)
        self._store.set(self._prefix + key, len(rest).to_bytes(_COUNT_SIZE) + first)

    def peek(self, key: str, kind: Any = Any) -> Any:
        """The short message under `key`, or None."""
        value = self._store.get(self._prefix + key)
        return None if value is None else msgspec.msgpack.decode(value[_COUNT_SIZE:], type=kind)

    def take(self, key: str, kind: Any = Any) -> Any:
        """Remove and return the message under `key`, or None. Each key has one taker."""
        if (first := self._store.get(self._prefix + key)) is None:
            return None
        continuations = self._continuations(key, int.from_bytes(first[:_COUNT_SIZE]))
        values = [first[_COUNT_SIZE:], *(self._store.get(name) or b"" for name in continuations)]
        for name in (self._prefix + key, *continuations):
            self._store.delete(name)
        return msgspec.msgpack.decode(b"".join(values), type=kind)

    def _continuations(self, key: str, count: int) -> list[str]:
        return [f"{self._prefix}{key}+{number}" for number in range(count)]


_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(FileChangedError, FileExistsError, FileNotFoundError, NotADirectoryError),
        *(PermissionError, TimeoutError, ConnectionError, OSError),
        *(CorruptCheckpointError, MemoryError, TypeError, ValueError, RuntimeError),
    )
}
_MAX_MESSAGE = 8000
_OUT_OF_STEP = "_ranks_are_out_of_step"


class Failure(Struct, frozen=True):
    """One rank's failure as plain data, from which the others raise the same kind of error."""

    kind: str
    message: str
    code: int | None = None
    damaged: str = ""
    """The URI in a `CorruptCheckpointError`."""
    is_out_of_step: bool = False
    """Whether a rank was missing, or was making another call."""
    missed: str = ""
    """The subject of the operation, if some rank may never make this call."""
    moment: int = 0
    """When that call was made, by the job's clock."""

    @classmethod
    def of(cls, error: BaseException, rank: int, subject: str) -> Self:
        kind = next(
            (name for name, kind in _KINDS.items() if isinstance(error, kind)), "RuntimeError"
        )
        if isinstance(error, CorruptCheckpointError):
            problem = f"{printable(error.problem)}, as rank {rank} found"
            return cls(kind, problem, None, printable(error.uri))
        cause = str(error) if kind == type(error).__name__ else f"{type(error).__name__}: {error}"
        cause = printable(redact(cause)[:_MAX_MESSAGE])
        code = error.errno if isinstance(error, OSError) else None
        message = f"The {subject} was stopped by rank {rank}: {cause}"
        return cls(kind, message, code, is_out_of_step=hasattr(error, _OUT_OF_STEP))

    @classmethod
    def timeout(cls, subject: str, problem: str) -> Self:
        message = f"The {subject} was given up: {problem}"
        return cls("TimeoutError", message, errno.ETIMEDOUT, is_out_of_step=True)

    @classmethod
    def disagreement(cls, problem: str) -> Self:
        message = f"The ranks disagree: {problem}. All must make the same calls in the same order"
        return cls("ValueError", message, is_out_of_step=True)

    def error(self) -> Exception:
        kind = _KINDS[self.kind]
        if kind is CorruptCheckpointError:
            return CorruptCheckpointError(self.damaged, self.message)
        error = kind(self.message) if self.code is None else kind(self.code, self.message)
        if self.is_out_of_step:
            setattr(error, _OUT_OF_STEP, True)
        return error


TIMEOUT_VARIABLE = "TENSORKEEP_RANK_TIMEOUT"
GONE = -1
"""The last beat of a rank that has left."""

_ARRIVAL_SECONDS = 600.0
_SILENCE_SECONDS = 20.0
_RANKS_SHOWN = 16


class Liveness:
    """When each watched rank was last heard from, by this process's own clock."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self.arrival, self.silence = time_limits()
        self._heard: dict[int, tuple[int | None, float]] = dict.fromkeys(
            ranks, (None, time.monotonic())
        )

    @property
    def ranks(self) -> list[int]:
        return list(self._heard)

    def hear(self, rank: int, beat: int | None) -> None:
        if beat is not None and beat != self._heard[rank][0]:
            self._heard[rank] = beat, time.monotonic()

    def is_lost(self, rank: int, *, since: float) -> bool:
        """Whether `rank` has fallen silent, or has not come in the time `since` it was awaited."""
        beat, when = self._heard[rank]
        deadline = when + self.silence
        if beat is None:
            deadline = min(since + self.silence, when + self.arrival)
        return time.monotonic() > deadline

    def complaint(self, now: float) -> str | None:
        """Who is overdue, given that every rank's beat was looked up after `now`."""
        quiet = [(rank, beat, now - when) for rank, (beat, when) in self._heard.items()]
        if dead := [r for r, beat, seconds in quiet if beat is not None and seconds > self.silence]:
            return f"no sign of life came from {ranks_named(dead)} for {self.silence:g} s"
        if late := [r for r, beat, seconds in quiet if beat is None and seconds > self.arrival]:
            return (
                f"{ranks_named(late)} did not join within {self.arrival:g} s. Every rank has to "
                f"make this call; {TIMEOUT_VARIABLE} sets the limit"
            )
        return None


def ranks_named(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:_RANKS_SHOWN]))
    more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}{more}"


def time_limits() -> tuple[float, float]:
    """The seconds that a rank may take to arrive, and may then stay silent."""
    if not (text := os.environ.get(TIMEOUT_VARIABLE, "").strip()):
        return _ARRIVAL_SECONDS, _SILENCE_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{TIMEOUT_VARIABLE} is a positive number of seconds, not {text!r}")
    return seconds, seconds
