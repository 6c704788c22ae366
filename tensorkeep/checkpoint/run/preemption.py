"""Turning SIGTERM into a flag, which the training loop reads when it can act on it."""

import os
import signal
import threading
from typing import Any

_listeners: "list[Preemption]" = []
_displaced: list[Any] = []


class Preemption:
    """Listens from its creation until `close`. Meanwhile SIGTERM interrupts nothing."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("handle_sigterm=True works only on the main thread, as signals do")
        self.is_requested = False
        _listeners.append(self)
        if signal.getsignal(signal.SIGTERM) is not _note:
            _displaced[:] = [signal.signal(signal.SIGTERM, _note)]

    def close(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        if not _listeners and threading.current_thread() is threading.main_thread():
            _stand_down()


def _note(number: int, frame: object) -> None:
    if not _listeners:  # The last was closed on a thread that could not remove this handler.
        _stand_down()
        signal.raise_signal(number)
    for listener in _listeners:
        listener.is_requested = True


def _stand_down() -> None:
    _listeners.clear()
    if _displaced and signal.getsignal(signal.SIGTERM) is _note:
        signal.signal(signal.SIGTERM, _displaced.pop() or signal.SIG_DFL)


os.register_at_fork(after_in_child=_stand_down)  # A loader's workers must still die when told to.
