"""Matrix products as maps over tiles that stay in registers.

Note [Tiles]. Lanes run along the result's columns. A group of them first packs DEPTH rows of the right
factor into a local, which stays in the first cache. It then takes a few rows of the left factor at a time:
each step loads one row of the local, and multiplies it into one running total for each of those rows.
Every element adds its terms as Note [Order of sums] says, whatever the tile, so all schedules agree.

Of `a.T @ a`, each band of rows starts at the diagonal, and the rest is mirrored. That gives the same bits.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir.expand import ceiling, multiply_add
from loopax._src.ir.reductions import DEPTH
from loopax._src.lower.analysis import costs

_BAND = 384  # rows of the left factor, which stay in the second cache while the columns pass
_THIN_BAND = 32  # the fewest rows that repay packing the right factor


@dataclass(frozen=True)
class Tiling:
    lanes: int
    rows: int
    mask_bits: int = 1
    threads: bool = False


def _is_unit(stride: ir.Value) -> bool:
    return isinstance(stride, ir.Const) and stride.value == 1


def oriented(op: ir.Product) -> ir.Product:
    """`op`, or its transpose if that fills lanes better or writes them side by side."""
    rows, columns = map(costs.likely, op.target.shape)
    is_narrow = columns < 8 and rows >= 4 * columns
    is_by_column = _is_unit(op.target.strides[0]) and not _is_unit(op.target.strides[1]) and rows >= 8
    return ir.Product(op.target.T, op.right.T, op.left.T, op.adds) if is_narrow or is_by_column else op


def tiling_for(op: ir.Product, vector_bits: int, threads: bool) -> Tiling:
    """As many totals as leave a few registers free, and no more rows than the last tile needs."""
    rows, columns = map(costs.likely, op.target.shape)
    bits = max(32, 8 * op.target.buffer.dtype.itemsize)
    lanes = 2 * vector_bits // bits
    while lanes > 4 and lanes >= 2 * columns:
        lanes //= 2
    most_rows = 6 if vector_bits == 256 else 8
    tile_rows = math.ceil(rows / math.ceil(rows / most_rows)) if 0 < rows < _BAND else most_rows
    return Tiling(lanes, tile_rows, 1 if vector_bits >= 512 else bits, threads)


def tiling_alone(op: ir.Product) -> Tiling:
    """For a product whose lanes, if it has any, are other items."""
    rows = costs.likely(op.target.shape[0])
    return Tiling(
        1, next((height for height in (4, 5, 6, 3, 7, 2) if rows % height == 0), 4 if rows > 1 else 1)
    )


def _is_worth_mirroring(op: ir.Product) -> bool:
    """Mirroring an element costs as much as some dozens of its terms."""
    sizes = (op.target.shape[0], op.left.shape[1])
    return op.left == op.right.T and not op.adds and min(map(costs.likely, sizes)) >= 3 * _THIN_BAND


def cycles(op: ir.Product, tiling: Tiling) -> float:
    rows, columns = map(costs.likely, op.target.shape)
    return (rows + 4) * (costs.likely(op.left.shape[1]) + 4) * math.ceil(columns / tiling.lanes)


def emit(b: ir.Builder, op: ir.Product, tiling: Tiling, strided: Container[ir.Value] = ()) -> None:
    """The buffers that are `strided` do not lie in one piece."""
    _Tiles(b, op, tiling, strided).emit()


class _Tiles:
    def __init__(self, b: ir.Builder, op: ir.Product, tiling: Tiling, strided: Container[ir.Value]) -> None:
        self.b, self.op, self.tiling, self.strided = b, op, tiling, strided
        dtype = dtypes.index_type(max(x.buffer.buffer.size for x in (op.target, op.left, op.right)))
        self.rows, self.columns, self.depth = (
            b.convert(n, dtype) for n in (*op.target.shape, op.left.shape[1])
        )

    def _pieces(
        self, length: ir.Value, size: int, body: Callable[[ir.Value, ir.Value], object], cycles: int = 0
    ) -> None:
        """Calls `body` with each piece's start and length. With `cycles` for one, threads share them."""
        b, count = self.b, ceiling(self.b, length, size)

        def piece(k: ir.Value) -> None:
            start = b.op("mul", k, size)
            is_full = isinstance(length, ir.Const) and length.value % size == 0
            body(start, ir.Const(k.dtype, size) if is_full else b.op("min", b.op("sub", length, start), size))

        if count == ir.Const(count.dtype, 1):
            piece(ir.Const(count.dtype, 0))
        elif cycles:
            b.map(count, piece, spreading=ir.Spreading(threads=True, cycles=cycles))
        else:
            b.repeat(count, piece)

    def emit(self) -> None:
        tiling, (rows, columns) = self.tiling, map(costs.likely, self.op.target.shape)
        groups, depth = math.ceil(columns / tiling.lanes), min(costs.likely(self.depth), DEPTH)
        # Threads share the columns if there are enough of them, and otherwise thinner bands.
        mirrors = tiling.lanes > 1 and _is_worth_mirroring(self.op)
        shares_bands = tiling.threads and (mirrors or (groups < 2 * costs.CORES and rows >= 4 * tiling.rows))
        height = max(rows / 8, _THIN_BAND) if mirrors else rows / costs.CORES if shares_bands else _BAND
        tiles = min(math.ceil(height / tiling.rows), _BAND // tiling.rows)
        band = tiles * tiling.rows if tiling.lanes > 1 else 2**30
        group_cycles = int(min(band, rows) * depth) + 1
        spreading = ir.Spreading(
            tiling.lanes, tiling.threads and not shares_bands, tiling.mask_bits, group_cycles
        )

        def run(first_k: ir.Value, depth: ir.Value) -> None:
            def columns(first_row: ir.Value, rows: ir.Value) -> None:
                first_j = first_row if mirrors else ir.Const(first_row.dtype, 0)
                self.b.map(
                    self.b.op("sub", self.columns, first_j),
                    lambda j: self._column(
                        first_j, self.b.op("add", j, first_j), first_row, rows, first_k, depth
                    ),
                    spreading=spreading if tiling.lanes > 1 else None,
                )

            self._pieces(self.rows, band, columns, cycles=groups * group_cycles if shares_bands else 0)

        # With no terms, one empty run still writes the zeros.
        self._pieces(
            self.b.op("max", self.depth, 1), DEPTH, lambda k, n: run(k, self.b.op("min", n, self.depth))
        )
        if mirrors:
            cycles = int(band * rows) if tiling.threads else 0
            self._pieces(self.rows, band, self._mirror, cycles)

    def _mirror(self, first_row: ir.Value, rows: ir.Value) -> None:
        """Fills a band's part left of its diagonal block."""
        b, target = self.b, self.op.target

        def element(i: ir.Value, j: ir.Value) -> None:
            b.store(
                target.buffer, self._index(target, i, j), b.load(target.buffer, self._index(target, j, i))
            )

        b.repeat(first_row, lambda j: b.repeat(rows, lambda r: element(b.op("add", r, first_row), j)))

    def _index(self, matrix: ir.Matrix, row: ir.Value, column: ir.Value) -> ir.Value:
        return ir.expand.element(self.b, matrix, row, column)

    def _pack(
        self, first_j: ir.Value, j: ir.Value, first_k: ir.Value, depth: ir.Value
    ) -> Callable[[ir.Value], ir.Value]:
        """Gives a function that reads column j of the right factor, from row `first_k` on."""
        b, right = self.b, self.op.right

        def direct(k: ir.Value) -> ir.Value:
            return b.load(right.buffer, self._index(right, b.op("add", k, first_k), j))

        is_reused = costs.likely(self.rows) > 2 * self.tiling.rows
        if self.tiling.lanes == 1 or (_is_unit(right.strides[1]) and not is_reused):
            return direct
        size = min(self.depth.value, DEPTH) if isinstance(self.depth, ir.Const) else DEPTH
        panel, stride = b.alloc(right.buffer.dtype, size), right.strides[1]
        is_transposed = _is_unit(right.strides[0]) and isinstance(stride, ir.Const) and stride.value > 1
        if not (
            is_transposed
            and isinstance(self.depth, ir.Const)
            and size > 1
            and right.buffer not in self.strided
        ):
            b.repeat(depth, lambda k: b.store(panel, k, direct(k)), bound=DEPTH)
            return lambda k: b.load(panel, k)
        assert isinstance(stride, ir.Const)
        first = b.op("min", first_k, self.depth.value - size)  # the last panel overlaps the one before
        b.emit(ir.Transfer(panel, right.buffer, self._index(right, first, first_j), True, stride.value))
        skipped = b.op("sub", first_k, first)
        return lambda k: b.load(panel, b.op("add", k, skipped))

    def _column(
        self,
        first_j: ir.Value,
        j: ir.Value,
        first_row: ir.Value,
        rows: ir.Value,
        first_k: ir.Value,
        depth: ir.Value,
    ) -> None:
        b, op, right_at = self.b, self.op, self._pack(first_j, j, first_k, depth)
        zero, height = ir.Const(op.target.buffer.dtype, 0), self.tiling.rows
        is_even = isinstance(self.rows, ir.Const) and self.rows.value % height == 0

        def tile(t: ir.Value) -> None:
            wanted = [b.op("add", b.op("add", b.op("mul", t, height), first_row), r) for r in range(height)]
            # Rows past the end repeat the last one, and are not stored.
            read = [i if is_even else b.op("min", i, b.op("sub", self.rows, 1)) for i in wanted]
            starts = [self._index(op.left, i, first_k) for i in read]
            stride = b.index(op.left.buffer, op.left.strides[1])

            def step(k: ir.Value, totals: Sequence[ir.Value]) -> list[ir.Value]:
                y, offset = right_at(k), b.op("mul", b.index(op.left.buffer, k), stride)
                xs = (b.load(op.left.buffer, b.op("add", offset, start)) for start in starts)
                return [
                    ir.TRUE,
                    *(multiply_add(b, x, y, total) for x, total in zip(xs, totals, strict=True)),
                ]

            totals = b.loop(depth, ir.TRUE, [zero] * height, step, bound=DEPTH)

            def write(combine: str | None) -> None:
                for i, total in zip(wanted, totals, strict=True):
                    exists = ir.TRUE if is_even or i is wanted[0] else b.op("lt", i, self.rows)
                    index = self._index(op.target, i, j)
                    b.if_(
                        exists,
                        lambda index=index, x=total: b.store(op.target.buffer, index, x, combine),
                        list,
                    )

            is_first = ir.FALSE if op.adds else b.op("eq", first_k, 0)
            b.if_(is_first, lambda: write(None), lambda: write("add"))

        b.repeat(ceiling(b, rows, height), tile, bound=_BAND // height if self.tiling.lanes > 1 else None)
