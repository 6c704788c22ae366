"""Which variables a Keras optimizer is for, and which of its moments belong to each.

Keras stores moments by position, and so swaps them when a model makes its layers in another order.
We also store a label for each variable: its model's name in the tree, a colon, and its path there.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import keras
import msgspec

from ...registry import runtime_of
from ...tree.names import join
from ...values.containers import Parts, parts_of, walk
from . import private
from .steps import own_store, own_variables
from .walk import Walk

UNBUILT = "that has yet to make its variables; call its build(model.trainable_variables) first"


class Record(msgspec.Struct):
    """What is stored beside an optimizer's variables, as JSON."""

    kind: str | None = None
    moments: dict[str, list[int]] = {}
    """For each variable that it trains, by label, the positions of its own that belong to that."""


class Trainables:
    """The models and loose variables that an optimizer may be for."""

    def __init__(self, tree: Any, layers: Walk | None = None) -> None:
        """`layers` is the walk of `tree`, if this is a model."""
        self._parts = dict(_trainables_in(tree))
        self.variables: dict[str, Any] = {}
        """By label, in the order in which their models list them."""
        for name, part in self._parts.items():
            if isinstance(part, keras.Layer):
                paths = _paths(layers or Walk(part, {}))
                found = {paths[id(v)]: v for v in part.variables if id(v) in paths}
            else:
                found = {"": part} if runtime_of(part) else {}
            self.variables |= {f"{name}:{path}": variable for path, variable in found.items()}

    def record_of(self, optimizer: Any) -> str:
        return msgspec.json.encode(Record(kind_of(optimizer), self._moments(optimizer))).decode()

    def build(self, optimizer: Any, stored: Mapping[str, Any], record: Record) -> None:
        """Build a fresh optimizer as the stored one was, if it is clear what for."""
        if optimizer.built or not (record.moments or len(stored) > len(optimizer.variables)):
            return
        compiled = [p for p in self._parts.values() if getattr(p, "optimizer", None) is optimizer]
        named = [v for label, v in self.variables.items() if label in record.moments]
        is_named = 0 < len(named) == len(record.moments) and all(v.trainable for v in named)
        groups = _groups(compiled or list(self._parts.values()))
        # `fit` needs the optimizer of a compiled model to be built for all that it trains.
        is_named = is_named and (not compiled or _ids(named) in map(_ids, groups))
        with private.strategy_scope(optimizer):
            if is_named:
                fitting = [] if _would_fit(optimizer, named, stored) is False else [named]
            else:
                fitting = [g for g in groups if _would_fit(optimizer, g, stored, in_order=True)]
            if len(fitting) == 1:
                optimizer.build(fitting[0])

    def in_stored_order(self, optimizer: Any, record: Record) -> list[Any]:
        """The optimizer's variables, with each moment where that of its variable is stored."""
        variables = list(optimizer.variables)
        ours, theirs = self._moments(optimizer), record.moments
        if ours.keys() != theirs.keys():  # The model may have another name in this tree.
            ours, theirs = _without_models(ours), _without_models(theirs)
        positions = [sorted(n for own in side.values() for n in own) for side in (ours, theirs)]
        if _counts(ours) != _counts(theirs) or positions[0] != positions[1]:
            return variables
        ordered = variables.copy()
        for label, own in ours.items():
            for position, stored_position in zip(own, theirs[label], strict=True):
                ordered[stored_position] = variables[position]
        return ordered

    def _moments(self, optimizer: Any) -> dict[str, list[int]]:
        """The `Record.moments` of an optimizer, or none if it trains a variable with no label."""
        labels = {id(v): label for label, v in reversed(self.variables.items())}
        trained = private.trained_variables(optimizer) if optimizer.built else []
        if not all(id(variable) in labels for variable in trained):
            return {}
        moments: dict[str, list[int]] = {labels[id(variable)]: [] for variable in trained}
        owners = {id(moment): id(variable) for variable, moment in _owned(optimizer)}
        for position, moment in enumerate(optimizer.variables):
            if (label := labels.get(owners.get(id(moment), 0))) in moments:
                moments[label].append(position)
        return moments


