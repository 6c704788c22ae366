import errno
import io
import uuid
import zipfile

import fsspec
import numpy as np
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import locate
from tests.support.internals import store_Caching as Caching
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


class Disk(LocalFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])


class Careless(Disk):
    def cat_file(self, path, start=None, end=None):
        return super().cat_file(path)


class Rangeless(Disk):
    """Like sshfs, where each call would download the whole file."""

    def cat_file(self, path, **options):
        raise AssertionError("The whole file was fetched for a range")


class Hadoop(ArrowFSWrapper):
    """The wrapper that serves hdfs://, over a local disk."""

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


@pytest.fixture
def through(tmp_path):
    """Gives the URI of the test's folder, through a subclass of an fsspec filesystem."""
    return lambda base: f"{known_to_fsspec(type(base.__name__, (base,), {}))}://{tmp_path}"


@pytest.mark.parametrize("kind", [Careless, Rangeless, Hadoop])
def test_any_range_can_be_read(through, kind):
    root = through(kind)
    fs.write_bytes(f"{root}/digits", b"0123456789")
    with locate(f"{root}/digits").open(None, Caching.REFRESH) as reader:
        for offset, expected in [(5, b"567"), (0, b"012"), (8, b"89"), (0, b"0123456789")]:
            out = bytearray(max(len(expected), 3))
            assert out[: reader.read(offset, memoryview(out))] == expected
    tensorkeep.save(f"{root}/saved", {"w": np.arange(5)})
    assert tensorkeep.load(f"{root}/saved")["w"].tolist() == [0, 1, 2, 3, 4]


def test_a_recursive_rmdir_gets_only_empty_folders(through, tmp_path):
    root = through(Hadoop)
    write_tree(root, {"full/below/file": b"kept"})
    with pytest.raises(OSError) as refusal:
        locate(f"{root}/full").run("delete_dir")
    assert refusal.value.errno == errno.ENOTEMPTY
    with pytest.raises(NotADirectoryError):
        locate(f"{root}/full/below/file").run("delete_dir")
    assert read_tree(root) == {"full/below/file": b"kept"}
    fs.rmtree(f"{root}/full")
    assert not list(tmp_path.iterdir())


def test_a_cached_listing_does_not_prove_a_folder_empty(through, tmp_path):
    class Remembering(Hadoop):
        listings = None

        def invalidate_cache(self, path=None):
            self.listings = None

        def ls(self, path, **options):
            if self.listings is None:
                self.listings = super().ls(path, **options)
            return self.listings

        def info(self, path, **options):
            """Leaves a listing in the cache, as a call from another thread may."""
            self.ls(path, detail=True)
            (tmp_path / "folder/file").write_bytes(b"kept")
            return super().info(path, **options)

    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError) as refusal:
        locate(f"{through(Remembering)}/folder").run("delete_dir")
    assert refusal.value.errno == errno.ENOTEMPTY
    assert (tmp_path / "folder/file").read_bytes() == b"kept"


def test_retiring_a_step_on_hadoop_spares_the_users_files(through):
    root = through(Hadoop)
    manager = tensorkeep.CheckpointManager(root, keep_last=1, incremental=True)
    manager.save(1, {"w": np.arange(5)})
    fs.write_bytes(f"{root}/step_1/notes.txt", b"mine")
    manager.save(2, {"w": np.arange(5)})
    assert fs.listdir(f"{root}/step_1") == ["notes.txt"]
    assert manager.restore().state["w"].tolist() == [0, 1, 2, 3, 4]


def test_a_name_that_would_be_cut_short_is_refused(through, tmp_path):
    root = through(Hadoop)
    write_tree(root, {"run/file": b"kept"})
    for call in (fs.rmtree, lambda uri: fs.write_bytes(f"{uri}/file", b"other")):
        with pytest.raises(OSError, match=r"'\?'"):
            call(f"{root}/run?old")
    assert read_tree(root) == {"run/file": b"kept"}


def test_a_file_of_unstated_size_does_not_read_as_empty():
    class Vague(MemoryFileSystem):
        def info(self, path):
            return super().info(path) | {"size": None}

    uri = f"{known_to_fsspec(Vague)}://{uuid.uuid4().hex}"
    fs.write_bytes(uri, b"0123456789")
    assert fs.read_bytes(uri) == b"0123456789"
