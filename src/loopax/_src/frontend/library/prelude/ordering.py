"""Sorting, searching and sets. NaN sorts last."""

from typing import Any

import numpy as np

from loopax._src.frontend.library.prelude.shapes import as_rows, with_axis


def _precedes(x: Any, y: Any) -> Any:
    return (x == x) & ~(y <= x)


def _order(keys: Any) -> Any:
    """A stable merge sort from the bottom up, which moves only positions."""
    n = len(keys)
    order, spare, width = np.arange(n), np.empty(n, int), 1
    while width < n:
        for start in range(0, n, 2 * width):
            middle, stop = min(start + width, n), min(start + 2 * width, n)
            i, j = start, middle
            for k in range(start, stop):
                if j < stop and (i == middle or _precedes(keys[order[j]], keys[order[i]])):
                    spare[k] = order[j]
                    j += 1
                else:
                    spare[k] = order[i]
                    i += 1
        order, spare, width = spare, order, 2 * width
    return order[:n]


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = with_axis(a, axis)
    if a.ndim == 1:
        result = np.empty(len(a), int)
        result[:] = _order(a)
        return result
    moved = np.moveaxis(a, axis, -1)
    rows = as_rows(moved)
    result = np.empty(rows.shape, int)
    for i, row in enumerate(rows):
        result[i] = _order(row)
    return np.moveaxis(result.flatten().reshape(moved.shape), -1, axis)


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = with_axis(a, axis)
    return a[argsort(a)] if a.ndim == 1 else np.take_along_axis(a, argsort(a, axis), axis)


def sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = sort(a, axis)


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


def _place(a: Any, x: Any, side: str) -> Any:
    low, high = 0, len(a)
    while low < high:
        middle = low + (high - low) // 2
        if _precedes(a[middle], x) if side == "left" else not _precedes(x, a[middle]):
            low = middle + 1
        else:
            high = middle
    return low


def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise ValueError("side must be 'left' or 'right'")
    a, v = np.asarray(a), np.asarray(v)
    if v.ndim == 0:
        return _place(a, v, side)
    places = np.empty(v.size, int)
    for k, x in enumerate(with_axis(v, None)[0]):
        places[k] = _place(a, x, side)
    return places.reshape(v.shape)


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins = np.asarray(bins)
    falls = _precedes(bins[1:], bins[:-1]).any()
    if falls and _precedes(bins[:-1], bins[1:]).any():
        raise ValueError("bins must be monotonically increasing or decreasing")
    rising = np.where(falls, bins[::-1], bins)
    places = searchsorted(rising, x, "left") if right else searchsorted(rising, x, "right")
    return np.where(falls, len(bins) - places, places)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = np.asarray(x) / 1, np.asarray(xp) / 1, np.asarray(fp) / 1
    if len(xp) != len(fp) or len(xp) == 0:
        raise ValueError("xp and fp must have one length, which is not 0")
    i = np.maximum(searchsorted(xp, x, "right") - 1, 0)
    j = np.minimum(i + 1, len(xp) - 1)
    is_knot = (x == xp[i]) | (xp[i] == xp[j])
    slope = (fp[j] - fp[i]) / np.where(xp[i] == xp[j], 1, xp[j] - xp[i])
    y = np.where(is_knot & ~np.isfinite(slope), fp[i], fp[i] + slope * (x - xp[i]))
    y = np.where(x < xp[0], fp[0] if left is None else left, y)
    return np.where(x > xp[-1], fp[-1] if right is None else right, y)


# Sets


def unique(
    ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    values = np.asarray(ar).flatten()
    order = np.argsort(values) if return_index or return_inverse else None
    values = np.sort(values) if order is None else values[order]
    is_first = np.ones(len(values), np.bool_)
    is_first[1:] = _precedes(values[:-1], values[1:])
    results: Any = (values[is_first],)
    if return_index:
        results = (*results, order[is_first])
    if return_inverse:
        inverse = np.empty(len(values), int)
        inverse[order] = np.cumsum(is_first) - 1
        results = (*results, inverse.reshape(np.shape(ar)))
    if return_counts:
        starts = np.flatnonzero(is_first)
        results = (*results, np.append(starts, len(values))[1:] - starts)
    return results if len(results) > 1 else results[0]


def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    tests = np.sort(np.asarray(test_elements).flatten())
    count = searchsorted(tests, element, "right") - searchsorted(tests, element, "left")
    return ((count > 0) & np.equal(element, element)) != invert


def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(np.append(ar1, ar2))


def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both = np.sort(np.append(unique(ar1), unique(ar2)))
    return both[:-1][both[1:] == both[:-1]]


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values = np.asarray(ar1).flatten() if assume_unique else unique(ar1)
    return values[isin(values, ar2, invert=True)]


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    return np.sort(np.append(setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)))
