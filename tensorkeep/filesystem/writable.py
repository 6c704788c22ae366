"""A file opened for writing, as the io module expects it.

The io classes close, and so would publish, after an exception and when they are collected. These
publish only when they are closed on purpose, even from under a wrapper that is not ours.
"""

import dis
import errno
import inspect
import io
import os
import sys
import warnings
from contextlib import AsyncExitStack, ExitStack
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .handles import Writer

_BUFFER_BYTES = 256 << 10
_EXIT_WITH_EXCEPTION = "WITH_EXCEPT_START"
_STACK_EXITS = (ExitStack.__exit__.__code__, AsyncExitStack.__aexit__.__code__)


class _Failure(NamedTuple):
    """A `with` block that an exception is leaving."""

    error: BaseException | None
    frame: FrameType | None
    is_a_guess: bool
    """Its exit swallowed the exception, or ran the user's code, which may mean to publish."""


class _Sink(io.RawIOBase):
    """Passes bytes on. Closing it publishes nothing."""

    def __init__(self, writer: Writer, mode: str, position: int) -> None:
        self.name, self.mode = str(writer.location), mode
        self._writer, self._position = writer, position

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, buffer: Any, /) -> int:
        data = memoryview(buffer).cast("B")
        self._writer.append(data)
        self._position += len(data)
        return len(data)


class WritableFile(io.BufferedWriter):
    """Bytes on their way to a commit, which `close` makes."""

    def __init__(self, writer: Writer, mode: str, position: int = 0) -> None:
        super().__init__(_Sink(writer, mode, position), _BUFFER_BYTES)
        self._writer = writer
        self._appending = mode.startswith("a")
        self._opened_during = _failure()
        self._wrapper_was_dropped = False

    def flush(self) -> None:
        """In mode "a", make the bytes so far visible."""
        super().flush()
        if self._appending:
            self._writer.flush()

    def sync(self) -> None:
        """In mode "a", make the bytes so far visible and durable."""
        if not self._appending:
            reason = "Only mode 'a' can sync; other files become durable when they are closed"
            raise io.UnsupportedOperation(errno.ENOTSUP, reason, self.name)
        super().flush()
        self._writer.sync()

    def abort(self) -> None:
        """Close the file, and discard what is not yet visible."""
        self.raw.close()
        self._writer.abort()

    def close(self) -> None:
        if self._wrapper_was_dropped:
            self._wrapper_was_dropped = False
        elif self.closed or not (failure := _failure()) or self._was_opened_during(failure):
            self._commit()
        else:
            self.abort()
            if failure.is_a_guess:
                message = (
                    f"{self.name} was closed during an exception, so its unpublished bytes were "
                    "discarded. To publish them there, use `with file:` in place of close(); "
                    "to discard them quietly, use abort()."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _was_opened_during(self, failure: _Failure) -> bool:
        """Then it is a report of that failure, say, and was not cut short by it."""
        then = self._opened_during
        return then is not None and then.error is failure.error and then.frame is failure.frame

    def _commit(self) -> None:
        if not self.closed:
            try:
                super().flush()
                self._writer.commit()
            finally:
                self.abort()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._commit()
        else:
            self.abort()

    def _dealloc_warn(self, wrapper: object) -> None:
        """A wrapper from the io module calls this when it is collected, just before `close`."""
        self._wrapper_was_dropped = True

    def __del__(self) -> None:
        """Leave it to the writer, which aborts and warns."""


class WritableText(io.TextIOWrapper):
    """Text on its way to a commit."""

    def __init__(self, file: WritableFile, **options: Any) -> None:
        # Only of a seekable file does the wrapper ask where it is, to place a byte order mark.
        file.seekable = lambda: True  # type: ignore[method-assign]
        try:
            super().__init__(file, **options)
        finally:
            del file.seekable
        self._file = file

    def sync(self) -> None:
        self.flush()
        self._file.sync()

    def abort(self) -> None:
        self._file.abort()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            if kind is None and not self.closed:
                self.flush()
                self._file.__exit__(None)
        finally:
            self.abort()

    def __del__(self) -> None:
        """Leave it to the writer, which aborts and warns."""


def _failure() -> _Failure | None:
    """The failing `with` block whose exit makes this call, if any.

    A wrapper's `__exit__` calls plain `close`, whatever happened. `sys.exception()` alone would
    also be true of a deliberate `close` in an `except` clause, which must publish.
    """
    error, frame = sys.exception(), inspect.currentframe()
    if error is not None and _EXIT_WITH_EXCEPTION not in dis.opmap:
        return _Failure(error, None, True)  # A later Python: never risk publishing half.
    is_a_guess = False
    while frame:
        # An exit stack goes on with its other calls after one raises or swallows an exception.
        stack = frame.f_locals if frame.f_code in _STACK_EXITS else {}
        is_exiting = error is not None and _is_calling_exit(frame.f_code, frame.f_lasti)
        if is_exiting or stack.get("pending_raise"):
            return _Failure(error, frame, is_a_guess)
        is_a_guess |= bool(stack.get("suppressed_exc")) or not _is_a_librarys(frame)
        frame = frame.f_back
    return None


def _is_a_librarys(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_installed = f"-packages{os.sep}" in frame.f_code.co_filename
    return is_installed or package in sys.stdlib_module_names or package == "tensorkeep"


@lru_cache(maxsize=1024)
def _is_calling_exit(code: CodeType, offset: int) -> bool:
    """Only the bytecode tells: the call, and any await, last until a test of the result."""
    is_calling = False
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        if instruction.opname == _EXIT_WITH_EXCEPTION:
            is_calling = True
        elif instruction.opname.startswith("POP_JUMP"):
            is_calling = False
    return is_calling
