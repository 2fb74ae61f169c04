"""Replaces cheap branches by computing both sides and selecting."""

from collections.abc import Container, Sequence

from loopax._src import ir
from loopax._src.base import dtypes

_MOST_CYCLES = 12
_MOST_VARYING_CYCLES = 48  # lanes usually take both sides anyway, and testing for that mispredicts


def flatten(program: ir.Program, floats: bool, varying: Container[ir.Value] = ()) -> ir.Program:
    """Without `floats`, float arithmetic stays in its branch, where it cannot put NaN into a derivative."""
    if not program.body.has(ir.If):
        return program
    return _Flatten(floats, varying).run(program)


class _Flatten(ir.Rewriter):
    def __init__(self, floats: bool, varying: Container[ir.Value]) -> None:
        super().__init__()
        self.floats, self.varying = floats, varying

    def _is_cheap(self, branch: ir.If) -> bool:
        cycles, most = 0, _MOST_VARYING_CYCLES if branch.condition in self.varying else _MOST_CYCLES
        for op in branch.inner():
            if isinstance(op, ir.If):
                cycles += len(op.results)
            elif isinstance(op, ir.Apply) and self._may_run_anyway(op):
                cycles += ir.ELEMENTWISE[op.kind].cost
            else:
                return False
            if cycles > most:
                return False
        return True

    def _may_run_anyway(self, op: ir.Apply) -> bool:
        if op.kind == "assume":  # which holds only in its branch
            return False
        return self.floats or not dtypes.is_float(op.result.dtype)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.If) or not self._is_cheap(op):
            return super().rewrite(op)
        sides = [self.block(region) for region in op.regions]
        return [self.b.op("select", self[op.condition], x, y) for x, y in zip(*sides, strict=True)]
