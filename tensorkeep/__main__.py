"""The `tensorkeep` program: all that changes the whole process."""

import contextlib
import gc
import os
import signal
import sys
from typing import NoReturn


def run() -> NoReturn:
    gc.disable()  # Importing makes no garbage, and looking for it slows the start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy starts sooner, and none is used.
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _stop)
    for name in ("stdout", "stderr"):  # Either is None if the shell has closed it.
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, stream)
    try:
        from .cli.app import main

        status = main(sys.argv[1:], once_imported=_collect_new_garbage)
    except KeyboardInterrupt as interrupt:
        status = 128 + next(iter(interrupt.args), signal.SIGINT)
    if status:  # Python flushes again on its way out, and would complain of the same failure.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # Spares the search for garbage that Python makes on its way out.
    sys.exit(status)


def _collect_new_garbage() -> None:
    gc.freeze()
    gc.enable()


def _stop(number: int, frame: object) -> NoReturn:
    """Unwind, so that unfinished files and uploads are withdrawn."""
    raise KeyboardInterrupt(number)


if __name__ == "__main__":
    run()
