"""The one retry policy that every plugin works under."""

import contextlib
import errno
import logging
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from .errors import redact
from .parallel import check_cancelled, sleep

_Result = TypeVar("_Result")
_log = logging.getLogger("tensorkeep.retry")
_jitter = random.SystemRandom()  # Neither disturbs the user's seed nor repeats after a fork.
_retried: ContextVar[list[OSError] | None] = ContextVar("retried", default=None)


@contextlib.contextmanager
def recording_retries() -> Iterator[list[OSError]]:
    """Gives a list of the errors after which a call in this block was sent again.

    The request that failed may still reach the store, even after its repeat has succeeded.
    """
    errors: list[OSError] = []
    token = _retried.set(errors)
    try:
        yield errors
    finally:
        _retried.reset(token)


class DeadlineExceededError(TimeoutError):
    """A policy gave up. No outer policy tries again, so retries never multiply."""


def _is_transient(error: BaseException) -> bool:
    """Whether the call that raised `error` is worth repeating."""
    retriable = isinstance(error, ConnectionError | TimeoutError)
    return retriable and not isinstance(error, DeadlineExceededError)


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """Jittered exponential back-off under a deadline. All values are seconds."""

    deadline: float = 120.0
    """How long a call may keep failing without progress. At 0 nothing is retried."""
    initial_delay: float = 0.1
    max_delay: float = 10.0
    stall_timeout: float = 30.0
    """How long a connection may stay silent before a plugin gives up on it."""

    def run(
        self, attempt: Callable[[], _Result], *, progress: Callable[[], object] | None = None
    ) -> _Result:
        """Call `attempt` until it returns, or raises anything but a connection error or timeout.

        A resumable transfer passes `progress`, which gives its position. Whenever that has moved,
        the deadline and the back-off start afresh. Past the deadline, raises `TimeoutError`.
        """
        position = progress() if progress else None
        failing_since: float | None = None
        delay = self.initial_delay
        while True:
            try:
                return attempt()
            except OSError as error:
                if not _is_transient(error):
                    raise
                check_cancelled()
                now = time.monotonic()
                reached = progress() if progress else None
                if failing_since is None or reached != position:
                    failing_since, position, delay = now, reached, self.initial_delay
                cause = redact(error.strerror or str(error) or type(error).__name__)
                left = failing_since + self.deadline - now
                if left <= 0:
                    raise DeadlineExceededError(
                        errno.ETIMEDOUT,
                        f"The store kept failing for {self.deadline:g} s ({cause}); check the "
                        "network and the endpoint, or raise retry.deadline",
                    ) from error
                if (retried := _retried.get()) is not None:
                    retried.append(error)
            pause = min(_jitter.uniform(delay / 2, delay), left)
            self._report(pause, cause)
            sleep(pause)
            delay = min(delay * 2, self.max_delay)

    def _report(self, pause: float, cause: str) -> None:
        _log.info("Trying again in %.2f s after: %s", pause, cause)
