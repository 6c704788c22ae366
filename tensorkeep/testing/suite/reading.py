"""What `stat` and reads owe their callers."""

import contextlib
import random
import time

import pytest

from ...filesystem import FileChangedError
from .subject import Subject, at_once, content, same

_DAY_NS = 86_400 * 10**9


class ReadingContract:
    def test_stat_describes_a_file(self, subject: Subject) -> None:
        subject.put("file", b"12345")
        stat = subject.stat("file")
        assert (stat.size, stat.is_directory) == (5, False)
        assert stat.mtime_ns is None or abs(stat.mtime_ns - time.time_ns()) < _DAY_NS

    def test_a_missing_file_is_not_found(self, subject: Subject) -> None:
        subject.put("file")
        for name in ("other", "fil", "file2", "nowhere/file"):
            with pytest.raises(FileNotFoundError):
                subject.stat(name)
            with pytest.raises(FileNotFoundError), subject.reading(name) as file:
                subject.read(file, 0, 1)

    def test_a_parent_is_never_taken_for_a_file(self, subject: Subject) -> None:
        subject.put("parent/file")
        assert not subject.exists("parent") or subject.stat("parent").is_directory
        refusals = (FileNotFoundError, IsADirectoryError)
        with pytest.raises(refusals), subject.reading("parent") as file:
            subject.read(file, 0, 1)
        with pytest.raises((*refusals, PermissionError)):
            subject.call("delete", "parent")
        assert subject.files() == ["parent/file"]

    def test_reads_go_to_any_offset_in_any_order(self, subject: Subject) -> None:
        data = content(1000)
        subject.put("file", data)
        with subject.reading("file") as file:
            for offset, size in ((500, 100), (0, 1), (999, 1), (0, 1000), (1, 998), (500, 100)):
                assert subject.read(file, offset, size) == data[offset : offset + size]

    def test_a_read_is_short_at_the_end_and_empty_past_it(self, subject: Subject) -> None:
        subject.put("file", b"0123456789")
        subject.put("empty", b"")
        with subject.reading("file") as file:
            assert subject.read(file, 7, 100) == b"789"
            assert subject.read(file, 10, 1) == b""
            assert subject.read(file, 1 << 33, 1) == b""
        with subject.reading("empty") as file:
            assert subject.read(file, 0, 1) == b""

    def test_read_many_fills_buffers_in_turn(self, subject: Subject) -> None:
        data = content(9000)
        subject.put("file", data)
        read_many = subject.ops.random_access_file.read_many
        # More buffers than one system call takes.
        buffers = [memoryview(bytearray(size)) for size in (3, 0, 4000, *[2] * 1500)]
        with subject.reading("file") as file:
            assert read_many(file, 10, buffers) == 7003
            assert same(b"".join(buffers), data[10:7013])
            assert read_many(file, 8990, buffers) == 10
            assert b"".join(buffers)[:10] == data[8990:]
            assert read_many(file, 9000, buffers) == 0

    def test_threads_share_one_open_file(self, subject: Subject) -> None:
        data = content(300_000)
        subject.put("file", data)

        def read_at_random(seed: int) -> None:
            chance = random.Random(seed)
            for _ in range(6):
                offset, size = chance.randrange(len(data)), chance.randrange(1, 70_000)
                assert same(subject.read(file, offset, size), data[offset : offset + size])

        with subject.reading("file") as file:
            at_once(read_at_random, range(6))

    def test_a_new_reader_sees_the_latest_commit(self, subject: Subject) -> None:
        for data in (b"first", b"other", b"longer than both", b"s"):
            subject.put("file", data)
            with subject.reading("file") as file:
                assert subject.read(file, 0, 100) == data

    def test_each_content_has_its_own_version(self, subject: Subject) -> None:
        subject.needs("versioned_reads")
        versions = []
        for data in (b"aaaa", b"bbbb", b"cccc"):  # Of one size, and within one tick of a clock.
            subject.put("file", data)
            versions.append(subject.stat("file").version)
            assert subject.stat("file").version == versions[-1]
        subject.call("delete", "file")
        subject.put("file", b"dddd")
        versions.append(subject.stat("file").version)
        assert None not in versions
        assert len(set(versions)) == 4

    def test_a_pinned_reader_never_sees_a_successor(self, subject: Subject) -> None:
        subject.needs("versioned_reads")
        old = content(2000)
        for name, new in {"equal": content(2000, 1), "shorter": b"short", "deleted": None}.items():
            subject.put(name, old)
            version = subject.stat(name).version
            with subject.reading(name, version) as file:
                assert subject.read(file, 0, 1000) == old[:1000]
                if new is None:
                    subject.call("delete", name)
                else:
                    subject.put(name, new)
                with contextlib.suppress(FileChangedError):
                    assert subject.read(file, 1000, 1000) == old[1000:]
            with contextlib.suppress(FileChangedError), subject.reading(name, version) as file:
                assert subject.read(file, 1000, 1000) == old[1000:]
