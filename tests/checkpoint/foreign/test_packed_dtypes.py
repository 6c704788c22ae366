"""Dtypes that NumPy lacks, in our own format and in those of other tools."""

import io
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import tensorkeep
from tensorkeep import filesystem as fs
from tests.support.internals import Staged
from tests.support.trees import assert_same, shards_in

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

BYTES = torch.arange(0, 240, 5, dtype=torch.uint8).view(3, 16)
F4 = BYTES.view(torch.float4_e2m1fn_x2)
ALL = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "torch.q" not in str(d)}
STATE = {str(dtype): BYTES.view(dtype) for dtype in sorted(ALL - {torch.bool}, key=str)}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


def file_of(*entries):
    header, end = {}, 0
    for name, dtype, shape, size in entries:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(range(end))


@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_every_dtype_of_torch_saves_loads_and_loads_in_place(memory_root, name):
    tensorkeep.save(uri := f"{memory_root}/{name}", STATE)
    assert_same_bits(tensorkeep.load(uri), STATE)
    assert_same_bits(tensorkeep.load(uri, device="cpu"), STATE)
    targets = {key: torch.zeros_like(BYTES).view(tensor.dtype) for key, tensor in STATE.items()}
    tensorkeep.load(uri, into=dict(targets))
    assert_same_bits(targets, STATE)
    for file in shards_in(uri) if name == "folder" else [uri]:
        assert safetensors.deserialize(fs.read_bytes(file))
    tensorkeep.save(uri, tensorkeep.load(uri, framework="numpy"))
    assert_same_bits(tensorkeep.load(uri, framework="torch"), STATE)


@pytest.mark.parametrize("dtype", [torch.uint4, torch.int3, torch.float4_e2m1fn_x2])
def test_views_and_tensors_that_are_staged_as_on_a_device(memory_root, dtype):
    tensorkeep.save(memory_root, [BYTES.view(dtype).T, BYTES.view(dtype)[1, 1]])
    transposed, scalar = tensorkeep.load(memory_root)
    assert torch.equal(transposed.view(torch.uint8), BYTES.T)
    assert scalar.view(torch.uint8) == BYTES[1, 1]
    target = torch.zeros_like(BYTES)
    Staged(target.view(dtype))[:, :] = Staged(BYTES.view(dtype))[:, :]
    assert torch.equal(target, BYTES)


def test_they_are_read_from_torch_files(memory_root):
    names = ("float4_e2m1fn_x2", "complex32", "bits8", "bits16", "bits4x2")
    state = {name: STATE[f"torch.{name}"].clone() for name in names}
    torch.save(state, file := io.BytesIO())
    fs.write_bytes(memory_root, file.getvalue())
    assert_same_bits(tensorkeep.load(memory_root, framework="torch"), state)


def test_f4_goes_both_ways_between_us_and_the_safetensors_library(tmp_path):
    state = {"w": F4, "norm": torch.ones(3)}
    safetensors.torch.save_file(state, theirs := tmp_path / "theirs.safetensors")
    assert_same_bits(tensorkeep.load(theirs, framework="torch"), state)
    with tensorkeep.open_checkpoint(theirs) as checkpoint:
        assert checkpoint["w"][1:, 2:5].view("u1").tolist() == BYTES[1:, 2:5].tolist()
    tensorkeep.save(ours := tmp_path / "ours.safetensors", state)
    assert_same_bits(safetensors.torch.load_file(ours), state)
    tensorkeep.save(tmp_path / "export", state, format="huggingface")
    assert_same_bits(safetensors.torch.load_file(*shards_in(tmp_path / "export")), state)


def test_f6_is_written_as_it_was_read(memory_root):
    data = file_of(("a", "F6_E2M3", [2, 8], 12), ("b", "F6_E3M2", [4], 3))
    fs.write_bytes(uri := f"{memory_root}/m.safetensors", data)
    tensorkeep.save(f"{memory_root}/ours", tensorkeep.load(uri))
    tensorkeep.save(uri, tensorkeep.load(f"{memory_root}/ours"))
    assert dict(safetensors.deserialize(fs.read_bytes(uri))) == dict(safetensors.deserialize(data))


@pytest.mark.parametrize(
    ("dtype", "shape", "cause"),
    [("F4", [2, 3], "whole bytes"), ("Q8", [3], "unknown dtype"), ("U8", [3] + [1] * 64, "axes")],
)
def test_a_tensor_that_no_array_can_hold_blocks_only_itself(memory_root, dtype, shape, cause):
    fs.write_bytes(memory_root, file_of(("odd", dtype, shape, 3), ("w", "U8", [2], 2)))
    with pytest.raises(ValueError, match=f"'odd'.*{cause}"):
        tensorkeep.load(memory_root)
    with tensorkeep.open_checkpoint(memory_root) as checkpoint:
        assert checkpoint["w"].read().tolist() == [3, 4]
        with pytest.raises(ValueError, match=cause):
            checkpoint["odd"].read()


def test_packed_bits_are_never_cast(memory_root):
    tensorkeep.save(memory_root, {"w": F4})
    assert_same_bits(tensorkeep.load(memory_root, dtype="float32"), {"w": F4})
    for dtype in (torch.float32, torch.uint8, torch.bits8):
        with pytest.raises(ValueError, match="float4_e2m1fn_x2"):
            tensorkeep.load(memory_root, into={"w": torch.empty(F4.shape, dtype=dtype)})


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn", "int1", "complex32"])
def test_the_narrow_dtypes_of_ml_dtypes_load_in_place(memory_root, name):
    array = np.array([0, 1, 3, 0]).astype(getattr(ml_dtypes, name))
    tensorkeep.save(memory_root, array)
    tensorkeep.load(memory_root, into=(target := np.zeros_like(array)))
    assert_same(target, array)
