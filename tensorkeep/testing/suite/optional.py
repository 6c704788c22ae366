"""The optional ops that have no default, where a plugin supplies them."""

import time
from typing import Any

import pytest

from ...filesystem import Upload
from .subject import Subject, content, same

_SOURCE, _TARGET = "from a+b%41#?模", "new/to [a]&%41#?型"
_LANDING_SECONDS = 10


class OptionalOpsContract:
    def test_copy_makes_an_independent_file(self, subject: Subject) -> None:
        subject.needs("copy")
        for data in (content(70_000), b""):  # The second overwrites.
            subject.put(_SOURCE, data)
            subject.transfer("copy", _SOURCE, _TARGET)
            assert same(subject.get(_SOURCE), data)
            subject.put(_SOURCE, b"changed")
            assert same(subject.get(_TARGET), data)

    def test_rename_moves_a_file(self, subject: Subject) -> None:
        subject.needs("rename")
        subject.put(_TARGET, b"replaced")
        subject.put(_SOURCE, b"moved")
        subject.transfer("rename", _SOURCE, _TARGET)
        assert subject.files() == [_TARGET]
        assert subject.get(_TARGET) == b"moved"

    def test_rename_moves_a_real_directory(self, subject: Subject) -> None:
        subject.needs("rename", "real_directories")
        subject.put_each(["old/a", "old/b/c"])
        subject.transfer("rename", "old", "new")
        assert subject.files() == ["new/a", "new/b/c"]

    @pytest.mark.parametrize("slot", ["copy", "rename"])
    def test_a_missing_source_leaves_the_target_alone(self, subject: Subject, slot: str) -> None:
        subject.needs(slot)
        subject.put("target", b"kept")
        with pytest.raises(FileNotFoundError):
            subject.transfer(slot, "missing", "target")
        assert subject.get("target") == b"kept"

    @pytest.mark.parametrize("slot", ["copy", "rename"])
    def test_a_target_is_kept_unless_overwriting(self, subject: Subject, slot: str) -> None:
        subject.needs(slot, "conditional_commit")
        subject.put_each(["source", "target"])
        with pytest.raises(FileExistsError):
            subject.transfer(slot, "source", "target", overwrite=False)
        assert subject.get("target") == b"target"
        subject.transfer(slot, "source", "free", overwrite=False)
        assert subject.get("free") == b"source"

    def test_an_appendable_file_is_created_and_continued(self, subject: Subject) -> None:
        subject.needs("new_appendable_file")
        subject.commit(subject.call("new_appendable_file", "logs/log"))
        assert subject.get("logs/log") == b""
        for line in (b"one\n", b"two\n"):
            file = subject.call("new_appendable_file", "logs/log")
            subject.append(file, line)
            subject.commit(file)
        assert subject.get("logs/log") == b"one\ntwo\n"

    def test_flushed_bytes_are_visible_and_survive_an_abort(self, subject: Subject) -> None:
        subject.needs("new_appendable_file")
        file = subject.call("new_appendable_file", "log")
        subject.append(file, b"flushed ")
        subject.ops.writable_file.flush(file)
        assert subject.get("log") == b"flushed "
        subject.append(file, b"synced")
        subject.ops.writable_file.sync(file)
        assert subject.get("log") == b"flushed synced"
        subject.abort(file)
        assert subject.get("log") == b"flushed synced"

    def test_a_memory_region_is_the_file_and_read_only(self, subject: Subject) -> None:
        subject.needs("new_read_only_memory_region")
        for name, data in {"file": content(70_000), "empty": b""}.items():
            subject.put(name, data)
            region = subject.call("new_read_only_memory_region", name)
            assert region.readonly
            assert same(bytes(region), data)
        with pytest.raises(FileNotFoundError):
            subject.call("new_read_only_memory_region", "missing")

    def test_an_aborted_upload_can_never_be_committed(self, subject: Subject) -> None:
        subject.needs("list_uploads", "abort_upload")
        file = subject.begin("run/file")
        uploads = _write_until_listed(subject, file, "run/")
        if not uploads:
            subject.abort(file)
            pytest.skip("The store listed no upload for an unfinished write of six requests")
        assert list(subject.call("list_uploads", "other/")) == []
        for upload in uploads:
            subject.ops.abort_upload(subject.store, upload)
        with pytest.raises(OSError):
            subject.commit(file)
        assert subject.files() == []
        assert list(subject.call("list_uploads", "")) == []


def _write_until_listed(subject: Subject, file: Any, prefix: str) -> list[Upload]:
    """A plugin may hold back a few requests' worth of bytes, and send them in the background."""
    for _ in range(3):
        subject.append(file, subject.large_content())
        if uploads := list(subject.call("list_uploads", prefix)):
            return uploads
    deadline = time.monotonic() + _LANDING_SECONDS
    while not uploads and time.monotonic() < deadline:
        time.sleep(0.05)
        uploads = list(subject.call("list_uploads", prefix))
    return uploads
