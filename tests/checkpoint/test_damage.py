import pickle

import numpy as np
import pytest

import tensorkeep
from tensorkeep import CorruptCheckpointError
from tensorkeep import filesystem as fs
from tensorkeep.testing import Faults
from tests.support.trees import assert_same, flip_bit, manifest_in, shards_in

STATE = {"bias": np.ones(10), "layer": {"weight": np.arange(60_000.0).reshape(300, 200)}}


def lazily(uri, index):
    with tensorkeep.open_checkpoint(uri) as checkpoint:
        return checkpoint["layer/weight"][index]


def in_place(uri):
    target = {"bias": np.zeros(10), "layer": {"weight": np.zeros((300, 200))}}
    return tensorkeep.load(uri, into=target)


WAYS = {
    "eager": tensorkeep.load,
    "cast": lambda uri: tensorkeep.load(uri, dtype="float16"),
    "selected": lambda uri: tensorkeep.load(uri, select="layer/*"),
    "lazy": lambda uri: lazily(uri, ...),
    "slice": lambda uri: lazily(uri, (slice(290, 300), 3)),
    "in place": in_place,
}
HARM = {
    "flipped": lambda uri: flip_bit(uri, -100),
    "cut": lambda uri: fs.write_bytes(uri, fs.read_bytes(uri)[:-1]),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_every_way_of_reading_names_the_object_and_the_tensor(root, name, harm):
    uri = f"{root}/{name}"
    tensorkeep.save(uri, STATE)
    [damaged] = shards_in(uri) if name == "folder" else [uri]
    HARM[harm](damaged)
    for way in WAYS.values():
        with pytest.raises(CorruptCheckpointError) as raised:
            way(uri)
        assert damaged in str(raised.value)
        assert "'layer/weight'" in str(raised.value)
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_missing_shard_is_damage(root):
    tensorkeep.save(root, STATE)
    fs.remove(shards_in(root)[0])
    for way in WAYS.values():
        with pytest.raises(CorruptCheckpointError, match=r"missing.*layer/weight"):
            way(root)


def test_a_verified_remote_load_asks_for_no_shards_size(gcs_root):
    tensorkeep.save(gcs_root, STATE)
    faults = Faults()
    assert_same(tensorkeep.load(faults.mount(gcs_root)), STATE)
    looked_at = [call.path for call in faults.calls if call.slot == "stat"]
    assert looked_at
    assert not [path for path in looked_at if path.endswith(".safetensors")]


@pytest.mark.parametrize("which", ["manifest", "shard", "single file"])
def test_no_byte_is_unguarded(memory_root, which):
    uri = f"{memory_root}/a.safetensors" if which == "single file" else memory_root
    tied = np.arange(3, dtype=np.int16)
    tensorkeep.save(uri, {"a": tied, "b": tied, "c": np.ones(1), "step": 3}, metadata={"k": "v"})
    target = manifest_in(uri) if which == "manifest" else shards_in(memory_root)[0]
    intact = fs.read_bytes(target)
    for offset in range(len(intact)):
        flip_bit(target, offset, bit=offset % 8)
        with pytest.raises(CorruptCheckpointError) as raised:
            tensorkeep.load(uri)
        assert raised.value.uri == target
        fs.write_bytes(target, intact)
    for length in (0, 7, 30, len(intact) // 2, len(intact) + 1):
        fs.write_bytes(target, (intact + b"\0")[:length])
        with pytest.raises(CorruptCheckpointError):
            tensorkeep.load(uri)


def test_what_is_intact_can_be_salvaged(memory_root):
    tensorkeep.save(memory_root, STATE)
    flip_bit(shards_in(memory_root)[0], -100)
    assert_same(tensorkeep.load(memory_root, select="bias"), {"bias": STATE["bias"]})
    assert_same(lazily(memory_root, 0), STATE["layer"]["weight"][0])
    unchecked = tensorkeep.load(memory_root, verify=False)["layer"]["weight"]
    assert np.count_nonzero(unchecked != STATE["layer"]["weight"]) == 1


def test_a_failed_load_in_place_says_that_targets_changed(memory_root):
    tensorkeep.save(memory_root, STATE)
    flip_bit(shards_in(memory_root)[0], -100)
    with pytest.raises(CorruptCheckpointError, match="partly overwritten"):
        in_place(memory_root)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_bit_flipped_in_transit_is_read_again_and_not_called_damage(memory_root, name):
    uri, faults = f"{memory_root}/{name}", Faults()
    tensorkeep.save(uri, STATE)
    for nth in (1, 2):
        for way in ("eager", "slice"):
            faults.reset()
            faults.after(faults.flip_bit, slot=("read", "read_many"), nth=nth)
            assert_same(WAYS[way](faults.mount(uri)), WAYS[way](uri))


def test_a_damaged_checkpoint_can_be_overwritten(memory_root):
    tensorkeep.save(memory_root, STATE)
    flip_bit(manifest_in(memory_root), 60)
    tensorkeep.save(memory_root, STATE)
    assert_same(tensorkeep.load(memory_root), STATE)
