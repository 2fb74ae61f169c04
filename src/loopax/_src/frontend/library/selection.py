"""Positions in arrays, and joins, for any lengths. The prelude builds on these."""

from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import iteration, ndarrays, operators, reductions
from loopax._src.frontend.arrays import gathers, indices, views
from loopax._src.frontend.context import Context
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


def concatenate(cx: Context, arrays: Any, axis: Any = 0) -> Array:
    if not isinstance(arrays, tuple | list):
        raise KernelError("With a run-time length, `concatenate` takes a tuple of arrays.", "Use `reshape`.")
    pieces = [ndarrays.as_array(cx, x) for x in arrays]
    if axis is None:
        pieces, axis = [views.flat(cx, x) for x in pieces], 0
    (axis,), first, dtype = reductions.axes_of(pieces[0], axis), pieces[0], ndarrays.common_dtype(cx, pieces)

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

    return gathers.concatenate(cx, [*map(fitted, pieces)], axis)
