"""Loop nests over the indices of a shape. Short ones are unrolled, so small arrays can live in registers."""

import functools
import math
from collections.abc import Callable, Sequence

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.frontend.arrays import elements, indices
from loopax._src.frontend.context import Context
from loopax._src.frontend.layouts import Order
from loopax._src.frontend.values import Element, Extent, Index, Int, Shape, capacity, is_known, most

_SHORT_ROW = 4  # elements, too few for a loop of their own


def _is_unrolled(shape: Shape, axis: int) -> bool:
    sizes = [n if isinstance(n, int) else math.inf for n in shape]
    return math.prod(sizes) <= limits.SMALL or math.prod(sizes[axis:]) <= _SHORT_ROW or sizes[axis] == 1


def _bound(n: Extent) -> int | None:
    """A huge bound says nothing of how many turns to expect."""
    return None if isinstance(n, int) or n.most > limits.LARGEST_BOUND else n.most


def map_(
    cx: Context,
    n: Extent,
    body: Callable[[Int], Sequence[ir.Value] | None],
    reductions: Sequence[tuple[str, ir.Value]] = (),
) -> list[ir.Value]:
    """One map of the IR."""
    with cx.repeating(most(n)):
        return cx.b.map(indices.value(cx, n), body, reductions, bound=_bound(n))


def reduce(
    cx: Context,
    shape: Shape,
    terms: Callable[[Index], Sequence[ir.Value]],
    reductions: Sequence[tuple[str, ir.Value]],
) -> Sequence[ir.Value]:
    """Combines the `terms` at every index, in any order. A reduction is a kind and its identity."""
    # A nest of maps shares the derivative of a tie evenly, and a chain of ops does not.
    has_ties = any(ir.reductions.has_ties(kind, x.dtype) for kind, x in reductions) and capacity(shape) > 2

    def combine(xs: Sequence[ir.Value], ys: Sequence[ir.Value]) -> Sequence[ir.Value]:
        return [cx.b.op(kind, x, y) for (kind, _), x, y in zip(reductions, xs, ys, strict=True)]

    def nest(*index: Int) -> Sequence[ir.Value]:
        if len(index) == len(shape):
            cx.step()
            return terms(index)
        if _is_unrolled(shape, len(index)) and (shape[len(index)] == 1 or not has_ties):
            return functools.reduce(combine, (nest(*index, i) for i in range(shape[len(index)])))
        return map_(cx, shape[len(index)], functools.partial(nest, *index), reductions)

    return [identity for _, identity in reductions] if 0 in shape else nest()


def each(cx: Context, shape: Shape, body: Callable[[Index], object], order: Order | None = None) -> None:
    """Runs `body` at every index. No run may read or store an element that another one stores."""
    axes = order or range(len(shape))

    def run(index: Index) -> Sequence[ir.Value]:
        body(indices.gathered((axes, index)))
        return ()

    reduce(cx, tuple(shape[axis] for axis in axes), run, ())


def each_in_one_map(cx: Context, shape: Shape, body: Callable[[Index], object]) -> None:
    """`each`, for a body that is too long to unroll."""

    def run(i: Int) -> None:
        body(indices.unravel(cx, i, shape))

    if is_known(shape) and capacity(shape) > 1:
        map_(cx, capacity(shape), run)
    else:
        each(cx, shape, body)


def fold(
    cx: Context, shape: Shape, start: Sequence[Element], step: Callable[..., Sequence[Element]]
) -> Sequence[Element]:
    """Runs `totals = step(index, *totals)` at every index, in row-major order."""

    def nest(index: Index, totals: Sequence[Element]) -> Sequence[Element]:
        if len(index) == len(shape):
            cx.step()
            return step(index, *totals)
        n = shape[len(index)]
        if _is_unrolled(shape, len(index)):
            return functools.reduce(lambda totals, i: nest([*index, i], totals), range(n), totals)
        return serial(cx, n, lambda i, *totals: nest([*index, i], totals), totals)

    return start if 0 in shape else nest([], start)


def serial(
    cx: Context, n: Extent, step: Callable[..., Sequence[Element] | None], start: Sequence[Element] = ()
) -> Sequence[Element]:
    """One loop of the IR, which runs `totals = step(i, *totals)`."""

    def turn(i: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        return [ir.TRUE, *elements.parts(*step(i, *elements.regroup(carries, start)) or ())]

    with cx.repeating(most(n)):
        finals = cx.b.loop(indices.value(cx, n), ir.TRUE, elements.parts(*start), turn, bound=_bound(n))
    return elements.regroup(finals, start)


def in_order(cx: Context, shape: Shape, body: Callable[[Index], object]) -> None:
    """Runs `body` at every index, in row-major order."""

    def step(index: Index) -> Sequence[Element]:
        body(index)
        return ()

    fold(cx, shape, (), step)
