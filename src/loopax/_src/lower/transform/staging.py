"""Rows that the lanes of a map each own. Reached in place, every element would be a gather or a scatter.

Such a row is staged: moved to or from a local, whose lanes are interleaved, in transposed tiles.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.ir import affine
from loopax._src.ir.footprint import Counts, Footprint, Row, row_of
from loopax._src.lower.analysis import costs
from loopax._src.lower.passes.stores import overwrites

MOST_STAGED_BYTES = 2**21
"""Of one array, for a whole group of lanes."""


class Stage(NamedTuple):
    buffer: ir.Value
    row: Row
    accesses: list[ir.Access]
    inward: bool
    outward: bool

    def cycles(self, lanes: int) -> float:
        return (self.inward + self.outward) * costs.transfer_cycles(self.row.size, lanes)


def plan(op: ir.Map, lanes: int, counts: Counts, strided: Container[ir.Value]) -> list[Stage]:
    """The rows worth staging. `counts` bounds counters, and `strided` buffers are not in one piece."""
    footprint = Footprint(op, counts)
    inside = footprint.inside
    groups: defaultdict[ir.Value, dict[ir.Access, float]] = defaultdict(dict)
    for access, weight in costs.weighted(op.body):
        if (
            isinstance(access, ir.Load | ir.Store)
            and access.buffer not in inside
            and access.buffer not in strided
        ):
            groups[access.buffer][access] = weight
    stages = []
    for buffer, weights in groups.items():
        is_written = any(isinstance(access, ir.Store) for access in weights)
        accesses = [x for x in weights if is_written or ir.linear_form(x.index)[op.counter] > 1]
        row = row_of((x.index for x in accesses), op.counter, inside, counts)
        if row is None or row.stride < 2 or row.size < 2 or (is_written and not row.is_private):
            continue
        pays = sum(weights[x] for x in accesses) >= row.size / 2
        if (
            pays
            and row.size * buffer.dtype.itemsize * lanes <= MOST_STAGED_BYTES
            and (_always_run(op.body).issuperset(accesses) or footprint.holds(row, buffer))
        ):
            stages.append(Stage(buffer, row, accesses, not overwrites(op.body, buffer, row.size), is_written))
    return stages


def _always_run(body: ir.Block) -> set[ir.Op]:
    """The ops that run in full in every iteration, so that all that they reach exists."""
    found: set[ir.Op] = set()
    for op in () if body.has(ir.Check) else body.ops:
        is_fixed = isinstance(op, ir.Repeat) and op.is_counted and op.static_count
        found |= _always_run(op.regions[0]) if is_fixed else {op}
    return found


class Staging:
    """Rewrites the accesses of one map's body, from its own making until `leave`."""

    def __init__(self, rewriter: ir.Rewriter, op: ir.Map, stages: Sequence[Stage], first: ir.Value) -> None:
        """The map that is being written starts at iteration `first` of `op`."""
        self.first = first
        self.rewriter, self.b, self.counter = rewriter, rewriter.b, op.counter
        self.locals = {stage.buffer: self.b.alloc(stage.buffer.dtype, stage.row.size) for stage in stages}
        self.stages = {access: stage for stage in stages for access in stage.accesses}
        self._outward = [stage for stage in stages if stage.outward]
        for stage in stages:
            if stage.inward:
                self._transfer(stage, inward=True)

    def leave(self) -> None:
        for stage in self._outward:
            self._transfer(stage, inward=False)

    def _transfer(self, stage: Stage, inward: bool) -> None:
        buffer, row = self.rewriter[stage.buffer], stage.row
        terms = [
            *((x and self.rewriter[x], n) for x, n in row.base),
            (None, row.start),
            (self.first, row.stride),
        ]
        start = affine.evaluate(self.b, terms, buffer.buffer.index_type)
        self.b.emit(ir.Transfer(self.locals[stage.buffer], buffer, start, inward, stage.row.stride))

    def place(self, access: ir.Access) -> tuple[ir.Value, ir.Value]:
        """The local and the index in it that stand for those of `access`."""
        stage = self.stages[access]
        return self.locals[stage.buffer], stage.row.offset(self.rewriter, access.index, self.counter)
