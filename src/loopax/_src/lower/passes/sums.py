"""A summed result that starts as zeros and only receives `+=` or `-=` is summed straight into the output."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from loopax._src import ir
from loopax._src.lower.passes.parallel.updates import keeps_sums


def forward_sums(program: ir.Program, summed: Collection[ir.Value]) -> ir.Program:
    copies = [op for op in program.body.ops if isinstance(op, ir.Copy) and op.target in summed]
    if not copies:
        return program
    analysis = _Accumulators(program)
    rewriter = _Forward()
    for op in copies:
        same_sums = keeps_sums(op.source.dtype, op.target.dtype)
        updates = analysis.updates(op.source, program.body, op) if same_sums else None
        if updates is not None:
            rewriter.dropped.add(op)
            rewriter.updates.update({store: (op, *update) for store, update in updates.items()})
    return ir.prune(rewriter.run(program))


Updates = dict[ir.Op, tuple[ir.Value, bool]]
"""For each store that adds to an element: what it adds, and whether negated."""


def _untangled(accesses: list[ir.Op]) -> list[ir.Op]:
    """A complex update loads both parts before it stores either. This pairs each load with its store."""
    for k in range(len(accesses) - 3):
        match accesses[k : k + 4]:
            case [ir.Load(index=first), ir.Load(index=second), ir.Store(), ir.Store()]:
                gap = ir.linear_form(second)
                gap.subtract(ir.linear_form(first))
                if gap.pop(None, 0) == 1 and not any(gap.values()):
                    accesses[k + 1], accesses[k + 2] = accesses[k + 2], accesses[k + 1]
    return accesses


class _Accumulators:
    def __init__(self, program: ir.Program) -> None:
        self.counts, self.homes = ir.use_counts(program.body), ir.homes(program.body)
        self.users: defaultdict[ir.Value, list[ir.Op]] = defaultdict(list)
        for op in program.body.walk():
            for buffer in (*op.reads, *op.writes):
                self.users[buffer].append(op)

    def updates(self, ref: ir.Value, block: ir.Block, reader: ir.Op | None = None) -> Updates | None:
        """All the updates of `ref`, if its one other use is at the end of `block`, and it starts as zeros."""
        if isinstance(ref, ir.Undef):
            return {}
        accesses = _untangled([op for op in self.users[ref] if op is not reader])
        if ref.op is None or self.counts[ref] != len(accesses) + 1 or len(accesses) % 2:
            return None
        found: Updates = {}
        for load, store in zip(accesses[::2], accesses[1::2], strict=True):
            if (update := self._update(load, store)) is None:
                return None
            found[store] = update
        if isinstance(ref.op, ir.If):
            for region in ref.op.regions:
                if (inner := self.updates(region.yields[ref.op.results.index(ref)], region)) is None:
                    return None
                found |= inner
        elif not (isinstance(ref.op, ir.Alloc) and ref.op.zeroed):
            return None
        # From another block, it might be updated and then not be the result.
        return found if not found or self.homes[ref] is block else None

    def _update(self, load: ir.Op, store: ir.Op) -> tuple[ir.Value, bool] | None:
        if not (isinstance(load, ir.Load) and isinstance(store, ir.Store) and load.index == store.index):
            return None
        total = self._sole(store.value).made_by("add", "sub")
        if total is None or self.homes[load] is not self.homes[store] or self.counts[total.result] != 1:
            return None
        x, y = total.args
        if x.dtype.itemsize < load.buffer.dtype.itemsize or not keeps_sums(x.dtype, load.buffer.dtype):
            return None
        for old, term in ((x, y), (y, x))[: 2 if total.kind == "add" else 1]:
            if self._sole(old) is load.result and self.counts[load.result] == 1:
                return term, total.kind == "sub"
        return None

    def _sole(self, x: ir.Value) -> ir.Value:
        """Looks through a conversion that only one op uses."""
        op = x.made_by("convert")
        return op.args[0] if op and self.counts[x] == 1 else x


class _Forward(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.dropped: set[ir.Op] = set()
        self.updates: dict[ir.Op, tuple[ir.Copy, ir.Value, bool]] = {}

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Store) and op in self.updates:
            b, (copy, term, negated) = self.b, self.updates[op]
            term = b.convert(self[term], copy.target.dtype)
            term = b.op("neg", term) if negated else term
            index = b.op("sub", self[op.index], copy.start)
            is_kept = ir.TRUE if copy.is_whole else b.op("below", index, copy.target.buffer.size)
            b.if_(is_kept, lambda: b.accumulate(copy.target, index, term), list)
        elif op not in self.dropped:
            return super().rewrite(op)
        return []
