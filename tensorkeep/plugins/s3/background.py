"""A request that runs while its caller goes on."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from tensorkeep import filesystem as fs

from .sockets import POLL_SECONDS


class Background:
    """Runs `work` on a new thread, where `check_cancelled` answers to `cancel` alone."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.error: BaseException | None = None
        self.done = threading.Event()
        self._cancelled = False
        self._over = threading.Event()
        try:
            threading.Thread(target=self._run, args=(work,), name="tensorkeep", daemon=True).start()
        except RuntimeError:  # Out of threads, or the interpreter is exiting.
            self._run(work)

    def cancel(self) -> None:
        self._cancelled = True
        self._over.set()

    def result(self) -> None:
        """Wait for the work, and raise what it raised."""
        while not self.done.wait(POLL_SECONDS):
            fs.check_cancelled()
        if self.error:
            raise self.error

    def wait_until(self, deadline: float) -> bool:
        return self.done.wait(max(deadline - time.monotonic(), 0))

    def _run(self, work: Callable[[], object]) -> None:
        def perform() -> None:
            try:
                work()
            except BaseException as error:
                self.error = error
            self._over.set()

        def watch() -> None:
            self._over.wait()
            if self._cancelled:
                raise CancelledError  # Which cancels the job beside it.

        try:
            fs.run_parallel(lambda job: job(), [perform, watch], workers=2)
        except CancelledError as error:
            self.error = error
        finally:
            self.done.set()
