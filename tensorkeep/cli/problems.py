"""Errors and warnings as a line or two on standard error, and the exit status of each."""

import contextlib
import enum
import errno
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence

from .terminal import Cell, Style, show

RESTORE = "Restore what is damaged from another copy, or use an earlier checkpoint."
_LONGEST_MESSAGE = 2000
_REMEDIES = {
    errno.ENOENT: "check the name with `tensorkeep ls`",
    errno.EACCES: "check its permissions, and your credentials with `tensorkeep config`",
    errno.ENOSPC: "free some space, or choose another destination",
}


class Status(enum.IntEnum):
    OK = 0
    FOUND = 1
    """Damage, or a difference."""
    FAILED = 2
    CLOSED_PIPE = 141
    """As a shell reports any program that SIGPIPE ends."""


def report(error: Exception) -> Status:
    from ..checkpoint.format.errors import CorruptCheckpointError

    # A store's broken connection names its URI. One without a name is our own standard output.
    if isinstance(error, BrokenPipeError) and error.filename is None:
        return Status.CLOSED_PIPE
    if sys.flags.dev_mode:
        raise error
    if isinstance(error, CorruptCheckpointError):
        say_damaged(error.uri, error.problem, error.tensors)
        return Status.FOUND
    say("error", describe(error))
    return Status.FAILED


def say_damaged(uri: str, problem: str, tensors: Sequence[str]) -> None:
    affected = f", affecting {tensors[0]!r:.200}" if tensors else ""
    more = f" and {len(tensors) - 1:,} more" if tensors[1:] else ""
    say("error", f"{uri} is damaged: {problem}{affected}{more}. {RESTORE}")


def report_usage(message: str, command: Sequence[str]) -> Status:
    say("error", " ".join(message.split()).replace("Unused Tokens", "Too many arguments"))
    with contextlib.suppress(OSError):
        show([f"See `{' '.join(['tensorkeep', *command])} --help`."], file=sys.stderr)
    return Status.FAILED


def describe(error: Exception) -> str:
    from ..filesystem import PluginError

    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        # Our own messages give their remedy after a semicolon. The system's have none.
        if ";" not in error.strerror and (remedy := _REMEDIES.get(error.errno or 0)):
            message = f"{message.rstrip('.')}; {remedy}"
    elif isinstance(error, OSError | ValueError | ImportError | PluginError):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}; run with PYTHONDEVMODE=1 for a traceback"
    return message


def say(level: str, message: str) -> None:
    from ..filesystem.errors import redact

    # Cut out the middle of a long message, since its remedy is at the end.
    if len(message := redact(message)) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]}...{message[-_LONGEST_MESSAGE // 2 :]}"
    style = Style.BAD if level == "error" else Style.NOTICE
    with contextlib.suppress(OSError):  # A closed standard error must not change the exit status.
        show([Cell(f"{level}: ", style), message], file=sys.stderr)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("warning", record.getMessage())


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Show warnings and log records through `say`, which escapes them and adds no traceback."""
    handler = _LogLines(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", str(message))
            yield
    finally:
        logging.root.removeHandler(handler)
