"""One rank's failure as plain data, from which the others raise the same kind of error."""

import errno
from typing import Self

from msgspec import Struct

from ...filesystem import FileChangedError
from ...filesystem.errors import redact
from ..format.errors import CorruptCheckpointError

_KINDS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(FileChangedError, FileExistsError, FileNotFoundError, NotADirectoryError),
        *(PermissionError, TimeoutError, ConnectionError, OSError),
        *(CorruptCheckpointError, MemoryError, TypeError, ValueError, RuntimeError),
    )
}
_MAX_MESSAGE = 8000
_OUT_OF_STEP = "_ranks_are_out_of_step"


class Failure(Struct, frozen=True):
    kind: str
    message: str
    code: int | None = None
    damaged: str = ""
    """The URI in a `CorruptCheckpointError`."""
    is_out_of_step: bool = False
    """Whether a rank was missing, or was making another call."""
    missed: str = ""
    """The subject of the operation, if some rank may never make this call."""
    moment: int = 0
    """When that call was made, by the job's clock."""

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
        message = f"The {subject} was stopped by rank {rank}: {cause}"
        return cls(kind, message, code, is_out_of_step=hasattr(error, _OUT_OF_STEP))

    @classmethod
    def timeout(cls, subject: str, problem: str) -> Self:
        message = f"The {subject} was given up: {problem}"
        return cls("TimeoutError", message, errno.ETIMEDOUT, is_out_of_step=True)

    @classmethod
    def disagreement(cls, problem: str) -> Self:
        message = f"The ranks disagree: {problem}. All must make the same calls in the same order"
        return cls("ValueError", message, is_out_of_step=True)

    def error(self) -> Exception:
        kind = _KINDS[self.kind]
        if kind is CorruptCheckpointError:
            return CorruptCheckpointError(self.damaged, self.message)
        error = kind(self.message) if self.code is None else kind(self.code, self.message)
        if self.is_out_of_step:
            setattr(error, _OUT_OF_STEP, True)
        return error
