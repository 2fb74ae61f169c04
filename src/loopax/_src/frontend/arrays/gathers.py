"""Elements that are picked from arrays, by positions, a mask, joining or padding, or put at positions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.frontend import layouts
from loopax._src.frontend.arrays import elements, folds, indices, lazy, lengths, loops, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Element, Expression, Index, Int, Length, Shape, is_known, most

_PICK_COST = 3  # of finding an element, beside reading it


def gather(cx: Context, a: Array, shape: Shape, locate: Callable[[Index], Element], *others: Array) -> Array:
    """The array of `locate(index)`, which reads `a` and `others` wherever it likes."""
    return lazy.define(cx, shape, a.dtype, Expression(locate, [a, *others], _PICK_COST))


def take(cx: Context, a: Array, *positions: Array) -> Array:
    """`a[positions]`. They have one shape and are in range, or computing them fails."""
    rank, rest = positions[0].ndim, a.shape[len(positions) :]

    def at(index: Index) -> Element:
        return lazy.read(cx, a, [*_chosen(cx, positions, index[:rank]), *index[rank:]])

    guards = lazy.guards_of(cx, *positions) if is_known(rest) and 0 not in rest else ()
    e = Expression(at, [a, *positions], _PICK_COST, guards=guards)
    return lazy.define(cx, positions[0].shape + rest, a.dtype, e)


def _chosen(cx: Context, positions: Sequence[Array], index: Index) -> Index:
    return [indices.of(cx, lazy.read(cx, p, index)) for p in positions]


def put(cx: Context, a: Array, positions: Sequence[Array], x: Array, are_distinct: bool = False) -> None:
    """`a[positions] = x`, as if all were read first. Where a position repeats, the last write stays."""
    lazy.buffer_of(cx, a)
    x, *positions = (maps.apart(cx, z, a) for z in (x, *positions))

    def move(index: Index) -> None:
        lazy.fill(cx, views.row(cx, a, _chosen(cx, positions, index)), views.row(cx, x, index))

    (loops.each if are_distinct else loops.in_order)(cx, positions[0].shape, move)


def compress(cx: Context, arrays: Sequence[Array], mask: Array) -> list[Array]:
    """`a[mask]` for each array: the chosen elements or rows, packed into a new array."""
    b, size = cx.b, lengths.product(cx, mask.shape)
    if not lazy.is_small(mask.shape):  # computed twice, it might round differently
        lazy.buffer_of(cx, mask)
    count = folds.total(cx, "add", cx.index, mask.shape, lambda index: lazy.read(cx, mask, index))
    results = [lazy.new(cx, a.dtype, (Length(count, most(size)), *a.shape[mask.ndim :])) for a in arrays]

    def visit(index: Index, k: ir.Value) -> list[ir.Value]:
        def keep() -> list[ir.Value]:
            for result, a in zip(results, arrays, strict=True):
                lazy.fill(cx, views.row(cx, result, [k]), views.row(cx, a, index))
            return [b.op("add", k, 1)]

        return b.if_(lazy.read(cx, mask, index), keep, lambda: [k])

    loops.fold(cx, mask.shape, [indices.value(cx, 0)], visit)
    return results


def nonzero(cx: Context, mask: Array, dtype: Any) -> list[Array]:
    """For each axis, the positions where `mask` is true."""
    return compress(
        cx, [maps.convert(cx, maps.iota(cx, mask.shape, k), dtype) for k in range(mask.ndim)], mask
    )


def concatenate(cx: Context, pieces: Sequence[Array], axis: int, order: layouts.Order | None = None) -> Array:
    length = lengths.total(cx, [x.shape[axis] for x in pieces])
    counts = (indices.count(x.shape[axis]) for x in pieces[:-1])
    starts = itertools.accumulate([0, *counts], functools.partial(indices.op, cx, "add"))
    placed = [(start, x) for start, x in zip(starts, pieces, strict=True) if x.shape[axis]]
    shape, dtype = (*pieces[0].shape[:axis], length, *pieces[0].shape[axis + 1 :]), pieces[0].dtype

    def among(candidates: Sequence[tuple[Int, Array]], index: Index) -> Element:
        if len(candidates) == 1:
            ((start, x),) = candidates
            return lazy.read(cx, x, indices.replaced(index, axis, indices.op(cx, "sub", index[axis], start)))
        half = len(candidates) // 2
        sides = (functools.partial(among, side, index) for side in (candidates[:half], candidates[half:]))
        return elements.choose(cx.b, indices.test(cx, "lt", index[axis], candidates[half][0]), *sides)

    e = Expression(functools.partial(among, placed), pieces, _PICK_COST)
    return lazy.define(cx, shape, dtype, e, order)


def roll(cx: Context, a: Array, axis: int, shift: Int) -> Array:
    """The last `shift` elements along `axis`, which has as many, and then the others."""
    rest = indices.op(cx, "sub", indices.count(a.shape[axis]), shift)

    def at(index: Index) -> Element:
        def moved(op: str, by: Int) -> Element:
            return lazy.read(cx, a, indices.replaced(index, axis, indices.op(cx, op, index[axis], by)))

        is_first = indices.test(cx, "lt", index[axis], shift)
        return elements.choose(cx.b, is_first, lambda: moved("add", rest), lambda: moved("sub", shift))

    return lazy.define(cx, a.shape, a.dtype, Expression(at, [a], _PICK_COST), layouts.order_of(a))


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
