"""A sound plugin, and variants that each make one mistake that real plugins have made."""

import contextlib
import errno
import fnmatch
import threading
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import unquote

from tensorkeep import filesystem as fs

CAUGHT_BY = []


def caught_by(*tests):
    def record(store):
        CAUGHT_BY.extend((store, test) for test in tests)
        return store

    return record


@dataclass
class Server:
    """What the stores of several hosts have in common."""

    files: dict
    lock: object
    denied: set = field(default_factory=set)


class Sound:
    """Its open files are plain dicts, so that a subclass can change any one op."""

    def __init__(self, server=None):
        self.server = server or Server({}, threading.RLock())
        self.files, self.lock = self.server.files, self.server.lock

    def authorize(self, path):
        if any(path.startswith(prefix) for prefix in self.server.denied):
            raise PermissionError(path)

    def stat(self, path):
        self.authorize(path)
        if not (entry := self.files.get(path)):
            raise FileNotFoundError(path)
        return entry[1]

    def list(self, prefix, *, recursive):
        self.authorize(prefix)
        return [(p, stat) for p, (_, stat) in self.files.copy().items() if self.matches(p, prefix)]

    def matches(self, path, prefix):
        return path.startswith(prefix)

    def delete(self, path):
        self.authorize(path)
        if not self.files.pop(path, None):
            raise FileNotFoundError(path)

    def delete_dir(self, path):
        with contextlib.suppress(FileNotFoundError):
            self.delete(f"{path}/")

    def copy(self, source, target, *, overwrite):
        self.stat(source)
        file = self.create(target, if_absent=not overwrite, if_version=None)
        self.append(file, self.files[source][0])
        self.commit(file)

    def open(self, path, *, version):
        return {"store": self, "path": path, "version": version}

    def content(self, file):
        self.authorize(file["path"])
        data, stat = self.files.get(file["path"], (None, None))
        if file["version"] not in (None, stat and stat.version):
            raise fs.FileChangedError(file["path"])
        if stat is None:
            raise FileNotFoundError(file["path"])
        return data

    def read(self, file, offset, out):
        part = self.content(file)[offset : offset + len(out)]
        out[: len(part)] = part
        return len(part)

    def create(self, path, **conditions):
        self.authorize(path)
        return {"store": self, "path": path, "parts": [], **conditions}

    def append(self, file, data):
        file["parts"].append(bytes(data))

    def commit(self, file):
        with self.lock:
            self.check(file)
            self.publish(file["path"], b"".join(file["parts"]))

    def check(self, file):
        _, stat = self.files.get(file["path"], (None, None))
        if file["if_absent"] and stat:
            raise FileExistsError(file["path"])
        if file["if_version"] not in (None, stat and stat.version):
            raise fs.FileChangedError(file["path"])

    def publish(self, path, data):
        self.files[path] = data, fs.Stat(size=len(data), version=self.version_of(data))

    def version_of(self, data):
        return uuid.uuid4().hex

    def abort(self, file):
        file["parts"].clear()


def table_of(store, server=None):
    return fs.FilesystemOps(
        abi_version=1,
        api_version=1,
        capabilities=fs.Capabilities(
            atomic_commit=True, conditional_commit=True, versioned_reads=True, request_size=100_000
        ),
        init=lambda: store(server),
        stat=store.stat,
        list=store.list,
        delete=store.delete,
        delete_dir=store.delete_dir,
        copy=store.copy,
        new_random_access_file=store.open,
        new_writable_file=store.create,
        random_access_file=fs.RandomAccessFileOps(
            read=lambda file, offset, out: file["store"].read(file, offset, out)
        ),
        writable_file=fs.WritableFileOps(
            append=lambda file, data: file["store"].append(file, data),
            commit=lambda file: file["store"].commit(file),
            abort=lambda file: file["store"].abort(file),
        ),
    )


@caught_by("test_a_missing_file_is_not_found")
class StatsByPrefix(Sound):
    def stat(self, path):
        return super().stat(next((p for p in self.files if p.startswith(path)), path))


