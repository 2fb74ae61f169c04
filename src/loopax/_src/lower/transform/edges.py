"""Peels the ends off a map that tests for them, as when a stencil's edges are written apart by hand.

Between the ends, tests for the boundary, clamps and periodic wraps all fold away.
"""

import dataclasses

from loopax._src import ir
from loopax._src.lower.passes.ranges import remove_checks

REACH = 8
"""Of the widest stencil that folds."""

_LEAST_COUNT = 4 * REACH
_MOST_OPS = 300
_FOLDING = ("wrap", "mod", "rem", "min", "max", "lt", "le", "eq", "ne", "below")


def peel_edges(program: ir.Program) -> ir.Program:
    found = {
        op: peeled for op in program.body.find(ir.Map) if _tests_counter(op) and (peeled := _interior(op))
    }
    return _Peel(found).run(program) if found else program


def _tests_counter(op: ir.Map) -> bool:
    if op.kinds or (op.static_count or 0) < _LEAST_COUNT or op.body.has(ir.Map, ir.Product, ir.Push):
        return False
    tested = (arg for test in op.body.find(ir.Apply) if test.kind in _FOLDING for arg in test.args)
    return _size(op.body) <= _MOST_OPS and any(abs(ir.linear_form(x)[op.counter]) == 1 for x in tested)


def _size(block: ir.Block) -> int:
    return sum(1 for _ in block.walk())


def _interior(op: ir.Map) -> tuple[int, ir.Block] | None:
    """The least number of iterations to peel from each end, and the body for those between."""
    assert op.static_count is not None
    count, written = op.static_count, {buffer for inner in op.inner() for buffer in inner.writes}
    whole = ir.Program("interior", (), (op.counter,), (count,), dataclasses.replace(op.body, params=()))

    def body(reach: int) -> ir.Block:
        folded = remove_checks(whole, {op.counter: (reach, count - 1 - reach)})
        return dataclasses.replace(ir.prune(folded, kept=written).body, params=op.body.params)

    least = _size(body(REACH))
    if least >= _size(body(0)):
        return None
    return next((reach, block) for reach in range(1, REACH + 1) if _size(block := body(reach)) <= least)


class _Peel(ir.Rewriter):
    def __init__(self, found: dict[ir.Map, tuple[int, ir.Block]]) -> None:
        super().__init__()
        self.found = found

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op not in self.found:
            return super().map(op)
        assert op.static_count is not None
        b, (reach, interior), dtype = self.b, self.found[op], op.counter.dtype

        def edge(start: int) -> None:
            b.repeat(ir.Const(dtype, reach), lambda i: self.block(op.body, b.op("add", i, start)))

        edge(0)
        count = ir.Const(dtype, op.static_count - 2 * reach)
        b.map(count, lambda i: self.block(interior, b.op("add", i, reach)), origin=op.origin)
        edge(op.static_count - reach)
        return []
