"""The steps in which one Keras layer or optimizer saves and loads what is its own.

They are its methods `save_own_variables`, `load_own_variables`, `save_assets` and `load_assets`.
"""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ...dtypes import Array
from ...registry import runtime_of
from .private import layer_variables


def own_variables(part: Any) -> list[Any]:
    return list(part.variables) if isinstance(part, keras.Optimizer) else layer_variables(part)


def own_store(part: Any) -> dict[str, Any]:
    """What `save_own_variables` gives. Variables and tensors are not copied."""
    if isinstance(part, keras.Optimizer) and not has_own_steps(part):
        return numbered(part.variables)  # Its `save_own_variables` would copy each one.
    store: dict[Any, Any] = {}
    part.save_own_variables(store)
    return {str(key): v if runtime_of(v) else np.asarray(v) for key, v in store.items()}


def has_load_step(part: Any) -> bool:
    """Whether `load_own_variables` may do more than assign the variables."""
    step = getattr(part.load_own_variables, "__func__", None)
    return has_own_steps(part) or step is not keras.Layer.load_own_variables


def run_load_step(part: Any, store: Mapping[str, Any]) -> None:
    convert = keras.ops.convert_to_numpy if has_own_steps(part) else _tensor_in
    part.load_own_variables(
        {key: v if isinstance(v, np.ndarray) else convert(v) for key, v in store.items()}
    )


def numbered(values: Iterable[Any]) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(values)}


def is_keras_own(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("keras.")


def has_own_steps(part: Any) -> bool:
    """Whether its class has steps other than those that come with Keras."""
    return not (is_keras_own(part.save_own_variables) and is_keras_own(part.load_own_variables))


def _tensor_in(value: Any) -> Any:
    return value.value if isinstance(value, keras.Variable) else value


def own_assets(layer: Any) -> dict[str, Array]:
    if not hasattr(layer, "save_assets"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in files}


def load_assets(layer: Any, files: Mapping[str, Array]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            data.tofile(path)
        layer.load_assets(folder)
