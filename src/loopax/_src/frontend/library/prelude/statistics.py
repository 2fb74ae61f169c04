"""Totals, moments and norms. See Note [Statistics] in precision.py."""

import math
from typing import Any

import numpy as np

from loopax._src.frontend.library.prelude.precision import alike, float_for, is_whole, widened
from loopax._src.frontend.library.prelude.shapes import along, axes_of, expand_dims, with_axis


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(np.not_equal(a, 0), axis, keepdims=keepdims)


def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _count(a: Any, axis: Any, keepdims: bool, where: Any = None) -> Any:
    if where is None:
        return math.prod([a.shape[k] for k in axes_of(a, axis)])
    return np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)


def _weights_for(a: Any, axis: Any, weights: Any) -> Any:
    axes = axes_of(a, None if weights.ndim == a.ndim else axis)
    if weights.shape != tuple([a.shape[k] for k in axes]):
        raise ValueError("the weights must have the shape of the array, or of the axes that are given")
    in_order = weights.transpose([axes.index(k) for k in sorted(axes)])
    return expand_dims(in_order, tuple([k for k in range(a.ndim) if k not in axes]))


def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = np.asarray(a)
    if weights is None:
        result, total = a.mean(axis, keepdims=keepdims), _count(a, axis, keepdims)
    else:
        x, w = alike(widened(a), widened(_weights_for(a, axis, np.asarray(weights))))
        total = w.sum(axis, keepdims=keepdims)
        result = np.asarray(np.sum(x * w, axis, keepdims=keepdims) / total, float_for(a, weights))
        if np.any(total == 0):
            raise ZeroDivisionError("the weights sum to zero")
    return (result, np.full_like(result, total)) if returned else result


