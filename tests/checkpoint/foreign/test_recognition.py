"""Finding out what a URI holds, and saying what is wrong when it is not a checkpoint."""

import io
import lzma
import pickle
import subprocess
import sys
import tarfile
import zipfile

import ml_dtypes
import pytest
import safetensors.numpy

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tests.support.formats import LFS_POINTER, npy, npz, numbered, sharded
from tests.support.internals import Faults
from tests.support.stores import write_tree
from tests.support.trees import assert_same, manifest_in, shards_in
from tests.support.web import WebServer

STATE = {"w": numbered(300)}
SAFETENSORS = safetensors.numpy.save(STATE)
IMPOSTORS = [
    (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
    (LFS_POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
    (b"\xef\xbb\xbf\n<!DOCTYPE html><html><body>Sign in</body></html>", "HTML page"),
    (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML error page"),
    (b"", "empty"),
    (bytes(600), "zeros"),
]


@pytest.mark.parametrize("name", ["x.safetensors", "x.pt", "x.npy", "x.index", "x.json", "blob"])
def test_content_outranks_the_name(memory_root, name):
    for data, expected in [
        (SAFETENSORS, STATE),
        (npz(STATE), STATE),
        (npy(STATE["w"]), STATE["w"]),
    ]:
        fs.write_bytes(uri := f"{memory_root}/{name}", data)
        assert_same(tensorkeep.load(uri), expected)


@pytest.mark.parametrize("first_bytes", [b"\x80\x02", b"<!", b"{ ", b"PK", b"\x1f\x8b"])
def test_a_header_length_may_look_like_another_format(memory_root, first_bytes):
    size = int.from_bytes(first_bytes, "little")
    fs.write_bytes(memory_root, size.to_bytes(8, "little") + b"{}".ljust(size))
    assert tensorkeep.load(memory_root) == {}


@pytest.mark.parametrize(("data", "cause"), IMPOSTORS)
def test_an_impostor_is_named_wherever_it_stands(memory_root, data, cause):
    tensorkeep.save(ours := f"{memory_root}/ours", STATE)
    write_tree(theirs := f"{memory_root}/theirs", files := sharded(STATE))
    places = [
        *((f"{memory_root}/{name}",) * 2 for name in ("a.safetensors", "a.npz", "a.pt", "a")),
        *(
            (f"{memory_root}/{n}", f"{memory_root}/{n}/{n}")
            for n in ("checkpoint", "pytorch_model.bin")
        ),
        (f"{memory_root}/ckpt-1", f"{memory_root}/ckpt-1.index"),
        *((theirs, f"{theirs}/{name}") for name in files),
        (ours, shards_in(ours)[0]),
        (ours, manifest_in(ours)),
    ]
    for uri, file in places:
        fs.write_bytes(file, data)
        with pytest.raises(CorruptCheckpointError, match=cause) as caught:
            tensorkeep.load(uri)
        assert caught.value.uri == file


@pytest.mark.parametrize(
    "data", [SAFETENSORS, npy(STATE["w"]), npz(STATE)], ids=["st", "npy", "npz"]
)
@pytest.mark.parametrize("kept", [20, 700, -1])
def test_half_a_download(memory_root, data, kept):
    fs.write_bytes(memory_root, data[:kept])
    with pytest.raises(CorruptCheckpointError, match="interrupted download"):
        tensorkeep.load(memory_root)


def test_a_servers_message_is_quoted(memory_root):
    fs.write_bytes(uri := f"{memory_root}/model.safetensors", b"Entry not found\n")
    with pytest.raises(
        CorruptCheckpointError, match=r"model\.safetensors.*text.*'Entry not found'"
    ):
        tensorkeep.load(uri)


def test_files_of_other_kinds_are_not_called_damaged(memory_root):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("config.json", "{}")
    for name, data, cause in [
        ("model.pt", pickle.dumps(STATE), "a pickle"),
        ("model.bin", b"GGUF\3\0\0\0" + bytes(99), "GGUF"),
        ("model.bin", b"lmgg" + bytes(range(200)), "formats.*safetensors"),
        ("model.ckpt", lzma.compress(SAFETENSORS), "xz"),
        ("model.pth", tarfile.TarInfo("sys_info").tobuf(), "tar archive"),
        ("two.npy", npy(STATE["w"]) * 2, "several arrays"),
        ("e5m2.npy", npy(numbered(2, dtype=ml_dtypes.float8_e5m2)), "dtype"),
        ("checkpoint", b"\x81\xa1w\x01", "formats.*safetensors"),  # Orbax's, in MessagePack.
        ("faiss.index", b"IxF2\x80\0\0\0" + bytes(60), "formats.*safetensors"),
        ("log.jsonl", b'{"step": 1}\n{"step": 2}\n', "JSON index"),
        ("model.keras", file.getvalue(), "zip archive"),
        ("config.json", b'{"n_layer": 2}', "no weight_map"),
        ("README.md", b"# A model\n", "formats.*safetensors"),
    ]:
        fs.write_bytes(f"{memory_root}/{name}", data)
        with pytest.raises(ValueError, match=f"{name} cannot be loaded.*{cause}"):
            tensorkeep.load(f"{memory_root}/{name}")


def test_a_single_file_of_early_tensorflow_is_not_called_missing(memory_root):
    write_tree(memory_root, {"checkpoint": b'model_checkpoint_path: "m.ckpt"', "m.ckpt": b"\0\0x"})
    with pytest.raises(ValueError, match=r"'m.ckpt'.*TensorFlow 0.x"):
        tensorkeep.load(memory_root)


@pytest.mark.parametrize("name", ["model.safetensors", "blob"])
def test_any_flipped_bit_in_a_file_of_ours_is_damage(memory_root, name):
    tensorkeep.save(uri := f"{memory_root}/{name}", {"w": numbered(2)}, format="safetensors")
    data = fs.read_bytes(uri)
    for at in range(len(data)):
        for bit in range(8) if at < 64 else [at % 8]:
            fs.write_bytes(uri, data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
            with pytest.raises(CorruptCheckpointError):
                tensorkeep.load(uri)


@pytest.mark.parametrize("rename", [None, "model.safetensors", "other.safetensors"])
def test_our_uncommitted_shard_is_no_model(memory_root, rename):
    tensorkeep.save(memory_root, STATE)
    fs.remove(manifest_in(memory_root))
    if rename:
        fs.rename(shards_in(memory_root)[0], f"{memory_root}/{rename}")
    with pytest.raises(FileNotFoundError, match=r"shards.*tensorkeep\.manifest.*finished"):
        tensorkeep.load(memory_root)


def test_a_manifest_stands_for_its_folder(memory_root):
    tensorkeep.save(memory_root, STATE)
    assert_same(tensorkeep.load(manifest_in(memory_root)), STATE)


def test_folders_that_are_no_checkpoint(root):
    with pytest.raises(FileNotFoundError, match=r"path.*not exist"):
        tensorkeep.load(root)
    for step in (9, 10):
        tensorkeep.save(f"{root}/run/step_{step}", STATE)
    with pytest.raises(FileNotFoundError, match=r"run of steps.*'step_10'.*CheckpointManager"):
        tensorkeep.load(f"{root}/run")
    with pytest.raises(FileNotFoundError, match="only 'run'"):
        tensorkeep.load(root)
    write_tree(root, {"a.pt": b""})
    with pytest.raises(FileNotFoundError, match=r"\bfiles\b.*'a\.pt'"):
        tensorkeep.load(root)
    write_tree(root, {"a.safetensors": SAFETENSORS, "b.safetensors": SAFETENSORS})
    with pytest.raises(ValueError, match=r"several.*'a.safetensors', 'b.safetensors'"):
        tensorkeep.load(root)


def test_access_that_ends_at_the_folder(memory_root):
    write_tree(memory_root, {"a/other.safetensors": SAFETENSORS})
    faults = Faults()
    faults.before(PermissionError("denied"), slot="stat", path="*/?.index")
    assert_same(tensorkeep.load(faults.mount(f"{memory_root}/a")), STATE)
    with pytest.raises(PermissionError):
        tensorkeep.load(faults.mount(f"{memory_root}/b"))


def test_a_store_that_cannot_list(memory_root):
    write_tree(memory_root, {"other.safetensors": SAFETENSORS})
    faults = Faults()
    faults.before(io.UnsupportedOperation("No listing"), slot="list")
    with pytest.raises(FileNotFoundError, match="cannot be listed; name the file"):
        tensorkeep.load(faults.mount(memory_root))


def test_a_missing_bucket(s3_root, moto_endpoint):
    tensorkeep.configure("s3://no-such-bucket", endpoint=moto_endpoint)
    for uri in ("s3://no-such-bucket", "s3://no-such-bucket/run/model.safetensors"):
        with pytest.raises(FileNotFoundError, match=r"\bbucket .*not exist"):
            tensorkeep.load(uri)
    with pytest.raises(FileNotFoundError, match=r"path.*not exist"):
        tensorkeep.load(s3_root)


@pytest.mark.parametrize("failure", [PermissionError, OSError])
@pytest.mark.parametrize(
    "files",
    [sharded(STATE), {"other.safetensors": SAFETENSORS}, {"pytorch_model.bin": npz(STATE)}],
    ids=["sharded", "listed", "zip"],
)
def test_a_failure_at_any_point_is_reported_as_it_is(memory_root, files, failure):
    write_tree(memory_root, files)
    faults, slots = Faults(), ("stat", "list", "read", "read_many")
    uri = faults.mount(memory_root, cache={"block_size": 0})
    tensorkeep.load(uri)
    for nth in range(1, 1 + sum(call.slot in slots for call in faults.calls)):
        faults.reset()
        faults.before(failure("Injected"), slot=slots, nth=nth)
        try:
            assert_same(tensorkeep.load(uri), STATE)
            assert failure is PermissionError, "Only a name beside the folder may be denied"
        except failure as error:
            assert type(error) is failure and "Injected" in str(error)


def test_a_server_that_denies_or_invents_every_other_name():
    with WebServer() as server:
        server.files = {"/a.npz": npz(STATE)}
        server.faults = [403]
        assert_same(tensorkeep.load(f"{server.url}/a.npz"), STATE)
        server.files["/a.npz/tensorkeep.manifest"] = b"<html>Welcome</html>"
        assert_same(tensorkeep.load(f"{server.url}/a.npz"), STATE)


@pytest.mark.parametrize("name", ["last.ckpt", "model.safetensors"])
def test_opening_our_own_takes_one_stat_and_one_read(memory_root, name):
    tensorkeep.save(f"{memory_root}/{name}", STATE)
    faults = Faults()
    tensorkeep.open_checkpoint(faults.mount(f"{memory_root}/{name}")).close()
    requests = [call.slot for call in faults.calls if call.slot in ("stat", "list", "read")]
    assert requests == ["stat", "read"]


def test_a_format_is_imported_only_for_its_files(tmp_path):
    tensorkeep.save(tmp_path / "ours", STATE)
    fs.write_bytes(tmp_path / "a.npz", npz(STATE))
    script = """if True:
        import sys, tensorkeep
        tensorkeep.load("ours")
        assert "fastcrc" not in sys.modules
        tensorkeep.load("a.npz")
        assert "fastcrc" in sys.modules and not {"torch", "tensorflow"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
