"""A second body for the groups of lanes that lie away from both ends of their row.

Every lane of such a group has an item, so it needs no mask. Along a grid's axis, tests for the boundary,
clamps and periodic wraps fold away too, as they do when a stencil's edges are written apart by hand.
"""

import dataclasses
from collections.abc import Callable

from loopax._src import ir
from loopax._src.lower.analysis import costs
from loopax._src.lower.passes.ranges import remove_checks
from loopax._src.lower.transform.edges import REACH

_MOST_OPS = 600  # the second body takes as long to compile as the first
_MOST_LOCAL_BYTES = 2**14  # its locals are on the stack
_MASK_CYCLES = 16  # what a group pays for not knowing that it is full; each row that it copies adds more
_LEAST_GAIN = 0.2


def with_interior(
    plan: ir.Schedule, items: int, analyse: Callable[[ir.Schedule], ir.Schedule]
) -> ir.Schedule:
    """A row has `items` items. `analyse` fills in the spreads and the cost of a schedule."""
    program, index = plan.program, plan.lane_index
    before, after = (0, 0) if index is None else (-(-REACH // plan.lanes) * plan.lanes, REACH)
    stop = (items - after) // plan.lanes * plan.lanes
    ops = list(program.body.walk())
    overhead = _MASK_CYCLES + plan.lanes * sum(isinstance(op, ir.Transfer) for op in ops)
    if (
        stop - before < 2 * plan.lanes
        or plan.tape is not None
        or len(ops) > _MOST_OPS
        or costs.local_bytes(program.body) * plan.lanes > _MOST_LOCAL_BYTES
        or (index is None and overhead < _LEAST_GAIN * plan.cycles)
    ):
        return plan
    given = {} if index is None else {index: (before, stop - 1)}
    inner = analyse(dataclasses.replace(plan, program=ir.prune(remove_checks(program, given))))
    restarts = plan.flags and inner.program.body.has(ir.Check)
    if restarts or overhead + plan.cycles - inner.cycles < _LEAST_GAIN * plan.cycles:
        return plan
    interior = ir.Interior(inner.program.body, before, after)
    return dataclasses.replace(plan, interior=interior, spreads=plan.spreads | inner.spreads)
