"""Fits the arrays of a schedule to a GPU, where neighbouring threads should reach neighbouring elements.

Note [Sums on a GPU]. Atomics on one address take turns, in no set order, and a float32 total stops growing at
2**24 terms. So each thread sums a small output in a copy of its own. The copies meet by warp and then by
block, in a fixed tree, and each block stores its total as a row. XLA adds the rows. That repeats bit for bit.
If the output has some of the launch's axes, a block stays at one place along them while it sums.

A larger output takes atomics. The threads of a warp that add to one address first sum among themselves, and
float32 totals of many terms are kept in float64.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import abi, dtypes
from loopax._src.lower.analysis import costs
from loopax._src.lower.analysis.uniformity import spreads
from loopax._src.lower.gpu.costs import SECTOR_BYTES, WARP

_MOST_PARTIAL_BYTES = 1024  # in each thread, of all outputs together
_MOST_IDLE_WARPS = 2**12  # so many cost nothing, even if each has only one item to sum
_MANY_TERMS = 2**10  # past which a float32 total may lose its fifth digit
_MOST_MOVED_BYTES = 2**30
_LEAST_MOVED_ITEMS = 2**10


def place_sums(plan: ir.Schedule, sizes: Sequence[int]) -> ir.Schedule:
    summed = {x: True for x, mode in plan.modes.items() if mode == abi.SUMMED and x not in plan.flags}
    indices: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
    counters = {None, *plan.program.indices, *(op.counter for op in plan.program.body.find(ir.Repeat))}
    repeats: defaultdict[ir.Value, float] = defaultdict(float)  # how often an item may add to one element
    for op, weight in costs.weighted(plan.program.body):
        if isinstance(op, ir.Store) and op.combine == "add":
            indices[op.buffer].append(op.index)
            sweeps = counters.issuperset(ir.linear_form(op.index))  # otherwise the data may pick one element
            repeats[op.buffer] += weight / max(op.buffer.buffer.size, 1) if sweeps else weight
        else:
            summed |= {x: False for x in (*op.reads, *op.writes) if x in summed}

    def axes(x: ir.Value) -> set[int]:
        return {axis for axis, dim in enumerate(plan.layouts[x].dims) if dim is not None}

    def count(among: set[int]) -> int:
        return math.prod(sizes[axis] for axis in among)

    outputs = [x for x, only_added in summed.items() if only_added and x.buffer.size]
    partials, kept, room = [], set[int](), _MOST_PARTIAL_BYTES
    for x in sorted(outputs, key=lambda x: (count(axes(x)), x.buffer.nbytes)):
        places = count(kept | axes(x))
        fills_warps = places <= _MOST_IDLE_WARPS or math.prod(sizes) * plan.team >= WARP * places
        # Blocks are shared out among the places at lowering, and a wide launch's sizes may be symbolic.
        if x.buffer.nbytes <= room and fills_warps and not (plan.wide and axes(x)):
            partials.append(x)
            kept, room = kept | axes(x), room - x.buffer.nbytes

    def may_share_address(x: ir.Value) -> bool:
        if plan.axis is None or plan.axis in axes(x) or plan.team > 1:
            return False
        return not (plan.lane_index and all(ir.linear_form(i)[plan.lane_index] for i in indices[x]))

    large = [x for x in outputs if x not in partials]
    plan = dataclasses.replace(
        plan, partials=tuple(partials), warp_sums=tuple(filter(may_share_address, large))
    )
    terms = {x: math.prod(sizes) // max(count(axes(x)), 1) * max(repeats[x], 1) for x in large}
    return _widened(plan, [x for x in large if x.dtype == dtypes.FLOAT32 and terms[x] > _MANY_TERMS])


def _widened(plan: ir.Schedule, outputs: Sequence[ir.Value]) -> ir.Schedule:
    if not outputs:
        return plan
    new = _Widen(env={x: ir.Value(ir.Buffer(dtypes.FLOAT64, x.buffer.size, "out")) for x in outputs})
    return dataclasses.replace(
        plan,
        program=new.run(plan.program),
        layouts={new[x]: layout for x, layout in plan.layouts.items()},
        modes={new[x]: mode for x, mode in plan.modes.items()},
        warp_sums=tuple(new.values(plan.warp_sums)),
    )


class _Widen(ir.Rewriter):
    def access(self, op: ir.Access, buffer: ir.Value, index: ir.Value) -> list[ir.Value]:
        if isinstance(op, ir.Load) or buffer.dtype == op.buffer.dtype:
            return super().access(op, buffer, index)
        self.b.accumulate(buffer, index, self.b.convert(self[op.value], buffer.dtype))
        return []


def transpose_rows(plan: ir.Schedule, sizes: Sequence[int]) -> ir.Schedule:
    """Has XLA transpose the arrays in which each thread would walk a row of its own, in step with the others.

    A warp then touches 4 sectors with each load, not 32.
    """
    axis, body = plan.axis, plan.program.body
    if axis is None or plan.team > 1 or sizes[axis] < WARP or math.prod(sizes) < _LEAST_MOVED_ITEMS:
        return plan
    mapped = {x: dim for x, layout in plan.layouts.items() if (dim := layout.dims[axis]) is not None}
    varying = spreads([body], mapped, plan.lane_index)
    traffic: defaultdict[ir.Value, float] = defaultdict(float)
    for op, weight in costs.weighted(body):
        if isinstance(op, ir.Load | ir.Store):
            traffic[op.buffer] += -weight if op.index in varying else weight
    fixed = {*plan.partials, *plan.aliases, *plan.aliases.values(), *plan.flags}
    layouts, moved = dict(plan.layouts), {}
    for x, dim in mapped.items():
        layout, shape = layouts[x], layouts[x].full_shape(tuple(sizes))
        is_apart = math.prod(shape[dim + 1 :]) * x.dtype.itemsize >= SECTOR_BYTES
        fits = math.prod(shape) * x.dtype.itemsize <= _MOST_MOVED_BYTES
        if is_apart and fits and x not in fixed and traffic[x] >= x.buffer.size / 2:
            dims = (d if d is None else layout.rank - 1 if d == dim else d - (d > dim) for d in layout.dims)
            layouts[x], moved[x] = ir.Layout(layout.shape, tuple(dims)), dim
    return dataclasses.replace(plan, layouts=layouts, moved=moved)
