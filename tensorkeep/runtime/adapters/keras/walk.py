"""The layers and optimizers inside a Keras object, under the paths of Keras's own weights files."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from .private import KerasSaveable, attributes_of, saved_kind, skipped_attributes, to_snake_case

_ORDER = "order"


class Walk:
    """Each part once, with the prefix of its names: `encoder.layers.dense_1.`.

    A part is known by its attribute, or in a list by its class and how many of that came before.
    Its own name would not do, since that depends on how many layers the process has made.
    """

    def __init__(self, root: Any, stored: Mapping[Any, Any]) -> None:
        self.parts: dict[str, Any] = {}
        self.orders: dict[str, str] = {}
        """The keys of each dict of parts, to store. Keras takes its values in the order in which
        they were added, and so would swap two that another process adds the other way round."""
        self._stored = stored
        self._seen: dict[int, Any] = {}
        self._visit(root, "")

    def _visit(self, value: Any, prefix: str) -> None:
        if not isinstance(value, KerasSaveable | list | tuple | dict) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, KerasSaveable):
            self.parts[prefix] = value
            for name, child in _attributes(value):
                self._visit(child, f"{prefix}{name}.")
        elif isinstance(value, dict):
            self._visit_dict(value, prefix)
        else:
            self._visit_items(value, prefix)

    def _visit_dict(self, items: dict[Any, Any], prefix: str) -> None:
        by_key = {repr(key): item for key, item in items.items()}
        if len(items) < 2 or not all(isinstance(key, str) for key in items):
            self._visit_items(list(items.values()), prefix)
            return
        stored = self._stored.get(prefix + _ORDER)
        keys = stored.split("\n") if isinstance(stored, str) else []
        keys = keys if sorted(keys) == sorted(by_key) else list(by_key)
        count = len(self.parts)
        self._visit_items([by_key[key] for key in keys], prefix)
        if len(self.parts) > count + 1:
            self.orders[prefix + _ORDER] = "\n".join(keys)

    def _visit_items(self, items: Any, prefix: str) -> None:
        counts: Counter[str] = Counter()
        for item in items:
            is_part = isinstance(item, KerasSaveable)
            if is_part or isinstance(item, list | tuple | dict):
                name = to_snake_case(type(item).__name__) if is_part else "container"
                number = f"_{counts[name]}" if counts[name] else ""
                counts[name] += 1
                self._visit(item, f"{prefix}{name}{number}.")


def added_attributes(part: Any) -> dict[str, Any]:
    """The attributes that its base class does not have."""
    skipped = skipped_attributes(part)
    return {name: value for name, value in attributes_of(part).items() if name not in skipped}


def _attributes(part: Any) -> Iterator[tuple[str, Any]]:
    """In the order of Keras's own walk, which decides the path of a part that has several."""
    if saved_kind(part) in ("Sequential", "Functional"):
        yield "layers", part.layers
    # Keras goes through the alphabet, and so knows a subclassed model's layers by their position
    # in `layers` if their attributes come after that word. Here every attribute comes before it.
    names = set(dir(part)) - skipped_attributes(part) - {"layers"}
    for name in sorted(names, key=lambda name: (name.startswith("_"), name)):
        if not name.startswith("__") and (value := _attribute(part, name)) is not None:
            yield name, value
    yield "layers", _attribute(part, "layers")
    yield "_layers", _attribute(part, "_layers")  # Those in a set, which Keras passes over.


def _attribute(part: Any, name: str) -> Any:
    with contextlib.suppress(Exception):  # A property may raise anything before a layer is built.
        return getattr(part, name)
