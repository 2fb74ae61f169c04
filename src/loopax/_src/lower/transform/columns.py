"""Transposes an array once, where an inner map would stage the same rows of it again and again.

In pairwise distances, lanes run along the rows of `y` for each row of `x`. They can then read `y.T` directly.
"""

from collections.abc import Mapping, Sequence

from loopax._src import ir
from loopax._src.lower.transform.staging import Stage

_PADDING = 8  # elements, which keep columns whose length is a power of two out of one set of the cache


Rows = Mapping[ir.Op, Sequence[tuple[ir.Map, Stage]]]
"""For some loops, the stages to transpose ahead of each."""


def transpose_shared_rows(program: ir.Program, ahead: Rows) -> ir.Program:
    return ir.prune(_Columns(ahead).run(program))


class _Columns(ir.Rewriter):
    def __init__(self, ahead: Rows) -> None:
        super().__init__()
        self.ahead = ahead
        self.moved: dict[ir.Op, tuple[ir.Map, Stage, ir.Value]] = {}

    def _transpose(self, op: ir.Map, stage: Stage) -> None:
        b, row, count = self.b, stage.row, op.static_count
        assert count is not None
        local = b.alloc(stage.buffer.dtype, row.size * (count + _PADDING))

        def element(j: ir.Value, k: ir.Value) -> None:
            terms = [(j, row.stride), (k, 1), (None, row.start)]
            x = b.load(self[stage.buffer], ir.affine.evaluate(b, terms, stage.buffer.buffer.index_type))
            b.store(local, self._place(local, stage, j, k), x)

        b.map(count, lambda j: b.repeat(row.size, lambda k: element(j, k)))
        self.moved |= dict.fromkeys(stage.accesses, (op, stage, local))

    def _place(self, local: ir.Value, stage: Stage, j: ir.Value, k: ir.Value) -> ir.Value:
        b = self.b
        return b.op(
            "add", b.op("mul", b.index(local, k), local.buffer.size // stage.row.size), b.index(local, j)
        )

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        for found in self.ahead.get(op, ()):
            self._transpose(*found)
        if not (isinstance(op, ir.Load) and op in self.moved):
            return super().rewrite(op)
        around, stage, local = self.moved[op]
        k = stage.row.offset(self, op.index, around.counter)
        return [self.b.load(local, self._place(local, stage, self[around.counter], k))]
