"""The methods of ufuncs."""

from typing import Any

import numpy as np

from loopax._src.frontend.library.prelude.shapes import trailing

_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_and: np.all,
    np.logical_or: np.any,
}


def outer(ufunc: Any, a: Any, b: Any) -> Any:
    return ufunc(trailing(np.asarray(a), np.ndim(b)), b)


def reduce(ufunc: Any, array: Any, axis: Any = 0) -> Any:
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](array, axis)
    rows = np.ravel(array) if axis is None else np.moveaxis(array, axis, 0)
    if ufunc.identity is not None and len(rows) == 0:
        return np.full_like(np.sum(rows, 0), ufunc.identity, rows.dtype)
    return accumulate(ufunc, rows)[-1]


def accumulate(ufunc: Any, array: Any, axis: Any = 0) -> Any:
    array = np.asarray(array)
    widens = ufunc in (np.add, np.multiply)
    result = array.astype(np.sum(array[:0]).dtype if widens else ufunc(array[:0], array[:0]).dtype)
    rows = np.moveaxis(result, axis, 0)
    for i in range(1, len(rows)):
        rows[i] = ufunc(rows[i - 1], rows[i])
    return result


def at(ufunc: Any, a: Any, indices: Any, b: Any) -> None:
    """Unlike `a[indices] += b`, it counts a position as often as it appears."""
    if not isinstance(indices, tuple):
        indices = (indices,)
    if np.asarray(indices[0]).dtype == np.bool_:
        a[indices] = ufunc(a[indices], b)
        return
    zeros = sum([np.zeros_like(np.atleast_1d(index), int) for index in indices])
    columns = [(zeros + np.asarray(index)).flatten() for index in indices]
    terms = np.empty((*np.shape(zeros), *a.shape[len(indices) :]), np.asarray(b).dtype)
    terms[...] = b
    terms = terms.flatten().reshape(len(columns[0]), *a.shape[len(indices) :])
    for k in range(len(terms)):
        place = tuple([column[k] for column in columns])
        a[place] = ufunc(a[place], terms[k])
