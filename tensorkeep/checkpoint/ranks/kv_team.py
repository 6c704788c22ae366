"""A team of several ranks, which talk through their engine's key-value store.

Each operation has a number, and these keys, which the leader removes at the end:

beat-R      a counter that rank R keeps raising
say-R       from rank R to the leader
answer-R    from the leader to rank R
alarm       a follower's failure
verdict     the failure that ends the operation

Followers heed only the verdict, so the leader alone decides between committing and giving up. The
verdict stays if a rank never came, to keep that rank in step when it does: a late rank fails as the
others did, and one that skipped the operation goes on to the next number.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Raw, Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from ...filesystem import check_cancelled, run_parallel
from ...process.threads import Latch, check_interrupt, shielded
from ...runtime.table import Job
from .mailbox import GONE, Failure, Liveness, Mailbox
from .team import Team

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")
_log = logging.getLogger("tensorkeep.checkpoint")
_WATCH_SECONDS = 0.1
_BEATS_PER_SILENCE = 20
_MIN_POLL_SECONDS = 0.0002
_MAX_POLL_SECONDS = 0.05


class _Call(Struct):
    """From a follower to the leader, with what tells whether both are making the same call."""

    subject: str
    moment: int
    relies_on_clock: bool
    """Only the job's clock says that this call is not an earlier one which the rank missed."""
    value: Raw


class _Answer(Struct):
    value: Raw


