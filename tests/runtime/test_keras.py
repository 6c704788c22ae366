"""Keras, judged by its own files. The last test runs the others on its other backends."""

import importlib
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorkeep import load
from tests.support.trees import assert_same

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]

X = np.random.default_rng(0).normal(5, 2, (2, 4, 4)).astype(np.float32)
TOKENS = np.arange(8, dtype=np.int32).reshape(2, 4)


@pytest.fixture
def keras():
    return importlib.import_module("keras")


def arrays(keras, tensors):
    return [np.array(keras.ops.convert_to_numpy(tensor)) for tensor in tensors]


def chain(keras, *layers, example=X):
    return keras.Sequential([keras.Input(example.shape[1:], dtype=example.dtype.name), *layers])


def trainer(keras, model, optimizer):
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def step(keras, model, x=X):
    """Trains, and returns the outputs with all the state that the next step depends on."""
    model.train_on_batch(x, np.ones(keras.ops.shape(model(x)), "f"))
    return arrays(keras, [model(x)])


def image(layers, *inner):
    return [layers.Reshape((2, 2, 4)), *inner, layers.Reshape((4, 4))]


def attending(keras, attention):
    inputs = keras.Input((4, 4))
    return [keras.Model(inputs, attention(inputs, inputs))]


LAYERS = {
    "dense": lambda k, n: [n.Dense(4, use_bias=False), n.PReLU()],
    "einsum": lambda k, n: [n.EinsumDense("abc,cd->abd", (4, 4), bias_axes="d")],
    "conv": lambda k, n: [n.Conv1D(4, 3, padding="same"), n.Conv1DTranspose(4, 1)],
    "separable": lambda k, n: image(n, n.SeparableConv2D(4, 1), n.DepthwiseConv2D(1)),
    "batch_norm": lambda k, n: [n.BatchNormalization()],
    "norms": lambda k, n: [n.LayerNormalization(), n.GroupNormalization(2), n.RMSNormalization()],
    "normalization": lambda k, n: [n.Normalization()],
    "spectral_norm": lambda k, n: [n.SpectralNormalization(n.Dense(4))],
    "lstm": lambda k, n: [n.Bidirectional(n.LSTM(2, return_sequences=True))],
    "cells": lambda k, n: [n.RNN([n.GRUCell(4), n.SimpleRNNCell(4)], return_sequences=True)],
    "attention": lambda k, n: attending(k, n.MultiHeadAttention(2, 2)),
    "grouped_query": lambda k, n: attending(k, n.GroupQueryAttention(2, 2, 1)),
    "distributed": lambda k, n: [n.TimeDistributed(n.Dense(4))],
}
OPTIMIZERS = {
    "adam": lambda o: o.Adam(0.1, amsgrad=True),
    "averaged": lambda o: o.AdamW(o.schedules.CosineDecay(0.1, 9), use_ema=True),
    "accumulated": lambda o: o.SGD(0.01, momentum=0.9, gradient_accumulation_steps=2),
    "loss_scaled": lambda o: o.LossScaleOptimizer(o.Adam(0.1), 4.0, dynamic_growth_steps=2),
    "rmsprop": lambda o: o.RMSprop(0.01, momentum=0.5, centered=True),
    "adafactor": lambda o: o.Adafactor(0.1),
    "adadelta": lambda o: o.Adadelta(0.1),
    "adagrad": lambda o: o.Adagrad(0.1),
    "nadam": lambda o: o.Nadam(0.1),
    "ftrl": lambda o: o.Ftrl(0.1),
    "lamb": lambda o: o.Lamb(0.1),
    "lion": lambda o: o.Lion(0.01),
    "muon": lambda o: o.Muon(0.01),
}
VARIATIONS = ["reordered", "frozen", "wrapped", "half", "built", "beside"]


