"""The names under which dtypes are stored. Stored elements are always little-endian."""

import math
import re
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ..process.imports import import_module

Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]

_NATIVE = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
# ml_dtypes is slow to import, so its item sizes are known here. Narrow types take a whole byte.
_ML_DTYPES = {"bfloat16": 2, "complex32": 4, "bcomplex32": 4} | dict.fromkeys(
    (
        *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
        *("float8_e5m2", "float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu"),
        *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (1, 2, 4)),
    ),
    1,
)
# Elements that NumPy cannot compute with, such as two floats in a byte. Each is a record whose one
# field has the dtype's name and holds its bits, so that an array never forgets what they mean.
OPAQUE = {
    **dict.fromkeys(("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"), "u1"),
    **{f"{sign}int{bits}": "u1" for sign in ("", "u") for bits in (3, 5, 6, 7)},
    "bits16": "<u2",
    **dict.fromkeys(("float6_e2m3fn_x4", "float6_e3m2fn_x4"), "V3"),
}
TORCH_DTYPES = frozenset(
    {
        *_NATIVE,
        *("bfloat16", "complex32", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
        *("float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
        *("bits1x8", "bits2x4", "bits4x2", "bits8", "bits16"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
    }
)
"""Those that PyTorch has, under the same names. Its files are read without importing it."""
# A long double differs between processors, so its name says which one it is.
_LONG = f"longdouble{np.finfo(np.longdouble).nmant}_{np.dtype(np.longdouble).itemsize}"
_ANY_LONG = re.compile(r"(c?)longdouble\d{2,3}_(8|12|16)", re.ASCII)
_PARAMETRIC = re.compile(
    r"[SU][1-9]\d{0,8}|(datetime|timedelta)64(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?", re.ASCII
)

RAGGED = frozenset({"str", "bytes", "StringDType"})
"""Elements of any length: object arrays of `str` or of `bytes`, and NumPy's string dtype."""


def name_of(array: Array) -> str:
    """The stored name of an array's dtype, or `TypeError`."""
    if array.dtype.kind != "O":
        return name_of_dtype(array.dtype)
    for kind in (bytes, str):
        if all(isinstance(item, kind) for item in array.flat):
            return kind.__name__
    raise TypeError("an array of objects can be saved only if all are str or all are bytes")


@lru_cache(maxsize=1024)
def name_of_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.type in (np.longdouble, np.clongdouble):
        return _LONG if dtype.kind == "f" else f"c{_LONG}"
    if dtype.name in _NATIVE or dtype.name in _ML_DTYPES or dtype.kind in "mM":
        return dtype.name
    if dtype.kind in "SU" and dtype.itemsize:
        return dtype.str[1:]
    if dtype.kind == "T" and not hasattr(dtype, "na_object"):
        return "StringDType"
    if dtype.names and dtype.names[0] in OPAQUE and dtype == dtype_named(dtype.names[0]):
        return dtype.names[0]
    remedy = "; save each field as an array of its own" if dtype.names else ""
    raise TypeError(f"arrays of dtype {dtype} cannot be saved{remedy}")


@lru_cache(maxsize=1024)
def dtype_named(name: str) -> np.dtype[Any]:
    """The dtype of loaded arrays, or `ValueError`."""
    if name in _ML_DTYPES:
        ml_dtypes = import_module("ml_dtypes")

        if not hasattr(ml_dtypes, name):
            raise ValueError(f"this release of ml_dtypes has no {name}; upgrade it")
        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return narrow
    if name in OPAQUE:
        return np.dtype([(name, OPAQUE[name])])
    if name in RAGGED:
        return np.dtype("T" if name == "StringDType" else object)
    if name in (_LONG, f"c{_LONG}"):
        return np.dtype(np.longdouble if name == _LONG else np.clongdouble)
    if _ANY_LONG.fullmatch(name):
        raise ValueError(f"this processor has no {name}; convert it where it was saved")
    if name in _NATIVE or _PARAMETRIC.fullmatch(name):
        try:
            return np.dtype(name).newbyteorder("<")
        except TypeError:
            pass
    raise ValueError(f"{name!r:.60} is not a known dtype")


def item_size(name: str) -> int:
    """The bytes that one stored element takes; for a ragged dtype, at least."""
    if name in RAGGED:
        return 8
    if long := name not in _NATIVE and _ANY_LONG.fullmatch(name):
        return int(long[2]) * (2 if long[1] else 1)
    return _ML_DTYPES.get(name) or dtype_named(name).itemsize


def byte_size(name: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * item_size(name)


def is_floating(name: str) -> bool:
    """Whether it holds one real number in each element, and so can be rounded to another."""
    return name.startswith(("float", "bfloat", "longdouble")) and name not in OPAQUE


def floating_name(dtype: object) -> str:
    """The name of a floating-point dtype that was given by name, or as any library's object."""
    name = str(getattr(dtype, "name", dtype)).rpartition(".")[2]
    if name not in _ML_DTYPES and name not in _NATIVE:
        try:
            name = name_of_dtype(np.dtype(dtype))  # type: ignore[call-overload]
        except TypeError:
            name = ""
    if not is_floating(name):
        raise ValueError(
            f"dtype={dtype!r} is not a floating-point type, such as 'float32' or 'bfloat16'"
        )
    return name


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """`array` as `dtype`, with no copy if it already is."""
    try:
        return array.astype(dtype, copy=False)
    except TypeError:  # Some pairs of narrow floats have no cast of their own.
        return array.astype(np.float32).astype(dtype)


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array, as flat bytes."""
    try:
        return array.data.cast("B")
    except (TypeError, ValueError):  # Empty, or of a dtype that the buffer protocol lacks.
        return array.reshape(-1).view(np.uint8).data
