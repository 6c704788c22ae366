"""Any plugin, with its cache and retries, as an fsspec filesystem."""

import contextlib
import errno
import functools
import io
import os
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from glob import has_magic
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK

from .. import filesystem as fs
from ..filesystem import uri as uris
from ..filesystem.directories import contents, descendants
from ..filesystem.files import look_up
from ..filesystem.location import Location, locate
from ..filesystem.registry import table_for
from ..filesystem.transfer import copy_many

Info = dict[str, Any]


def fsspec_filesystem(scheme: str) -> Any:
    """An `fsspec.AbstractFileSystem` over the plugin of `scheme`. Nothing is registered."""
    return _class_for(scheme)()


def register_with_fsspec(scheme: str, *, overwrite: bool = False) -> None:
    """Make fsspec, in this process, serve `scheme://` URLs through tensorkeep.

    Replacing one of fsspec's own protocols, such as "gs", takes `overwrite=True`.
    """
    ours = _class_for(scheme)
    name = ours.protocol
    taken = name in fsspec.registry or name in fsspec.available_protocols()
    if taken and not overwrite and fsspec.registry.get(name) is not ours:
        raise ValueError(f"fsspec already serves {name}://; pass overwrite=True to replace it")
    fsspec.register_implementation(name, ours, clobber=True)


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Paths are URIs without their scheme. Options come from `tensorkeep.configure`.

    Unlike the base class, it never takes an outage or a denial for a missing file.
    """

    protocol: str
    cachable = False  # It has no state to share.

    def __reduce__(self) -> tuple[Any, ...]:
        return fsspec_filesystem, (self.protocol,)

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
        fs.write_bytes(self._uri(path), value, overwrite=_overwrites(mode))

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        if outfile is None and isinstance(lpath, str | os.PathLike):
            _copy_one(self._uri(rpath), os.path.abspath(lpath), True, callback)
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
        _copy_one(os.path.abspath(lpath), self._uri(rpath), _overwrites(mode), callback)

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        _copy_one(self._uri(path1), self._uri(path2), True, DEFAULT_CALLBACK)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """File by file. The base class copies, and then deletes all that is under `path1`."""
        if path1 == path2:
            return
        moves = self._pairs_to_copy(path1, path2, recursive, maxdepth)
        if isinstance(path1, list) and isinstance(path2, list):  # fsspec expands no such pair.
            for source, target in list(moves.items()):
                if fs.isdir(source):
                    moves |= self._pairs_below(source, target, recursive, maxdepth)
        if not moves:
            raise self._locate(path1).error(errno.EISDIR, "A directory needs recursive=True")
        found = {source: fs.stat(source) for source in moves}
        links = tuple(f"{source}/" for source in moves if found[source].is_symlink)
        moves = {old: new for old, new in moves.items() if not old.startswith(links)}
        directories = {old for old in moves if found[old].is_directory and f"{old}/" not in links}
        files = {old: new for old, new in moves.items() if old not in directories}
        if len({locate(uri).path for pair in files.items() for uri in pair}) < 2 * len(files):
            raise ValueError(f"Nothing was moved: files would replace one another in {path2}")
        for source, target in files.items():
            fs.rename(source, target, overwrite=True)
        for source in directories:
            fs.makedirs(moves[source])
        for source in sorted(directories - {*moves.values()}, reverse=True):
            with contextlib.suppress(FileNotFoundError):  # An inferred one went with its files.
                if not fs.listdir(source):
                    locate(source).run("delete_dir")

    def _pairs_to_copy(
        self, path1: Any, path2: Any, recursive: bool, maxdepth: int | None
    ) -> dict[str, str]:
        """fsspec's rules for patterns, lists and slashes, from a `copy` that only takes notes."""
        pairs: dict[str, str] = {}
        planner: Any = type(self)()
        planner.cp_file = lambda old, new: pairs.update({self._uri(old): self._uri(new)})
        planner.copy(path1, path2, recursive=recursive, maxdepth=maxdepth)
        return pairs

    def _pairs_below(
        self, source: str, target: str, recursive: bool, maxdepth: int | None
    ) -> dict[str, str]:
        if not recursive:
            raise locate(source).error(errno.EISDIR, "A directory needs recursive=True")
        base = self._strip_protocol(source)
        names = [path.removeprefix(base) for path in self.find(source, maxdepth, withdirs=True)]
        return {source + name: target + name for name in names}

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
        fs.remove(self._uri(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if maxdepth is not None:  # Directories at that depth may keep what is below it.
            for name in self.expand_path(path, recursive=recursive, maxdepth=maxdepth):
                if self.isfile(name):
                    self.rm_file(name)
            return
        for pattern in path if isinstance(path, list) else [path]:
            expanded = has_magic(os.fspath(pattern))
            for name in reversed(self.expand_path(pattern)):
                try:
                    self.rm_file(name)
                except IsADirectoryError:
                    fs.rmtree(self._uri(name)) if recursive else self.rmdir(name)
                except FileNotFoundError:
                    if not expanded:  # An inferred directory goes with its last file.
                        raise


def _class_for(scheme: str) -> Any:
    name = scheme.lower().removesuffix("://")
    table_for(name)  # Now, while a bridged scheme still leads to fsspec's own class.
    return _subclass(name)


@functools.cache
def _subclass(scheme: str) -> type:
    """fsspec asks the class, not the instance, how to read a URL."""
    return type("TensorkeepFileSystem", (_FileSystem,), {"protocol": scheme})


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

    if fs.stat(source).is_directory:
        fs.makedirs(target)
    else:
        copy_many([(locate(source), locate(target))], overwrite=overwrite, progress=report)


def _overwrites(mode: str) -> bool:
    if mode not in ("overwrite", "create"):
        raise ValueError(f"The mode must be 'overwrite' or 'create', not {mode!r}")
    return mode == "overwrite"


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
