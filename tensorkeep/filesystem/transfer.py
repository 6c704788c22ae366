"""Copying and moving files and trees, within a store and between stores."""

import contextlib
import errno
import io
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from .directories import Entry, check_below_root, delete_tree, make_directories
from .errors import FileChangedError
from .files import check_names_a_file, is_link, look_up, stat_as_named
from .location import Location, Reader, Writer, locate
from .ops import Stat
from .parallel import run_parallel
from .readable import ReadableFile, certain_size
from .store import Caching
from .uri import URI, as_prefix

Job: TypeAlias = tuple[Location, Stat, Location]
"""A file to copy: where it is, what was seen there, and where it goes."""
Progress: TypeAlias = Callable[[int, int], object]
"""Told (bytes done, bytes in all), by one thread at a time."""

_MEMORY = 256 << 20
_LARGE_FILES_AT_ONCE = 4


def copy(source: URI, target: URI, *, overwrite: bool = False) -> None:
    """Copy a file or a tree, so that the copy is named `target`.

    With `overwrite`, a file replaces a file, and a tree is merged into a directory.
    """
    copy_many([(locate(source), locate(target))], overwrite=overwrite, progress=None)


def copy_many(
    pairs: Sequence[tuple[Location, Location]], *, overwrite: bool, progress: Progress | None
) -> list[Stat]:
    """`copy` each source to its target. All pairs are checked before any file is copied.

    Returns the files that were copied.
    """

    def plan(pair: tuple[Location, Location]) -> list[Job]:
        source, target = pair
        stat, _ = _check_ends(source, target, overwrite)
        if stat.is_directory:
            return prepare_tree(source, list(source.entries(recursive=True)), target)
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
    _copy_files(prepare_tree(origin, entries, destination), overwrite, None)
    now = dict(origin.entries(recursive=True))
    for name, listed in entries:
        if not listed.is_directory:
            _check_unchanged(origin / name, listed, now.get(name))
    if stat.is_symlink:
        origin.delete()
    else:
        delete_tree(origin, entries)


def move_entries(pairs: Sequence[tuple[Location, Location]]) -> None:
    """`rename` with `overwrite`, for files, links and directories that are picked one by one.

    As in a tree, nothing is deleted until all has been copied. A link moves as a link if the store
    can rename it. A directory brings nothing along, and stays unless it ends up empty.
    """
    workers = max((source.capabilities.concurrency for source, _ in pairs), default=1)
    files: list[Job] = []
    links: list[tuple[Location, Location]] = []
    directories: list[tuple[Location, Location]] = []
    found = run_parallel(_check_entry, pairs, workers=workers)
    for (source, target), stat in zip(pairs, found, strict=True):
        if stat is None:
            links.append((source, target))
        elif stat.is_directory:
            directories.append((source, target))
        else:
            files.append((source, stat, target))
    _check_apart([*((source, target) for source, _, target in files), *links])

    def check_unchanged(job: Job) -> None:
        source, stat, _ = job
        _check_unchanged(source, stat, source.find(Caching.REFRESH))

    _copy_files(files, True, None)
    for _, target in directories:
        make_directories(target)
    run_parallel(check_unchanged, files, workers=workers)
    unmoved = [pair for pair in links if not _inside_store("rename", *pair, True)]
    copy_many(unmoved, overwrite=True, progress=None)
    for source, _ in unmoved:  # First, since some stores cannot find a broken link.
        source.delete()
    run_parallel(Location.delete, [source for source, _, _ in files], workers=workers)
    targets = {target.path for _, target in directories}
    for source, _ in sorted(directories, key=lambda pair: pair[0].path, reverse=True):
        if source.path not in targets and not any(source.children()):
            with contextlib.suppress(FileNotFoundError):  # An inferred one went with its files.
                source.run("delete_dir")


def _check_apart(pairs: list[tuple[Location, Location]]) -> None:
    seen = set()
    for end in itertools.chain(*pairs):
        if end.path in seen:
            raise ValueError(f"Nothing was moved: files would replace one another at {end}")
        seen.add(end.path)


