"""The sweep that ends each save: deleting the files of the index's trash, and no others.

It lists only the trash's own folders. `gc` builds on it to search a whole run.
"""

import contextlib
import errno
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, field

from ...filesystem import FileChangedError, Upload, run_parallel
from ...filesystem.files import is_link
from ...filesystem.location import Location
from ...filesystem.retry import recording_retries
from ...filesystem.store import Caching
from ...filesystem.uri import as_prefix
from ..format import attempts, manifest
from ..format.errors import CorruptCheckpointError, NewerFormatError
from ..load.manifest_file import ManifestFile
from .index import Entry, Holdings, Index
from .steps import Run, is_runs_own, unlisted_folders, unlisted_steps_in

UPLOADS = "unfinished uploads"
"""The key in `Garbage.failed` for a listing of uploads that was refused."""


class Garbage(Struct):
    """What can be deleted below one folder. Names are relative to it."""

    files: dict[str, int] = field(default_factory=dict)
    """Each with its size, where a listing gave it."""
    uploads: list[Upload] = field(default_factory=list)
    spared: dict[str, str] = field(default_factory=dict)
    """What no checkpoint uses, but has to stay, and why."""
    failed: dict[str, str] = field(default_factory=dict)
    """What the store would not list or delete, and why."""

    def add(self, other: "Garbage", folder: str = "") -> None:
        """Take in the garbage of `folder`."""
        prefix = f"{folder}/" if folder else ""
        self.files |= {prefix + name: size for name, size in other.files.items()}
        self.uploads = list(dict.fromkeys(self.uploads + other.uploads))
        self.spared |= {prefix + name: why for name, why in other.spared.items()}
        self.failed |= {n if n == UPLOADS else prefix + n: why for n, why in other.failed.items()}

    def complaint(self, root: Location) -> str | None:
        """What to tell the user, if anything had to stay."""
        if not (left := self.spared | self.failed):
            return None
        first, more = min(left), ", among others" if len(left) > 1 else ""
        return (
            f"Unused files remain in {root} ({first}: {left[first]}{more}); `tensorkeep gc` names "
            "them all"
        )

    @contextlib.contextmanager
    def noting(self, name: str, verb: str) -> Iterator[None]:
        """Record a refusal in `failed`. An outage is raised, or each file would wait it out."""
        try:
            yield
        except (TimeoutError, ConnectionError):
            raise
        except OSError as error:
            self.failed[name] = f"cannot be {verb}: {error.strerror or error}"

    def uploads_in(self, folder: Location) -> list[Upload]:
        """The unfinished uploads, if we may list them. Many roles lack that permission."""
        with self.noting(UPLOADS, "listed"):
            return list(folder.uploads())
        return []

    def delete_manifests(self, root: Location) -> set[str]:
        """Delete the manifests, and return the folders where a delete may still arrive.

        A request that failed, or had to be sent again, can reach the store at any later time. It
        would delete a new save's manifest, so such a folder must stay locked.
        """
        manifests = {name for name in self.files if name.endswith(manifest.NAME)}
        return {name.rpartition("/")[0] for name in self._delete_each(root, manifests)}

    def delete(self, root: Location) -> None:
        """Delete all but the manifests. What stays moves from `files` and `uploads` to `failed`."""
        shards = {name for name in self.files if not name.endswith(manifest.NAME)}
        bulk = Garbage()
        with bulk.noting("", "deleted"):
            root.delete_files(sorted(shards))
        # A bulk delete does not say which file was refused, nor whether it tried the rest.
        if bulk.failed:
            self._delete_each(root, shards)

        def abort(upload: Upload) -> bool:
            with self.noting(upload.path.removeprefix(as_prefix(root.path)), "aborted"):
                root.abort_upload(upload)
                return True
            return False

        aborted = run_parallel(abort, self.uploads, workers=root.capabilities.concurrency)
        self.uploads = [upload for upload, done in zip(self.uploads, aborted, strict=True) if done]

    def _delete_each(self, root: Location, files: set[str]) -> list[str]:
        """Returns those of `files` for which any request failed, even if a later one worked."""

        def delete(name: str) -> str | None:
            with recording_retries() as retried, self.noting(name, "deleted"):
                root.delete_files([name])
            return name if retried or name in self.failed else None

        troubled = run_parallel(delete, sorted(files), workers=root.capabilities.concurrency)
        for name in files & self.failed.keys():
            del self.files[name]
        return list(filter(None, troubled))


NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Sweep:
    """One emptying of the trash of `index`. Making a `Sweep` finds the files, and deletes none.

    A new save can reuse a manifest's name, so manifests are deleted only in the `locked` folders.
    """

    def __init__(
        self, run: Run, index: Index, locked: set[str], only: list[Entry] | None = None
    ) -> None:
        self._trash = index.trash if only is None else only
        self.garbage = Garbage()
        self._run, self._root, self._index, self._locked = run, run.root, index, locked
        self._held = Holdings(index)
        # A copy owns only the names with its suffix. A listing could find those of a later copy.
        self._dead = {
            (e.folder, attempt, e.suffix if e.is_copy and attempt == e.attempt else None)
            for e in self._trash
            for attempt in e.attempts
        }
        self._unsettled: set[str] = set()
        folders = {entry.folder for entry in self._trash}
        run_parallel(self._search, folders, workers=self._root.capabilities.concurrency)
        unfinished = [entry for entry in self._trash if not entry.is_complete]
        if not self.garbage.spared:
            with self.garbage.noting(manifest.POOL, "told from what other steps use"):
                self._search_pool(unfinished)
        self.garbage.uploads = self.uploads_of(unfinished)

    def uploads_of(self, entries: Collection[Entry]) -> list[Upload]:
        writers = {entry.attempt for entry in entries}
        folders = {entry.folder for entry in entries} | ({manifest.POOL} if entries else set())
        return [
            upload
            for folder in sorted(folders)
            for upload in self.garbage.uploads_in(self._root / folder)
            for name in [upload.path.rpartition("/")[2]]
            if attempts.run_attempt_of(name) in writers
            or (name == manifest.NAME and folder in self._locked)
        ]

    def delete(self) -> None:
        """Manifests go first, and a step whose manifest stays keeps all of its shards."""
        garbage = self.garbage
        self._unsettled = garbage.delete_manifests(self._root)
        stuck = {name.removesuffix(f"/{manifest.NAME}") for name in garbage.failed}
        entries = [entry for entry in self._trash if entry.folder in stuck]
        needed = {f"{manifest.POOL}/{name}" for entry in entries for name in entry.pooled or ()}
        garbage.files = {
            name: size
            for name, size in garbage.files.items()
            if name not in needed and name.partition("/")[0] not in stuck
        }
        garbage.delete(self._root)
        prune(self._root, self._locked)

    def finish(self, collector: str, *, may_postpone: bool = False) -> None:
        """Clear the trash. An entry with a file that stayed is left for a later sweep."""
        failed = [name.partition("/") for name in self.garbage.failed]
        folders = {folder for folder, _, _ in failed}
        is_pool_unsearched = manifest.POOL in self.garbage.failed
        pooled = {name for folder, _, name in failed if folder == manifest.POOL}
        writers = set(map(attempts.run_attempt_of, pooled))
        swept = [
            entry
            for entry in self._trash
            if entry.folder not in folders and entry.attempt not in writers
            if pooled.isdisjoint(entry.pooled or ())
            if not (is_pool_unsearched and (entry.pooled or not entry.is_complete))
            if not self._stays_whole(entry)
        ]
        file, unsettled = self._run.file, self._unsettled
        record = file.postpone if may_postpone else file.update
        record(lambda now: now.finish_sweep(collector, swept, unsettled))

    def _stays_whole(self, entry: Entry) -> bool:
        """Whether a claim on its folder has spared its manifest, and other holders its shards.

        If the index forgot it now, it would pass for a backup, and never be deleted.
        """
        if not (entry.is_complete and entry.pooled):
            return False
        is_claimed = any(claim.folder == entry.folder for claim in self._index.claims)
        return is_claimed and all(map(self._held.holds_pooled, entry.pooled))

    def _search(self, folder: str) -> None:
        directory = self._root / folder
        with self.garbage.noting(folder, "read"):
            if is_link(directory):  # What it leads to may be another run's step.
                return
            files = {name: stat.size for name, stat in directory.children()}
            doomed = [name for name in files if self._is_dead(folder, name)]
            if folder in self._locked and manifest.NAME in files:
                try:
                    doomed += [manifest.NAME] if _is_runs_manifest(directory, self._index) else []
                except NewerFormatError:
                    self.garbage.spared[folder] = "its manifest is in a newer format"
                    return
            self.garbage.files.update({f"{folder}/{name}": files[name] for name in doomed})

    def _is_dead(self, folder: str, name: str) -> bool:
        attempt = attempts.run_attempt_of(name)
        owners = {(folder, attempt, suffix) for suffix in (None, attempts.suffix_of(name))}
        return not (self._dead.isdisjoint(owners) or self._held.holds(folder, name))

    def _search_pool(self, unfinished: list[Entry]) -> None:
        pooled = {name: 0 for entry in self._trash for name in entry.pooled or ()}
        # The index learns an attempt's shards at its commit, so an unfinished one's must be listed.
        # A copy's claim names them all, and a listing could find those of a later copy.
        for entry in (entry for entry in unfinished if not entry.is_copy):
            listing = (self._root / manifest.POOL).files(entry.attempt)
            pooled |= {name: stat.size for name, stat in listing if attempts.run_attempt_of(name)}
        unused = {name for name in pooled if not self._held.holds_pooled(name)}
        if unused:
            for folder, used in self._unlisted_steps().items():
                if used is None:
                    self.garbage.spared[folder] = "its manifest is in a newer format"
                unused -= set(pooled if used is None else used)
        self.garbage.files.update({f"{manifest.POOL}/{name}": pooled[name] for name in unused})

    def _unlisted_steps(self) -> dict[str, tuple[str, ...] | None]:
        """The unlisted steps' pooled shards, which they may share with a step in the trash."""
        run = self._run
        unlisted = unlisted_folders(run.root, self._index)
        run.unpooled &= unlisted.keys()
        folders = unlisted.keys() - run.unpooled - self.garbage.failed.keys()
        found = unlisted_steps_in(run.root, self._index, folders)
        # A retired step's folder stays if the user has files in it. A long run can have thousands
        # of those, so remember them and do not read them again at each save.
        retired = max((entry.step for entry in self._trash), default=0)
        run.unpooled |= {f for f in folders if unlisted[f] < retired and found.get(f, ()) == ()}
        return found


