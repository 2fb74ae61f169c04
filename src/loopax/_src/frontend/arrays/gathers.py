"""Arrays whose elements are picked from others: by positions, by a mask, by joining and by padding."""

import functools
import itertools
from collections.abc import Callable, Sequence

from loopax._src import ir
from loopax._src.frontend import layouts
from loopax._src.frontend.arrays import elements, indices, lazy, loops, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Element, Expression, Index, Int, Length, Shape, is_known

_PICK_COST = 3  # of finding an element, beside reading it


def gather(cx: Context, a: Array, shape: Shape, locate: Callable[[Index], Element], *others: Array) -> Array:
    """The array of `locate(index)`, which reads `a` and `others` wherever it likes."""
    return lazy.define(cx, shape, a.dtype, Expression(locate, [a, *others], _PICK_COST))


def take(cx: Context, a: Array, positions: Array) -> Array:
    """`a[positions]`. They are in range, or computing them fails."""
    rank, rest = positions.ndim, a.shape[1:]

    def at(index: Index) -> Element:
        return lazy.read(cx, a, [indices.of(cx, lazy.read(cx, positions, index[:rank])), *index[rank:]])

    guards = lazy.guards_of(cx, positions) if is_known(rest) and 0 not in rest else ()
    return lazy.define(
        cx, positions.shape + rest, a.dtype, Expression(at, [a, positions], _PICK_COST, guards=guards)
    )


def compress(cx: Context, a: Array, mask: Array) -> Array:
    """`a[mask]`: the chosen elements or rows, packed into a new array."""
    chosen = lazy.new(cx, a.dtype, (mask.size, *a.shape[mask.ndim :]))

    def visit(index: Index, count: ir.Value) -> list[ir.Value]:
        def keep() -> list[ir.Value]:
            lazy.fill(cx, views.row(cx, chosen, [count]), views.row(cx, a, index))
            return [cx.b.op("add", count, 1)]

        is_chosen = lazy.read(cx, mask, index)
        if a.ndim > mask.ndim:
            return cx.b.if_(is_chosen, keep, lambda: [count])
        # A branch would be hard to predict. What is not chosen is overwritten, or lies past the end.
        return [cx.b.op("select", is_chosen, *keep(), count)]

    (count,) = loops.fold(cx, mask.shape, [indices.value(cx, 0)], visit)
    return views.along(cx, chosen, 0, 0, Length(count, mask.size))


def concatenate(cx: Context, pieces: Sequence[Array], axis: int) -> Array:
    *starts, length = itertools.accumulate((x.shape[axis] for x in pieces), initial=0)
    placed = [(start, x) for start, x in zip(starts, pieces, strict=True) if x.shape[axis]]
    shape, dtype = (*pieces[0].shape[:axis], length, *pieces[0].shape[axis + 1 :]), pieces[0].dtype

    def among(candidates: Sequence[tuple[int, Array]], index: Index) -> Element:
        if len(candidates) == 1:
            ((start, x),) = candidates
            return lazy.read(cx, x, indices.replaced(index, axis, indices.op(cx, "sub", index[axis], start)))
        half = len(candidates) // 2
        sides = (functools.partial(among, side, index) for side in (candidates[:half], candidates[half:]))
        return elements.choose(cx.b, indices.test(cx, "lt", index[axis], candidates[half][0]), *sides)

    e = Expression(functools.partial(among, placed), pieces, _PICK_COST)
    return lazy.define(cx, shape, dtype, e)


def pad(cx: Context, a: Array, widths: Sequence[tuple[int, int, int]], filler: Element) -> Array:
    """Each axis gets elements before, after and between its own. A negative number removes some."""
    if not any(map(any, widths)):
        return a
    axes = [
        (n, int(low), int(high), int(gap) + 1) for n, (low, high, gap) in zip(a.shape, widths, strict=True)
    ]
    shape = tuple(max(low + high + max((n - 1) * step + 1, 0), 0) for n, low, high, step in axes)

    def at(index: Index) -> Element:
        source: list[Int] = []
        inside: ir.Value = ir.TRUE
        for i, (n, low, high, step) in zip(index, axes, strict=True):
            shifted = indices.op(cx, "sub", i, low)
            source.append(indices.op(cx, "floordiv", shifted, step))
            if low > 0 or high > 0:
                inside = cx.b.op("and", inside, indices.test(cx, "below", source[-1], n))
            if step > 1:
                inside = cx.b.op(
                    "and", inside, indices.test(cx, "eq", indices.op(cx, "mod", shifted, step), 0)
                )
        return elements.choose(cx.b, inside, lambda: lazy.read(cx, a, source), lambda: filler)

    return lazy.define(cx, shape, a.dtype, Expression(at, [a], _PICK_COST), layouts.order_of(a))