@caught_by("test_a_large_file_is_written_whole_from_many_buffers")
class ReadsShort(Sound):
    def read(self, file, offset, out):
        return super().read(file, offset, out[:100_000])


@caught_by("test_a_read_is_short_at_the_end_and_empty_past_it")
class ClaimsAFullBuffer(Sound):
    def read(self, file, offset, out):
        super().read(file, offset, out)
        return len(out)


@caught_by("test_threads_share_one_open_file")
class SeeksThenReads(Sound):
    def read(self, file, offset, out):
        file["position"] = offset
        time.sleep(0.02)
        return super().read(file, file["position"], out)


@caught_by("test_a_pinned_reader_never_sees_a_successor")
class IgnoresThePin(Sound):
    def open(self, path, *, version):
        return super().open(path, version=None)


@caught_by("test_a_pinned_reader_never_sees_a_successor")
class ChecksThePinOnce(Sound):
    def content(self, file):
        data, file["version"] = super().content(file), None
        return data


@caught_by("test_each_content_has_its_own_version")
class VersionsBySize(Sound):
    def version_of(self, data):
        return len(data)


@caught_by("test_a_large_file_is_streamed_from_one_reused_buffer")
class RetainsTheBuffer(Sound):
    def append(self, file, data):
        file["parts"].append(data)


@caught_by("test_an_empty_file_is_a_file")
class DropsEmptyFiles(Sound):
    def publish(self, path, data):
        if data:
            super().publish(path, data)


@caught_by("test_overwriting_leaves_nothing_of_the_old_file")
class NeverTruncates(Sound):
    def publish(self, path, data):
        super().publish(path, data + self.files.get(path, [b""])[0][len(data) :])


@caught_by("test_nothing_is_visible_before_the_commit")
class WritesInPlace(Sound):
    def append(self, file, data):
        super().append(file, data)
        self.publish(file["path"], b"".join(file["parts"]))


@caught_by("test_abort_leaves_the_store_as_it_was")
class PublishesOnAbort(Sound):
    def abort(self, file):
        self.commit(file)


@caught_by("test_abort_never_removes_a_published_file")
class DeletesOnAbort(Sound):
    def abort(self, file):
        self.files.pop(file["path"], None)


@caught_by("test_a_reader_sees_all_of_a_commit_or_none")
class DeletesThenWrites(Sound):
    def publish(self, path, data):
        self.files.pop(path, None)
        time.sleep(0.1)
        super().publish(path, data)


@caught_by("test_conditions_are_decided_at_the_commit")
class ChecksOnOpening(Sound):
    def create(self, path, **conditions):
        self.check(super().create(path, **conditions))
        return super().create(path, if_absent=False, if_version=None)


@caught_by("test_one_of_many_creators_wins")
class ChecksThenWrites(Sound):
    def commit(self, file):
        self.check(file)
        time.sleep(0.1)
        self.publish(file["path"], b"".join(file["parts"]))


@caught_by("test_if_absent_creates_but_never_replaces")
class OverwritesWithEmptyFiles(Sound):
    def check(self, file):
        if any(file["parts"]):
            super().check(file)


@caught_by("test_conditions_hold_for_large_files")
class ForgetsConditionsOnLargeFiles(Sound):
    def check(self, file):
        if sum(map(len, file["parts"])) <= 100_000:
            super().check(file)


@caught_by("test_if_version_fails_once_the_file_is_deleted")
class RevivesDeletedFiles(Sound):
    def check(self, file):
        if file["path"] in self.files:
            super().check(file)


@caught_by("test_deleting_a_missing_file_is_an_error")
class DeletesQuietly(Sound):
    def delete(self, path):
        self.files.pop(path, None)


@caught_by("test_delete_removes_one_file")
class DeletesByPrefix(Sound):
    def delete(self, path):
        for found, _ in self.list(path, recursive=True):
            super().delete(found)


