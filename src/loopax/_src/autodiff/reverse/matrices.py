"""Maps over the elements of strided matrices."""

import dataclasses
from collections.abc import Callable

from loopax._src import ir
from loopax._src.base.dtypes import DType, index_type, sum_type
from loopax._src.ir.expand import element
from loopax._src.ir.fold import number


def static_shape(x: ir.Matrix) -> tuple[int, int] | None:
    rows, columns = x.shape
    return (
        (rows.value, columns.value) if isinstance(rows, ir.Const) and isinstance(columns, ir.Const) else None
    )


def is_by_columns(x: ir.Matrix) -> bool:
    """Whether neighbours in a column lie closer than those in a row."""
    if 1 in (lengths := list(map(number, x.shape))):
        return lengths[0] != 1
    down, across = (abs(stride.value) if isinstance(stride, ir.Const) else 2**62 for stride in x.strides)
    return down < across


def load(b: ir.Builder, x: ir.Matrix, i: ir.Value, j: ir.Value) -> ir.Value:
    return b.load(x.buffer, element(b, x, i, j))


def each(b: ir.Builder, x: ir.Matrix, body: Callable[[ir.Value, ir.Value], None]) -> None:
    """Maps `body` over the rows and columns of `x`, in the order of its memory."""
    if is_by_columns(x):
        each(b, x.T, lambda j, i: body(i, j))
    else:
        b.map(x.shape[0], lambda i: b.map(x.shape[1], lambda j: body(i, j)))


def size(b: ir.Builder, x: ir.Matrix) -> ir.Value:
    if shape := static_shape(x):
        return ir.Const(index_type(shape[0] * shape[1]), shape[0] * shape[1])
    return b.op("mul", *(b.index(x.buffer, n) for n in x.shape))


def local_for(b: ir.Builder, x: ir.Matrix, dtype: DType, count: ir.Value) -> ir.Value:
    """A local of `count` elements. If that is no constant, the buffer of `x` must have as many."""
    if isinstance(count, ir.Const):
        return b.alloc(dtype, count.value)
    return b.local(dataclasses.replace(x.buffer.buffer, dtype=dtype, kind="local"), used=count)


def new_like(b: ir.Builder, x: ir.Matrix, dtype: DType) -> ir.Matrix:
    """A dense matrix with the shape of `x`, and its order."""
    if is_by_columns(x):
        return new_like(b, x.T, dtype).T
    buffer = local_for(b, x, dtype, size(b, x))
    return ir.Matrix(buffer, b.index(buffer, 0), (b.index(buffer, x.shape[1]), b.index(buffer, 1)), x.shape)


def packed(b: ir.Builder, x: ir.Matrix, dtype: DType) -> ir.Matrix:
    copy = new_like(b, x, dtype)
    each(b, x, lambda i, j: b.store(copy.buffer, element(b, copy, i, j), b.convert(load(b, x, i, j), dtype)))
    return copy


def product_by_sums(b: ir.Builder, op: ir.Product) -> None:
    """Does what `op` does, up to rounding, with maps."""
    target, dtype, depth = op.target, sum_type(op.target.buffer.dtype), op.left.shape[1]
    width = ir.reductions.width_for(depth.value if isinstance(depth, ir.Const) else None)

    def entry(i: ir.Value, j: ir.Value) -> None:
        def term(k: ir.Value) -> list[ir.Value]:
            return [
                b.op("mul", *(b.convert(x, dtype) for x in (load(b, op.left, i, k), load(b, op.right, k, j))))
            ]

        (total,) = b.map(depth, term, [("add", ir.Const(dtype, 0))], width=width)
        index = element(b, target, i, j)
        b.store(target.buffer, index, b.convert(total, target.buffer.dtype), "add" if op.adds else None)

    each(b, target, entry)