def _check_entry(pair: tuple[Location, Location]) -> Stat | None:
    """What `move_entries` finds at the source, once it may go to the target. None for a link."""
    source, target = pair
    check_below_root(source)
    if is_link(source):
        if (found := look_up(target)) and found.is_directory and not found.is_symlink:
            raise target.error(errno.EISDIR, "A symbolic link cannot replace a directory")
        return None
    if (stat := stat_as_named(source)).is_directory:
        return stat
    stat, replaced = _check_ends(source, target, True)
    if replaced and replaced.is_symlink:
        raise ValueError(
            f"Nothing was moved: {target} is a symbolic link, and the file that it leads to would "
            "be replaced. Remove the link first."
        )
    return stat


def copy_file(source: Location, stat: Stat, target: Location, *, overwrite: bool) -> None:
    """`copy`, for a caller that already knows what is at both ends, and wants no pipe."""
    source.refuse_special(stat)
    _copy_files([(source, stat, target)], overwrite, None)


def move_file(source: Location, stat: Stat, target: Location) -> None:
    """`rename`, for a file that never changes, onto a name that only it can have."""
    if not _inside_store("rename", source, target, True):
        copy_file(source, stat, target, overwrite=True)
        source.delete()


def _check_ends(source: Location, target: Location, overwrite: bool) -> tuple[Stat, Stat | None]:
    """What is at each end, once it is clear that one may go in the other's place."""
    stat = stat_as_named(source)
    target.check_conditions(not overwrite)
    replaced = look_up(target, Caching.REFRESH)
    if replaced and not overwrite:  # Fails early; the commits decide.
        raise target.error(
            errno.EEXIST,
            "File exists; to replace it, pass overwrite=True (or leave out --no-clobber)",
        )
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


def _copy_files(jobs: list[Job], overwrite: bool, progress: Progress | None) -> None:
    total, done, lock = sum(stat.size for _, stat, _ in jobs), 0, threading.Lock()

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            if progress:
                progress(done, max(done, total))

    def copy_all(batch: list[Job], workers: int) -> None:
        memory = _MEMORY // max(1, min(workers, len(batch)))

        def copy_one(job: Job) -> None:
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
    """Refuse names that would lead outside `target`, through `..` or a symbolic link in it."""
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


def stream(
    source: Location,
    stat: Stat,
    target: Location,
    *,
    overwrite: bool,
    memory: int,
    advance: Callable[[int], object],
) -> None:
    """Copy the version that `stat` describes, holding about `memory` bytes at a time."""
    limits = source.capabilities
    window = max(min(limits.request_size * limits.concurrency, memory // 2), limits.request_size)
    if 0 < stat.size <= window or (not stat.size and stat.version is not None):
        with ReadableFile(source, stat, Caching.BULK) as file:
            data = file.readall()
        _check_length(source, stat, len(data))
        target.write([memoryview(data)], if_absent=not overwrite)
        advance(len(data))
        return
    if not stat.size:  # Perhaps a pipe, which has to be read in order.
        window = limits.request_size
    with (
        source.open(stat, Caching.BULK, streams=True) as reader,
        target.create(if_absent=not overwrite) as writer,
    ):
        copied = _pump(reader, writer, window, certain_size(source, stat), advance)
        _check_length(source, stat, copied)


def _pump(
    reader: Reader, writer: Writer, window: int, size: int | None, advance: Callable[[int], object]
) -> int:
    """Read each window in parallel while the one before it is being written."""
    ready, spare = memoryview(bytearray(window)), memoryview(bytearray(window))
    offset = filled = reader.read_parallel(0, ready)
    while filled == window:
        out = spare if size is None else spare[: size - offset]
        jobs: list[Callable[[], int | None]] = [
            partial(writer.append, ready),
            partial(reader.read_parallel, offset, out),
        ]
        filled = run_parallel(lambda job: job(), jobs, workers=2)[1] or 0
        advance(window)
        offset += filled
        ready, spare = spare, ready
    if filled:
        writer.append(ready[:filled])
        advance(filled)
    return offset


def _check_length(source: Location, stat: Stat, copied: int) -> None:
    """Where no version can be pinned, this is the only sign that a file changed under us."""
    if stat.size and copied != stat.size:
        reason = f"The file had {stat.size} bytes and then gave {copied}; copy it again"
        raise FileChangedError(errno.ESTALE, reason, str(source))
