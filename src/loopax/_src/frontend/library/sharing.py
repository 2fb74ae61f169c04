"""The functions that give a view of an array, or a copy, exactly where NumPy does."""

import functools
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.base.limits import LARGEST_BOUND
from loopax._src.frontend import aliases, flow, layouts, ndarrays, pairs, reductions, scalars
from loopax._src.frontend.arrays import indices, lazy, lengths, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.library import creation
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import (
    Access,
    Array,
    Extent,
    Flat,
    Num,
    Shape,
    describe,
    is_known,
    is_static,
    most,
)

# Copies


def _order(a: Array, order: Any) -> layouts.Order:
    if not isinstance(order, str) or order not in ("C", "F", "K"):
        raise KernelError(f"In a kernel, {describe(order)} is not an order.", 'Give "C", "F" or "K".')
    return layouts.order_of(a) if order == "K" else range(a.ndim)[:: 1 if order == "C" else -1]


def _reversed(cx: Context, a: Array) -> Array:
    return views.transpose(cx, a, range(a.ndim)[::-1])


def _undecided(what: str) -> KernelError:
    return KernelError(
        f"Whether {what} copies depends on run-time lengths.", "Make a copy, with `.copy()` or `.flatten()`."
    )


def _instead_of(cx: Context, a: Any, result: Any) -> Any:
    """JAX hides a NumPy argument's dtype and order, with which NumPy might not have copied `a`."""
    if isinstance(a, Array) and isinstance(result, Array) and result.storage is not a.storage:
        result.storage.origins = {*aliases.origins(cx, a), *(a.storage.origins or ())} or None
    return result


def _view_if_contiguous(cx: Context, a: Array, view: Any, copy: Any) -> Any:
    """`view()` where the elements of `a` follow one another in NumPy, and otherwise `copy()`."""
    is_contiguous = lengths.is_contiguous(cx, a)
    if isinstance(is_contiguous, ir.Const):
        return view() if is_contiguous.value else copy()
    if not a.access.may_change:  # no one can tell, unless the copy is written to
        return ndarrays.freeze(copy())
    if is_contiguous is None:
        raise _undecided("this")
    lazy.buffer_of(cx, a)
    return flow.choose(cx, is_contiguous, view, copy)


def _contiguous(cx: Context, a: Array) -> Array:
    return _view_if_contiguous(cx, a, lambda: a, lambda: lazy.copy(cx, a))


def _array(
    cx: Context, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: Any = 0
) -> Any:
    if copy is False or not is_static((copy, ndmin)):
        raise KernelError("In a kernel, `copy` is True or None, and `ndmin` a literal.", "Use np.asarray.")
    a = object
    is_wide = isinstance(a, Array) and (dtype is float or dtype is complex) and a.dtype == np.dtype(dtype)
    dtype = a.dtype if is_wide and not copy else creation.as_dtype(cx, dtype)
    if copy or not isinstance(a, Array) or not (dtype is None or dtype == a.dtype):
        a = ndarrays.from_nested(cx, a, dtype)
        a = a if order == "K" else lazy.copy(cx, a, order=_order(a, order))
    elif order != "K":
        a = _read_in(cx, _contiguous(cx, _read_in(cx, a, order)), order)
    a = a if copy else _instead_of(cx, object, a)
    if (
        not copy
        and not ndmin
        and isinstance(object, Num)
        and object in cx.axisless
        and object.dtype == a.dtype
    ):
        return object
    result = ndarrays.settle(cx, views.broadcast(cx, a, (1,) * (ndmin - a.ndim) + a.shape))
    cx.axisless.update([result] if isinstance(result, Num) else ())
    return result


