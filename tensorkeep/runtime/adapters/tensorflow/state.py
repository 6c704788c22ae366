"""The state of a `tf.Module`, or of any other object that `tf.train.Checkpoint` would restore.

It is one flat dict, whose names are the attributes that lead to each variable, joined by dots. A
table, an iterator and the like add the tensors that they give a checkpoint, under their own names.
"""

import importlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.registration import get_registered_saver_name
from tensorflow.python.training.saving.saveable_object_util import trackable_has_serialize_to_tensor

from ...dtypes import Array, dtype_named
from ...into.outline import Stored
from ...registry import runtime_of
from ...table import Container, Spec
from ...values import containers
from .iterators import serialize_inert

_Trackable = tf.__internal__.tracking.Trackable
_Restore: TypeAlias = Callable[[dict[str, Any]], object]
_KERAS_MODULES = (
    "keras.src.layers.layer",
    "keras.src.metrics.metric",
    "keras.src.optimizers.base_optimizer",
    "keras.src.random.seed_generator",
)


def unpack(value: Any) -> Container | None:
    return state_to_save(value, value)


def state_to_save(value: Any, tree: Any) -> Container | None:
    if not _is_ours(value):
        return None
    state = saved_state(Walk(value), tree)
    if not state and not isinstance(value, tf.Module | tf.train.Checkpoint):
        return None  # A dataset or a function, which an empty dict would only seem to store.
    return Container(list(state), list(state.values()), lambda keys, values: value)


def state_of(target: Any, stored: Stored) -> Container | None:
    if not _is_ours(target) or not isinstance(outline := stored(), dict):
        return None
    named = {name: entry for name, entry in outline.items() if isinstance(name, str)}
    return restoration(Walk(target, named), named, stored.load.into)


def saved_state(walk: "Walk", tree: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, part in walk.parts.items():
        if runtime_of(part):
            state[name] = part
        elif _is_keras(part):
            inner = _keras().state_to_save(part, tree) or _keras().unpack(part)
            state |= _under(name, dict(containers.entries(inner)))
        else:
            state |= _under(name, {k: _storable(t) for k, t in _own_state(name, part)[0].items()})
    return state


def restoration(walk: "Walk", stored: Mapping[str, Any], into: Any) -> Container:
    targets: dict[str, Any] = {}
    steps: list[Callable[[], object]] = []
    ignored: list[str] = []
    for name, part in walk.parts.items():
        if runtime_of(part):
            targets[name] = part
        elif _is_keras(part):
            inner = _keras().restoration(part, _inside(name, stored), into)
            targets |= _under(name, dict(containers.entries(inner)))
            ignored += _under(name, dict.fromkeys(inner.ignored))
            steps.append(partial(inner.rebuild, inner.keys, inner.values))
        elif (own := _own_state(name, part))[0]:
            arrays, step = _staged(name, *own, _inside(name, stored))
            targets |= _under(name, arrays)
            steps += [step] if step else []

    def finish(keys: Any, values: Sequence[Any]) -> Any:
        for step in steps:
            step()
        return walk.root

    keys, values = list(targets), list(targets.values())
    return Container(keys, values, finish, keeps_tensors=True, ignored=set(ignored))


class Walk:
    """Each variable, Keras object and trackable below a root, once, under the first of its names.

    `Module.variables` has no names that last, and passes over the Keras layers inside.
    """

    def __init__(
        self, root: Any, stored: Collection[str] = (), *, of_keras: Collection[int] = ()
    ) -> None:
        """`of_keras` is for a walk inside a Keras model: the ids of what that stores itself."""
        self.root, self._of_keras = root, of_keras
        self.parts: dict[str, Any] = {}
        self._names: dict[int, tuple[Any, str]] = {}
        if stored:
            # What has several names is stored under one, which need not be its first here.
            splits = (name.split(".") for name in stored)
            paths = {".".join(s[:n]) for s in splits for n in range(len(s) + 1)}
            self._visit(root, "", {}, paths)
        self._visit(root, "", {}, None)

    def _visit(self, value: Any, name: str, seen: dict[int, Any], only: set[str] | None) -> None:
        if id(value) in seen or id(value) in self._of_keras:
            return
        if only is not None and name not in only:
            return
        if self._names.setdefault(id(value), (value, name))[1] != name:
            return
        seen[id(value)] = value
        if runtime_of(value):
            self.parts |= {name: value} if hasattr(value, "assign") else {}
        elif _is_keras(value) and self._of_keras:
            # Its own walk could lead back here without end, so only its variables are taken.
            self._visit(list(getattr(value, "variables", ())), _join(name, "variables"), seen, only)
        elif _is_keras(value):
            self.parts[name] = value
        else:
            self.parts |= {name: value} if _is_trackable(value) else {}
            for key, child in _children(value, name, only):
                self._visit(child, _join(name, key), seen, only)


def _children(value: Any, name: str, stored: set[str] | None) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, tf.random.Generator):
        yield "state", value.state
    elif _is_trackable(value):
        if isinstance(value, tf.train.Checkpoint) and _join(name, "save_counter") in (stored or ()):
            yield "save_counter", value.save_counter  # It is made on first use.
        if isinstance(value, tf.Module):
            yield from (pair for pair in vars(value).items() if not pair[0].startswith("_self_"))
        yield from tf.train.TrackableView.children(value).items()
    elif container := containers.unpack(value):
        yield from containers.entries(container)