@caught_by("test_listing_and_deleting_go_past_one_page")
class ListsOnePage(Sound):
    def list(self, prefix, *, recursive):
        return super().list(prefix, recursive=recursive)[:40]


@caught_by("test_a_prefix_may_end_inside_a_name")
class ListsOnlyDirectories(Sound):
    def matches(self, path, prefix):
        return path.startswith(prefix.rstrip("/") + "/")


@caught_by("test_names_are_taken_literally")
class ListsByPattern(Sound):
    def matches(self, path, prefix):
        return fnmatch.fnmatchcase(path, prefix + "*")


@caught_by("test_names_are_taken_literally")
class DecodesNames(Sound):
    def publish(self, path, data):
        super().publish(unquote(path), data)


@caught_by("test_a_listing_is_never_stale")
class CachesListings(Sound):
    def list(self, prefix, *, recursive):
        listings = vars(self).setdefault("listings", {})
        return listings.setdefault(prefix, super().list(prefix, recursive=recursive))


@caught_by("test_a_target_is_kept_unless_overwriting")
class CopiesOverAnything(Sound):
    def copy(self, source, target, *, overwrite):
        super().copy(source, target, overwrite=True)


@caught_by("test_a_crash_while_overwriting_leaves_the_old_checkpoint_or_the_new")
class TruncatesOnOpening(Sound):
    def create(self, path, **conditions):
        with self.lock, contextlib.suppress(KeyError):
            self.files[path] = b"", self.files[path][1]
        return super().create(path, **conditions)


@caught_by("test_removing_a_directory_that_is_not_empty_deletes_nothing")
class RemovesDirectoriesWhole(Sound):
    def delete_dir(self, path):
        for found, _ in self.list(f"{path}/", recursive=True):
            self.delete(found)


@caught_by("test_one_creator_wins_across_hosts", "test_one_replacer_wins_across_hosts")
class LocksOnlyItsOwnHost(Sound):
    def __init__(self, server):
        super().__init__(server)
        self.lock = threading.RLock()

    def check(self, file):
        super().check(file)
        time.sleep(0.02)


class RemembersFiles(Sound):
    """Knows of its own commits, and asks the server about a file only once."""

    def __init__(self, server):
        super().__init__(server)
        self.known = {}

    def remembered(self, path):
        return self.known.setdefault(path, self.files.get(path, (None, None))[1])

    def publish(self, path, data):
        super().publish(path, data)
        self.known.pop(path, None)


@caught_by("test_each_change_shows_elsewhere_at_once", "test_a_run_is_continued_elsewhere")
class CachesStats(RemembersFiles):
    def stat(self, path):
        if stat := self.remembered(path):
            return stat
        raise FileNotFoundError(path)


@caught_by("test_conditions_see_commits_from_elsewhere")
class DecidesConditionsFromItsCache(CachesStats):
    def check(self, file):
        stat = self.remembered(file["path"])
        if file["if_absent"] and stat:
            raise FileExistsError(file["path"])
        if file["if_version"] not in (None, stat and stat.version):
            raise fs.FileChangedError(file["path"])


@caught_by("test_a_pinned_reader_never_sees_a_successor_from_elsewhere")
class ReportsAStaleHandle(Sound):
    def content(self, file):
        try:
            return super().content(file)
        except fs.FileChangedError:
            raise OSError(errno.ESTALE, "Stale file handle") from None


@caught_by(
    "test_a_denied_op_says_so_and_changes_nothing",
    "test_a_denied_run_is_never_taken_for_an_empty_one",
)
class TakesADenialForAbsence(Sound):
    def stat(self, path):
        try:
            return super().stat(path)
        except PermissionError:
            raise FileNotFoundError(path) from None

    def list(self, prefix, *, recursive):
        with contextlib.suppress(PermissionError):
            return super().list(prefix, recursive=recursive)
        return []


@caught_by("test_a_listing_never_leaves_out_what_is_denied")
class ListsAroundDenials(Sound):
    def matches(self, path, prefix):
        return super().matches(path, prefix) and not path.startswith(tuple(self.server.denied))
