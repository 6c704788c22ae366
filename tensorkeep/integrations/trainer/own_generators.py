"""The random generators that data sets, collators and samplers hold, and their states.

Each goes by its path, such as "dataset.transforms[0].rng". A stored path is only ever compared with
those that are found in the program's objects, and never followed.
"""

import contextlib
import json
import random
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from logging import Logger
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeAlias

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import IterableDataset
from transformers import (
    DataCollatorForLanguageModeling,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
)

from ...runtime.values.codecs import codec_named

States: TypeAlias = dict[str, bytes]
"""By path. A state that could not be kept is empty."""

REFUSALS = ValueError, TypeError, LookupError, OverflowError, RuntimeError
"""What a generator raises for a state that is not one of its kind."""

_KINDS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_SCALARS = frozenset({NoneType, bool, int, float, str, bytes})
# The search runs at every step, so it keeps out of what is large and is no part of the data.
_OPAQUE = type, ModuleType, Logger, PreTrainedModel, PreTrainedTokenizerBase, Trainer
_MAX_DEPTH = 10
_MAX_ITEMS = 32  # A longer list holds samples, and not transforms or data sets.


class OwnGenerators:
    """Those of this process. They are sought anew each time, since many are made on first use."""

    def __init__(self, dataset: Any = None, collate_fn: Any = None, **others: Any) -> None:
        self._roots = {"dataset": dataset, "collate_fn": collate_fn, **others}

    def paths(self) -> list[str]:
        return list(self._found())

    def states(self) -> States:
        return {path: _state_of(generator) for path, generator in self._generators().items()}

    def rehearse(self, states: States) -> None:
        """Make a batch and drop it, so that no first use will make or seed a generator later on."""
        dataset, collate = self._roots["dataset"], self._roots["collate_fn"]
        is_needed = any(path.startswith(("dataset", "collate_fn")) for path in states)
        if is_needed and not isinstance(dataset, IterableDataset):  # Reading may use up a stream.
            # It may take no such index or batch. Then `restore` names what is missing.
            with contextlib.suppress(Exception):
                collate([dataset[0]])

    def restore(self, states: States) -> None:
        for path, collator in self._found().items():
            if isinstance(collator, DataCollatorForLanguageModeling):
                collator.generator = None
                if f"{path}.generator" in states:
                    collator.create_rng()
        generators = self._generators()
        lost = states.keys() ^ generators.keys()
        for path in states.keys() & generators.keys():
            try:
                _set_state(generators[path], states[path])
            except REFUSALS:
                lost.add(path)
        warn_of_paths(lost)

    def _generators(self) -> dict[str, Any]:
        return {path: each for path, each in self._found().items() if isinstance(each, _KINDS)}

    def _found(self) -> dict[str, Any]:
        return dict(_find("", self._roots.items(), set(), _MAX_DEPTH))


def warn_of(source: str) -> None:
    warnings.warn(
        f"This resume may differ from an unbroken run: it cannot replay the draws of {source}",
        stacklevel=3,
    )


def warn_of_paths(paths: Iterable[str]) -> None:
    if listed := ", ".join(sorted(paths)):
        warn_of(f"the data's own random generators, at {listed:.500}")


def as_state(data: bytes) -> Any:
    """For a torch generator."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _find(
    parent: str, members: Iterable[tuple[str, Any]], seen: set[int], depth: int
) -> Iterator[tuple[str, Any]]:
    """Generators, and the stock collators that will make one from their `seed`."""
    for name, value in members:
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _KINDS):
            yield parent + name, value
        elif depth and not isinstance(value, _OPAQUE):
            if isinstance(value, DataCollatorForLanguageModeling) and value.seed is not None:
                yield parent + name, value
            yield from _find(parent + name, _members(value), seen, depth - 1)


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        if len(value) > _MAX_ITEMS:
            return []
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        return [(f"[{key!r}]", item) for key, item in items if type(key) in _SCALARS]
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, partial):
        attributes |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, MethodType):
        attributes["__self__"] = value.__self__
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                attributes[name] = cell.cell_contents
    elif isinstance(value, SeedableRandomSampler) or _is_of_datasets(value):
        # These derive their own draws from the number of the epoch, but may hold a transform.
        attributes = {name: it for name, it in attributes.items() if not isinstance(it, _KINDS)}
    return [(f".{name}", item) for name, item in attributes.items()]


def _is_of_datasets(value: Any) -> bool:
    return str(type(value).__module__).startswith("datasets.")


def _state_of(generator: Any) -> bytes:
    try:
        if isinstance(generator, torch.Generator):
            return bytes(generator.get_state().numpy().data)
        if isinstance(generator, random.Random):
            return json.dumps(generator.getstate()).encode()
        # MessagePack has no room for NumPy's integers of 128 bits.
        return json.dumps(_numpy_codec(generator).encode(generator)).encode()
    except REFUSALS:  # It is a `SystemRandom`, say, or has another library's bit generator.
        return b""


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(as_state(state))
    elif isinstance(generator, random.Random):
        version, key, gauss = json.loads(state)
        generator.setstate((version, tuple(key), gauss))
    else:
        codec, tree = _numpy_codec(generator), json.loads(state)
        codec.decode(tree)  # NumPy trusts a state, and this checks it.
        codec.update(generator, tree)


def _numpy_codec(generator: Any) -> Any:
    is_legacy = isinstance(generator, np.random.RandomState)
    return codec_named("numpy.RandomState" if is_legacy else "numpy.Generator")
