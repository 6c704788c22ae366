"""The state of Keras's layers and optimizers, through their own steps for saving and loading.

It is one flat dict. After the prefix that `Walk` gives a part come these names:

vars.KEY       what its `save_own_variables` stores
assets.FILE    the bytes of each file that its `save_assets` writes
seeds.N        the state of its seed generators, which Keras does not store
unmerged.N     its variables as they are, if it has LoRA factors, which Keras merges into the kernel
vocabulary     a lookup layer's tokens, and `idf_weights` if it has those
boundaries     the bins that a `Discretization` has learned, which Keras keeps in its config
tracked.NAME   TensorFlow's own variables, tables and modules in a custom layer
built_for      what an optimizer is for; see `optimizers`
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ....process.imports import import_module
from ...dtypes import Array, dtype_named
from ...table import Container, Spec
from ...values.containers import entries
from ..prefixes import below, prefixed
from . import private
from .optimizers import UNBUILT, Trainables, fit, kind_of, read_record
from .steps import (
    has_load_step,
    has_own_steps,
    is_keras_own,
    load_assets,
    numbered,
    own_assets,
    own_store,
    own_variables,
    run_load_step,
)
from .walk import Walk, added_attributes

_NAME = re.compile(
    r"(|.*?\.)((?:vars|assets|tracked)\..+|(?:seeds|unmerged)\.\d+"
    r"|vocabulary|idf_weights|boundaries|built_for|order)",
    re.DOTALL,
)
_OPTIONAL = ("seeds.", "unmerged.", "order", "built_for")
_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
_POSITIONAL = re.compile(r"\d+\.")
_UNNAMED = re.compile(r"variable(_\d+)?")
_UNBUILT_LAYER = "that has yet to make its variables; call its build(input_shape) first"


def saved_state(root: Any, tree: Any = None) -> Container:
    """`tree` is all that is being saved, in which a lone optimizer's model may be."""
    _sync(root)
    walk = Walk(root, {})
    state: dict[str, Any] = dict(walk.orders)
    for prefix, part in _with_state(walk).items():
        own: dict[str, Any] = {}
        own |= _vocabulary_of(part) if _is_lookup(part) else prefixed("vars.", own_store(part))
        if isinstance(part, keras.Optimizer):
            trainables = Trainables(root, walk) if prefix else Trainables(tree)
            own["built_for"] = trainables.record_of(part)
        elif not _is_lookup(part):
            own |= prefixed("assets.", own_assets(part)) | _beyond_keras(part)
        state |= prefixed(prefix, own)
    for prefix, tracked in _tracked_by_tensorflow(walk, {}):
        state |= prefixed(prefix, _tensorflow().saved_state(tracked, None))
    return Container.of(state, lambda _: root)


def positional_state(root: Any, stored: Mapping[Any, Any]) -> Container | None:
    """A model as the first release stored it: `0.kernel`, `1.bias`, and so on."""
    names = [name if isinstance(name, str) else "" for name in stored]
    if not names or not all(_POSITIONAL.match(n) and not _NAME.fullmatch(n) for n in names):
        return None
    _sync(root)
    variables = root.variables
    if not root.built and len(names) > len(variables):
        raise ValueError(_UNBUILT_LAYER)
    # A variable that was given no name has one that depends on how many were made before it.
    unnamed = {n.partition(".")[0]: n for n in names if _UNNAMED.fullmatch(n.partition(".")[2])}
    keys = [
        unnamed[number]
        if number in unnamed and _UNNAMED.fullmatch(v.name)
        else f"{number}.{v.name}"
        for number, v in numbered(variables).items()
    ]
    loaded = {
        id(v) for key, v in zip(keys, variables, strict=True) if _is_selected(stored.get(key))
    }

    def finish(keys: Any, values: Sequence[Any]) -> Any:
        # A layer's load step may compute other values from its variables, so run it on those.
        for layer in _with_state(Walk(root, {})).values():
            own = set(map(id, own_variables(layer)))
            if own & loaded and has_load_step(layer):
                store = own_store(layer)
                if set(map(id, store.values())) == own:
                    run_load_step(layer, store)
        return root

    return Container(keys, variables, finish, keeps_tensors=True)


