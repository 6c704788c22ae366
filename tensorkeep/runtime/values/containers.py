"""Taking apart the objects that are stored as plain dicts, lists and tuples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from functools import partial
from typing import Any, TypeAlias

from ..registry import runtime_of, runtimes_in_use
from ..table import PLAIN_TYPES, SCALARS, Container
from . import configs, records
from .codecs import codec_of

Parts: TypeAlias = Iterable[tuple[Any, Any]]
"""Keys, or positions, with their values."""


def is_stateful(value: object) -> bool:
    """Whether `value` is a module, an optimizer, or anything else that keeps its state so."""
    if type(value) in PLAIN_TYPES:
        return False
    # A wrapper may pass these on to what it wraps, but a mapping would look them up as keys.
    holder = type(value) if isinstance(value, Mapping | type) else value
    methods = (_attribute(holder, name) for name in ("state_dict", "load_state_dict"))
    # A runtime's own container wins, since a Keras layer may be a torch module too.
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
        return Container.of(records.attributes_of(value), partial(records.with_attributes, value))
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


def entries(container: Container) -> Parts:
    keys = range(len(container.values)) if container.keys is None else container.keys
    return zip(keys, container.values, strict=True)


def parts_of(value: object) -> Parts:
    """What is inside a container, or the attributes of a value with a codec, such as a namespace.

    A container of plain scalars yields nothing, since no search is for those.
    """
    if container := unpack(value):
        return () if set(map(type, container.values)) <= SCALARS else entries(container)
    return records.instance_attributes(value).items() if codec_of(value) else ()


def walk(
    root: object, parts: Callable[[Any], Parts] = parts_of
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each object in the user's state once, with its path, in the order that a save takes.

    Plain scalars are left out. `parts` opens an object only after it has been yielded, so a search
    that stops early opens nothing further.
    """
    seen = {id(root): root}  # This keeps each object alive, or a later one could reuse its id.
    yield (), root
    stack: list[tuple[tuple[Any, ...], Iterator[tuple[Any, Any]]]] = [((), iter(parts(root)))]
    while stack:
        path, waiting = stack[-1]
        for key, value in waiting:
            if type(value) not in SCALARS and id(value) not in seen:
                seen[id(value)] = value
                yield (inner := (*path, key)), value
                stack.append((inner, iter(parts(value))))
                break
        else:
            stack.pop()


def holds_tensors(value: object) -> bool:
    """Whether a tensor, or an object with a `state_dict`, is anywhere in `value`."""
    if type(value) in SCALARS:
        return False
    return any(runtime_of(part) or is_stateful(part) for _, part in walk(value))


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
