"""Writes out the loops of a few turns that other loops repeat, such as those over three coordinates."""

from loopax._src import ir

_MOST_TURNS, _MOST_OPS = 8, 256
_BUDGET = 1500  # ops added to one program


def unroll_short(program: ir.Program) -> ir.Program:
    """Lanes are left alone: beside a group's work, its loops cost little."""
    sizes: dict[ir.Op, int] = {}
    budget = _BUDGET

    def visit(block: ir.Block, is_repeated: bool) -> int | None:
        """The ops of `block` once its chosen loops are written out, if that leaves it no loop."""
        nonlocal budget
        total: int | None = 0
        for op in block.ops:
            if isinstance(op, ir.Map) and op.spreading and op.spreading.lanes > 1:
                total = None
                continue
            inner = [visit(region, is_repeated or isinstance(op, ir.Repeat)) for region in op.regions]
            size = None if None in inner or isinstance(op, ir.Alloc) else 1 + sum(filter(None, inner))
            if isinstance(op, ir.Repeat):
                turns = op.static_count or 0
                is_plain = isinstance(op, ir.Loop) and op.is_counted and not op.reverse and is_repeated
                if size and is_plain and 0 < turns <= _MOST_TURNS and turns * size <= min(_MOST_OPS, budget):
                    sizes[op] = size = turns * size
                    budget -= size
                else:
                    size = None
            total = None if total is None or size is None else total + size
        return total

    visit(program.body, False)
    return _Unroll(set(sizes)).run(program) if sizes else program


class _Unroll(ir.Rewriter):
    def __init__(self, chosen: set[ir.Op]) -> None:
        super().__init__()
        self.chosen = chosen

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op not in self.chosen:
            return super().loop(op)
        return ir.expand.unrolled(
            self, op, [ir.Const(op.count.dtype, i) for i in range(op.static_count or 0)]
        )