@pytest.mark.parametrize("row", range(len(LAYERS)), ids=list(LAYERS))
def test_a_resume_is_that_of_keras(keras, saved, tmp_path, row):
    varied = {VARIATIONS[row % len(VARIATIONS)], *random.Random(row).sample(VARIATIONS, 2)}
    make_layers, make_optimizer = list(LAYERS.values())[row], list(OPTIMIZERS.values())[row]

    class Model(keras.Model):
        def __init__(self, is_reversed):
            super().__init__()
            self.body = chain(keras, *make_layers(keras, keras.layers))
            for name in ["first", "second", "third"][:: -1 if is_reversed else 1]:
                dtype = "bfloat16" if "half" in varied and name == "first" else None
                setattr(self, name, keras.layers.Dense(4, dtype=dtype))
            self.first.trainable = "frozen" not in varied

        def call(self, x):
            return self.third(self.second(self.body(keras.ops.cast(self.first(x), "float32"))))

    def make(seed, *, is_reversed=False, is_built=False):
        keras.utils.set_random_seed(seed)
        inner = Model(is_reversed)
        inner(X)
        if not seed and isinstance(layer := inner.body.layers[0], keras.layers.Normalization):
            layer.adapt(X)
        model = chain(keras, inner) if "wrapped" in varied else inner
        trainer(keras, model, make_optimizer(keras.optimizers))
        if is_built:
            model.optimizer.build(model.trainable_variables)
        return model

    def tree(model):
        return {"optimizer": model.optimizer, "model": model} if "beside" in varied else model

    # Keras needs a built optimizer, and swaps the moments of reordered layers.
    straight, theirs = make(0), make(1, is_built=True)
    ours = make(2, is_reversed="reordered" in varied, is_built="built" in varied)
    step(keras, straight)
    straight.save_weights(tmp_path / "theirs.weights.h5")
    theirs.load_weights(tmp_path / "theirs.weights.h5")
    load(saved(tree(straight)), into=tree(ours))
    assert_same(arrays(keras, [ours(X)]), arrays(keras, [theirs(X)]))
    for _ in range(2):
        expected = step(keras, theirs)
        assert np.isfinite(expected[0]).all()
        assert_same(step(keras, ours), expected)


def with_lora(model):
    for layer in model.layers:
        layer.enable_lora(2, b_initializer="normal")
    return model


def quantized(model, mode):
    model.quantize(mode)
    return model


BEYOND_KERAS = {
    # On the torch backend, a dropout without a seed draws from PyTorch's global generator.
    "seeds": lambda k, n: chain(
        k, n.GaussianNoise(1), n.GRU(2, dropout=0.3, seed=1), n.Dropout(0.3, seed=2)
    ),
    "lora": lambda k, n: with_lora(chain(k, n.Dense(4), n.Conv1D(2, 2))),
    "int8_lora": lambda k, n: with_lora(quantized(chain(k, n.Dense(4)), "int8")),
    "float8": lambda k, n: quantized(chain(k, n.Dense(4)), "float8"),
}


@pytest.mark.parametrize("name", BEYOND_KERAS)
def test_training_goes_on_as_if_it_had_never_stopped(keras, saved, name):
    """Keras's own files lose the seeds, and leave LoRA's factors at zero."""
    straight, resumed = (
        trainer(keras, BEYOND_KERAS[name](keras, keras.layers), "adam") for _ in range(2)
    )
    if name == "float8" and keras.backend.backend() == "tensorflow":
        straight.run_eagerly = resumed.run_eagerly = False  # Its gradients work only in a graph.
    step(keras, straight)
    load(saved(straight), into=resumed)
    assert_same(step(keras, resumed), step(keras, straight))


@pytest.mark.parametrize("change", ["from_lora", "to_lora", "int8", "int4"])
def test_lora_and_quantized_layers_load_as_in_keras(keras, saved, tmp_path, change):
    def make(is_source):
        model = chain(keras, keras.layers.Embedding(8, 4), keras.layers.Dense(4), example=TOKENS)
        if "lora" not in change:
            return quantized(model, change)
        return with_lora(model) if is_source == (change == "from_lora") else model

    original, theirs, ours = make(True), make(False), make(False)
    original.save_weights(tmp_path / "theirs.weights.h5")
    theirs.load_weights(tmp_path / "theirs.weights.h5")
    load(saved(original), into=ours)
    assert_same(arrays(keras, ours.variables), arrays(keras, theirs.variables))