def _squares(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if np.iscomplexobj(x) else x * x


def _spread(
    a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: bool, where: Any, mean: Any, kind: str
) -> Any:
    """`kind` is the name of the function."""
    a = np.asarray(a, dtype)
    if dtype is not None and is_whole(a):
        raise TypeError("in a kernel, the dtype of a variance must be a float")
    skips_nan = kind.startswith("nan") and not is_whole(a)
    x, where = widened(a), _present(a, where) if skips_nan else where
    gaps = x - (x.mean(axis, keepdims=True, where=where) if mean is None else mean)
    gaps = gaps if where is None else np.where(where, gaps, 0)  # before squaring, for the derivative
    freedom = _count(x, axis, keepdims, where) - ddof
    result = np.sum(_squares(gaps), axis, keepdims=keepdims) / np.maximum(freedom, 0)
    if skips_nan:
        result = np.where(freedom > 0, result, np.nan)
    return np.asarray(np.sqrt(result) if kind.endswith("std") else result, float_for(a.real))


def _of_spread(kind: str) -> Any:
    def function(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: Any = 0,
        keepdims: bool = False,
        where: Any = None,
        mean: Any = None,
        correction: Any = None,
    ) -> Any:
        return _spread(
            a, axis, dtype, ddof if correction is None else correction, keepdims, where, mean, kind
        )

    return function


var, std, nanvar, nanstd = map(_of_spread, ("var", "std", "nanvar", "nanstd"))


def _norm_of_vectors(x: Any, ord: Any, axis: Any, keepdims: bool) -> Any:
    if abs(ord) == math.inf:
        return (
            abs(x).max(axis, keepdims=keepdims, initial=0) if ord > 0 else abs(x).min(axis, keepdims=keepdims)
        )
    if ord == 0:
        return np.sum(x != 0, axis, keepdims=keepdims).astype(x.real.dtype)
    if ord == 1:
        return abs(x).sum(axis, keepdims=keepdims)
    return np.sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def _norm_of_matrices(x: Any, ord: Any, axes: Any) -> Any:
    x = np.moveaxis(x, axes, (-2, -1))
    if ord == "nuc":
        return np.linalg.svdvals(x).sum(-1)
    if abs(ord) not in (1, 2, math.inf):
        raise ValueError("a matrix has only the norms 'fro', 'nuc', 1, -1, 2, -2, inf and -inf")
    sizes = np.linalg.svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
    return sizes.max(-1, initial=0) if ord > 0 else sizes.min(-1)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    if x.dtype.kind not in "fc" or x.itemsize == 2:
        return norm(widened(x), ord, axis, keepdims).astype(float_for(x))
    if ord is None and axis is None:
        return np.sqrt(np.sum(_squares(x), keepdims=keepdims))
    axes = axes_of(x, axis)
    if len(axes) not in (1, 2):
        raise ValueError("a norm is of one axis or of two")
    if ord is None or ord in (("fro", "f") if len(axes) == 2 else (2,)):
        return np.sqrt(np.sum(_squares(x), axis, keepdims=keepdims))
    if len(axes) == 1:
        return _norm_of_vectors(x, ord, axis, keepdims)
    return expand_dims(_norm_of_matrices(x, ord, axes), axes if keepdims else ())


def _covariances(m: Any, y: Any, rowvar: bool, ddof: Any) -> Any:
    given = [
        np.atleast_2d(widened(x)) if rowvar or np.ndim(x) < 2 else widened(x).T
        for x in (m, y)
        if x is not None
    ]
    rows = given[0] if y is None else np.concatenate(given)
    if rows.ndim > 2:
        raise ValueError("a covariance is of vectors or matrices")
    rows = rows - rows.mean(1, keepdims=True)
    return rows @ rows.T.conj() / max(rows.shape[1] - ddof, 0)


def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    c = _covariances(m, y, rowvar, (0 if bias else 1) if ddof is None else ddof)
    return np.asarray(np.squeeze(c), float_for(m, m if y is None else y))


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    c = _covariances(x, y, rowvar, 1)
    deviations = np.sqrt(np.diagonal(c).real)
    c = c / deviations[:, None] / deviations
    c = np.clip(c.real, -1, 1) + 1j * np.clip(c.imag, -1, 1) if np.iscomplexobj(c) else np.clip(c, -1, 1)
    return np.asarray(np.squeeze(c), float_for(x, x if y is None else y))


# Comparisons


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = (np.asarray(a1), np.asarray(a2)) if is_whole(a1) and is_whole(a2) else alike(a1, a2)
    return x.shape == y.shape and bool(np.all((x == y) | ((x != x) & (y != y) & equal_nan)))


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = [np.asarray(z, np.float64) if is_whole(z) else np.asarray(z) if np.ndim(z) else z for z in (a, b)]
    is_near = np.less_equal(abs(x - y), np.add(atol, np.multiply(rtol, abs(y)))) & np.isfinite(y)
    return is_near | (x == y) | (np.isnan(x) & np.isnan(y) & equal_nan)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return bool(np.all(isclose(a, b, rtol, atol, equal_nan)))


def isposinf(x: Any) -> Any:
    return np.isinf(x) & np.greater(x, 0)


def isneginf(x: Any) -> Any:
    return np.isinf(x) & np.less(x, 0)


# Along an axis


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError("the order of a difference cannot be negative")
    a, axis = with_axis(a, axis)
    if n and not (prepend is None and append is None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        pieces = [
            x if np.ndim(x) else np.broadcast_to(x, edge) for x in (prepend, a, append) if x is not None
        ]
        a = np.concatenate(pieces, axis)
    for _ in tuple(range(n)):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == np.bool_ else later - earlier
    return a


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    ary = np.asarray(ary).flatten()
    pieces = [x for x in (to_begin, ary[1:] - ary[:-1], to_end) if x is not None]
    return np.concatenate([np.asarray(x, ary.dtype).flatten() for x in pieces])


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(y, axis, -1)
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    sides = y[..., 1:] + y[..., :-1]
    areas = widened(dx * sides) if is_whole(dx) and is_whole(y) else dx * widened(sides)
    return np.asarray(np.sum(areas / 2, -1), float_for(y, dx))


def logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    return base ** np.linspace(start, stop, num, endpoint)


# Without NaN


def _filled(a: Any, x: Any) -> Any:
    """`a`, with `x` in place of NaN."""
    a = np.asarray(a)
    return a if is_whole(a) else np.where(a != a, x, a)


def _present(a: Any, where: Any) -> Any:
    """`where`, less the places of NaN."""
    if is_whole(a):
        return where
    return np.equal(a, a) if where is None else np.equal(a, a) & where


def nansum(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return np.sum(_filled(a, 0), axis, dtype, **options)


def nanprod(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return np.prod(_filled(a, 1), axis, dtype, **options)


def nancumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumsum(_filled(a, 0), axis, dtype)


def nancumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.cumprod(_filled(a, 1), axis, dtype)


def nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = None) -> Any:
    return np.mean(a, axis, dtype, keepdims=keepdims, where=_present(a, where))


def _nan_extreme(
    function: Any, last: float, a: Any, axis: Any, keepdims: bool, initial: Any, where: Any
) -> Any:
    found = function(_filled(a, last), axis, keepdims=keepdims, initial=initial, where=where)
    if is_whole(a) or initial is not None:
        return found
    return np.where(np.any(np.equal(a, a), axis, keepdims=keepdims), found, np.nan)


def nanmin(
    a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Any:
    return _nan_extreme(np.min, math.inf, a, axis, keepdims, initial, where)


def nanmax(
    a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = None
) -> Any:
    return _nan_extreme(np.max, -math.inf, a, axis, keepdims, initial, where)


def _nan_search(function: Any, last: float, a: Any, axis: Any, keepdims: bool) -> Any:
    if not np.all(np.any(np.equal(a, a), axis)):
        raise ValueError("All-NaN slice encountered")
    return function(_filled(a, last), axis, keepdims=keepdims)


def nanargmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nan_search(np.argmin, math.inf, a, axis, keepdims)


def nanargmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nan_search(np.argmax, -math.inf, a, axis, keepdims)