class Restoration:
    """Where each stored name of one object goes, and the steps that run once all are read."""

    def __init__(self, root: Any, stored: Mapping[Any, Any], into: Any) -> None:
        self._root, self._stored, self._into = root, stored, into
        self._targets: dict[str, Any] = {}
        self._steps: list[Callable[[], object]] = []
        self._by_prefix: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, entry in stored.items():
            if isinstance(name, str) and (match := _NAME.fullmatch(name)):
                self._by_prefix[match[1]][match[2]] = entry
        # Keras loads a model whatever it was compiled with, and whatever its dropout.
        self._ignored = {
            prefix + name
            for prefix, own in self._by_prefix.items()
            for name in own
            if (prefix and "built_for" in own) or name.startswith(_OPTIONAL)
        }
        _sync(root)
        self._walk = Walk(root, stored)
        for prefix, part in _with_state(self._walk).items():
            if isinstance(part, keras.Optimizer):
                self._optimizer(prefix, part)
            elif _is_lookup(part):
                self._lookup(prefix, part)
            else:
                self._layer(prefix, part)
        for prefix, tracked in _tracked_by_tensorflow(self._walk, stored):
            inner = _tensorflow().restoration(tracked, below(prefix, stored), None)
            self._targets |= prefixed(prefix, dict(entries(inner)))
            self._steps.append(partial(inner.rebuild, inner.keys, inner.values))

    def container(self) -> Container:
        unused = self._stored.keys() - self._targets.keys() - self._ignored
        if unused and not getattr(self._root, "built", True):
            raise ValueError(_UNBUILT_LAYER)
        return Container.of(self._targets, self._finish, keeps_tensors=True, ignored=self._ignored)

    def _finish(self, _: object) -> Any:
        for step in self._steps:
            step()
        return self._root

    def _optimizer(self, prefix: str, optimizer: Any) -> None:
        own, section = self._by_prefix[prefix], f"{prefix}vars."
        stored = below("vars.", own)
        if not prefix and self._stored and all(str(name).isdigit() for name in self._stored):
            stored, section = dict(self._stored), ""  # As the first release stored it.
        is_optional = bool(prefix) and isinstance(self._root, keras.Layer)
        if not any(map(_is_selected, stored.values())) and (stored or is_optional):
            self._ignored |= prefixed(section, stored).keys()
            return
        trainables = Trainables(self._root, self._walk) if prefix else Trainables(self._into)
        record = read_record(own.get("built_for"))
        is_alike = not is_optional or record.kind in (None, kind_of(optimizer))
        if is_alike:
            trainables.build(optimizer, stored, record)
        is_ready = optimizer.built or not record.moments
        if is_alike and is_ready and section and has_own_steps(optimizer):
            self._variables(prefix, optimizer)
            return
        variables = trainables.in_stored_order(optimizer, record)
        if is_optional and not (is_alike and fit(variables, stored)):
            message = (
                f"The model's {prefix[:-1]!r} keeps its own state, since the stored one is of "
                "another kind of optimizer, or for other variables"
            )
            self._steps.append(partial(warnings.warn, message, stacklevel=2))
            return
        if not optimizer.built and len(stored) > len(variables):
            raise ValueError(UNBUILT)
        for name, variable in prefixed(section, numbered(variables)).items():
            self._fill(name, variable)
        self._ignored -= prefixed(section, stored).keys()

    def _layer(self, prefix: str, layer: Any) -> None:
        own = self._by_prefix[prefix]
        unmerged, variables = below("unmerged.", own), own_variables(layer)
        if _has_lora(layer) and fit(variables, unmerged):
            for name, variable in prefixed(f"{prefix}unmerged.", numbered(variables)).items():
                self._fill(name, variable)
            self._ignored |= {prefix + name for name in own if name.startswith("vars.")}
        else:
            self._variables(prefix, layer)
        self._assets(prefix, layer)
        for name, state in _seeds(layer).items():
            if isinstance(spec := own.get(name), Spec) and spec.shape == tuple(state.shape):
                # Each backend has its own integer type for seeds.
                self._steps.append(partial(_set_seed, state, self._stage(prefix + name)))
        if _learns_boundaries(layer) and (bins := self._learned(prefix + "boundaries")):
            self._steps.append(partial(_set_boundaries, layer, *bins))

    def _lookup(self, prefix: str, layer: Any) -> None:
        names = [prefix + name for name in _vocabulary_names(layer)]
        if not names:  # It was given its tokens, and Keras too leaves it with those.
            self._ignored.add(prefix + "vocabulary")
        elif arrays := self._learned(*names):
            self._steps.append(partial(_set_vocabulary, layer, *arrays))

    def _variables(self, prefix: str, part: Any) -> None:
        """Keras's own steps take back what they gave, so its variables can be filled in place.
        Any other step may convert or resize, and so gets arrays, as it would from a file."""
        stored = below("vars.", self._by_prefix[prefix])
        selected = [key for key, entry in stored.items() if _is_selected(entry)]
        store = own_store(part)
        if has_own_steps(part) and selected:
            store = {key: store[key] for key in stored if key in store}
            store |= {key: self._stage(f"{prefix}vars.{key}") for key in selected}
        else:
            variables = set(map(id, own_variables(part)))
            for key, current in store.items():
                name = f"{prefix}vars.{key}"
                if key in selected and id(current) not in variables:
                    store[key] = self._stage(name, tuple(current.shape))
                else:
                    self._fill(name, current)
        is_due = selected or (has_own_steps(part) and not store and self._is_all_selected())
        if is_due and has_load_step(part):
            self._steps.append(partial(run_load_step, part, store))

    def _assets(self, prefix: str, layer: Any) -> None:
        if not hasattr(layer, "save_assets"):
            return
        stored = below("assets.", self._by_prefix[prefix])
        if not stored:
            self._targets |= prefixed(f"{prefix}assets.", own_assets(layer))
        elif all(map(_is_selected, stored.values())):
            for name in stored:
                if Path(name).anchor or ".." in Path(name).parts:
                    raise ValueError(f"the asset {name!r:.200} would lie outside of its folder")
            files = {name: self._stage(f"{prefix}assets.{name}") for name in stored}
            self._steps.append(partial(load_assets, layer, files))
        elif any(map(_is_selected, stored.values())):
            raise ValueError(f"the files under {prefix + 'assets'!r} load together or not at all")

    def _fill(self, name: str, variable: Any) -> None:
        """A counter is int64 on TensorFlow and int32 elsewhere, so it is converted by its value."""
        spec = self._stored.get(name)
        is_wide = isinstance(spec, Spec) and (spec.dtype, spec.shape) == ("int64", ())
        if is_wide and (variable.dtype, tuple(variable.shape)) == ("int32", ()):
            count = self._stage(name)
            self._steps.append(lambda: variable.assign(np.int32(count.item())))
        else:
            self._targets[name] = variable

    def _learned(self, *names: str) -> list[Array]:
        """Arrays of whatever size is stored, or none if these names are not being loaded."""
        selected = [name for name in names if _is_selected(self._stored.get(name))]
        if not selected:
            self._targets |= dict.fromkeys(names, np.empty(0))  # Reported, if they are missing.
        elif len(selected) < len(names):
            raise ValueError(f"{list(names)} load together or not at all")
        return list(map(self._stage, selected))

    def _stage(self, name: str, shape: tuple[int, ...] | None = None) -> Array:
        """An array that will hold a stored tensor by the time that the steps run."""
        spec = self._stored[name]
        array = np.empty(spec.shape if shape is None else shape, dtype_named(spec.dtype))
        self._targets[name] = array
        return array

    def _is_all_selected(self) -> bool:
        return ... not in self._stored.values()


