"""Running calls side by side, and stopping them all when one fails or the user interrupts."""

import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from functools import partial
from typing import Generic, TypeVar

from ..process.threads import POLL_SECONDS, Latch, Task, check_interrupt, run_shielded

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The failures of each `run_parallel` or `BackgroundCall` that this call is nested in.
_scopes: contextvars.ContextVar[tuple[list[BaseException], ...]] = contextvars.ContextVar(
    "tensorkeep_scopes", default=()
)


def check_cancelled() -> None:
    """Raise `CancelledError` if the transfer that this call is part of has been given up.

    A plugin calls it between the steps of a long op, and while it waits. It is also where Ctrl-C
    arrives, as `KeyboardInterrupt`.
    """
    check_interrupt()
    if any(_scopes.get()):
        raise CancelledError


def sleep(seconds: float) -> None:
    """Like `time.sleep`, but ends early through `check_cancelled`."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, POLL_SECONDS))


def run_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], *, workers: int
) -> list[_Result]:
    """`function` of each item, in order, on up to `workers` threads.

    The first failure cancels the rest and is raised once all have stopped, so nothing touches the
    caller's buffers afterwards. Threads last for one call: there is no pool for a fork to break.
    """
    jobs = list(items)
    run = partial(_run_jobs, function, jobs, threads := min(workers, len(jobs)))
    return run_shielded(run, patience=math.inf) if threads > 1 else run()


def _run_jobs(
    function: Callable[[_Item], _Result], jobs: list[_Item], threads: int
) -> list[_Result]:
    results: dict[int, _Result] = {}
    failures: list[BaseException] = []
    pending = iter(range(len(jobs)))
    running: list[Latch] = []
    lock = threading.Lock()

    def work() -> None:
        _scopes.set((*_scopes.get(), failures))
        try:
            while True:
                with lock:
                    index = next(pending, None)
                if index is None:
                    return
                check_cancelled()
                results[index] = function(jobs[index])
        except BaseException as error:
            failures.append(error)

    def assist() -> None:
        done = Latch()
        running.append(done)  # A thread that gets here after the wait finds no work to do.
        try:
            work()
        finally:
            done.set()

    try:
        for _ in range(threads - 1):
            run = contextvars.copy_context().run
            try:
                threading.Thread(target=run, args=(assist,), name="tensorkeep", daemon=True).start()
            except RuntimeError:  # Out of threads, or the interpreter is exiting: make do.
                break
        contextvars.copy_context().run(work)
        for done in running:
            while not done.wait(POLL_SECONDS):
                check_interrupt()
    except BaseException as interrupt:
        failures.append(interrupt)
        for done in running:
            done.wait()
    if failures:
        # An interrupt outranks the errors that it may have caused.
        raise next((e for e in failures if not isinstance(e, Exception)), failures[0])
    return [results[index] for index in range(len(jobs))]


class BackgroundCall(Generic[_Result]):
    """`function()` on a thread of its own, where `check_cancelled` answers to `cancel` alone.

    It outlives the op that starts it, so it must not use that op's buffers.
    """

    def __init__(self, function: Callable[[], _Result]) -> None:
        self._cancelled: list[BaseException] = []
        self._error: BaseException | None = None
        task = Task(partial(self._run, function), contextvars.Context())
        self._ended = task.ended
        task.start()

    def cancel(self) -> None:
        """Ask it to stop, without waiting."""
        self._cancelled.append(CancelledError())

    def wait(self, timeout: float) -> bool:
        """Whether it has ended, or does so within `timeout` seconds."""
        return self._ended.wait(timeout)

    def result(self) -> _Result:
        """What it returns or raises. The wait ends early through `check_cancelled`."""
        while not self.wait(POLL_SECONDS):
            check_cancelled()
        if self._error:
            raise self._error
        return self._result

    def _run(self, function: Callable[[], _Result]) -> None:
        _scopes.set((self._cancelled,))
        try:
            self._result = function()
        except BaseException as error:
            self._error = error
