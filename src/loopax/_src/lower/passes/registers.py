"""Turns small local arrays into scalars: first unrolls the loops that index them, then promotes them."""

from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import limits

_LARGEST_PROMOTED = 4 * limits.SMALL
_UNROLL_BUDGET = 2000  # ops added to one program
_LONG_LOOP = 100  # ops that scheduling may add to one, for its lanes, its blocks and its versions

Cell = tuple[ir.Value, int]


def _accesses(block: ir.Block) -> list[ir.Access]:
    """The loads and stores of local arrays that are small enough to promote."""
    return [
        op
        for op in block.walk()
        if isinstance(op, ir.Load | ir.Store)
        and op.buffer.buffer.kind == "local"
        and op.buffer.buffer.size <= _LARGEST_PROMOTED
    ]


def unroll(program: ir.Program) -> ir.Program:
    if all(isinstance(op.index, ir.Const) for op in _accesses(program.body)):
        return program
    return _Unroll(program).run(program)


class _Unroll(ir.Rewriter):
    def __init__(self, program: ir.Program) -> None:
        super().__init__()
        self.budget = _UNROLL_BUDGET
        # An array stays in memory, whatever is unrolled, if data or a long loop decides an index into it.
        graph, sources = ir.Graph(), [*program.indices]
        for op in program.body.walk():
            if isinstance(op, ir.Apply):
                graph.link(op.args, op.results)
            else:
                sources += op.results
            if isinstance(op, ir.Repeat):
                graph.link([op.count], [op.counter])
                is_short = op.is_counted and (op.most or 0) <= limits.SMALL
                sources += op.body.params[1:] if is_short else op.body.params
        unknown, accesses = graph.reach(sources), _accesses(program.body)
        self.hopeless = {op.buffer for op in accesses if op.index in unknown}

    def _pays(self, op: ir.Repeat) -> bool:
        count = self[op.count]
        is_forward = op.is_counted and not (isinstance(op, ir.Loop) and op.reverse)
        if not is_forward or not isinstance(count, ir.Const) or count.value > limits.SMALL:
            return False
        if ir.is_checkpoint(op):
            return False
        if isinstance(op, ir.Map) and _has_ties(op) and any(map(_has_ties, op.body.find(ir.Map))):
            return False  # only as a nest do they share a tie evenly
        sizes = (_LONG_LOOP if isinstance(x, ir.Repeat) and _is_long(x) else 1 for x in op.inner())
        growth = (count.value - 1) * sum(sizes)
        helps = any(
            a.buffer not in self.hopeless and not isinstance(a.index, ir.Const) for a in _accesses(op.body)
        )
        if not helps or growth > self.budget:
            return False
        self.budget -= max(growth, 0)
        return True

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.Repeat) or not self._pays(op):
            return super().rewrite(op)
        count, inits = self[op.count], self.values(op.inits)
        assert isinstance(count, ir.Const)
        counters = [ir.Const(count.dtype, i) for i in range(count.value)]
        if isinstance(op, ir.Map) and _has_ties(op):
            return self._over_terms(op, inits, [self.block(op.body, i) for i in counters])
        return ir.expand.unrolled(self, op, counters)

    def _over_terms(self, op: ir.Map, inits: list[ir.Value], rows: list[list[ir.Value]]) -> list[ir.Value]:
        """The map, over terms that are computed already. A chain of ops would share a tie unevenly."""
        b = self.b
        columns = [b.alloc(term.dtype, len(rows)) for term in rows[0]]
        for i, terms in enumerate(rows):
            for column, term in zip(columns, terms, strict=True):
                b.store(column, i, term)
        reductions = list(zip(op.kinds, inits, strict=True))
        return b.map(
            self[op.count], lambda i: [b.load(x, i) for x in columns], reductions, **ir.fields_of(op)
        )


def _is_long(op: ir.Repeat) -> bool:
    return op.most is None or op.most > limits.SMALL


def _has_ties(op: ir.Map) -> bool:
    return any(ir.reductions.has_ties(r.kind, r.init.dtype) for r in op.reductions)


