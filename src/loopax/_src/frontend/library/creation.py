"""Making and converting arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import integers, iteration, layouts, ndarrays, pairs, scalars, ufuncs
from loopax._src.frontend.arrays import lazy, lengths, maps, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.layouts import Order
from loopax._src.frontend.promotion import array_dtype, cast, held, kind_of
from loopax._src.frontend.values import (
    Array,
    Extent,
    Num,
    Shape,
    describe,
    is_known,
    is_static,
    most,
    static_int,
)

Rule = Callable[..., Any]
"""Takes the context, then the arguments of the function that it stands for."""


def scalar_type(x: Any) -> DType | None:
    """The dtype that `x` casts to, if it is something like `np.float32`."""
    if type(x).__module__.startswith("numba.") and hasattr(x, "cast_python_value"):
        x = getattr(np, x.name, None)
    is_scalar_class = isinstance(x, type(jnp.float32)) or (isinstance(x, type) and issubclass(x, np.generic))
    return run_static(np.dtype, x) if is_scalar_class else None


def as_dtype(cx: Context, x: Any, default: DType | None = None) -> Any:
    if x is None:
        return default
    if x is int or x is float or x is complex:
        return {int: cx.int, float: cx.float, complex: pairs.complex_dtype(cx.float)}[x]
    if isinstance(x, type(pairs.key_dtype())):
        return x
    dtype = scalar_type(x)
    dtype = run_static(np.dtype, x) if dtype is None else dtype
    pairs.part_dtype(dtype)  # refuses the others
    return dtype


def sizes_of(cx: Context, shape: Any) -> list[Any]:
    given = (
        iteration.unroll(cx, shape) if isinstance(shape, tuple | list | range | Array) else [cx.lift(shape)]
    )
    return [size if static_int(size) is None else static_int(size) for size in given]


def integer(cx: Context, x: Any) -> Any:
    """A count, a shift or an offset, for which NumPy takes a bool too. A constant becomes Python's."""
    if not isinstance(x, Num | int) or dtypes.is_float(kind_of(cx, x).dtype):
        raise KernelError(f"An integer is needed here, not {describe(x)}.", "Convert it, with int(...).")
    x = Num(cast(cx, x, cx.int), weak=True) if kind_of(cx, x).dtype == dtypes.BOOL else x
    return x if static_int(x) is None else static_int(x)


def extent(cx: Context, size: Any) -> Extent:
    if isinstance(size, Num) and dtypes.is_int(size.dtype):
        return lengths.of(cx, size.value)
    if not isinstance(size, int) or isinstance(size, bool) or size < 0:
        raise KernelError(
            f"{describe(size).capitalize()} is not a length.", "Give integers that are not negative."
        )
    return int(size)


def shape_of(cx: Context, shape: Any) -> Shape:
    return tuple(extent(cx, size) for size in sizes_of(cx, shape))


def as_number(cx: Context, x: int | float) -> Num:
    kind = kind_of(cx, x)
    return kind.of(held(cx, x, kind.dtype))


def convert(cx: Context, x: Any, dtype: Any) -> Any:
    dtype = as_dtype(cx, dtype)
    if isinstance(x, tuple | list | Array):
        return ndarrays.from_nested(cx, x, dtype)
    x = run_static(float, x) if isinstance(x, str) else x
    return ndarrays.scalar(ndarrays.element_of(cx, x, dtype, wrap=True))


def _full(cx: Context, shape: Shape, fill_value: Any, dtype: Any, order: Order | None = None) -> Any:
    value = ndarrays.from_sequence(cx, fill_value)
    dtype = as_dtype(cx, dtype, ndarrays.dtype_of(cx, value))
    if isinstance(value, Array):
        result = lazy.copy(cx, views.broadcast(cx, ndarrays.converted(cx, value, dtype), shape), order=order)
    elif isinstance(value, int | float) and value == 0 and math.copysign(1, value) > 0 and is_known(shape):
        result = lazy.new(cx, dtype, shape, order, zeroed=True)
    else:
        result = lazy.full(cx, shape, dtype, ndarrays.element_of(cx, value, dtype), order)
    return ndarrays.settle(cx, result)


