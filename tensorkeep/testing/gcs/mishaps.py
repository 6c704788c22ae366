"""The faults that the server can be told to stage."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from .messages import OPERATIONS, Request

Kind = Literal[
    "error", "html", "stall", "cut", "trickle", "corrupt", "lose_reply", "short", "empty_page"
]
_ONLY_ON = {"short": "put_chunk", "empty_page": "list"}


@dataclass
class Mishap:
    """One injected fault. `FakeGCS.inject` explains the fields."""

    kind: Kind
    on: str | None
    match: str
    times: int | None
    skip: int
    status: int
    after: int
    then: Callable[[], object] | None
    hits: int = 0
    """How many requests it has struck."""

    def __post_init__(self) -> None:
        self.on = _ONLY_ON.get(self.kind, self.on)
        if self.kind not in get_args(Kind):
            raise ValueError(f"{self.kind!r} is not a fault; choose from {get_args(Kind)}")
        if self.on is not None and self.on not in OPERATIONS:
            raise ValueError(f"{self.on!r} is not an operation; choose from {sorted(OPERATIONS)}")


class Mishaps:
    def __init__(self) -> None:
        self.planned: list[Mishap] = []
        self._lock = threading.Lock()

    def draw(self, request: Request) -> Mishap | None:
        """The first planned fault that is due to strike `request`."""
        subject = f"{request.bucket}/{request.name}"
        with self._lock:
            for mishap in self.planned:
                concerned = mishap.on in (None, request.operation) and mishap.match in subject
                if concerned and mishap.skip:
                    mishap.skip -= 1
                elif concerned and mishap.hits != mishap.times:
                    mishap.hits += 1
                    return mishap
        return None
