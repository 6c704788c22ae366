import argparse
import io
import json
import sys
import warnings
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tensorkeep.testing.faults import Faults
from tests.support.formats import (
    assert_reads_boxes,
    in_small_requests,
    mutations,
    numbered,
    outcomes,
    rezipped,
)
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
        with pytest.raises(ValueError, match=f"{name}'.*could run any code"):
            tensorkeep.load(memory_root)
    assert not (tmp_path / "ran").exists()


@any_container
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "'w'.*sparse"),
        (lambda: torch.ones(1).expand(1 << 40), "'w'.*stretches"),
        (lambda: torch.empty(2, device="meta"), "meta"),
    ],
)
def test_tensors_that_cannot_be_loaded(memory_root, write, make, cause):
    fs.write_bytes(memory_root, write({"w": make()}))
    with pytest.raises(ValueError, match=cause):
        tensorkeep.load(memory_root)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_later_pickle_protocol_is_not_called_damage(memory_root):
    fs.write_bytes(memory_root, saved(VIEWS, pickle_protocol=4))
    with pytest.raises(ValueError, match="protocol 4"):
        tensorkeep.load(memory_root)


def test_torch_s_warnings_reach_the_user_and_are_never_damage(memory_root):
    fs.write_bytes(memory_root, saved(VIEWS, pickle_protocol=3))
    with pytest.warns(UserWarning, match="protocol 3"):
        assert_same(tensorkeep.load(memory_root), EXPECTED)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        tensorkeep.load(memory_root)


def test_a_torch_that_does_not_say_where_storages_are(memory_root, monkeypatch):
    twins = {"one": torch.ones(3), "other": torch.zeros(3)}
    fs.write_bytes(memory_root, saved(VIEWS | twins))
    hidden = property(lambda storage: object().absent, lambda storage, offset: None)
    monkeypatch.setattr(torch.UntypedStorage, "_checkpoint_offset", hidden, raising=False)
    assert_same(tensorkeep.load(memory_root), EXPECTED | {k: t.numpy() for k, t in twins.items()})
    flip_bit(memory_root, fs.read_bytes(memory_root).index(BASE.numpy().tobytes()))
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        tensorkeep.load(memory_root)


def test_without_torch(memory_root, monkeypatch):
    fs.write_bytes(memory_root, saved(VIEWS))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"tensorkeep\[torch\]"):
        tensorkeep.load(memory_root)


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


def test_no_change_to_an_archive_gives_wrong_values(memory_root):
    versions = mutations(saved({"a": torch.arange(6.0), "b": torch.ones(2, 3).T}), 400)
    for loaded in outcomes(memory_root, memory_root, versions):
        assert_same(loaded, {"a": numbered(6), "b": np.ones((3, 2), "f4")})


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_any_pickle_loads_or_raises_a_documented_error(memory_root):
    data = saved({"a": torch.arange(6.0), "b": torch.ones(2, 3).T})
    pickles = mutations(zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl"), 400)
    versions = (
        rezipped(data, edit=lambda name, old, new=new: new if name.endswith(".pkl") else old)
        for new in pickles
    )
    assert list(outcomes(memory_root, memory_root, versions))
