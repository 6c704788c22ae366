"""Versions, caches and stale handles, as network and FUSE mounts have them."""

import errno
import os

import numpy as np
import pytest

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import locate


def stale(*args, **options):
    raise OSError(errno.ESTALE, "Stale file handle")


def test_a_version_does_not_depend_on_the_inode(tmp_path):
    fs.write_bytes(file := tmp_path / "file", b"data")
    before, status = fs.stat(file), file.stat()
    (twin := tmp_path / "twin").write_bytes(b"data")
    os.utime(twin, ns=(status.st_atime_ns, status.st_mtime_ns))
    twin.replace(file)
    locate(file).write([memoryview(b"next")], if_version=before.version)


def test_commits_differ_where_times_are_rounded(tmp_path, monkeypatch):
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path, ns: utime(path, (0, ns[1] // 10**9 // 2 * 2)))
    file, versions = tmp_path / "file", []
    for number in range(6):
        if number % 2:
            fs.remove(file)
        fs.write_bytes(file, b"%d" % number)
        versions.append(fs.stat(file).version)
        assert dict(locate(tmp_path).children()) == {"file": fs.stat(file)}
    for old in versions[:-1]:
        with pytest.raises(fs.FileChangedError):
            locate(file).write([memoryview(b"x")], if_version=old)
    assert len(set(versions)) == 6
    assert fs.read_bytes(file) == b"5"
    locate(file).write([memoryview(b"x")], if_version=versions[-1])


LOOKS = {
    "stat": lambda path: fs.stat(path).size == 3,
    "read": lambda path: fs.read_bytes(path) == b"new",
    "list": lambda path: fs.listdir(path.parent) == [path.name],
    "map": lambda path: fs.memory_region(path) == b"new",
    "remove": lambda path: fs.remove(path) or not fs.exists(path),
    "write beside": lambda path: fs.write_bytes(path.with_name("other"), b"") is None,
}


def test_a_cached_missing_is_not_believed(cached_share):
    for name, look in LOOKS.items():
        for existing in ("", "a/b"):
            folder = f"{name}-{len(existing)}"
            (cached_share.server / folder / existing).mkdir(parents=True)
            path = cached_share.second / folder / "a/b/file"
            assert not path.exists()
            fs.write_bytes(cached_share.first / folder / "a/b/file", b"new")
            assert not path.exists(), "The mount should have cached that"
            assert look(path), name


def test_cached_attributes_are_not_believed(cached_share):
    here, there = cached_share.first / "file", cached_share.second / "file"
    fs.write_bytes(here, b"old")
    seen = fs.stat(here)
    fs.write_bytes(there, b"longer")
    with pytest.raises(fs.FileChangedError):
        locate(here).open(seen)
    seen = fs.stat(here)
    with pytest.raises(fs.FileChangedError), locate(here).create(if_version=seen.version):
        fs.write_bytes(there, b"longer still")
    fs.write_bytes(there, b"the longest of all")
    assert fs.read_bytes(here) == b"the longest of all"
    fs.remove(there)
    assert not fs.exists(here)


def test_a_rewrite_in_place_by_another_host_is_noticed(cached_share):
    fs.write_bytes(cached_share.first / "file", b"a" * (1 << 20))
    with fs.open(cached_share.first / "file", "rb") as file:
        assert file.read(1) == b"a"
        for _ in range(20):
            (cached_share.second / "file").write_bytes(b"b" * (1 << 20))
        file.seek(-1, os.SEEK_END)
        with pytest.raises(fs.FileChangedError):
            file.read(1)


def test_a_folder_that_another_host_removed_is_made_again(cached_share):
    fs.write_bytes(cached_share.first / "a/b/file", b"old")
    fs.rmtree(cached_share.second / "a")
    fs.write_bytes(cached_share.first / "a/b/file", b"new")
    assert (cached_share.server / "a/b/file").read_bytes() == b"new"


def test_a_name_that_is_listed_is_given_even_if_its_stat_says_missing(tmp_path, monkeypatch):
    class Entry:
        name, path = "step", str(tmp_path / "step")
        is_symlink, is_dir = (lambda self: False), (lambda self, **options: True)

        def stat(self, **options):
            raise FileNotFoundError(errno.ENOENT, "Cached")

    class Entries(list):
        __enter__ = __exit__ = lambda *args: None

    monkeypatch.setattr(os, "scandir", lambda path: Entries([Entry()]))
    assert fs.listdir(tmp_path) == ["step"]


@pytest.mark.parametrize("change", [fs.remove, lambda path: fs.write_bytes(path, b"x")])
def test_a_file_that_another_host_takes_away_has_changed(share, change):
    fs.write_bytes(share.first / "file", b"old")
    with fs.open(share.first / "file", "rb") as file:
        change(share.second / "file")
        with pytest.raises(fs.FileChangedError):
            file.read()


@pytest.mark.parametrize(
    ("call", "action"),
    [
        *[(call, fs.read_bytes) for call in ("lstat", "open", "fstat", "pread", "preadv")],
        *[(call, lambda path: fs.write_bytes(path, b"x")) for call in ("open", "pwritev", "fsync")],
        ("writev", lambda path: locate(path).open_for_append().append(memoryview(b"x"))),
        ("scandir", lambda path: fs.listdir(path.parent)),
        ("rename", fs.remove),
        ("fstat", fs.memory_region),
    ],
)
def test_a_stale_handle_is_a_changed_file(tmp_path, monkeypatch, call, action):
    fs.write_bytes(tmp_path / "file", b"old")
    with monkeypatch.context() as patch, pytest.raises(fs.FileChangedError, match=tmp_path.name):
        patch.setattr(os, call, stale)
        action(tmp_path / "file")


def test_a_restore_moves_on_when_its_step_goes_stale(tmp_path, monkeypatch):
    trainer, preadv = tensorkeep.CheckpointManager(tmp_path, keep_last=1), os.preadv
    trainer.save(1, {"w": np.ones(3)})
    (shard,) = (path.stat() for path in tmp_path.glob("step_1/*.safetensors"))

    def read(fd, *args):
        if not os.path.samestat(os.fstat(fd), shard):
            return preadv(fd, *args)
        monkeypatch.undo()
        trainer.save(2, {"w": np.ones(3)})
        return stale()

    monkeypatch.setattr(os, "preadv", read)
    assert tensorkeep.CheckpointManager(tmp_path).restore().step == 2
