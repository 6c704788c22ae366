"""fsspec's calls on many files: patterns, lists and trees.

Its rules say which name goes where. They know nothing of links, nor of a name that is both a file
and a directory, and its `mv` deletes all that is under the source, copied or not.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Collection, Iterable
from functools import partial
from glob import has_magic
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK

from .. import filesystem as fs
from ..filesystem.files import is_link, stat_as_named
from ..filesystem.location import Location, locate
from ..filesystem.transfer import copy_many, move_entries
from ..filesystem.uri import as_prefix, split
from .fsspec_files import FileCalls, overwrites

_Pairs = list[tuple[str, str]]
_NEEDS_RECURSIVE = "A directory needs recursive=True"


class TreeCalls(FileCalls):
    """Copies follow links, as `tensorkeep.filesystem.copy` does. Moves and deletions do not."""

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any
    ) -> list[str]:
        """A final slash selects directories. One that shares its name with a file keeps it."""
        patterns = (
            [os.fspath(path)] if isinstance(path, str | os.PathLike) else [*map(os.fspath, path)]
        )
        expand = partial(super().expand_path, maxdepth=maxdepth, **options)
        if not any(pattern.endswith("/") for pattern in patterns):
            return list(expand(patterns, recursive))
        found: set[str] = set()
        for pattern in patterns:
            with contextlib.suppress(FileNotFoundError):
                names = set(expand([pattern], recursive))
                if pattern.endswith("/"):
                    files = self._files_among(expand([pattern]), recursive)
                    names = names - files | {f"{name}/" for name in files if self.isdir(name)}
                    if not names and not has_magic(pattern):
                        raise self._locate(pattern).error(errno.ENOTDIR)
                found |= names
        if not found:
            raise FileNotFoundError(path)
        return sorted(found)

    def _files_among(self, names: list[str], recursive: bool) -> set[str]:
        """Apart from those that one of the directories brings along."""
        files = set(filter(self.isfile, names))
        return set(_outside(files, set(names) - files)) if recursive else files

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        if recursive and maxdepth is None:
            pairs = self._plan("copy", path1, path2, recursive=True, **options)
            path1, path2 = _copy_linked(pairs, self._uri, self._uri, True)
        super().copy(path1, path2, recursive, maxdepth, on_error, **options)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        if recursive and maxdepth is None:
            pairs = self._plan("get", rpath, lpath, recursive=True, **options)
            rpath, lpath = _copy_linked(pairs, self._uri, os.path.abspath, True)
        super().get(rpath, lpath, recursive, callback, maxdepth, **options)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        if recursive and maxdepth is None:
            pairs = self._plan("put", lpath, rpath, recursive=True, **options)
            overwrite = overwrites(options.get("mode", "overwrite"))
            lpath, rpath = _copy_linked(pairs, os.path.abspath, self._uri, overwrite)
        super().put(lpath, rpath, recursive, callback, maxdepth, **options)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """Nothing is deleted until all has been copied, and then only what was."""
        path1, path2 = (os.fspath(p) if isinstance(p, os.PathLike) else p for p in (path1, path2))
        if path1 == path2:
            return
        moves = self._moves(path1, path2, recursive, maxdepth)
        if not moves:
            raise self._locate(path1).error(errno.EISDIR, _NEEDS_RECURSIVE)
        source = min(moves)
        if maxdepth is None and _is_one_rename(moves, source):
            fs.rename(source, moves[source], overwrite=True)
        else:
            move_entries([(locate(old), locate(moves[old])) for old in _before_links(moves)])

    def _moves(
        self, path1: Any, path2: Any, recursive: bool, maxdepth: int | None
    ) -> dict[str, str]:
        """The URI of each thing to move, and where it goes."""

        def isdir(path: str) -> bool:
            """fsspec may leave out the sources that are directories, which a link is not."""
            return self.isdir(path) and (path is path2 or not is_link(self._locate(path)))

        pairs = self._plan("copy", path1, path2, isdir, recursive=recursive, maxdepth=maxdepth)
        moves = {self._source(old): self._uri(new) for old, new in pairs}
        if isinstance(path1, str) or (recursive and not isinstance(path2, list)):
            return moves
        for source, target in list(moves.items()):  # fsspec has not looked at these.
            if _is_real_directory(locate(source)):
                if not recursive:
                    raise locate(source).error(errno.EISDIR, _NEEDS_RECURSIVE)
                base = as_prefix(self._strip_protocol(source))
                for path in self.find(source, maxdepth, withdirs=True):
                    if path.startswith(base):
                        moves[self._uri(path)] = as_prefix(target) + path.removeprefix(base)
        return moves

    def _plan(
        self, method: str, source: Any, target: Any, isdir: Any = None, **options: Any
    ) -> _Pairs:
        """fsspec's rules for patterns, lists and slashes, from a call that only takes notes."""
        pairs: _Pairs = []

        def note(old: Any, new: Any, **_: Any) -> None:
            pairs.append((os.fspath(old), os.fspath(new)))

        planner: Any = type(self)()
        planner.cp_file = planner.get_file = planner.put_file = note
        planner.isdir = isdir or self.isdir
        getattr(fsspec.AbstractFileSystem, method)(planner, source, target, **options)
        return pairs

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if maxdepth is not None:  # Directories at that depth may keep what is below it.
            names = self.expand_path(path, recursive=recursive, maxdepth=maxdepth)
            for uri in _before_links([*map(self._source, names)]):
                with contextlib.suppress(IsADirectoryError, FileNotFoundError):
                    fs.remove(uri)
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


def _copy_linked(
    pairs: _Pairs,
    source_uri: Callable[[str], str],
    target_uri: Callable[[str], str],
    overwrite: bool,
) -> tuple[list[str], list[str]]:
    """Copy the linked directories that fsspec did not enter. Returns the other pairs, unzipped."""
    entered = {split(old)[0] for old, _ in pairs}
    linked, sources, targets = [], [], []
    for old, new in pairs:
        source = locate(source_uri(old))
        if old.rstrip("/") not in entered and is_link(source) and fs.isdir(source.uri):
            linked.append((source, locate(target_uri(new))))
        else:
            sources.append(old)
            targets.append(new)
    copy_many(linked, overwrite=overwrite, progress=None)
    return sources, targets


def _is_one_rename(moves: dict[str, str], source: str) -> bool:
    """Whether these are just the file `source`, or all of its tree on the way to a new name."""
    here, there = as_prefix(source), as_prefix(moves[source])
    below = [(old, new) for old, new in moves.items() if old != source]
    if not all(old.startswith(here) and new == there + old[len(here) :] for old, new in below):
        return False
    if there.startswith(here) or is_link(location := locate(source)):
        return False
    return not fs.exists(moves[source]) if stat_as_named(location).is_directory else not below


def _is_real_directory(location: Location) -> bool:
    return not is_link(location) and stat_as_named(location).is_directory


def _before_links(uris: Collection[str]) -> list[str]:
    """Those that do not lie behind a link which is itself among them."""
    return _outside(uris, [uri for uri in uris if is_link(locate(uri))])


def _outside(names: Iterable[str], directories: Iterable[str]) -> list[str]:
    prefixes = tuple(directory.rstrip("/") + "/" for directory in directories)
    return [name for name in names if name in prefixes or not name.startswith(prefixes)]
