"""What copying a tree comes to: its links followed, its names checked, its empty folders made."""

import errno
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from .directories import Entry, make_directories
from .location import Location
from .ops import Stat
from .uri import as_prefix

Job: TypeAlias = tuple[Location, Stat, Location]
"""A file to copy: where it is, what was seen there, and where it goes."""


def prepare_tree(source: Location, entries: list[Entry], target: Location) -> list[Job]:
    """Make the tree's empty directories, and return its files to copy."""
    files: dict[str, Stat] = {}
    directories = {""}
    for name, stat in _following_links(source, entries):
        if stat.is_directory or as_prefix(name) == name:
            directories.add(name.removesuffix("/"))
        else:
            files[name] = stat
    names = {*files, *directories} - {""}
    parents = {parent for name in names for parent in _parents(name)}
    _check_stays_inside(source, target, names | parents - {""})
    same_scheme = source.store.scheme == target.store.scheme
    if same_scheme and source.path in {(target / name).path for name in parents}:
        raise ValueError(f"Merging {source} into {target} would write inside {source} itself")
    if target.capabilities.real_directories and (both := files.keys() & (parents | directories)):
        reason = f"The name is both a file and a directory, which {target} cannot hold"
        raise (source / min(both)).error(errno.ENOTDIR, reason)

    for name in sorted(directories - parents):  # The others come into being with their files.
        make_directories(target / name if name else target)
    return [(source / name, stat, target / name) for name, stat in files.items()]


def _following_links(top: Location, entries: Iterable[Entry], base: str = "") -> Iterator[Entry]:
    """Like `shutil.copytree`, copy what links lead to. A broken or circular one raises."""
    for name, listed in entries:
        stat = (top / name).stat() if listed.is_symlink else listed
        if top.is_special(stat) and top.is_special((top / name).stat()):
            raise (top / name).error(
                errno.EINVAL, "A tree with a pipe or a device cannot be copied"
            )
        yield base + name, stat
        if listed.is_symlink and stat.is_directory:
            below = list((top / name).entries(recursive=True))
            yield from _following_links(top / name, below, f"{base}{name}/")


def _check_stays_inside(source: Location, target: Location, names: set[str]) -> None:
    """A key is any text, but a filesystem gives `..` and its own links a meaning."""
    real = target.capabilities.real_directories
    unsafe = {"..", ".", ""} if real else set() if source.store is target.store else {".."}
    for name in sorted(names):
        if unsafe.intersection(name.split("/")) or (real and "\0" in name):
            raise ValueError(
                f"Nothing was copied: {source} holds {name!r}, which is not a safe name below "
                f"{target}. Copy what has that name by itself, under another."
            )
    for name, stat in target.entries(recursive=True) if real else ():
        if stat.is_symlink and name in names:
            raise ValueError(
                f"Nothing was copied: {name!r} in {target} is a symbolic link, which could lead "
                "outside it. Remove the link first."
            )


def _parents(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition("/")[0]
        yield name
