"""The commit lock: between hosts, and with holders that die, stall or are interrupted."""

import contextlib
import errno
import io
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import locate, locking, writing

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(locking, "_PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(locking, "_PATIENCE_WITH_OURSELVES_SECONDS", 0.005)


@pytest.fixture
def file(tmp_path):
    fs.write_bytes(tmp_path / "folder/file", b"old")
    return tmp_path / "folder/file"


def replace(path, data, version=None):
    locate(path).write([memoryview(data)], if_version=version or fs.stat(path).version)


def before_first(monkeypatch, name, action):
    """Run `action` just before the first call of `os.<name>`."""
    real = getattr(os, name)

    def call(*args, **options):
        monkeypatch.setattr(os, name, real)
        action()
        return real(*args, **options)

    monkeypatch.setattr(os, name, call)


def holder(path, stop, *, at="replace", prepare=lambda: None):
    """A process that sends itself the signal `stop` in a commit. It exits with 3 if it loses."""

    def commit():
        prepare()
        before_first(pytest.MonkeyPatch(), at, lambda: signal.raise_signal(stop))
        try:
            replace(path, b"holder")
        except fs.FileChangedError:
            sys.exit(3)

    process = FORK.Process(target=commit)
    process.start()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    return process


def resume(process):
    os.kill(process.pid, signal.SIGCONT)
    process.join()
    return process.exitcode


def count_to_ten(path):
    done = 0
    while done < 10:
        with contextlib.suppress(fs.FileChangedError, FileNotFoundError):
            version = fs.stat(path).version
            replace(path, b"%03d" % (int(fs.read_bytes(path)) + 1), version)
            done += 1


@pytest.mark.parametrize("mounts", ["share", "cached_share"])
def test_no_update_is_lost_between_hosts(mounts, request, monkeypatch):
    share = request.getfixturevalue(mounts)
    monkeypatch.setattr(locking, "_PATIENCE_SECONDS", 2)
    fs.write_bytes(share.server / "counter", b"000")
    with FORK.Pool(2) as pool:
        pool.map(count_to_ten, [share.first / "counter", share.second / "counter"], chunksize=1)
    assert (share.server / "counter").read_bytes() == b"020"
    assert not list(share.server.glob("*tensorkeep*"))


def test_no_update_is_lost_when_waiters_break_live_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "_PATIENCE_SECONDS", 0)
    fs.write_bytes(tmp_path / "counter", b"000")
    with FORK.Pool(4) as pool:
        pool.map(count_to_ten, [tmp_path / "counter"] * 4, chunksize=1)
    assert (tmp_path / "counter").read_bytes() == b"040"
    assert os.listdir(tmp_path) == ["counter"]


@pytest.mark.parametrize("rival", ["commit", "overwrite", "delete", "move away", "move onto"])
def test_a_frozen_holder_on_another_host_cannot_commit_later(cached_share, rival):
    path, other = cached_share.second / "file", cached_share.second / "other"
    path.write_bytes(b"old")
    other.write_bytes(b"rival")
    frozen = holder(cached_share.first / "file", signal.SIGSTOP)
    try:
        {
            "commit": lambda: replace(path, b"rival"),
            "overwrite": lambda: fs.write_bytes(path, b"rival"),
            "delete": lambda: fs.remove(path),
            "move away": lambda: fs.rename(path, other, overwrite=True),
            "move onto": lambda: fs.rename(other, path, overwrite=True),
        }[rival]()
    finally:
        status = resume(frozen)
    assert status == 3
    stored = {path.name: path.read_bytes() for path in cached_share.server.iterdir()}
    assert stored.get("file") == (None if rival in ("delete", "move away") else b"rival")
    assert stored.keys() <= {"file", "other"}


def test_a_holder_whose_lock_was_broken_for_nothing_still_commits(file):
    frozen = holder(file, signal.SIGSTOP)
    locking.Lock(str(file)).wait_until_free()
    assert resume(frozen) == 0
    assert file.read_bytes() == b"holder"


def test_a_writer_that_enters_a_successors_folder_does_not_hold_the_lock(file, monkeypatch):
    late = holder(file, signal.SIGSTOP, at="rename")
    outcome = []
    before_first(monkeypatch, "replace", lambda: outcome.append(resume(late)))
    with pytest.raises(fs.FileChangedError):
        replace(file, b"successor")
    assert (outcome, file.read_bytes()) == ([0], b"holder")


