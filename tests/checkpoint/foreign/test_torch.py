import argparse
import io
import json
import subprocess
import sys
import zipfile
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tests.support.formats import (
    assert_reads_boxes,
    in_small_requests,
    mutations,
    numbered,
    outcomes,
    rezipped,
    with_pickle,
)
from tests.support.internals import Faults
from tests.support.stores import write_tree
from tests.support.trees import assert_same, flip_bit

BASE = torch.from_numpy(numbered(6, 5, 4, 7))
VIEWS = {
    "whole": BASE,
    "rows": BASE[2:5],
    "permuted": BASE.permute(2, 0, 3, 1),
    "channels_last": BASE.contiguous(memory_format=torch.channels_last),
    "stepped": BASE[::2, :, 1:, ::3],
    "expanded": torch.arange(5).expand(3, 5),
    "column": BASE[:, 1:2, 0, 0],
    "scalar": BASE[1, 1, 1, 1],
    "empty": BASE[:0],
    "mask": BASE > 9,
    "complex": BASE[0].to(torch.complex64),
}
EXPECTED = {name: tensor.numpy() for name, tensor in VIEWS.items()}


def saved(state, **options):
    torch.save(state, file := io.BytesIO(), **options)
    return file.getvalue()


def saved_the_old_way(state):
    return saved(state, _use_new_zipfile_serialization=False)


def repacked(state):
    return rezipped(saved(state), zipfile.ZIP_DEFLATED)


any_container = pytest.mark.parametrize("write", [saved, saved_the_old_way, repacked])


@any_container
def test_views_load_as_numpy(root, write):
    fs.write_bytes(uri := f"{root}/model.pt", write(VIEWS))
    assert_same(tensorkeep.load(uri), EXPECTED)


@any_container
def test_boxes(memory_root, write):
    fs.write_bytes(memory_root, write(VIEWS))
    assert_same(tensorkeep.load(in_small_requests(memory_root)), EXPECTED)
    for name in ("whole", "rows", "permuted", "channels_last", "stepped", "expanded"):
        assert_reads_boxes(memory_root, name, EXPECTED[name])


@any_container
def test_nesting_ties_and_narrow_floats(memory_root, write):
    weight = torch.nn.Parameter(torch.arange(4.0).bfloat16())
    model = OrderedDict(embed=weight, head=weight.detach())
    state = {"model": model, "state": {0: [torch.ones(1)]}, "betas": (0.9, None), "step": 3}
    fs.write_bytes(memory_root, write(state))
    loaded = tensorkeep.load(memory_root)
    values = numbered(4, dtype=ml_dtypes.bfloat16)
    plain = {"model": OrderedDict(embed=values, head=values), "state": {0: [np.ones(1, "f4")]}}
    assert_same(loaded, state | plain)
    assert loaded["model"]["embed"] is loaded["model"]["head"]


def test_dtypes_of_later_releases_and_lazy_conjugates(memory_root):
    fs.write_bytes(
        memory_root,
        saved([torch.arange(3.0).to(torch.float8_e5m2), torch.ones(1).to(torch.uint16)]),
    )
    expected = [numbered(3, dtype=ml_dtypes.float8_e5m2), np.ones(1, "u2")]
    assert_same(tensorkeep.load(memory_root), expected)
    fs.write_bytes(memory_root, saved(torch.tensor([1 + 2j]).conj()))
    assert_same(tensorkeep.load(memory_root), np.array([1 - 2j], "c8"))
    fs.write_bytes(memory_root, saved(torch.tensor([1 + 2j, 3j]).conj().imag))
    assert_same(tensorkeep.load(memory_root), np.array([-2, -3], "f4"))


def test_a_file_from_a_big_endian_machine(memory_root):
    edits = {"byteorder": b"big", "0": numbered(3, dtype=">f4").tobytes()}
    data = rezipped(saved(torch.zeros(3)), edit=lambda n, old: edits.get(n.split("/")[-1], old))
    fs.write_bytes(memory_root, data)
    assert_same(tensorkeep.load(memory_root), torch.load(io.BytesIO(data)).numpy())


