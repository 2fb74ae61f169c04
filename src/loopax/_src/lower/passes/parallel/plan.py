"""Decides whether one loop can be a map, and what that takes."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Container

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.lower.analysis import ownership, ragged
from loopax._src.lower.analysis.costs import weighted
from loopax._src.lower.analysis.dependence import Pair
from loopax._src.lower.analysis.guards import Guard
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.analysis.nest import Access
from loopax._src.lower.passes.parallel import carries, reasons, updates

_CYCLES_TO_KEEP_ORDER = 16  # of a term, beside which adding the terms in order is cheap
_MOST_TESTS = 8


@dataclasses.dataclass
class Plan:
    reductions: list[carries.Reduction] = dataclasses.field(default_factory=list)
    in_order: bool = False  # a float sum or product keeps Python's order
    unordered: set[ir.Value] = dataclasses.field(default_factory=set)  # totals that inner loops may reorder
    private: list[ir.Value] = dataclasses.field(default_factory=list)  # buffers
    scattered: dict[ir.Op, updates.Update] = dataclasses.field(default_factory=dict)  # by store
    guard: Guard = dataclasses.field(default_factory=list)
    rows: list[ragged.Rows] = dataclasses.field(default_factory=list)  # of the buffers where they are ragged
    untested: str = ""  # the reason, where the guard does not hold or the rows are not in order


class _Serial(Exception):
    """Its argument is the reason."""


def plan(ints: Integers, loop: ir.Loop, unordered: Container[ir.Value]) -> Plan | str:
    """The plan, or the reason that there is none. An outer `prange` reorders the `unordered` values."""
    if not loop.is_counted or loop.count == ir.FOREVER:
        return reasons.WHILE if loop.count == ir.FOREVER else reasons.EXIT
    if loop.body.has(ir.Print):
        return reasons.PRINTS
    for op in loop.body.find(ir.Grow):
        if not ints.nest.is_inside(op.buffer, loop):
            return reasons.grows(op)
    planner = _Planner(ints, loop, unordered)
    try:
        planner.plan_carries()
        planner.plan_memory()
    except _Serial as serial:
        return serial.args[0] if ints.budget.spend(0) else reasons.TOO_LARGE
    return planner.plan


class _Planner:
    def __init__(self, ints: Integers, loop: ir.Loop, unordered: Container[ir.Value]) -> None:
        self.ints, self.nest, self.loop, self.unordered = ints, ints.nest, loop, unordered
        self.is_prange = bool(loop.origin and loop.origin.is_prange)
        self.plan = Plan()

    def plan_carries(self) -> None:
        nest, loop, plan = self.nest, self.loop, self.plan
        chains = {carry: carries.chain_of(nest, loop, carry) for carry in loop.carries}
        self.ints.budget.spend(sum(len(chain.members) for chain in chains.values()))
        plan.reductions, left = carries.recognise(self.ints, loop, chains)
        for carry in left:
            raise _Serial(reasons.carried(nest, loop, carry, chains[carry].stray))
        for found in plan.reductions:
            if carries.has_order(found):
                self._plan_order(found.carries[0], chains[found.carries[0]])

    def _plan_order(self, carry: ir.Carry, chain: updates.Chain) -> None:
        if self.is_prange or carry.param in self.unordered:
            self.plan.unordered |= chain.members
            return
        # In order, the map adds one term for each iteration. So must the loop, in the total's own dtype.
        is_plain = all(
            x.dtype == carry.param.dtype and not isinstance(x.op, ir.Repeat) for x in chain.members
        )
        if len(chain.steps) > 1 or not is_plain or _cycles(self.loop.body) < _CYCLES_TO_KEEP_ORDER:
            raise _Serial(reasons.ordered_total(chain.steps[0]))
        self.plan.in_order = True

    def plan_memory(self) -> None:
        shared = defaultdict(list)
        for access in self.nest.accesses_in(self.loop):
            if not self.nest.is_inside(access.buffer, self.loop):
                shared[access.buffer].append(access)
        for buffer, accesses in shared.items():
            if any(access.writes for access in accesses):
                self._plan_buffer(buffer, accesses)

    def _plan_buffer(self, buffer: ir.Value, accesses: list[Access]) -> None:
        plan = self.plan
        guard, conflict, is_testable = self._conflicts(accesses)
        if conflict is None:
            return
        reason = reasons.conflict(*conflict)
        if (found := self._updates(accesses)) is not None:
            is_free = self.is_prange or buffer in self.unordered or buffer.buffer.kind == "out"
            if not ir.reductions.rounds(next(iter(found.values())).kind, buffer.dtype) or is_free:
                if not is_testable:
                    plan.scattered |= found
                    plan.unordered.add(buffer)
                    return
            else:
                reason = reasons.ordered_updates(conflict[0])
        if ownership.is_private(self.ints, self.loop, buffer):
            plan.private.append(buffer)
        elif is_testable:
            plan.guard += guard
            plan.untested = plan.untested or reason
        elif ragged.may_be_ragged(self.ints, self.loop) and (
            rows := ragged.Ragged(self.ints, self.loop).rows(accesses)
        ):
            plan.rows.append(rows)
            plan.untested = plan.untested or reason
        else:
            raise _Serial(reason)

    def _conflicts(self, accesses: list[Access]) -> tuple[Guard, tuple[Access, Access] | None, bool]:
        """A guard, a write that may meet another access, and whether the guard keeps all such apart."""
        distinct: dict[object, Access] = {}
        for access in sorted(accesses, key=lambda access: not access.writes):
            branches = tuple(step for step in access.path if isinstance(step.op, ir.If))
            distinct.setdefault((self.ints.exact(access.index), branches), access)
        guard: Guard = []
        conflict = None
        for write, other in itertools.combinations_with_replacement(distinct.values(), 2):
            if not write.writes:
                break
            if not self.ints.budget.spend(4):
                return guard, (write, other), False
            options = Pair(self.ints, self.loop, write, other).apart_if(self.is_prange)
            if [] in options or options in guard:
                continue
            if not options or len(guard) == _MOST_TESTS:
                return guard, (write, other), False
            guard.append(options)
            conflict = conflict or (write, other)
        return guard, conflict, True

    def _updates(self, accesses: list[Access]) -> dict[ir.Op, updates.Update] | None:
        """The stores, if every access is part of an update and all are of one kind."""
        found: dict[ir.Op, updates.Update] = {}
        load: ir.Load | None = None
        for op in (access.op for access in accesses):
            update = None
            if isinstance(op, ir.Load) and load is None:
                load = op
                continue
            if isinstance(op, ir.Store) and load:
                update = updates.update_of(self.nest, load, op)
            elif isinstance(op, ir.Store) and op.combine:
                update = updates.Update(None, op.combine)
            elif (
                isinstance(op, ir.Store) and isinstance(op.value, ir.Const) and op.value.dtype == dtypes.BOOL
            ):
                update = updates.Update(None, "or" if op.value.value else "and")
            if update is None:
                return None
            found[op], load = update, None
        return found if load is None and len({update.kind for update in found.values()}) == 1 else None


def _cycles(body: ir.Block) -> float:
    return sum(
        n * ir.ELEMENTWISE[op.kind].cost
        for op, n in weighted(body)
        if isinstance(op, ir.Apply) and dtypes.is_float(op.result.dtype)
    )
