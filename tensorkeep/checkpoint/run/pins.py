"""Pinning a step: a lease in the index, which a thread renews for as long as its process lives."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from ...filesystem import FileChangedError
from ...process.threads import shielded
from ..format import attempts
from ..format.errors import NewerFormatError
from ..ranks.team import ALONE, Team
from .aliases import PINNED_HERE
from .amending import refuse_unconditional, tidy
from .expiry import PIN_SECONDS
from .index import Entry, Index, Pin
from .index_store import IndexFile
from .retention import release
from .steps import Run, no_step

_RENEWAL_SECONDS = PIN_SECONDS / 10

_log = logging.getLogger("tensorkeep.checkpoint")


class _Gone(Exception):
    """The index lacks the step, and is to be left as it is."""


@contextlib.contextmanager
def pin(run: Run, step: int, join: Callable[[], Team] = lambda: ALONE) -> Iterator[None]:
    """Keep the files of `step` during the block. A team's leader holds the pin for all."""
    refuse_unconditional(run.root)
    lease = _Lease(run, step)
    try:
        with join() as team:
            attempt = team.lead(shielded(lease.take), str | None)
        if attempt is None:
            with _skipping(run, step):
                yield
            return
        run.pins.append((step, attempt))
        PINNED_HERE.append(attempt)
        try:
            run.pinned_authors.setdefault(attempt, lease.author)
            yield
        finally:
            run.pins.remove((step, attempt))
            PINNED_HERE.remove(attempt)
            if (step, attempt) not in run.pins:
                run.pinned_files.pop(attempt, None)
                run.pinned_authors.pop(attempt, None)
        with join() as team:  # Another rank may still be reading.
            team.lead(shielded(lease.give_up))
    finally:
        shielded(lease.give_up)()


@contextlib.contextmanager
def _skipping(run: Run, step: int) -> Iterator[None]:
    """Raise that `step` is missing, unless it was retired just after `follow` yielded it.

    Such a loop goes on to the next step. Python cannot skip a block, so it ends at its first use of
    the step.
    """
    if run.followed != step:
        raise no_step(run.root, step, run.file.read().steps)
    _log.warning("Skipping step %d of %s, which was retired before its pin", step, run.root)
    with contextlib.suppress(FileNotFoundError, FileChangedError):
        yield


class _Lease:
    def __init__(self, run: Run, step: int) -> None:
        self._run, self._step = run, step
        self._holder, self._process = attempts.new_run_id(), os.getpid()
        self._attempt: str | None = None
        self.author = ""
        """Whose manifest the step had when the pin was taken."""
        self._ended = threading.Event()

    def take(self) -> str | None:
        """The attempt that is now pinned, or None if the run lacks the step."""

        def add(index: Index) -> None:
            if self._holder not in index.pins:
                entry = self._run.as_stored(self._entry_in(index))
                index.pins[self._holder] = Pin(entry.attempt, time.time_ns())
                self.author = entry.author
            self._attempt = index.pins[self._holder].attempt

        try:
            self._run.file.update(add)
        except _Gone:
            self._attempt = None
        else:
            threading.Thread(target=self._keep_alive, name="tensorkeep-pin", daemon=True).start()
        return self._attempt

    def _entry_in(self, index: Index) -> Entry:
        if not (entry := self._run.entry(index, self._step)):
            raise _Gone
        return entry

    def give_up(self) -> None:
        """It never fails the work that the pin protected, since the pin expires in any case."""
        # A forked child leaves the block too, while its parent may still be in it.
        if self._attempt is None or self._ended.is_set() or os.getpid() != self._process:
            return
        self._ended.set()
        try:
            tidy(self._run, lambda index: release(index, [self._holder]))
        except (OSError, NewerFormatError) as error:
            _log.warning("The pin of step %d is left to expire: %s", self._step, error)

    def _keep_alive(self) -> None:
        file = IndexFile(self._run.root)
        while not self._ended.wait(_RENEWAL_SECONDS):
            try:
                file.update(self._renew)
            except _Gone:
                _log.warning("Step %d of %s is gone, despite its pin", self._step, self._run.root)
                return
            except (OSError, NewerFormatError) as error:
                _log.warning("The pin of step %d could not be renewed: %s", self._step, error)

    def _renew(self, index: Index) -> None:
        """A pin that expired while its process was suspended is taken again, if it still can be."""
        if self._attempt is None or self._ended.is_set():
            return
        if all(entry.attempt != self._attempt for entry in (*index.steps, *index.held)):
            raise _Gone
        index.pins[self._holder] = Pin(self._attempt, time.time_ns())
