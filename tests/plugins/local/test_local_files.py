"""Apart from being atomic, the local plugin treats files as `open` and shutil do."""

import os
import stat
import tempfile
import threading
from pathlib import Path

import pytest

from tensorkeep import filesystem as fs
from tests.support.internals import locate


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_new_files_follow_the_umask_and_replaced_ones_keep_their_mode(tmp_path, file):
    file.chmod(0o775)
    before = os.umask(0o027)
    try:
        fs.write_bytes(tmp_path / "dir/new", b"")
        fs.copy(file, tmp_path / "copy")
        fs.write_bytes(file, b"new")
    finally:
        os.umask(before)
    modes = [mode_of(tmp_path / name) for name in ("dir", "dir/new", "copy", "file")]
    assert modes == [0o750, 0o640, 0o750, 0o775]


def test_a_private_file_is_private_while_it_is_rewritten(tmp_path, file):
    file.chmod(0o600)
    with fs.open(file, "w"):
        assert [mode_of(path) for path in tmp_path.iterdir()] == [0o600, 0o600]


@pytest.fixture
def unprivileged():
    """A directory, for a user whom permissions bind."""
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as directory:
        fs.exists(directory)  # Loads the plugin while its files can still be read.
        if user == 0:
            os.chown(directory, 65534, -1)
            os.seteuid(65534)
        try:
            yield Path(directory)
        finally:
            os.seteuid(user)


def test_permissions_bind(unprivileged):
    file = unprivileged / "dir/file"
    fs.write_bytes(file, b"old")
    file.chmod(0o444)
    with pytest.raises(PermissionError, match="dir/file"):
        fs.write_bytes(file, b"new")
    assert file.read_bytes() == b"old"
    file.parent.chmod(0)
    for call in (fs.exists, fs.read_bytes, fs.remove, lambda path: fs.glob(f"{path}*")):
        with pytest.raises(PermissionError):
            call(file)


def test_a_directory_that_cannot_be_listed_can_be_written_to(unprivileged):
    (unprivileged / "drop").mkdir(0o300)
    fs.write_bytes(unprivileged / "drop/file", b"data", overwrite=False)
    assert fs.read_bytes(unprivileged / "drop/file") == b"data"


@pytest.mark.parametrize("target", ["file", "missing"])
def test_writing_goes_through_a_link_and_removing_does_not(tmp_path, file, target):
    link = tmp_path / "link"
    link.symlink_to(target)
    with pytest.raises(FileExistsError):
        fs.write_bytes(link, b"never", overwrite=False)
    fs.write_bytes(link, b"new")
    assert link.is_symlink()
    fs.remove(link)
    assert (tmp_path / target).read_bytes() == b"new"


@pytest.mark.parametrize("name", ["below", "far/below"])
def test_a_path_below_a_file(tmp_path, file, name):
    for call in (
        lambda path: fs.write_bytes(path, b""),
        lambda path: fs.open(path, "a"),
        lambda path: fs.copy(file, path),
        lambda path: fs.rename(file, path),
        fs.read_bytes,
        fs.remove,
    ):
        with pytest.raises(NotADirectoryError, match=name):
            call(file / name)
    assert list(locate(file / name).files()) == list(locate(file / name).uploads()) == []
    locate(file / name).delete_files(["anything"])
    assert os.listdir(tmp_path) == ["file"]


def test_the_longest_name_and_one_that_is_not_utf8(tmp_path):
    names = ["n" * 255, os.fsdecode(b"\xff")]
    for name in names:
        fs.write_bytes(tmp_path / name, b"")
    assert fs.listdir(tmp_path) == names


def test_a_pipe_is_streamed_and_stays_a_pipe(tmp_path):
    pipe, data = tmp_path / "pipe", os.urandom(3 << 20)
    os.mkfifo(pipe)
    writer = threading.Thread(target=fs.write_bytes, args=(pipe, data), daemon=True)
    writer.start()
    assert fs.read_bytes(pipe) == data
    writer.join()
    assert pipe.is_fifo()


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="needs /proc")
def test_a_file_that_claims_to_be_empty():
    assert fs.read_bytes("/proc/self/cmdline") == Path("/proc/self/cmdline").read_bytes() != b""


def test_a_reader_notices_a_rewrite_in_place_but_tolerates_appends(file):
    with fs.open(file, "rb") as reader:
        with file.open("ab") as log:
            log.write(b"er")
        assert reader.read() == b"old"
    with fs.open(file, "rb") as reader:
        file.write_bytes(b"quite another")
        with pytest.raises(fs.FileChangedError):
            reader.read()


def test_a_memory_region_is_read_only_and_outlives_its_file(tmp_path, file):
    region = fs.memory_region(file)
    fs.write_bytes(file, b"")
    assert region == b"old"
    assert region.readonly
    assert fs.memory_region(file) == b""
    with pytest.raises(IsADirectoryError):
        fs.memory_region(tmp_path)


def test_more_buffers_than_one_system_call_takes(file):
    parts = [os.urandom(number % 5) for number in range(5000)]
    location, buffers = locate(file), [memoryview(bytearray(len(part))) for part in parts]
    location.write([memoryview(part) for part in parts])
    with location.open(location.stat()) as reader:
        assert reader.read_many(0, buffers) == 10_000
    assert buffers == parts


def test_a_move_to_another_device(file, disk_of):
    target = disk_of(1 << 20) / "file"
    fs.rename(file, target)
    assert target.read_bytes() == b"old"
    assert not file.exists()


def test_moving_a_link_onto_its_own_file_loses_nothing(tmp_path, file):
    (tmp_path / "link").symlink_to("file")
    with pytest.raises(ValueError, match="same"):
        fs.rename(tmp_path / "link", file, overwrite=True)
    assert file.read_bytes() == b"old"
