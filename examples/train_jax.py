"""Train with jax.jit and optax. Kill it at any moment, run it again, and it carries on exactly.

python examples/train_jax.py gs://bucket/run
"""

import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import tensorkeep

STEPS, SAVE_EVERY = 60, 20
OPTIMIZER = optax.adamw(optax.cosine_decay_schedule(0.01, STEPS))


class State(NamedTuple):
    weights: dict[str, jax.Array]
    moments: optax.OptState
    key: jax.Array


@jax.jit
def initial_state() -> State:
    first, second, key = jax.random.split(jax.random.key(0), 3)
    weights = {
        "hidden": jax.random.normal(first, (8, 32)) / 3,
        "output": jax.random.normal(second, (32,)) / 6,
    }
    return State(weights, OPTIMIZER.init(weights), key)


def loss_of(weights: dict[str, jax.Array], inputs: jax.Array) -> jax.Array:
    outputs = jax.nn.gelu(inputs @ weights["hidden"]) @ weights["output"]
    return jnp.square(outputs - jnp.sin(inputs).sum(1)).mean()


@partial(jax.jit, donate_argnums=0)
def train_step(state: State) -> tuple[State, jax.Array]:
    key, batch_key = jax.random.split(state.key)
    inputs = jax.random.normal(batch_key, (16, 8))
    loss, gradients = jax.value_and_grad(loss_of)(state.weights, inputs)
    updates, moments = OPTIMIZER.update(gradients, state.moments, state.weights)
    return State(optax.apply_updates(state.weights, updates), moments, key), loss


def train(root: str) -> None:
    with tensorkeep.CheckpointManager(root, keep_last=2) as manager:
        # The template only lends its types and shapes, so it needs no memory.
        restored = manager.restore(into=jax.eval_shape(initial_state))
        done, state = (restored.step, restored.state) if restored else (0, initial_state())
        print(f"Starting after step {done}", flush=True)

        for step in range(done + 1, STEPS + 1):
            state, loss = train_step(state)
            if step % SAVE_EVERY == 0:
                manager.save_async(step, state, metrics={"loss": loss})
                print(f"Step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1])
