import contextlib
import errno
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from tensorkeep import filesystem as fs
from tests.support.internals import locate, system
from tests.support.stores import read_tree

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def refusing(code):
    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture(params=["Linux", "no links or write-back"])
def any_filesystem(request, monkeypatch):
    if request.param != "Linux":
        monkeypatch.setattr(os, "link", refusing(errno.EPERM))
        monkeypatch.setattr(system, "_sync_file_range", None)


def count_to_ten(path):
    location, done = locate(path), 0
    while done < 10:
        with contextlib.suppress(fs.FileChangedError):
            version = location.stat().version
            count = int(fs.read_bytes(path))
            location.write([memoryview(b"%03d" % (count + 1))], if_version=version)
            done += 1


def claim(path):
    with contextlib.suppress(FileExistsError):
        fs.write_bytes(path, b"", overwrite=False)
        return path


def test_conditions_hold_between_processes(tmp_path, any_filesystem):
    fs.write_bytes(tmp_path / "counter", b"000")
    names = [tmp_path / f"{number}/deep/claim" for number in range(10)]
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.map(count_to_ten, [tmp_path / "counter"] * 4, chunksize=1)
        won = pool.map(claim, sorted(names * 4), chunksize=1)
    assert (tmp_path / "counter").read_bytes() == b"040"
    assert list(filter(None, won)) == names
    assert not list(tmp_path.rglob(".*"))


def test_bytes_then_name_and_new_parents_are_synced(tmp_path, monkeypatch):
    target, synced = tmp_path / "a/b/file", []
    fs.write_bytes(tmp_path / "earlier", b"")  # Which syncs the directories above, once.
    monkeypatch.setattr(system, "_F_FULLFSYNC", None)
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, target.exists()))
    )
    fs.write_bytes(target, b"data")
    order = [(tmp_path, False), (tmp_path / "a", False), (target, False), (target.parent, True)]
    assert synced == [(path.stat().st_ino, visible) for path, visible in order]


def test_a_killed_writer_leaves_the_old_file_and_a_listed_upload(tmp_path):
    fs.write_bytes(tmp_path / "file", b"old")
    program = """
import os
from tensorkeep import filesystem as fs
with fs.open("file", "wb") as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)
"""
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    assert read_tree(tmp_path) == {"file": b"old"}
    (upload,) = locate(tmp_path).uploads()
    assert upload.path == str(tmp_path / "file")
    locate(tmp_path).abort_upload(upload)
    assert os.listdir(tmp_path) == ["file"]


def write_past_a_quota(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    fs.write_bytes(path, bytes(2000))


def test_running_out_of_room_midway(tmp_path):
    fs.write_bytes(tmp_path / "file", b"old")
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(OSError) as caught:
        pool.apply(write_past_a_quota, [tmp_path / "file"])
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "file"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("call", ["pwritev", "fsync", "mkdir", "rename", "replace"])
def test_a_full_disk(tmp_path, monkeypatch, call):
    fs.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr(system, "_F_FULLFSYNC", None)
    monkeypatch.setattr(os, call, refusing(errno.ENOSPC))
    with (
        pytest.raises(OSError, match=r"No space left.*/file'"),
        fs.open(tmp_path / "file", "w") as f,
    ):
        f.write("new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_short_system_calls_are_continued(tmp_path, monkeypatch):
    for name in ("pwritev", "preadv"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, parts, at, call=call: call(fd, [parts[0][:3]], at))
    locate(tmp_path / "file").write([memoryview(b"01234"), memoryview(b"56789")])
    assert fs.read_bytes(tmp_path / "file") == b"0123456789"


@pytest.mark.parametrize("nth", [1, 2, 3])
@pytest.mark.parametrize("action", ["write", "append", "makedirs", "rename"])
def test_a_rival_that_prunes_empty_parents_does_no_harm(tmp_path, monkeypatch, action, nth):
    fs.write_bytes(tmp_path / "source", b"")
    mkdir, made = os.mkdir, []

    def mkdir_and_lose_it(path):
        mkdir(path)
        made.append(path)
        if len(made) == nth:
            os.removedirs(path)

    monkeypatch.setattr(os, "mkdir", mkdir_and_lose_it)
    target = tmp_path / "a/b/c/target"
    {
        "write": lambda: fs.write_bytes(target, b""),
        "append": lambda: fs.open(target, "a").close(),
        "makedirs": lambda: fs.makedirs(target),
        "rename": lambda: fs.rename(tmp_path / "source", target),
    }[action]()
    assert target.exists()


def test_a_broken_link_for_a_parent_is_reported(tmp_path):
    (tmp_path / "link").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match="link/a/file"):
        fs.write_bytes(tmp_path / "link/a/file", b"")


def test_a_folder_that_is_swept_before_its_sync_cancels_the_write(tmp_path, monkeypatch):
    sync_directory = system.sync_directory

    def sweep_first(path):
        shutil.rmtree(tmp_path / "step")
        sync_directory(path)

    with pytest.raises(OSError) as caught, fs.open(tmp_path / "step" / "shard", "wb"):
        monkeypatch.setattr(system, "sync_directory", sweep_first)
    assert caught.value.errno == errno.ECANCELED
