"""Large products and large batches go to XLA. It takes whole arrays, so other views are copied."""

import math
from collections.abc import Hashable

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir.expand import element

TILE = 32  # the side of the smallest block of results that XLA computes

_LEAST_MULTIPLIES = 2**24


def shape_of(matrix: ir.Matrix) -> tuple[int, ...]:
    """Its lengths that are constants."""
    return tuple(n.value for n in matrix.shape if isinstance(n, ir.Const))


def suits(op: ir.Product, batch: float) -> bool:
    lengths = (*shape_of(op.left), *shape_of(op.right), *shape_of(op.target))
    dtype = op.left.buffer.dtype
    is_large = len(lengths) == 6 and math.prod(lengths) * batch**2 >= _LEAST_MULTIPLIES**2
    return is_large and dtypes.is_float(dtype) and dtype.itemsize >= 4


def deciding(program: ir.Program) -> set[Hashable]:
    """The values and buffers that go into a comparison or an integer.

    XLA adds in an order of its own, so a product among them might make a gradient take another branch.
    """
    sources, roots = ir.Graph(), []
    for op in program.body.walk() if program.body.has(ir.Product) else ():
        made = [*op.results, *op.writes]
        used = [*op.operands, *(x for region in op.regions for x in region.yields)]
        if isinstance(op, ir.Loop):
            made += op.body.params[1:]
        sources.link(made, [op])
        sources.link([op], [x for x in used if _is_float(x)])
        searches = isinstance(op, ir.Map) and not set(op.kinds).isdisjoint(ir.reductions.SEARCHES)
        if searches or (isinstance(op, ir.Apply) and not _is_float(op.result) and op.kind != "is_zero"):
            roots.append(op)
    return sources.reach(roots)


def _is_float(x: ir.Value) -> bool:
    return dtypes.is_float(x.dtype) and not isinstance(x, ir.Const)


def is_row_major(matrix: ir.Matrix) -> bool:
    """Whether it is the whole of its buffer, row by row."""
    rows, columns = shape_of(matrix)
    place = [x.value if isinstance(x, ir.Const) else None for x in (matrix.offset, *matrix.strides)]
    return place == [0, columns, 1] and rows * columns == matrix.buffer.buffer.size


def dense(b: ir.Builder, like: ir.Matrix) -> ir.Matrix:
    """A new local of the same shape."""
    rows, columns = shape_of(like)
    buffer = b.alloc(like.buffer.dtype, rows * columns)
    return ir.Matrix(buffer, b.index(buffer, 0), (b.index(buffer, columns), b.index(buffer, 1)), like.shape)


def move(
    b: ir.Builder, target: ir.Matrix, source: ir.Matrix, spreading: ir.Spreading, combine: str | None = None
) -> None:
    def entry(i: ir.Value, j: ir.Value) -> None:
        x = b.load(source.buffer, element(b, source, i, j))
        b.store(target.buffer, element(b, target, i, j), b.convert(x, target.buffer.dtype), combine)

    rows, columns = source.shape
    b.map(rows, lambda i: b.map(columns, lambda j: entry(i, j), spreading=spreading), spreading=spreading)


def packed(b: ir.Builder, matrix: ir.Matrix, spreading: ir.Spreading) -> ir.Matrix:
    if is_row_major(matrix) or is_row_major(matrix.T):
        return matrix
    move(b, copy := dense(b, matrix), matrix, spreading)
    return copy