def test_opening_reads_no_tensor_and_loading_one_reads_no_other(memory_root):
    fs.write_bytes(memory_root, saved({"large": torch.zeros(1 << 20), "small": torch.ones(9)}))
    faults, sizes = Faults(), []
    faults.after(lambda call: sizes.append(call.result), slot=("read", "read_many"))
    loaded = tensorkeep.load(faults.mount(memory_root, cache={"block_size": 0}), select="small")
    assert_same(loaded, {"small": np.ones(9, "f4")})
    assert sum(sizes) < 200_000


def test_crcs_are_verified_unless_torch_left_them_out(memory_root):
    state = {"w": torch.zeros(10_000)}
    fs.write_bytes(memory_root, saved(state))
    flip_bit(memory_root, 20_000)
    with pytest.raises(CorruptCheckpointError, match=r"checksum.*'w'"):
        tensorkeep.load(memory_root)
    torch.serialization.set_crc32_options(False)
    try:
        fs.write_bytes(memory_root, saved(state))
    finally:
        torch.serialization.set_crc32_options(True)
    assert not tensorkeep.load(memory_root)["w"].any()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@any_container
def test_no_code_runs(memory_root, tmp_path, monkeypatch, write):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for value, name in [
        (Touch(str(tmp_path / "ran")), "open"),
        (argparse.Namespace(), "Namespace"),
    ]:
        fs.write_bytes(memory_root, write({"w": torch.ones(1), "extra": value}))
        with pytest.raises(ValueError, match=rf"{name}'.*\brun\b.*code"):
            tensorkeep.load(memory_root)
    assert not (tmp_path / "ran").exists()


def numpy_values():
    return {
        "best": np.float64(0.5),
        "flag": np.True_,
        "name": np.str_("é"),
        "when": np.datetime64("2020-01-02", "D"),
        "rng": np.random.RandomState(0).get_state(),
        "fortran": np.asfortranarray(numbered(3, 4)),
        "permuted": numbered(2, 3, 4).transpose(1, 2, 0),
        "text": np.array(["ab", "c"]),
        "narrow": numbered(3, dtype=ml_dtypes.bfloat16),
        "steps": numbered(2, dtype="m8[10ms]"),
        "empty": np.zeros((0, 2)),
        "lone": np.array(7),
        "dtype": np.dtype("f2"),
    }


