"""Looking a name up on the file server, past the kernel's memory of earlier answers.

A network or FUSE mount remembers attributes, and that a name was missing, for seconds or minutes.
No call drops those entries, but two have it as a side effect, and cost microseconds on a disk. A
cache inside a FUSE daemon is beyond any client's reach.
"""

import errno
import os
import time

GONE = {errno.ENOENT, errno.ESTALE}
"""What a mount says of an open file, or a remembered name, that another host has removed."""

_LONGEST_ROUND_TRIP_SECONDS = 0.001
# On NFS, the open itself is what counts, and `O_PATH` would skip it.
_OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


def refresh(path: str) -> None:
    """Make the kernel ask the server about `path` again.

    Linux trusts no cached entry for a name that is about to be created exclusively. A directory
    cannot be hard-linked, so this call does that look-up and then always fails.
    """
    try:  # noqa: SIM105, since `suppress` would double the cost of every stat.
        os.link("/", path)
    except OSError:
        pass


class Refresher:
    """`refresh` of one path, as often as costs a fifth of the time at most.

    A round trip for each small read would make reading crawl. The calls that are skipped lie within
    a few round trips of the last, which is about as long as another host takes to change a file.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._round_trip, self._due = _LONGEST_ROUND_TRIP_SECONDS, 0.0

    def refresh(self) -> None:
        if (start := time.perf_counter()) >= self._due:
            refresh(self._path)
            # The quickest counts, so that a thread that was kept waiting does not widen the gaps.
            self._round_trip = min(self._round_trip, time.perf_counter() - start)
            self._due = start + 5 * self._round_trip


def fresh_lstat(path: str) -> os.stat_result:
    """`os.lstat`, as the server would answer it now."""
    refresh(path)
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno not in GONE:
            raise
    refresh_parents(path)
    return os.lstat(path)


def fresh_stat(path: str) -> os.stat_result:
    """`os.stat` of what the symbolic link at `path` leads to, as the server would answer it now."""
    refresh_parents(target := os.path.realpath(path))
    refresh(target)
    return os.stat(path)


def refresh_parents(path: str) -> None:
    """Drop a cached "missing" for `path`, or for any directory above it.

    NFS keeps such an entry until it sees the directory change, and checks that on opening it.
    """
    parent = os.path.dirname(path)
    if _is_missing(parent) and parent != path:
        refresh_parents(parent)
        refresh(parent)
        if not _is_missing(parent):
            refresh(path)


def exists(path: str) -> bool:
    """`os.path.lexists` past the caches. A denial or an outage raises."""
    try:
        fresh_lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _is_missing(directory: str) -> bool:
    try:
        os.close(os.open(directory, _OPEN_DIRECTORY))
    except OSError as error:
        return error.errno in GONE
    return False
