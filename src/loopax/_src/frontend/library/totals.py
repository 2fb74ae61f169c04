"""Reductions, running totals, sorting and searching, for any lengths. The prelude builds on these."""

import functools
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend import indexing, layouts, ndarrays, operators, pairs, reductions
from loopax._src.frontend.arrays import elements, folds, lazy, maps, sorting, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.library.creation import Rule, as_dtype
from loopax._src.frontend.values import Array, Element, describe, is_static


def _dtype(cx: Context, name: str, dtype: Any) -> Any:
    if (dtype := as_dtype(cx, dtype)) == dtypes.BOOL:
        raise KernelError(f"In a kernel, `{name}` cannot work in {dtype}.", "Use `any` or `all`.")
    return dtype


def _reduction(name: str) -> Rule:
    def test(cx: Context, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = None) -> Any:
        return reductions.reduce(cx, name, a, axis, None, keepdims, None, where)

    def extreme(
        cx: Context,
        a: Any,
        axis: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Any:
        return reductions.reduce(cx, name, a, axis, None, keepdims, initial, where)

    def total(
        cx: Context,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Any:
        return reductions.reduce(cx, name, a, axis, _dtype(cx, name, dtype), keepdims, initial, where)

    return test if name in ("any", "all") else extreme if name in ("min", "max") else total


def _mean(
    cx: Context, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = None
) -> Any:
    return reductions.mean(cx, a, axis, _dtype(cx, "mean", dtype), keepdims, where)


def _arg_extreme(name: str) -> Rule:
    return lambda cx, a, axis=None, *, keepdims=False: reductions.arg_extreme(cx, name, a, axis, keepdims)


def _along(cx: Context, name: str, a: Any, axis: Any) -> tuple[Array, int]:
    """The array and its axis, where None stands for all the elements in a row."""
    a = ndarrays.as_array(cx, a)
    if pairs.is_key(a.dtype) or isinstance(axis, tuple):
        raise KernelError(f"`{name}` takes an array of numbers, and one axis.", "Write it as a loop.")
    return (views.flat(cx, a), 0) if axis is None else (a, reductions.axes_of(a, axis)[0])


def _running(name: str, op: str) -> Rule:
    def rule(cx: Context, a: Any, axis: Any = None, dtype: Any = None) -> Array:
        a, axis = _along(cx, name, a, axis)
        dtype = _dtype(cx, name, dtype)
        dtype = reductions.result_dtype(cx, name.removeprefix("cum"), a, [axis]) if dtype is None else dtype
        start, combine = (
            folds.identity(op, folds.accumulator(dtype)),
            functools.partial(elements.combine, cx.b, op),
        )
        a = ndarrays.copy(cx, a, dtype) if a.dtype != dtype else a
        return folds.scan(cx, a, axis, start, combine, False, folds.may_regroup(op, dtype))

    return rule


def _dot(cx: Context, a: Any, b: Any) -> Any:
    given = [(ndarrays.as_array(cx, x), is_static(x)) for x in (a, b)]
    is_long = all(x.dtype.itemsize >= 4 for x, _ in given)  # as in the prelude's `factors`
    a, b = (
        maps.convert(cx, x, dtypes.INT64) if is_long and is_literal and x.dtype == cx.int else x
        for x, is_literal in given
    )
    if not a.shape or not b.shape:
        dtype = reductions.meeting_dtype(cx, [a, b])
        return operators.binary(cx, "mul", *(ndarrays.settle(cx, maps.convert(cx, x, dtype)) for x in (a, b)))
    if len(b.shape) > 2:
        raise KernelError(
            "In a kernel, `dot` takes a vector or a matrix on its right.", "Use `@` or np.tensordot."
        )
    return reductions.matmul(cx, a, b)


# Order


def _has_nan(cx: Context, z: Element) -> ir.Value:
    return cx.b.op("or", *(cx.b.op("ne", part, part) for part in z))


def _sorted(cx: Context, a: Array, carried: Array, axis: int, descending: Any) -> Array:
    """`carried`, in the order that sorts `a`. A complex number with NaN in either part comes last."""
    if not is_static(descending):
        raise KernelError(
            "`descending` must be known at trace time.", "Sort, and reverse the result in an `if`."
        )
    is_whole = dtypes.KINDS.get(a.dtype) in ("b", "i", "u")
    keys = [operators.unary(cx, "invert" if is_whole else "neg", a) if descending else a]
    if pairs.is_complex(a.dtype):
        keys.insert(0, maps.elementwise(cx, functools.partial(_has_nan, cx), a))
    return sorting.sort(cx, keys if carried is keys[-1] else [*keys, carried], axis, len(keys))[-1]


def _sort(
    cx: Context, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: Any = False
) -> Array:
    """Every kind of sort is the stable one."""
    a, axis = _along(cx, "sort", a, axis)
    result, order = _sorted(cx, a, a, axis, descending), list(layouts.order_of(a))
    return result if order == sorted(order) else lazy.copy(cx, result, order=order)


def _argsort(
    cx: Context, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: Any = False
) -> Array:
    a, axis = _along(cx, "argsort", a, axis)
    return _sorted(cx, a, maps.convert(cx, maps.iota(cx, a.shape, axis), cx.int), axis, descending)


def _searchsorted(cx: Context, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    a, given = ndarrays.as_array(cx, a), ndarrays.as_array(cx, v).dtype
    if (
        a.ndim != 1
        or pairs.is_key(a.dtype)
        or pairs.is_key(given)
        or not isinstance(side, str)
        or side not in ("left", "right")
    ):
        raise KernelError(
            f"`searchsorted` cannot search {describe(a)} from the side {describe(side)}.",
            'Give it a vector, and "left" or "right".',
        )
    if sorter is not None:
        a = indexing.read(cx, a, ndarrays.as_array(cx, sorter))
    # JAX's dtype for the two would round integers, or lose their signs.
    dtype = np.result_type(*(dtypes.FLOAT32 if d == dtypes.BFLOAT16 else d for d in (a.dtype, given)))
    a, v = maps.convert(cx, a, dtype), ndarrays.from_nested(cx, v, dtype)

    def keys(x: Element) -> list[ir.Value]:
        return [_has_nan(cx, x), *x] if isinstance(x, tuple) else [x]

    def goes_after(x: Element, item: Element) -> ir.Value:
        if side == "left":
            return sorting.precedes(cx.b, keys(item), keys(x))
        return cx.b.op("not", sorting.precedes(cx.b, keys(x), keys(item)))

    return ndarrays.settle(cx, sorting.search(cx, a, v, goes_after, cx.int))


METHODS: dict[str, Rule] = {
    **{name: _reduction(name) for name in reductions.NAMES},
    **{name: _arg_extreme(name) for name in ("argmin", "argmax")},
    "mean": _mean,
    "cumsum": _running("cumsum", "add"),
    "cumprod": _running("cumprod", "mul"),
    "dot": _dot,
    "argsort": _argsort,
    "searchsorted": _searchsorted,
}

FUNCTIONS: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in METHODS.items()},
    np.amin: METHODS["min"],
    np.amax: METHODS["max"],
    np.matmul: reductions.matmul,
    np.sort: _sort,
}