def test_a_second_breaker_leaves_the_successor_alone(file, monkeypatch):
    holder(file, signal.SIGKILL).join()
    lock, successors = locking.Lock(str(file)), []
    dead = os.listdir(lock.path)
    successors.append(holder(file, signal.SIGSTOP))
    try:
        held = os.listdir(lock.path)
        lock._evict(dead)
        lock.clear()
        assert os.listdir(lock.path) == held != dead
    finally:
        assert resume(successors[0]) == 0


def test_a_move_whose_lock_was_broken_does_not_replace_a_rivals_file(file, monkeypatch):
    def no_links(*args, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    target = file.with_name("target")
    monkeypatch.setattr(os, "link", no_links)
    before_first(monkeypatch, "replace", lambda: fs.write_bytes(target, b"rival", overwrite=False))
    with pytest.raises(FileExistsError):
        fs.rename(file, target)
    assert {p.name: p.read_bytes() for p in file.parent.iterdir()} == {
        "file": b"old",
        "target": b"rival",
    }


@pytest.mark.parametrize("at", ["rename", "replace", "rmdir"])
@pytest.mark.parametrize("then", ["commit", "abort uploads", "rmtree"])
def test_what_a_killed_holder_leaves(file, at, then):
    holder(file, signal.SIGKILL, at=at).join()
    folder = locate(file.parent)
    assert len(os.listdir(file.parent)) > 1
    assert [name for name, _ in folder.entries(recursive=True)] == ["file"]
    if then == "rmtree":
        fs.rmtree(file.parent)
        assert not file.parent.exists()
        return
    if then == "commit":
        replace(file, b"next")
        assert file.read_bytes() == b"next"
    for upload in list(folder.uploads()):
        assert upload.path == str(file)
        folder.abort_upload(upload)
    assert os.listdir(file.parent) == ["file"]


def test_aborting_a_dead_holder_spares_a_later_one_and_leaves_nothing(file):
    holder(file, signal.SIGKILL).join()
    (dead,) = locate(file.parent).uploads()
    successor = holder(file, signal.SIGSTOP)
    locate(file.parent).abort_upload(dead)
    assert resume(successor) == 0
    assert os.listdir(file.parent) == ["file"]


def test_an_upload_that_is_aborted_inside_the_lock_is_never_committed(file, monkeypatch):
    folder = locate(file.parent)
    with pytest.raises(OSError) as caught, fs.open(file, "wb"):
        (upload,) = folder.uploads()
        before_first(monkeypatch, "replace", lambda: folder.abort_upload(upload))
    assert (caught.value.errno, file.read_bytes()) == (errno.ECANCELED, b"old")


@pytest.mark.parametrize("then", ["write", "delete again", "delete_dir"])
def test_what_a_killed_delete_leaves(file, then):
    def delete():
        before_first(pytest.MonkeyPatch(), "unlink", lambda: os._exit(0))
        fs.remove(file)

    (process := FORK.Process(target=delete)).start()
    process.join()
    assert os.listdir(file.parent) and not fs.listdir(file.parent)
    if then == "write":
        fs.write_bytes(file, b"new", overwrite=False)
        assert os.listdir(file.parent) == ["file"]
    elif then == "delete again":
        locate(file.parent).delete_files(["file"])
        assert not os.listdir(file.parent)
    else:
        locate(file.parent).run("delete_dir")
        assert not file.parent.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
@pytest.mark.parametrize("first_user", [0, 1001])
def test_another_user_can_break_the_lock(first_user):
    def become(user):
        os.setgroups([1000])
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)

    def second_user():
        become(1002)
        replace(file, b"second")

    with tempfile.TemporaryDirectory() as folder:
        fs.write_bytes(file := Path(folder, "file"), b"old")
        for path in (folder, file):
            os.chown(path, 1002 if first_user == 0 else 0, 1000)
        os.chmod(folder, 0o700 if first_user == 0 else 0o770)
        os.chmod(file, 0o660)
        holder(file, signal.SIGKILL, prepare=lambda: become(first_user)).join()
        assert os.listdir(locking.Lock(str(file)).path)
        (process := FORK.Process(target=second_user)).start()
        process.join()
        assert file.read_bytes() == b"second"


def test_a_strangers_file_in_the_lock_is_named_and_kept(file):
    lock = Path(locking.Lock(str(file)).path)
    lock.mkdir()
    (lock / "notes").touch()
    with pytest.raises(OSError, match="notes"):
        replace(file, b"new")
    assert (lock / "notes").exists()