TEXT = np.array(["a cat, a żółw", "the cat\nsat"], object)
ADAPTED = {
    "words": (lambda n: n.TextVectorization(), TEXT),
    "characters": (lambda n: n.TextVectorization(standardize=None, split="character"), TEXT),
    "tf_idf": (lambda n: n.TextVectorization(9, output_mode="tf_idf"), TEXT),
    "padded": (lambda n: n.StringLookup(9, output_mode="tf_idf", pad_to_max_tokens=True), TEXT),
    "strings": (lambda n: n.StringLookup(mask_token="", num_oov_indices=2), TEXT),
    "latin-1": (lambda n: n.StringLookup(encoding="latin-1"), np.array([b"caf\xe9", b"tea"])),
    "integers": (lambda n: n.IntegerLookup(), TOKENS * 7),
    "bins": (lambda n: n.Discretization(num_bins=3), X),
    "pipeline": (lambda n: n.Pipeline([n.StringLookup()]), TEXT),
}


@pytest.mark.parametrize("name", ADAPTED)
def test_what_a_layer_adapted_to(keras, saved, name):
    make, data = ADAPTED[name]
    original, fresh = make(keras.layers), make(keras.layers)
    load(saved(original), into=fresh)
    getattr(original, "layers", [original])[0].adapt(data)
    load(saved(original), into=fresh)
    assert_same(arrays(keras, [fresh(data)]), arrays(keras, [original(data)]))


def custom_layer(keras, size):
    class Custom(keras.Layer):
        """It stores its weight in another layout, and remakes it at the size that it finds."""

        def __init__(self):
            super().__init__()
            self.table, self.note, self.built = np.full((size, 2), size), str(size), True

        def save_own_variables(self, store):
            store["table"] = self.table.T

        def load_own_variables(self, store):
            assert type(store["table"]) is np.ndarray
            self.table = store["table"].T

        def save_assets(self, folder):
            Path(folder, "deep").mkdir()
            Path(folder, "deep", "note.txt").write_text(self.note)

        def load_assets(self, folder):
            self.note = Path(folder, "deep", "note.txt").read_text()

    return Custom()


def test_a_layer_with_steps_of_its_own(keras, saved):
    uri = saved(custom_layer(keras, 3))
    layer = load(uri, into=custom_layer(keras, 1))
    assert (layer.table.tolist(), layer.note) == ([[3, 3]] * 3, "3")
    layer = load(uri, into=custom_layer(keras, 1), select="assets*")
    assert (layer.table.tolist(), layer.note) == ([[1, 1]], "3")


@pytest.mark.parametrize("name", ["../outside", "{}/outside"])
def test_an_asset_stays_in_its_folder(keras, saved, tmp_path, name):
    state = load(saved(custom_layer(keras, 3)))
    state["assets." + name.format(tmp_path)] = np.zeros(1, np.uint8)
    with pytest.raises(ValueError, match=r"asset.*/outside'.*folder"):
        load(saved(state), into=custom_layer(keras, 1))


def test_unnamed_weights_and_a_reordered_dict(keras, saved):
    class Scale(keras.Layer):
        def __init__(self):
            super().__init__()
            self.w, self.built = self.add_weight((2,)), True

    def make(keys):
        layer = keras.Layer()
        layer.heads, layer.built = {key: Scale() for key in keys}, True
        return layer

    original = make("ab")
    for keys, expected in [("ba", "ba"), ("xy", "ab")]:
        heads = load(saved(original), into=make(keys)).heads
        assert_same(
            arrays(keras, [heads[key].w for key in keys]),
            arrays(keras, [original.heads[key].w for key in expected]),
        )


def test_the_names_are_those_of_a_weights_file(keras, saved, tmp_path):
    import h5py

    layers = [layer for make in LAYERS.values() for layer in make(keras, keras.layers)]
    model = trainer(keras, chain(keras, *layers), "adam")
    model.save_weights(tmp_path / "theirs.weights.h5")
    with h5py.File(tmp_path / "theirs.weights.h5") as file:
        paths = []
        file.visit(paths.append)
        theirs = {p.replace("/", ".") for p in paths if isinstance(file[p], h5py.Dataset)}
    assert {name for name in load(saved(model), framework="numpy") if "vars" in name} == theirs


