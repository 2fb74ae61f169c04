"""Replaces cheap branches by computing both sides and selecting."""

from collections.abc import Container, Sequence

from loopax._src import ir
from loopax._src.base import dtypes

_MOST_CYCLES = 12
_MOST_VARYING_CYCLES = 48  # lanes usually take both sides anyway, and testing for that mispredicts


def flatten_integer_branches(program: ir.Program) -> ir.Program:
    """Float arithmetic stays in its branch, where it cannot put NaN into a derivative."""
    return _Flatten(program, False, ()).run(program) if program.body.has(ir.If) else program


def flatten_branches(program: ir.Program, varying: Container[ir.Value] = ()) -> ir.Program:
    return _Flatten(program, True, varying).run(program) if program.body.has(ir.If) else program


class _Flatten(ir.Rewriter):
    def __init__(self, program: ir.Program, floats: bool, varying: Container[ir.Value]) -> None:
        super().__init__()
        self.floats, self.varying = floats, varying
        self.counts = ir.affine.counts_with_grid(program)
        self.contended: set[ir.Value] | None = None  # what the outermost map around writes

    def map(self, op: ir.Map) -> list[ir.Value]:
        outer = self.contended
        self.contended = {x for inner in op.inner() for x in inner.writes} if outer is None else outer
        results = super().map(op)
        self.contended = outer
        return results

    def _is_cheap(self, branch: ir.If) -> bool:
        cycles, most = 0, _MOST_VARYING_CYCLES if branch.condition in self.varying else _MOST_CYCLES
        is_test = self.floats and all(x.dtype == dtypes.BOOL for x in branch.results)
        for op in branch.inner():
            if isinstance(op, ir.If):
                cycles += len(op.results)
            elif isinstance(op, ir.Apply) and self._may_run_anyway(op):
                cycles += ir.ELEMENTWISE[op.kind].cost
            elif isinstance(op, ir.Load) and is_test and self._is_at_hand(op):
                cycles += 1
            else:
                return False
            if cycles > most:
                return False
        return True

    def _is_at_hand(self, op: ir.Load) -> bool:
        """Whether counters alone give the element, and it exists on every path, as in `x[i] and y[i]`."""
        terms, buffer = ir.linear_form(op.index), op.buffer.buffer
        is_safe = not buffer.is_unbounded and op.buffer not in (self.contended or ())
        return is_safe and ir.footprint.reach(terms, terms, self.counts).lies_within(buffer.size)

    def _may_run_anyway(self, op: ir.Apply) -> bool:
        if op.kind == "assume":  # which holds only in its branch
            return False
        return self.floats or not dtypes.is_float(op.result.dtype)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.If) or not self._is_cheap(op):
            return super().rewrite(op)
        sides = [self.block(region) for region in op.regions]
        return [self.b.op("select", self[op.condition], x, y) for x, y in zip(*sides, strict=True)]
