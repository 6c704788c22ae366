import io
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tensorkeep
from tensorkeep import filesystem as fs
from tensorkeep.filesystem.location import locate
from tensorkeep.filesystem.store import Caching
from tests.support.stores import read_tree, write_tree


def known_to_fsspec(implementation, **options):
    scheme = f"x{uuid.uuid4().hex}"
    if not isinstance(implementation, str):
        implementation.protocol = scheme
    fsspec.register_implementation(scheme, implementation, **options)
    return scheme


def test_a_tree_goes_there_and_back(fsspec_root, memory_root):
    files = {"a": b"1", "sub/b #?[%]": b"22", "sub/deep/empty": b""}
    write_tree(memory_root, files)
    fs.rename(memory_root, fsspec_root, overwrite=True)
    assert read_tree(fsspec_root) == files
    assert fs.listdir(fsspec_root) == ["a", "sub"]
    assert fs.glob(f"{fsspec_root}/*/d*") == [f"{fsspec_root}/sub/deep"]
    fs.rmtree(fsspec_root)
    assert not fs.exists(fsspec_root)


def test_a_checkpoint_can_be_created_but_not_overwritten(fsspec_root):
    tensorkeep.save(fsspec_root, {"w": np.arange(5)})
    with pytest.raises(OSError, match="atomic"):
        tensorkeep.save(fsspec_root, {"w": np.zeros(5)})
    assert tensorkeep.load(fsspec_root)["w"].tolist() == [0, 1, 2, 3, 4]


def test_what_fsspec_does_not_promise_is_refused(fsspec_root):
    with pytest.raises(io.UnsupportedOperation, match="cannot commit conditionally"):
        fs.open(f"{fsspec_root}/new", "x")
    with pytest.raises(io.UnsupportedOperation, match="cannot append"):
        fs.open(f"{fsspec_root}/new", "a")


def test_a_failed_write_leaves_the_old_file(fsspec_root):
    write_tree(fsspec_root, {"file": b"old"})
    with pytest.raises(KeyError), fs.open(f"{fsspec_root}/file", "wb") as file:
        file.write(bytes(1 << 20))
        raise KeyError
    assert read_tree(fsspec_root) == {"file": b"old"}


def test_options_reach_the_filesystem(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner/file.txt", "zipped")
    tensorkeep.configure("zip://inner", fo=str(tmp_path / "a.zip"))
    assert read_tree("zip://inner") == {"file.txt": b"zipped"}
    tensorkeep.configure("zip://inner", fo=None)


def test_a_missing_package_is_named():
    scheme = known_to_fsspec("acmefs.AcmeFileSystem", errtxt="Install acmefs to reach Acme")
    with pytest.raises(fs.PluginError, match=f"{scheme}://.*Install acmefs to reach Acme"):
        fs.exists(f"{scheme}://bucket/file")


def test_a_denial_disguised_as_a_missing_file_is_still_a_denial():
    class Denying(MemoryFileSystem):
        def info(self, path):
            raise FileNotFoundError(path) from PermissionError("Expired token")

    with pytest.raises(PermissionError, match="Expired token"):
        fs.exists(f"{known_to_fsspec(Denying)}://file")


def test_a_filesystem_that_ignores_ranges_gives_no_wrong_bytes():
    class Careless(MemoryFileSystem):
        def cat_file(self, path, start=None, end=None):
            return super().cat_file(path)

    location = locate(f"{known_to_fsspec(Careless)}://{uuid.uuid4().hex}")
    location.write([memoryview(b"0123456789")])
    with (
        location.open(None, Caching.REFRESH) as reader,
        pytest.raises(OSError, match="ignored the range"),
    ):
        reader.read(5, memoryview(bytearray(2)))


def test_a_file_of_unstated_size_does_not_read_as_empty():
    class Vague(MemoryFileSystem):
        def info(self, path):
            return super().info(path) | {"size": None}

    uri = f"{known_to_fsspec(Vague)}://{uuid.uuid4().hex}"
    fs.write_bytes(uri, b"0123456789")
    assert fs.read_bytes(uri) == b"0123456789"
