"""Targets for the small files from which a Trainer resumes."""

import json
import random
import tempfile
import types
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

import tensorkeep
from tests.fuzz.oracle import ROOT, attempt, scratch_folder, stored
from tests.support import internals
from tests.support.formats import numbered

_STATE = {"global_step": 2, "best_model_checkpoint": "out/checkpoint-1", "log_history": [{"a": 1}]}
_GRAFTS = [None, True, -1, 0.5, float("inf"), float("nan"), "a", "9" * 5000, [], {}]


def trainer_state(choices):
    """trainer_state.json, in a stock Trainer's folder or as a side file of a step."""
    state = json.dumps(choices.edit({"state": _STATE}, _GRAFTS).get("state")).encode()
    files = {"trainer_state.json": choices.perhaps_scramble(state)}
    (scratch_folder() / "trainer_state.json").write_bytes(files["trainer_state.json"])
    if choices.is_thorough:
        with stored({"notes": b""}), tempfile.TemporaryDirectory() as scratch:
            choices.one_of([_save_step, _save_stock])(files)
            _is_usable(attempt(_start, Path(scratch)))
    return _is_usable(attempt(internals.Start, scratch_folder(), ROOT))


def _save_step(files):
    with tensorkeep.CheckpointManager(f"{ROOT}/run") as manager:
        manager.save(2, {}, files=files)


def _save_stock(files):
    weights = {"model.safetensors": safetensors.numpy.save({"w": numbered(2)})}
    for name, content in (files | weights).items():
        tensorkeep.filesystem.write_bytes(f"{ROOT}/run/checkpoint-2/{name}", content)


def _start(scratch):
    args = types.SimpleNamespace(
        output_dir=scratch / "out",
        world_size=1,
        save_total_limit=None,
        save_only_model=True,
        metric_for_best_model=None,
    )
    return internals.TrainerRun(f"{ROOT}/run", args, {}).start(True, scratch)


def _is_usable(start):
    if start:
        assert start.step >= 0 and isinstance(start.best_step, int | None)
        assert isinstance(start.has_evaluated, bool)
    return bool(start)


def trainer_position(choices):
    """Whatever is taken must be safe to draw from."""
    name = choices.one_of(list(_own_states()))
    state = json.dumps(choices.edit({"state": _own_states()[name]}, _GRAFTS).get("state")).encode()
    edited = choices.edit(_position() | {"own_at_save": {name: state}})
    encoded = choices.perhaps_scramble(msgspec.msgpack.encode(edited))
    with stored({"position": encoded}):
        position = attempt(internals.Position.decode, encoded, f"{ROOT}/position")
    if position and choices.is_thorough:
        for generators in (position.at_start, *position.at_fetch.values()):
            _draw_from(generators)
    return bool(position)


def _draw_from(generators):
    import torch

    before = internals.Generators.now()
    try:
        generators.restore()
        assert 0 <= np.random.get_state()[2] <= 624
        assert all(0 <= n < 1 for n in (random.random(), np.random.rand(), torch.rand(())))
    finally:
        before.restore()


@cache
def _own_states():
    """Those of the data's own generators that are JSON inside the MessagePack."""
    return {
        "python": json.loads(json.dumps(random.Random(0).getstate())),
        "numpy": np.random.PCG64(0).state,
        "legacy": np.random.PCG64(0).state | {"has_gauss": 0, "gauss": 0.0},
        "accelerator": bytes(16).hex(),
    }


@cache
def _position():
    now = internals.Generators.now()
    position = internals.Position((10, 1, 1), 0, 0, now, {3: now})
    position.drawing = {"training"}
    return msgspec.msgpack.decode(msgspec.msgpack.encode(position))
