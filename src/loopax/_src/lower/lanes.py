"""Chooses the axis that SIMD lanes run along, and how many there are, by a rough model of cost."""

from collections.abc import Callable, Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir import Spread
from loopax._src.lower.trips import weighted

_MOST_LANES = 32
_MOST_GROUP_BYTES = 2**26  # of local arrays
_CACHED_BYTES = 2**14  # of local arrays, that leave room in the first cache for twice as many


def choose_axis(layouts: Sequence[ir.Layout], sizes: Sequence[int], enough: int) -> int | None:
    """An axis that can fill `enough` lanes, and along which the most arrays are contiguous or shared."""

    def merit(axis: int) -> tuple[int, int, int]:
        strided = sum(layout.dims[axis] is not None and not layout.is_innermost(axis) for layout in layouts)
        return min(sizes[axis], enough), -strided, axis

    return max(range(len(sizes)), key=merit, default=None)


def working_bits(program: ir.Program) -> int:
    """The width of the float type that does most of the work."""
    work = {32: 0.0, 64: 0.0}
    for op, weight in weighted(program.body):
        if isinstance(op, ir.Apply) and dtypes.is_float(op.args[-1].dtype):
            work[max(32, 8 * op.args[-1].dtype.itemsize)] += weight
    return max(work, key=work.__getitem__)


def local_bytes(program: ir.Program) -> int:
    return sum(op.buffer.buffer.nbytes for op in program.body.find(ir.Alloc))


def best(
    program: ir.Program, place: Callable[[int], ir.Schedule], items: int, vector_bits: int
) -> ir.Schedule:
    """The schedule, of those that `place` makes for a number of lanes, that should be fastest.

    Two registers of lanes hide the latency of one. One lane wins where loads scatter and trips differ.
    """
    lanes = 2 * vector_bits // working_bits(program)
    while lanes > 4 and lanes >= 2 * items:
        lanes //= 2
    single = place(1)
    if items <= 2 or local_bytes(program) * lanes > _MOST_GROUP_BYTES:
        return single
    plan = place(lanes)
    if plan.cycles / min(lanes, items) > single.cycles:
        return single
    return place(2 * lanes) if items >= 64 * lanes and _gains_from_doubling(plan) else plan


def _gains_from_doubling(plan: ir.Schedule) -> bool:
    """Four registers help a long chain of arithmetic. A tight loop that lanes leave would spill its masks."""
    ops = list(plan.program.body.walk())
    bodies = [op.body for op in ops if isinstance(op, ir.Loop) and _stretch(plan, op) > 1]
    return (
        plan.lanes < _MOST_LANES
        and len(ops) < 400
        and local_bytes(plan.program) * plan.lanes <= _CACHED_BYTES
        and not plan.program.body.has(ir.Push)
        and plan.cycles - sum(_cost(plan, op) for op in ops if isinstance(op, ir.Transfer)) > 60
        and not any(_is_tight(plan, body) for body in bodies)
    )


def _is_tight(plan: ir.Schedule, body: ir.Block) -> bool:
    ops = list(body.walk())
    gathers = any(isinstance(op, ir.Load) and _scatters(plan, op.buffer, op.index) for op in ops)
    return not gathers and sum(_cost(plan, op) for op in ops) < 30


def cycles(plan: ir.Schedule) -> float:
    """What one group of lanes costs."""
    ops = weighted(plan.program.body, lambda loop: _stretch(plan, loop))
    return sum(_cost(plan, op) * weight for op, weight in ops)


def _stretch(plan: ir.Schedule, loop: ir.Repeat) -> float:
    """How much longer the slowest lane stays in a loop than the average one."""
    if loop.count in plan.spreads:
        return 2
    return 1.2 if isinstance(loop, ir.Loop) and (loop.go in plan.spreads or loop.again in plan.spreads) else 1


def _cost(plan: ir.Schedule, op: ir.Op) -> float:
    if isinstance(op, ir.Apply):
        return ir.ELEMENTWISE[op.kind].cost * (1 if op.results[0] in plan.spreads else 0.5)
    if isinstance(op, ir.Transfer) or (isinstance(op, ir.Alloc) and op.zeroed):
        return (op.operands or op.results)[0].buffer.size * plan.lanes / 4
    if isinstance(op, ir.Load | ir.Store):
        if _scatters(plan, op.buffer, op.index):
            return plan.lanes * (1.4 if isinstance(op, ir.Load) else 3)
        return 4 if plan.spread(op.index) == Spread.MOSTLY_CONSECUTIVE else 1
    return 2 if plan.lanes > 1 else 1


def _scatters(plan: ir.Schedule, buffer: ir.Value, index: ir.Value) -> bool:
    layout, spread = plan.layouts.get(buffer), plan.spread(index)
    if layout is None or plan.axis is None or plan.lanes == 1:
        return spread != Spread.UNIFORM
    if layout.dims[plan.axis] is None:
        return spread == Spread.VARYING
    return spread != Spread.UNIFORM or not layout.is_innermost(plan.axis)
