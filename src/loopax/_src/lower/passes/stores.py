"""Buffers that loops fill once, element by element. They need no zeroing, and no copy on the way out."""

from collections import defaultdict
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.ir.footprint import Counts, Reach, reach

_MOST_LOCALS = 64  # each takes a walk through the program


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
    """Leaves unzeroed an output that starts with one addition to each element, and such locals too."""
    program, rewriter = skip_zeroing_locals(program), _Forward()
    outputs = (x for x in program.params if x.buffer.kind == "out")
    rewriter.first = set(filter(None, (_first_addition(program.body, x) for x in outputs)))
    return rewriter.run(program) if rewriter.first else program


def skip_zeroing_locals(program: ir.Program) -> ir.Program:
    """Leaves unzeroed a local that is overwritten, or that starts with one addition to each element."""
    zeroed = [op for op in program.body.find(ir.Alloc) if op.zeroed and op.buffer.buffer.size > limits.SMALL]
    homes, rewriter = ir.homes(program.body) if zeroed else {}, _Forward()
    for op in zeroed[:_MOST_LOCALS]:
        if overwrites(homes[op], op.buffer, op.buffer.buffer.size):
            rewriter.unzeroed.add(op)
        elif store := _first_addition(homes[op], op.buffer):
            rewriter.unzeroed.add(op)
            rewriter.first.add(store)
    return rewriter.run(program) if rewriter.unzeroed else program


def _first_addition(block: ir.Block, buffer: ir.Value) -> ir.Store | None:
    """The store that adds once to each element of `buffer`, if nothing in `block` uses it before."""
    for op in block.ops:
        if uses := [inner for inner in (op, *op.inner()) if buffer in inner.operands]:
            nests = _writes(ir.Block((), (op,), ()))[buffer] if len(uses) == 1 else ()
            return next((x for x, loops in nests if x.combine == "add" and _fills(x, loops)), None)
    return None


def overwrites(block: ir.Block, buffer: ir.Value, size: int) -> bool:
    """Whether `block` surely stores to `size` neighbouring elements of `buffer`, before it reads any."""
    runs: list[Reach] = []
    for op in block.ops:
        uses = [inner for inner in (op, *op.inner()) if buffer in inner.operands]
        if any(not isinstance(use, ir.Store) or use.combine for use in uses):
            if not runs and isinstance(op, ir.Copy) and op.target is buffer:
                return True
            break
        nests = _writes(ir.Block((), (op,), ()))[buffer] if uses else ()
        runs += filter(None, (_run_of(*nest) for nest in nests))
    if len({run.base for run in runs}) != 1:
        return False
    runs.sort(key=lambda run: run.low)
    end = runs[0].low
    for run in runs:
        end = max(end, run.high + 1) if run.low <= end else end
    return end - runs[0].low == size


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


def _run_of(store: ir.Store, loops: list[ir.Repeat]) -> Reach | None:
    """What the store covers, if that is a run of neighbouring elements, each once."""
    terms = ir.linear_form(store.index)
    counts: Counts = {loop.counter: loop.static_count or 0 for loop in loops}
    found = reach(terms, ir.homes(loops[0].body) if loops else (), counts)
    return found if found.is_dense and all(terms[x] or n == 1 for x, n in counts.items()) else None


def _fills(store: ir.Store, loops: list[ir.Repeat]) -> bool:
    run = _run_of(store, loops)
    return run is not None and not run.base and (run.low, run.high + 1) == (0, store.buffer.buffer.size)


class _Forward(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.dropped: set[ir.Op] = set()
        self.outputs: dict[ir.Value, ir.Value] = {}
        self.unzeroed: set[ir.Alloc] = set()
        self.first: set[ir.Store] = set()

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Store) and (output := self.outputs.get(op.buffer)):
            self.b.store(output, self[op.index], self.b.convert(self[op.value], output.dtype))
        elif isinstance(op, ir.Store) and op in self.first:
            x = self.b.op("add", self[op.value], 0) if op.buffer.buffer.kind == "local" else self[op.value]
            self.b.store(self[op.buffer], self[op.index], x)  # 0.0 + -0.0 is 0.0
        elif isinstance(op, ir.Alloc) and op in self.unzeroed:
            return [self.b.alloc(op.buffer.dtype, op.buffer.buffer.size)]
        elif op not in self.dropped:
            return super().rewrite(op)
        return []
