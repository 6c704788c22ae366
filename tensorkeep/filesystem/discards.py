"""Saying that a write was discarded, even as the interpreter shuts down.

At exit, Python does not collect every object, and its warnings may have nowhere left to go. So each
open writer leaves a notice here, and any that are not withdrawn are printed at the very end.
"""

import os
import sys
import warnings
from collections.abc import Callable
from functools import cache

from ..process.cpython import join_threads


class _Notices(dict[object, str]):
    def print(self, write: Callable[[int, bytes], int] = os.write) -> None:
        for message in [*self.values()]:
            write(2, f"tensorkeep: {message}\n".encode(errors="backslashreplace"))
        self.clear()

    __del__ = print


# Python clears `sys` after all other modules, whose exit handlers and finalizers may yet close a
# file. Nothing else may refer to this, or it would never be collected.
vars(sys)["_tensorkeep_notices"] = _Notices()


def expect(message: str) -> object:
    """Have `message` printed at exit, unless the key that this returns is withdrawn."""
    _notices()[key := object()] = message
    if not sys.is_finalizing():
        _print_when_a_worker_ends(os.getpid())
    return key


def withdraw(key: object) -> None:
    _notices().pop(key, None)


def warn(message: str) -> None:
    """Warn the caller's caller now, if that can still be done."""
    if sys.is_finalizing():
        expect(message)
    else:  # Not a ResourceWarning, which Python hides by default: data was lost.
        warnings.warn(message, RuntimeWarning, stacklevel=3)


@cache
def _print_when_a_worker_ends(process: int) -> None:
    """A forked worker of multiprocessing leaves by `os._exit`, and so collects nothing."""

    def finish() -> None:
        # Other threads may yet close their files, so wait for them, as the worker would do next.
        join_threads()
        _notices().print()

    module = sys.modules.get("multiprocessing")
    if module and module.parent_process() and module.get_start_method(True) != "spawn":
        module.util.Finalize(None, finish, exitpriority=-sys.maxsize)


def _notices() -> _Notices:
    notices = getattr(sys, "_tensorkeep_notices", None)
    return _Notices() if notices is None else notices


os.register_at_fork(after_in_child=lambda: _notices().clear())  # The parent reports its own files.
