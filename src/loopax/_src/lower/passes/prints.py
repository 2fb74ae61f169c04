"""What a program's prints ask of lowering. See Note [Printing] in primitive/printing.py."""

from collections.abc import Sequence

from loopax._src import ir


def order_prints(program: ir.Program) -> ir.Program:
    """Makes a loop of each map that prints."""
    if not program.body.has(ir.Print):
        return program
    return ir.expand.serialize(program, lambda op: isinstance(op, ir.Map) and op.body.has(ir.Print))


def without_prints(program: ir.Program) -> ir.Program:
    return ir.prune(_Silence().run(program)) if program.body.has(ir.Print) else program


class _Silence(ir.Rewriter):
    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        return [] if isinstance(op, ir.Print) else super().rewrite(op)
