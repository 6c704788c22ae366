"""Keeping our work off the main thread, where a signal can stop it between any two steps.

Python runs signal handlers on the main thread alone. One that raises, as Ctrl-C's does, can leave a
lock taken for good, even in the standard library's semaphores, events and futures. One that saves
can need the very lock that the code below it holds. So whatever shares state with other calls is
`shielded`: it runs on another thread, while the main thread waits and holds nothing.
"""

import contextlib
import contextvars
import functools
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Generic, ParamSpec, TypeVar

from .cpython import IMPORT_MACHINERY, current_frame, start_raw_thread
from .cpython import is_exiting as is_exiting

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

POLL_SECONDS = 0.05
_GRACE_SECONDS = 5.0  # A plugin that never calls `check_cancelled` must not disable Ctrl-C.
_LOCKING_MODULES = (IMPORT_MACHINERY, logging.Handler.handle.__code__.co_filename)

_interrupts: contextvars.ContextVar[list[BaseException]] = contextvars.ContextVar(
    "tensorkeep_interrupts"
)


class Latch:
    """Like `threading.Event`, but a waiter that is interrupted can never block the others."""

    def __init__(self) -> None:
        self.is_set = False
        self._process = os.getpid()
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        with contextlib.suppress(RuntimeError):  # It was open already.
            self._gate.release()

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether it is set, or becomes so within `timeout` seconds."""
        end = time.monotonic() + timeout
        while not self.is_set and (left := end - time.monotonic()) > 0:
            if os.getpid() != self._process:
                raise RuntimeError("Only the process that began a call can wait for it")
            # Each waiter lets the next one through. If it fails to, their timeout does.
            if self._gate.acquire(timeout=min(left, POLL_SECONDS)):
                self.set()
        return self.is_set


class Task(Generic[_Result]):
    """One call of `function` in `context`, which the main thread can safely start and wait for."""

    def __init__(self, function: Callable[[], _Result], context: contextvars.Context) -> None:
        self.ended = Latch()
        self._unclaimed = [functools.partial(context.run, function)]
        self._interrupts: list[BaseException] = []
        self._errors: list[BaseException] = []
        context.run(_interrupts.set, self._interrupts)

    def start(self, *, daemon: bool = True) -> None:
        """Run it on a new thread, or here and now if there is none to be had."""
        try:
            if sys.is_finalizing():
                raise RuntimeError("A new thread would never get to run")
            if is_main_thread():  # `Thread.start` waits on an event, so it needs shielding too.
                start_raw_thread(self._launch, (daemon,))
            else:
                self._launch(daemon)
        except RuntimeError:
            self.run()

    def run(self) -> None:
        """Make the call, unless it has been made or withdrawn."""
        if function := self._claim():
            try:
                self._result = function()
            except BaseException as error:
                self._errors.append(error)
            finally:
                del function  # Let go of its buffers before anyone learns that it has ended.
                self.ended.set()

    def interrupt(self, patience: float = _GRACE_SECONDS) -> None:
        """Have the call stop at its next `check_interrupt`, and wait for it to end."""
        # Never the handler's own exception, which might pass for a timeout and be retried.
        self._interrupts.append(KeyboardInterrupt())
        if self._claim():
            self.ended.set()
        self.ended.wait(patience)

    def result(self) -> _Result:
        """What the call returned or raised. To be asked once, after it has ended."""
        if self._errors:
            raise self._errors.pop()  # Kept here, it would form a cycle with its traceback.
        return self._result

    def _launch(self, daemon: bool) -> None:
        try:
            threading.Thread(target=self.run, name="tensorkeep", daemon=daemon).start()
        except BaseException:
            self.run()

    def _claim(self) -> Callable[[], _Result] | None:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None


def check_interrupt() -> None:
    """Raise `KeyboardInterrupt` if the main thread was interrupted while it waited for this call.

    Like a signal, it is delivered once, so the clean-up that follows is not cut short.
    """
    if pending := _interrupts.get(None):
        with contextlib.suppress(IndexError):  # Another thread of the same call has taken it.
            raise pending.pop()


def shielded(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`function`, which no signal handler can interrupt except through `check_interrupt`."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if not is_main_thread():
            return function(*args, **options)
        return run_shielded(functools.partial(function, *args, **options))

    return call


def run_shielded(function: Callable[[], _Result], *, patience: float = _GRACE_SECONDS) -> _Result:
    """Call `function` as `shielded` does. Once interrupted, it gets `patience` seconds to end."""
    if not is_main_thread() or _is_importing_or_logging():
        return function()
    task = Task(function, contextvars.copy_context())
    try:
        task.start()
        task.ended.wait()
    except BaseException:
        task.interrupt(patience)
        raise
    return task.result()


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _is_importing_or_logging() -> bool:
    """Whether this thread holds an import or logging lock, on which a helper would deadlock."""
    frame: FrameType | None = current_frame()
    while frame and frame.f_code.co_filename not in _LOCKING_MODULES:
        frame = frame.f_back
    return frame is not None