def sweep(
    run: Run,
    index: Index,
    collector: str,
    only: list[Entry] | None = None,
    *,
    may_postpone: bool = False,
) -> Garbage:
    """Empty the trash of `index`, which is as `collector` left it after `lock_trash`."""
    if not index.trash or only == []:
        return Garbage()
    work = Sweep(run, index, index.sweepable(collector), only)
    work.delete()
    work.finish(collector, may_postpone=may_postpone)
    return work.garbage


def make_room(run: Run, own: str | None) -> bool:
    """On a full disk, give up every save but the attempt `own`. Returns whether there was any.

    Revoking a claim writes the index, which takes room. So it first frees what needs no such
    write: the other saves' unfinished uploads, and the shards that are already in the trash.
    """

    def rivals(index: Index) -> list[Entry]:
        if own:
            # This raises if we were overtaken, so that we never revoke our successor's claim.
            index.claim_of(own)
        return [claim for claim in index.claims if claim.attempt != own]

    def give_up(index: Index) -> None:
        index.revoke(rivals(index))
        index.lock_trash(collector)

    index, collector = run.file.read(), attempts.new_run_id()
    if not (rivals(index) or index.trash):
        return False
    work = Sweep(run, index, locked=set())
    # Aborting a live writer's upload is safe: its save fails, and no step is harmed.
    work.garbage.uploads += work.uploads_of(rivals(index))
    work.delete()
    index, _ = run.file.update(give_up)
    sweep(run, index, collector)
    return True


def prune(root: Location, folders: Iterable[str]) -> None:
    """Remove those of these real directories that are empty."""
    for folder in folders if root.capabilities.real_directories else ():
        with contextlib.suppress(OSError):
            (root / folder).run("delete_dir")


def _is_runs_manifest(directory: Location, index: Index) -> bool:
    try:
        file = ManifestFile.find(directory, Caching.REFRESH)
        return file is not None and is_runs_own(file, index)
    except CorruptCheckpointError:
        return True
    except FileChangedError:  # Another collector has just deleted it.
        return False
