"""NumPy's reductions and products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import ndarrays, scalars, ufuncs
from loopax._src.frontend.arrays import folds, indices, maps, products, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.promotion import Kind, inexact, kind_of
from loopax._src.frontend.values import Array, describe, static_int

_OPS = {"sum": "add", "prod": "mul", "mean": "add", "min": "min", "max": "max", "any": "or", "all": "and"}

NAMES = tuple(_OPS)


def _dtype(cx: Context, name: str, dtype: DType) -> DType:
    """The dtype of the result."""
    if name in ("any", "all"):
        return BOOL
    if name == "mean":
        return inexact(cx, Kind(dtype)).dtype
    if name in ("min", "max") or dtypes.is_float(dtype) or dtype.itemsize >= cx.int.itemsize:
        return dtype
    return dtypes.int_type(cx.int.itemsize, dtypes.KINDS[dtype] != "u")


def axes_of(a: Array, axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(a.shape)))
    known = [static_int(item) for item in (axis if isinstance(axis, tuple) else (axis,))]
    if None in known:
        raise KernelError("The axis must be known at trace time.", "Write it as a literal.")
    return run_static(np.lib.array_utils.normalize_axis_tuple, known, len(a.shape))


def _require_elements(cx: Context, name: str, a: Array, axes: Sequence[int]) -> None:
    for axis in axes:
        if a.shape[axis] == 0:
            raise KernelError(f"An empty array has no {name}.", "Test its size first.")
        failure = ir.Failure("ValueError", (f"an empty array has no {name}",))
        cx.b.check(indices.test(cx, "lt", 0, a.shape[axis]), failure)


def reduce(
    cx: Context, name: str, a: Any, axis: Any = None, dtype: DType | None = None, keepdims: bool = False
) -> Any:
    """With a `dtype`, the elements are converted to it first."""
    a = ndarrays.as_array(cx, a)
    axes, natural = axes_of(a, axis), _dtype(cx, name, kind_of(cx, a).dtype)
    a, dtype = (a, natural) if dtype is None else (maps.convert(cx, a, dtype), dtype)
    if name in ("min", "max"):
        _require_elements(cx, name, a, axes)
    result = folds.reduce(cx, _OPS[name], a, axes, folds.accumulator(dtype))
    if name == "mean":
        count = ndarrays.size(cx, [a.shape[k] for k in axes])
        result = ufuncs.apply(cx, lambda total: scalars.binary(cx, "truediv", total, count), result)
    result = maps.convert(cx, result, dtype)
    if keepdims:
        shape = tuple(1 if k in axes else n for k, n in enumerate(a.shape))
        result = views.expand(cx, result, shape, indices.other_axes(a.ndim, axes))
    return ndarrays.settle(cx, result)


def arg_extreme(cx: Context, name: str, a: Any, axis: Any = None) -> Any:
    """`argmin` or `argmax`: the first extreme, or the first NaN."""
    a = ndarrays.as_array(cx, a)
    if axis is None and a.ndim != 1:
        a = views.flat(cx, a)
    if isinstance(axis, tuple):
        raise KernelError(f"`{name}` takes one axis.", "Give an integer, or no axis.")
    kind_of(cx, a)  # refuses complex numbers and keys
    axes = axes_of(a, axis)
    _require_elements(cx, name, a, axes)
    return ndarrays.settle(cx, folds.search(cx, name, a, axes[0], cx.int))


def matmul(cx: Context, x: Any, y: Any) -> Any:
    x, y = ndarrays.as_array(cx, x), ndarrays.as_array(cx, y)
    if not x.shape or indices.differ(x.shape[-1:], y.shape[-2:][:1]):
        raise KernelError(f"Cannot multiply {describe(x)} by {describe(y)}.", "Make their inner sizes agree.")
    if y.ndim > 1:
        y = views.transpose(cx, y, [*range(y.ndim - 2), -1, -2])
    failure = ir.Failure("ValueError", ("the inner sizes of a product differ: ", " and ", ""))
    indices.require_equal(cx, x.shape[-1], y.shape[-1], failure)
    y = views.resized(cx, y, (*y.shape[:-1], x.shape[-1]))
    batch: tuple[Any, ...] = ()
    if y.ndim > 2:  # otherwise a stack on the left is one tall matrix
        batch = indices.common_shape(cx, x.shape[:-2], y.shape[:-2])
        x, y = (views.broadcast(cx, z, batch + z.shape[-2:]) for z in (x, y))
    return ndarrays.settle(cx, products.contract(cx, x, y, len(batch), 1, scalars.common(cx, x, y).dtype))
