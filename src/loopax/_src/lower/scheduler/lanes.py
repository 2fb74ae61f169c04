"""Chooses the axis of a launch that SIMD lanes run along, and how many there are."""

import math
from collections.abc import Callable, Sequence

from loopax._src import ir
from loopax._src.ir import Spread
from loopax._src.lower.analysis import costs

MOST_GROUP_BYTES = 2**26
"""Of the local arrays of a group of lanes."""

_MOST_LANES = 32
_CACHED_BYTES = 2**14  # of local arrays, that leave room in the first cache for twice as many
_SHORT_AXIS = 128


def axes_to_try(layouts: Sequence[ir.Layout], sizes: Sequence[int], enough: int) -> list[int]:
    """First an axis that can fill `enough` lanes, and along which the most arrays are contiguous or shared.

    If that is short, its last group wastes many lanes, so a much longer axis is worth a try too.
    """

    def merit(axis: int) -> tuple[int, int, int]:
        strided = sum(layout.dims[axis] is not None and not layout.is_innermost(axis) for layout in layouts)
        return min(sizes[axis], enough), -strided, axis

    if not sizes:
        return []
    first, longest = max(range(len(sizes)), key=merit), sizes.index(max(sizes))
    return [first, longest] if sizes[first] < _SHORT_AXIS and sizes[longest] > 4 * sizes[first] else [first]


def usual(block: ir.Block, items: float, vector_bits: int) -> int:
    """Two registers of lanes hide the latency of one, if there are so many items."""
    lanes = 2 * vector_bits // costs.working_bits(block)
    while lanes > 4 and lanes >= 2 * items:
        lanes //= 2
    return lanes


def mask_bits(block: ir.Block, vector_bits: int) -> int:
    return 1 if vector_bits >= 512 else costs.working_bits(block)


def gains_from_doubling(block: ir.Block, model: costs.Model, items: float) -> bool:
    """Four registers help a long chain of arithmetic. A tight loop that lanes leave would spill its masks."""
    ops = list(block.walk())

    def is_tight(loop: ir.Repeat) -> bool:
        gathers = any(map(model.scatters, loop.body.find(ir.Load)))
        return not gathers and sum(model.op(op) for op in loop.inner() if not op.regions) < 30

    return (
        model.lanes < _MOST_LANES
        and items >= 64 * model.lanes
        and len(ops) < 400
        and costs.local_bytes(block) * model.lanes <= _CACHED_BYTES
        and not block.has(ir.Push)
        and model.block(block) - sum(map(model.op, block.find(ir.Transfer))) > 60
        and not any(is_tight(loop) for loop in block.find(ir.Repeat) if model.stretch(loop) > 1)
    )


class LaunchModel(costs.Model):
    def __init__(self, plan: ir.Schedule) -> None:
        super().__init__(plan.lanes, plan.spreads)
        self.plan = plan

    def scatters(self, op: ir.Access) -> bool:
        plan = self.plan
        layout, spread = plan.layouts.get(op.buffer), plan.spread(op.index)
        if layout is None or plan.axis is None or plan.lanes == 1:
            return spread != Spread.UNIFORM
        if layout.dims[plan.axis] is None:
            return spread == Spread.VARYING
        return spread != Spread.UNIFORM or not layout.is_innermost(plan.axis)


def best(
    program: ir.Program,
    place: Callable[[int, int], ir.Schedule],
    axes: Sequence[int],
    sizes: Sequence[int],
    vector_bits: int,
    cycles_alone: float,
) -> ir.Schedule | None:
    """The fastest of the schedules that `place` makes for an axis and a number of lanes.

    There is none if an item is faster alone: where loads scatter and trips differ, or its maps fill lanes.
    """
    nbytes, items = costs.local_bytes(program.body), math.prod(sizes)
    found, least = None, cycles_alone * items / costs.CORES
    for axis in axes:
        lanes = usual(program.body, sizes[axis], vector_bits)
        if sizes[axis] <= 2 or nbytes * lanes > MOST_GROUP_BYTES:
            continue
        plan = place(axis, lanes)
        groups = items // sizes[axis] * math.ceil(sizes[axis] / lanes)
        sharers = min(groups, costs.CORES) if cycles_alone * items > costs.FORK_CYCLES else costs.CORES
        cycles = (
            plan.cycles * costs.cache_penalty(costs.local_bytes(plan.program.body) * lanes) * groups / sharers
        )
        if cycles <= least:
            found, least = plan, cycles
    if found is None or found.axis is None:
        return None
    doubles = gains_from_doubling(found.program.body, LaunchModel(found), sizes[found.axis])
    return place(found.axis, 2 * found.lanes) if doubles else found
