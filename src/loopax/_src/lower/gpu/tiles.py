"""A product as maps over small square tiles, each of which a GPU thread keeps in registers.

A tile's columns lie apart, so that neighbouring threads reach neighbouring elements. Every element adds its
terms as Note [Order of sums] says.
"""

import itertools

from loopax._src import ir
from loopax._src.ir.expand import ceiling, element, multiply_add
from loopax._src.ir.fold import number
from loopax._src.ir.reductions import DEPTH

_LEAST_PACKED = 16  # rows of the left factor, that repay a copy of the right one


def emit(b: ir.Builder, op: ir.Product, side: int, combine: bool) -> None:
    """Unless it must `combine`, a product that adds does so by a load and a store."""
    if number(op.target.strides[0]) == 1 != number(op.target.strides[1]):
        op = ir.Product(op.target.T, op.right.T, op.left.T, op.adds)
    target, left, depth = op.target, op.left, op.left.shape[1]
    right = _by_rows(b, op.right) if (number(target.shape[0]) or 0) >= _LEAST_PACKED else op.right
    down, across = (ceiling(b, n, side) for n in target.shape)
    zeros = [ir.Const(target.buffer.dtype, 0)] * side**2

    def places(first: ir.Value, step: ir.Value, length: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
        """Each row or column of a tile, and whether it exists. One that does not repeats the first."""
        is_even = isinstance(length, ir.Const) and length.value % side == 0
        wanted = [b.op("add", first, b.op("mul", step, k)) for k in range(side)]
        exist = [ir.TRUE if is_even or k == 0 else b.op("lt", i, length) for k, i in enumerate(wanted)]
        return [(b.op("select", exists, i, first), exists) for i, exists in zip(wanted, exist, strict=True)]

    def tile(i: ir.Value, j: ir.Value) -> None:
        rows, columns = places(i, down, target.shape[0]), places(j, across, target.shape[1])

        def run(r: ir.Value) -> list[ir.Value]:
            start = b.op("mul", r, DEPTH)

            def step(k: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
                k = b.op("add", k, start)
                xs = [b.load(left.buffer, element(b, left, row, k)) for row, _ in rows]
                ys = [b.load(right.buffer, element(b, right, k, column)) for column, _ in columns]
                pairs = zip(itertools.product(xs, ys), totals, strict=True)
                return [ir.TRUE, *(multiply_add(b, x, y, total) for (x, y), total in pairs)]

            return b.loop(b.op("min", b.op("sub", depth, start), DEPTH), ir.TRUE, zeros, step, bound=DEPTH)

        runs = ceiling(b, depth, DEPTH)
        if number(runs) == 1:
            totals = [b.op("add", x, zeros[0]) for x in run(ir.Const(runs.dtype, 0))]
        else:
            most = -(-left.buffer.buffer.size // DEPTH) if number(left.strides[1]) else None
            totals = b.map(runs, run, [("add", x) for x in zeros], width=1, bound=most)
        for ((row, has_row), (column, has_column)), x in zip(
            itertools.product(rows, columns), totals, strict=True
        ):
            index = element(b, target, row, column)
            b.if_(b.op("and", has_row, has_column), lambda index=index, x=x: write(index, x), list)

    def write(index: ir.Value, x: ir.Value) -> None:
        if op.adds and not combine:
            x = b.op("add", b.load(target.buffer, index), x)
        b.store(target.buffer, index, x, "add" if op.adds and combine else None)

    if isinstance(down, ir.Const) and isinstance(across, ir.Const):
        b.map(down, lambda i: b.map(across, lambda j: tile(i, j)))
    else:  # only the whole has a useful bound
        count = b.op("mul", b.op("max", down, 0), b.op("max", across, 0))
        most = -(-target.buffer.buffer.size // side)
        b.map(count, lambda k: tile(b.op("div", k, across), b.op("rem", k, across)), bound=most)


def _by_rows(b: ir.Builder, x: ir.Matrix) -> ir.Matrix:
    """A copy of a transposed matrix. Its rows have an odd stride, so that writes spread over the banks."""
    rows, columns = (n.value if isinstance(n, ir.Const) else 0 for n in x.shape)
    if not (rows and columns >= _LEAST_PACKED) or number(x.strides[1]) in (0, 1, -1):
        return x
    buffer = b.alloc(x.buffer.dtype, rows * (columns | 1))
    copy = ir.Matrix(buffer, b.index(buffer, 0), (b.index(buffer, columns | 1), b.index(buffer, 1)), x.shape)

    def move(i: ir.Value, j: ir.Value) -> None:
        b.store(buffer, element(b, copy, i, j), b.load(x.buffer, element(b, x, i, j)))

    b.map(columns, lambda j: b.map(rows, lambda i: move(i, j)))
    return copy