def test_a_new_head_and_a_renamed_backbone(keras, saved):
    def make(name, outputs):
        model = keras.Layer()
        setattr(model, name, chain(keras, keras.layers.Normalization(), keras.layers.Dense(4)))
        model.head, model.built = chain(keras, keras.layers.Dense(outputs)), True
        return model

    original, model = make("encoder", 2), make("backbone", 3)
    original.encoder.layers[0].adapt(X)
    uri = saved({"model": original})
    load(uri, into=model, subtree="model", rename={"encoder.": "backbone."}, exclude="head.*")
    assert_same(arrays(keras, [model.backbone(X)]), arrays(keras, [original.encoder(X)]))


def test_a_misfit_changes_nothing(keras, saved):
    dense = keras.layers.Dense
    uri = saved(chain(keras, dense(4), dense(4)))
    for model, problem in [
        (chain(keras, dense(4), dense(3)), r"dense_1.* has shape \(4, 4\)"),
        (with_lora(chain(keras, dense(4), dense(3))), r"dense_1.* has shape \(4, 4\)"),
        (chain(keras, dense(4), dense(4, use_bias=False)), "dense_1.vars.1"),
        (quantized(chain(keras, dense(4), dense(4)), "int8"), "int8"),
        (keras.Sequential([dense(4), dense(4)]), r"build\(input_shape\)"),
    ]:
        before = arrays(keras, model.variables)
        with pytest.raises(ValueError, match=problem):
            load(uri, into=model)
        assert_same(arrays(keras, model.variables), before)


def test_a_model_loads_whatever_it_was_compiled_with(keras, saved):
    def make(optimizer=None):
        model = chain(keras, keras.layers.Dense(1))
        return trainer(keras, model, optimizer) if optimizer else model

    original = make("rmsprop")
    step(keras, original)
    uri = saved(original)
    plain, tuned, other = make(), make("rmsprop"), make(keras.optimizers.SGD(momentum=0.9))
    load(uri, into=plain)
    load(uri, into=tuned, select="layers*")
    with pytest.warns(UserWarning, match="'optimizer' keeps"):
        load(uri, into=other)
    load(saved(plain), into=tuned)
    for model in (plain, tuned, other):
        assert_same(arrays(keras, model.variables), arrays(keras, original.variables))
    assert not (tuned.optimizer.built or other.optimizer.built)


def test_a_save_in_the_middle_of_fit(keras, saved):
    straight, resumed = (trainer(keras, chain(keras, keras.layers.Dense(4)), "adam") for _ in "ab")
    uris = []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch or uris.append(saved(straight))
    )
    straight.fit(X, X, batch_size=1, shuffle=False, verbose=0, callbacks=[callback])
    load(uris[0], into=resumed).train_on_batch(X[1:], X[1:])
    assert_same(arrays(keras, resumed.variables), arrays(keras, straight.variables))


def test_a_wrapped_torch_module(keras, saved):
    if keras.backend.backend() != "torch":
        pytest.skip("runs on the torch backend, through the test below")
    from torch import nn

    original, fresh = (keras.layers.TorchModuleWrapper(nn.BatchNorm1d(4)) for _ in range(2))
    original.module(keras.ops.convert_to_tensor(X))
    load(saved(original), into=fresh)
    assert_same(*(arrays(keras, w.module.state_dict().values()) for w in (fresh, original)))


@pytest.mark.parametrize(
    ("backend", "chosen"),
    [
        ("torch", "not other_backends"),
        # JAX compiles each operation that it meets, so the whole table would take minutes.
        ("jax", "normalization or middle or adapted or (lora and not int) or own or misfit"),
    ],
    ids=["torch", "jax"],
)
def test_the_other_backends(backend, chosen):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "interop", "-k", chosen, __file__]
    environment = os.environ | {"KERAS_BACKEND": backend}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-5000:]
