"""Totals, moments, quantiles and histograms. `a / 1` makes floats of integers."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopax._src.frontend.library.prelude import ordering, ufuncs
from loopax._src.frontend.library.prelude.shapes import along, grids, trailing, with_axis
from loopax._src.frontend.origins import prange


def _axes(a: Any, axis: Any) -> Any:
    return tuple(range(np.ndim(a))) if axis is None else normalize_axis_tuple(axis, np.ndim(a))


def _kept(result: Any, a: Any, axis: Any, keepdims: bool) -> Any:
    """With `keepdims`, the reduced axes of `a` come back at the end of `result`, with length 1."""
    if not keepdims or np.ndim(a) == 0:
        return result
    if np.ndim(result) == 0:
        return np.full((1,) * np.ndim(a), result)
    return result[(..., *[None if k in _axes(a, axis) else slice(None) for k in range(np.ndim(a))])]


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a != 0, axis, keepdims=keepdims)


def ptp(a: Any, axis: Any = None) -> Any:
    return a.max(axis) - a.min(axis)


def average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return a.mean(axis)
    if np.ndim(weights) != np.ndim(a):
        weights = trailing(np.asarray(weights), np.ndim(a) - 1 - axis % np.ndim(a))
    weights = np.zeros(np.shape(a), (np.sum(a) / np.sum(weights)).dtype) + weights
    if np.any(weights.sum(axis) == 0):
        raise ZeroDivisionError("the weights sum to zero")
    return np.sum(a * weights, axis) / weights.sum(axis)


def var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    squares = (a - a.mean(axis, keepdims=True)) ** 2
    count = math.prod([a.shape[k] for k in _axes(a, axis)])
    return squares.sum(axis, keepdims=keepdims) / max(count - ddof, 0)


def std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes, x = _axes(x, axis), x / 1
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        return np.sqrt(np.sum((abs(x) if np.iscomplexobj(x) else x) ** 2, axis, keepdims=keepdims))
    sizes = abs(x)
    if len(axes) > 1:
        if len(axes) > 2 or ord not in (1, -1, math.inf, -math.inf):
            raise ValueError("with a run-time length, a matrix has only the norms 'fro', 1, -1, inf and -inf")
        sizes = sizes.sum(axes[0 if abs(ord) == 1 else 1], keepdims=True)
        ord = ord * math.inf
    if abs(ord) == math.inf:
        if ord > 0 and sizes.size == 0:
            return sizes.sum(axis, keepdims=keepdims)
        return sizes.max(axis, keepdims=keepdims) if ord > 0 else sizes.min(axis, keepdims=keepdims)
    if ord == 0:
        return (sizes != 0).astype(sizes.dtype).sum(axis, keepdims=keepdims)
    return np.sum(sizes**ord, axis, keepdims=keepdims) ** (1 / ord)


def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    given = [np.asarray(x) / 1 for x in (m, y) if x is not None]
    given = [np.atleast_2d(x) if rowvar or x.ndim < 2 else x.T for x in given]
    rows = given[0] if y is None else np.concatenate(given)
    rows = rows - rows.mean(1, keepdims=True)
    freedom = rows.shape[1] - ((0 if bias else 1) if ddof is None else ddof)
    result = rows @ rows.T.conj() / max(freedom, 0)
    return result[0, 0] if len(rows) == 1 else result


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    c = cov(x, y, rowvar)
    if c.ndim == 0:
        return c / c
    deviations = np.sqrt(c[np.arange(len(c)), np.arange(len(c))])
    return np.clip(c / deviations[:, None] / deviations, -1, 1)


def array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(a1 == a2))


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol, equal_nan)))


# Along an axis


def cumsum(a: Any, axis: Any = None) -> Any:
    return ufuncs.accumulate(np.add, *with_axis(a, axis))


def cumprod(a: Any, axis: Any = None) -> Any:
    return ufuncs.accumulate(np.multiply, *with_axis(a, axis))


def diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a, axis = with_axis(a, axis)
    for _ in tuple(range(n)):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == np.bool_ else later - earlier
    return a


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    ary = np.asarray(ary).flatten()
    pieces = [x for x in (to_begin, ary[1:] - ary[:-1], to_end) if x is not None]
    return np.concatenate([np.asarray(x, ary.dtype).flatten() for x in pieces])


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(np.asarray(y), axis, -1)
    if x is not None:
        x = np.asarray(x)
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    return np.sum(dx * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


def logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    return base ** np.linspace(start, stop, num, endpoint)


# Without NaN


def _filled(a: Any, x: Any) -> Any:
    """`a`, with `x` in place of NaN."""
    a = np.asarray(a)
    return np.where(a != a, x, a) if np.issubdtype(a.dtype, np.inexact) else a


def _count(a: Any, axis: Any, keepdims: bool = False) -> Any:
    """How many elements are not NaN, as a float."""
    return np.sum(np.equal(a, a), axis, keepdims=keepdims).astype((np.asarray(a) / 1).dtype)


def nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(_filled(a, 0), axis, keepdims=keepdims)


def nanprod(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.prod(_filled(a, 1), axis, keepdims=keepdims)


def nancumsum(a: Any, axis: Any = None) -> Any:
    return np.cumsum(_filled(a, 0), axis)


def nancumprod(a: Any, axis: Any = None) -> Any:
    return np.cumprod(_filled(a, 1), axis)


def nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(_filled(a, 0) / 1, axis, keepdims=keepdims) / _count(a, axis, keepdims)


def nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    squares = np.where(np.equal(a, a), _filled(a, 0) - nanmean(a, axis, keepdims=True), 0) ** 2
    freedom = _count(a, axis, keepdims) - ddof
    return np.sum(squares, axis, keepdims=keepdims) / np.where(freedom > 0, freedom, np.nan)


def nanstd(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _nan_extreme(function: Any, last: float, a: Any, axis: Any, keepdims: bool) -> Any:
    found = function(_filled(a, last), axis, keepdims=keepdims)
    if not np.issubdtype(found.dtype, np.inexact):
        return found
    return np.where(np.any(a == a, axis, keepdims=keepdims), found, np.nan)


def nanmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nan_extreme(np.min, math.inf, a, axis, keepdims)


def nanmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nan_extreme(np.max, -math.inf, a, axis, keepdims)


def _nan_search(function: Any, last: float, a: Any, axis: Any) -> Any:
    if not np.all(np.any(np.equal(a, a), axis)):
        raise ValueError("All-NaN slice encountered")
    return function(_filled(a, last), axis)


def nanargmin(a: Any, axis: Any = None) -> Any:
    return _nan_search(np.argmin, math.inf, a, axis)


def nanargmax(a: Any, axis: Any = None) -> Any:
    return _nan_search(np.argmax, -math.inf, a, axis)


def isposinf(x: Any) -> Any:
    return np.isinf(x) & np.greater(x, 0)


def isneginf(x: Any) -> Any:
    return np.isinf(x) & np.less(x, 0)


# Quantiles


def _quantile(a: Any, q: Any, axis: Any, method: str, keepdims: bool, skips_nan: bool) -> Any:
    q = np.asarray(q) if np.ndim(q) else q
    if not np.all((q >= 0) & (q <= 1)):
        raise ValueError("quantiles must lie between 0 and 1, and percentiles between 0 and 100")
    source, k = with_axis(np.atleast_1d(a), axis)
    rows = np.sort(np.moveaxis(source, k, -1))
    if rows.shape[-1] == 0:  # then every quantile is NaN, so any element will do for it
        rows = np.zeros((*rows.shape[:-1], 1), rows.dtype)
    count = np.sum(rows == rows, -1) if skips_nan else rows.shape[-1]
    position = trailing(q, rows.ndim - 1) * np.maximum(count - 1, 0)
    leading = grids(rows.shape[:-1])
    if method in ("lower", "higher", "nearest"):
        rounding: Any = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}[method]
        result = rows[(*leading, np.asarray(rounding(position)).astype(int))]
    else:
        below = np.asarray(np.floor(position)).astype(int)
        share = position - np.floor(position)
        one = share * 0 + 1.0  # integers go straight to the float that they are mixed in
        low = rows[(*leading, below)] * one
        high = rows[(*leading, np.minimum(below + 1, np.maximum(count - 1, 0)))] * one
        if method == "median":
            result = np.where(share > 0, (low + high) / 2, low)
        elif method in ("linear", "midpoint"):
            share = np.ceil(share) / 2 if method == "midpoint" else share
            result = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
        result = result if np.ndim(q) else result.astype((rows[:0] / 1).dtype)
    if np.issubdtype(result.dtype, np.inexact):
        is_spoilt = np.isnan(rows[..., 0 if skips_nan else -1]) | (source.shape[k] == 0)
        result = np.where(is_spoilt, np.nan, result)
    return _kept(result, a, axis, keepdims)


def _checked(method: str) -> str:
    if method not in ("linear", "lower", "higher", "nearest", "midpoint"):
        raise ValueError("in a kernel, the method is 'linear', 'lower', 'higher', 'nearest' or 'midpoint'")
    return method


def _share(q: Any) -> Any:
    return (np.asarray(q) if np.ndim(q) else q) / 100


def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(a, q, axis, _checked(method), keepdims, False)


def nanquantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(a, q, axis, _checked(method), keepdims, True)


def percentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(a, _share(q), axis, _checked(method), keepdims, False)


def nanpercentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(a, _share(q), axis, _checked(method), keepdims, True)


def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, 0.5, axis, "median", keepdims, False)


def nanmedian(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, 0.5, axis, "median", keepdims, True)


# Histograms


def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    x = np.asarray(x)
    if len(x) and x.min() < 0:
        raise ValueError("bincount takes no negative numbers")
    if weights is not None and len(weights) != len(x):
        raise ValueError("the weights and the list differ in length")
    dtype = int if weights is None else (np.zeros(1) + np.asarray(weights).sum()).dtype
    length = max(int(x.max()) + 1 if len(x) else 0, minlength)
    counts = np.zeros(length, int if weights is None else np.float64)  # as NumPy adds them
    for k, i in enumerate(x):
        counts[int(i)] += 1 if weights is None else np.asarray(weights)[k]
    return counts.astype(dtype)


def _even_edges(a: Any, bins: Any, ends: Any) -> Any:
    if ends is None:
        ends = (a.min() / 1, a.max() / 1) if len(a) else (0.0, 1.0)
    low, high = ends
    if not (math.isfinite(low) and math.isfinite(high) and low <= high and bins > 0):
        raise ValueError(f"cannot make {bins} bins from {low} to {high}")
    margin = 0.5 if low == high else 0.0
    return np.linspace(low - margin, high + margin, bins + 1, dtype=(a[:0] / 1).dtype)


def _tally(a: Any, edges: Any, bins: Any, weights: Any) -> Any:
    """Floats add up in 64 bits, as NumPy's do."""
    dtype = int if weights is None else weights.dtype
    is_float = weights is not None and weights.dtype.kind not in "biu"
    counts = np.zeros(len(edges) - 1, np.float64 if is_float else dtype)
    first, last, final = edges[0], edges[-1], len(counts) - 1
    for k in prange(len(a)):
        x = a[k]
        if first <= x <= last:
            if np.ndim(bins):
                i = min(ordering.searchsorted(edges, x, "right") - 1, final)
            else:  # rounding can put it one bin off
                i = min(int((x - first) / (last - first) * bins), final)
                i -= int(x < edges[i])
                i += int(x >= edges[i + 1] and i < final)
            counts[i] += 1 if weights is None else weights[k]
    return counts.astype(dtype)


def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if weights is not None:
        if np.shape(weights) != np.shape(a):
            raise ValueError("the weights must have the shape of the array")
        weights = with_axis(weights, None)[0]
    a = with_axis(a, None)[0]
    edges = np.array(bins) if np.ndim(bins) else _even_edges(a, bins, range)
    if np.ndim(bins) and (edges[1:] < edges[:-1]).any():
        raise ValueError("the bins must increase monotonically")
    if weights is not None and np.iscomplexobj(weights):
        counts = _tally(a, edges, bins, weights.real) + 1j * _tally(a, edges, bins, weights.imag)
    else:
        counts = _tally(a, edges, bins, weights)
    return (counts / np.diff(edges) / counts.sum() if density else counts), edges
