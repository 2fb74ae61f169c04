"""NumPy's reductions and products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import arrays, lengths, ragged, scalars, views
from loopax._src.frontend.arrays import Index
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.promotion import Kind, cast, inexact, kind_of
from loopax._src.frontend.values import AnyArray, Extents, Num, describe, shape_of, static_int
from loopax._src.frontend.views import Shape

NAMES = ("sum", "prod", "mean", "min", "max", "any", "all")


def _start(cx: Context, name: str, dtype: DType) -> tuple[str, ir.Const]:
    """The op that folds, and its identity in the dtype to fold in."""
    if name in ("any", "all") or (name in ("min", "max") and dtype == BOOL):
        return ("or", ir.FALSE) if name in ("any", "max") else ("and", ir.TRUE)
    if name in ("min", "max"):
        low, high = dtypes.extremes(dtype)
        return name, ir.Const(dtype, high if name == "min" else low)
    if name == "mean" or dtypes.is_float(dtype):
        dtype = max(inexact(cx, Kind(dtype)).dtype, FLOAT32, key=lambda d: d.itemsize)
    elif dtype.itemsize < cx.int.itemsize:
        dtype = dtypes.int_type(cx.int.itemsize, dtypes.KINDS[dtype] != "u")
    return ("mul", ir.Const(dtype, 1)) if name == "prod" else ("add", ir.Const(dtype, 0))


def axes_of(a: AnyArray, axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(a.shape)))
    known = [static_int(item) for item in (axis if isinstance(axis, tuple) else (axis,))]
    if None in known:
        raise KernelError("The axis must be known at trace time.", "Write it as a literal.")
    return run_static(np.lib.array_utils.normalize_axis_tuple, known, len(a.shape))


def _split(cx: Context, name: str, a: AnyArray, axes: Sequence[int]) -> tuple[Any, Extents, Extents]:
    """`a` with `axes` last, the shape before them, and theirs. An extreme needs an element."""
    kept = [axis for axis in range(len(a.shape)) if axis not in axes]
    a = views.transpose(a, [*kept, *sorted(axes)])
    outer, inner = a.shape[: len(kept)], a.shape[len(kept) :]
    for n in inner if name.removeprefix("arg") in ("min", "max") else ():
        if n == 0:
            raise KernelError(f"An empty array has no {name}.", "Test its size first.")
        failure = ir.Failure("ValueError", (f"an empty array has no {name}",))
        cx.b.check(cx.b.op("lt", 0, lengths.value(cx, n)), failure)
    return a, outer, inner


def _fold(cx: Context, shape: Extents, start: ir.Value, step: Callable[[Index, Num], Any]) -> Num:
    """Runs `total = step(index, total)` at every index, in row-major order and in the dtype of `start`."""
    total = arrays.new(cx, start.dtype, ())  # a local of one element becomes a register
    arrays.store(cx, total, [start])
    arrays.each(cx, shape, lambda index: arrays.put(cx, total, (), step(index, arrays.get(cx, total, ()))))
    return arrays.get(cx, total, ())


def reduce(cx: Context, name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = arrays.as_any_array(cx, a)
    axes, (op, start) = axes_of(a, axis), _start(cx, name, kind_of(cx, a).dtype)
    rows, outer, inner = _split(cx, name, a, axes)

    def entry(index: Index) -> Num:
        row = arrays.get(cx, rows, [i for k, i in enumerate(index) if not (keepdims and k in axes)])
        kind = Kind(start.dtype)
        total = _fold(cx, inner, start, lambda k, x: scalars.apply(cx, op, kind, x, arrays.get(cx, row, k)))
        return scalars.binary(cx, "truediv", total, lengths.size(cx, inner)) if name == "mean" else total

    dtype = a.dtype if dtypes.is_float(a.dtype) and name not in ("any", "all") else start.dtype
    shape = tuple(1 if k in axes else n for k, n in enumerate(a.shape)) if keepdims else outer
    return ragged.tabulate(cx, dtype, shape, entry)


def arg_extreme(cx: Context, name: str, a: Any, axis: Any = None) -> Any:
    """`argmin` or `argmax`: the first extreme, or the first NaN."""
    b, a = cx.b, arrays.as_any_array(cx, a)
    if axis is None and len(a.shape) != 1:
        a = arrays.reshape(cx, a, (math.prod(shape_of(a)),))
    if isinstance(axis, tuple):
        raise KernelError(f"`{name}` takes one axis.", "Give an integer, or no axis.")
    rows, outer, inner = _split(cx, name, a, axes_of(a, axis))

    def search(index: Index) -> Num:
        row, best = arrays.get(cx, rows, index), arrays.new(cx, a.dtype, ())
        arrays.put(cx, best, (), arrays.get(cx, row, [0]))

        def visit(k: Index, where: Num) -> Num:
            x, old = arrays.get(cx, row, k), arrays.get(cx, best, ())
            no_better = scalars.binary(cx, "ge" if name == "argmin" else "le", x, old).value
            keep = b.op("or", no_better, b.op("ne", old.value, old.value))
            arrays.put(cx, best, (), scalars.choose(cx, keep, old, x))
            return scalars.choose(cx, keep, where, arrays.position(cx, k[0]))

        return _fold(cx, inner, ir.Const(cx.int, 0), visit)

    return ragged.tabulate(cx, cx.int, outer, search)


def matmul(cx: Context, x: Any, y: Any) -> Any:
    x, y = arrays.as_any_array(cx, x), arrays.as_any_array(cx, y)
    inner = x.shape[-1:] + y.shape[-2:][:1]
    if len(inner) < 2 or (lengths.are_known(inner) and inner[0] != inner[1]):
        raise KernelError(f"Cannot multiply {describe(x)} by {describe(y)}.", "Make their inner sizes agree.")
    failure = ir.Failure("ValueError", ("the inner sizes of a product differ: ", " and ", ""))
    lengths.require_equal(cx, inner[0], inner[1], failure)
    rows, columns = x.shape[-2:-1], y.shape[-1:] if len(y.shape) > 1 else ()
    if columns:
        last = len(y.shape) - 1
        y = views.transpose(y, [*range(last - 1), last, last - 1])
    batch: Shape = ()
    if x.shape[2:] or y.shape[2:]:
        batch = views.common_shape(shape_of(x)[:-2], shape_of(y)[:-2])
        x, y = (views.broadcast(z, batch + z.shape[-2:]) for z in (x, y))
    dtype = scalars.common(cx, x, y).dtype
    kind = Kind(FLOAT32 if dtypes.is_float(dtype) and dtype.itemsize < 4 else dtype)

    def entry(index: Index) -> Num:
        split = len(batch + rows)
        vectors = arrays.get(cx, x, index[:split]), arrays.get(cx, y, [*index[: len(batch)], *index[split:]])

        def step(k: Index, total: Num) -> Num:
            factors = (Num(cast(cx, arrays.get(cx, z, k), kind.dtype)) for z in vectors)
            return scalars.binary(cx, "add", total, scalars.binary(cx, "mul", *factors))

        return _fold(cx, inner[:1], ir.Const(kind.dtype, 0), step)

    return ragged.tabulate(cx, dtype, batch + rows + columns, entry)
