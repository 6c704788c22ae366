"""The stored index: read past every cache, changed only conditionally, and rebuilt if lost."""

import errno
import gzip
import json
import os
import random
import warnings
import zlib
from collections.abc import Callable
from typing import TypeVar

import msgspec

from ...filesystem import FileChangedError, Stat
from ...filesystem.location import Location
from ...filesystem.parallel import sleep
from ...filesystem.store import Caching
from ..errors import NewerFormatError
from ..reading import changed, confirm_version, read_exactly
from . import names
from .index import Index
from .rebuilding import rebuild

VERSION = 1
_MAX_BYTES = 256 << 20
_ATTEMPTS = 50
_BACK_OFF_SECONDS = 0.02

_Result = TypeVar("_Result")
_jitter = random.SystemRandom()


def encode(index: Index) -> bytes:
    """The nonce keeps a version that is a hash of the content from ever coming back."""
    fields = {"version": VERSION, "nonce": os.urandom(16).hex(), **msgspec.to_builtins(index)}
    return gzip.compress(json.dumps(fields).encode(), compresslevel=1, mtime=0)


def decode(data: memoryview, uri: object) -> Index:
    """Raises `ValueError` for damage."""
    inflater = zlib.decompressobj(wbits=31)
    try:
        text = inflater.decompress(data, _MAX_BYTES)
        if not inflater.eof:
            raise ValueError("it is cut short, or too large")
        fields = json.loads(text)
        if fields["version"] > VERSION:
            raise NewerFormatError.about(uri, fields["version"], VERSION)
        index = msgspec.convert(fields, Index)
    except (zlib.error, msgspec.ValidationError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is malformed: {error}") from None
    for entry in index.entries():
        if names.step_of(entry.folder) is None or not all(map(names.is_attempt, entry.attempts)):
            raise ValueError("it names a folder that is not a run's")
        if not all(map(names.attempt_of, entry.pooled or ())):
            raise ValueError("it names a shard that is not a run's")
    steps = [entry.step for entry in index.steps]
    if steps != sorted(set(steps)) or steps != [names.step_of(e.folder) for e in index.steps]:
        raise ValueError("its steps are out of order, or in another step's folder")
    return index


class IndexFile:
    def __init__(self, root: Location) -> None:
        self.root = root
        self.location = root / names.INDEX
        self._written: tuple[bytes, bytes] | None = None
        """What we last wrote, and a packed copy of it: checking a long index again is slow."""

    def read(self) -> Index:
        """The index as it is now. Nothing is written."""
        return self._read()[0]

    def update(self, change: Callable[[Index], _Result]) -> tuple[Index, _Result]:
        """Apply `change` in one step, starting over whenever another writer came between."""
        is_conditional = self.root.capabilities.conditional_commit
        for attempt in range(_ATTEMPTS):
            index, seen, is_stored = self._read()
            before = msgspec.msgpack.encode(index)
            result = change(index)
            after = msgspec.msgpack.encode(index)
            if is_stored and after == before:
                return index, result
            data = encode(index)
            self._written = data, after
            try:
                self.location.write(
                    [memoryview(data)],
                    if_absent=is_conditional and seen is None,
                    if_version=seen.version if is_conditional and seen else None,
                )
            except OSError as error:
                has_lost = isinstance(error, FileExistsError | FileChangedError)
                if not (has_lost or error.errno == errno.ECANCELED):  # A collector aborted it.
                    raise
                sleep(_jitter.uniform(0, attempt * _BACK_OFF_SECONDS))
            else:
                return index, result
        raise changed(self.location)

    def _read(self) -> tuple[Index, Stat | None, bool]:
        """The index, the version that was seen, and whether that version says so itself."""
        for _ in range(_ATTEMPTS):
            seen = self.location.find(Caching.REFRESH)
            try:
                if seen and (index := self._read_stored(seen)) is not None:
                    return index, seen, True
                index = rebuild(self.root)
                if self.location.find(Caching.REFRESH) == seen:  # Or a writer was moving folders.
                    return index, seen, False
            except (FileChangedError, FileNotFoundError):
                continue
        raise changed(self.location)

    def _read_stored(self, seen: Stat) -> Index | None:
        for _ in range(2):  # Once may be the fault of the network.
            with self.location.open(seen, Caching.REFRESH) as reader:
                data = read_exactly(reader, 0, min(seen.size, _MAX_BYTES))
            if (written := self._written) and data == written[0]:
                return msgspec.msgpack.decode(written[1], type=Index)
            try:
                return decode(data, self.location)
            except NewerFormatError:
                raise
            except ValueError as error:
                problem = error
            confirm_version(self.location, seen)
        message = f"{self.location} is damaged ({problem}); going by the steps' own folders"
        warnings.warn(message, stacklevel=2)
        return None
