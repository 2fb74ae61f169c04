"""Quantiles and histograms. See Note [Statistics] in precision.py."""

import math
from typing import Any

import numpy as np

from loopax._src.frontend.library.prelude.precision import alike, float_for, is_whole, widened
from loopax._src.frontend.library.prelude.shapes import axes_of, expand_dims, grids, trailing, with_axis
from loopax._src.frontend.origins import prange

_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}

# Quantiles


def _sorted_rows(a: Any, axes: Any) -> Any:
    """The elements along `axes`, sorted along one first axis."""
    rows = np.moveaxis(a, axes, tuple(range(-len(axes), 0)))
    if len(axes) != 1:
        kept = rows.shape[: a.ndim - len(axes)]
        rows = rows.flatten().reshape(*kept, math.prod(rows.shape[len(kept) :]))
    return np.moveaxis(np.sort(rows), -1, 0)


def _position(q: Any, last: Any) -> Any:
    exact, given = np.asarray(q, np.float64), np.asarray(q)
    position = trailing(exact, np.ndim(last)) * last
    if given.dtype != np.float32:
        return position
    # The float32 next to 0.1 should find element 1 of 11, so its product is rounded, as NumPy's is. That
    # would move a position in a long row, and a literal has all its digits.
    is_rounded = trailing(given == exact, np.ndim(last)) & (last < 2**20)
    return np.where(is_rounded, position.astype(np.float32), position)


def _picked(rows: Any, places: Any, by_row: bool) -> Any:
    places = np.clip(np.asarray(places).astype(int), 0, len(rows) - 1)  # which spares a check
    return rows[(places, *grids(rows.shape[1:]))] if by_row else rows[places]


