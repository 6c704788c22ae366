"""A plugin's open file, as the source that the cache's tiers read from."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from ..errors import FileChangedError, PluginError, redact
from ..ops import FilesystemOps, Version
from .intercept import Op


class PluginFile:
    """It opens when first needed, and stays open until the last read ahead has ended."""

    def __init__(
        self,
        ops: FilesystemOps,
        store: Any,
        path: str,
        version: Version | None,
        on_stale: Callable[[], None],
    ) -> None:
        self._new = lambda: ops.new_random_access_file(store, path, version=version)
        self._ops: Any = ops.random_access_file
        self._path, self._on_stale = path, on_stale
        self._lock = threading.Lock()
        self._files: list[Any] = []  # One, unless threads raced to open it.
        self._reads, self._closed = 0, False

    def open(self) -> Any:
        if not self._files:
            self._files.append(self._call(self._new))
        return self._files[0]

    def read(self, offset: int, out: memoryview) -> int:
        return self._read(self._ops.read, offset, out, len(out))

    def read_many(self, offset: int, buffers: Sequence[memoryview]) -> int:
        return self._read(self._ops.read_many, offset, buffers, sum(map(len, buffers)))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            finished, self._files = ([], self._files) if self._reads else (self._files, [])
        for file in finished:
            self._ops.close(file)

    def _read(self, op: Op, offset: int, out: object, size: int) -> int:
        with self._lock:
            if self._closed:
                raise CancelledError
            self._reads += 1
        try:
            filled = self._call(op, self.open(), offset, out)
        finally:
            with self._lock:
                self._reads -= 1
            if self._closed:
                self.close()
        if isinstance(filled, int) and 0 <= filled <= size:
            return filled
        raise PluginError(
            f"A plugin's read must return the number of bytes filled, 0 to {size}, but returned "
            f"{filled!r:.40} for {redact(self._path)}."
        )

    def _call(self, op: Op, *args: Any) -> Any:
        try:
            return op(*args)
        except (FileChangedError, FileNotFoundError):
            self._on_stale()  # So that opening the file again works at once.
            raise