PLAIN = {
    "numbers": [1, -300, 1 << 70, 0.5, 1j, True, None],
    "text": ["", "é\udcff", b"", b"\xff\0", bytearray(b"a"), bytearray()],
    "sets": [{1, 2}, set(), frozenset("a")],
    "counts": Counter({30: 1, 80: 2}),
    "keys": {(1, "a"): 1, None: 2, 0.5: 3, torch.int8: 4},
    "torch": [torch.Size([2, 3]), torch.bfloat16, torch.qint8, torch.device("cuda", 1)],
    "version": torch.__version__,
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_and_numpy_values_in_every_protocol(memory_root, protocol, is_zip):
    state = PLAIN | numpy_values()
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    fs.write_bytes(memory_root, saved(state | VIEWS, **options))
    assert_same(tensorkeep.load(memory_root), state | EXPECTED)


def test_numpy_arrays_are_sliced_tied_and_made_little_endian(memory_root):
    array = numbered(6, 5, dtype=">i4")
    fs.write_bytes(memory_root, saved({"a": array, "b": array}))
    loaded = tensorkeep.load(memory_root)
    assert_same(loaded["a"], array.astype("<i4"))
    assert loaded["a"] is loaded["b"]
    with tensorkeep.open_checkpoint(memory_root) as checkpoint:
        assert checkpoint["a"][2:4, 1].tolist() == [11, 16]


def test_a_pickle_of_python_2(memory_root):
    """Its text and its arrays' bytes are of one type, and some modules had other names."""
    pickled = (
        b"\x80\x02}(U\x02\xc3\xa9c__builtin__\nset\n]K\x01a\x85RU\x01x"
        b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\x02u2K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tbU\x02\xff\x01\x86Ru."
    )
    fs.write_bytes(memory_root, with_pickle(saved({}), pickled))
    assert_same(tensorkeep.load(memory_root), {"é": {1}, "x": np.uint16(511)})


def test_pytorch_is_not_needed(tmp_path):
    torch.save({"model": torch.nn.Linear(2, 2).state_dict(), "size": BASE.shape}, tmp_path / "a.pt")
    script = """if True:
        import sys, tensorkeep
        sys.modules["torch"] = None
        state = tensorkeep.load("a.pt")
        assert state["model"]["weight"].shape == (2, 2) and state["size"] == [6, 5, 4, 7]
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@any_container
def test_the_versions_of_modules_are_kept(memory_root, write):
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    fs.write_bytes(memory_root, write({"model": state}))
    loaded = tensorkeep.load(memory_root, framework="torch")["model"]
    assert loaded._metadata == state._metadata == {"": {"version": 1}, "0": {"version": 2}}


def contains_itself():
    (items := []).append(items)
    return items


def nested(depth):
    return [nested(depth - 1)] if depth else []


@any_container
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (lambda: {argparse.Namespace: 1}, "argparse.Namespace"),
        (lambda: {1, io.BytesIO}, "BytesIO"),
        (lambda: {torch.ones(1): 1}, "cannot be stored"),
        (lambda: np.array([{}], object), "objects"),
        (lambda: np.zeros(1, [("x", "f4")]), "records"),
        (lambda: np.ma.masked_array([1]), "numpy.ma"),
        (lambda: torch.ones(1).untyped_storage(), "storage"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.ones(1).expand(1 << 40), "stretches"),
        (contains_itself, "contains itself"),
        (lambda: nested(150), "nested deeper"),
    ],
)
def test_an_unreadable_value_blocks_only_itself(memory_root, write, make, cause):
    fs.write_bytes(memory_root, write({"model": {"w": torch.ones(2)}, "odd": make()}))
    with pytest.raises(ValueError, match=f"'odd.*{cause}"):
        tensorkeep.load(memory_root)
    expected = {"model": {"w": np.ones(2, "f4")}}
    assert_same(tensorkeep.load(memory_root, select="model"), expected)
    assert_same(tensorkeep.load(memory_root, exclude="odd"), expected)


def test_an_unreadable_key_blocks_only_its_entry(memory_root):
    fs.write_bytes(memory_root, saved({io.BytesIO: 1, "step": 2}))
    assert tensorkeep.load(memory_root, select="step") == {"step": 2}
    with pytest.raises(ValueError, match=r"its key.*BytesIO"):
        tensorkeep.load(memory_root)


def test_a_pickled_module_is_refused_by_its_class(memory_root):
    fs.write_bytes(memory_root, saved(torch.nn.Linear(1, 1)))
    with pytest.raises(ValueError, match=r"Linear.*state_dict"):
        tensorkeep.open_checkpoint(memory_root)


class Adapter:
    def __init__(self, weight):
        self.weight = weight


class Undescribed(Adapter):
    pass


@any_container
def test_an_allowed_builtin_is_known_by_its_name_in_python_2(memory_root, write):
    fs.write_bytes(memory_root, write(state := {"epochs": range(2, 9)}))
    with torch.serialization.safe_globals([range]):
        assert tensorkeep.load(memory_root) == state


@any_container
def test_classes_that_the_program_allows(memory_root, write):
    tensorkeep.register_codec(
        Adapter, name="tests.Adapter", encode=lambda a: a.weight.detach()[1:], decode=Adapter
    )
    state = {"args": argparse.Namespace(lr=np.float32(2)), "adapter": Adapter(BASE[2:4])}
    fs.write_bytes(memory_root, write(state | {"other": Undescribed(BASE)}))
    with torch.serialization.safe_globals([argparse.Namespace, Adapter, Undescribed]):
        loaded = tensorkeep.load(memory_root, exclude="other")
        with pytest.raises(ValueError, match=r"'other'.*register_codec"):
            tensorkeep.load(memory_root)
    assert loaded["args"] == state["args"]
    assert_same(loaded["adapter"].weight, BASE[3:4].numpy())


@any_container
def test_half_a_file(memory_root, write):
    data = write(VIEWS)
    fs.write_bytes(memory_root, data[: len(data) // 2])
    with pytest.raises(CorruptCheckpointError, match="interrupted download"):
        tensorkeep.load(memory_root)


@any_container
def test_a_denial_at_any_point_stays_a_denial(memory_root, write):
    fs.write_bytes(memory_root, write({"w": torch.ones(100_000)}))
    faults = Faults()
    uri = faults.mount(memory_root, cache={"block_size": 0})
    tensorkeep.load(uri)
    for nth in range(1, 1 + sum(call.slot == "read" for call in faults.calls)):
        faults.reset()
        faults.before(PermissionError("denied"), slot="read", nth=nth)
        with pytest.raises(PermissionError):
            tensorkeep.load(uri)


def test_a_hugging_face_folder_of_bin_files(memory_root):
    homes = {"rows": "pytorch_model-00001-of-00002.bin", "mask": "pytorch_model-00002-of-00002.bin"}
    files = {file: saved({name: VIEWS[name]}) for name, file in homes.items()}
    files["pytorch_model.bin.index.json"] = json.dumps({"weight_map": homes}).encode()
    write_tree(f"{memory_root}/sharded", files)
    write_tree(f"{memory_root}/single", {"pytorch_model.bin": saved(VIEWS)})
    assert_same(tensorkeep.load(f"{memory_root}/sharded"), {name: EXPECTED[name] for name in homes})
    assert_same(tensorkeep.load(f"{memory_root}/single"), EXPECTED)


def test_shards_may_hold_more_than_dense_tensors(memory_root):
    state = {"a": torch.ones(2), "sparse": torch.eye(2).to_sparse(), "_extra_state": {"n": 3}}
    homes = {name: f"{name}.bin" for name in state}
    files = {file: saved({name: state[name]}) for name, file in homes.items()}
    files["pytorch_model.bin.index.json"] = json.dumps({"weight_map": homes}).encode()
    write_tree(memory_root, files)
    torch.testing.assert_close(tensorkeep.load(memory_root, framework="torch"), state)


def test_no_change_to_an_archive_gives_wrong_values(memory_root):
    versions = mutations(saved({"a": torch.arange(6.0), "b": torch.ones(2, 3).T}), 400)
    for loaded in outcomes(memory_root, memory_root, versions):
        assert_same(loaded, {"a": numbered(6), "b": np.ones((3, 2), "f4")})


def test_any_pickle_loads_or_raises_a_documented_error(memory_root):
    data = saved({"a": torch.arange(6.0), "b": torch.ones(2, 3).T})
    pickles = mutations(zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl"), 400)
    versions = (with_pickle(data, pickled) for pickled in pickles)
    assert list(outcomes(memory_root, memory_root, versions))


def per_channel():
    scales, zero_points = torch.tensor([0.1, 0.5]), torch.tensor([0, 3])
    return torch.quantize_per_channel(BASE[0, 0, :2], scales, zero_points, 0, torch.quint8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [saved, saved_the_old_way])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(4).to_sparse(),
        lambda: torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,)),
        lambda: torch.eye(4).to_sparse_csr(),
        lambda: torch.eye(4).to_sparse_bsc((2, 2)),
        lambda: torch.quantize_per_tensor(BASE[0, 0].T, 0.3, 2, torch.qint8),
        per_channel,
    ],
)
def test_sparse_and_quantized_tensors(memory_root, write, make):
    fs.write_bytes(memory_root, write({"w": (tensor := make())}))
    loaded = tensorkeep.load(memory_root, framework="torch")["w"]
    torch.testing.assert_close(loaded, tensor, rtol=0, atol=0)
    assert not tensor.is_sparse or loaded.is_coalesced() == tensor.is_coalesced()


@pytest.mark.interop
def test_a_tensor_subclass_loads_as_torch_loads_it(memory_root):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, target = (torch.nn.Linear(32, 8) for _ in range(2))
    for module in (model, target):
        quantize_(module, Int8WeightOnlyConfig())
    fs.write_bytes(memory_root, saved(model.state_dict()))
    weight = tensorkeep.load(memory_root, framework="torch")["weight"]
    assert type(weight) is type(model.weight)
    assert torch.equal(weight.dequantize(), model.weight.dequantize())
    tensorkeep.load(memory_root, into=target)
    assert torch.equal(target(x := torch.randn(3, 32)), model(x))
