import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tests.support.internals import header, single_file
from tests.support.trees import assert_same, shards_in

FLAT = {
    "odd": np.arange(3, dtype=np.uint8),
    "w": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "half": np.ones(2, ml_dtypes.bfloat16),
    "flag": np.array(True),
    "none": np.empty((0, 2), np.int64),
}
CONTIGUOUS = {name: array.copy() for name, array in sorted(FLAT.items())}


def their_reading(path):
    return dict(sorted(safetensors.numpy.load_file(path).items()))


def test_the_library_reads_our_file_with_every_tied_name(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorkeep.save(path, FLAT | {"x": FLAT["w"]}, metadata={"author": "é", "loss": 0.5})
    assert_same(their_reading(path), CONTIGUOUS | {"x": FLAT["w"]})
    with safe_open(path, "np") as file:
        assert file.metadata()["author"] == "é"
    with tensorkeep.open_checkpoint(path) as checkpoint:
        assert checkpoint.metadata == {"author": "é", "loss": 0.5}
    loaded = tensorkeep.load(path)
    assert loaded["x"] is loaded["w"]


def test_the_library_reads_our_shards(tmp_path):
    dates = np.array(["2020-01-01"], "M8[D]")
    tensorkeep.save(tmp_path, FLAT | {"z": {"dates": dates}})
    [shard] = shards_in(tmp_path)
    assert_same(their_reading(shard), CONTIGUOUS | {"z/dates": dates.view(np.uint8)})


def test_we_read_the_librarys_file_from_any_scheme(root):
    uri = f"{root}/model.safetensors"
    fs.write_bytes(uri, safetensors.numpy.save(CONTIGUOUS, {"format": "np"}))
    assert_same(dict(sorted(tensorkeep.load(uri).items())), CONTIGUOUS)
    with tensorkeep.open_checkpoint(uri) as checkpoint:
        assert checkpoint.metadata == {"format": "np"}
        assert_same(checkpoint["w"][1:, ::2], FLAT["w"][1:, ::2])


def test_checksums_that_another_tool_copied_along_are_not_believed(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorkeep.save(path, {"w": np.zeros(3)})
    with safe_open(path, "np") as file:
        stale = file.metadata()
    safetensors.numpy.save_file({"w": np.ones(3)}, path, stale)
    assert_same(tensorkeep.load(path), {"w": np.ones(3)})


def test_format_overrides_the_name(memory_root):
    tensorkeep.save(f"{memory_root}/weights", FLAT, format="safetensors")
    tensorkeep.save(f"{memory_root}/a.safetensors", FLAT, format="tensorkeep")
    assert not fs.isdir(f"{memory_root}/weights")
    assert fs.isdir(f"{memory_root}/a.safetensors")
    for name in ("weights", "a.safetensors"):
        assert_same(tensorkeep.load(f"{memory_root}/{name}"), FLAT)
    with pytest.raises(ValueError, match="no format 'pickle'"):
        tensorkeep.save(memory_root, FLAT, format="pickle")


def entry(shape, begin, end, dtype="U8"):
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": [begin, end]})


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        (f'"w":{entry([1 << 40], 0, 1 << 40)}', "lacks .* 'w'"),
        (f'"w":{entry([1 << 40], 0, 4)}', "size.*'w'.*shape"),
        (f'"w":{entry([-2, -2], 0, 4)}', "'w' is impossible"),
        (f'"w":{entry([2], 0, 2)}', "2 stray bytes"),
        (f'"w":{entry([2], 2, 4)}', "follows a gap"),
        (f'"w":{entry([4], 0, 4)},"x":{entry([2], 2, 4)}', "'x' overlaps"),
        (f'"w":{entry([2, 2], 0, 4)},"w":{entry([4], 0, 4)}', "twice"),
        (f'"w":{{}},"w":{entry([4], 0, 4)}', "'w' twice"),
        (f'"w":0,"\\u003a":{entry([0], 0, 0)},"w":{entry([4], 0, 4)}', "'w' twice"),
        (f'"__metadata__":{{}},"__metadata__":{{}},"w":{entry([4], 0, 4)}', "twice"),
        ('"w":' + "[" * 100_000, "header.*valid"),
    ],
    ids=lambda value: value[:24],
)
def test_a_header_that_does_not_describe_its_file(memory_root, members, problem):
    text, uri = f"{{{members}}}".encode(), f"{memory_root}/model.safetensors"
    fs.write_bytes(uri, len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(CorruptCheckpointError, match=problem):
        tensorkeep.load(uri)


def test_a_header_past_the_limit_is_not_read(tmp_path):
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write((1 << 30).to_bytes(8, "little") + b"{")
        file.truncate(2 << 30)
    with pytest.raises(CorruptCheckpointError, match="the limit is 100,000,000"):
        tensorkeep.load(tmp_path / "model.safetensors")


def test_our_file_of_another_size_names_what_it_lacks(memory_root):
    tensorkeep.save(uri := f"{memory_root}/m.safetensors", {"a": np.ones(3), "z": np.ones(1)})
    data = fs.read_bytes(uri)
    fs.write_bytes(uri, data[:-1])
    with pytest.raises(CorruptCheckpointError, match="lacks its last 1 bytes") as caught:
        tensorkeep.open_checkpoint(uri)
    assert caught.value.tensors == ("z",)
    fs.write_bytes(uri, data + b"x")
    with pytest.raises(CorruptCheckpointError, match="1 stray bytes"):
        tensorkeep.open_checkpoint(uri)


def test_strings_cut_down_to_their_lengths_are_not_taken_for_whole(memory_root):
    state = {"s": np.array(["ab", "c"], object), "a": np.ones(3, "u1")}
    tensorkeep.save(uri := f"{memory_root}/m.safetensors", state)
    fs.write_bytes(uri, fs.read_bytes(uri)[:-3])
    with pytest.raises(CorruptCheckpointError, match="lacks its last 3 bytes"):
        tensorkeep.open_checkpoint(uri)


def test_a_later_version_is_not_damage_whatever_its_table_holds(memory_root, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(single_file, "VERSION", 2)
        later.setitem(header.CODES, "float64", "F128")
        tensorkeep.save(uri := f"{memory_root}/m.safetensors", {"a": np.ones(3)})
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        tensorkeep.load(uri)
