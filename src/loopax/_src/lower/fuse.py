"""Fuses multiplies with adds. It runs once, before differentiation, so every rerun rounds alike."""

from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base.dtypes import FLOAT32, FLOAT64


def fuse(program: ir.Program) -> ir.Program:
    return _Fuse(program).run(program)


def _carried(body: ir.Block) -> list[ir.Value]:
    """What an iteration may take from the one before: its carries, and loads from arrays that it writes."""
    written = {op.args[0] for op in body.ops if op.kind in ir.WRITES}
    return [
        *body.params[1:],
        *(op.results[0] for op in body.ops if op.kind == "load" and op.args[0] in written),
    ]


class _Fuse(ir.Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__()
        self.counts = ir.use_counts(program.body)
        # How many ops lie between the last iteration and each value that depends on it.
        self.lateness: dict[ir.Value, int] = {}
        for op in program.body.walk():
            if op.kind == "loop":
                self.lateness.update(dict.fromkeys(_carried(op.regions[0]), 1))
            elif latest := max((self.lateness.get(arg, 0) for arg in op.args), default=0):
                self.lateness.update(dict.fromkeys(op.results, latest + 1))

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if op.kind not in ("add", "sub") or op.results[0].dtype not in (FLOAT32, FLOAT64):
            return super().rewrite(op)
        products = [side for side, x in enumerate(op.args) if x.made_by("mul") and self.counts[x] == 1]
        if not products:
            return super().rewrite(op)
        # The one that is waited for.
        side = max(products, key=lambda side: self.lateness.get(op.args[side], 0))
        product = op.args[side].op
        assert product is not None
        x, y, rest = self.values([*product.args, op.args[1 - side]])
        if op.kind == "sub":
            y, rest = (self.b.op("neg", y), rest) if side else (y, self.b.op("neg", rest))
        return [self.b.op("fma", x, y, rest)]