ACTIONS = {
    "create": (lambda f: fs.write_bytes(f.with_name("new"), b"new"), ["file", "new"]),
    "claim": (
        lambda f: fs.write_bytes(f.with_name("new"), b"new", overwrite=False),
        ["file", "new"],
    ),
    "commit": (lambda f: replace(f, b"new"), ["file"]),
    "delete": (fs.remove, []),
    "move": (lambda f: fs.rename(f, f.with_name("new")), ["new"]),
    "move over": (lambda f: fs.rename(f, f.with_name("new"), overwrite=True), ["new"]),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_any_call_may_be_sent_twice(tmp_path, action):
    """When NFS loses a reply, the client sends the request again, and reports the second answer."""
    run, expected = ACTIONS[action]

    def resending(real):
        def call(*args, **options):
            real(*args, **options)
            if next(calls) == nth:
                real(*args, **options)

        return call

    for nth in itertools.count():
        fs.write_bytes(file := tmp_path / str(nth) / "file", b"old")
        calls = itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            for name in ("mkdir", "rmdir", "rename", "replace", "link", "unlink"):
                patch.setattr(os, name, resending(getattr(os, name)))
            run(file)
        assert sorted(os.listdir(file.parent)) == expected
        assert action != "commit" or file.read_bytes() == b"new"
        if next(calls) <= nth:
            break
    assert nth > 1


@contextlib.contextmanager
def at_instant(nth, action):
    """Run `action` at the `nth` point in a commit where Python could run a signal handler."""
    instants = itertools.count()

    def hook(frame, event, _):
        where = {"c_return": frame, "call": frame.f_back}.get(event)
        is_ours = where and where.f_code.co_filename in (locking.__file__, writing.__file__)
        if is_ours and next(instants) == nth:
            action()

    sys.setprofile(hook)
    try:
        yield lambda: next(instants) > nth
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("handler", ["raises", "writes"])
def test_a_signal_at_any_instant_leaves_the_next_commit_working(file, monkeypatch, handler):
    def handle():
        if handler == "raises":
            raise KeyboardInterrupt
        replace(file, b"handler")

    def never_wait_for_long(seconds):
        assert next(pauses) < 200
        pause(seconds)

    pause = locking._pause
    monkeypatch.setattr(locking, "_PATIENCE_SECONDS", 3600)
    monkeypatch.setattr(locking, "_pause", never_wait_for_long)
    for nth in itertools.count():
        pauses, version = itertools.count(), fs.stat(file).version
        with contextlib.suppress(KeyboardInterrupt, fs.FileChangedError):
            # The plugin's own writer, which commits on this thread.
            writer = writing.new_writer(None, str(file), if_absent=False, if_version=version)
            with at_instant(nth, handle) as was_reached:
                writer.commit()
            if not was_reached():
                break
        replace(file, b"next")
        assert file.read_bytes() == b"next"
    assert nth > 20


def test_a_child_that_is_forked_under_the_lock_can_commit(file, monkeypatch):
    def fork():
        (child := FORK.Process(target=replace, args=(file, b"child"))).start()
        child.join(30)
        child.kill()

    monkeypatch.setattr(locking, "_PATIENCE_SECONDS", 3600)
    before_first(monkeypatch, "replace", fork)
    with pytest.raises(fs.FileChangedError):
        replace(file, b"parent")
    assert file.read_bytes() == b"child"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_clearing_a_full_disk_needs_no_room(file, monkeypatch, code):
    def no_room(*args):
        raise OSError(code, os.strerror(code))

    holder(file, signal.SIGKILL).join()
    monkeypatch.setattr(os, "mkdir", no_room)
    monkeypatch.setattr(os, "rename", no_room)
    fs.rename(file, file.with_name("moved"))
    fs.remove(file.with_name("moved"))
    assert not os.listdir(file.parent)


def test_a_mount_that_cannot_rename_is_refused_before_any_bytes_are_sent(file, monkeypatch):
    def not_implemented(*args, **options):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(writing, "_devices_that_rename", set())
    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, not_implemented)
    monkeypatch.setattr(os, "pwritev", lambda *args: pytest.fail("Bytes were sent"))
    with pytest.raises(io.UnsupportedOperation, match=r"rename.*s3://"):
        tensorkeep.save(file.parent, {"w": np.ones(3)})
    fs.remove(file)
    assert not os.listdir(file.parent)
