"""Running totals for each scheme."""

import os
import threading
from collections import defaultdict

from ..cache.source import Tally

_NAMES = ("requests", "errors", "retries", "bytes_read", "bytes_written")


class Counters:
    """One scheme's totals. Each thread has its own share of them, so counting takes no lock."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._shares: defaultdict[tuple[int, str], int] = defaultdict(int)
        self.cache = Tally()

    def add(self, name: str, amount: int = 1) -> None:
        self._shares[threading.get_ident(), name] += amount

    def snapshot(self) -> dict[str, int]:
        totals = dict.fromkeys(_NAMES, 0)
        for (_, name), amount in self._shares.copy().items():
            totals[name] += amount
        return totals | {
            "cache_hits": self.cache.hits + self.cache.disk_hits,
            "cache_disk_hits": self.cache.disk_hits,
            "cache_misses": self.cache.misses,
        }


_by_scheme: dict[str, Counters] = {}


def counters_for(scheme: str) -> Counters:
    return _by_scheme.setdefault(scheme, Counters())


def metrics() -> dict[str, dict[str, int]]:
    """This process's totals for each scheme that it has used, counted at the plugin boundary."""
    return {scheme: counters.snapshot() for scheme, counters in _by_scheme.copy().items()}


def _start_from_zero() -> None:
    for counters in _by_scheme.values():
        counters.reset()


os.register_at_fork(after_in_child=_start_from_zero)
