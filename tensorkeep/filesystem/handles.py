"""A plugin's open files, bound to their ops."""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ..cache.file import CachedFile
from . import discards
from .defaults import abort_quietly
from .errors import PluginError, name_uri
from .ops import Version
from .parallel import check_cancelled, run_parallel
from .store import Caching

if TYPE_CHECKING:
    from .location import Location

# A forked child never frees these, since their finalizers could disturb the parent's open files.
_inherited_files: list[Any] = []


class Reader:
    """Positional reads of one version of a file. Thread-safe, and usable after a fork."""

    closed = True

    def __init__(self, location: "Location", version: Version | None, caching: Caching) -> None:
        self.location = location
        self._version = version
        self._caching = caching
        self._open()
        self.closed = False

    def _open(self) -> None:
        location, store = self.location, self.location.store
        ops = store.tables[self._caching]
        new = ops.new_random_access_file
        self._file = location.call(new, store.handle, location.path, version=self._version)
        self._ops = ops.random_access_file
        self._store = store

    def read(self, offset: int, out: memoryview) -> int:
        """Fill `out` from `offset`, and return the count: short only at the end of the file."""
        # `Location.call` is inlined here, since one more call would double a cached read's cost.
        if self.closed or self._store.inherited:
            self._reopen_after_fork()
        size = len(out)
        try:
            filled = self._ops.read(self._file, offset, out) if size else 0
        except OSError as error:
            name_uri(error, self.location.path, self.location.uri)
            raise
        if isinstance(filled, int) and 0 <= filled <= size:
            return filled
        raise self._miscount("read", filled, size)

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Like `read`, of one range into many buffers."""
        if self.closed or self._store.inherited:
            self._reopen_after_fork()
        size = sum(map(len, buffers))
        filled = self.location.call(self._ops.read_many, self._file, offset, buffers) if size else 0
        if isinstance(filled, int) and 0 <= filled <= size:
            return filled
        raise self._miscount("read_many", filled, size)

    def read_parallel(self, offset: int, out: memoryview) -> int:
        """Like `read`, split into requests of the size that the store likes."""
        if self.closed or self._store.inherited:
            self._reopen_after_fork()
        read = self.read
        if isinstance(self._file, CachedFile):
            if not self._file.bypasses(len(out)):
                return read(offset, out)  # The cache fetches its blocks side by side.
            # Go around the cache, or the parts of this one read would evict all that it holds.
            read = partial(self.location.call, self._file.source.read)
        limits = self._store.capabilities
        step = limits.request_size
        counts = run_parallel(
            lambda at: read(offset + at, out[at : at + step]),
            range(0, len(out), step),
            workers=limits.concurrency,
        )
        short = (index * step + count for index, count in enumerate(counts) if count < step)
        return next(short, len(out))

    def _reopen_after_fork(self) -> None:
        if self.closed:
            raise ValueError(f"{self.location} is closed")
        _inherited_files.append(self._file)
        self._open()

    def _miscount(self, slot: str, filled: object, size: int) -> PluginError:
        rule = f"{slot} must return the number of bytes filled, 0 to {size}"
        return self.location.broken(rule, filled)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._store.inherited:
                _inherited_files.append(self._file)
            else:
                self.location.call(self._ops.close, self._file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Writer:
    """A file being written. `with` commits it; an exception or a failed call aborts it."""

    def __init__(self, location: "Location", file: Any) -> None:
        self.location = location
        self.closed = False
        self._store = location.store
        self._ops = self._store.ops.writable_file
        self._file = file
        self._owner = os.getpid()
        self._unclosed = f"{location} was never closed, so its unpublished bytes were discarded"
        self._notice = discards.expect(self._unclosed)

    def append(self, data: memoryview) -> None:
        self._call(self._ops.append, data)

    def append_many(self, buffers: Sequence[memoryview]) -> None:
        self._call(self._ops.append_many, buffers)

    def flush(self) -> None:
        self._call(self._ops.flush)

    def sync(self) -> None:
        self._call(self._ops.sync)

    def commit(self) -> None:
        self._call(self._ops.commit)
        self.closed = True
        discards.withdraw(self._notice)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which leaves its parent's write alone."""
        return os.getpid() != self._owner

    def abort(self) -> None:
        if not self.closed:
            self.closed = True
            discards.withdraw(self._notice)
            if not self.is_inherited:
                abort_quietly(self._store.ops, self._file)

    def _call(self, op: Any, *args: Any) -> None:
        if self.closed:
            raise ValueError(f"The write to {self.location} has already ended")
        if self.is_inherited:
            raise ValueError(f"{self.location} was opened for writing by another process")
        try:
            check_cancelled()
            self.location.call(op, self._file, *args)
        except BaseException:
            self.abort()  # Some of the bytes may be missing, so it must never be committed.
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.abort()

    def __del__(self) -> None:
        if not (self.closed or self.is_inherited):
            self.abort()
            discards.warn(self._unclosed)
