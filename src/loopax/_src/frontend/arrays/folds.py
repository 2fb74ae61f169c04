"""Reductions and running totals. Floats of 16 bits accumulate in 32."""

from collections.abc import Callable, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import elements, indices, lazy, loops, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, At, Element, Expression, Extent, Index, Int, Shape, capacity

_BLOCK = 1008  # no power of two, which would put the rows of all lanes in one set of the cache
_LEAST_BLOCKS = 32


def accumulator(dtype: Any) -> Any:
    return dtypes.FLOAT32 if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else dtype


def identity(kind: str, dtype: Any) -> Element:
    if pairs.is_complex(dtype):
        return elements.constant(dtype, kind == "mul")
    return ir.reductions.identity(elements.op_for(kind, dtype), dtype)


def total(cx: Context, kind: str, dtype: Any, shape: Shape, term: At) -> Element:
    """The terms at every index of `shape`, combined by the op `kind` in `dtype`."""
    b, wide = cx.b, accumulator(dtype)
    start = identity(kind, wide)

    def terms(index: Index) -> list[ir.Value]:
        found = elements.parts(elements.convert(b, term(index), wide))
        # A map that takes its terms straight from another shares ties with it, as one over several axes does.
        is_extreme = ir.reductions.has_ties(kind, found[0].dtype) and isinstance(found[0].op, ir.Map)
        return [b.op("signed_like", *found, *found)] if is_extreme else found

    def multiply(index: Index, product: Element) -> list[Element]:
        return [elements.combine(b, "mul", product, tuple(terms(index)))]

    reductions = [(elements.op_for(kind, wide), part) for part in elements.parts(start)]
    if kind == "mul" and pairs.is_complex(dtype):
        (result,) = loops.fold(cx, shape, [start], multiply)
    elif ir.reductions.has_ties(kind, wide) and lazy.is_small(shape) and capacity(shape) > 2:
        (result,) = loops.map_(
            cx, capacity(shape), lambda i: terms(indices.unravel(cx, i, shape)), reductions
        )
    else:
        result = elements.element(loops.reduce(cx, shape, terms, reductions))
    return elements.convert(b, result, dtype)


def _over_axes(
    cx: Context, a: Array, axes: Sequence[int], dtype: Any, entry: Callable[[Shape, At], Element]
) -> Array:
    """The array of `entry(shape, term)`, for each part of `a` that spans `axes`."""
    order, kept = layouts.order_of(a), indices.other_axes(a.ndim, axes)
    inner = [axis for axis in order if axis in axes]
    shape = tuple(a.shape[axis] for axis in inner)

    def at(outer: Index) -> Element:
        return entry(shape, lambda index: lazy.read(cx, a, indices.gathered((kept, outer), (inner, index))))

    cost = capacity(shape) * (lazy.cost_of(a) + 1)
    e = Expression(at, [a], cost, guards=lazy.guards_of(cx, a))
    outer = [kept.index(axis) for axis in order if axis in kept]
    return lazy.define(cx, tuple(a.shape[axis] for axis in kept), dtype, e, outer)


def reduce(cx: Context, kind: str, a: Array, axes: Sequence[int], dtype: Any = None) -> Array:
    """`a` without `axes`, along which its elements are converted to `dtype` and combined."""
    dtype = a.dtype if dtype is None else dtype
    return _over_axes(cx, a, axes, dtype, lambda shape, term: total(cx, kind, dtype, shape, term))


def search(cx: Context, kind: str, a: Array, axis: int, dtype: Any) -> Array:
    """`argmin` or `argmax`: the position of the first extreme, or of the first NaN."""
    b, compared = cx.b, dtypes.UINT8 if a.dtype == dtypes.BOOL else accumulator(a.dtype)

    def entry(shape: Shape, term: At) -> Element:
        def state(i: Int) -> list[ir.Value]:
            return [b.convert(term([i]), compared), indices.value(cx, i)]

        if not lazy.is_small(shape):
            (found,) = loops.map_(cx, shape[0], lambda i: state(i)[:1], [(kind, indices.value(cx, 0))])
            return b.convert(found, dtype)
        best = state(0)
        for i in range(1, shape[0]):
            best = ir.reductions.combine(b.op, [kind], best, state(i))
        return b.convert(best[1], dtype)

    return _over_axes(cx, a, [axis], dtype, entry)


