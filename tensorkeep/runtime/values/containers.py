"""Taking apart the objects that are stored as plain dicts, lists and tuples."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

from ..registry import runtime_of, runtimes_in_use
from ..table import PLAIN_TYPES, Container
from ..tree import LITERALS
from . import configs, records
from .codecs import codec_of

SCALARS = LITERALS | {int}


def is_stateful(value: object) -> bool:
    """Whether `value` is a module, an optimizer, or anything else that keeps its state so."""
    if type(value) in PLAIN_TYPES:
        return False
    # A wrapper may pass these on to what it wraps, but a mapping would look them up as keys.
    holder = type(value) if isinstance(value, Mapping | type) else value
    methods = (_attribute(holder, name) for name in ("state_dict", "load_state_dict"))
    # A runtime knows its own best: a Keras layer may be a torch module too.
    return all(map(callable, methods)) and _runtime_container(value) is None


def unpack(value: Any) -> Container | None:
    """The parts of a mapping, a list, a tuple, a record, a config or a runtime's container."""
    if type(value) is Container:
        return value
    if type(value) not in PLAIN_TYPES and (container := _runtime_container(value)):
        return container
    if isinstance(value, Enum):
        return None
    if type(value) not in PLAIN_TYPES and configs.is_config(value):
        plain = unpack(configs.as_written(value))
        return plain and Container(
            plain.keys, plain.values, lambda *parts: configs.assign(value, plain.rebuild(*parts))
        )
    if isinstance(value, Mapping):
        keys = list(value)
        stored = keys if set(map(type, keys)) <= SCALARS else list(map(plain_key, keys))
        return Container(stored, list(value.values()), partial(_rebuild_mapping, value, keys))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Container(value._fields, value, lambda _, values: type(value)(*values))
    if isinstance(value, tuple):
        return Container(None, value, lambda _, values: type(value)(values))
    if isinstance(value, list):
        return Container(None, value, partial(_rebuild_list, value))
    if records.is_record_type(type(value)):
        own = records.attributes_of(value)
        return Container(list(own), list(own.values()), partial(_rebuild_record, value))
    return None


def is_record(value: object) -> bool:
    """Whether `unpack` takes `value` for a dataclass or a pydantic model, and for nothing else."""
    if type(value) in PLAIN_TYPES or isinstance(value, Mapping | tuple | list | Enum):
        return False
    return records.is_record_type(type(value)) and _runtime_container(value) is None


def plain_key(key: Any) -> Any:
    """A dict's key as it comes back from a checkpoint, where an enum is stored as its value."""
    if isinstance(key, Enum) and codec_of(key) is None:
        return plain_key(key.value)
    if type(key) is frozenset:
        return frozenset(map(plain_key, key))
    if isinstance(key, tuple) and codec_of(key) is None:
        return tuple(map(plain_key, key))
    return key


def entries(container: Container) -> Iterable[tuple[Any, Any]]:
    """Each key, or position, with its value."""
    keys = range(len(container.values)) if container.keys is None else container.keys
    return zip(keys, container.values, strict=True)


def holds_tensors(value: object) -> bool:
    """Whether a tensor, or an object with a `state_dict`, is anywhere in `value`."""
    seen: dict[int, object] = {}
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        if runtime_of(value) or is_stateful(value):
            return True
        if container := unpack(value):
            if not set(map(type, container.values)) <= SCALARS:
                waiting += container.values
        elif codec_of(value):  # A namespace, say.
            waiting.append(object.__getstate__(value))  # Its attributes and its slots.
    return False


def _attribute(value: object, name: str) -> object:
    try:
        return getattr(value, name, None)
    except Exception:  # Another library's `__getattr__` may raise anything.
        return None


def _runtime_container(value: object) -> Container | None:
    return next(filter(None, (ops.unpack(value) for ops in runtimes_in_use() if ops.unpack)), None)


def _rebuild_mapping(original: Any, keys: list[Any], _: Any, values: Sequence[Any]) -> object:
    if not isinstance(original, MutableMapping):
        return type(original)(dict(zip(keys, values, strict=True)))
    for key, value in zip(keys, values, strict=True):
        original[key] = value
    return original


def _rebuild_list(original: list[Any], keys: Any, values: Sequence[Any]) -> object:
    original[:] = values
    return original


def _rebuild_record(original: Any, names: Any, values: Sequence[Any]) -> object:
    return records.with_attributes(original, zip(names, values, strict=True))
