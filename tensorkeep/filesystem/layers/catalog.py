"""What a store last said of its files and listings, kept in the disk tier for every process.

Each answer is dated from when it was asked for. Of a file's own answer and the listings that cover
it, the latest counts. It also names who asked, since the store may refuse other credentials.
"""

import json
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ...cache.expiring import ExpiringMap
from ...process.imports import import_module
from ..ops import Stat, Version

if TYPE_CHECKING:
    from ...cache.disk import DiskTier

MOST_LISTED = 250_000
_MOST_CHANGES = 4096
_MOST_FOLDERS = 1024
_REREAD_SECONDS = 5.0  # A long listing is slow to decode, so other processes' show this much later.

# A version that is bytes is stored as Latin-1 text, in a tuple.
_StoredStat: TypeAlias = tuple[int, str | int | tuple[str] | None, int | None, bool, bool]

# This process's latest writes, to any store. They delete the answers that they outdate, but an
# answer that was on its way may be recorded afterwards.
_changes: deque[tuple[int, str]] = deque(maxlen=_MOST_CHANGES)


def note_changes(paths: Iterable[str]) -> None:
    now = time.time_ns()
    _changes.extend([(now, path) for path in paths])


def _changed_since(asked: int) -> list[str] | None:
    """The paths that this process has written since then, or None if that cannot be told."""
    changes, paths = _changes.copy(), list[str]()
    if asked > time.time_ns():  # The clock was set back.
        return None
    for when, path in reversed(changes):
        if when < asked:
            return paths
        paths.append(path)
    return paths if len(changes) < _MOST_CHANGES else None


def is_trusted(prefix: str, asked: int, paths: Container[str]) -> bool:
    """Whether we have since changed none of `paths`, nor moved a directory above their `prefix`."""
    changed = _changed_since(asked)
    return changed is not None and not any(
        path in paths or prefix.startswith(f"{path}/") for path in changed
    )


class Answer(NamedTuple):
    asked: int
    """In nanoseconds since the epoch."""
    stat: Stat | None
    """None if nothing was there."""
    asker: str | None = None
    """A digest of the credentials that were given as options. None for this store's."""


class Listing(NamedTuple):
    asked: int
    prefix: str
    is_recursive: bool
    paths: list[str]
    """Sorted."""
    stats: list[_StoredStat]
    """Encoded, since few are ever looked at."""
    asker: str | None = None

    def covers(self, prefix: str, *, recursive: bool) -> bool:
        is_deeper = recursive or "/" in prefix[len(self.prefix) :]
        return prefix.startswith(self.prefix) and (self.is_recursive or not is_deeper)

    def entries(self, prefix: str) -> Iterator[tuple[str, Stat]]:
        for at in range(bisect_left(self.paths, prefix), len(self.paths)):
            if not self.paths[at].startswith(prefix):
                return
            yield self.paths[at], _decode(self.stats[at])

    def answer(self, path: str) -> Answer:
        first, stat = next(self.entries(path), (None, None))
        return Answer(self.asked, stat if first == path else None, self.asker)


