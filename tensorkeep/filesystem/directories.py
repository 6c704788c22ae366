"""Listing, making and removing directories, whether the store has real ones or not."""

import contextlib
import errno
from collections.abc import Callable, Iterable, Iterator

from .files import is_directory, look_up
from .location import DIRECTORY, Location, locate
from .ops import Stat
from .store import Caching
from .uri import URI, as_prefix

Entry = tuple[str, Stat]
_ATTEMPTS = 5


def listdir(uri: URI) -> list[str]:
    """The sorted names of the files and directories directly inside."""
    return sorted({name for name, _ in contents(locate(uri))})


def walk(
    top: URI, *, topdown: bool = True, onerror: Callable[[OSError], object] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`: (directory, directories, files), sorted, without following links.

    A missing `top` yields nothing. Any other error is raised, or passed to `onerror`.
    """
    pending: list[Location | tuple[str, list[str], list[str]]] = [locate(top)]
    while pending:
        location = pending.pop()
        if isinstance(location, tuple):
            yield location
            continue
        try:
            entries = contents(location)
        except OSError as error:
            if onerror:
                onerror(error)
            elif not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise
            continue
        directories = sorted(name for name, stat in entries if stat.is_directory)
        files = sorted(name for name, stat in entries if not stat.is_directory)
        if topdown:
            yield location.uri, directories, files  # The caller may prune `directories`.
        else:
            pending.append((location.uri, directories, files))
        links = {name for name, stat in entries if stat.is_symlink}
        pending += [location / name for name in reversed(directories) if name not in links]


def mkdir(uri: URI) -> None:
    """Like `os.mkdir`: the parent must exist, and `uri` must not."""
    make_directory(locate(uri))


def makedirs(uri: URI, *, exist_ok: bool = True) -> None:
    """Make a directory, and any that are missing above it."""
    make_directories(locate(uri), exist_ok=exist_ok)


def rmtree(uri: URI) -> None:
    """Delete a directory and all in it, in bulk. Links inside are removed, and never followed."""
    location = locate(uri)
    check_below_root(location)
    real = location.capabilities.real_directories
    if real and location.stat().is_symlink:
        raise location.error(errno.ENOTDIR, "This is a symbolic link; delete it with remove")
    entries = list(location.entries(recursive=True))
    if not entries:
        _check_is_directory(location)
    if real:  # Unfinished files are hidden from listings, but keep a directory from going.
        for upload in list(location.uploads()):
            location.abort_upload(upload)
    delete_tree(location, entries)


def check_below_root(location: Location) -> None:
    """Refuse a store's root, so that an empty variable in f"{root}/" cannot delete everything."""
    if not location.uri.split("://", 1)[-1].strip("/"):
        raise ValueError(f"{location} stands for a whole store; name the directory to remove")


def contents(location: Location) -> list[Entry]:
    """What is directly inside a directory, which must exist."""
    entries = list(location.children())
    if not entries:
        _check_is_directory(location)
    return entries


def descendants(top: Location) -> Iterator[Entry]:
    """All that is below `top`, from one listing, inferred directories included."""
    directories = {""}
    for path, stat in top.entries(recursive=True):
        if not stat.is_directory and as_prefix(path) != path:
            yield path, stat
            path = path.rpartition("/")[0]
        while (path := path.rstrip("/")) not in directories:
            directories.add(path)
            yield path, stat if stat.is_directory else DIRECTORY
            path, stat = path.rpartition("/")[0], DIRECTORY


def make_directory(location: Location) -> None:
    if not location.capabilities.real_directories:  # Such a store would take a marker anywhere.
        if look_up(location, Caching.REFRESH):
            raise location.error(errno.EEXIST)
        parent = location.parent
        if "/" in parent.path and not is_directory(parent):  # A bucket is not ours to make.
            raise location.error(errno.ENOTDIR if parent.find() else errno.ENOENT)
    location.run("create_dir")


def make_directories(location: Location, *, exist_ok: bool = True) -> None:
    for attempts_left in reversed(range(_ATTEMPTS)):  # A rival may be pruning empty directories.
        try:
            return make_directory(location)
        except FileExistsError:
            if exist_ok and is_directory(location):
                return None
            if not exist_ok or not attempts_left or location.find():
                raise
        except FileNotFoundError:
            if not attempts_left or location.parent.path == location.path:
                raise
        make_directories(location.parent)
    return None


def delete_tree(location: Location, entries: Iterable[Entry]) -> None:
    """Delete these entries of a recursive listing, and then the directory itself."""
    files, links, directories = [], [], {""}
    for name, stat in entries:
        if stat.is_symlink:
            links.append(name)
        elif stat.is_directory:
            directories.add(name)
        else:
            files.append(name)
    location.delete_files(links)  # First, since some stores cannot find a broken link.
    if not location.capabilities.real_directories:
        markers = map(as_prefix, directories)
        location.delete_files(dict.fromkeys([*files, *markers]))
        return
    location.delete_files(files)
    for name in sorted(directories, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            (location / name.rstrip("/") if name else location).run("delete_dir")


def _check_is_directory(location: Location) -> None:
    if not location.stat().is_directory:
        raise location.error(errno.ENOTDIR)