def promote(program: ir.Program) -> ir.Program:
    """Replaces the small locals that only constants index."""
    accesses = _accesses(program.body)
    buffers = {op.buffer for op in accesses}
    buffers -= {op.buffer for op in accesses if not isinstance(op.index, ir.Const)}
    for op in program.body.walk() if buffers else ():
        if isinstance(op, ir.Map):  # what its iterations add to becomes a sum, but a store has no such form
            own = {alloc.buffer for alloc in op.body.find(ir.Alloc)}
            inner = [x for x in _accesses(op.body) if x.buffer not in own]
            written = {x.buffer for x in inner if isinstance(x, ir.Store)}
            is_summable = op.width != 1 or not ir.reductions.has_order(op)
            buffers -= written & {x.buffer for x in inner if not (is_summable and _adds(x))}
        elif not isinstance(op, ir.Load | ir.Store):
            buffers.difference_update(op.operands)
    return _Promote(buffers).run(program) if buffers else program


def _adds(op: ir.Access) -> bool:
    return isinstance(op, ir.Store) and op.combine == "add"


class _Promote(ir.Rewriter):
    def __init__(self, buffers: set[ir.Value]) -> None:
        super().__init__()
        self.buffers = buffers
        self.cells: dict[Cell, ir.Value] = {}

    def _cell(self, op: ir.Op) -> Cell | None:
        if (
            isinstance(op, ir.Load | ir.Store)
            and op.buffer in self.buffers
            and isinstance(op.index, ir.Const)
        ):
            return op.buffer, op.index.value
        return None

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Alloc) and (buffer := op.buffer) in self.buffers:
            for i in range(buffer.buffer.size):
                self.cells[buffer, i] = ir.Const(buffer.dtype, 0) if op.zeroed else ir.Undef(buffer.dtype)
            return []
        if isinstance(op, ir.If | ir.Loop | ir.Map) and (cells := self._written(op)):
            results = self._control(op, cells)
            self.cells.update(zip(cells, results[len(op.results) :], strict=True))
            return results[: len(op.results)]
        cell = self._cell(op)
        if cell is None:
            return super().rewrite(op)
        if not isinstance(op, ir.Store):
            return [self.cells.get(cell) or ir.Undef(cell[0].dtype)]  # past the end only after a failed check
        if cell in self.cells:
            value = self[op.value]
            self.cells[cell] = self.b.op(op.combine, self.cells[cell], value) if op.combine else value
        return []

    def _written(self, op: ir.Op) -> list[Cell]:
        """The cells from outside `op` that it changes."""
        inner = list(op.inner())
        own = {made.buffer for made in inner if isinstance(made, ir.Alloc)}
        written = (self._cell(store) for store in inner if isinstance(store, ir.Store))
        return list(
            dict.fromkeys(cell for cell in written if cell and cell in self.cells and cell[0] not in own)
        )

    def _control(self, op: ir.If | ir.Loop | ir.Map, cells: list[Cell]) -> Sequence[ir.Value]:
        """The results of `op`, and then the values of `cells` after it."""
        b, before = self.b, [self.cells[cell] for cell in cells]

        def region(block: ir.Block, start: Sequence[ir.Value], *params: ir.Value) -> list[ir.Value]:
            self.cells.update(zip(cells, start, strict=True))
            return [*self.block(block, *params), *(self.cells[cell] for cell in cells)]

        if isinstance(op, ir.If):
            return b.if_(
                self[op.condition], lambda: region(op.then, before), lambda: region(op.other, before)
            )
        count, inits, fields = self[op.count], [*self.values(op.inits), *before], ir.fields_of(op)
        if isinstance(op, ir.Loop):
            return b.loop(
                count,
                self[op.go],
                inits,
                lambda i, xs: region(op.body, xs[len(op.inits) :], i, *xs),
                **fields,
            )
        zeros = [ir.Const(x.dtype, 0) for x in before]
        reductions = list(zip([*op.kinds, *["add"] * len(cells)], inits, strict=True))
        return b.map(count, lambda i: region(op.body, zeros, i), reductions, **fields)
