"""Buffers that loops fill once, element by element. They need no zeroing, and no copy on the way out."""

from collections import defaultdict
from collections.abc import Sequence

from loopax._src import ir


def forward_stores(program: ir.Program) -> ir.Program:
    copies = [
        op
        for op in program.body.ops
        if isinstance(op, ir.Copy) and op.is_whole and op.target.buffer.kind == "out"
    ]
    if not copies:
        return program
    counts, nests = ir.use_counts(program.body), _writes(program.body)
    rewriter = _Forward()
    for op in copies:
        local = op.source
        if (
            local.buffer.kind == "local"
            and counts[local] == 2
            and any(not store.combine and _fills(store, loops) for store, loops in nests[local])
        ):
            rewriter.dropped.add(op)
            rewriter.outputs[local] = op.target
    return rewriter.run(program) if rewriter.outputs else program


def skip_zeroing(program: ir.Program) -> ir.Program:
    """Stores to an output whose every element is added to just once, as in many gradients."""
    counts, nests = ir.use_counts(program.body), _writes(program.body)
    rewriter = _Forward()
    for output in program.params:
        if counts[output] == 1 and any(op.combine and _fills(op, loops) for op, loops in nests[output]):
            rewriter.outputs[output] = output
    return rewriter.run(program) if rewriter.outputs else program


def _writes(body: ir.Block) -> defaultdict[ir.Value, list[tuple[ir.Store, list[ir.Repeat]]]]:
    """For each buffer, the writes that only loops of a fixed count enclose, with those loops."""
    found = defaultdict(list)
    pending: list[tuple[ir.Block, list[ir.Repeat]]] = [(body, [])]
    while pending:
        block, loops = pending.pop()
        for op in block.ops:
            if isinstance(op, ir.Store):
                found[op.buffer].append((op, loops))
            elif isinstance(op, ir.Repeat) and op.is_counted and op.static_count:
                pending.append((op.body, [*loops, op]))
    return found


def _fills(store: ir.Store, loops: list[ir.Repeat]) -> bool:
    """Whether the index counts through the whole buffer, as the digits of a number do."""
    terms = ir.linear_form(store.index)
    digits = [(terms.pop(loop.counter, 0), loop.static_count or 0) for loop in loops]
    lowest, span = terms.pop(None, 0), 1
    for step, count in sorted(digits, key=lambda digit: abs(digit[0])):
        if abs(step) != span and count > 1:
            return False
        lowest, span = lowest + min(step, 0) * (count - 1), span * count
    return not any(terms.values()) and lowest == 0 and span == store.buffer.buffer.size


class _Forward(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.dropped: set[ir.Op] = set()
        self.outputs: dict[ir.Value, ir.Value] = {}

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Store) and (output := self.outputs.get(op.buffer)):
            self.b.store(output, self[op.index], self.b.convert(self[op.value], output.dtype))
        elif op not in self.dropped:
            return super().rewrite(op)
        return []
