"""A gradient as a program that another kernel can take in, prepare, and differentiate again."""

from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base.dtypes import FLOAT32, FLOAT64


def as_traced(program: ir.Program) -> ir.Program:
    """`program` must have its records in arrays."""
    return _Traced(program).run(program)


class _Traced(ir.Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__()
        sums = (op for op in program.body.find(ir.Apply) if op.kind in ("add", "sub"))
        self.terms = {x for op in sums for x in op.args if x.dtype in (FLOAT32, FLOAT64)}

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Apply) and op.kind == "mul" and op.result in self.terms:
            # This rounds alike, and cannot be fused in one run of an iteration but not in another.
            return [self.b.op("fma", *self.values(op.args), -0.0)]
        return super().rewrite(op)

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if not op.reverse:
            return super().loop(op)
        b, count = self.b, self[op.count]

        def step(i: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            return self.block(op.body, b.op("sub", b.op("sub", count, 1), i), *carries)

        return b.loop(count, ir.TRUE, self.values(op.inits), step, bound=op.bound, origin=op.origin)
