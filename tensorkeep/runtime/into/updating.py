"""The targets of `into=` that take on whatever is stored, and are updated in place."""

import copy
import io
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ..table import Container
from ..tree import (
    MAPPINGS,
    SKIPPED,
    Node,
    build,
    children,
    has_separate_parts,
    has_tensors,
    is_codec,
    is_partly_skipped,
    without_codecs,
)
from ..tree.names import join
from ..values import configs, records
from ..values.containers import holds_tensors, is_record, plain_key
from .misfits import Misfits
from .retyping import NAMESPACES, filled, retyped, usual

_REFILLED = (dict, list, set, deque, bytearray, io.BytesIO)


def refill(target: Any, value: Any) -> Any:
    """`target`, made to hold just what `value` does. Or `value`, if the target cannot."""
    if configs.is_config(target) and type(value) is type(configs.as_written(target)):
        return configs.assign(target, value)
    if not issubclass(type(value), _REFILLED) or type(target) is not type(value) or target is value:
        return value
    if isinstance(target, io.BytesIO):
        if target.closed:
            return value
        target.seek(0)
        target.write(value.getbuffer())
        target.truncate()
        target.seek(value.tell())
    elif isinstance(target, deque) and target.maxlen != value.maxlen:
        return value
    else:
        target.clear()
        if isinstance(target, dict | set):
            target.update(value)
        else:
            target.extend(value)
        if hasattr(value, "default_factory"):
            target.default_factory = value.default_factory
    return target


def room_for(target: Any, node: Node, name: str, misfits: Misfits) -> Container | None:
    """What to fill of a namespace, a config or a record: a place for each stored attribute.

    None for any other target. Raises `ValueError` if a config cannot hold the stored values.
    """
    if is_codec(node) and not (type(target) in NAMESPACES and _is_namespace(node)):
        return None
    is_mapping = _is_mapping(node)
    if type(target) in NAMESPACES and is_mapping:
        return _whole(vars(target), node, name, misfits, partial(_set_attributes, target))
    if is_mapping and is_record(target):
        return _record(target, node, name, misfits)
    if configs.is_config(target) and (inside := children(node)):
        own = configs.as_written(target)
        if is_mapping != isinstance(own, dict):
            return None
        if not has_tensors(node) and not is_partly_skipped(node):  # A trial, before any change.
            configs.assign(copy.deepcopy(target), retyped(build(node), own))
        if is_mapping:
            return _whole(own, node, name, misfits, partial(configs.assign, target))
        places = [*own, *[None] * len(inside[1])][: len(inside[1])]
        places = [
            _place(place, item, join(name, at), misfits)
            for at, (place, item) in enumerate(zip(places, inside[1], strict=True))
        ]
        return Container(None, places, lambda _, values: configs.assign(target, values))
    return None


def _is_namespace(node: Node) -> bool:
    return has_separate_parts(node) and _is_mapping(node)


def _is_mapping(node: Node) -> bool:
    node = without_codecs(node)
    return type(node) is list and node[0] in MAPPINGS


def _stored_items(node: Node) -> dict[Any, Node]:
    return dict(zip(*children(without_codecs(node)) or (), strict=True))


def _record(record: Any, node: Node, name: str, misfits: Misfits) -> Container:
    """Only the fields are required. Other attributes come and go, and were not always stored."""
    stored, fields = _stored_items(node), records.fields_of(type(record))
    own = records.attributes_of(record)
    places = {key: value for key, value in own.items() if key in stored or key in fields}
    if records.is_frozen(record):  # It is replaced by a copy, so its own values stay as they are.
        places |= {
            key: copy.copy(value)
            for key, value in places.items()
            if isinstance(value, _REFILLED) and not holds_tensors(value)
        }
    for key, item in stored.items():
        if item is not SKIPPED and records.takes_attribute(record, key):
            place = places.setdefault(key, None)
            if type(place) is dict and not has_tensors(item) and not holds_tensors(place):
                places[key] = _place(place, item, join(name, key), misfits)
    return Container(
        list(places),
        list(places.values()),
        lambda keys, values: filled(record, dict(zip(places, values, strict=True))),
    )


def _whole(
    own: dict[Any, Any], node: Node, name: str, misfits: Misfits, commit: Callable[[Any], Any]
) -> Container:
    """A place for each stored key. `commit` is given a dict of what they hold in the end."""
    own_keys = {plain_key(key): key for key in own}
    places = {}
    for key, item in _stored_items(node).items():
        if key in own_keys:
            places[key] = _place(own[own_keys[key]], item, join(name, key), misfits)
        elif item is not SKIPPED:
            places[key] = None
    for key, own_key in own_keys.items():
        if key not in places:
            # A plain value that is not stored goes, unless the caller asked to spare it.
            is_spared = not misfits.strict or not misfits.is_wanted(join(name, key))
            if is_spared or holds_tensors(own[own_key]):
                places[key] = own[own_key]
    usual_key = usual(own)
    keys = [own_keys[key] if key in own_keys else retyped(key, usual_key) for key in places]
    return Container(
        list(places),
        list(places.values()),
        lambda _, values: commit(dict(zip(keys, values, strict=True))),
    )


def _place(value: Any, node: Node, name: str, misfits: Misfits) -> Any:
    """What stands for `value` inside a target that is updated whole."""
    if type(value) is dict and not is_codec(node) and _is_mapping(node):
        return _whole(value, node, name, misfits, partial(refill, value))
    if has_tensors(node) and isinstance(value, list | tuple) and not holds_tensors(value):
        return None
    return value


def _set_attributes(namespace: Any, attributes: dict[str, Any]) -> Any:
    refill(vars(namespace), attributes)
    return namespace
