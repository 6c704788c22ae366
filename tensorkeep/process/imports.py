"""Importing on first use, which may come beside a signal or a fork, or during exit.

An import that stops halfway cannot be repeated: a forked child waits for ever for its lock, and
NumPy and many others refuse to be initialised twice.
"""

import importlib.util
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import TypeVar

from . import cpython
from .threads import run_shielded

_Result = TypeVar("_Result")

_OUR_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FORK_PATIENCE_SECONDS = 30.0  # The import may itself be waiting for the thread that forks.


def first_use(function: Callable[[], _Result]) -> _Result:
    """Call `function`, which may import modules, and let it finish even after Ctrl-C."""
    if cpython.is_exiting():
        cpython.allow_executors_during_exit()  # Most cloud clients import one.
    return run_shielded(function, patience=math.inf)


def import_module(name: str, package: str | None = None) -> ModuleType:
    """Like importlib's, through `first_use`. For a module that is loaded, it starts no thread."""
    module = sys.modules.get(importlib.util.resolve_name(name, package))
    if module and not cpython.is_initializing(module):
        return module
    return first_use(lambda: importlib.import_module(name, package))


def _is_importing_for_us(frame: FrameType | None) -> bool:
    """Whether this stack is loading one of our modules, or one that our code has asked for."""
    is_importing = False
    while frame:
        code = frame.f_code
        if code.co_filename == cpython.IMPORT_MACHINERY:
            is_importing = True
        elif code.co_filename.startswith(_OUR_FILES):
            is_loading = code.co_name == "<module>" and frame.f_globals["__name__"] != "__main__"
            if is_importing or is_loading:
                return True
        frame = frame.f_back
    return False


def _others_are_importing() -> bool:
    stacks = cpython.frames_of_threads()
    del stacks[threading.get_ident()]
    return any(map(_is_importing_for_us, stacks.values()))


def _hold_imports() -> None:
    """Before a fork: let our imports end, and keep new ones out with the interpreter's own lock."""
    give_up = time.monotonic() + _FORK_PATIENCE_SECONDS
    cpython.acquire_import_lock()
    while _others_are_importing() and time.monotonic() < give_up:
        try:
            cpython.release_import_lock()
            time.sleep(0.002)
        finally:
            cpython.acquire_import_lock()


# Hooks for a fork and for exit run newest first. Ours may wait for work that needs an executor, so
# the executors must register theirs before we do.
import_module("concurrent.futures.thread")
os.register_at_fork(
    before=_hold_imports,
    after_in_parent=cpython.release_import_lock,
    after_in_child=cpython.release_import_lock,
)
