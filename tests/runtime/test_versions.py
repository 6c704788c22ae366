"""PyTorch's `_metadata`, the versions of a state dict's modules, comes back with the dict."""

from collections import OrderedDict

import msgspec
import numpy as np
import pytest

import tensorkeep
from tests.support.internals import convert, manifest, tree
from tests.support.internals import tree_versions as versions

METADATA = {"": {"version": 1}, "norm": {"version": 2}, "odd": {"version": 3, "axes": (0, 1)}}


def state_dict(metadata=METADATA):
    state = OrderedDict([("norm.w", np.ones(2)), ("odd.w", np.zeros(3))])
    state._metadata = OrderedDict(metadata)
    return state


@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_versions_come_back_and_change_no_name(tmp_path, name):
    uri = tmp_path / name
    tensorkeep.save(uri, {"a": [1, tensorkeep.PerRank(state_dict())], "b": OrderedDict(x=1)})
    loaded = tensorkeep.load(uri)
    assert loaded["a"][1][0]._metadata == METADATA
    assert not hasattr(loaded["b"], "_metadata")
    with tensorkeep.open_checkpoint(uri) as checkpoint:
        assert list(checkpoint) == ["a/1/0/norm.w", "a/1/0/odd.w"]


def test_versions_survive_select_and_convert(tmp_path):
    tensorkeep.save(tmp_path / "a", {"step": 1, "model": state_dict()})
    convert(str(tmp_path / "a"), str(tmp_path / "b"), subtree="model", select=["norm.*"])
    selected = tensorkeep.load(tmp_path / "a", select="model/norm.*")["model"]
    for state in (selected, tensorkeep.load(tmp_path / "b")):
        assert list(state) == ["norm.w"]
        assert state._metadata == METADATA


def test_the_stored_tree_is_one_of_format_1(tmp_path):
    tensorkeep.save(tmp_path, state_dict())
    data = memoryview((tmp_path / manifest.NAME).read_bytes())
    size, _ = manifest.decode_preamble(data, "")
    head = msgspec.msgpack.decode(data[manifest.PREAMBLE_SIZE :][:size])
    assert head["tree"] == ["OrderedDict", ["norm.w", "odd.w"], [0, 1]]


def test_an_entry_that_cannot_be_stored_keeps_its_version(tmp_path):
    with pytest.warns(UserWarning, match="'norm'"):
        tensorkeep.save(tmp_path, state_dict({"norm": {"version": 2, "hook": print}}))
    assert tensorkeep.load(tmp_path)._metadata == {"norm": {"version": 2}}


@pytest.mark.parametrize(
    "found",
    [7, [7], [[[0, 5], [[], []]]], [[[1], [[], []]]], [[[0], [["a"], []]]], [[[0], [[1], [1]]]]],
)
def test_malformed_versions_are_refused(found):
    def read(root):
        versions.attach(root, ["dict", [], []], found)
        tree.check(root, 0)

    with pytest.raises(ValueError, match="versions"):
        read(["OrderedDict", [], []])
