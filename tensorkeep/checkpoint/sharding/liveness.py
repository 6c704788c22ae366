"""Telling a slow rank from a dead one: only a heartbeat that has stopped counts against it."""

import math
import os
import time
from collections.abc import Iterable, Sequence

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
