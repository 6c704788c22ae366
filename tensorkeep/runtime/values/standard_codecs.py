"""Codecs for the standard types that training state tends to hold, random generators too."""

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import random
import types
import uuid
import zoneinfo
from collections.abc import Iterable
from operator import attrgetter, index
from typing import Any

import numpy as np

from ..dtypes import dtype_named, name_of_dtype
from ..ranks import PER_RANK
from ..table import Codec, taking

_FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)}
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
# Making a range, a fraction or a seed sequence takes time with the square of these sizes.
_MAX_BITS = 1 << 16
_MAX_POOL_SIZE = 1024
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_POSITIONS = {"pos": 624, "buffer_pos": 4}
_SEEDS = "seed_seq"
_SEED_FIELDS = ("entropy", "spawn_key", "pool_size", "n_children_spawned")


def _by_position(cls: type, name: str, *attributes: str) -> Codec:
    return Codec(cls, name, attrgetter(*attributes), taking(tuple, lambda values: cls(*values)))


def _of_integers(cls: type, name: str, *attributes: str) -> Codec:
    def checked(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
        if any(index(number).bit_length() > _MAX_BITS for number in numbers):
            raise ValueError(f"a {name} is limited to integers of {_MAX_BITS:,} bits")
        return numbers

    parts = attrgetter(*attributes)
    return Codec(
        cls, name, lambda value: checked(parts(value)), taking(tuple, lambda n: cls(*checked(n)))
    )


def _as_text(cls: type, name: str) -> Codec:
    return Codec(cls, name, str, taking(str, cls))


def _by_keyword(cls: type, name: str, *attributes: str) -> Codec:
    def encode(value: Any) -> dict[str, Any]:
        return {a: getattr(value, a) for a in attributes} if attributes else dict(vars(value))

    return Codec(cls, name, encode, taking(dict, lambda values: cls(**values)))


def _in_order(items: Any) -> list[Any]:
    """A set's own order differs between processes, and ranks must agree on a tree."""
    return sorted(items, key=repr)


def _encode_defaultdict(value: collections.defaultdict[Any, Any]) -> dict[str, Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise TypeError("its default_factory is code, which is never stored; save dict(value)")
    return {"factory": factory and factory.__name__, "items": dict(value)}


def _decode_defaultdict(tree: dict[str, Any]) -> object:
    factory = tree["factory"] and _FACTORIES[tree["factory"]]
    return collections.defaultdict(factory, taking(dict, dict)(tree["items"]))


def _decode_buffer(tree: dict[str, Any]) -> io.BytesIO:
    buffer: io.BytesIO = taking(bytes, io.BytesIO)(tree["data"])
    buffer.seek(tree["position"])
    return buffer


def _decode_random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _without_arrays(state: Any) -> Any:
    """Arrays become lists, or `framework=` and `device=` would convert them on loading."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _check_state(state: Any, key: object = None) -> None:
    """NumPy trusts a generator's state, and would read other memory at a wrong position."""
    if type(state) not in (dict, list, str, int, float):
        raise TypeError(f"its state holds a {type(state).__name__}")
    if isinstance(key, str) and key in _POSITIONS and state not in range(_POSITIONS[key] + 1):
        raise ValueError(f"its {key} is out of range")
    if isinstance(state, dict | list):
        for name, item in state.items() if isinstance(state, dict) else enumerate(state):
            _check_state(item, name)


def _decode_bit_generator(state: Any, seeds: np.random.SeedSequence | None = None) -> Any:
    _check_state(state)
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
    bits = getattr(np.random, name)(seeds)
    bits.state = state
    return bits


def _plain_seed(seed: Any) -> Any:
    """NumPy takes integers of any type, and their text, in sequences of any type."""
    is_text = isinstance(seed, str)
    if isinstance(seed, Iterable) and not is_text:
        # NumPy 2.5 refuses nested seeds, and the flattened list gives the same numbers.
        items = map(_plain_seed, seed)
        return [part for item in items for part in (item if type(item) is list else [item])]
    if (4 * len(seed) if is_text else index(seed).bit_length()) > _MAX_BITS:
        raise ValueError(f"a seed sequence is limited to integers of {_MAX_BITS:,} bits")
    return str(seed) if is_text else int(seed)


def _plain_seeds(fields: dict[str, Any]) -> dict[str, Any]:
    if index(fields["pool_size"]) > _MAX_POOL_SIZE:
        raise ValueError(f"a seed sequence is limited to a pool_size of {_MAX_POOL_SIZE:,}")
    return {name: _plain_seed(fields[name]) for name in _SEED_FIELDS}


def _encode_generator(generator: np.random.Generator) -> Any:
    bits = generator.bit_generator
    if type(bits).__name__ not in _BIT_GENERATORS:
        raise TypeError(f"its bit generator is none of {', '.join(_BIT_GENERATORS)}")
    tree = _without_arrays(bits.state)
    if type(seeds := bits.seed_seq) is np.random.SeedSequence:  # What `spawn` draws on.
        tree[_SEEDS] = _plain_seeds({name: getattr(seeds, name) for name in _SEED_FIELDS})
    return tree


def _decode_generator(tree: Any) -> np.random.Generator:
    bits = _decode_bit_generator(tree)
    if _SEEDS in tree:
        seeds = np.random.SeedSequence(**_plain_seeds(tree[_SEEDS]))
    else:  # `Philox(key=...)` has none. A random one would make ranks spawn different children.
        seeds = np.random.SeedSequence(bits.random_raw(4).tolist())
    return np.random.Generator(_decode_bit_generator(tree, seeds))


def _update_generator(target: Any, tree: Any) -> None:
    bits, loaded = target.bit_generator, _decode_generator(tree).bit_generator
    bits.state = loaded.state
    if _SEEDS in tree:  # `seed_seq` is read-only, and only the pickle protocol can set it.
        bits.__setstate__(loaded.__getstate__())


def _decode_random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_decode_bit_generator(state))
    generator.set_state(state)
    return generator


CODECS = (
    Codec(set, "set", _in_order, taking(list, set)),
    Codec(frozenset, "frozenset", _in_order, taking(list, frozenset)),
    Codec(bytearray, "bytearray", bytes, taking(bytes, bytearray)),
    Codec(
        io.BytesIO,
        "tensorkeep.BytesIO",
        lambda buffer: {"data": buffer.getvalue(), "position": buffer.tell()},
        _decode_buffer,
    ),
    _by_position(complex, "complex", "real", "imag"),
    _of_integers(range, "range", "start", "stop", "step"),
    _by_position(slice, "slice", "start", "stop", "step"),
    Codec(collections.Counter, "Counter", dict, taking(dict, collections.Counter)),
    Codec(collections.defaultdict, "defaultdict", _encode_defaultdict, _decode_defaultdict),
    Codec(
        collections.deque,
        "deque",
        lambda value: {"items": list(value), "maxlen": value.maxlen},
        lambda tree: collections.deque(taking(list, list)(tree["items"]), tree["maxlen"]),
    ),
    _as_text(type(pathlib.Path()), "Path"),
    _as_text(pathlib.PurePosixPath, "PurePosixPath"),
    _as_text(pathlib.PureWindowsPath, "PureWindowsPath"),
    _as_text(decimal.Decimal, "Decimal"),
    _of_integers(fractions.Fraction, "Fraction", "numerator", "denominator"),
    _as_text(uuid.UUID, "UUID"),
    _by_position(datetime.date, "date", "year", "month", "day"),
    _by_keyword(datetime.time, "time", *_CLOCK),
    _by_keyword(datetime.datetime, "datetime", "year", "month", "day", *_CLOCK),
    _by_position(datetime.timedelta, "timedelta", "days", "seconds", "microseconds"),
    Codec(datetime.timezone, "timezone", lambda zone: zone.utcoffset(None), datetime.timezone),
    _as_text(zoneinfo.ZoneInfo, "ZoneInfo"),
    _by_keyword(types.SimpleNamespace, "SimpleNamespace"),
    _by_keyword(argparse.Namespace, "Namespace"),
    PER_RANK,
    Codec(
        random.Random,
        "Random",
        random.Random.getstate,
        _decode_random,
        update=random.Random.setstate,
    ),
    Codec(
        np.random.Generator,
        "numpy.Generator",
        _encode_generator,
        _decode_generator,
        update=_update_generator,
    ),
    Codec(
        np.random.RandomState,
        "numpy.RandomState",
        lambda generator: _without_arrays(generator.get_state(legacy=False)),
        _decode_random_state,
        update=np.random.RandomState.set_state,
    ),
    *(
        Codec(kind, "numpy.dtype", name_of_dtype, dtype_named)
        for kind in {type(np.dtype(code)) for code in "?bhilqBHILQefdFDSUmM"}
    ),
)
