"""Any fsspec filesystem as a table.

fsspec promises no atomic commit, conditions or versions, so none is declared.
"""

import contextlib
import errno
import inspect
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.spec import AbstractBufferedFile

from tensorkeep import filesystem as fs

from .errors import lacks_container, missing_package, real_cause

_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated")


class Store:
    """The clients of one scheme. A path is its URI without the scheme, so it names the host."""

    def __init__(self, scheme: str, implementation: Any, options: Mapping[str, Any]) -> None:
        self._scheme, self._implementation, self._options = scheme, implementation, options
        self._idle: dict[str, list[Any]] = {}
        self._cats_ranges = _cats_ranges(implementation)

    @contextlib.contextmanager
    def client(self, path: str) -> Iterator[tuple[Any, str]]:
        """A filesystem and its name for `path`. It is lent to one thread, as few allow more."""
        url = f"{self._scheme}://{path}"
        name = self._implementation._strip_protocol(url)
        if any(name.count(mark) < path.count(mark) for mark in "?#"):
            # fsspec took the rest for a query, so deleting or writing "run?1" would destroy "run".
            raise OSError(errno.EINVAL, "This filesystem cannot hold a name with '?' or '#'")
        from_url = self._implementation._get_kwargs_from_urls(url)
        idle = self._idle.setdefault(repr(from_url), [])
        try:
            client = idle.pop()
        except IndexError:
            client = self._connect({**from_url, **self._options})
        try:
            yield client, client._strip_protocol(url)
        except Exception as error:
            if cause := real_cause(error):
                raise cause from None
            if isinstance(error, FileNotFoundError):  # Any other error may leave it broken.
                idle.append(client)
            raise
        idle.append(client)

    def _connect(self, options: Mapping[str, Any]) -> Any:
        try:
            client = self._implementation(**options, skip_instance_cache=True)
        except ImportError as error:
            raise missing_package(self._scheme, error) from error
        outlast_exit(client)
        return client

    def stat(self, path: str) -> fs.Stat:
        with self.client(path) as (client, name):
            client.invalidate_cache()
            info = client.info(name)
            if info["type"] == "file" and info.get("size") is None:
                # Taking an unknown size for 0 would make the file read as empty.
                info = {**info, "size": len(client.cat_file(name))}
            return _describe(info)

    def list_entries(self, prefix: str, *, recursive: bool) -> Iterator[tuple[str, fs.Stat]]:
        pending = [prefix[: prefix.rfind("/") + 1]]
        while pending:
            directory = pending.pop()
            for name, stat in self._children(directory):
                if (path := directory + name).startswith(prefix):
                    yield path, stat
                    if recursive and stat.is_directory and not stat.is_symlink:
                        pending.append(path + "/")

    def _children(self, directory: str) -> list[tuple[str, fs.Stat]]:
        with self.client(directory) as (client, name):
            client.invalidate_cache()
            try:
                listing = client.ls(name, detail=True)
            except NotADirectoryError:
                return []
            except FileNotFoundError as error:
                if real_cause(error):
                    raise
                # An empty listing would let a mistyped container pass for a new run.
                if lacks_container(error) or _has_no_container(client, name):
                    reason = "No such container, bucket or revision; create it, or check the name"
                    raise FileNotFoundError(errno.ENOENT, reason) from None
                return []
        return [
            (info["name"].rstrip("/").rpartition("/")[2], _describe(info))
            for info in listing
            if not _is_itself(info, name)
        ]

    def read_range(self, path: str, start: int, end: int) -> bytes:
        with self.client(path) as (client, name):
            if self._cats_ranges:
                return client.cat_file(name, start=start, end=end)  # type: ignore[no-any-return]
            with client.open(name, "rb") as file:
                if isinstance(file, AbstractBufferedFile):  # Its `read` would fetch 5 MiB more.
                    return file._fetch_range(start, end)  # type: ignore[no-any-return]
                file.seek(start)
                data: bytes = file.read(end - start)
                while len(data) < end - start and (more := file.read(end - start - len(data))):
                    data += more
                return data

    def delete(self, path: str) -> None:
        stat = self.stat(path)
        if stat.is_directory and not stat.is_symlink:
            raise IsADirectoryError(path)
        with self.client(path) as (client, name):
            client.rm_file(name)

    def create_dir(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.stat(path)
            raise FileExistsError(path)
        with self.client(path) as (client, name):
            client.mkdir(name, create_parents=False)

    def delete_dir(self, path: str) -> None:
        """fsspec's `rmdir` is not `os.rmdir`: it may delete a whole tree, or a container."""
        stat = self.stat(path)  # In an object store, a directory vanishes with its last file.
        if stat.is_symlink or not stat.is_directory:
            raise NotADirectoryError(path)
        with self.client(path) as (client, name):
            client.invalidate_cache()  # An old listing may show as empty what no longer is.
            listing = client.ls(name, detail=True)
            is_top = "/" not in path.strip("/") or "/" not in name.rstrip("/")
            # pyarrow answers with the directory itself if a file vanishes while it lists, so
            # only a listing with nothing in it proves that the directory is empty.
            if not listing and not is_top:
                client.rmdir(name)
        if not all(_is_itself(info, name) for info in listing):
            raise OSError(errno.ENOTEMPTY, "Directory not empty")


class Reader:
    def __init__(self, store: Store, path: str, *, version: fs.Version | None) -> None:
        self._store, self._path = store, path
        stat = store.stat(path)
        if stat.is_directory:
            raise IsADirectoryError(path)
        self._size = stat.size
        self._whole: bytes | None = None
        """The file's content, once the filesystem has given all of it in place of a range."""

    def read(self, offset: int, out: memoryview) -> int:
        size = min(len(out), self._size - offset)  # Filesystems disagree on ranges past the end.
        if size <= 0:
            return 0
        data = self._whole or self._store.read_range(self._path, offset, offset + size)
        if size < len(data) == self._size:
            self._whole = data
        if data is self._whole:
            data = data[offset : offset + size]
        if len(data) < size:
            raise fs.FileChangedError(self._path)
        if len(data) > size:
            raise OSError(errno.EIO, "The fsspec filesystem ignored the range that was asked for")
        out[:size] = data
        return size


class Writer:
    """Gathers the bytes in a temporary file, since an fsspec file cannot be relied on to abort."""

    def __init__(
        self, store: Store, path: str, *, if_absent: bool, if_version: fs.Version | None
    ) -> None:
        self._store, self._path = store, path
        self._directory = tempfile.mkdtemp(prefix="tensorkeep-")
        self._spool = open(f"{self._directory}/upload", "xb")  # noqa: SIM115

    def append(self, data: memoryview) -> None:
        self._spool.write(data)

    def commit(self) -> None:
        self._spool.close()
        with self._store.client(self._path) as (client, name):
            parent = client._parent(name)
            if not client.exists(parent):
                with contextlib.suppress(FileExistsError):
                    client.makedirs(parent, exist_ok=True)
            client.put_file(self._spool.name, name)
        self.abort()

    def abort(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        self._spool.close()


def _cats_ranges(implementation: Any) -> bool:
    """Whether the filesystem has a `cat_file` of its own that can read any range.

    sshfs's has no `start`, and reads the whole file. pyarrow's fails on a range that starts at 0.
    """
    cat = getattr(implementation, "_cat_file", implementation.cat_file)
    if cat is AbstractFileSystem.cat_file or issubclass(implementation, ArrowFSWrapper):
        return False
    return "start" in inspect.signature(cat).parameters


def _has_no_container(client: Any, name: str) -> bool:
    """Azure's client tells only when it is asked about the container itself."""
    container = name.partition("/")[0]
    try:
        if container:
            client.info(container)
    except FileNotFoundError as error:
        return lacks_container(error)
    except Exception:  # A role may be confined to a prefix, or the first name be no container.
        return False
    return False


def _is_itself(info: Mapping[str, Any], name: str) -> bool:
    """A file lists itself, and so does the marker of a directory."""
    return bool(info["name"].strip("/") == name.strip("/"))


def _describe(info: Mapping[str, Any]) -> fs.Stat:
    is_directory = info["type"] == "directory"
    modified = next((info[field] for field in _TIME_FIELDS if info.get(field)), None)
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    return fs.Stat(
        size=0 if is_directory else int(info.get("size") or 0),
        mtime_ns=int(seconds * 1e9) if isinstance(seconds, int | float) else None,
        is_directory=is_directory,
        is_symlink=info["type"] == "link" or bool(info.get("islink")),
    )


def table(scheme: str, implementation: Any) -> fs.FilesystemOps:
    return fs.FilesystemOps(
        abi_version=1,
        api_version=1,
        # Each call in flight has a client, and perhaps a login, of its own.
        capabilities=fs.Capabilities(real_directories=True, concurrency=4),
        init=lambda **options: Store(scheme, implementation, options),
        stat=Store.stat,
        list=Store.list_entries,
        delete=Store.delete,
        create_dir=Store.create_dir,
        delete_dir=Store.delete_dir,
        new_random_access_file=Reader,
        new_writable_file=Writer,
        random_access_file=fs.RandomAccessFileOps(read=Reader.read),
        writable_file=fs.WritableFileOps(
            append=Writer.append, commit=Writer.commit, abort=Writer.abort
        ),
    )


class _LastingExecutor(ThreadPoolExecutor):
    """Executors stop before `atexit` handlers run, so this one then makes each call itself."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **options)
        except RuntimeError:
            future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **options))
        except Exception as error:
            future.set_exception(error)
        return future


def outlast_exit(client: Any) -> None:
    """Keep `client` usable for a save at exit. aiohttp looks up hosts in its loop's executor."""
    loop = client.loop if client.async_impl else None
    if loop and not isinstance(getattr(loop, "_default_executor", None), _LastingExecutor):
        loop.set_default_executor(_LastingExecutor(thread_name_prefix="asyncio"))
