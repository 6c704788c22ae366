"""Every private hook of CPython that we rely on. Check this file against each new Python.

The standard library offers no public way to do any of these.
"""

import _imp
import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any

IMPORT_MACHINERY = "<frozen importlib._bootstrap>"
"""The file name in the frames of a thread that is importing a module."""

acquire_import_lock, release_import_lock = _imp.acquire_lock, _imp.release_lock
current_frame, frames_of_threads = sys._getframe, sys._current_frames
get_signal_handler = _signal.getsignal
"""`signal.getsignal`, without the microseconds that it spends on trying an enum."""
start_raw_thread = _thread.start_new_thread
"""Unlike `Thread.start`, it takes no lock that Ctrl-C could leave taken."""


def is_initializing(module: ModuleType) -> bool:
    """Whether some thread is still running the module's top level."""
    return getattr(module.__spec__, "_initializing", False)


def raw_environment() -> Mapping[Any, Any]:
    """The dict behind `os.environ`, which can be checked for changes in a microsecond.

    Going through `os.environ` itself takes several times as long as a whole local `stat`.
    """
    return getattr(os.environ, "_data", os.environ)


def inherited_config(process: object) -> dict[str, object] | None:
    """The dict that multiprocessing pickles for each child of `process`, if it still has one."""
    return getattr(process, "_config", None)


def is_contextlib(frame: FrameType) -> bool:
    return frame.f_globals is vars(contextlib)


def exit_stack_state(frame: FrameType) -> tuple[bool, bool]:
    """Whether `frame` is an `ExitStack`'s that will raise, and whether it has swallowed an error.

    The stack catches what its callbacks raise, so `sys.exception` does not show the later ones.
    """
    names = frame.f_locals if is_contextlib(frame) else {}
    return bool(names.get("pending_raise")), bool(names.get("suppressed_exc"))


def is_exiting() -> bool:
    """Whether the interpreter has begun to wait for its threads, or is past that."""
    # The public `main_thread().is_alive()` marks that thread as ended if Ctrl-C interrupts it.
    return getattr(threading, "_SHUTTING_DOWN", False) or _IMPORTED_AT_EXIT


def _is_in_exit_hook() -> bool:
    """Whether the main thread's stack starts in an exit hook, and not in a program.

    `threading` does not know that exit has begun if it was itself first imported by such a hook.
    """
    frame = current_frame()
    while frame.f_back:
        frame = frame.f_back
    is_in_program = frame.f_code.co_name in ("<module>", "_run_module_as_main")
    is_embedded = not sys.orig_argv
    is_main_thread = threading.get_ident() == threading.main_thread().ident
    return is_main_thread and not (is_in_program or is_embedded)


_IMPORTED_AT_EXIT = _is_in_exit_hook()


def call_before_executors_stop(function: Callable[[], object]) -> None:
    """Call `function` at exit, while the executors that a plugin may use still take work.

    Executors stop in a hook of `threading`, before `atexit`'s hooks run. A hook that is registered
    there later runs earlier. Once exit has begun, this does nothing.
    """
    if not is_exiting():
        getattr(threading, "_register_atexit", atexit.register)(function)


def allow_executors_during_exit() -> None:
    """Let executors be imported. They register an exit hook, which `threading` now refuses."""
    threading._register_atexit = atexit.register  # type: ignore[attr-defined]


def holds_thread_table() -> bool:
    """Whether this thread holds the lock that every new thread needs in order to start."""
    return bool(threading._active_limbo_lock._is_owned())  # type: ignore[attr-defined]


def join_threads() -> None:
    """Run `threading`'s exit hooks and wait for its threads, as the end of a process does."""
    threading._shutdown()  # type: ignore[attr-defined]


def fail_at_exit(reason: str) -> None:
    """Make the exit status 120, without skipping the rest of the interpreter's clean-up."""
    sys.stderr = _FailingAtExit(sys.stderr, reason)


class _FailingAtExit:
    """Stands in for standard error. Python exits with 120 if the last flush of that fails."""

    def __init__(self, stream: Any, reason: str) -> None:
        self._stream, self._reason, self._is_finalizing = stream, reason, sys.is_finalizing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if self._is_finalizing():
            raise OSError(self._reason)
