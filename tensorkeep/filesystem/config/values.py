"""Giving a value the type that a plugin's `init` annotates. Text is read as people type it."""

import json
import numbers
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ...util.units import parse_duration, parse_size, suggestion

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)
_SCALARS: dict[Any, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text, in quotes"),
}


def convert(annotation: Any, value: object) -> Any:
    """`value` as `annotation` wants it, or a `ValueError` that says what it must be.

    What cannot be judged is passed on as it is, for the plugin to judge.
    """
    kinds = [kind for kind in _alternatives(annotation) if kind is not types.NoneType]
    if isinstance(value, str) and str in kinds:
        return value
    complaints = []
    for kind in kinds:
        try:
            return _convert(kind, value)
        except ValueError as complaint:
            complaints.append(complaint)
    if complaints:
        raise complaints[0]
    return value


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _convert(kind: Any, value: object) -> Any:
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        return _choose(typing.get_args(kind), value)
    if isinstance(value, str):
        return _from_text(origin, value)
    if origin is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if origin in _SCALARS:
        accepted, description = _SCALARS[origin]
        if not isinstance(value, accepted) or (isinstance(value, bool) and origin is not bool):
            return _from_number(origin, value, description)
    return value


def _from_number(kind: type, value: object, description: str) -> Any:
    """The lossless cases, such as 1 for True and 8e6 for a count of bytes."""
    if (kind, type(value)) in ((bool, int), (int, float)):
        try:
            if kind(value) == value:
                return kind(value)
        except (OverflowError, ValueError):
            pass
    raise ValueError(f"must be {description}")


def _choose(choices: Sequence[Any], value: object) -> Any:
    by_text = {str(choice).lower(): choice for choice in choices}
    text = str(value).strip().lower()
    if text not in by_text:
        raise ValueError(f"is not a choice; {suggestion(text, map(str, choices))}")
    return by_text[text]


def _from_text(kind: Any, text: str) -> Any:
    if kind is bool:
        if text.strip().lower() not in _TRUTH:
            raise ValueError("must be true or false")
        return _TRUTH[text.strip().lower()]
    if kind is int or kind is float:
        return _number(kind, text)
    if not isinstance(kind, type):
        return text
    if issubclass(kind, os.PathLike) and kind is not os.PathLike:
        return kind(text)  # type: ignore[call-arg]
    if kind is bytes:
        return text.encode()
    if issubclass(kind, Mapping):
        return _json(text, dict, 'a table, such as {"name": "value"}')
    if issubclass(kind, Sequence) and not issubclass(kind, str):
        items = _json(text, list, 'a list, such as ["a", "b"]')
        return tuple(items) if kind is tuple else items
    return text


def _number(kind: type, text: str) -> Any:
    try:
        return kind(text)
    except ValueError:
        pass
    try:
        return parse_size(text) if kind is int else parse_duration(text)
    except ValueError:
        with_unit = "a size such as 64MiB" if kind is int else "a duration such as 30s"
        raise ValueError(f"must be {_SCALARS[kind][1]}, or {with_unit}") from None


def _json(text: str, kind: type, description: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise ValueError(f"must be {description}")
    return value
