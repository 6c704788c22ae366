"""fsspec's calls on one file or one directory."""

import errno
import io
import os
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK

from .. import filesystem as fs
from ..filesystem import uri as uris
from ..filesystem.directories import contents, descendants
from ..filesystem.files import look_up, stat_as_named
from ..filesystem.location import Location, locate
from ..filesystem.transfer import copy_many

Info = dict[str, Any]


class FileCalls(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Paths are URIs without their scheme. Options come from `tensorkeep.configure`.

    Unlike the base class, it never takes an outage or a denial for a missing file.
    """

    protocol: str
    cachable = False  # It has no state to share.

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        text = os.fspath(path).removeprefix(f"{cls.protocol}://")
        return text.rstrip("/") or text[:1]

    @classmethod
    def _parent(cls, path: str) -> str:
        return uris.split(cls._strip_protocol(path))[0]

    def _uri(self, path: str) -> str:
        name = self._strip_protocol(path)
        if uris.SCHEME.fullmatch(name.partition("://")[0]) and "://" in name:
            raise ValueError(f"This filesystem serves {self.protocol}://, not {locate(name)}")
        return f"{self.protocol}://{name}"

    def _source(self, path: str) -> str:
        """Keeps a final slash, which tells a directory from a file of the same name."""
        uri = self._uri(path)
        return uris.as_prefix(uri) if os.fspath(path).endswith("/") else uri

    def _locate(self, path: str) -> Location:
        return locate(self._uri(path))

    def info(self, path: str, **options: Any) -> Info:
        return _info(self._strip_protocol(path), fs.stat(self._uri(path)))

    def exists(self, path: str, **options: Any) -> bool:
        return fs.exists(self._uri(path))

    def isdir(self, path: str) -> bool:
        return fs.isdir(self._uri(path))

    def isfile(self, path: str) -> bool:
        stat = self._locate(path).find()
        return bool(stat and not stat.is_directory)

    def modified(self, path: str) -> datetime:
        if (seconds := self.info(path)["mtime"]) is None:
            raise NotImplementedError(f"{self._locate(path)} has no modification time")
        return datetime.fromtimestamp(seconds, UTC)

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        base = uris.as_prefix(self._strip_protocol(path))
        try:
            entries = sorted(contents(self._locate(path)), key=lambda entry: entry[0])
            listing = [_info(base + name, stat) for name, stat in entries]
        except NotADirectoryError:
            listing = [self.info(path)]
        return listing if detail else [info["name"] for info in listing]

    def walk(self, path: str, *args: Any, **options: Any) -> Iterator[Any]:
        options.setdefault("on_error", _raise_unless_missing)
        yield from super().walk(path, *args, **options)

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **options: Any,
    ) -> Any:
        """One listing for the whole tree, where the base class makes one for each directory."""
        if maxdepth is not None:
            return super().find(path, maxdepth, withdirs, detail, **options)
        location, path = self._locate(path), self._strip_protocol(path)
        found = {uris.as_prefix(path) + name: stat for name, stat in descendants(location)}
        if path and (withdirs or not found) and (top := look_up(location)):
            found[path] = top
        names = sorted(name for name in found if withdirs or not found[name].is_directory)
        return {name: _info(name, found[name]) for name in names} if detail else names

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **options: Any) -> Any:
        if not autocommit and "r" not in mode:
            raise NotImplementedError("Each file is committed by itself; there is no transaction")
        file: Any = fs.open(self._uri(path), mode)
        file.fs, file.path = self, path
        if "r" in mode:
            file.size = file.seek(0, io.SEEK_END)
            file.seek(0)
        return file

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        if start is None and end is None:
            return fs.read_bytes(self._uri(path))
        with self._open(path) as file:
            start, end, _ = slice(start, end).indices(file.size)
            file.seek(start)
            return bytes(file.read(max(0, end - start)))

    def pipe_file(self, path: str, value: Any, mode: str = "overwrite", **options: Any) -> None:
        fs.write_bytes(self._uri(path), value, overwrite=overwrites(mode))

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        if outfile is None and isinstance(lpath, str | os.PathLike):
            _copy_one(self._source(rpath), os.path.abspath(lpath), True, callback)
        else:
            with self._open(rpath) as file:
                shutil.copyfileobj(file, lpath if outfile is None else outfile)

    def put_file(
        self,
        lpath: str,
        rpath: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        _copy_one(os.path.abspath(lpath), self._uri(rpath), overwrites(mode), callback)

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        _copy_one(self._source(path1), self._uri(path2), True, DEFAULT_CALLBACK)

    def mkdir(self, path: str, create_parents: bool = True, **options: Any) -> None:
        if create_parents:
            fs.makedirs(self._uri(path), exist_ok=False)
        else:
            fs.mkdir(self._uri(path))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        fs.makedirs(self._uri(path), exist_ok=exist_ok)

    def rmdir(self, path: str) -> None:
        location = self._locate(path)
        if contents(location):
            raise location.error(errno.ENOTEMPTY)
        location.run("delete_dir")

    def rm_file(self, path: str) -> None:
        fs.remove(self._source(path))


def _info(name: str, stat: fs.Stat) -> Info:
    return {
        "name": name,
        "size": stat.size,
        "type": "directory" if stat.is_directory else "file",
        "islink": stat.is_symlink,
        "mtime": None if stat.mtime_ns is None else stat.mtime_ns / 1e9,
        "version": stat.version,
    }


def _copy_one(source: str, target: str, overwrite: bool, callback: Any) -> None:
    """fsspec walks a tree itself, and hands over each directory and file in turn."""

    def report(done: int, total: int) -> None:
        callback.set_size(total)
        callback.absolute_update(done)

    if stat_as_named(locate(source)).is_directory:
        fs.makedirs(target)
    else:
        copy_many([(locate(source), locate(target))], overwrite=overwrite, progress=report)


def overwrites(mode: str) -> bool:
    if mode not in ("overwrite", "create"):
        raise ValueError(f"The mode must be 'overwrite' or 'create', not {mode!r}")
    return mode == "overwrite"


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
