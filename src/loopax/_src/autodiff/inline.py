"""A gradient as a program that another kernel can take in, prepare, and differentiate again."""

from loopax._src import ir


def as_traced(program: ir.Program) -> ir.Program:
    """`program` must have its records in arrays."""
    return _Traced().run(program)


class _Traced(ir.Rewriter):
    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if not op.reverse:
            return super().loop(op)
        b, count = self.b, self[op.count]

        def step(i: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            return self.block(op.body, b.op("sub", b.op("sub", count, 1), i), *carries)

        return b.loop(count, ir.TRUE, self.values(op.inits), step, bound=op.bound, origin=op.origin)
