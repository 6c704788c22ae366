"""What `atomic_commit` and `conditional_commit` promise, above all to rivals."""

import contextlib
import threading
from typing import Any

import pytest

from ...filesystem import FileChangedError
from .subject import Subject, at_once, content, same

_RIVALS, _ROUNDS = 5, 3


class CommitContract:
    def test_if_absent_creates_but_never_replaces(self, subject: Subject) -> None:
        subject.needs("conditional_commit")
        for name, put in {"streamed": subject.put, "whole": subject.put_whole}.items():
            put(name, b"first", if_absent=True)
            for data in (b"second", b"", b"first"):
                with pytest.raises(FileExistsError):
                    put(name, data, if_absent=True)
            assert subject.get(name) == b"first"

    def test_if_version_replaces_only_that_version(self, subject: Subject) -> None:
        subject.needs("conditional_commit")
        for name, put in {"streamed": subject.put, "whole": subject.put_whole}.items():
            put(name, b"first")
            first = subject.stat(name).version
            assert first is not None
            put(name, b"other", if_version=first)
            for data in (b"stale", b""):
                with pytest.raises(FileChangedError):
                    put(name, data, if_version=first)
            assert subject.get(name) == b"other"

    def test_if_version_fails_once_the_file_is_deleted(self, subject: Subject) -> None:
        subject.needs("conditional_commit")
        subject.put("file")
        version = subject.stat("file").version
        subject.call("delete", "file")
        for put in (subject.put, subject.put_whole):
            with pytest.raises(FileChangedError):
                put("file", b"revived", if_version=version)
        assert subject.files() == []

    def test_conditions_hold_for_large_files(self, subject: Subject) -> None:
        subject.needs("conditional_commit")
        subject.put("file", b"first")
        stale = subject.stat("file").version
        subject.put("file", b"second")
        data = subject.large_content()
        with pytest.raises(FileExistsError):
            subject.put_whole("file", data, if_absent=True)
        with pytest.raises(FileChangedError):
            subject.put("file", data, if_version=stale)
        assert same(subject.get("file"), b"second")
        assert subject.files() == ["file"]
        assert list(subject.call("list_uploads", "")) == []

    def test_conditions_are_decided_at_the_commit(self, subject: Subject) -> None:
        subject.needs("conditional_commit")
        late = subject.begin("file", b"late", if_absent=True)
        subject.put("file", b"rival")
        with pytest.raises(FileExistsError):
            subject.commit(late)
        late = subject.begin("file", b"late", if_version=subject.stat("file").version)
        subject.put("file", b"again")
        with pytest.raises(FileChangedError):
            subject.commit(late)
        assert subject.get("file") == b"again"

    def test_one_of_many_creators_wins(self, subject: Subject) -> None:
        subject.needs("conditional_commit")
        for name in map(str, range(_ROUNDS)):
            winners = _race(subject, name, FileExistsError, if_absent=True)
            assert winners == [subject.get(name)]

    def test_one_of_many_replacers_wins(self, subject: Subject) -> None:
        subject.needs("conditional_commit")
        for name in map(str, range(_ROUNDS)):
            subject.put(name)
            winners = _race(subject, name, FileChangedError, if_version=subject.stat(name).version)
            assert winners == [subject.get(name)]

    def test_rivals_without_conditions_leave_one_whole_file(self, subject: Subject) -> None:
        subject.needs("atomic_commit")
        contents = [content(100_000 + n, n) for n in range(_RIVALS)]
        at_once(subject.commit, [subject.begin("file", c[:50_000], c[50_000:]) for c in contents])
        assert any(same(subject.get("file"), data) for data in contents)

    def test_a_reader_sees_all_of_a_commit_or_none(self, subject: Subject) -> None:
        subject.needs("atomic_commit")
        contents = [content(100_000 + n, n) for n in range(5)]
        subject.put("file", contents[0])
        written = threading.Event()

        def write() -> None:
            try:
                for data in contents[1:]:
                    subject.commit(subject.begin("file", data[:50_000], data[50_000:]))
            finally:
                written.set()

        def read() -> None:
            while not written.is_set():
                with contextlib.suppress(FileChangedError), subject.reading("file") as file:
                    seen = subject.read(file, 0, 200_000)
                    assert any(same(seen, data) for data in contents)

        at_once(lambda job: job(), [write, read])


def _race(subject: Subject, name: str, refusal: type[OSError], **condition: Any) -> list[bytes]:
    """Commit rival contents at the same moment, and return those that were told they had won."""
    contents = [f"rival {n}".encode() for n in range(_RIVALS)]

    def wins(file: Any) -> bool:
        try:
            subject.commit(file)
        except refusal:
            return False
        return True

    outcomes = at_once(wins, [subject.begin(name, data, **condition) for data in contents])
    return [data for data, won in zip(contents, outcomes, strict=True) if won]