def _new(cx: Context, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    if not isinstance(order, str) or order not in ("C", "F"):
        raise KernelError(f"{describe(order).capitalize()} is not an order.", 'Give "C" or "F".')
    if not (shape := shape_of(cx, shape)):
        raise KernelError(
            "A local array needs an axis: without one it would be a scalar, which `+=` does not share.",
            "Use a number, or an array of shape (1,).",
        )
    return _full(cx, shape, fill_value, dtype, tuple(range(len(shape)))[::-1] if order == "F" else None)


def _full_like(cx: Context, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    a = ndarrays.as_array(cx, a)
    shape = a.shape if shape is None else shape_of(cx, shape)
    order = layouts.order_of(a) if len(shape) == a.ndim else None
    return _full(cx, shape, fill_value, a.dtype if dtype is None else dtype, order)


def _constant(value: float) -> Rule:
    return lambda cx, shape, dtype=None, order="C": _new(cx, shape, value, dtype, order)


def _constant_like(value: float) -> Rule:
    return lambda cx, a, dtype=None, *, shape=None: _full_like(cx, a, value, dtype, shape=shape)


def _tabulate(cx: Context, shape: Shape, dtype: DType, entry: Callable[..., Any]) -> Array:
    def element(*index: ir.Value) -> Any:
        cx.spans.update((i, (0, most(n))) for i, n in zip(index, shape, strict=True) if i.op is None)
        return ndarrays.element_of(
            cx, entry(*(Num(cx.b.convert(i, cx.int), weak=True) for i in index)), dtype
        )

    return maps.elementwise(cx, element, *(maps.iota(cx, shape, axis) for axis in range(len(shape))))


def _affine(cx: Context, i: Any, start: Any, step: Any) -> Any:
    return scalars.binary(cx, "add", scalars.binary(cx, "mul", i, step), start)


def _in_double(cx: Context, *xs: Any) -> list[Any]:
    """As float64, in which NumPy spaces points, unless one of them has a float dtype of its own."""
    kind = scalars.common(cx, *xs)
    is_numpys = dtypes.is_float(kind.dtype) and not kind.weak
    return list(xs) if is_numpys else [Num(cast(cx, x, dtypes.FLOAT64)) for x in xs]


def _arange(cx: Context, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    start, stop, step = bounds = sizes_of(cx, (0, start, step) if stop is None else (start, stop, step))
    kind = scalars.common(cx, *bounds)
    natural = array_dtype(cx, kind)
    dtype = as_dtype(cx, dtype, natural if dtypes.is_float(natural) else _wide_int(cx, natural))
    if is_static(bounds):
        count: Any = max(run_static(lambda: math.ceil((stop - start) / step)), 0)
    else:
        count = extent(cx, _count_steps(cx, start, stop, step))
    if dtype.kind not in "iu":
        start, stop, step = _in_double(cx, *bounds) if dtypes.is_float(kind.dtype) else bounds
        return _tabulate(cx, (count,), dtype, lambda i: _affine(cx, i, start, _as_python(cx, step)))
    b, wide = cx.b, _wide_int(cx, dtype)
    if dtypes.is_float(kind.dtype):  # NumPy converts the first two elements, and goes on by their difference
        second = scalars.binary(cx, "add", *(_as_python(cx, x) for x in (start, step)))
        start, second = (int(x) if is_static(x) else convert(cx, x, wide) for x in (start, second))
        step = scalars.binary(cx, "sub", second, start)
    else:
        cast(cx, stop if isinstance(stop, Num) else 0, wide)  # the elements fit if the ends do
    first, gap = cast(cx, start, wide), cast(cx, step, wide, wrap=True)

    def element(i: ir.Value) -> ir.Value:
        return b.convert(b.op("add", b.op("mul", b.convert(i, wide), gap), first), dtype)

    return maps.elementwise(cx, element, maps.iota(cx, (count,), 0))


def _wide_int(cx: Context, dtype: DType) -> DType:
    return cx.int if dtypes.holds(cx.int, *dtypes.bounds(dtype)) else dtypes.INT64


def _as_python(cx: Context, x: Any) -> Any:
    """An integer that no longer wraps at its own width."""
    is_int = isinstance(x, Num) and dtypes.is_int(x.dtype)
    return integers.number(cx, x.value) if is_int else x


def _count_steps(cx: Context, *bounds: Any) -> Num:
    start, stop, step = (_as_python(cx, x) for x in bounds)
    cx.b.check(scalars.truth(cx, step), ir.Failure("ZeroDivisionError", ("the step of arange is zero",)))
    span = stop if isinstance(start, int) and start == 0 else scalars.binary(cx, "sub", stop, start)
    if dtypes.is_float(scalars.common(cx, *bounds).dtype):
        ratio = scalars.binary(cx, "truediv", span, step)
        span = Num(cast(cx, scalars.apply(cx, "ceil", kind_of(cx, ratio), ratio), dtypes.INT64))
    elif static_int(step) != 1:
        span = scalars.unary(cx, "neg", scalars.binary(cx, "floordiv", scalars.unary(cx, "neg", span), step))
    return scalars.extreme(cx, "max", span, 0)


def _linspace(
    cx: Context, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None
) -> Array:
    shape, natural = shape_of(cx, [integer(cx, num)]), scalars.common(cx, start, stop, 0.0).dtype
    dtype, (start, stop) = as_dtype(cx, dtype, natural), _in_double(cx, start, stop)
    length = scalars.apply(cx, "sub", scalars.common(cx, start, stop), stop, start)
    divisor = scalars.extreme(
        cx, "max", scalars.binary(cx, "sub", ndarrays.size(cx, shape), bool(endpoint)), 1
    )
    step = scalars.binary(cx, "truediv", length, divisor)

    def entry(i: Num) -> Any:
        is_end = scalars.binary(cx, "eq", i, divisor).value if endpoint else ir.FALSE
        x = _affine(cx, i, start, step)
        value = cx.b.op("select", is_end, cast(cx, stop, x.dtype), x.value)
        return Num(cx.b.op("floor", value) if dtype.kind in "iu" else value)

    return _tabulate(cx, shape, dtype, entry)


def _eye(cx: Context, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Array:
    shape, dtype = shape_of(cx, (N, N if M is None else M)), as_dtype(cx, dtype, cx.float)
    k = integer(cx, k)
    return _tabulate(
        cx, shape, dtype, lambda i, j: scalars.binary(cx, "eq", scalars.binary(cx, "sub", j, i), k)
    )


def _fill(cx: Context, a: Any, value: Any) -> None:
    ufuncs.check_writable(a := ndarrays.as_array(cx, a))
    ufuncs.assign(cx, a, ndarrays.scalar(ndarrays.element_of(cx, value, a.dtype)))


def _view(cx: Context, x: Any, dtype: Any) -> Num:
    dtype = as_dtype(cx, dtype)
    if not isinstance(x, Num) or x.dtype.itemsize != dtype.itemsize or dtypes.BOOL in (x.dtype, dtype):
        raise KernelError(
            "`view` takes a scalar and a dtype of the same size.", "View each element in a loop."
        )
    return Num(cx.b.bitcast(x.value, dtype))


METHODS: dict[str, Rule] = {"fill": _fill, "view": _view}

FUNCTIONS: dict[Any, Rule] = {
    np.zeros: _constant(0.0),
    np.empty: _constant(0.0),
    np.ndarray: _constant(0.0),
    np.ones: _constant(1.0),
    np.full: _new,
    np.zeros_like: _constant_like(0),
    np.empty_like: _constant_like(0),
    np.ones_like: _constant_like(1),
    np.full_like: _full_like,
    np.arange: _arange,
    np.linspace: _linspace,
    np.eye: _eye,
    np.identity: lambda cx, n, dtype=None: _eye(cx, n, dtype=dtype),
}
