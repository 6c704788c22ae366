"""What the readers of other tools' files have in common while they open one."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote

from ...filesystem import Stat
from ...filesystem.location import Location
from ...filesystem.readable import ReadableFile
from ...filesystem.store import Caching
from .. import limits
from ..errors import CorruptCheckpointError
from ..impostors import impostor_at
from ..versions import confirm_version, read_exactly

_Result = TypeVar("_Result")


class MalformedError(Exception):
    """Bytes that are not what their format prescribes. The text goes on from "X is damaged: "."""

    def __init__(self, problem: str, tensors: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.tensors = tensors


class UnsupportedError(Exception):
    """A sound file that cannot be loaded. The text goes on from "X cannot be loaded: "."""


def insist(location: Location, stat: Stat, parse: Callable[[Caching], _Result]) -> _Result:
    """Parse a file. It is called damaged only if it is no better past every cache."""
    for caching in (Caching.BULK, Caching.REFRESH):
        try:
            return parse(caching)
        except MalformedError as error:
            problem, tensors = str(error), error.tensors
        except UnsupportedError as error:
            raise ValueError(f"{location} cannot be loaded: {error}") from error.__cause__
    confirm_version(location, stat)
    raise CorruptCheckpointError(location, impostor_at(location, stat) or problem, tensors)


def read_start(location: Location, stat: Stat, size: int, caching: Caching) -> bytes:
    """The first `size` bytes of a file, or all that it has."""
    with location.open(stat, caching) as reader:
        return bytes(read_exactly(reader, 0, min(size, stat.size)))


def read_table(location: Location, stat: Stat, caching: Caching) -> bytes:
    """All of a file that only lists things."""
    if stat.size > limits.MAX_HEADER_BYTES:
        limit = limits.MAX_HEADER_BYTES
        raise UnsupportedError(f"it has {stat.size:,} bytes, and an index may have {limit:,}")
    return read_start(location, stat, stat.size, caching)


def read_text(location: Location, stat: Stat, caching: Caching) -> str:
    """A text file, however an editor or a shell has saved it."""
    data = read_table(location, stat, caching)
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise MalformedError("it is not text in UTF-8") from None


def find_file(location: Location) -> Stat | None:
    stat = location.find()
    return None if stat is None or stat.is_directory else stat


def stays_inside(name: str) -> bool:
    """Whether a path that a file gives is below that file's folder, on any store."""
    text = unquote(name)
    return (
        text.isprintable()
        and not set(text) & set("\\:")
        and all(0 < len(part.encode()) < 256 and part.strip(". ") for part in text.split("/"))
    )


@contextmanager
def as_file(location: Location, stat: Stat, caching: Caching) -> Iterator[BinaryIO]:
    """A file for another library's parser, which may mistake an outage for a malformed file.

    So whatever the parser makes of a failed read, that failure is what is raised.
    """
    with _WatchedFile(location, stat, caching) as raw:
        try:
            yield io.BufferedReader(raw, 64 << 10)
        finally:
            if raw.failure:
                raise raw.failure from None


class _WatchedFile(ReadableFile):
    failure: Exception | None = None

    def readinto(self, buffer: Any, /) -> int:
        return self._watch(super().readinto, buffer)

    def readall(self) -> bytes:
        return self._watch(super().readall)

    def _watch(self, read: Callable[..., _Result], *args: object) -> _Result:
        if self.failure:
            raise self.failure
        try:
            return read(*args)
        except Exception as error:
            self.failure = error
            raise
