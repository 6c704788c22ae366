"""Train with tf.GradientTape and Keras. Kill it, run it again, and it carries on exactly.

python examples/train_tensorflow.py gs://bucket/run
"""

import sys

import keras
import tensorflow as tf
from keras import layers

import tensorkeep

STEPS, SAVE_EVERY = 60, 20


def train(root: str) -> None:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(32, "gelu"), layers.Dropout(0.1), layers.Dense(1)]
    )
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, STEPS))
    random = tf.random.Generator.from_seed(0)
    state = {"model": model, "optimizer": optimizer, "random": random}

    @tf.function
    def train_step() -> tf.Tensor:
        inputs = random.normal((16, 8))
        with tf.GradientTape() as tape:
            outputs = model(inputs, training=True)[:, 0]
            loss = tf.reduce_mean(tf.square(outputs - tf.reduce_sum(tf.sin(inputs), 1)))
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    with tensorkeep.CheckpointManager(root, keep_last=2) as manager:
        restored = manager.restore(into=state)
        done = restored.step if restored else 0
        print(f"Starting after step {done}", flush=True)

        for step in range(done + 1, STEPS + 1):
            loss = train_step()
            if step % SAVE_EVERY == 0:
                manager.save_async(step, state, metrics={"loss": loss})
                print(f"Step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1])
