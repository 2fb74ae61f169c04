"""Where a team's threads must wait for each other. See Note [Teams] in lower/gpu/teams.py.

A barrier goes before an op that writes what has been touched since the last one, or reads what has been
written. Locals that take turns in one slot of memory count as one.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from loopax._src import ir
from loopax._src.codegen.warps import WARP


class _Touched(NamedTuple):
    read: frozenset[Hashable] = frozenset()
    written: frozenset[Hashable] = frozenset()

    def union(self, other: "_Touched") -> "_Touched":
        return _Touched(self.read | other.read, self.written | other.written)

    def conflicts(self, later: "_Touched") -> bool:
        return bool(self.written & (later.read | later.written) or self.read & later.written)


def team_of(op: ir.Map) -> int:
    """The threads that run one iteration."""
    return WARP if op.body.has(ir.Map) else 1


def ends_with_barrier(op: ir.Map, team: int) -> bool:
    """A block's warps need one to tell each other of their results, or of a failure."""
    return team > WARP and (bool(op.kinds) or op.body.has(ir.Check))


class Barriers:
    """`places` has each buffer that threads share and write, with its memory."""

    def __init__(self, body: ir.Block, team: int, places: Mapping[ir.Value, Hashable]) -> None:
        self.places = places
        self.before: set[ir.Op] = set()
        self._block(body, team, _Touched())

    def _touched(self, op: ir.Op) -> _Touched:
        ops, places = (op, *op.inner()), self.places
        zeroed = (x.buffer for x in ops if isinstance(x, ir.Alloc) and x.zeroed)
        read, written = (y for x in ops for y in x.reads), (*zeroed, *(y for x in ops for y in x.writes))
        return _Touched(*(frozenset(places[x] for x in group if x in places) for group in (read, written)))

    def _block(self, block: ir.Block, team: int, pending: _Touched) -> _Touched:
        for op in block.ops:
            if isinstance(op, ir.If) and (op.then.has(ir.Map) or op.other.has(ir.Map)):
                pending = self._block(op.then, team, pending).union(self._block(op.other, team, pending))
            elif isinstance(op, ir.Loop) and op.body.has(ir.Map):
                while (grown := pending.union(self._block(op.body, team, pending))) != pending:
                    pending = grown
            elif not isinstance(op, ir.Apply):
                pending = self._whole(op, team, pending)
        return pending

    def _whole(self, op: ir.Op, team: int, pending: _Touched) -> _Touched:
        touched = self._touched(op)
        if pending.conflicts(touched):
            self.before.add(op)
        if isinstance(op, ir.Map) and team_of(op) > 1:  # each of its iterations ends with a barrier
            self._block(op.body, WARP, _Touched())
        if isinstance(op, ir.Map) and ends_with_barrier(op, team):
            return _Touched()
        return touched if op in self.before else pending.union(touched)