class KeyValueTeam(Team):
    def __init__(self, job: Job, subject: str) -> None:
        self.rank, self.size = job.rank, job.size
        self._subject, self._moment = subject, job.clock() if job.clock else 0
        self._liveness = Liveness([0] if job.rank else range(1, job.size))
        self._trouble: Failure | None = None
        self._raised: Exception | None = None
        self._relies_on_clock = self._has_warned = self._has_arrived = False
        self._job, self._arriving, self._leaving = job, threading.Lock(), Latch()
        self._watcher = threading.Thread(target=self._watch, name="tensorkeep-beat", daemon=True)

    @shielded
    def arrive(self) -> None:
        with self._arriving:
            if self._has_arrived:
                return
            self._has_arrived = True
            try:
                for number in self._job.operations:  # Pass over those that this rank has skipped.
                    self._mail = Mailbox(self._job.store, f"tensorkeep/{number}/")
                    verdict = self._mail.peek("verdict", Failure)
                    if verdict is None or not self._has_skipped(verdict):
                        self._note(verdict)
                        break
                    self._relies_on_clock |= verdict.missed == self._subject
            except ConnectionError as error:
                self._note(self._cut_off(error))
            self._watcher.start()

    def exchange(
        self,
        value: _Value,
        judge: Callable[[list[_Value]], Sequence[_Result]],
        value_type: Any = Any,
        answer_type: Any = Any,
    ) -> _Result:
        self.arrive()
        self._check()
        if self.rank:
            call = _Call(self._subject, self._moment, self._relies_on_clock, Raw(encode(value)))
            self._mail.put(f"say-{self.rank}", call)
            reply = self._await(f"answer-{self.rank}", _Answer)
            answer: _Result = decode(reply.value, type=answer_type)
            return answer
        values = [value]
        for rank in range(1, self.size):
            call = self._await(f"say-{rank}", _Call)
            self._compare(rank, call)  # First, since another call's value has another type.
            values.append(decode(call.value, type=value_type))
        self._note(self._news())
        self._check()
        answers = judge(values)
        for rank in range(1, self.size):
            self._mail.put(f"answer-{rank}", _Answer(Raw(encode(answers[rank]))))
        return answers[0]

    def guard(self, work: Callable[[], _Result]) -> _Result:
        results: list[_Result] = []
        done = Latch()

        def run() -> None:
            try:
                results.append(work())
            finally:
                done.set()

        def stop_on_trouble() -> None:
            while not done.wait(_WATCH_SECONDS / 2):
                check_cancelled()
                self._check()

        self.arrive()
        self._check()
        run_parallel(lambda task: task(), [run, stop_on_trouble], workers=2)
        return results[0]

    def disband(self, error: BaseException | None = None) -> None:
        if self._leaving.is_set:
            return
        self.arrive()
        failure = None
        if error:
            failure = self._trouble
            if error is not self._raised:
                # The error may be an earlier background save's, and say that the ranks are out of
                # step. The rank that is ahead will then never make this call either.
                failure = self._missable(Failure.of(error, self.rank, self._subject))
        try:
            with contextlib.suppress(ConnectionError):  # The others cannot reach the store either.
                (self._leave if self.rank else self._close)(failure)
        finally:
            self._stop_watching()

    def _has_skipped(self, verdict: Failure) -> bool:
        """Whether `verdict` ended an earlier call, and not this one to which we have come late."""
        return bool(verdict.missed) and (
            verdict.missed != self._subject or verdict.moment < self._moment
        )

    def _missable(self, failure: Failure) -> Failure:
        """If some rank may never make this call, add what lets it tell that it has skipped it."""
        if not failure.is_out_of_step:
            return failure
        return replace(failure, missed=self._subject, moment=self._moment)

    def _compare(self, rank: int, call: _Call) -> None:
        """On the leader: is `rank` making the same call?"""
        problem = f"rank 0 began a {self._subject}, and rank {rank} a {call.subject}"
        if call.subject == self._subject:
            if call.moment == self._moment:
                return
            problem = (
                f"rank 0 and rank {rank} began the {call.subject} at different points of training"
            )
            # A send to a single rank moves only some ranks' clocks, so clocks that differ are an
            # error only after a rank has missed a call.
            if not (call.relies_on_clock or self._relies_on_clock):
                if not self._has_warned:
                    _log.warning("%s. If one skipped a save, this mixes two steps", problem)
                self._has_warned = True
                return
        self._note(Failure.disagreement(problem))
        self._check()

    def _leave(self, failure: Failure | None) -> None:
        self._stop_watching()
        if failure and failure is not self._trouble:
            self._mail.put("alarm", failure)
        elif failure and self._mail.peek("verdict") is None:  # There is no leader to give one.
            self._mail.put("verdict", failure)
        self._mail.put(f"beat-{self.rank}", GONE)

    def _close(self, failure: Failure | None) -> None:
        """Tidy up once the followers have left. They need the store, which we may be hosting."""
        if failure:
            self._mail.put("verdict", failure)
        since, all_left = time.monotonic(), True
        for rank in range(1, self.size):
            for _ in polls():
                self._liveness.hear(rank, beat := self._mail.peek(f"beat-{rank}"))
                if beat == GONE or self._liveness.is_lost(rank, since=since):
                    all_left &= beat == GONE
                    break
        self._stop_watching()
        kinds = ("beat", "say", "answer") if failure else ("beat",)
        keys = [f"{kind}-{rank}" for kind in kinds for rank in range(self.size)]
        for key in (*keys, "alarm", *(["verdict"] if all_left else [])):
            self._mail.take(key)

    def _await(self, key: str, kind: type[_Value]) -> _Value:
        for _ in polls():
            trouble = self._trouble  # Read first: an answer that preceded it still counts.
            try:
                message: _Value | None = self._mail.take(key, kind)
                if message is not None:
                    return message
            except ConnectionError as error:
                self._note(trouble := self._cut_off(error))
            if trouble:
                self._check()
        raise AssertionError

    def _note(self, trouble: Failure | None) -> None:
        if trouble and not self._trouble:
            self._trouble = trouble

    def _check(self) -> None:
        if self._trouble:
            self._raised = self._trouble.error()
            raise self._raised

    def _watch(self) -> None:
        interval = min(self._liveness.silence / _BEATS_PER_SILENCE, 1)
        beat, next_beat = 0, 0.0
        try:
            while True:
                trouble = self._news()
                if (now := time.monotonic()) >= next_beat:
                    beat, next_beat = beat + 1, now + interval
                    self._mail.put(f"beat-{self.rank}", beat)
                    for rank in self._liveness.ranks:
                        self._liveness.hear(rank, self._mail.peek(f"beat-{rank}"))
                    if complaint := self._liveness.complaint(now):
                        timeout = Failure.timeout(self._subject, complaint)
                        trouble = trouble or self._missable(timeout)
                self._note(trouble)
                if self._leaving.wait(min(interval, _WATCH_SECONDS)):
                    return
        except ConnectionError as error:
            self._note(self._cut_off(error))

    def _news(self) -> Failure | None:
        keys = ["verdict"] if self.rank else ["alarm", "verdict"]
        return next(filter(None, (self._mail.peek(key, Failure) for key in keys)), None)

    def _cut_off(self, error: ConnectionError) -> Failure:
        return Failure("ConnectionError", f"The {self._subject} broke off: {error}")

    def _stop_watching(self) -> None:
        self._leaving.set()
        if self._watcher.is_alive():  # It may have failed to start.
            self._watcher.join()


def polls() -> Iterator[None]:
    """Endless turns, with pauses that add at most a twentieth to the time spent waiting."""
    start = time.monotonic()
    while True:
        yield
        check_interrupt()  # This is where Ctrl-C reaches a save that waits for other ranks.
        pause = (time.monotonic() - start) / 20
        time.sleep(min(max(pause, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))
