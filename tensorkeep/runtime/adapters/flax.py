"""flax.nnx's modules, optimizers, metrics and variables, which change in place.

They are pytrees too, but rebuilding one would leave the user's own object as it was, and untie its
variables. They are stored under the keys that `nnx.state` gives them.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx

from ..registry import runtime_of
from ..table import Container, Spec
from .jax_cells import Cell

_NODE = getattr(nnx, "Pytree", None) or nnx.Object  # It was renamed in Flax 0.11.
_BOOKKEEPING = ("_pytree__", "_object__")

_cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()


def unpack(value: Any) -> Container | None:
    if isinstance(value, nnx.Variable):
        return Container(["value"], [_content_of(value)], partial(_set_content, value))
    return _container(value, _attributes(value)) if _is_node(value) else None


def state_of(target: Any, outline: Callable[[], Any], into: Any) -> Container | None:
    """Besides the layout of `unpack`, a node takes that of a pure dict, and that of its pytree."""
    if isinstance(target, nnx.Variable) or not _is_node(target):
        return None
    stored = outline()
    if isinstance(stored, list):
        return _container(target, _pytree_children(target), by_position=True)
    if not isinstance(stored, dict):
        return None
    attributes = _attributes(target)
    for key, part in attributes.items():
        if isinstance(part, nnx.Variable) and isinstance(stored.get(key), Spec):
            attributes[key] = _content_of(part)
    for key, part in _data_of(target).items():
        if key not in attributes and key in stored and _fills_a_blank(stored[key]):
            attributes[key] = part
    # A pytree also lists what is empty, such as the bias of a layer that has none.
    empty = [key for key, entry in stored.items() if not list(_leaves(entry))]
    return _container(target, attributes, ignored=empty)


def _is_node(value: object) -> bool:
    # Keras can make its layers nnx modules, and still has its own way to save them.
    return isinstance(value, _NODE) and not hasattr(type(value), "save_own_variables")


def _attributes(node: Any) -> dict[Any, Any]:
    """The attributes that hold state. The items of an `nnx.List` have numbers for keys."""
    if jax.tree_util.is_tree_node(type(node)):
        return {key: part for key, part in _data_of(node).items() if jax.tree.leaves(part)}
    found = sorted(pair for pair in vars(node).items() if not pair[0].startswith(_BOOKKEEPING))
    return {key: part for key, part in found if jax.tree.leaves(nnx.state([part]))}


def _data_of(node: Any) -> dict[Any, Any]:
    children = _pytree_children(node) if jax.tree_util.is_tree_node(type(node)) else {}
    return {key: part for key, part in children.items() if not str(key).startswith(_BOOKKEEPING)}


def _pytree_children(node: Any) -> dict[Any, Any]:
    pairs, _ = jax.tree_util.tree_flatten_with_path(node, lambda part: part is not node)
    return {
        key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.name: child
        for (key,), child in pairs
    }


def _container(
    node: Any, parts: dict[Any, Any], *, by_position: bool = False, ignored: Sequence[Any] = ()
) -> Container:
    def rebuild(keys: Any, values: Sequence[Any]) -> Any:
        for (key, old), new in zip(parts.items(), values, strict=True):
            is_in_a_variable = isinstance(vars(node)[str(key)], nnx.Variable)
            if new is not old and not is_in_a_variable and not str(key).startswith(_BOOKKEEPING):
                vars(node)[str(key)] = new
        return node

    keys = None if by_position else list(parts)
    return Container(keys, list(parts.values()), rebuild, ignored=ignored)


def _content_of(variable: Any) -> Any:
    """An array comes in a cell, the same one each time, so that shared variables count as tied."""
    content = variable.get_raw_value() if hasattr(variable, "get_raw_value") else variable.raw_value
    if not isinstance(content, jax.Array | jax.ShapeDtypeStruct):
        return content
    cell = _cells.get(id(variable))
    if cell is None or cell.array is not content:
        cell = _cells[id(variable)] = Cell(content, variable, partial(nnx.update, variable))
    return cell


def _set_content(variable: Any, keys: Any, values: Sequence[Any]) -> Any:
    [content] = values
    is_filled = runtime_of(content) and content is _content_of(variable)
    if not (is_filled or isinstance(content, Cell)):
        nnx.update(variable, content)
    return variable


def _fills_a_blank(outline: Any) -> bool:
    """Whether an attribute that is None can take it. Variables and modules cannot be made up."""
    kinds = set(map(type, _leaves(outline)))
    return isinstance(outline, Spec) or bool(kinds and Spec not in kinds)


def _leaves(outline: Any) -> Iterator[Any]:
    if isinstance(outline, dict | list | tuple):
        for part in outline.values() if isinstance(outline, dict) else outline:
            yield from _leaves(part)
    elif outline is not None:
        yield outline
