"""A sound plugin, and variants that each make one mistake that real plugins have made."""

import contextlib
import fnmatch
import threading
import time
import uuid
from urllib.parse import unquote

from tensorkeep import filesystem as fs

CAUGHT_BY = {}


def caught_by(test):
    def record(store):
        CAUGHT_BY[store] = test
        return store

    return record


class Sound:
    """Its open files are plain dicts, so that a subclass can change any one op."""

    def __init__(self):
        self.files = {}
        self.lock = threading.RLock()

    def stat(self, path):
        if not (entry := self.files.get(path)):
            raise FileNotFoundError(path)
        return entry[1]

    def list(self, prefix, *, recursive):
        return [(p, stat) for p, (_, stat) in self.files.copy().items() if self.matches(p, prefix)]

    def matches(self, path, prefix):
        return path.startswith(prefix)

    def delete(self, path):
        if not self.files.pop(path, None):
            raise FileNotFoundError(path)

    def copy(self, source, target, *, overwrite):
        self.stat(source)
        file = self.create(target, if_absent=not overwrite, if_version=None)
        self.append(file, self.files[source][0])
        self.commit(file)

    def open(self, path, *, version):
        return {"store": self, "path": path, "version": version}

    def content(self, file):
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


def table_of(store):
    return fs.FilesystemOps(
        abi_version=1,
        api_version=1,
        capabilities=fs.Capabilities(
            atomic_commit=True, conditional_commit=True, versioned_reads=True, request_size=100_000
        ),
        init=store,
        stat=store.stat,
        list=store.list,
        delete=store.delete,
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
