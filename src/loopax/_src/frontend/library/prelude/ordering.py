"""What is built on sorting and searching: partitions, bins, interpolation and sets. NaN sorts last."""

import math
from typing import Any

import numpy as np

from loopax._src.frontend.library.prelude.precision import alike, float_for, widened
from loopax._src.frontend.library.prelude.shapes import axes_of


def _precedes(x: Any, y: Any) -> Any:
    return (x == x) & ~(y <= x)


def sort_in_place(a: Any, axis: int = -1, kind: Any = None, **options: Any) -> None:
    a[...] = np.sort(a, axis, kind, **options)


def _check_kth(a: Any, kth: Any, axis: Any) -> None:
    n = np.size(a) if axis is None else np.shape(a)[axis]
    if n and (np.any(np.asarray(kth) >= n) or np.any(np.asarray(kth) < -n)):
        raise ValueError(f"kth is out of bounds ({n})")


def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    _check_kth(a, kth, axis)
    return np.sort(a, axis)


def argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    _check_kth(a, kth, axis)
    return np.argsort(a, axis)


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = alike(x, bins)
    falls = _precedes(bins[1:], bins[:-1]).any()
    if falls and _precedes(bins[:-1], bins[1:]).any():
        raise ValueError("bins must be monotonically increasing or decreasing")
    places = np.searchsorted(np.where(falls, bins[::-1], bins), x, "left" if right else "right")
    return np.where(falls, len(bins) - places, places)


def _one_period(xp: Any, fp: Any, period: Any) -> Any:
    """The knots within a period, in order, and one more on each side."""
    order = np.argsort(xp % period)
    xp, fp = (xp % period)[order], fp[order]
    return np.concatenate((xp[-1:] - period, xp, xp[:1] + period)), np.concatenate((fp[-1:], fp, fp[:1]))


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    dtype, fp = float_for(x, xp, fp), widened(fp)
    x, xp = [widened(z) for z in alike(x, xp)]
    if len(xp) != len(fp) or len(xp) == 0 or xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("xp and fp must be vectors of one length, which is not 0")
    if period is not None:
        if period == 0:
            raise ValueError("the period cannot be 0")
        x, (xp, fp), left, right = x % abs(period), _one_period(xp, fp, abs(period)), None, None
    i = np.clip(np.searchsorted(xp, x, "right") - 1, 0, len(xp) - 1)
    j = np.minimum(i + 1, len(xp) - 1)
    x0, x1, y0, y1 = xp[i], xp[j], fp[i], fp[j]
    slope = (y1 - y0) / np.where(x0 == x1, 1, x1 - x0)
    # Next to an infinity, NumPy takes the knot itself, or the line from the other end.
    is_steep = ~np.isfinite(slope)
    y = np.where(is_steep & np.isinf(y0), y1 + slope * (x - x1), y0 + slope * (x - x0))
    y = np.where(is_steep & ((x == x0) | (y0 == y1)) & (x == x), y0, y)
    y = np.where(x < xp[0], fp[0] if left is None else left, y)
    return np.asarray(np.where(x > xp[-1], fp[-1] if right is None else right, y), dtype)


# Sets


def _order_of_rows(rows: Any) -> Any:
    """The order that sorts them by their first column, then by their second, and so on."""
    order = np.arange(len(rows))
    for column in rows.T[::-1]:
        order[:] = order[np.argsort(column[order])]
    return order


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    axis = None if axis is None or (np.ndim(ar) == 1 and axes_of(ar, axis)) else axis
    values = np.asarray(ar).flatten() if axis is None else np.moveaxis(ar, axis, 0)
    is_first = np.ones(len(values), np.bool_)
    if axis is None:
        order = np.argsort(values) if return_index or return_inverse else None
        values = np.sort(values) if order is None else values[order]
        is_first[1:] = (values[1:] != values[:-1]) & ((values[:-1] == values[:-1]) | (not equal_nan))
    else:
        order = _order_of_rows(values.flatten().reshape(len(values), math.prod(values.shape[1:])))
        values = values[order]
        is_first[1:] = np.any(values[1:] != values[:-1], tuple(range(1, values.ndim)))
    results: Any = (np.moveaxis(values[is_first], 0, axis or 0),)
    if return_index:
        results = (*results, order[is_first])
    if return_inverse:
        inverse = np.empty(len(values), int)
        inverse[order] = np.cumsum(is_first) - 1
        results = (*results, inverse.reshape(np.shape(ar)) if axis is None else inverse)
    if return_counts:
        starts = np.flatnonzero(is_first)
        results = (*results, np.append(starts, len(values))[1:] - starts)
    return results if len(results) > 1 else results[0]


def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    element, tests = alike(element, test_elements)
    tests = np.sort(tests, None)
    count = np.searchsorted(tests, element, "right") - np.searchsorted(tests, element, "left")
    return ((count > 0) & (element == element)) != invert


def _together(ar1: Any, ar2: Any) -> Any:
    return np.concatenate(alike(ar1, ar2), None)


def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(_together(ar1, ar2))


def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = np.sort(_together(unique(ar1), unique(ar2)))
    return both[:-1][both[1:] == both[:-1]]


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values = np.asarray(ar1).flatten() if assume_unique else unique(ar1)
    return values[isin(values, ar2, invert=True)]


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    return np.sort(_together(setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)))
