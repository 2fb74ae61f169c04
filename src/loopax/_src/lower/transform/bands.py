"""Reductions down the columns of a large matrix, as in `m.sum(axis=0)` or `x @ m`.

Lanes take neighbouring columns, but a walk down those meets a new page of memory at each row. So a few rows
at a time are reduced along their whole length, which streams, into one row of totals for each band of rows.
The columns then reduce those totals.
"""

from collections.abc import Callable
from functools import partial

from loopax._src import ir
from loopax._src.ir import reductions
from loopax._src.ir.expand import ceiling

_ROWS = 8  # few enough streams for the prefetcher
_MOST_STEPS, _ENOUGH_BANDS = 16, 16  # a band takes so many steps of those rows, if that leaves enough bands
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


def _steps(inner: ir.Map) -> int:
    assert inner.most
    return max(min(-(-inner.most // (_ROWS * _ENOUGH_BANDS)), _MOST_STEPS), 1)


def _bands(inner: ir.Map) -> int:
    assert inner.most
    return -(-inner.most // (_ROWS * _steps(inner)))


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
        bands = ceiling(b, self[op.count], _ROWS * _steps(op))
        return b.map(bands, terms, pairs, bound=_bands(op), origin=op.origin)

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

        steps, rows = _steps(inner), b.op("max", count, 0)
        whole, rest = b.op("floordiv", rows, _ROWS), b.op("mod", rows, _ROWS)

        def columns(body: Callable[[ir.Value], None]) -> None:
            b.map(self[outer.count], body, bound=outer.most)

        def clear(band: ir.Value, j: ir.Value) -> None:
            for x, (_, identity) in zip(totals, empty, strict=True):
                b.store(x, self._place(x, outer, band, j), identity)

        def gather(band: ir.Value, step: ir.Value, rows: ir.Value, j: ir.Value) -> None:
            self.block(before, j)
            start = b.op("mul", step, _ROWS)
            found = b.map(rows, lambda k: self.block(inner.body, b.op("add", k, start)), empty, bound=_ROWS)
            for x, kind, total in zip(totals, inner.kinds, found, strict=True):
                b.store(x, self._place(x, outer, band, j), total, kind)

        def run(band: ir.Value) -> None:
            # Whole steps have a constant count, so they are unrolled.
            first, height = b.op("mul", band, steps), ir.Const(count.dtype, _ROWS)
            columns(partial(clear, band))
            b.repeat(
                b.op("min", b.op("sub", whole, first), steps),
                lambda k: columns(partial(gather, band, b.op("add", k, first), height)),
                bound=steps,
            )

        b.map(ceiling(b, rows, _ROWS * steps), run, bound=bands)
        last = b.op("floordiv", whole, steps)
        b.if_(b.op("ne", rest, 0), lambda: columns(partial(gather, last, whole, rest)), list)
        return totals
