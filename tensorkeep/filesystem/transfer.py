"""Copying and moving files and trees, within a store and between stores."""

import errno
import io
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from .directories import Entry, check_below_root, delete_tree, make_directories
from .errors import FileChangedError
from .files import check_names_a_file, look_up
from .location import Location, locate
from .ops import Stat
from .parallel import run_parallel
from .store import Caching
from .streaming import stream
from .uri import URI, as_prefix

Progress: TypeAlias = Callable[[int, int], object]
"""Told (bytes done, bytes in all), by one thread at a time."""

_Job: TypeAlias = tuple[Location, Stat, Location]

_MEMORY = 256 << 20
_LARGE_FILES_AT_ONCE = 4


def copy(source: URI, target: URI, *, overwrite: bool = False) -> None:
    """Copy a file or a tree, so that the copy is named `target`.

    With `overwrite`, a file replaces a file, and a tree is merged into a directory.
    """
    copy_with_progress(source, target, overwrite=overwrite, progress=None)


def copy_with_progress(
    source: URI, target: URI, *, overwrite: bool, progress: Progress | None
) -> None:
    copy_many([(locate(source), locate(target))], overwrite=overwrite, progress=progress)


def copy_many(
    pairs: Sequence[tuple[Location, Location]], *, overwrite: bool, progress: Progress | None
) -> list[Stat]:
    """`copy` each source to its target, as one transfer that any refusal precedes.

    Returns the files that were copied.
    """

    def plan(pair: tuple[Location, Location]) -> list[_Job]:
        source, target = pair
        stat, _ = _check_ends(source, target, overwrite)
        if stat.is_directory:
            return _prepare_tree(source, list(source.entries(recursive=True)), target)
        return [(source, stat, target)]

    workers = max((end.capabilities.concurrency for pair in pairs for end in pair), default=1)
    jobs = [job for planned in run_parallel(plan, pairs, workers=workers) for job in planned]
    _copy_files(jobs, overwrite, progress)
    return [stat for _, stat, _ in jobs]


def rename(source: URI, target: URI, *, overwrite: bool = False) -> None:
    """Move a file or a tree: in one step if the store can, or else as `copy` and a deletion.

    Nothing is deleted until all has been copied, nor if the source changed meanwhile.
    """
    origin, destination = locate(source), locate(target)
    check_below_root(origin)
    stat, replaced = _check_ends(origin, destination, overwrite)
    whole = not stat.is_directory or (origin.capabilities.real_directories and not replaced)
    if whole and _inside_store("rename", origin, destination, overwrite):
        return
    if not stat.is_directory:
        _check_distinct(origin, stat, destination, replaced)
        _copy_files([(origin, stat, destination)], overwrite, None)
        _check_unchanged(origin, stat, origin.find(Caching.REFRESH))
        origin.delete()
        return

    entries = list(origin.entries(recursive=True))
    if replaced and origin.path == destination.path:
        existing = dict(destination.entries(recursive=True))
        for name, listed in entries:
            _check_distinct(origin, listed, destination, existing.get(name))
    _copy_files(_prepare_tree(origin, entries, destination), overwrite, None)
    now = dict(origin.entries(recursive=True))
    for name, listed in entries:
        if not listed.is_directory:
            _check_unchanged(origin / name, listed, now.get(name))
    if stat.is_symlink:
        origin.delete()
    else:
        delete_tree(origin, entries)


def copy_file(source: Location, stat: Stat, target: Location, *, overwrite: bool) -> None:
    """`copy`, for a caller that already knows what is at both ends."""
    _copy_files([(source, stat, target)], overwrite, None)


def move_file(source: Location, stat: Stat, target: Location) -> None:
    """`rename`, for a file that never changes, onto a name that only it can have."""
    if not _inside_store("rename", source, target, True):
        copy_file(source, stat, target, overwrite=True)
        source.delete()


def _check_ends(source: Location, target: Location, overwrite: bool) -> tuple[Stat, Stat | None]:
    """What is at each end, once it is clear that one may go in the other's place."""
    stat = source.stat(Caching.REFRESH)
    target.check_conditions(not overwrite)
    replaced = look_up(target, Caching.REFRESH)
    if replaced and not overwrite:  # Fails early; the commits decide.
        raise target.error(errno.EEXIST, "File exists; pass overwrite=True to replace it")
    if replaced and replaced.is_directory != stat.is_directory:
        raise target.error(errno.EISDIR if replaced.is_directory else errno.ENOTDIR)
    if not stat.is_directory:
        check_names_a_file(target)
    if source.store.scheme == target.store.scheme:  # A prefix may have a store of its own.
        inside = stat.is_directory and target.path.startswith(as_prefix(source.path))
        if inside or source.path == target.path:
            raise ValueError(f"Cannot put {source} onto or inside itself, at {target}")
    return stat, replaced


def _check_distinct(source: Location, stat: Stat, target: Location, other: Stat | None) -> None:
    """Two schemes can lead to one file, which a copy and a deletion would destroy."""
    if source.path == target.path and stat == other and not stat.is_directory:
        raise ValueError(f"Cannot move {source} to {target}, which seems to be the same place")


def _check_unchanged(source: Location, before: Stat, after: Stat | None) -> None:
    if before != after:
        reason = "The file changed while it was being moved, so nothing was deleted; move it again"
        raise FileChangedError(errno.ESTALE, reason, str(source))


def _inside_store(slot: str, source: Location, target: Location, overwrite: bool) -> bool:
    """Have the store copy or rename by itself, and return whether it could."""
    if source.store is not target.store or not getattr(source.store.ops, slot):
        return False
    try:
        source.run(slot, target.path, overwrite=overwrite)
    except io.UnsupportedOperation:
        return False
    except OSError as error:
        error.filename2 = str(target)
        raise
    return True


def _copy_files(jobs: list[_Job], overwrite: bool, progress: Progress | None) -> None:
    total, done, lock = sum(stat.size for _, stat, _ in jobs), 0, threading.Lock()

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            if progress:
                progress(done, max(done, total))

    def copy_all(batch: list[_Job], workers: int) -> None:
        memory = _MEMORY // max(1, min(workers, len(batch)))

        def copy_one(job: _Job) -> None:
            source, stat, target = job
            if _inside_store("copy", source, target, overwrite):
                advance(stat.size)
            else:
                stream(source, stat, target, overwrite=overwrite, memory=memory, advance=advance)

        run_parallel(copy_one, batch, workers=workers)

    advance(0)
    if jobs:
        here, there = jobs[0][0].capabilities, jobs[0][2].capabilities
        workers = max(here.concurrency, there.concurrency)
        copy_all([job for job in jobs if job[1].size > here.request_size], _LARGE_FILES_AT_ONCE)
        copy_all([job for job in jobs if job[1].size <= here.request_size], workers)


def _prepare_tree(source: Location, entries: list[Entry], target: Location) -> list[_Job]:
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
        if _is_pipe_or_device(top / name, stat):
            raise (top / name).error(
                errno.EINVAL, "A tree with a pipe or a device cannot be copied"
            )
        yield base + name, stat
        if listed.is_symlink and stat.is_directory:
            below = list((top / name).entries(recursive=True))
            yield from _following_links(top / name, below, f"{base}{name}/")


def _is_pipe_or_device(location: Location, listed: Stat) -> bool:
    """Reading one might never end. On a local disk, nothing else lacks a version."""
    limits = location.capabilities
    suspect = limits.local and limits.versioned_reads and limits.real_directories
    if not suspect or listed.is_directory or listed.version is not None:
        return False
    return location.stat().version is None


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
