"""Saves that follow one another, and whose failures are never lost.

Each save queues, waits and takes its snapshot on a thread of its own. The caller only waits for
that thread, so a save that a signal handler makes is simply the next in the queue.
"""

import atexit
import concurrent.futures
import contextlib
import contextvars
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from ...filesystem import check_cancelled
from ...filesystem.location import Location
from ...process.threads import POLL_SECONDS, Latch, Task, is_exiting, run_shielded, shielded
from ..ranks.failures import Failure
from ..ranks.team import Team
from .payloads import Contents
from .stage import SnapshotBuffer

_Queue: TypeAlias = "dict[_Save, None]"
"""In order, the saves that are under way, and those that failed and that nobody has asked about."""

_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()
_unreported: _Queue = {}
"""The background saves of all lanes, for exit to wait on."""
_enclosing: "contextvars.ContextVar[_Queue | None]" = contextvars.ContextVar(
    "tensorkeep_lane", default=None
)


class _Save(concurrent.futures.Future[None]):
    """A future that knows whether anyone has seen how it ended.

    Asking it takes no lock, since the base class's stays taken if Ctrl-C comes at a bad moment.
    """

    def __init__(self, what: Location | str, queue: _Queue, *, is_background: bool) -> None:
        super().__init__()
        self.what, self.is_background = str(what), is_background
        self.ended = Latch()
        self.error: BaseException | None = None
        self.is_seen = False
        self.is_handed_over = False
        """It has its snapshot, so a failure from now on is reported later and not by the call."""
        self._place = None if isinstance(what, str) else (what.store.scheme, what.path.rstrip("/"))
        self._queue, self._caller = queue, threading.get_ident()
        # A save that is made from a callback of another cannot wait for that one to end.
        self._is_nested = _enclosing.get() is queue
        self.set_running_or_notify_cancel()

    def follows(self, other: "_Save") -> bool:
        """Whether this must not overtake `other`. Threads that block on one URI are rivals."""
        if self._place is None or (self.is_background and other.is_background):
            return True
        return self._place == other._place and (
            other.is_handed_over or other._caller == self._caller
        )

    def carry_out(self, work: Callable[[], object]) -> None:
        """Join the queue, wait for a turn, and keep the outcome of `work`."""
        token = _enclosing.set(self._queue)
        try:
            self._queue[self] = None
            queued = list(self._queue.copy())
            for other in list(filter(self.follows, queued[: queued.index(self)])):
                while not (self._is_nested or other.ended.wait(POLL_SECONDS)):
                    check_cancelled()
            work()
        except BaseException as error:
            self.error = error
        finally:
            _enclosing.reset(token)
            self.ended.set()
            if self.is_seen or not self.error:
                self._forget()

    def earlier_failures(self) -> "list[_Save]":
        others = (other for other in self._queue.copy() if other is not self)
        return [other for other in others if _has_failed_unseen(other) and self.follows(other)]

    def refuse_if_out_of_step(self, team: Team) -> None:
        """If the ranks were making different calls, failing this one lines them up again."""
        for other in self.earlier_failures() if team.size > 1 else ():
            error = other.error
            if isinstance(error, ValueError) and Failure.of(error, team.rank, "").is_out_of_step:
                raise _reported([other])

    def raise_own_failure(self) -> None:
        if self.error:
            is_interrupt = not isinstance(self.error, Exception)  # Whose notes nobody would read.
            raise _reported([self, *(() if is_interrupt else self.earlier_failures())])

    def raise_earlier_failure(self) -> None:
        if failed := self.earlier_failures():
            error = _reported(failed)
            error.add_note(f"The later save of {self.what} has been stored.")
            raise error

    def announce(self) -> None:
        """Run the callbacks, and wake `concurrent.futures.wait`."""
        if self.error:
            self.set_exception(self.error)
        else:
            self.set_result(None)

    def mark_seen(self) -> None:
        self.is_seen = True
        if self.ended.is_set:
            self._forget()

    def done(self) -> bool:
        return self.ended.is_set

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[None]], object]) -> None:
        shielded(super().add_done_callback)(fn)

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not (self.ended.wait() if timeout is None else self.ended.wait(timeout)):
            raise TimeoutError(f"The save of {self.what} is still under way")
        self.mark_seen()
        return self.error

    def _forget(self) -> None:
        self._queue.pop(self, None)
        _unreported.pop(self, None)


