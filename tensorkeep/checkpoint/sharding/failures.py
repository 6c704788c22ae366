"""One rank's failure as plain data, from which the others raise the same kind of error."""

import errno
from typing import Self

from msgspec import Struct

from ...filesystem import FileChangedError
from ...filesystem.errors import redact
from ..errors import CorruptCheckpointError

_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(FileChangedError, FileExistsError, FileNotFoundError, NotADirectoryError),
        *(PermissionError, TimeoutError, ConnectionError, OSError),
        *(CorruptCheckpointError, MemoryError, TypeError, ValueError, RuntimeError),
    )
}
_MAX_MESSAGE = 8000


class Failure(Struct, frozen=True):
    kind: str
    message: str
    code: int | None = None
    damaged: str = ""
    """The URI in a `CorruptCheckpointError`."""
    missed: str = ""
    """The subject of the operation, if it failed for want of a rank."""

    @classmethod
    def of(cls, error: BaseException, rank: int, subject: str) -> Self:
        kind = next(
            (name for name, kind in _KINDS.items() if isinstance(error, kind)), "RuntimeError"
        )
        if isinstance(error, CorruptCheckpointError):
            return cls(kind, f"{error.problem}, as rank {rank} found", None, error.uri)
        cause = str(error) if kind == type(error).__name__ else f"{type(error).__name__}: {error}"
        cause = redact(cause)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
        code = error.errno if isinstance(error, OSError) else None
        return cls(kind, f"The {subject} was stopped by rank {rank}: {cause}", code)

    @classmethod
    def timeout(cls, subject: str, problem: str) -> Self:
        message = f"The {subject} was given up: {problem}"
        return cls("TimeoutError", message, errno.ETIMEDOUT, missed=subject)

    def error(self) -> Exception:
        kind = _KINDS[self.kind]
        if kind is CorruptCheckpointError:
            return CorruptCheckpointError(self.damaged, self.message)
        return kind(self.message) if self.code is None else kind(self.code, self.message)
