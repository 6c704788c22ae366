"""What earlier releases stored must load for ever. Never regenerate or edit a sample."""

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import random
import shutil
import types
import uuid
import zoneinfo

import ml_dtypes
import numpy as np
import pytest

import tensorkeep
from tests.support.trees import assert_same

V1 = pathlib.Path(__file__).parent / "samples" / "v1"
GRID = np.arange(60, dtype=np.float32).reshape(10, 6)
METADATA = {"loss": 0.125, "note": "format 1"}


def everything():
    tied = np.arange(4, dtype=np.int16)
    codes = [*"?bhilBHILefdFD", "M8[ns]", "m8[s]", "S3", "U2"]
    dtypes = [*codes, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    zone = datetime.timezone(datetime.timedelta(hours=2))
    return {
        "two chunks": (np.arange(70_000) % 251).astype(np.uint8).reshape(700, 100),
        "dtypes": [np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes],
        "strings": (np.array(["a", "é"], object), np.array([b"\0"], object), np.array(["x"], "T")),
        "shapes": collections.OrderedDict(scalar=np.array(1.5), empty=np.empty((0, 2))),
        "tied": [tied, tied],
        0: [None, True, -7, 1 << 80, 2.5, float("nan"), "text", "\udcff", b"\xff", np.float16(3)],
        ("a/b", 1): [(), [], {}],
        "standard": [
            *({1, 2}, frozenset("a"), bytearray(b"b"), 1j, range(1, 9, 2), slice(None, 3)),
            *(collections.Counter(a=2), collections.defaultdict(int, a=1), collections.deque([1])),
            *(pathlib.Path("a/b"), pathlib.PurePosixPath("/c"), pathlib.PureWindowsPath("C:/d")),
            *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), np.dtype("f2")),
            *(datetime.date(2020, 1, 2), datetime.time(3, 4), datetime.timedelta(5, 6, 7)),
            datetime.datetime(2020, 1, 2, 3, tzinfo=zone),
            *(types.SimpleNamespace(a=1), argparse.Namespace(lr=0.5)),
        ],
    }


def generators():
    return [random.Random(1), np.random.Generator(np.random.PCG64(1)), np.random.RandomState(1)]


def step(number):
    return {"frozen": GRID, "head": np.full(3, number), "step": number}


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_checkpoint(name):
    assert_same(tensorkeep.load(V1 / name), everything())
    with tensorkeep.open_checkpoint(V1 / name) as checkpoint:
        assert checkpoint.metadata == METADATA
        assert_same(checkpoint["two chunks"][650:660], everything()["two chunks"][650:660])
        assert "tied/1" in checkpoint


def test_generators():
    loaded = tensorkeep.load(V1 / "generators")
    assert [g.random() for g in loaded] == [g.random() for g in generators()]


def test_a_target_keeps_its_seed_sequence_if_none_is_stored():
    target = np.random.default_rng(2)
    tensorkeep.load(V1 / "generators", into=[None, target, None])
    assert target.random() == generators()[1].random()
    assert target.spawn(1)[0].random() == np.random.default_rng(2).spawn(1)[0].random()


@pytest.mark.parametrize("seed", [None, 2])
def test_a_generator_that_has_spawned(seed):
    original = np.random.default_rng([1, 1 << 70]).spawn(2)[1]
    original.spawn(3)
    loaded = tensorkeep.load(V1 / "spawning", into=[seed and np.random.default_rng(seed)])[0]
    assert loaded.random() == original.random()
    assert loaded.spawn(1)[0].random() == original.spawn(1)[0].random()


def test_a_checkpoint_from_three_ranks():
    own = [np.full(2, rank) for rank in range(3)]
    assert_same(tensorkeep.load(V1 / "ranks"), {"rows": GRID, "columns": GRID, "own": own})


def test_an_incremental_run_resumes(tmp_path):
    root = shutil.copytree(V1 / "run", tmp_path / "run")
    with tensorkeep.CheckpointManager(root, keep_last=2, incremental=True) as manager:
        assert manager.steps() == [2, 3]
        restored = manager.restore()
        assert (restored.step, restored.metrics) == (3, {"loss": 0.25})
        assert_same(restored.state, step(3))
        assert_same(tensorkeep.load(root / "step_2"), step(2))
        manager.save(4, step(4))
        manager.save(5, step(5))
        assert_same(manager.restore(step=4).state, step(4))


def test_the_kinds_of_torch_and_jax():
    import jax
    import torch

    state = tensorkeep.load(V1 / "frameworks")
    parameter, half, size, dtype = state["torch"]
    assert (type(parameter), parameter.tolist()) == (torch.nn.Parameter, GRID.tolist())
    assert (half.dtype, half.tolist()) == (torch.bfloat16, [1, 2])
    assert (type(size), size, dtype) == (torch.Size, (2, 3), torch.float16)
    array, weak, key = state["jax"]
    assert (isinstance(array, jax.Array), array.tolist()) == (True, GRID.tolist())
    assert (weak.weak_type, float(weak)) == (True, 0.5)
    assert key == jax.random.key(7)


def test_a_run_keeps_its_best_step(tmp_path):
    root = shutil.copytree(V1 / "plain_run", tmp_path / "run")
    with tensorkeep.CheckpointManager(root, keep_last=1, keep_best=1, best_metric="loss") as run:
        assert (run.steps(), run.best_step()) == ([2, 3], 2)
        assert_same(run.restore().state, step(3))
        run.save(4, step(4), metrics={"loss": 0.5})
        assert run.steps() == [2, 4]
        assert_same(run.restore(step=2).state, step(2))


def test_an_export_for_hugging_face():
    assert_same(tensorkeep.load(V1 / "huggingface"), {"w": GRID})


def test_the_rarer_codecs_and_kinds():
    import torch

    state = tensorkeep.load(V1 / "rarities")
    assert state["zone"] == zoneinfo.ZoneInfo("UTC")
    frozen, leaf, device, version = state["torch"]
    assert (type(frozen), frozen.requires_grad) == (torch.nn.Parameter, False)
    assert (type(leaf), leaf.requires_grad) == (torch.Tensor, True)
    assert (device, type(version)) == (torch.device("cuda", 1), type(torch.__version__))
    assert version == "2.6.0"
