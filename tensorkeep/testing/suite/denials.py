"""A denial is a `PermissionError`. Taken for absence, it would restart training from nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TypeAlias

import pytest

import tensorkeep

from ... import filesystem as fs
from ...checkpoint.run.gc import collect
from ...filesystem.location import locate
from .checkpoints import state_at, step_of
from .subject import Subject

Deny: TypeAlias = Callable[[str], AbstractContextManager[object]]

_FOLDER, _FILE, _NEW = "private/folder", "private/folder/file", "private/folder/new"


def _read(subject: Subject) -> None:
    with subject.reading(_FILE) as file:
        subject.read(file, 0, 1)


def _append(subject: Subject) -> None:
    file = subject.call("new_appendable_file", _FILE)
    subject.append(file, b"more")
    subject.commit(file)


_OPS: dict[str, Callable[[Subject], object]] = {
    "stat": lambda subject: subject.stat(_FILE),
    "read": _read,
    "shallow list": lambda subject: subject.entries(f"{_FOLDER}/", recursive=False),
    "recursive list": lambda subject: subject.entries(f"{_FOLDER}/"),
    "list by prefix": lambda subject: subject.entries(_FILE[:-1]),
    "commit": lambda subject: subject.put(_FILE, b"replaced"),
    "write_file": lambda subject: subject.put_whole(_NEW, b"new"),
    "delete": lambda subject: subject.call("delete", _FILE),
    "delete_many": lambda subject: subject.ops.delete_many(subject.store, [subject.path(_FILE)]),
    "create_dir": lambda subject: subject.call("create_dir", _NEW),
    "delete_dir": lambda subject: subject.call("delete_dir", _FOLDER),
}
_OPTIONAL_OPS: dict[str, Callable[[Subject], object]] = {
    "copy": lambda subject: subject.transfer("copy", _FILE, _NEW),
    "rename": lambda subject: subject.transfer("rename", _FILE, _NEW),
    "conditional_commit": lambda subject: subject.put(_FILE, if_absent=True),
    "new_appendable_file": _append,
    "new_read_only_memory_region": (
        lambda subject: subject.call("new_read_only_memory_region", _FILE)
    ),
}


class DenialContract:
    @pytest.mark.parametrize("op", [*_OPS, *_OPTIONAL_OPS])
    def test_a_denied_op_says_so_and_changes_nothing(
        self, subject: Subject, deny: Deny, op: str
    ) -> None:
        if op in _OPTIONAL_OPS:
            subject.needs(op)
        subject.put(_FILE, b"kept")
        with deny((subject.location / "private").uri), pytest.raises(PermissionError):
            (_OPS | _OPTIONAL_OPS)[op](subject)
        assert subject.files() == [_FILE]
        assert subject.get(_FILE) == b"kept"

    def test_a_listing_never_leaves_out_what_is_denied(self, subject: Subject, deny: Deny) -> None:
        subject.put_each([_FILE, "public"])
        with deny((subject.location / "private").uri), suppress(PermissionError):
            assert subject.files() == [_FILE, "public"]

    def test_a_denied_run_is_never_taken_for_an_empty_one(
        self, subject: Subject, deny: Deny
    ) -> None:
        run = subject.uri("private/run")
        tensorkeep.CheckpointManager(run).save(1, state_at(1))
        calls: dict[str, Callable[[], object]] = {
            "exists": lambda: fs.exists(run),
            "isdir": lambda: fs.isdir(run),
            "listdir": lambda: fs.listdir(run),
            "rmtree": lambda: fs.rmtree(run),
            "load": lambda: tensorkeep.load(f"{run}/step_1"),
            "steps": lambda: tensorkeep.CheckpointManager(run).steps(),
            "restore": lambda: tensorkeep.CheckpointManager(run).restore(),
            "save": lambda: tensorkeep.CheckpointManager(run).save(1, state_at(2)),
            "gc": lambda: collect(locate(run), no_writers=True),
        }
        with deny((subject.location / "private").uri):
            for name, call in calls.items():
                with suppress(PermissionError):
                    pytest.fail(f"{name} returned {call()!r} for a run that it may not read")
        restored = tensorkeep.CheckpointManager(run).restore()
        assert restored is not None
        assert step_of(restored.state) == 1
