"""The methods of ufuncs, and their keywords."""

from typing import Any

import numpy as np

from loopax._src.frontend.library.prelude.shapes import grids, trailing

_REDUCTIONS: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_and: np.all,
    np.logical_or: np.any,
}


def with_options(ufunc: Any, /, *args: Any, out: Any = None, where: Any = None, dtype: Any = None) -> Any:
    """A call with `where` or `dtype`."""
    xs, out = args[: ufunc.nin], args[ufunc.nin] if len(args) > ufunc.nin else out
    if dtype is not None:
        xs = tuple([np.asarray(x, dtype) for x in xs])
        if np.dtype(dtype) == np.bool_ or ufunc(*xs).dtype != xs[0].dtype:
            raise TypeError("in a kernel, the `dtype` of a ufunc must suit both its arguments and its result")
    if where is None:
        return ufunc(*xs, out=out)
    if out is None:
        raise TypeError("without `out`, the elements that `where` leaves out would be undefined")
    # Ones stand in for those elements, so that they neither fail nor spoil a derivative.
    xs = tuple([np.where(where, x, np.ones_like(x)) if np.ndim(x) else x for x in xs])
    np.copyto(out, ufunc(*xs), where=where)
    return out


def outer(ufunc: Any, a: Any, b: Any) -> Any:
    return ufunc(trailing(np.asarray(a), np.ndim(b)), b)


def reduce(ufunc: Any, array: Any, axis: Any = 0, **options: Any) -> Any:
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](array, axis, **options)
    return _fold(
        ufunc, np.asarray(array).flatten() if axis is None else np.moveaxis(array, axis, 0), **options
    )


def _fold(ufunc: Any, rows: Any) -> Any:
    if ufunc.identity is not None and len(rows) == 0:
        return np.full_like(np.sum(rows, 0), ufunc.identity, ufunc(rows[:0], rows[:0]).dtype)
    return accumulate(ufunc, rows)[-1]


def accumulate(ufunc: Any, array: Any, axis: Any = 0) -> Any:
    if ufunc in (np.add, np.multiply):
        return np.cumsum(array, axis) if ufunc is np.add else np.cumprod(array, axis)
    array = np.asarray(array)
    result = array.astype(ufunc(array[:0], array[:0]).dtype)
    rows = np.moveaxis(result, axis, 0)
    for i in range(1, len(rows)):
        rows[i] = ufunc(rows[i - 1], rows[i])
    return result


def _are_positions(key: Any) -> bool:
    """Whether it is an integer or an array of them, and no mask, slice, `...` or None."""
    return (np.isscalar(key) or isinstance(key, (np.ndarray, list, tuple))) and np.asarray(
        key
    ).dtype != np.bool_


def at(ufunc: Any, a: Any, indices: Any, b: Any = None) -> None:
    """Unlike `a[indices] += b`, it counts a position as often as it appears."""
    keys = indices if isinstance(indices, tuple) else (indices,)
    if not all([_are_positions(key) for key in keys]):
        keys = tuple([np.broadcast_to(grid, a.shape)[indices] for grid in grids(a.shape)])
    keys, rest = np.broadcast_arrays(*keys), a.shape[len(keys) :]
    columns = [key.flatten() for key in keys]
    if b is not None:
        terms = np.broadcast_to(b, (*keys[0].shape, *rest)).flatten().reshape(len(columns[0]), *rest)
    for k in range(len(columns[0])):
        place = tuple([column[k] for column in columns])
        a[place] = ufunc(a[place]) if b is None else ufunc(a[place], terms[k])
