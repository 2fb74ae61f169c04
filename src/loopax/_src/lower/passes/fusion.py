"""Joins neighbouring maps that pass rows to each other, and shrinks the arrays between them to one row.

The frontend fuses an expression into what reads it. What is left are stages that must each see a whole row,
as in a softmax. Joined, they meet each row while it is in the first cache, and threads fork once.
"""

from collections.abc import Iterable, Sequence

from loopax._src import ir
from loopax._src.ir import affine, reductions
from loopax._src.ir.footprint import Counts, Footprint, Row

_ROUNDS = 3  # each joins one more level of a nest
_MOST_OPS = 1000  # of a joined map


def fuse_maps(program: ir.Program) -> ir.Program:
    if not program.body.has(ir.Map):
        return program
    for _ in range(_ROUNDS):
        counts = affine.counts_of(program.body)
        blocks = (program.body, *(region for op in program.body.walk() for region in op.regions))
        chains = {chain[-1].op: [x.op for x in chain] for block in blocks for chain in _chains(block, counts)}
        if not chains:
            break
        program = _Fuse(chains).run(program)
    return _contract(program)


def _chains(block: ir.Block, counts: Counts) -> Iterable[list[Footprint[ir.Map]]]:
    """Runs of maps that can all move down to the last one, and become one with it."""
    chain: list[Footprint[ir.Map]] = []
    for op in block.ops if sum(isinstance(op, ir.Map) for op in block.ops) > 1 else ():
        results = {result for member in chain for result in member.op.results}
        if (ir.is_pure(op) or isinstance(op, ir.Alloc)) and results.isdisjoint(op.operands):
            continue
        new = Footprint(op, counts) if isinstance(op, ir.Map) else None
        new = None if new and new.collisions() else new
        if new and results.isdisjoint([*op.operands, *ir.free_values(new.op.body)]) and _joins(chain, new):
            chain.append(new)
            continue
        if len(chain) > 1:
            yield chain
        chain = [new] if new else []
    if len(chain) > 1:
        yield chain


def _joins(chain: Sequence[Footprint[ir.Map]], new: Footprint[ir.Map]) -> bool:
    ops = [member.op for member in (*chain, new)]
    widths = {op.width for op in ops if reductions.has_order(op)}
    if len({op.count for op in ops}) > 1 or len(widths) > 1 or 1 in widths:
        return False
    # With checks in two of them, a later iteration of the first must fail before any of the second.
    if sum(op.body.has(ir.Check) for op in ops) > 1 or sum(1 for op in ops for _ in op.inner()) > _MOST_OPS:
        return False
    if any(op.body.has(ir.Check) for op in ops[:-1]) and any(
        not x.is_counted for x in new.op.body.find(ir.Loop)
    ):
        return False  # Python would not reach a loop that may never end
    shared = [(old, buffer) for old in chain for buffer in old.users if buffer in new.users]
    return bool(shared) and all(
        _is_one_row(old.row(buffer), new.row(buffer))
        for old, buffer in shared
        if buffer in old.written or buffer in new.written
    )


def _is_one_row(x: Row | None, y: Row | None) -> bool:
    if x is None or y is None or (x.base, x.stride) != (y.base, y.stride):
        return False
    return max(x.start + x.size, y.start + y.size) - min(x.start, y.start) <= abs(x.stride)


class _Fuse(ir.Rewriter):
    def __init__(self, chains: dict[ir.Map, list[ir.Map]]) -> None:
        super().__init__()
        self.chains, self.moved = chains, {op for chain in chains.values() for op in chain[:-1]}

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op in self.moved:
            return []
        if op not in self.chains:
            return super().map(op)
        chain = self.chains[op]
        results = self.b.map(
            self[op.count],
            lambda i: [term for member in chain for term in self.block(member.body, i)],
            [(r.kind, self[r.init]) for member in chain for r in member.reductions],
            bound=op.bound,
            origin=ir.Origin.of_all(member.origin for member in chain),
            width=next((member.width for member in chain if reductions.has_order(member)), None),
        )
        self.bind((result for member in chain for result in member.results), results)
        return self.values(op.results)


def _contract(program: ir.Program) -> ir.Program:
    """A local that only one map uses, with a row for each iteration, becomes that row."""
    counts, uses, homes = affine.counts_of(program.body), ir.use_counts(program.body), ir.homes(program.body)
    rows: dict[ir.Value, tuple[ir.Map, Row]] = {}
    for op in program.body.find(ir.Map):
        footprint = Footprint(op, counts)
        for buffer in footprint.written:
            is_own = homes.get(buffer) is homes[op] and len(footprint.users[buffer]) == uses[buffer]
            if is_own and (row := footprint.row(buffer)) and row.is_private and row.size < buffer.buffer.size:
                rows[buffer] = (op, row)
    return _contract(ir.prune(_Contract(rows).run(program))) if rows else program


class _Contract(ir.Rewriter):
    def __init__(self, rows: dict[ir.Value, tuple[ir.Map, Row]]) -> None:
        super().__init__()
        self.rows = rows

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        for buffer, (op, row) in self.rows.items():
            if op.body is block:
                assert isinstance(buffer.op, ir.Alloc)
                self.env[buffer] = self.b.alloc(buffer.dtype, row.size, buffer.op.zeroed)
        return super().block(block, *params)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.Load | ir.Store) or op.buffer not in self.rows:
            return super().rewrite(op)
        owner, row = self.rows[op.buffer]
        return self.access(op, self[op.buffer], row.offset(self, op.index, owner.counter))
