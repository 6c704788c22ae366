"""Small files that ask for a great deal are refused before anything is allocated for them."""

import io
import json
import pickle
import resource
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tests.fuzz.theirs import bundle_table
from tests.support.formats import npz, numbered, rezipped, with_pickle
from tests.support.internals import limits
from tests.support.internals import opening as guards
from tests.support.stores import write_tree
from tests.support.trees import assert_same

INDEX = "model.safetensors.index.json"
MIB = 1 << 20


def saved(state, **options):
    torch.save(state, file := io.BytesIO(), **options)
    return file.getvalue()


def expanded(count, size=1 << 30):
    return {f"w{n}": torch.ones(1, dtype=torch.uint8).expand(size) for n in range(count)}


def views():
    storage = torch.zeros(8 * MIB, dtype=torch.uint8)
    return rezipped(saved([storage[n:] for n in range(200)]), zipfile.ZIP_DEFLATED)


def doubled(value, times):
    for _ in range(times):
        value = (value, value)
    return value


def pickled(instructions, compression=zipfile.ZIP_STORED):
    return with_pickle(saved({}), b"\x80\x02" + instructions + b".", compression)


@pytest.fixture
def peak():
    """A function that gives the most memory that has been in use since its last call."""

    def since_last_call():
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        return size

    tracemalloc.start()
    yield since_last_call
    tracemalloc.stop()


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved(expanded(50)),
        lambda: saved(expanded(50), _use_new_zipfile_serialization=False),
        views,
        lambda: saved(["x" * 20_000] * 5000),
        lambda: saved([bytearray(20_000)] * 5000),
        lambda: saved(doubled(0.5, 40)),
        lambda: pickled(b"})" + b"2\x86" * 60 + b"Ns"),  # A key that takes 2**60 steps to hash.
        lambda: pickled(b"N" + b"20" * (8 * MIB), zipfile.ZIP_DEFLATED),
    ],
    ids=["strides", "old strides", "views", "text", "bytes", "nesting", "key", "deflated"],
)
def test_a_torch_file_that_asks_for_too_much(memory_root, make, request):
    fs.write_bytes(memory_root, data := make())
    assert len(data) < 60_000
    peak = request.getfixturevalue("peak")
    with pytest.raises(ValueError, match="limit"):
        tensorkeep.load(memory_root)
    assert peak() < 16 * MIB


def test_a_compressed_pickle_of_too_many_instructions(memory_root):
    fs.write_bytes(memory_root, pickled(b"N" * MIB, zipfile.ZIP_DEFLATED))
    with pytest.raises(ValueError, match="instructions, the limit"):
        tensorkeep.load(memory_root)


def test_numbers_in_a_pickle_allocate_nothing(memory_root, peak):
    fs.write_bytes(memory_root, pickled(b"K\x07r\xff\xff\xff\x7f"))  # A place in the memo.
    assert tensorkeep.load(memory_root) == 7
    fs.write_bytes(memory_root, pickled(b"c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R"))
    with pytest.raises(ValueError, match="cannot be loaded"):
        tensorkeep.load(memory_root)
    start = pickle.dumps(0x1950A86A20F9469CFC6C, 2)
    fs.write_bytes(memory_root, start + pickle.BINBYTES8 + (1 << 40).to_bytes(8, "little"))
    with pytest.raises(CorruptCheckpointError, match="ends too soon"):
        tensorkeep.load(memory_root)
    assert peak() < 16 * MIB


def test_ties_repeats_and_modest_expansion_load(memory_root):
    weight, config = torch.zeros(MIB), {"name": "x" * 100, "sizes": [1, 2, 3]}
    state = {"tied": [weight] * 1000, "config": [config] * 1000} | expanded(2, 16 * MIB)
    fs.write_bytes(memory_root, saved(state))
    loaded = tensorkeep.load(memory_root)
    assert len(set(map(id, loaded["tied"]))) == 1 and loaded["config"] == state["config"]
    assert loaded["w1"].sum() == 16 * MIB


def test_the_columns_of_a_matrix_take_its_memory_once(memory_root, request):
    matrix = numbered(1000, 200)
    fs.write_bytes(memory_root, saved(list(torch.from_numpy(matrix).T)))
    peak = request.getfixturevalue("peak")
    assert_same(tensorkeep.load(memory_root), list(matrix.T))
    assert peak() < 8 * matrix.nbytes


