"""The random generators that data sets, collators and samplers hold, and their states.

Each goes by its path, such as "dataset.transforms[0].rng". A stored path is only ever compared with
those that are found in the program's objects, and never followed.

A generator's state does not undo what it has shuffled. So the lists beside one, and those of a
sampler, get a digest, by which a resume sees whether they are as they were.
"""

import contextlib
import json
import random
import warnings
import zlib
from collections import deque
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from logging import Logger
from pathlib import PurePath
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
_LISTS = list, deque, np.ndarray, torch.Tensor
_MAX_DEPTH = 10
_MAX_ITEMS = 32  # A longer list holds samples, and not transforms or data sets.
_MAX_NESTED = 1024  # So do short ones inside each other, once their lengths multiply to more.


class OwnGenerators:
    """Those of this process. They are sought anew each time, since many are made on first use."""

    def __init__(self, dataset: Any = None, collate_fn: Any = None, **others: Any) -> None:
        self._roots = {"dataset": dataset, "collate_fn": collate_fn, **others}

    def paths(self) -> list[str]:
        return list(self._found())

    def states(self) -> States:
        return {path: _state_of(generator) for path, generator in self._generators().items()}

    def digests(self, known: Container[str] = ()) -> dict[str, int]:
        """Of the lists that may have been shuffled. Those `known` need no generator beside them."""
        digests = {}
        for path, members in self._holders():
            is_sampler = path.endswith("sampler")
            may_shuffle = is_sampler or any(_is_a(it, _KINDS) for _, it in members)
            for name, it in members:
                is_list = _is_a(it, _LISTS) or (is_sampler and _is_a(it, dict))
                if is_list and (may_shuffle or path + name in known):
                    digests[path + name] = _digest(it)
        return digests

    def digest_of_samplers(self) -> int:
        """Their counters count as well."""
        of_samplers = (members for path, members in self._holders() if path.endswith("sampler"))
        return _digest(*(it for _, it in chain(*of_samplers) if _is_a(it, (int, dict, *_LISTS))))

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
        """Generators, and the stock collators that will make one from their `seed`."""
        return {
            path: it
            for path, it in self._objects()
            if _is_a(it, _KINDS)
            or (_is_a(it, DataCollatorForLanguageModeling) and it.seed is not None)
        }

    def _holders(self) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
        """The libraries' own classes shuffle nothing in place."""
        for path, it in self._objects():
            if not _is_of(it, "torch.", "accelerate.", "transformers."):
                yield path, _members(it)

    def _objects(self) -> Iterator[tuple[str, Any]]:
        return _find("", self._roots.items(), set(), _MAX_DEPTH, _MAX_NESTED)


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


def check_states(states: States) -> None:
    for path, state in states.items():
        try:
            if state:
                _check_state(state)
        except REFUSALS as error:
            raise ValueError(f"the state of {path!r:.80} is no generator's: {error}") from None


def _check_state(state: bytes) -> None:
    """The kind of generator is not stored, but shows in the form of its state."""
    try:
        tree = json.loads(state)
    except ValueError:
        _set_state(torch.Generator(), state)
        return
    if isinstance(tree, str):
        bytes.fromhex(tree)
    elif isinstance(tree, dict):
        codec_named("numpy.RandomState" if "has_gauss" in tree else "numpy.Generator").decode(tree)
    else:
        _set_state(random.Random(), state)


def _find(
    parent: str, members: Iterable[tuple[str, Any]], seen: set[int], depth: int, room: int
) -> Iterator[tuple[str, Any]]:
    for name, value in members:
        if type(value) in _SCALARS or id(value) in seen or _is_a(value, _OPAQUE):
            continue
        seen.add(id(value))
        yield parent + name, value
        if depth and not _is_a(value, _KINDS):
            left = room // max(len(_items(value)), 1)
            yield from _find(parent + name, _members(value) if left else (), seen, depth - 1, left)


def _is_a(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this asks the object nothing. A proxy might raise or load."""
    return issubclass(type(value), kinds)


def _attributes(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))  # It may have a `__getattr__`.
    except (AttributeError, TypeError):
        return {}


def _items(value: Any) -> list[tuple[Any, Any]]:
    """Of a short container, as its built-in base has them. A subclass might load each."""
    for base in (list, tuple, dict):
        if _is_a(value, base) and base.__len__(value) <= _MAX_ITEMS:
            return list(dict.items(value) if base is dict else enumerate(base.__iter__(value)))
    return []


def _members(value: Any) -> list[tuple[str, Any]]:
    attributes = _attributes(value)
    if _is_a(value, partial):
        attributes |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif _is_a(value, MethodType):
        attributes["__self__"] = value.__self__
    elif _is_a(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                attributes[name] = cell.cell_contents
    elif _is_a(value, SeedableRandomSampler) or _is_of(value, "datasets."):
        # These derive their own draws from the number of the epoch, but may hold a transform.
        attributes = {name: it for name, it in attributes.items() if not _is_a(it, _KINDS)}
    items = [(f"[{key!r}]", item) for key, item in _items(value) if type(key) in _SCALARS]
    return items + [(f".{name}", item) for name, item in attributes.items()]


def _digest(*values: Any) -> int:
    return zlib.crc32(ascii([_excerpt(value) for value in values]).encode())


def _excerpt(value: Any, width: int = 16) -> Any:
    """A few items from all over it, in a form that is the same in every process."""
    if type(value) in _SCALARS or _is_a(value, np.generic | PurePath):
        return value
    if not width:
        return None
    try:
        if _is_a(value, dict):
            return [_excerpt(it, width // 2) for it in islice(dict.values(value), width)]
        if type(value) in (np.ndarray, torch.Tensor) and not value.ndim:
            return _excerpt(value.item(), 0)
        if type(value) in (*_LISTS, tuple):  # A subclass might load an item, or draw for it.
            places = range(0, len(value), len(value) // width + 1)
            return [_excerpt(value[at], width // 2) for at in places]
    except Exception:  # A tensor may have no data, for one.
        return None
    return [it for it in _attributes(value).values() if type(it) is str]


def _is_of(value: Any, *packages: str) -> bool:
    return str(type(value).__module__).startswith(packages)


def _state_of(generator: Any) -> bytes:
    try:
        state = _encode(generator)
        bits = getattr(generator, "_bit_generator", None)
        if type(generator) not in _KINDS or not (bits is None or _is_of(bits, "numpy.")):
            _check_state(state)  # Another library's state must not pass for damage at a resume.
        return state
    except REFUSALS:  # It is a `SystemRandom`, say, or has another library's bit generator.
        return b""


def _encode(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        state = bytes(generator.get_state().numpy().data)
        # Only its device can check an accelerator's state, so that gets a form of its own.
        return state if generator.device.type == "cpu" else json.dumps(state.hex()).encode()
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate()).encode()
    # MessagePack has no room for NumPy's integers of 128 bits.
    return json.dumps(_numpy_codec(generator).encode(generator)).encode()


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        is_raw = generator.device.type == "cpu"
        generator.set_state(as_state(state if is_raw else bytes.fromhex(json.loads(state))))
    elif isinstance(generator, random.Random):
        version, key, gauss = json.loads(state)
        generator.setstate((version, tuple(key), gauss if gauss is None else float(gauss)))
    else:
        codec, tree = _numpy_codec(generator), json.loads(state)
        codec.decode(tree)  # NumPy trusts a state, and this checks it.
        codec.update(generator, tree)


def _numpy_codec(generator: Any) -> Any:
    is_legacy = isinstance(generator, np.random.RandomState)
    return codec_named("numpy.RandomState" if is_legacy else "numpy.Generator")
