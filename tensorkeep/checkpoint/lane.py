"""Saves that follow one another, on a thread of their own, and whose failures are never lost."""

import atexit
import concurrent.futures
import contextlib
import contextvars
import importlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..filesystem.location import Location
from .courtesy import in_background
from .sharding.team import Team
from .snapshot import SnapshotBuffer
from .source import Contents

_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()
_unreported: "set[_Save]" = set()
"""The saves that are under way, and those that failed and that nobody has asked about."""


class _Save(concurrent.futures.Future[None]):
    """A future that knows whether anyone has seen how it ended."""

    def __init__(self, what: str) -> None:
        super().__init__()
        self.what = what
        self._process = os.getpid()
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if os.getpid() != self._process and not self.done():
            raise RuntimeError(f"Only the process that began saving {self.what} can wait for it")
        error = super().exception(timeout)
        _unreported.discard(self)
        return error

    def run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            error.add_note(f"This ended the background save of {self.what}.")
            self.set_exception(error)
        else:
            self.set_result(None)
            _unreported.discard(self)


class Lane:
    """One save at a time, so that they commit in order and one snapshot's memory serves all."""

    def __init__(self) -> None:
        self._start_afresh()
        _lanes.add(self)

    def _start_afresh(self) -> None:
        self._turn = threading.RLock()
        self._buffer = SnapshotBuffer()
        self._last: _Save | None = None
        self._last_place: tuple[str, str] | None = None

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
        with contextlib.ExitStack() as until_handed_over, self._turn:
            until_handed_over.enter_context(team)
            self.wait()
            snapshots = [self._buffer.take(contents)]
            if may_recur:
                team.meet()
            save = self._last = _Save(str(what))
            self._last_place = _place_of(what) if isinstance(what, Location) else None

            def work() -> None:
                in_background.set(True)
                with team:
                    write(snapshots.pop())  # Let go of it before anyone learns that this is over.

            run = partial(save.run, partial(contextvars.Context().run, work))
            thread = threading.Thread(target=run, name="tensorkeep", daemon=False)
            _unreported.add(save)
            until_handed_over.pop_all()
            try:
                if not threading.main_thread().is_alive():
                    raise RuntimeError("The interpreter is exiting, and would not wait")
                thread.start()
            except RuntimeError:  # That, or there are no threads to be had.
                run()
                save.result()
            return save

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Follow the saves so far, and keep later ones waiting until the block ends."""
        with self._turn:
            self.wait()
            yield

    def wait(self) -> None:
        """Wait for the last save, and raise its failure unless it was seen."""
        if (save := self._last) and save in _unreported:
            save.result()

    def wait_for(self, location: Location) -> None:
        """Like `wait`, if the last save is to `location`, however that was spelt."""
        if self._last_place == _place_of(location):
            self.wait()

    def release(self) -> None:
        """Wait, and free the snapshot's memory."""
        with self._turn:
            try:
                self.wait()
            finally:
                self._buffer.release()


def _place_of(location: Location) -> tuple[str, str]:
    return location.store.scheme, location.path.rstrip("/")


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
        if (error := save.exception()) and sys.stderr:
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
with contextlib.suppress(RuntimeError):  # First imported during exit, when saves block instead.
    importlib.import_module("concurrent.futures.thread")
    getattr(threading, "_register_atexit", atexit.register)(_finish_at_exit)