def _quantile(a: Any, q: Any, dtype: Any, axis: Any, method: str, keepdims: bool, skips_nan: bool) -> Any:
    a, axes = np.asarray(a), axes_of(a, axis)
    rows = _sorted_rows(a, axes)
    is_empty = len(rows) == 0
    if is_empty and (method in _ROUNDINGS or not (skips_nan or method == "median")):
        raise IndexError("an empty array has no quantile")
    if is_empty:  # then every quantile is NaN, so any element will do for it
        rows = np.zeros((1, *rows.shape[1:]), rows.dtype)
    last = np.maximum(np.sum(rows == rows, 0) - 1, 0) if skips_nan else len(rows) - 1
    if method in _ROUNDINGS:
        result = _picked(rows, _ROUNDINGS[method](_position(q, last)), skips_nan).copy()
    elif method == "median":
        low, high = [widened(_picked(rows, (last + k) // 2, skips_nan)) for k in (0, 1)]
        result = np.asarray(np.where(last % 2, (low + high) / 2, low), dtype)
    else:
        position = _position(q, last)
        below = np.floor(position)
        low, high = [widened(_picked(rows, np.minimum(below + k, last), skips_nan)) for k in (0, 1)]
        share = trailing(position - below, 0 if skips_nan else rows.ndim - 1)
        share = np.ceil(share) / 2 if method == "midpoint" else share
        t = np.asarray(share, np.promote_types(low.dtype, dtype))
        result = np.asarray(
            np.where(share < 0.5, low + (high - low) * t, high - (high - low) * (1 - t)), dtype
        )
    if not is_whole(result):
        result = np.where(np.isnan(rows[0 if skips_nan else -1]) | is_empty, np.nan, result)
    return expand_dims(result, tuple([np.ndim(q) + k for k in axes]) if keepdims else ())


def _of_shares(a: Any, q: Any, whole: int, axis: Any, method: str, keepdims: bool, skips_nan: bool) -> Any:
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise ValueError("in a kernel, the method is 'linear', 'lower', 'higher', 'nearest' or 'midpoint'")
    if not (np.all(np.greater_equal(q, 0)) and np.all(np.less_equal(q, whole))):
        raise ValueError("quantiles must lie between 0 and 1, and percentiles between 0 and 100")
    dtype = float_for(a, q) if np.ndim(q) else float_for(a)
    return _quantile(
        a, q if whole == 1 else np.asarray(q, np.float64) / whole, dtype, axis, method, keepdims, skips_nan
    )


def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _of_shares(a, q, 1, axis, method, keepdims, False)


def nanquantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _of_shares(a, q, 1, axis, method, keepdims, True)


def percentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _of_shares(a, q, 100, axis, method, keepdims, False)


def nanpercentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _of_shares(a, q, 100, axis, method, keepdims, True)


def median(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    return _quantile(a, 0.5, float_for(a), axis, "median", keepdims, False)


def nanmedian(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    return _quantile(a, 0.5, float_for(a), axis, "median", keepdims, True)


# Histograms


def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    x = np.asarray(x)
    if not is_whole(x) and len(x):
        raise TypeError("bincount takes integers")
    if (len(x) and x.min() < 0) or minlength < 0:
        raise ValueError("bincount takes no negative numbers")
    if weights is not None and len(weights) != len(x):
        raise ValueError("the weights and the list differ in length")
    dtype = int if weights is None else np.promote_types(float_for(), float_for(weights))
    length = max(int(x.max()) + 1 if len(x) else 0, int(minlength))
    counts = np.zeros(length, int if weights is None else np.float64)  # as NumPy adds them
    terms = None if weights is None else np.asarray(weights)
    for k, i in enumerate(x):
        counts[int(i)] += 1 if terms is None else terms[k]
    return counts.astype(dtype)


def _even_edges(a: Any, bins: Any, ends: Any) -> Any:
    if ends is None:
        model = np.asarray(0, np.float64 if is_whole(a) else a.dtype)
        ends = (a.min() + model, a.max() + model) if len(a) else (model, model + 1)
    low, high = [np.float64(end) if is_whole(end) else end for end in ends]
    if not (math.isfinite(low) and math.isfinite(high) and low <= high and bins > 0):
        raise ValueError(f"cannot make {bins} bins from {low} to {high}")
    margin = 0.5 if low == high else 0.0
    dtype = np.float64 if is_whole(a) else float_for(a, *ends)
    edges = np.linspace(low - margin, high + margin, int(bins) + 1, dtype=dtype)
    if (edges[:-1] >= edges[1:]).any():
        raise ValueError(f"too many bins for the range from {low} to {high}")
    return edges


def _tally(a: Any, edges: Any, is_even: bool, weights: Any) -> Any:
    """Floats add up in 64 bits, as NumPy's do."""
    dtype = int if weights is None else weights.dtype
    counts = np.zeros(len(edges) - 1, dtype if weights is None or is_whole(weights) else np.float64)
    first, last, final = edges[0], edges[-1], len(counts) - 1
    scale = len(counts) / (np.float64(last) - np.float64(first))
    for k in prange(len(a)):
        x = a[k]
        if first <= x <= last:
            if is_even:  # rounding can put it one bin off
                i = min(int((np.float64(x) - np.float64(first)) * scale), final)
                i -= int(x < edges[i])
                i += int(x >= edges[i + 1] and i < final)
            else:
                i = min(np.searchsorted(edges, x, "right") - 1, final)
            counts[i] += 1 if weights is None else weights[k]
    return counts.astype(dtype)


def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if weights is not None:
        if np.shape(weights) != np.shape(a):
            raise ValueError("the weights must have the shape of the array")
        weights = with_axis(weights, None)[0]
    a, is_even = with_axis(a, None)[0], np.ndim(bins) == 0
    x, edges = alike(a, _even_edges(a, bins, range) if is_even else bins)
    if not is_even and (edges[1:] < edges[:-1]).any():
        raise ValueError("the bins must increase monotonically")
    if weights is not None and np.iscomplexobj(weights):
        counts = _tally(x, edges, is_even, weights.real) + 1j * _tally(x, edges, is_even, weights.imag)
    else:
        counts = _tally(x, edges, is_even, weights)
    if density:
        shares = widened(counts) / np.diff(edges).astype(np.float64) / widened(counts).sum()
        counts = shares.astype(np.promote_types(float_for(), float_for(a, counts)))
    return counts, edges.astype(float if is_whole(a) else edges.dtype) if is_even else np.array(bins)
