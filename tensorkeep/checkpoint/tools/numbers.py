"""Summaries and differences of flat arrays of any dtype. No I/O happens here."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...runtime.dtypes import Array


class Statistics(NamedTuple):
    """`min`, `max` and `mean` are of the finite values, and of magnitudes if those are complex."""

    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    finite: int = 0
    nan: int = 0
    infinite: int = 0


class Difference(NamedTuple):
    elements: int = 0
    """How many differ. NaN equals NaN."""
    largest: int | float | None = None
    """None unless some pair of numbers differs."""
    nan: int = 0
    """How many are NaN on one side only."""


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "OSTUmM" and not dtype.names


def summarize(values: Array) -> Statistics:
    values, total = _widened(values), len(values)
    if values.dtype.kind == "c":
        values = np.abs(values)
    nan = 0
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        nan, values = int(np.isnan(values).sum()), values[finite]
    if not len(values):
        return Statistics(nan=nan, infinite=total - nan)
    with np.errstate(all="ignore"):
        if not np.isfinite(mean := values.mean(dtype=np.float64)):  # The sum overflowed.
            mean = (values / len(values)).sum()
    low, high = _plain(values.min()), _plain(values.max())
    return Statistics(low, high, float(mean), len(values), nan, total - len(values) - nan)


def merge_statistics(parts: Iterable[Statistics]) -> Statistics:
    parts = list(parts)
    finite = sum(part.finite for part in parts)
    means = [part.mean * (part.finite / finite) for part in parts if part.mean is not None]
    return Statistics(
        min((part.min for part in parts if part.min is not None), default=None),
        max((part.max for part in parts if part.max is not None), default=None),
        sum(means) if means else None,
        finite,
        sum(part.nan for part in parts),
        sum(part.infinite for part in parts),
    )


def compare(one: Array, other: Array) -> Difference:
    """Exact, whichever two dtypes they have."""
    if one.dtype == other.dtype and not one.dtype.hasobject and one.tobytes() == other.tobytes():
        return Difference()
    if not (is_numeric(one.dtype) and is_numeric(other.dtype)):
        pairs = zip(one.tolist(), other.tolist(), strict=True)
        return Difference(sum(a != b for a, b in pairs))
    with np.errstate(all="ignore"):
        one, other = _in_common_dtype(_widened(one), _widened(other))
        is_nan, other_is_nan = one != one, other != other
        differs = (one != other) & ~(is_nan | other_is_nan)
        nan, count = int(np.count_nonzero(is_nan ^ other_is_nan)), int(np.count_nonzero(differs))
        if not count:
            return Difference(nan, None, nan)
        if count < len(one):
            one, other = one[differs], other[differs]
        return Difference(count + nan, _plain(_distances(one, other).max()), nan)


def merge_differences(parts: Iterable[Difference]) -> Difference:
    parts = list(parts)
    return Difference(
        sum(part.elements for part in parts),
        max((part.largest for part in parts if part.largest is not None), default=None),
        sum(part.nan for part in parts),
    )


def _widened(values: Array) -> Array:
    """Narrow types as the smallest that NumPy computes with at full speed."""
    dtype = values.dtype
    if dtype.name.endswith("complex32"):
        return values.astype(np.complex64)
    if dtype.itemsize > 2 or dtype.kind in "iu":
        return values
    return values.astype(np.float32 if "float" in dtype.name else np.int8)


def _in_common_dtype(one: Array, other: Array) -> tuple[Array, Array]:
    common = np.result_type(one, other)
    if common.kind in "fc":
        has_long_integers = any(a.dtype.kind in "iu" and a.itemsize == 8 for a in (one, other))
        common = np.dtype(object) if has_long_integers else np.result_type(common, np.float64)
    return one.astype(common, copy=False), other.astype(common, copy=False)


def _distances(one: Array, other: Array) -> Array:
    distances: Array
    if one.dtype.kind == "O":
        distances = np.array(list(map(_distance, one, other)), object)
    elif one.dtype.kind in "iu":  # The distance may not fit the signed type.
        distances = (np.maximum(one, other) - np.minimum(one, other)).view(f"u{one.itemsize}")
    else:
        distances = np.abs(one - other)
    return distances


def _distance(one: Any, other: Any) -> Any:
    """Subtracting a float would first round the integer."""
    a, b = (int(n) if isinstance(n, float) and n.is_integer() else n for n in (one, other))
    return abs(a - b)


def _plain(number: Any) -> int | float:
    return int(number) if isinstance(number, int | np.integer) else float(number)