class Lane:
    """One save at a time, so that they commit in order and one snapshot's memory serves all.

    A save goes ahead even if the one before it failed, since it may be the job's last. It raises
    that failure once it has been stored, when the other ranks no longer wait for this one.
    """

    def __init__(self) -> None:
        self._start_afresh()
        _lanes.add(self)

    def _start_afresh(self) -> None:
        self._queue: _Queue = {}
        self._idle_buffers: list[SnapshotBuffer] = []

    def run(self, what: Location | str, write: Callable[[], object], team: Team) -> None:
        """Call `write` in its turn, and wait for it.

        Args:
            what: With a location, it follows only the saves to the same place.
        """

        def work() -> None:
            save.refuse_if_out_of_step(team)
            write()

        with team:
            save = _Save(what, self._queue, is_background=False)
            save.mark_seen()
            run_shielded(partial(save.carry_out, work))
            save.raise_own_failure()
        save.raise_earlier_failure()

    def submit(
        self,
        what: Location | str,
        contents: Contents,
        write: Callable[[Contents], object],
        team: Team,
        *,
        may_recur: bool,
    ) -> concurrent.futures.Future[None]:
        """Wait for a turn, take a snapshot of `contents`, and have `write` store it.

        Args:
            may_recur: The next save may look the same, so a rank that skipped this one could join
                it with later state. No rank then goes back to training until all have come.
        """
        save = _Save(what, self._queue, is_background=True)
        idle, originals, may_return = self._idle_buffers, [contents], Latch()

        def work() -> None:
            with team, _borrowed(idle) as buffer:
                save.refuse_if_out_of_step(team)
                snapshot = buffer.take(originals.pop())
                if may_recur:
                    team.meet()
                check_cancelled()  # If the caller has left, it may have changed the tensors.
                _unreported[save], save.is_handed_over = None, True
                may_return.set()
                try:
                    write(snapshot)
                except BaseException as error:
                    error.add_note(f"This ended the background save of {save.what}.")
                    raise

        def carry_out() -> None:
            save.carry_out(work)
            may_return.set()
            save.announce()

        task = Task(carry_out, contextvars.Context())
        try:
            task.start(daemon=False)
            may_return.wait()
        except BaseException as interrupt:
            save.mark_seen()
            task.interrupt()
            team.disband(interrupt)
            raise
        # Exit would not wait any more, and a caller who gets an exception has no future to wait on.
        if is_exiting() or not save.is_handed_over or save.earlier_failures():
            if error := save.exception():
                team.disband(error)
            save.raise_own_failure()
            save.raise_earlier_failure()
        return save

    def wait(self) -> None:
        """Wait for the background saves, and raise their failure unless it was seen."""
        self._wait_for([save for save in self._queue.copy() if save.is_background])

    def release(self) -> None:
        """Wait for all saves, and free the snapshot's memory."""
        try:
            self._wait_for(list(self._queue.copy()))
        finally:
            self._idle_buffers.clear()

    def _wait_for(self, saves: list[_Save]) -> None:
        if _enclosing.get() is not self._queue:
            for save in saves:
                save.ended.wait()
        if failed := [save for save in saves if _has_failed_unseen(save)]:
            raise _reported(failed)


def _has_failed_unseen(save: _Save) -> bool:
    return save.is_handed_over and save.error is not None and not save.is_seen


def _reported(failed: list[_Save]) -> BaseException:
    """The error of the first of these saves, with a note for each of the others."""
    error = failed[0].error
    assert error is not None
    for save in failed[1:]:
        error.add_note(f"The background save of {save.what} failed too: {save.error!r}")
    for save in failed:
        save.mark_seen()
        if not save.is_background:
            save.error = None  # With its traceback it forms a cycle, which holds the tensors.
    return error


@contextlib.contextmanager
def _borrowed(idle: list[SnapshotBuffer]) -> Iterator[SnapshotBuffer]:
    """A buffer that no other save is using."""
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = SnapshotBuffer()
    try:
        yield buffer
    finally:
        idle[:] = [buffer]


PLAIN = Lane()
"""For the saves that belong to no manager."""


class _FailingAtExit:
    """Stands in for standard error, to make the exit status 120, as any unfinished output does.

    Python offers no other way to change the status without skipping the rest of its clean-up.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._is_finalizing = stream, sys.is_finalizing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if self._is_finalizing():
            raise OSError("A background save failed")


def _finish_at_exit() -> None:
    while save := next(iter(_unreported.copy()), None):  # Other threads may still begin some.
        was_seen = save.is_seen
        if (error := save.exception()) and not was_seen and sys.stderr:
            print(f"tensorkeep: {save.what} was not saved:", file=sys.stderr)
            traceback.print_exception(error)
            sys.stderr = _FailingAtExit(sys.stderr)


def _disown_saves() -> None:
    _unreported.clear()
    for lane in _lanes:
        lane._start_afresh()


os.register_at_fork(after_in_child=_disown_saves)
# Saves must finish while the executors and clients that a plugin may use still work. Executors stop
# in a private hook, before `atexit`'s; ours is registered later there, and so runs earlier.
if not is_exiting():  # Or else saves block.
    getattr(threading, "_register_atexit", atexit.register)(_finish_at_exit)
