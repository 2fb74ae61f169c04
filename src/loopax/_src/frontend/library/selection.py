"""Positions in arrays, joins and rolls, for any lengths. The prelude builds on these."""

from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import iteration, layouts, ndarrays, operators, reductions, scalars
from loopax._src.frontend.arrays import gathers, indices, lazy, lengths, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.library import builtins, creation
from loopax._src.frontend.promotion import cast
from loopax._src.frontend.values import Array, describe


def nonzero(cx: Context, a: Any) -> tuple[Array, ...]:
    if not isinstance(a := ndarrays.from_sequence(cx, a), Array):
        raise KernelError(f"`nonzero` takes an array, not {describe(a)}.", "Pass np.atleast_1d(x).")
    return tuple(gathers.nonzero(cx, operators.binary(cx, "ne", a, 0), cx.int))


def ndindex(cx: Context, *shape: Any) -> iteration.Iteration:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return iteration.product(cx, *(iteration.range_(cx, n) for n in sizes))


def ndenumerate(cx: Context, arr: Any) -> iteration.Iteration:
    a = ndarrays.as_array(cx, arr)
    places = ndindex(cx, *(ndarrays.size(cx, [n]) for n in a.shape))

    def item(k: iteration.Position) -> tuple[Any, Any]:
        index = places.item(k)
        return index, ndarrays.get(cx, a, [cast(cx, i, cx.index) for i in index])

    return iteration.Iteration(places.count, item, once=True)


def _join_rows(cx: Context, a: Array, axis: Any) -> Array:
    """`concatenate` of the rows of one array, however many they are."""
    failure = ir.Failure("ValueError", ("need at least one array to concatenate",))
    cx.b.check(indices.test(cx, "lt", 0, a.shape[0]), failure)
    if axis is None:
        return views.flat(cx, lazy.copy(cx, a))
    (k,) = reductions.axes_of(views.row(cx, a, [0]), axis)
    a = views.transpose(cx, a, [*range(1, k + 1), 0, *range(k + 1, a.ndim)])
    shape = (*a.shape[:k], lengths.product(cx, a.shape[k : k + 2]), *a.shape[k + 2 :])
    return views.reshape(cx, lazy.copy(cx, a), shape)


def concatenate(cx: Context, arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> Array:
    dtype = creation.as_dtype(cx, dtype)
    if isinstance(arrays, Array):
        return _join_rows(cx, ndarrays.converted(cx, arrays, arrays.dtype if dtype is None else dtype), axis)
    if not isinstance(arrays, tuple | list) or not arrays or isinstance(axis, tuple):
        raise KernelError(
            "`concatenate` takes a tuple of arrays, and one axis.", "Give it at least one array."
        )
    pieces = [ndarrays.as_array(cx, cx.lift(x)) for x in arrays]
    if axis is None:
        pieces, axis = [views.flat(cx, x) for x in pieces], 0
    (axis,), first = reductions.axes_of(pieces[0], axis), pieces[0]
    dtype = reductions.meeting_dtype(cx, pieces) if dtype is None else dtype

    def fitted(x: Array) -> Array:
        shape = (*first.shape[:axis], *x.shape[axis : axis + 1], *first.shape[axis + 1 :])
        if x.ndim != first.ndim or indices.differ(x.shape, shape):
            raise KernelError(
                f"Cannot join {describe(first)} and {describe(x)}.", "Make their other axes agree."
            )
        failure = ir.Failure("ValueError", ("cannot join arrays whose other axes have lengths ", " and ", ""))
        for n, m in zip(shape, x.shape, strict=True):
            indices.require_equal(cx, n, m, failure)
        return ndarrays.converted(cx, views.resized(cx, x, shape), dtype)

    pieces = [*map(fitted, pieces)]
    return gathers.concatenate(cx, pieces, axis, layouts.order_of(*pieces))


def roll(cx: Context, a: Any, shift: Any, axis: Any = None) -> Any:
    a, shifts = ndarrays.as_array(cx, a), creation.sizes_of(cx, shift)
    if axis is None:
        rolled = roll(cx, views.flat(cx, a), shifts, 0)
        return ndarrays.settle(cx, views.reshape(cx, rolled, a.shape))
    axes = [k for one in creation.sizes_of(cx, axis) for k in reductions.axes_of(a, one)]
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise KernelError("`roll` takes one shift, one axis, or as many of each.", "Make their counts agree.")
    for k in range(max(len(shifts), len(axes))):
        axis = axes[k % len(axes)]
        n = scalars.extreme(cx, "max", ndarrays.size(cx, a.shape[axis : axis + 1]), 1)
        by = builtins.to_int(cx, creation.integer(cx, shifts[k % len(shifts)]))
        by = scalars.binary(cx, "mod", by, n)
        a = gathers.roll(cx, a, axis, by if isinstance(by, int) else indices.of(cx, by.value))
    return a
