"""Maps over the elements of strided matrices."""

from collections.abc import Callable

from loopax._src import ir
from loopax._src.base.dtypes import INT32, DType, sum_type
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


def new_like(b: ir.Builder, x: ir.Matrix, dtype: DType) -> ir.Matrix:
    """A dense matrix with the static shape of `x`, and its order."""
    if is_by_columns(x):
        return new_like(b, x.T, dtype).T
    rows, columns = static_shape(x) or (0, 0)
    zero, one, width = (ir.Const(INT32, n) for n in (0, 1, columns))
    return ir.Matrix(b.alloc(dtype, rows * columns), zero, (width, one), x.shape)


def packed(b: ir.Builder, x: ir.Matrix, dtype: DType) -> ir.Matrix:
    copy = new_like(b, x, dtype)
    each(b, x, lambda i, j: b.store(copy.buffer, element(b, copy, i, j), b.convert(load(b, x, i, j), dtype)))
    return copy


def is_finite(b: ir.Builder, x: ir.Matrix) -> ir.Value:
    x, every = x.T if is_by_columns(x) else x, [("and", ir.TRUE)]

    if (shape := static_shape(x)) and list(map(number, x.strides)) == [shape[1], 1]:  # it is one long row
        x = x._replace(shape=(ir.Const(INT32, 1), b.index(x.buffer, shape[0] * shape[1])))

    def row(i: ir.Value) -> list[ir.Value]:
        return b.map(x.shape[1], lambda j: [b.op("lt", b.op("abs", load(b, x, i, j)), float("inf"))], every)

    return (row(ir.Const(INT32, 0)) if number(x.shape[0]) == 1 else b.map(x.shape[0], row, every))[0]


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
