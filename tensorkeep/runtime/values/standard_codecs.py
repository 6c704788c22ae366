"""Codecs for the standard types that training state tends to hold."""

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import types
import uuid
import zoneinfo
from operator import attrgetter, index
from typing import Any

import numpy as np

from ..dtypes import dtype_named, name_of_dtype
from ..ranks import PER_RANK
from ..table import Codec
from .codecs import taking
from .generator_codecs import GENERATOR_CODECS

_FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)}
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_MAX_BITS = 1 << 16  # Making a range or a fraction takes time with the square of this.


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
    *GENERATOR_CODECS,
    *(
        Codec(kind, "numpy.dtype", name_of_dtype, dtype_named)
        for kind in {type(np.dtype(code)) for code in "?bhilqBHILQefdFDSUmM"}
    ),
)