def _with_state(walk: Walk) -> dict[str, Any]:
    """The parts to store. An inner optimizer is left out, as its wrapper lists its variables."""
    parts, covered = {}, set[int]()
    for prefix, part in walk.parts.items():
        if isinstance(part, keras.Optimizer):
            variables = set(map(id, part.variables))
            if variables <= covered and not has_own_steps(part):
                continue
            covered |= variables
        if hasattr(part, "save_own_variables"):
            parts[prefix] = part
    return parts


def _tracked_by_tensorflow(walk: Walk, stored: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Keras passes over these, but `tf.train.Checkpoint` would restore them with their layer."""
    custom = {
        f"{prefix}tracked.": layer
        for prefix, layer in walk.parts.items()
        if isinstance(layer, keras.Layer) and private.is_trackable(layer)
        if not is_keras_own(type(layer)) and not has_own_steps(layer) and not _is_lookup(layer)
    }
    parts = list(walk.parts.values()) if custom else []
    known = {id(v) for part in parts for v in [part, *own_variables(part), *_seeds(part).values()]}
    for prefix, layer in custom.items():
        children = added_attributes(layer)
        yield prefix, _tensorflow().Walk(children, below(prefix, stored), of_keras=known)


def _tensorflow() -> Any:
    """Imported on need, since only one of Keras's backends has TensorFlow."""
    return import_module("..tensorflow.state", __package__)


def _sync(model: Any) -> None:
    """In the middle of `fit`, the JAX backend keeps the current values outside the variables."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()


def _beyond_keras(layer: Any) -> dict[str, Any]:
    """What an exact resume needs, and the layer's own steps lose."""
    state = _seeds(layer)
    if _has_lora(layer):
        state |= prefixed("unmerged.", numbered(own_variables(layer)))
    if _learns_boundaries(layer):
        state["boundaries"] = np.array(layer.bin_boundaries or [], np.float64)
    return state


def _seeds(layer: Any) -> dict[str, Any]:
    return prefixed("seeds.", numbered(g.state for g in private.seed_generators(layer)))


def _set_seed(state: Any, values: Array) -> None:
    state.assign(values.astype(state.dtype))


def _has_lora(layer: Any) -> bool:
    return bool(getattr(layer, "lora_enabled", False))


def _is_lookup(layer: Any) -> bool:
    """Whether it is a stock lookup layer, whose vocabulary we store ourselves.

    Keras's own steps garble a token with a line break, and fail before the layer is adapted.
    """
    is_stock = not has_own_steps(layer) and is_keras_own(getattr(layer, "save_assets", None))
    return is_stock and isinstance(layer, (*_LOOKUPS, keras.layers.TextVectorization))


def _vocabulary_names(layer: Any) -> list[str]:
    if not isinstance(layer, _LOOKUPS):
        return []  # A `TextVectorization` keeps its tokens in a lookup, which is a part of its own.
    if layer.output_mode == "tf_idf":
        return ["vocabulary", "idf_weights"]
    return ["vocabulary"] if layer.input_vocabulary is None else []


def _vocabulary_of(layer: Any) -> dict[str, Array]:
    if not (names := _vocabulary_names(layer)):
        return {}
    tokens = layer.get_vocabulary() if layer.lookup_table.size() else []
    arrays = [
        np.array(tokens, "T" if isinstance(layer, keras.layers.StringLookup) else np.int64),
        np.asarray(getattr(layer, "idf_weights_const", ()))[: len(tokens)],  # Without its padding.
    ]
    return dict(zip(names, arrays, strict=False))


def _set_vocabulary(layer: Any, tokens: Array, idf_weights: Array | None = None) -> None:
    if not tokens.size:
        return
    layer.set_vocabulary(tokens.tolist(), idf_weights=idf_weights)
    if (encoding := getattr(layer, "encoding", "utf-8")) != "utf-8":
        private.encode_vocabulary(layer, tokens.tolist(), encoding)


def _learns_boundaries(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Discretization) and layer.num_bins is not None


def _set_boundaries(layer: Any, boundaries: Array) -> None:
    layer.bin_boundaries = boundaries.tolist() or None


def _is_selected(entry: object) -> bool:
    return isinstance(entry, Spec)
