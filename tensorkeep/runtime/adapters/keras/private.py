"""All that the adapter uses of Keras's private parts. Look here first when an upgrade breaks it.

Each function says why nothing public serves.
"""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

# Our paths must be those of Keras's own weights files, and Keras does not export what makes them.
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.saving.saving_lib import get_attr_skipset
from keras.src.utils.naming import to_snake_case

__all__ = ["KerasSaveable", "to_snake_case"]

_skipped = cache(get_attr_skipset)  # Each call makes a layer to look at.


def saved_kind(part: Any) -> str:
    """`Layer`, `Sequential` and so on. Keras walks each differently, and exports only some."""
    return str(part._obj_type())


def skipped_attributes(part: Any) -> set[str]:
    """The attributes of its base class, which Keras's own walk passes over."""
    names: set[str] = _skipped(saved_kind(part))
    return names


def attributes_of(value: Any) -> dict[str, Any]:
    """Its attributes, less the records of TensorFlow's tracking, which only a prefix marks."""
    return {name: item for name, item in vars(value).items() if not name.startswith("_self_")}


def is_trackable(value: Any) -> bool:
    """Whether TensorFlow tracks it. The public test would import TensorFlow on any backend."""
    return hasattr(type(value), "_trackable_children")


def layer_variables(layer: Any) -> list[Any]:
    """Those of this layer alone, in saved order. `variables` has its sublayers' too."""
    return [
        *getattr(layer, "_trainable_variables", ()),
        *getattr(layer, "_non_trainable_variables", ()),
    ]


def seed_generators(layer: Any) -> list[Any]:
    """`variables` lists their states, but does not say which those are."""
    return list(getattr(layer, "_seed_generators", ()))


def trained_variables(optimizer: Any) -> list[Any]:
    """An optimizer has no public list of the variables that it was built for."""
    return list(optimizer._trainable_variables)


def possible_moments(optimizer: Any) -> Iterator[Any]:
    """The attributes that may hold moments. `variables` does not say what each moment is for."""
    for name, value in attributes_of(optimizer).items():
        if name not in ("_variables", "_trainable_variables"):
            yield value


def strategy_scope(optimizer: Any) -> Any:
    """On TensorFlow, moments must be made under the optimizer's strategy, which it hides."""
    strategy = getattr(optimizer, "_distribution_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def encode_vocabulary(layer: Any, tokens: list[str], encoding: str) -> None:
    """Rebuild a lookup's table. `set_vocabulary` uses UTF-8, whatever the layer's encoding."""
    words = [word.encode(encoding) for word in tokens[layer._token_start_index() :]]
    layer.lookup_table = layer._lookup_table_from_tokens(words)
