"""Reductions down the columns of a large matrix, as in `m.sum(axis=0)` or `x @ m`.

Lanes take neighbouring columns, but a walk down those meets a new page of memory at each row. So a few rows
at a time are first reduced along their whole length, which streams, and the columns then reduce what is left.
"""

from collections.abc import Sequence

from loopax._src import ir
from loopax._src.ir import reductions
from loopax._src.ir.expand import ceiling

_ROWS = 8  # few enough streams for the prefetcher
_LEAST_ROWS, _LEAST_ROW_BYTES, _LEAST_BYTES = 128, 2**10, 2**21


def sums_in_bands(program: ir.Program) -> ir.Program:
    """It changes their order, so it runs before that is fixed."""
    return _in_bands(program, floats=True)


def extremes_in_bands(program: ir.Program) -> ir.Program:
    """Reductions with no order wait for differentiation, which shares the ties of a maximum evenly."""
    return _in_bands(program, floats=False)


def _in_bands(program: ir.Program, floats: bool) -> ir.Program:
    chosen = {
        outer: found
        for outer in program.body.find(ir.Map)
        if (found := [op for op in outer.body.ops if _walks_columns(outer, op, floats)])
    }
    return _in_bands(ir.prune(_Bands(chosen).run(program)), floats) if chosen else program


def _walks_columns(outer: ir.Map, inner: ir.Op, floats: bool) -> bool:
    if not (isinstance(inner, ir.Map) and inner.kinds and outer.most and inner.most):
        return False
    kinds = {"add"} if floats else set(reductions.FOLDS)
    if inner.width or reductions.has_order(inner) != floats or not kinds.issuperset(inner.kinds):
        return False
    loads = [(op, ir.linear_form(op.index)) for op in inner.body.find(ir.Load)]
    row_bytes = sum(
        op.buffer.dtype.itemsize * outer.most
        for op, terms in loads
        if terms[outer.counter] == 1
        and abs(terms[inner.counter]) >= outer.most
        and outer.most * inner.most <= op.buffer.buffer.size  # a loose bound would waste memory
    )
    return (
        inner.most >= _LEAST_ROWS
        and row_bytes >= _LEAST_ROW_BYTES
        and row_bytes * inner.most >= _LEAST_BYTES
        and all(abs(terms[outer.counter]) <= 1 for _, terms in loads)
        and inner.count not in ir.homes(outer.body)
        and _inputs(outer, inner) is not None
    )


def _inputs(outer: ir.Map, inner: ir.Map) -> list[ir.Op] | None:
    """The ops of `outer` that give what `inner` takes, if they and `inner` can run ahead of all the rest."""
    written = {buffer for op in outer.inner() for buffer in op.writes}
    needed, found = set(ir.free_values(inner.body)), []

    def can_move(op: ir.Op) -> bool:
        return isinstance(op, ir.Apply | ir.If) or (isinstance(op, ir.Load) and op.buffer not in written)

    for op in reversed(outer.body.ops[: outer.body.ops.index(inner)]):
        if isinstance(op, ir.Check):  # it may guard the loads
            return None
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(op.operands)
    are_simple = all(can_move(op) and not op.regions for op in found)
    return found[::-1] if are_simple and all(map(can_move, inner.inner())) else None


def _bands(inner: ir.Map) -> int:
    assert inner.most
    return -(-inner.most // _ROWS)


class _Bands(ir.Rewriter):
    def __init__(self, chosen: dict[ir.Map, list[ir.Op]]) -> None:
        super().__init__()
        self.chosen = chosen
        self.totals: dict[ir.Op, tuple[ir.Map, list[ir.Value]]] = {}

    def map(self, op: ir.Map) -> list[ir.Value]:
        for inner in self.chosen.get(op, ()):
            assert isinstance(inner, ir.Map)
            self.totals[inner] = op, self._reduce_bands(op, inner)
        if op not in self.totals:
            return super().map(op)
        b, (outer, totals) = self.b, self.totals[op]

        def terms(band: ir.Value) -> list[ir.Value]:
            return [b.load(x, self._place(x, outer, band, self[outer.counter])) for x in totals]

        pairs = list(zip(op.kinds, self.values(op.inits), strict=True))
        return b.map(ceiling(b, self[op.count], _ROWS), terms, pairs, bound=_bands(op), origin=op.origin)

    def _place(self, totals: ir.Value, outer: ir.Map, band: ir.Value, column: ir.Value) -> ir.Value:
        assert outer.most
        b = self.b
        return b.op("add", b.op("mul", b.index(totals, band), outer.most), b.index(totals, column))

    def _reduce_bands(self, outer: ir.Map, inner: ir.Map) -> list[ir.Value]:
        assert outer.most
        b, bands, count = self.b, _bands(inner), self[inner.count]
        totals = [b.alloc(x.dtype, bands * outer.most) for x in inner.results]
        before = ir.Block(outer.body.params, tuple(_inputs(outer, inner) or ()), ())
        empty = list(zip(inner.kinds, reductions.empty_state(inner), strict=True))

        def column(band: ir.Value, rows: ir.Value, j: ir.Value) -> None:
            self.block(before, j)
            start = b.op("mul", band, _ROWS)

            def terms(k: ir.Value) -> Sequence[ir.Value]:
                return self.block(inner.body, b.op("add", k, start))

            for x, total in zip(totals, b.map(rows, terms, empty, bound=_ROWS), strict=True):
                b.store(x, self._place(x, outer, band, j), total)

        def columns(band: ir.Value, rows: ir.Value) -> None:
            b.map(self[outer.count], lambda j: column(band, rows, j), bound=outer.most)

        # Whole bands have a constant count, so they are unrolled.
        whole, rest = (
            b.op("floordiv", b.op("max", count, 0), _ROWS),
            b.op("mod", b.op("max", count, 0), _ROWS),
        )
        b.map(whole, lambda band: columns(band, ir.Const(count.dtype, _ROWS)), bound=bands)
        b.if_(b.op("ne", rest, 0), lambda: columns(whole, rest), list)
        return totals
