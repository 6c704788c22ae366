"""A file opened for writing, as the io module expects it.

The io classes close, and so would publish, after an exception and when they are collected. These
publish only when they are closed on purpose, even from under a wrapper that is not ours.
"""

import dis
import errno
import inspect
import io
import sys
import warnings
from types import FrameType
from typing import Any

from .handles import Writer

_BUFFER_BYTES = 256 << 10
_EXIT_WITH_EXCEPTION = "WITH_EXCEPT_START"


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
        self._earlier_exception = sys.exception()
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
        elif self.closed or sys.exception() in (None, self._earlier_exception):
            self._commit()
        elif _EXIT_WITH_EXCEPTION not in dis.opmap:  # A later Python: never risk publishing half.
            self.abort()
            message = f"{self.name} was closed during an exception, so its bytes were discarded"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        elif _with_block_is_failing():
            self.abort()
        else:
            self._commit()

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


def _with_block_is_failing() -> bool:
    """Whether this call comes from an `__exit__` or `__aexit__` that was given an exception.

    A wrapper's `__exit__` calls plain `close`, whatever happened. `sys.exception()` alone would
    also be true of a deliberate `close` in an `except` clause, which must publish.
    """
    frame = inspect.currentframe()
    while frame and not _is_calling_exit(frame):
        frame = frame.f_back
    return frame is not None


def _is_calling_exit(frame: FrameType) -> bool:
    """Only the bytecode tells: the call, and any await, last until a test of the result."""
    is_calling = False
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            break
        if instruction.opname == _EXIT_WITH_EXCEPTION:
            is_calling = True
        elif instruction.opname.startswith("POP_JUMP"):
            is_calling = False
    return is_calling
