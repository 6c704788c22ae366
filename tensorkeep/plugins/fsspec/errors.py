"""What the failures of fsspec's filesystems mean. Many say "not found" to whatever went wrong."""

import errno
import re
from collections.abc import Iterator

from tensorkeep import filesystem as fs

from ..network.errors import printable

_TRANSIENT = (408, 429, 500, 502, 503, 504)
# The Hugging Face Hub calls a private repository missing to those who may not see it.
_HIDDEN = ("RepositoryNotFoundError", "BucketNotFoundError")
_NO_CONTAINER = re.compile(
    r"(Container|Filesystem|Revision)NotFound|No ?such ?(bucket|container)|HFValidationError",
    re.IGNORECASE,
)


def missing_package(scheme: str, error: ImportError) -> fs.PluginError:
    cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error
    advice = str(error) if error.args and error.args[0] else f"Install {cause.name}"
    return fs.PluginError(
        f"{scheme}:// works through fsspec, which lacks a package for it ({cause}). {advice}"
    )


def real_cause(error: Exception) -> OSError | None:
    """The denial or the outage behind `error`, unless `error` already says so itself."""
    if isinstance(error, ConnectionError | TimeoutError | PermissionError):
        return None
    for cause in _causes(error):
        if isinstance(cause, ConnectionError | TimeoutError | PermissionError):
            return cause
        status, kind = _status_of(cause), type(cause).__name__
        said = printable(f"The server answered {status} ({kind})")
        if status in (401, 403) or (status and kind in _HIDDEN):
            return PermissionError(errno.EACCES, f"{said}; check the name and the credentials")
        if status in _TRANSIENT:
            return ConnectionError(said)
    return None


def lacks_container(error: FileNotFoundError) -> bool:
    """Whether what is missing is a container, a bucket or a revision, and not a name inside one."""
    words = [error.strerror or "", *(type(cause).__name__ for cause in _causes(error))]
    words += [str(getattr(cause, "error_code", "")) for cause in _causes(error)]
    return any(map(_NO_CONTAINER.match, words))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error's `__context__` is left out, since it may be one that the caller is handling."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    """The HTTP status, where requests, httpx, aiohttp and Azure's clients keep it."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None