def _asarray(cx: Context, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _array(cx, a, dtype, copy=copy, order="K" if order is None else order)


def _copy(default: str) -> Rule:
    def rule(cx: Context, a: Any, order: Any = default) -> Any:
        a = ndarrays.as_array(cx, a)
        return ndarrays.settle(cx, lazy.copy(cx, a, order=_order(a, order)))

    return rule


def _astype(cx: Context, a: Any, dtype: Any, *, copy: Any = True) -> Any:
    return creation.convert(cx, a, dtype) if copy or not isinstance(a, Array) else _asarray(cx, a, dtype)


# Reshapes


def _read_in(cx: Context, a: Any, order: Any) -> Array:
    """`a`, so that row-major order is `order`."""
    if not isinstance(order, str) or order not in ("C", "F"):
        raise KernelError(
            f"In a kernel, elements cannot be read in the order {describe(order)}.", 'Give "C" or "F".'
        )
    a = ndarrays.as_array(cx, a)
    return a if order == "C" else _reversed(cx, a)


def reshape(cx: Context, a: Any, shape: Any, order: Any = "C") -> Any:
    a, sizes = _read_in(cx, a, order), creation.sizes_of(cx, shape)[:: 1 if order == "C" else -1]
    return ndarrays.settle(cx, _read_in(cx, _instead_of(cx, a, _reshaped(cx, a, sizes)), order))


def _reshaped(cx: Context, a: Array, sizes: list[Any]) -> Array:
    if is_known(a.shape) and is_static(sizes):
        shape = run_static(np.broadcast_to(np.int8(0), a.shape).reshape, sizes).shape
        if a.access.may_change and a.size > 1 and a.shape != shape and not layouts.is_static(a):
            # Its order in memory depends on the path taken, and so does whether NumPy copies.
            is_view, view = views.reshape_in_place(cx, a, shape)
            return flow.choose(cx, is_view, lambda: view, lambda: views.reshape(cx, lazy.copy(cx, a), shape))
    else:
        shape = _fitting_shape(cx, lengths.product(cx, a.shape), sizes)
    result = views.reshape(cx, a, shape)
    if result.storage is a.storage or (layouts.is_static(a) and is_known(a.shape + shape)) or not a.size:
        return result
    if a.access.may_change:
        raise _undecided("this reshape")
    return ndarrays.freeze(result)


def _fitting_shape(cx: Context, size: Extent, sizes: list[Any]) -> Shape:
    """`sizes`, with what -1 stands for. The item fails unless the shape has `size` elements."""
    free = [axis for axis, n in enumerate(sizes) if isinstance(n, int) and n == -1][:1]
    shape = [creation.extent(cx, n) for axis, n in enumerate(sizes) if axis not in free]
    if free and all(n == 1 for n in shape):
        return (*shape[: free[0]], size, *shape[free[0] :])
    if free:
        rest = lengths.product(cx, tuple(shape))
        cx.b.check(
            indices.test(cx, "ne", rest, 0), ir.Failure("ValueError", ("cannot reshape with -1 beside 0",))
        )
        bound = (
            most(size) // max(rest, 1)
            if isinstance(rest, int) and most(size) <= LARGEST_BOUND
            else most(size)
        )
        shape.insert(
            free[0], indices.extent(indices.op(cx, "floordiv", *map(indices.count, (size, rest))), bound)
        )
    failure = ir.Failure("ValueError", ("cannot reshape an array of size ", " into a shape of size ", ""))
    indices.require_equal(cx, size, lengths.product(cx, tuple(shape)), failure)
    return tuple(shape)


def _flatten(cx: Context, a: Any, order: Any = "C") -> Array:
    return views.flat(cx, lazy.copy(cx, _read_in(cx, a, order)))


def _ravel(cx: Context, a: Any, order: Any = "C") -> Array:
    a = _read_in(cx, a, order)

    def view() -> Array:
        if sum(n != 1 for n in a.shape) < 2 or layouts.is_dense(a):
            return _reshaped(cx, a, [-1])
        if layouts.is_padded(a.storage):  # its rows lie further apart than NumPy's do
            raise _undecided("`ravel`")
        shape, strides = (lengths.product(cx, a.shape),), (pairs.width(a.dtype),)
        lazy.buffer_of(cx, a)
        return Array(shape, a.dtype, a.storage, a.offset, strides, a.access)

    if not a.access.may_change and layouts.is_padded(a.storage):
        return ndarrays.freeze(_flatten(cx, a))
    return _instead_of(cx, a, _view_if_contiguous(cx, a, view, lambda: _flatten(cx, a)))


def flat(cx: Context, a: Array) -> Flat:
    row = views.flat(cx, a)
    row = row if row.storage is a.storage else ndarrays.freeze(row)  # a write to a copy would be lost
    return Flat(row.shape, row.dtype, row.storage, row.offset, row.strides, row.access, row.at, base=a)


# Views


def transpose(cx: Context, a: Any, axes: Any = None) -> Any:
    a = ndarrays.as_array(cx, a)
    order = range(len(a.shape))[::-1] if axes is None else creation.sizes_of(cx, axes)
    if not is_static(order):
        raise KernelError("The axes must be known at trace time.", "Write them as literals.")
    run_static(np.empty((0,) * len(a.shape)).transpose, order)
    return ndarrays.settle(cx, views.transpose(cx, a, order))


def _squeeze(cx: Context, a: Any, axis: Any = None) -> Any:
    a = ndarrays.as_array(cx, a)
    if axis is None and not is_known(a.shape):
        raise KernelError(
            "Which axes `squeeze` removes would depend on run-time lengths.", "Name them, as in a.squeeze(0)."
        )
    axes = [k for k, n in enumerate(a.shape) if n == 1] if axis is None else reductions.axes_of(a, axis)
    failure = ir.Failure(
        "ValueError", ("cannot squeeze out an axis of length ", ", but only one of length ", "")
    )
    for k in axes:
        indices.require_equal(cx, a.shape[k], 1, failure)
    return ndarrays.settle(cx, views.fixed(cx, a, dict.fromkeys(axes, 0)))


def _read_only(a: Array) -> Array:
    """As NumPy makes the views in which one element may appear twice."""
    return views.with_access(a, Access.MIXED) if a.access == Access.MUTABLE else a


def _broadcast_to(cx: Context, array: Any, shape: Any) -> Any:
    a, shape = ndarrays.as_array(cx, array), creation.shape_of(cx, shape)
    if a.ndim > len(shape):
        raise KernelError(f"Cannot broadcast {describe(a)} to fewer axes.", "Index it, or reshape it.")
    return ndarrays.settle(cx, _read_only(views.broadcast(cx, a, shape)))


def _diagonal(cx: Context, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    a = ndarrays.as_array(cx, a)
    axes, op = reductions.axes_of(a, (axis1, axis2)), functools.partial(indices.op, cx)
    limit = max(most(a.shape[axis]) for axis in axes)
    k = creation.integer(cx, offset)
    k = scalars.extreme(cx, "max", scalars.extreme(cx, "min", k, int(limit)), -limit)
    k = k if isinstance(k, int) else indices.of(cx, k.value)
    starts = dict(zip(axes, (op("max", op("sub", 0, k), 0), op("max", k, 0)), strict=True))
    length = op(
        "max", op("min", *(op("sub", indices.count(a.shape[axis]), starts[axis]) for axis in axes)), 0
    )
    kept = indices.other_axes(a.ndim, axes)
    shape = (
        *(a.shape[axis] for axis in kept),
        indices.extent(length, min(most(a.shape[axis]) for axis in axes)),
    )
    steps = [{len(kept) if axis in axes else kept.index(axis): 1} for axis in range(a.ndim)]
    return _read_only(views.affine(cx, a, shape, [starts.get(axis, 0) for axis in range(a.ndim)], steps))


def _windows(cx: Context, x: Any, window_shape: Any, axis: Any = None) -> Array:
    a, widths = ndarrays.as_array(cx, x), creation.shape_of(cx, window_shape)
    axes = [k for one in (axis if isinstance(axis, tuple) else (axis,)) for k in reductions.axes_of(a, one)]
    if len(axes) != len(widths):
        raise KernelError("A window needs one length for each axis that it slides along.", "Give `axis`.")
    shape, steps = list(a.shape), [{k: 1} for k in range(a.ndim)]
    failure = ir.Failure("ValueError", ("a window of length ", " does not fit in an axis of length ", ""))
    for place, (k, width) in enumerate(zip(axes, widths, strict=True), a.ndim):
        n, w = indices.count(shape[k]), indices.count(width)
        cx.b.check(indices.test(cx, "le", w, n), failure, indices.value(cx, w), indices.value(cx, n))
        count = indices.op(cx, "add", indices.op(cx, "max", indices.op(cx, "sub", n, w), 0), 1)
        bound = most(shape[k])
        shape[k] = indices.extent(count, bound if layouts.is_packed((shape[k],)) else bound + 1)
        steps[k][place] = 1
    return _read_only(views.affine(cx, a, (*shape, *widths), [0] * a.ndim, steps))


_BOTH: dict[str, Rule] = {"ravel": _ravel, "squeeze": _squeeze, "diagonal": _diagonal}

METHODS: dict[str, Rule] = {
    **_BOTH,
    "astype": _astype,
    "copy": _copy("C"),
    "flatten": _flatten,
    "reshape": lambda cx, a, n, *more, order="C": reshape(cx, a, (n, *more) if more else n, order),
    "transpose": lambda cx, a, *axes: transpose(cx, a, axes if axes[1:] else axes[0] if axes else None),
}

FUNCTIONS: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in _BOTH.items()},
    np.array: _array,
    np.asarray: _asarray,
    np.ascontiguousarray: lambda cx, a, dtype=None: _array(cx, a, dtype, copy=None, order="C", ndmin=1),
    np.copy: _copy("K"),
    np.reshape: reshape,
    np.transpose: transpose,
    np.broadcast_to: _broadcast_to,
    np.lib.stride_tricks.sliding_window_view: _windows,
}