def _is_trackable(value: object) -> bool:
    """TensorFlow also wraps plain containers to track them, and those stay containers."""
    is_plain = isinstance(value, list | tuple | Mapping)
    return isinstance(value, tf.Module) or (not is_plain and isinstance(value, _Trackable))


def _is_keras(value: object) -> bool:
    """Whether it is one of Keras 3's objects, which have their own way to be saved."""
    kind: type = type(value)
    return not isinstance(value, tf.Module) and _is_keras_class(kind)


@lru_cache(maxsize=256)
def _is_keras_class(kind: type) -> bool:
    return any(base.__module__ in _KERAS_MODULES for base in kind.__mro__)


def _is_ours(value: object) -> bool:
    if not _is_trackable(value) or runtime_of(value) or _is_keras(value):
        return False
    return isinstance(value, tf.Module) or not hasattr(value, "load_state_dict")


def _keras() -> Any:
    return importlib.import_module("..keras", __package__)


def _own_state(name: str, part: Any) -> tuple[dict[str, Any], _Restore]:
    """The tensors that a trackable itself gives a checkpoint, and what takes them back."""
    what = f"the {type(part).__name__}" + (f" at {name!r}" if name else "")
    if get_registered_saver_name(part):
        raise TypeError(f"{what} writes files of its own; save it with tf.train.Checkpoint")
    if hasattr(part, "get_slot_names"):
        raise TypeError(f"{what} keeps slot variables in the old way; use a Keras 3 optimizer")
    try:
        if trackable_has_serialize_to_tensor(part):
            return _serialized(part)
        return _from_saveables(part)
    except tf.errors.OpError as error:
        raise ValueError(f"TensorFlow cannot save {what}: {error.message:.300}") from error


def _serialized(part: Any) -> tuple[dict[str, Any], _Restore]:
    tensors = {key: _tensor_in(value) for key, value in part._serialize_to_tensors().items()}
    if isinstance(part, tf.train.experimental.PythonState):
        [key] = tensors
        return tensors, lambda loaded: part.deserialize(loaded[key].numpy().decode())
    return tensors, part._restore_from_tensors


def _from_saveables(part: Any) -> tuple[dict[str, Any], _Restore]:
    """TensorFlow's older protocol, in which an object gives `SaveableObject`s or variables."""
    tensors: dict[str, Any] = {}
    restorers = []
    for name, factory in part._gather_saveables_for_checkpoint().items():
        made = factory(name=name) if callable(factory) else factory
        for number, saveable in enumerate(made if isinstance(made, list | tuple) else [made]):
            specs = [saveable] if isinstance(saveable, tf.Variable) else saveable.specs
            own = {f"{name}.{number}.{n}": _tensor_in(spec) for n, spec in enumerate(specs)}
            tensors |= own
            restorers.append((saveable, list(own)))

    def restore(loaded: dict[str, Any]) -> None:
        for saveable, keys in restorers:
            if isinstance(saveable, tf.Variable):
                saveable.assign(loaded[keys[0]])
            else:
                saveable.restore([loaded[key] for key in keys], restored_shapes=None)

    return tensors, restore


def _tensor_in(value: Any) -> Any:
    """A trackable may give a tensor, a `SaveSpec`, or a function that reads one."""
    if isinstance(value, Mapping):
        raise TypeError("it saves slices of a tensor; save it with tf.train.Checkpoint")
    value = getattr(value, "tensor", value)
    return tf.convert_to_tensor(value() if callable(value) else value)


def _storable(tensor: Any) -> Any:
    """An iterator's state is a tensor of variants, which only TensorFlow can turn into bytes."""
    return serialize_inert(tensor) if tensor.dtype == tf.variant else tensor


def _staged(
    name: str, tensors: dict[str, Any], restore: _Restore, stored: Mapping[str, Any]
) -> tuple[dict[str, Array], Callable[[], object] | None]:
    """Arrays of the stored shapes, since a table has any size, and the step that takes them."""
    specs = {key: stored[key] for key in tensors if isinstance(stored.get(key), Spec)}
    if specs and len(specs) < len(tensors):
        raise ValueError(f"{list(_under(name, tensors))} load together or not at all")
    arrays = {}
    for key, tensor in tensors.items():
        is_bytes = tensor.dtype in (tf.variant, tf.string)
        dtype = dtype_named("bytes") if is_bytes else tensor.dtype.as_numpy_dtype
        arrays[key] = np.empty(specs[key].shape if specs else 0, dtype)

    def step() -> None:
        restore({key: _revived(arrays[key], tensor.dtype) for key, tensor in tensors.items()})

    return arrays, step if specs else None


def _revived(array: Array, dtype: Any) -> Any:
    if dtype == tf.variant:
        state = tf.io.parse_tensor(array.item(), tf.variant)
        serialize_inert(state)  # Parsing runs nothing, so this judges what TensorFlow has read.
        return state
    return tf.constant(array, dtype)


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _under(name: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {_join(name, key): value for key, value in entries.items()}


def _inside(name: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    prefix = _join(name, "")
    return {key[len(prefix) :]: value for key, value in entries.items() if key.startswith(prefix)}
