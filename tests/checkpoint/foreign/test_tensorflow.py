"""Bundles that TensorFlow writes during the test, compared with what its own reader gives."""

import struct
from urllib.parse import quote

import ml_dtypes
import numpy as np
import pytest

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tests.fuzz.theirs import bundle_table, snappy
from tests.support.formats import (
    LFS_POINTER,
    assert_reads_boxes,
    in_small_requests,
    mutations,
    numbered,
    outcomes,
)
from tests.support.internals import CRC32C, bundle_index, check_files, locate, open_source
from tests.support.stores import read_tree, write_tree
from tests.support.trees import assert_same, flip_bit
from tests.support.web import WebServer

pytestmark = pytest.mark.interop

DTYPES = [
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn, ml_dtypes.int4),
]
MATRIX = numbered(300, 7)
WORDS = np.array([[b"", b"a\0b"], [b"\xff" * 200, "größe".encode()]], object)
SMALL = {"p": MATRIX, "w": numbered(5), "words": WORDS}


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def save(tf, prefix, names, tensors, slices=None):
    slices = slices or [""] * len(names)
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=tensors
    )
    return str(prefix)


def read_by(tf, uri):
    reader = tf.train.load_checkpoint(str(uri))
    values = {key: reader.get_tensor(key) for key in sorted(reader.get_variable_to_shape_map())}
    return {k: np.array(v, object if isinstance(v, bytes) else None) for k, v in values.items()}


@pytest.fixture(scope="module")
def small_files(tf, tmp_path_factory):
    """Two shards, with one variable sliced across both, and strings."""
    folder = tmp_path_factory.mktemp("bundle")
    first = ["p", "w"], [MATRIX[:100], SMALL["w"]], ["300 7 0,100:-", ""]
    second = ["p", "words"], [MATRIX[100:], tf.constant(WORDS)], ["300 7 100,200:-", ""]
    parts = [save(tf, folder / "temp" / "a", *first), save(tf, folder / "temp" / "b", *second)]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(folder / "m"))
    assert_same(read_by(tf, folder / "m"), SMALL)
    return read_tree(folder)


@pytest.fixture
def small(small_files, memory_root):
    write_tree(memory_root, small_files)
    return f"{memory_root}/m"


def test_every_dtype_and_an_index_of_many_blocks(tf, tmp_path):
    arrays = {np.dtype(dtype).name: numbered(2, 3, dtype=dtype) for dtype in DTYPES}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2)), "größe": numbered(1)}
    arrays |= {f"{n}/{'x' * 200}": numbered(n % 3) for n in range(1500)}
    prefix = save(tf, tmp_path / "m", list(arrays), list(map(tf.constant, arrays.values())))
    assert fs.stat(f"{prefix}.index").size > 256 << 10
    assert_same(tensorkeep.load(prefix), dict(sorted(arrays.items())))


def test_shards_slices_and_strings_by_any_name(small_files, root):
    write_tree(root, small_files)
    for name in ("m", "m.index", "m.data-00001-of-00002", ""):
        assert_same(tensorkeep.load(f"{root}/{name}"), SMALL)
    assert_same(tensorkeep.load(in_small_requests(f"{root}/m")), SMALL)


def test_boxes(small):
    assert_reads_boxes(small, "p", MATRIX)
    with tensorkeep.open_checkpoint(small) as ckpt:
        assert_same(ckpt["words"][1], WORDS[1])


def test_slices_of_columns_and_of_strings(tf, tmp_path):
    tensors = [MATRIX[:, :2], MATRIX[:, 2:], tf.constant(WORDS[:1]), tf.constant(WORDS[1:])]
    slices = ["300 7 -:0,2", "300 7 -:2,5", "2 2 0,1:-", "2 2 1,1:-"]
    prefix = save(tf, tmp_path / "m", ["p", "p", "words", "words"], tensors, slices)
    assert_same(tensorkeep.load(prefix), {"p": MATRIX, "words": WORDS})
    prefix = save(tf, tmp_path / "holed", ["p"], tensors[:1], slices[:1])
    with pytest.raises(CorruptCheckpointError, match="leave a hole"):
        tensorkeep.load(prefix)