def may_regroup(kind: str, dtype: Any) -> bool:
    """Not a product of floats: a block of it could overflow where the whole does not."""
    return kind != "mul" or dtype.kind in "biu"


def _scan_in_blocks(
    cx: Context, a: Array, start: Element, combine: Callable[[Element, Element], Element], reverse: bool
) -> Array:
    """Each block is scanned alone, and then meets the total of those before it.

    That total is the last result of the block before, so sums of terms that are not negative never fall.
    """
    wide, n, bound = elements.dtype_of(start), indices.count(a.shape[0]), capacity(a.shape) // _BLOCK
    result, blocks = lazy.new(cx, wide, a.shape), indices.extent(indices.op(cx, "floordiv", n, _BLOCK), bound)
    # The totals of an unbounded array are unbounded too, and so take only the memory that they use.
    totals = (
        indices.extent(indices.count(blocks), capacity(a.shape)) if layouts.is_packed(a.shape) else blocks
    )
    target, before = views.flip(cx, result, [0] * reverse), lazy.new(cx, wide, (totals,))

    def run(block: Int, length: Extent, total: Element) -> None:
        def step(i: Int, total: Element) -> list[Element]:
            at = [indices.advance(cx, i, block, _BLOCK)]
            total = combine(total, elements.convert(cx.b, lazy.read(cx, a, at), wide))
            lazy.write(cx, target, at, total)
            return [total]

        loops.serial(cx, length, step, [total])

    def advance(block: Int, total: Element) -> list[Element]:
        lazy.write(cx, before, [block], total)
        return [combine(total, lazy.read(cx, target, [indices.advance(cx, _BLOCK - 1, block, _BLOCK)]))]

    def finish(index: Index) -> None:
        at = [indices.advance(cx, index[1], index[0], _BLOCK)]
        lazy.write(cx, target, at, combine(lazy.read(cx, before, index[:1]), lazy.read(cx, target, at)))

    loops.map_(cx, blocks, lambda block: run(block, _BLOCK, start))
    (total,) = loops.serial(cx, blocks, advance, [start])
    loops.each(cx, (blocks, _BLOCK), finish)
    run(indices.count(blocks), indices.extent(indices.op(cx, "mod", n, _BLOCK), _BLOCK), total)
    return result


def scan(
    cx: Context,
    a: Array,
    axis: int,
    start: Element,
    combine: Callable[[Element, Element], Element],
    reverse: bool,
    may_regroup: bool,
) -> Array:
    """The running totals along `axis`, in the dtype of `start`. Axes that are closer in memory run inside."""
    order, wide = list(layouts.order_of(a)), elements.dtype_of(start)
    if may_regroup and a.ndim == 1 and capacity(a.shape) >= _LEAST_BLOCKS * _BLOCK:
        totals = _scan_in_blocks(cx, views.flip(cx, a, [0] * reverse), start, combine, reverse)
        return totals if wide == a.dtype else lazy.evaluate(cx, lazy.copy(cx, totals, a.dtype))
    result = lazy.new(cx, a.dtype, a.shape, order)
    source, target = (views.transpose(cx, views.flip(cx, z, [axis] * reverse), order) for z in (a, result))
    depth = order.index(axis)
    inner = source.shape[depth + 1 :]

    def line(outer: Index) -> None:
        totals = lazy.evaluate(cx, lazy.full(cx, inner, wide, start))

        def add(index: Index) -> None:
            term = elements.convert(cx.b, lazy.read(cx, source, index), wide)
            running = combine(lazy.read(cx, totals, index[depth + 1 :]), term)
            lazy.write(cx, totals, index[depth + 1 :], running)
            lazy.write(cx, target, index, elements.convert(cx.b, running, a.dtype))

        def step(i: Index) -> None:
            loops.each(cx, inner, lambda rest: add([*outer, *i, *rest]))

        loops.in_order(cx, source.shape[depth : depth + 1], step)

    loops.each(cx, source.shape[:depth], line)
    return result
