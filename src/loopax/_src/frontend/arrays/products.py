"""Products of vectors, matrices and stacks of them."""

from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.frontend import pairs
from loopax._src.frontend.arrays import elements, folds, indices, lazy, lengths, loops, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Element, Expression, Index, Shape, capacity

_SHALLOW = 4  # terms in each sum, so few that a product is elementwise work


def contract(cx: Context, x: Array, y: Array, batched: int, summed: int, dtype: Any) -> Array:
    """The sum over k of x[*batch, *rows, *k] * y[*batch, *columns, *k], as [*batch, *rows, *columns].

    The first `batched` axes of both, and the last `summed`, must have the same lengths.
    """
    batch, rows, columns, inner = _groups(x, y, batched, summed)
    wide = folds.accumulator(dtype)
    m, n, k = map(capacity, (rows, columns, inner))
    is_unrolled = k <= _SHALLOW or max(m * n, k) <= limits.SMALL
    if min(m, n) > 1 and not is_unrolled and pairs.width(dtype) == 1 and dtype != dtypes.BOOL:
        sides = ((x, rows), (y, columns))
        left, right = (_matrices(cx, maps.convert(cx, z, wide), batch, free, inner) for z, free in sides)
        return maps.convert(cx, views.reshape(cx, _multiply(cx, left, right), batch + rows + columns), dtype)
    return contract_lazily(cx, x, y, batched, summed, dtype)


def contract_lazily(cx: Context, x: Array, y: Array, batched: int, summed: int, dtype: Any) -> Array:
    """`contract`, with a reduction for each element, so that no operand has to be a matrix in memory."""
    batch, rows, columns, inner = _groups(x, y, batched, summed)
    wide = folds.accumulator(dtype)

    def at(index: Index) -> Element:
        left, right = index[: batched + len(rows)], [*index[:batched], *index[batched + len(rows) :]]

        def term(k: Index) -> Element:
            factors = lazy.read(cx, x, [*left, *k]), lazy.read(cx, y, [*right, *k])
            pair = [elements.convert(cx.b, z, wide) for z in factors]
            return elements.term(cx.b, *pair) if capacity(inner) > 1 else elements.combine(cx.b, "mul", *pair)

        return folds.total(cx, "add", dtype, inner, term)

    taken = [z for z, others in ((x, columns), (y, rows)) if all(isinstance(n, int) and n for n in others)]
    cost = capacity(inner) * (lazy.cost_of(x) + lazy.cost_of(y) + 1)
    e = Expression(at, [x, y], cost, guards=lazy.guards_of(cx, *taken))
    return lazy.define(cx, batch + rows + columns, dtype, e)


def _groups(x: Array, y: Array, batched: int, summed: int) -> tuple[Shape, Shape, Shape, Shape]:
    rows, columns = (z.shape[batched : z.ndim - summed] for z in (x, y))
    return x.shape[:batched], rows, columns, x.shape[x.ndim - summed :]


def _matrices(cx: Context, a: Array, batch: Shape, *groups: Shape) -> Array:
    """`a` in memory, with one axis for each group of axes."""
    a = views.reshape(cx, a, (*batch, *(lengths.product(cx, group) for group in groups)))
    if a.storage.expression and a.size < a.storage.expression.array.size:
        a = lazy.copy(cx, a)  # to store only the part that is needed
    lazy.buffer_of(cx, a)
    return a


def _multiply(cx: Context, left: Array, right: Array) -> Array:
    """left @ right.mT"""
    result = lazy.new(cx, left.dtype, (*left.shape[:-1], right.shape[-2]))

    def one(batch: Index) -> None:
        target, x, y = (_matrix(cx, views.row(cx, z, batch)) for z in (result, left, right))
        cx.b.product(target, x, y.T)

    loops.each_in_one_map(cx, left.shape[:-2], one)
    return result


def _matrix(cx: Context, a: Array) -> ir.Matrix:
    buffer = lazy.buffer_of(cx, a)
    offset, down, across, rows, columns = (
        cx.b.index(buffer, indices.value(cx, n)) for n in (a.offset, *a.strides, *a.shape)
    )
    return ir.Matrix(buffer, offset, (down, across), (rows, columns))