def test_a_managers_folder_that_moved_and_a_saved_model(tf, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(MATRIX)
    checkpoint = tf.train.Checkpoint(model=module)
    manager = tf.train.CheckpointManager(checkpoint, tmp_path / "a", 2, checkpoint_name="größe")
    manager.save()
    module.w.assign(-MATRIX)
    expected = read_by(tf, manager.save())
    assert_same(expected["model/w/.ATTRIBUTES/VARIABLE_VALUE"], -MATRIX)
    (tmp_path / "a").rename(tmp_path / "b")
    assert_same(tensorkeep.load(tmp_path / "b"), expected)
    with WebServer() as server:
        files = read_tree(tmp_path / "b").items()
        server.files = {f"/run/{quote(name)}": data for name, data in files}
        assert_same(tensorkeep.load(f"{server.url}/run"), expected)
    tf.saved_model.save(module, tmp_path / "saved")
    expected = read_by(tf, tmp_path / "saved" / "variables" / "variables")
    assert_same(tensorkeep.load(tmp_path / "saved"), expected)


def test_an_iterator_does_not_keep_the_variables_from_loading(tf, tmp_path):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(MATRIX), it=iter(tf.data.Dataset.range(3)))
    prefix = checkpoint.write(str(tmp_path / "m"))
    with pytest.raises(ValueError, match=r"ITERATOR_STATE.*only TensorFlow.*select="):
        tensorkeep.load(prefix)
    loaded = tensorkeep.load(prefix, select="*/VARIABLE_VALUE")
    assert_same(loaded, {"w/.ATTRIBUTES/VARIABLE_VALUE": MATRIX})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "path", ["m", "./m", "/home/them/run/m", r"C:\\Users\\them\\m", "gs://theirs/m", "../old/m"]
)
def test_checkpoint_files_from_other_machines(small, memory_root, encoding, path):
    text = f'all_model_checkpoint_paths: "other"\r\nmodel_checkpoint_path : "{path}"\r\n'
    write_tree(memory_root, {"checkpoint": text.encode(encoding), "other.index": b""})
    assert_same(tensorkeep.load(memory_root), SMALL)


def test_what_is_missing_is_named(small, memory_root):
    shard = f"{small}.data-00000-of-00002"
    for data, cause in [(fs.read_bytes(shard)[:99], "interrupted"), (LFS_POINTER, "Git LFS")]:
        fs.write_bytes(shard, data)
        with pytest.raises(CorruptCheckpointError, match=f"00000-of-00002.*{cause}"):
            tensorkeep.load(small)
    fs.remove(shard)
    with pytest.raises(CorruptCheckpointError, match="missing, affecting 'p', 'w'"):
        tensorkeep.load(small)
    assert_same(tensorkeep.load(small, select="words"), {"words": WORDS})
    fs.write_bytes(f"{memory_root}/checkpoint", b'model_checkpoint_path: "gone"')
    with pytest.raises(CorruptCheckpointError, match=r"'gone.index' is missing"):
        tensorkeep.load(memory_root)


def test_a_missing_shard_shows_without_reading(small, memory_root):
    fs.remove(shard := min(fs.glob(f"{memory_root}/*.data-*")))
    with open_source(locate(small)) as source:
        check_files(source, range(len(source.specs)), (errors := []).append)
    assert [(error.uri, error.problem) for error in errors] == [(shard, "it is missing")]


def test_a_flipped_bit_in_the_data_names_its_tensor(small):
    shard = f"{small}.data-00001-of-00002"
    for at, name in [(0, "p"), (5599, "p"), *((at, "words") for at in [*range(5600, 5612), -1])]:
        flip_bit(shard, at)
        with pytest.raises(CorruptCheckpointError) as caught:
            tensorkeep.load(small)
        assert (caught.value.uri, caught.value.tensors) == (shard, (name,))
        flip_bit(shard, at)


def test_no_change_to_the_index_gives_wrong_values(small, small_files):
    for loaded in outcomes(small, f"{small}.index", mutations(small_files["m.index"], 1000)):
        assert_same(loaded, SMALL)


def test_any_entries_load_or_raise_a_documented_error(small, small_files):
    """The first block is changed and given a matching checksum, so that its parser sees it."""
    index = small_files["m.index"]
    size = bundle_index.varint(index, len(index) - 48)[0] - 5

    def checksummed(block):
        block = block.ljust(size, b"\0")[:size] + b"\0"
        crc = CRC32C.of(block)
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % (1 << 32)
        return block + struct.pack("<I", masked) + index[size + 5 :]

    assert checksummed(index[:size]) == index
    assert list(outcomes(small, f"{small}.index", map(checksummed, mutations(index[:size], 4000))))


def test_an_index_compressed_with_snappy(tf, small_files, tmp_path):
    rows = [(0, *entry) for entry in bundle_index._table(small_files["m.index"]).items()]
    write_tree(tmp_path, small_files | {"m.index": bundle_table(rows, snappy, method=1)})
    assert_same(read_by(tf, tmp_path / "m"), SMALL)
    assert_same(tensorkeep.load(tmp_path / "m"), SMALL)
