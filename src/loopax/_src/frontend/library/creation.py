"""Making, converting and reshaping arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import flow, iteration, layouts, ndarrays, pairs, reductions, scalars, ufuncs
from loopax._src.frontend.arrays import indices, lazy, lengths, maps, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.layouts import Order
from loopax._src.frontend.promotion import cast, inexact, kind_of
from loopax._src.frontend.values import (
    Array,
    Extent,
    Num,
    Shape,
    Stack,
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


def _sizes(cx: Context, shape: Any) -> list[Any]:
    given = iteration.unroll(cx, shape) if isinstance(shape, tuple | list | Array) else [cx.lift(shape)]
    return [size if static_int(size) is None else static_int(size) for size in given]


def _extent(cx: Context, size: Any) -> Extent:
    if isinstance(size, Num) and dtypes.is_int(size.dtype):
        return lengths.of(cx, size.value)
    if not isinstance(size, int) or size < 0:
        raise KernelError(
            f"{describe(size).capitalize()} is not a length.", "Give integers that are not negative."
        )
    return size


def _shape(cx: Context, shape: Any) -> Shape:
    return lengths.affordable(cx, tuple(_extent(cx, size) for size in _sizes(cx, shape)))


def as_number(cx: Context, x: int | float) -> Num:
    kind = kind_of(cx, x)
    return Num(cast(cx, x, kind.dtype, wrap=True), True, kind.span)


def convert(cx: Context, x: Any, dtype: Any) -> Any:
    dtype = as_dtype(cx, dtype)
    if isinstance(x, tuple | list | Array | Stack):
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
    if not (shape := _shape(cx, shape)):
        raise KernelError(
            "A local array needs an axis: without one it would be a scalar, which `+=` does not share.",
            "Use a number, or an array of shape (1,).",
        )
    return _full(cx, shape, fill_value, dtype, tuple(range(len(shape)))[::-1] if order == "F" else None)


def _full_like(cx: Context, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    a = ndarrays.as_array(cx, a)
    shape = a.shape if shape is None else _shape(cx, shape)
    order = layouts.order_of(a) if len(shape) == a.ndim else None
    return _full(cx, shape, fill_value, a.dtype if dtype is None else dtype, order)


def _constant(value: float) -> Rule:
    return lambda cx, shape, dtype=None, order="C": _new(cx, shape, value, dtype, order)


def _constant_like(value: float) -> Rule:
    return lambda cx, a, dtype=None, *, shape=None: _full_like(cx, a, value, dtype, shape=shape)


def _array(cx: Context, x: Any, dtype: Any = None) -> Any:
    return ndarrays.settle(cx, ndarrays.from_nested(cx, x, as_dtype(cx, dtype)))


def _asarray(cx: Context, a: Any, dtype: Any = None) -> Any:
    return a if isinstance(a, Array) and as_dtype(cx, dtype, a.dtype) == a.dtype else _array(cx, a, dtype)


def _astype(cx: Context, a: Any, dtype: Any, *, copy: Any = True) -> Any:
    return convert(cx, a, dtype) if copy or not isinstance(a, Array) else _asarray(cx, a, dtype)


def _contiguous(cx: Context, a: Any, dtype: Any = None) -> Any:
    a = ndarrays.as_array(cx, _asarray(cx, a, dtype))
    return views.reshape(cx, a, a.shape or (1,)) if layouts.is_dense(a) else lazy.copy(cx, a)


def _tabulate(cx: Context, shape: Shape, dtype: DType, entry: Callable[..., Any]) -> Array:
    def element(*index: ir.Value) -> Any:
        return ndarrays.element_of(
            cx, entry(*(Num(cx.b.convert(i, cx.int), weak=True) for i in index)), dtype
        )

    return maps.elementwise(cx, element, *(maps.iota(cx, shape, axis) for axis in range(len(shape))))


def _affine(cx: Context, i: Any, start: Any, step: Any) -> Any:
    offset = scalars.binary(cx, "mul", i, step)
    if dtypes.is_float(offset.dtype):  # fused with the sum, it would give other edges of bins than NumPy's
        offset = scalars.apply(cx, "signed_like", kind_of(cx, offset), offset, offset)
    return scalars.binary(cx, "add", offset, start)


def _arange(cx: Context, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    start, stop, step = bounds = _sizes(cx, (0, start, step) if stop is None else (start, stop, step))
    kind = scalars.common(cx, *bounds)
    dtype = as_dtype(cx, dtype, kind.dtype if dtypes.is_float(kind.dtype) else _wide_int(cx, kind.dtype))
    if is_static(bounds):
        count: Any = max(run_static(lambda: math.ceil((stop - start) / step)), 0)
    else:
        count = _extent(cx, _count_steps(cx, start, stop, step))
    if dtypes.is_int(dtype):  # NumPy converts the first two elements, and goes on by their difference
        second = scalars.binary(cx, "add", *(_as_python(cx, x) for x in (start, step)))
        start, second = (
            int(x) if is_static(x) else convert(cx, x, _wide_int(cx, dtype)) for x in (start, second)
        )
        step = step if dtypes.is_int(kind.dtype) else scalars.binary(cx, "sub", second, start)
    return _tabulate(cx, (count,), dtype, lambda i: _affine(cx, i, start, _as_python(cx, step)))


def _wide_int(cx: Context, dtype: DType) -> DType:
    return cx.int if dtypes.holds(cx.int, *dtypes.bounds(dtype)) else dtypes.INT64


def _as_python(cx: Context, x: Any) -> Any:
    """An integer that no longer wraps at its own width."""
    is_int = isinstance(x, Num) and dtypes.is_int(x.dtype)
    return Num(cast(cx, x, _wide_int(cx, x.dtype)), weak=True) if is_int else x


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
    shape = _shape(cx, [num])
    last = scalars.binary(cx, "sub", ndarrays.size(cx, shape), bool(endpoint))
    length = scalars.apply(cx, "sub", inexact(cx, scalars.common(cx, start, stop)), stop, start)
    divisor = scalars.extreme(cx, "max", last, 1)
    step = scalars.binary(cx, "truediv", length, divisor)
    dtype = as_dtype(cx, dtype, kind_of(cx, step).dtype)

    def entry(i: Num) -> Any:
        is_end = scalars.binary(cx, "eq", i, divisor).value if endpoint else ir.FALSE
        x = _affine(cx, i, start, step)
        value = cx.b.op("select", is_end, cast(cx, stop, x.dtype), x.value)
        return Num(cx.b.op("floor", value) if dtypes.is_int(dtype) else value)

    return _tabulate(cx, shape, dtype, entry)


def _eye(cx: Context, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Array:
    shape, dtype = _shape(cx, (N, N if M is None else M)), as_dtype(cx, dtype, cx.float)
    return _tabulate(
        cx, shape, dtype, lambda i, j: scalars.binary(cx, "eq", scalars.binary(cx, "add", i, k), j)
    )


def _reshape(cx: Context, a: Any, shape: Any, *more: Any) -> Any:
    a, sizes = ndarrays.as_array(cx, a), _sizes(cx, (shape, *more) if more else shape)
    if is_known(a.shape) and is_static(sizes):
        shape = run_static(np.broadcast_to(np.int8(0), a.shape).reshape, sizes).shape
        if a.access.may_change and a.size > 1 and a.shape != shape and not layouts.is_static(a):
            # Its order in memory depends on the path taken, and so does whether NumPy copies.
            is_view, view = views.reshape_in_place(cx, a, shape)
            return flow.choose(cx, is_view, lambda: view, lambda: views.reshape(cx, lazy.copy(cx, a), shape))
    else:
        shape = _fitting_shape(cx, lengths.product(cx, a.shape), sizes)
    return ndarrays.settle(cx, ndarrays.reshape(cx, a, shape))


def _fitting_shape(cx: Context, size: Extent, sizes: list[Any]) -> Shape:
    """`sizes`, with what -1 stands for. The item fails unless the shape has `size` elements."""
    free = [axis for axis, n in enumerate(sizes) if isinstance(n, int) and n == -1][:1]
    shape = [_extent(cx, n) for axis, n in enumerate(sizes) if axis not in free]
    if free and all(n == 1 for n in shape):
        return (*shape[: free[0]], size, *shape[free[0] :])
    if free:
        rest = lengths.product(cx, tuple(shape))
        cx.b.check(
            indices.test(cx, "ne", rest, 0), ir.Failure("ValueError", ("cannot reshape with -1 beside 0",))
        )
        bound = (
            most(size) // max(rest, 1)
            if isinstance(rest, int) and not layouts.is_packed((size,))
            else most(size)
        )
        shape.insert(
            free[0], indices.extent(indices.op(cx, "floordiv", *map(indices.count, (size, rest))), bound)
        )
    failure = ir.Failure("ValueError", ("cannot reshape an array of size ", " into a shape of size ", ""))
    indices.require_equal(cx, size, lengths.product(cx, tuple(shape)), failure)
    return lengths.affordable(cx, tuple(shape))


def _ravel(cx: Context, a: Any) -> Any:
    a = ndarrays.as_array(cx, a)
    return _reshape(cx, _contiguous(cx, a) if is_known(a.shape[1:]) else a, -1)


def _flatten(cx: Context, a: Any) -> Array:
    return views.flat(cx, lazy.copy(cx, ndarrays.as_array(cx, a)))


def _transpose(cx: Context, a: Any, axes: Any = None, *more: Any) -> Any:
    a = ndarrays.as_array(cx, a)
    order = range(len(a.shape))[::-1] if axes is None else _sizes(cx, (axes, *more) if more else axes)
    if not is_static(order):
        raise KernelError("The axes must be known at trace time.", "Write them as literals.")
    run_static(np.empty((0,) * len(a.shape)).transpose, order)
    return ndarrays.settle(cx, views.transpose(cx, a, order))


def _fill(cx: Context, a: Any, value: Any) -> None:
    ufuncs.check_writable(a := ndarrays.as_array(cx, a))
    ufuncs.assign(cx, a, ndarrays.scalar(ndarrays.element_of(cx, value, a.dtype)))


def _dot(cx: Context, a: Any, b: Any) -> Any:
    a, b = ndarrays.as_array(cx, a), ndarrays.as_array(cx, b)
    if not a.shape or not b.shape:
        product = functools.partial(scalars.binary, cx, "mul")
        return ufuncs.apply(cx, product, ndarrays.settle(cx, a), ndarrays.settle(cx, b))
    if len(b.shape) > 2:
        raise KernelError(
            "In a kernel, `dot` takes a vector or a matrix on its right.", "Use `@` or jnp.tensordot."
        )
    return reductions.matmul(cx, a, b)


def _view(cx: Context, x: Any, dtype: Any) -> Num:
    dtype = as_dtype(cx, dtype)
    if not isinstance(x, Num) or x.dtype.itemsize != dtype.itemsize or dtypes.BOOL in (x.dtype, dtype):
        raise KernelError(
            "`view` takes a scalar and a dtype of the same size.", "View each element in a loop."
        )
    return Num(cx.b.bitcast(x.value, dtype))


def _reduction(name: str) -> Rule:
    def plain(cx: Context, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reductions.reduce(cx, name, a, axis, None, keepdims)

    def typed(cx: Context, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        if (dtype := as_dtype(cx, dtype)) is not None and dtypes.KINDS.get(dtype, "b") == "b":
            raise KernelError(f"In a kernel, `{name}` cannot work in {dtype}.", "Convert the array first.")
        return reductions.reduce(cx, name, a, axis, dtype, keepdims)

    return typed if name in ("sum", "prod", "mean") else plain


def _arg_extreme(name: str) -> Rule:
    return lambda cx, a, axis=None: reductions.arg_extreme(cx, name, a, axis)


_BOTH: dict[str, Rule] = {
    **{name: _reduction(name) for name in reductions.NAMES},
    **{name: _arg_extreme(name) for name in ("argmin", "argmax")},
    "reshape": _reshape,
    "ravel": _ravel,
    "transpose": _transpose,
    "dot": _dot,
}

METHODS: dict[str, Rule] = {
    **_BOTH,
    "astype": _astype,
    "copy": lambda cx, a: ndarrays.settle(cx, lazy.copy(cx, ndarrays.as_array(cx, a))),
    "flatten": _flatten,
    "fill": _fill,
    "view": _view,
}

FUNCTIONS: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in _BOTH.items()},
    np.zeros: _constant(0.0),
    np.empty: _constant(0.0),
    np.ndarray: _constant(0.0),
    np.ones: _constant(1.0),
    np.full: _new,
    np.zeros_like: _constant_like(0),
    np.empty_like: _constant_like(0),
    np.ones_like: _constant_like(1),
    np.full_like: _full_like,
    np.array: _array,
    np.copy: lambda cx, a: _array(cx, a),
    np.asarray: _asarray,
    np.ascontiguousarray: _contiguous,
    np.arange: _arange,
    np.linspace: _linspace,
    np.eye: _eye,
    np.identity: lambda cx, n, dtype=None: _eye(cx, n, dtype=dtype),
    np.amin: _reduction("min"),
    np.amax: _reduction("max"),
    np.matmul: reductions.matmul,
}
