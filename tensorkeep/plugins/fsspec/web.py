"""Read-only http:// and https://.

fsspec's own calls report every failure as a missing file, and take a whole file for the range that
was asked for. So only its options and its event loop are used.
"""

import errno
import io
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlsplit

from tensorkeep import filesystem as fs

from .replies import Reply, Session

_AS_TYPED = "%/:@!$&'()*+,;=[]"
_WHOLE_FILE = 1 << 62


class Store:
    """A path is `host?query/directory/name`: it ends in the name, and children keep the query."""

    def __init__(
        self, scheme: str, implementation: Any, retry: fs.RetryPolicy, options: Mapping[str, Any]
    ) -> None:
        self.retry = retry
        self._scheme = scheme
        client = implementation(**options, skip_instance_cache=True)
        self._session = Session(client, retry.stall_timeout)

    def close(self) -> None:
        self._session.close()

    def translate_name(self, uri: str) -> str:
        url = urlsplit(uri)
        query = f"?{quote(url.query, safe='')}" if url.query else ""
        return f"{url.netloc}{query}{url.path}"

    def get(self, path: str, start: int, stop: int) -> Reply:
        origin, _, name = path.partition("/")
        host, mark, query = origin.partition("?")
        query = quote(unquote(query), _AS_TYPED + "?")
        url = f"{self._scheme}://{host}/{quote(name, _AS_TYPED)}{mark}{query}"
        return self._session.get(url, start, stop)

    def stat(self, path: str) -> fs.Stat:
        with self.get(path, 0, 1) as reply:  # Not HEAD, which a signed URL does not cover.
            if reply.is_index:
                return fs.Stat(is_directory=True)
            if reply.size is not None or reply.is_past_end:
                return fs.Stat(reply.size or 0, reply.version, reply.mtime_ns)
            if not reply.is_whole:
                raise OSError(errno.EPROTO, "The server does not say how long the file is")
            size = sum(map(len, iter(reply.next_chunk, b"")))
            return fs.Stat(size, reply.version, reply.mtime_ns)


class Reader:
    """Reads ranges. From a server that has none, it downloads the file once, as far as needed."""

    def __init__(self, store: Store, path: str, *, version: fs.Version | None) -> None:
        self._store, self._path, self._version = store, path, version
        self._first: Reply | None = None
        self._lock = threading.Lock()
        self._download: _Download | None = None

    def read(self, offset: int, out: memoryview) -> int:
        filled = 0

        def attempt() -> int:
            nonlocal filled
            while (download := self._download) is None:
                if filled == len(out) or self._is_past_end(offset + filled):
                    return filled
                reply = self._get(offset + filled, offset + len(out))
                if reply.is_whole:
                    self._begin_download(reply)
                    continue
                with reply:
                    if reply.is_past_end:
                        return filled
                    before = filled
                    while filled < len(out) and (chunk := reply.next_chunk()):
                        count = min(len(chunk), len(out) - filled)
                        out[filled : filled + count] = memoryview(chunk)[:count]
                        filled += count
                if filled == before:
                    raise ConnectionError(errno.EIO, "The server sent an empty range")
            return download.read(offset, out, restart=lambda: self._get(0, _WHOLE_FILE))

        def progress() -> object:
            return filled, self._download and self._download.size

        return self._store.retry.run(attempt, progress=progress)

    def close(self) -> None:
        if self._download:
            self._download.close()

    def _is_past_end(self, offset: int) -> bool:
        return bool(self._first and self._first.size is not None and offset >= self._first.size)

    def _get(self, start: int, stop: int) -> Reply:
        """A reply, unless there is any sign that it comes from another version of the file."""
        try:
            reply = self._store.get(self._path, start, stop)
        except FileNotFoundError:
            if self._version is None and self._first is None:
                raise
            raise fs.FileChangedError(self._path) from None
        if reply.is_past_end:  # Such a reply names no version, but may show that the file shrank.
            changed = bool(self._first and self._first.size and start < self._first.size)
            changed |= self._version not in (None, self._store.stat(self._path).version)
        else:
            with self._lock:
                first = self._first = self._first or reply
            changed = self._version not in (None, reply.version) or _marks(reply) != _marks(first)
        if changed:
            reply.close()
            raise fs.FileChangedError(self._path)
        return reply

    def _begin_download(self, reply: Reply) -> None:
        with self._lock:
            if self._download is None:
                self._download = _Download(reply)
            else:
                reply.close()


class _Download:
    """A whole file on its way into a temporary one."""

    def __init__(self, reply: Reply) -> None:
        self.size = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._reply: Reply | None = reply
        self._received = 0
        self._finished = False

    def read(self, offset: int, out: memoryview, *, restart: Callable[[], Reply]) -> int:
        with self._lock:
            while self.size < offset + len(out) and not self._finished:
                if self._reply is None:
                    self._reply, self._received = restart(), 0
                self._advance(self._reply)
        return os.preadv(self._file.fileno(), [out], offset)

    def close(self) -> None:
        if self._reply:
            self._reply.close()
        self._file.close()

    def _advance(self, reply: Reply) -> None:
        try:
            chunk = reply.next_chunk()
            rest = memoryview(chunk)
            while rest:
                count = os.pwrite(self._file.fileno(), rest, self._received)
                self._received, rest = self._received + count, rest[count:]
        except BaseException:
            reply.close()
            self._reply = None
            raise
        self.size = max(self.size, self._received)
        self._finished = not chunk


def _marks(reply: Reply) -> tuple[object, ...]:
    return reply.size, reply.etag or reply.mtime_ns


def _read_only(*args: object, **options: object) -> NoReturn:
    raise io.UnsupportedOperation(errno.EROFS, "Files on a web server can only be read")


def _no_listing(store: Store, prefix: str, *, recursive: bool) -> NoReturn:
    raise io.UnsupportedOperation(errno.ENOTSUP, "A web server cannot be listed; name each file")


def table(scheme: str, implementation: Any) -> fs.FilesystemOps:
    return fs.FilesystemOps(
        abi_version=1,
        api_version=1,
        # A file without a strong ETag gets no version. Directories cannot be inferred.
        capabilities=fs.Capabilities(versioned_reads=True, real_directories=True),
        init=lambda *, retry, **options: Store(scheme, implementation, retry, options),
        cleanup=Store.close,
        translate_name=Store.translate_name,
        stat=Store.stat,
        list=_no_listing,
        delete=_read_only,
        create_dir=_read_only,
        delete_dir=_read_only,
        new_random_access_file=Reader,
        new_writable_file=_read_only,
        random_access_file=fs.RandomAccessFileOps(read=Reader.read, close=Reader.close),
        writable_file=fs.WritableFileOps(append=_read_only, commit=_read_only, abort=_read_only),
    )
