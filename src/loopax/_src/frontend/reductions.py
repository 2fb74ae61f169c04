"""NumPy's reductions and products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import ndarrays, pairs
from loopax._src.frontend.arrays import elements, folds, indices, lengths, maps, products, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.promotion import as_default
from loopax._src.frontend.values import Array, Element, describe, static_int

_OPS = {"sum": "add", "prod": "mul", "min": "min", "max": "max", "any": "or", "all": "and"}

NAMES = tuple(_OPS)


def result_dtype(cx: Context, name: str, a: Array, axes: Sequence[int]) -> DType:
    """Integers add and multiply in 64 bits, or with x64 off in 32 where no result can need more."""
    if name in ("any", "all"):
        return BOOL
    if name in ("min", "max") or a.dtype.kind not in "biu":
        return a.dtype
    count = lengths.most_in(cx, tuple(a.shape[k] for k in axes))
    narrow, wide = (dtypes.int_type(size, a.dtype.kind != "u") for size in (cx.int.itemsize, 8))
    ends = (count * end for end in dtypes.bounds(a.dtype))
    return narrow if (a.dtype == BOOL or name == "sum") and dtypes.holds(narrow, *ends) else wide


def meeting_dtype(cx: Context, arrays: Sequence[Array]) -> DType:
    """JAX's dtype for them, but NumPy's among integers, which loses no sign."""
    are_whole = all(dtypes.KINDS.get(x.dtype) in ("b", "i", "u") for x in arrays)
    return np.result_type(*(x.dtype for x in arrays)) if are_whole else ndarrays.common_dtype(cx, arrays)


def axes_of(a: Array, axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(a.shape)))
    known = [static_int(item) for item in (axis if isinstance(axis, tuple) else (axis,))]
    if None in known or any(isinstance(item, bool) for item in known):
        raise KernelError(
            "The axis must be an integer that is known at trace time.", "Write it as a literal."
        )
    return run_static(np.lib.array_utils.normalize_axis_tuple, known, len(a.shape))


def _require_elements(cx: Context, name: str, a: Array, axes: Sequence[int]) -> None:
    for axis in axes:
        if a.shape[axis] == 0:
            raise KernelError(f"An empty array has no {name}.", "Test its size first.")
        failure = ir.Failure("ValueError", (f"an empty array has no {name}",))
        cx.b.check(indices.test(cx, "lt", 0, a.shape[axis]), failure)


def _numbers(cx: Context, name: str, a: Any) -> Array:
    a = ndarrays.as_array(cx, a)
    if pairs.is_key(a.dtype) or (pairs.is_complex(a.dtype) and name.endswith(("min", "max"))):
        raise KernelError(f"In a kernel, {describe(a)} has no {name}.", "Use real numbers, such as abs(z).")
    return a


def _mask(cx: Context, where: Any, a: Array) -> Array:
    where = ndarrays.as_array(cx, where)
    if where.dtype != BOOL or where.ndim > a.ndim:
        raise KernelError(
            f"`where` cannot be {describe(where)}.", "Give a mask that broadcasts to the array."
        )
    return views.broadcast(cx, where, a.shape)


def _finished(cx: Context, result: Array, a: Array, axes: Sequence[int], keepdims: bool) -> Any:
    if keepdims:
        shape = tuple(1 if k in axes else n for k, n in enumerate(a.shape))
        result = views.expand(cx, result, shape, indices.other_axes(a.ndim, axes))
    return ndarrays.settle(cx, result)


def _totals(cx: Context, name: str, a: Array, axes: Sequence[int], dtype: DType, where: Any) -> Array:
    """In the dtype that accumulates `dtype`."""
    if where is not None:
        nothing = folds.identity(_OPS[name], a.dtype)
        a = maps.elementwise(cx, lambda c, x: elements.select(cx.b, c, x, nothing), _mask(cx, where, a), a)
    return folds.reduce(cx, _OPS[name], a, axes, folds.accumulator(dtype))


def reduce(
    cx: Context,
    name: str,
    a: Any,
    axis: Any = None,
    dtype: DType | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    """With a `dtype`, the elements are converted to it first."""
    a = _numbers(cx, name, a)
    axes, is_default = axes_of(a, axis), dtype is None and name in ("sum", "prod")
    if dtype is None:
        dtype = result_dtype(cx, name, a, axes)
        if is_default and initial is not None and dtype.kind in "iu":
            dtype = dtypes.int_type(8, dtype.kind == "i")
    else:
        a = ndarrays.copy(cx, a, dtype) if a.dtype != dtype else a
    if name in ("any", "all") and where is not None:
        a = maps.convert(cx, a, BOOL)
    if name in ("min", "max") and initial is None:
        if where is not None:
            raise KernelError(f"With `where`, {name} may have nothing to choose from.", "Give `initial` too.")
        _require_elements(cx, name, a, axes)
    result = _totals(cx, name, a, axes, dtype, where)
    if initial is not None:
        start = elements.convert(cx.b, ndarrays.element_of(cx, initial, dtype), result.dtype)
        result = maps.elementwise(cx, lambda x: elements.combine(cx.b, _OPS[name], x, start), result)
    found = _finished(cx, maps.convert(cx, result, dtype), a, axes, keepdims)
    return as_default(cx, found) if is_default else found


def mean(cx: Context, a: Any, axis: Any, dtype: DType | None, keepdims: bool, where: Any) -> Any:
    """That of integers is taken in float64, and gives the default float."""
    a = _numbers(cx, "mean", a)
    axes, is_whole = axes_of(a, axis), dtype is None and dtypes.KINDS.get(a.dtype) in ("b", "i", "u")
    a = a if dtype is None else ndarrays.converted(cx, a, dtype)
    totals = _totals(cx, "sum", a, axes, dtypes.FLOAT64 if is_whole else a.dtype, where)
    if where is None:
        counts = ndarrays.converted(cx, ndarrays.size(cx, [a.shape[k] for k in axes]), dtypes.INT64)
    else:
        counts = folds.reduce(cx, "add", _mask(cx, where, a), axes, cx.index)

    def divide(total: Element, count: ir.Value) -> Element:
        parts = (
            x if dtypes.is_float(x.dtype) else cx.b.convert(x, dtypes.FLOAT64) for x in elements.parts(total)
        )
        return elements.element([cx.b.op("div", x, cx.b.convert(count, x.dtype)) for x in parts])

    result = maps.convert(cx, maps.elementwise(cx, divide, totals, counts), cx.float if is_whole else a.dtype)
    return _finished(cx, result, a, axes, keepdims)


def arg_extreme(cx: Context, name: str, a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """`argmin` or `argmax`: the first extreme, or the first NaN."""
    if isinstance(axis, tuple):
        raise KernelError(f"`{name}` takes one axis.", "Give an integer, or no axis.")
    a = _numbers(cx, name, a)
    source = views.flat(cx, a) if axis is None else a
    axes = axes_of(source, axis)
    _require_elements(cx, name, source, axes)
    return _finished(cx, folds.search(cx, name, source, axes[0], cx.int), a, axes_of(a, axis), keepdims)


def matmul(cx: Context, x: Any, y: Any) -> Any:
    x, y = _numbers(cx, "product", x), _numbers(cx, "product", y)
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
    return ndarrays.settle(cx, products.contract(cx, x, y, len(batch), 1, meeting_dtype(cx, [x, y])))