def read_record(stored: object) -> Record:
    try:
        return msgspec.json.decode(stored, type=Record) if isinstance(stored, str) else Record()
    except msgspec.DecodeError as error:
        raise ValueError(f"its 'built_for' cannot be read: {error}") from error


def kind_of(optimizer: Any) -> str:
    inner = getattr(optimizer, "inner_optimizer", None)
    return type(optimizer).__name__ + ("" if inner is None else f"({kind_of(inner)})")


def fit(variables: Sequence[Any], stored: Mapping[str, Any]) -> bool:
    """Whether one tensor is stored for each variable, with its shape unless it is not selected."""
    return len(variables) == len(stored) and all(
        (entry := stored.get(str(number))) is ...
        or getattr(entry, "shape", None) == tuple(variable.shape)
        for number, variable in enumerate(variables)
    )


def _would_fit(
    optimizer: Any, variables: list[Any], stored: Mapping[str, Any], *, in_order: bool = False
) -> bool | None:
    """Tried on a twin, since an optimizer can be built only once. None if none can be made."""
    try:
        twin = type(optimizer).from_config(optimizer.get_config())
        twin.build(variables)
    except (NotImplementedError, TypeError, ValueError):
        return None
    ours = [tuple(value.shape) for value in own_store(twin).values()]
    theirs = [getattr(entry, "shape", ()) for entry in stored.values()]
    return ours == theirs if in_order else sorted(ours) == sorted(theirs)


def _owned(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Each variable with a moment of its own. Optimizers keep them in lists, or by path."""
    trained = private.trained_variables(optimizer)
    for value in private.possible_moments(optimizer):
        if isinstance(value, list) and len(value) == len(trained):
            yield from zip(trained, value, strict=True)
        elif isinstance(value, dict):
            for variable in trained:
                yield variable, value.get(getattr(variable, "path", None))
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, keras.Optimizer):
                yield from _owned(inner)


def _paths(layers: Walk) -> dict[int, str]:
    return {
        id(variable): f"{prefix}{number}"
        for prefix, part in reversed(layers.parts.items())
        if isinstance(part, keras.Layer)
        for number, variable in enumerate(own_variables(part))
    }


def _trainables_in(tree: Any) -> Iterator[tuple[str, Any]]:
    """Each Keras layer, `tf.Module` and trainable variable that is not part of a layer."""
    for path, value in walk(tree, _parts_outside_layers):
        if runtime_of(value):
            is_trainable = getattr(value, "trainable", False)
        else:
            is_module = _is_tracked_object(value) and hasattr(value, "trainable_variables")
            is_trainable = is_module or isinstance(value, keras.Layer)
        if is_trainable and not isinstance(value, keras.Optimizer | keras.Metric):
            yield reduce(join, path, ""), value


def _parts_outside_layers(value: Any) -> Parts:
    if isinstance(value, keras.Layer | keras.Optimizer | keras.Metric) or runtime_of(value):
        return ()
    return private.attributes_of(value).items() if _is_tracked_object(value) else parts_of(value)


def _is_tracked_object(value: Any) -> bool:
    """TensorFlow also wraps plain containers to track them, and those stay containers."""
    return private.is_trackable(value) and not isinstance(value, Mapping | Sequence)


def _groups(parts: list[Any]) -> list[list[Any]]:
    """What an optimizer is usually for: one model, or everything."""
    models = [list(p.trainable_variables) for p in parts if hasattr(p, "trainable_variables")]
    everything = {id(v): v for p in parts for v in getattr(p, "trainable_variables", [p])}
    groups = [*models, list(everything.values())]
    return list({_ids(group): group for group in groups if group}.values())


def _ids(variables: list[Any]) -> tuple[int, ...]:
    return tuple(map(id, variables))


def _without_models(moments: dict[str, list[int]]) -> dict[str, list[int]]:
    paths = {label.rpartition(":")[2]: own for label, own in moments.items()}
    return paths if len(paths) == len(moments) else moments


def _counts(moments: dict[str, list[int]]) -> dict[str, int]:
    return {label: len(own) for label, own in moments.items()}