class Catalog:
    """Without a disk tier, it remembers nothing."""

    def __init__(self, disk: "DiskTier | None", asker: str) -> None:
        self._disk, self._asker = disk, asker
        self._listings: ExpiringMap[list[Listing]] = ExpiringMap(_MOST_FOLDERS)

    def may_rely_on(self, answer: Answer) -> bool:
        """A store without credentials of its own acts as the user, who owns all the answers."""
        return self._asker in ("", answer.asker)

    def remember(self, path: str, answer: Answer) -> None:
        """Record an answer, unless one of our own writes has overtaken it."""
        if self._disk and is_trusted(path, answer.asked, [path]):
            self.record(path, answer)

    def remember_if_news(self, path: str, answer: Answer) -> None:
        """Like `remember`, unless a later answer is known."""
        if (known := self.recall(path)) is None or known.asked < answer.asked:
            self.remember(path, answer)

    def record(self, path: str, answer: Answer) -> None:
        asked, stat, asker = answer
        if not self._disk or not isinstance(stat, Stat | None):
            return
        asker = self._asker if asker is None else asker
        # If this record is lost or torn, an older listing speaks in its place. That must find no
        # blocks, or a run would resume offline from an index that was known to be outdated.
        if (own := self._recall_own(path)) is None or _version_in(own) != _version_in(answer):
            self._disk.drop_other_versions(path, _version_in(answer))
        if self._put(path, "stat", [asked, stat and _encode(stat), asker]):
            return
        # The disk is full, and its older answer must not pass for the latest that we have had.
        if (old := self.recall(path)) and _version_in(old) != _version_in(answer):
            self.forget_listings([path])
            self._disk.invalidate(path)

    def remember_listing(
        self, prefix: str, recursive: bool, asked: int, entries: dict[str, Stat]
    ) -> None:
        if not self._disk or (changed := _changed_since(asked)) is None:
            return
        if not any(path.startswith(prefix) for path in changed):
            paths, folder = sorted(entries), _folders_above(prefix)[-1]
            stats = [_encode(entries[path]) for path in paths]
            fields = Listing(asked, prefix, recursive, paths, stats, self._asker)
            self._put(("listings", folder), (prefix, recursive), fields)
            self._listings.discard([folder])

    def forget_listings(self, changed: Iterable[str]) -> None:
        if self._disk:
            folders = {folder for path in changed for folder in _folders_above(path)}
            for folder in folders:
                self._disk.invalidate(("listings", folder))
            self._listings.discard(folders)

    def recall(self, path: str, *, adopt: bool = False) -> Answer | None:
        """With `adopt`, a listing's answer becomes the file's own, and so outlives the listing."""
        own, listing = self._recall_own(path), self.recall_listing(path, recursive=False)
        if listing is None or (own and own.asked >= listing.asked):
            return own
        if adopt:
            self.remember(path, listing.answer(path))
        return listing.answer(path)

    def recall_listing(self, prefix: str, *, recursive: bool) -> Listing | None:
        """The latest listing that has all that this one would have."""
        known = (it for folder in _folders_above(prefix) for it in self._listings_in(folder))
        covering = [it for it in known if it.covers(prefix, recursive=recursive)]
        return max(covering, key=lambda listing: listing.asked, default=None)

    def was_empty(self, prefix: str, seconds: float) -> bool:
        """Whether a listing at most that old had nothing under `prefix`, and we wrote nothing."""
        listing = self.recall_listing(prefix, recursive=False)
        if not listing or time.time_ns() - listing.asked > seconds * 1e9:
            return False
        changed = _changed_since(listing.asked)
        if changed is None or any(path.startswith(prefix) for path in changed):
            return False
        return not any(listing.entries(prefix))

    def _recall_own(self, path: str) -> Answer | None:
        data = self._disk and self._disk.recall(path, "stat")
        if not (data and (fields := _parse(data, tuple[int, _StoredStat | None, str]))):
            return None
        asked, stat, asker = fields
        return Answer(asked, stat and _decode(stat), asker)

    def _listings_in(self, folder: str) -> list[Listing]:
        if self._disk is None:
            return []
        if (listings := self._listings.get(folder, _REREAD_SECONDS)) is None:
            listings = self._listings.refresh(folder, partial(_read_listings, self._disk, folder))
        return listings

    def _put(self, name: Any, key: Any, fields: object) -> bool:
        assert self._disk
        try:
            return self._disk.record(name, key, json.dumps(fields).encode())
        except TypeError:  # A plugin's own kind of number or version.
            self._disk.invalidate(name)
            return False


def _version_in(answer: Answer) -> Version | None:
    return answer.stat.version if answer.stat else None


def _read_listings(disk: "DiskTier", folder: str) -> list[Listing]:
    listings = (_parse(data, Listing) for data in disk.recall_all(("listings", folder)))
    return [it for it in listings if it and len(it.paths) == len(it.stats)]


def _parse(data: bytes, kind: Any) -> Any:
    """None for a record of another shape, which another release may have left in the folder."""
    msgspec = import_module("msgspec")  # Most programs have no disk tier.
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None


def _folders_above(path: str) -> list[str]:
    """For "a/b/c", these are "", "a/" and "a/b/"."""
    return list(accumulate((f"{name}/" for name in path.split("/")[:-1]), initial=""))


def _encode(stat: Stat) -> _StoredStat:
    version = (stat.version.decode("latin-1"),) if isinstance(stat.version, bytes) else stat.version
    return stat.size, version, stat.mtime_ns, stat.is_directory, stat.is_symlink


def _decode(fields: _StoredStat) -> Stat:
    size, stored, mtime_ns, is_directory, is_symlink = fields
    version = stored[0].encode("latin-1", "replace") if isinstance(stored, tuple) else stored
    return Stat(max(size, 0), version, mtime_ns, is_directory=is_directory, is_symlink=is_symlink)
