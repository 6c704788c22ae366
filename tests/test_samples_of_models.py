"""The first release stored Keras's variables by position, and nnx's objects as pytrees.

Each sample holds what the function of its name makes from seed 0, after the training below, and the
outputs that the model then gave. Never regenerate one.
"""

from pathlib import Path

import numpy as np
import pytest

import tensorkeep

pytestmark = pytest.mark.interop

SAMPLES = Path(__file__).parent / "samples" / "v1_models"
BATCH = np.linspace(20, 90, 12, dtype=np.float32).reshape(4, 3) ** [1, 0.5, 1.1]
BATCH = BATCH.astype(np.float32)


def keras_state(seed):
    import keras

    class Unnamed(keras.Layer):
        def build(self, shape):
            self.w, self.b = self.add_weight((shape[-1], 2)), self.add_weight((2,))

        def call(self, x):
            return keras.ops.matmul(x, self.w) + self.b

    keras.utils.set_random_seed(seed)
    layers = keras.layers
    adapted = layers.Dense(3)
    model = keras.Sequential(
        [keras.Input((3,)), layers.Normalization(), adapted, layers.Dropout(0.5), Unnamed()]
    )
    adapted.enable_lora(2)
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    return {"model": model, "optimizer": model.optimizer}


def keras_step(state):
    state["model"].train_on_batch(BATCH, BATCH[:, :2])
    return np.asarray(state["model"](BATCH))


def nnx_state(seed):
    import optax
    from flax import nnx

    rngs = nnx.Rngs(seed)
    first, tied = nnx.Linear(3, 3, use_bias=False, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
    tied.kernel = first.kernel
    model = nnx.Sequential(
        nnx.BatchNorm(3, rngs=rngs), first, nnx.relu, nnx.Dropout(0.5, rngs=rngs), tied
    )
    return {
        "model": model,
        "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param),
        "metrics": nnx.MultiMetric(loss=nnx.metrics.Average()),
        "rngs": rngs,
    }


def nnx_step(state):
    from flax import nnx

    loss, gradients = nnx.value_and_grad(lambda m: (m(BATCH) ** 2).mean())(state["model"])
    state["optimizer"].update(state["model"], gradients)
    state["metrics"].update(values=loss)
    noise = state["rngs"].normal(())
    return np.asarray(state["model"](BATCH) + state["metrics"].compute()["loss"] + noise)


@pytest.mark.parametrize(
    ("name", "make", "step"), [("keras", keras_state, keras_step), ("nnx", nnx_state, nnx_step)]
)
def test_training_goes_on_as_it_did_after_the_save(name, make, step):
    state = make(1)
    expected = tensorkeep.load(SAMPLES / name, into={**state, "next": None})["next"]
    # Another processor or release of a framework may round the training differently.
    np.testing.assert_allclose(step(state), expected, rtol=1e-4, atol=1e-5)
