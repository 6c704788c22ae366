"""Flat dicts of dotted names, which are how Keras's and TensorFlow's objects are stored."""

from collections.abc import Mapping
from typing import Any


def prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}{name}": value for name, value in named.items()}


def below(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """The items whose names start with `prefix`, under the rest of their names."""
    return {name[len(prefix) :]: v for name, v in named.items() if name.startswith(prefix)}