def test_the_limit_is_on_the_sum_over_a_folder(memory_root, peak):
    homes = {name: f"{name}.bin" for name in expanded(3)}
    files = {homes[name]: saved({name: tensor}) for name, tensor in expanded(3).items()}
    write_tree(memory_root, files | {INDEX: json.dumps({"weight_map": homes}).encode()})
    with pytest.raises(ValueError, match=r"3,221,225,472.*limit"):
        tensorkeep.load(memory_root)
    assert peak() < 16 * MIB


def test_a_shard_that_is_linked_under_many_names(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 20)
    safetensors.numpy.save_file({f"w{n}": numbered(1) for n in range(8)}, tmp_path / "blob")
    for n in range(8):
        (tmp_path / f"w{n}").symlink_to("blob")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {f"w{n}": f"w{n}" for n in range(8)}}))
    with pytest.raises(ValueError, match="more than 20 tensors"):
        tensorkeep.load(tmp_path)


def test_an_index_of_too_many_shards(memory_root):
    index = json.dumps({"weight_map": {str(n): str(n) for n in range(20_001)}})
    write_tree(memory_root, {INDEX: index.encode()})
    with pytest.raises(ValueError, match="20,001 shards"):
        tensorkeep.load(memory_root)


def test_compressed_arrays_count_together(memory_root, monkeypatch):
    monkeypatch.setattr(guards, "_SPARE_BYTES", MIB)
    monkeypatch.setattr(guards, "_memory_size", lambda: 2 * MIB)
    arrays = {name: np.zeros(MIB, "u1") for name in "abc"}
    fs.write_bytes(memory_root, npz(arrays, compressed=True))
    with pytest.raises(ValueError, match=r"and 2 more.*select="):
        tensorkeep.load(memory_root)
    assert_same(tensorkeep.load(memory_root, select="b"), {"b": arrays["b"]})
    mask = {"mask": np.random.default_rng(0).random(4 * MIB) < 0.01}
    fs.write_bytes(memory_root, npz(mask, compressed=True))
    assert_same(tensorkeep.load(memory_root), mask)


def test_zeros_load_however_well_they_compress_if_memory_allows(memory_root, monkeypatch):
    monkeypatch.setattr(guards, "_SPARE_BYTES", MIB)
    arrays = {"mask": np.zeros(8 * MIB, bool)}
    fs.write_bytes(memory_root, npz(arrays, compressed=True))
    assert_same(tensorkeep.load(memory_root), arrays)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (15 * MIB, -1))
    with pytest.raises(ValueError, match="memory is 7,864,320"):
        tensorkeep.load(memory_root)


def test_a_grid_that_repeats_one_row(memory_root):
    fs.write_bytes(memory_root, saved(grid := [[0.0] * 1000] * 1000))
    assert tensorkeep.load(memory_root) == grid


def test_a_snappy_block_that_claims_gigabytes(memory_root, peak):
    table = bundle_table([], lambda block: b"\xff\xff\xff\xff\x0f" + block, method=1)
    write_tree(memory_root, {"m.index": table})
    with pytest.raises(ValueError, match="asks for 4,294,967,295"):
        tensorkeep.load(f"{memory_root}/m")
    assert peak() < 16 * MIB


def test_a_small_view_that_spans_a_large_compressed_storage(memory_root, monkeypatch):
    monkeypatch.setattr(guards, "_SPARE_BYTES", MIB)
    monkeypatch.setattr(guards, "_memory_size", lambda: 2 * MIB)
    state = {"ends": torch.zeros(MIB + 1)[::MIB]}
    fs.write_bytes(memory_root, rezipped(saved(state), zipfile.ZIP_DEFLATED))
    with pytest.raises(ValueError, match=r"'ends'.*limit"):
        tensorkeep.load(memory_root)
    with tensorkeep.open_checkpoint(memory_root) as file, pytest.raises(ValueError, match="limit"):
        file["ends"][0]


def test_a_single_file_of_one_value_many_times_is_refused_before_it_is_encoded(memory_root, peak):
    with pytest.raises(ValueError, match="limit"):
        tensorkeep.save(f"{memory_root}/m.safetensors", ["x" * MIB] * 200)
    assert peak() < 16 * MIB
