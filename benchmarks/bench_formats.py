"""Reading other tools' files from local disk, against each tool's own reader.

Ours verifies every CRC that a file has. So do TensorFlow and np.load, and torch.load does not.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch

import tensorkeep

from .race import gpt2_file, race, verdict

State = dict[str, np.ndarray]
Peers = dict[str, Callable[[], object]]
ROUNDS = int(os.environ.get("ROUNDS", 7))


def read_with_tensorflow(prefix: str) -> State:
    reader = tf.train.load_checkpoint(prefix)
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def read_with_numpy(path: str) -> State:
    with np.load(path) as archive:
        return dict(archive)


def compare(title: str, path: str, state: State, peers: Peers) -> dict[str, float]:
    loaded = tensorkeep.load(path)
    assert all(np.array_equal(loaded[name], array) for name, array in state.items())
    del loaded
    return race(title, {"tensorkeep": partial(tensorkeep.load, path), **peers}, rounds=ROUNDS)


def bundle(folder: Path, what: str, state: State) -> None:
    prefix = str(folder / "bundle")
    keys = {"prefix": prefix, "tensor_names": list(state), "shape_and_slices": [""] * len(state)}
    tf.raw_ops.SaveV2(**keys, tensors=list(state.values()))
    dtypes = [tf.as_dtype(array.dtype) for array in state.values()]
    peers = {
        "tf.train.load_checkpoint": partial(read_with_tensorflow, prefix),
        "RestoreV2, given every name and dtype": partial(
            tf.raw_ops.RestoreV2, **keys, dtypes=dtypes
        ),
    }
    best = compare(f"TensorBundle, {what}", prefix, state, peers)
    ratio = best["tf.train.load_checkpoint"] / best["tensorkeep"]
    verdict("speed against TensorFlow's reader", ratio, at_least=1)


def archives(folder: Path, what: str, state: State) -> None:
    np.savez(path := str(folder / "arrays.npz"), **state)
    compare(f".npz, {what}", path, state, {"np.load": partial(read_with_numpy, path)})
    os.remove(path)
    tensors = {name: torch.from_numpy(array) for name, array in state.items()}
    torch.save(tensors, path := str(folder / "model.pt"))
    peers = {
        "torch.load": partial(torch.load, path),
        # Ours has to wait for this too, since only torch's loader may read the pickle.
        "the same without any data, on the meta device": partial(torch.load, path, "meta"),
    }
    compare(f"torch.save, {what}", path, state, peers)


def main() -> None:
    rng = np.random.default_rng(0)
    small = {f"layer{n}/w": rng.random(1024, np.float32) for n in range(20_000)}
    for what, state in [
        ("GPT-2", tensorkeep.load(gpt2_file())),
        ("20,000 tensors of 4 KiB", small),
    ]:
        for part in (bundle, archives):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder), what, state)


if __name__ == "__main__":
    main()
