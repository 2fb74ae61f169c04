"""The choices that change how floats round. They are made once, before differentiation, so reruns agree."""

import dataclasses
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base.dtypes import FLOAT32, FLOAT64


def fix_widths(program: ir.Program) -> ir.Program:
    """See Note [Order of sums] in ir/reductions.py."""
    return _Widths().run(program) if any(map(_lacks_width, program.body.find(ir.Map))) else program


def _lacks_width(op: ir.Map) -> bool:
    return op.width is None and ir.reductions.has_order(op)


class _Widths(ir.Rewriter):
    def map(self, op: ir.Map) -> list[ir.Value]:
        width = ir.reductions.width_for(op.most) if _lacks_width(op) else op.width
        return super().map(dataclasses.replace(op, width=width))


def fuse(program: ir.Program) -> ir.Program:
    """Fuses multiplies with adds."""
    return _Fuse(program).run(program)


def _carried(body: ir.Block) -> list[ir.Value]:
    """What an iteration may take from the one before: its carries, and loads from arrays that it writes."""
    written = {buffer for op in body.ops for buffer in op.writes}
    loads = (op for op in body.ops if isinstance(op, ir.Load))
    return [*body.params[1:], *(op.result for op in loads if op.buffer in written)]


class _Fuse(ir.Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__()
        self.counts = ir.use_counts(program.body)
        # How many ops lie between the last iteration and each value that depends on it.
        self.lateness: dict[ir.Value, int] = {}
        for op in program.body.walk():
            if isinstance(op, ir.Loop):
                self.lateness.update(dict.fromkeys(_carried(op.body), 1))
            elif latest := max((self.lateness.get(arg, 0) for arg in op.operands), default=0):
                self.lateness.update(dict.fromkeys(op.results, latest + 1))

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not (
            isinstance(op, ir.Apply) and op.kind in ("add", "sub") and op.result.dtype in (FLOAT32, FLOAT64)
        ):
            return super().rewrite(op)
        products = [side for side, x in enumerate(op.args) if x.made_by("mul") and self.counts[x] == 1]
        if not products:
            return super().rewrite(op)
        # Of two products, fusing the one that is ready later shortens the chain between iterations.
        side = max(products, key=lambda side: self.lateness.get(op.args[side], 0))
        product = op.args[side].made_by("mul")
        assert product is not None
        x, y, rest = self.values([*product.args, op.args[1 - side]])
        if op.kind == "sub":
            y, rest = (self.b.op("neg", y), rest) if side else (y, self.b.op("neg", rest))
        return [self.b.op("fma", x, y, rest)]
