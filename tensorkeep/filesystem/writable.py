"""A file opened for writing, as the io module expects it.

The io classes close, and so would publish, after an exception and when they are collected. These
publish only when they are closed on purpose, even from under a wrapper that is not ours.
"""

import errno
import io
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

from ..process import cpython
from . import discards
from .location import Writer

_BUFFER_BYTES = 256 << 10


class _Failure(NamedTuple):
    """A `with` block that an exception is leaving."""

    error: BaseException | None
    frame: FrameType
    is_certain: bool
    """Only contextlib stands between the block and the file, so nobody meant to publish it."""


class _Sink(io.RawIOBase):
    """The raw file below the buffer. Closing it publishes nothing."""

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
    """A binary file that `close` commits."""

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
            must_warn = not failure.is_certain or _is_quiet(failure.error)
            if must_warn and not self._writer.is_inherited:
                discards.warn(
                    f"{self.name} was closed during an exception, so its unpublished bytes were "
                    "discarded. To publish them there, use `with file:` in place of close(); "
                    "to discard them quietly, use abort()."
                )

    def _was_opened_during(self, failure: _Failure) -> bool:
        """A file opened during a failure, such as a crash report, was not cut short by it."""
        then = self._opened_during
        return then is not None and then.error is failure.error and then.frame is failure.frame

    def _commit(self) -> None:
        if not self.closed:
            try:
                super().flush()
                self._writer.commit()
            finally:
                self.abort()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if kind is None:
            self._commit()
        elif not self.closed:
            self.abort()
            if _is_quiet(error) and not self._writer.is_inherited:
                discards.warn(
                    f"{self.name} was left by {type(error).__name__}, so its unpublished bytes "
                    "were discarded. To publish them, call close() first."
                )

    def _dealloc_warn(self, wrapper: object) -> None:
        """A wrapper from the io module calls this when it is collected, just before `close`."""
        self._wrapper_was_dropped = True

    def __del__(self) -> None:
        """The base class would close, and so publish. `Writer.__del__` aborts and warns instead."""


class WritableText(io.TextIOWrapper):
    """A text file that `close` commits."""

    def __init__(self, file: WritableFile, **options: Any) -> None:
        # The wrapper would append a second byte order mark, unless it can ask for the position.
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

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if kind is None and not self.closed:
                self.flush()
            self._file.__exit__(kind, error, trace)
        finally:
            self.abort()

    def __del__(self) -> None:
        """The base class would close, and so publish. `Writer.__del__` aborts and warns instead."""


def _failure() -> _Failure | None:
    """The failing `with` block whose exit called the caller of this, if any.

    A wrapper's `__exit__` calls plain `close`, whatever happened, and so does a deliberate `except`
    or `finally` clause, which must publish. Their lines tell them apart: a `with` exits on its
    first line, above the one that raised, and a clause lies below that.
    """
    error = sys.exception()
    raised_at: dict[FrameType, int] = {}
    earlier, seen = error, set()
    while earlier is not None and id(earlier) not in seen:  # An `__exit__` may raise too.
        seen.add(id(earlier))
        for frame, line in traceback.walk_tb(earlier.__traceback__):
            raised_at.setdefault(frame, line or 0)
        earlier = earlier.__context__
    is_certain = True
    caller = cpython.current_frame(1).f_back  # None if a C library's thread closes the file.
    for frame, line in traceback.walk_stack(caller) if caller else ():
        will_raise, has_swallowed = cpython.exit_stack_state(frame)
        if will_raise or (line or 0) <= raised_at.get(frame, -1):
            return _Failure(error, frame, is_certain)
        is_certain &= cpython.is_contextlib(frame) and not has_swallowed
    return None


def _is_quiet(error: BaseException | None) -> bool:
    """Whether it shows no traceback, as with `sys.exit`, a closed generator or a cancelled task."""
    return error is not None and not isinstance(error, Exception | KeyboardInterrupt)
