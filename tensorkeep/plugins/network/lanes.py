"""The limit on a store's requests in flight."""

import threading

from tensorkeep import filesystem as fs

from .wire import TICK_SECONDS


class Lanes:
    """`with lanes:` waits for a free one, so that nested parallel work stays within the limit."""

    def __init__(self, count: int) -> None:
        if count < 1:
            raise ValueError(f"The option connections must be at least 1, not {count}")
        self._free = threading.Semaphore(count)

    def __enter__(self) -> None:
        fs.check_cancelled()
        while not self._free.acquire(timeout=TICK_SECONDS):
            fs.check_cancelled()

    def __exit__(self, *exception: object) -> None:
        self._free.release()
