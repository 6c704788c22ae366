"""Any fsspec filesystem as a table.

fsspec promises no atomic commit, conditions or versions, so none is declared.
"""

import contextlib
import errno
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from tensorkeep import filesystem as fs

_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated")


def missing_package(scheme: str, error: ImportError) -> fs.PluginError:
    cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error
    advice = str(error) if error.args and error.args[0] else f"Install {cause.name}"
    return fs.PluginError(
        f"{scheme}:// works through fsspec, which lacks a package for it ({cause}). {advice}"
    )


class Store:
    """The clients of one scheme. A path is its URI without the scheme, so it names the host."""

    def __init__(self, scheme: str, implementation: Any, options: Mapping[str, Any]) -> None:
        self._scheme, self._implementation, self._options = scheme, implementation, options
        self._idle: dict[str, list[Any]] = {}

    @contextlib.contextmanager
    def client(self, path: str) -> Iterator[tuple[Any, str]]:
        """A filesystem and its name for `path`. It is lent to one thread, as few allow more."""
        url = f"{self._scheme}://{path}"
        from_url = self._implementation._get_kwargs_from_urls(url)
        idle = self._idle.setdefault(repr(from_url), [])
        try:
            client = idle.pop()
        except IndexError:
            client = self._connect({**from_url, **self._options})
        try:
            yield client, client._strip_protocol(url)
        except FileNotFoundError as error:
            # Some filesystems answer "not found" to whatever went wrong.
            if isinstance(error.__cause__, ConnectionError | TimeoutError | PermissionError):
                raise error.__cause__ from None
            idle.append(client)
            raise
        idle.append(client)  # After any other error its connection may be broken.

    def _connect(self, options: Mapping[str, Any]) -> Any:
        try:
            return self._implementation(**options, skip_instance_cache=True)
        except ImportError as error:
            raise missing_package(self._scheme, error) from error

    def stat(self, path: str) -> fs.Stat:
        with self.client(path) as (client, name):
            client.invalidate_cache()
            info = client.info(name)
            if info["type"] == "file" and info.get("size") is None:  # Or it would read as empty.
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
        try:
            with self.client(directory) as (client, name):
                client.invalidate_cache()
                listing = client.ls(name, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [
            (info["name"].rstrip("/").rpartition("/")[2], _describe(info))
            for info in listing
            if info["name"].strip("/") != name.strip("/")  # A file lists itself.
        ]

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
        self.stat(path)  # In an object store, it went with its last file.
        with self.client(path) as (client, name):
            client.rmdir(name)


class Reader:
    def __init__(self, store: Store, path: str, *, version: fs.Version | None) -> None:
        self._store, self._path = store, path
        stat = store.stat(path)
        if stat.is_directory:
            raise IsADirectoryError(path)
        self._size = stat.size

    def read(self, offset: int, out: memoryview) -> int:
        size = min(len(out), self._size - offset)  # Filesystems disagree on ranges past the end.
        if size <= 0:
            return 0
        with self._store.client(self._path) as (client, name):
            data = client.cat_file(name, start=offset, end=offset + size)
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
