"""Training state that an earlier release stored must fill fresh models and optimizers for ever.

Each function builds the state after some steps. The sample of its name holds it after two.
"""

from pathlib import Path

import numpy as np
import pytest

import tensorkeep

V1 = Path(__file__).parent / "samples" / "v1"
BATCH = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
WEIGHT = np.linspace(-1, 2, 6, dtype=np.float32).reshape(3, 2)


def assert_close(actual, expected):
    """Another processor or release of a framework may round the training differently."""
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-4, atol=1e-6)


def torch_training(steps):
    import torch

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2, bias=False))
    model[0].bias.requires_grad_(False)
    model[1].weight.data = torch.tensor(WEIGHT.T.copy())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor(BATCH)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    generator = torch.Generator().manual_seed(steps)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "random": generator}


def torch_numbers(state):
    moments = state["optimizer"].state_dict()["state"].values()
    return [
        *state["model"].state_dict().values(),
        *(entry[key] for entry in moments for key in ("step", "exp_avg", "exp_avg_sq")),
        state["optimizer"].param_groups[0]["lr"],
    ]


def test_torch():
    state, expected = torch_training(0), torch_training(2)
    tensorkeep.load(V1 / "torch_training", into=state)
    assert_close(torch_numbers(state), torch_numbers(expected))
    assert (state["scheduler"].last_epoch, state["random"].initial_seed()) == (2, 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_through_its_distributed_checkpoint():
    import torch.distributed.checkpoint as dcp

    from tensorkeep.integrations import StorageReader

    state = {"model": torch_training(0)["model"], "progress": {"step": 0}}
    dcp.load(state, storage_reader=StorageReader(V1 / "dcp_training"), no_dist=True)
    expected = torch_training(2)["model"].state_dict()
    assert_close(list(state["model"].state_dict().values()), list(expected.values()))
    assert state["progress"] == {"step": 2}


def jax_training(steps):
    import jax
    import optax

    optimizer, params = optax.adamw(0.1), {"w": jax.numpy.array(WEIGHT)}
    moments = optimizer.init(params)
    for _ in range(steps):
        gradients = jax.grad(lambda params: ((BATCH @ params["w"]) ** 2).sum())(params)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
    return {"params": params, "moments": moments}


def test_jax():
    import jax

    state, expected = tensorkeep.load(V1 / "jax_training", into=jax_training(0)), jax_training(2)
    assert jax.tree.structure(state) == jax.tree.structure(expected)
    assert_close(jax.tree.leaves(state), jax.tree.leaves(expected))


def tensorflow_training(steps):
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.set_weights([WEIGHT, np.ones(2)])
    optimizer = keras.optimizers.Adam(0.1)
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(BATCH) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    module = tf.Module()
    module.counts = [tf.Variable(float(steps)), tf.Variable(steps, trainable=False)]
    generator = tf.random.Generator.from_seed(steps)
    return {"model": model, "optimizer": optimizer, "module": module, "random": generator}


def tensorflow_numbers(state):
    owners = (state[name] for name in ("model", "optimizer", "module"))
    return [*(v.numpy() for owner in owners for v in owner.variables), state["random"].state]


@pytest.mark.interop
def test_tensorflow():
    state = tensorflow_training(0)
    tensorkeep.load(V1 / "tensorflow_training", into=state)
    assert_close(tensorflow_numbers(state), tensorflow_numbers(tensorflow_training(2)))
    counts = tensorkeep.load(V1 / "tensorflow_training")["module"].values()
    assert [count.trainable for count in counts] == [True, False]
