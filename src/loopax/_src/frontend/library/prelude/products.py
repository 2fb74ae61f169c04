"""Products, convolutions and polynomials."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from loopax._src.base import limits
from loopax._src.frontend.library.prelude.precision import factors, is_whole
from loopax._src.frontend.library.prelude.shapes import expand_dims, with_axis
from loopax._src.frontend.values import is_static


def outer(a: Any, b: Any) -> Any:
    a, b = factors(a, b)
    return with_axis(a, None)[0][:, None] * with_axis(b, None)[0]


def vdot(a: Any, b: Any, /) -> Any:
    a, b = factors(a, b)
    return with_axis(a, None)[0].conj() @ with_axis(b, None)[0]


def _as_matrix(a: Any, rows: Any, columns: Any) -> Any:
    """The axes `rows` of `a` become one, and so do `columns`."""
    a = a.transpose((*rows, *columns))
    if len(rows) == len(columns) == 1:
        return a
    return a.flatten().reshape(math.prod(a.shape[: len(rows)]), math.prod(a.shape[len(rows) :]))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = factors(a, b)
    axes = axes if isinstance(axes, (tuple, list)) else (tuple(range(-axes, 0)), tuple(range(axes)))
    left, right = normalize_axis_tuple(axes[0], a.ndim), normalize_axis_tuple(axes[1], b.ndim)
    if [a.shape[k] for k in left] != [b.shape[k] for k in right]:
        raise ValueError("the axes that are summed differ in length")
    rows, columns = [k for k in range(a.ndim) if k not in left], [k for k in range(b.ndim) if k not in right]
    shape = (*[a.shape[k] for k in rows], *[b.shape[k] for k in columns])
    product = _as_matrix(a, rows, left) @ _as_matrix(b, right, columns)
    return product if len(rows) == len(columns) == 1 else product.flatten().reshape(shape)


def inner(a: Any, b: Any, /) -> Any:
    a, b = factors(a, b)
    return np.dot(a, b.T) if a.ndim and b.ndim < 3 else tensordot(a, b, (-1, -1)) if a.ndim else a * b


def kron(a: Any, b: Any) -> Any:
    (a, b), rank = factors(a, b), max(np.ndim(a), np.ndim(b))
    a, b = np.array(a, copy=None, ndmin=rank), np.array(b, copy=None, ndmin=rank)
    blocks = expand_dims(a, tuple(range(1, 2 * rank, 2))) * expand_dims(b, tuple(range(0, 2 * rank, 2)))
    return blocks.flatten().reshape([n * m for n, m in zip(a.shape, b.shape, strict=True)])


def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    a, b = factors(a, b)
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis, axis, axis)
    if a.shape[axisa] != 3 or b.shape[axisb] != 3:
        raise ValueError("a cross product takes vectors of 3 elements")
    a, b = a if a.ndim == 1 else np.moveaxis(a, axisa, 0), b if b.ndim == 1 else np.moveaxis(b, axisb, 0)
    parts = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
    return np.array(parts) if a.ndim == b.ndim == 1 else np.moveaxis(np.stack(parts, -1), -1, axisc)


def _slide(a: Any, v: Any, mode: str, is_late: Any) -> Any:
    """The convolution. Where "same" has two middles, `is_late` takes the second."""
    a, v = np.atleast_1d(*factors(a, v))
    if a.ndim > 1 or v.ndim > 1 or len(a) == 0 or len(v) == 0:
        raise ValueError("a convolution takes two vectors that are not empty")
    dtype = np.concatenate((a[:0], v[:0])).dtype
    a, v = np.asarray(a, dtype), np.asarray(v, dtype)
    long, taps = (v, a[::-1]) if len(v) > len(a) else (a, v[::-1])
    extra = len(taps) - 1
    middle = (extra + 1 - is_late) // 2
    before, after = {"full": (extra, extra), "same": (middle, extra - middle), "valid": (0, 0)}[mode]
    windows = sliding_window_view(np.pad(long, (before, after)).copy(), len(taps))
    result = np.empty(len(windows), dtype)
    for k in range(len(windows)):
        places = np.arange(len(taps)) + (k - before)
        # The padding is left out, since its product with an infinity would be NaN.
        result[k] = np.sum(windows[k] * taps, where=(places >= 0) & (places < len(long))).astype(dtype)
    return result


def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return _slide(a, v, mode, False)


def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = factors(a, v)
    return _slide(a, v.conj()[::-1], mode, len(v) > len(a))


def polyval(p: Any, x: Any) -> Any:
    p, x = factors(p, x) if np.ndim(x) or is_whole(x) else (np.asarray(p), x)  # Python's floats stay weak
    y = np.zeros_like(x * p.sum(0).astype(p.dtype))
    for coefficient in tuple(p) if is_static(len(p)) and len(p) <= limits.SMALL else p:
        y = y * x + coefficient
    return y


def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = np.asarray(x)
    result = np.ones((len(x), len(x) if N is None else N), np.append(x[:0], 0).dtype)
    columns = result.T if increasing else result.T[::-1]
    for k in range(1, len(columns)):
        columns[k] = columns[k - 1] * x
    return result
