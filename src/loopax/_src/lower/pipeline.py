"""The order of the passes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import abi, settings
from loopax._src.base.dtypes import INT64
from loopax._src.ir import Stage
from loopax._src.lower.analysis.uniformity import spreads
from loopax._src.lower.passes.calls import remove_calls, simplify_calls
from loopax._src.lower.passes.exact import make_exact
from loopax._src.lower.passes.flatten import flatten
from loopax._src.lower.passes.fusion import fuse_maps
from loopax._src.lower.passes.nests import reshape_nests
from loopax._src.lower.passes.parallel import find_maps, version_loops
from loopax._src.lower.passes.prints import order_prints
from loopax._src.lower.passes.ranges import remove_checks
from loopax._src.lower.passes.references import resolve_references
from loopax._src.lower.passes.registers import promote, unroll
from loopax._src.lower.passes.reuse import reuse_across_iterations
from loopax._src.lower.passes.rounding import fix_widths, fuse
from loopax._src.lower.passes.stores import forward_stores, skip_zeroing
from loopax._src.lower.passes.sums import forward_sums
from loopax._src.lower.scheduler import failures, tape
from loopax._src.lower.scheduler import lanes as lane_choice
from loopax._src.lower.scheduler.interior import with_interior
from loopax._src.lower.scheduler.maps import spread_maps
from loopax._src.lower.scheduler.options import Options
from loopax._src.lower.transform import serial
from loopax._src.lower.transform.bands import reduce_in_bands
from loopax._src.lower.transform.owners import map_owned
from loopax._src.lower.transform.placement import Placement

_MANY = 2**20  # stands for a symbolic size
_LARGEST_PARTIAL = 32
_FEW_ITEMS = 8  # they run one after another, if their maps can keep the threads busy


def run_passes(
    program: ir.Program, stage: ir.Stage, *passes: Callable[[ir.Program], ir.Program]
) -> ir.Program:
    """Each of the passes must give a program of `stage`."""
    for step in passes:
        program = step(program)
        if settings.current().verify:
            ir.verify(program, stage)
    return program


def prepare(program: ir.Program, summed: Collection[ir.Value]) -> ir.Program:
    """Runs once for each trace. It fixes how the program rounds: no later pass may change that."""
    origins = dict.fromkeys(op.origin for op in program.body.find(ir.Loop) if op.origin)
    program = dataclasses.replace(program, origins=tuple(origins))
    sums = functools.partial(forward_sums, summed=summed)
    program = run_passes(
        program, Stage.TRACED, ir.prune, order_prints, sums, simplify_calls, resolve_references
    )
    program = run_passes(program, Stage.PREPARED, remove_calls, unroll, promote, make_exact)
    program = run_passes(program, Stage.PREPARED, functools.partial(flatten, floats=False), find_maps)
    program = run_passes(program, Stage.PREPARED, remove_checks, ir.prune)
    program = run_passes(
        program,
        Stage.PREPARED,
        forward_stores,
        reshape_nests,
        functools.partial(reduce_in_bands, floats=True),
        fuse,
        ir.prune,
        fix_widths,
    )
    return program


def schedule(
    program: ir.Program,
    layouts: Sequence[ir.Layout],
    sizes: Sequence[Any],
    vector_bits: int,
    on_error: str,
) -> ir.Schedule:
    """Fits `program` to a launch on the CPU over `sizes`. They guide choices, but smaller ones work too."""
    symbolic = not all(isinstance(size, int) for size in sizes)
    known = tuple(size if isinstance(size, int) else _MANY for size in sizes)
    counts = [math.prod(known), *(math.prod(layout.full_shape(known)) for layout in layouts)]
    wide = symbolic or is_wide(program, counts)
    program = simplified(
        run_passes(program, Stage.RUNNABLE, functools.partial(reduce_in_bands, floats=False))
    )
    given = layouts  # a failure spoils what they sum over, whether or not items own it
    program, layouts = map_owned(program, layouts)
    program = run_passes(program, Stage.RUNNABLE, reuse_across_iterations, skip_zeroing)
    mapped = [
        any(layout.dims[k] is not None for layout in layouts)
        for k in range(len(sizes) - len(program.extents))
    ]
    fixed = (*(None if read else size for read, size in zip(mapped, sizes, strict=False)), *program.extents)
    site = _Site(program, layouts, fixed, known, wide, vector_bits, spreads_maps=True)
    axes = lane_choice.axes_to_try(layouts, known, vector_bits // 16)
    can_restart = [
        axis for axis in axes if on_error != "nan" or not failures.sums_early(program, given, axis)
    ]
    plan = site.on_lanes(can_restart) or site.place(axes[0] if axes else None, 1)
    if on_error == "nan" and program.body.has(ir.Check):
        outputs = [x for x, param in zip(given, program.params, strict=True) if param.buffer.kind == "out"]
        plan = failures.with_flags(plan, outputs)
    plan = dataclasses.replace(plan, tape=tape.size(plan))
    return plan if plan.axis is None or plan.lanes == 1 else with_interior(plan, known[plan.axis], _analysed)


def is_wide(program: ir.Program, counts: Sequence[int]) -> bool:
    locals_ = (op.buffer.buffer for op in program.body.find(ir.Alloc))
    return max(counts) >= 2**31 - _MANY or any(buffer.index_type == INT64 for buffer in locals_)


def schedule_in_order(
    program: ir.Program, layouts: Sequence[ir.Layout], sizes: tuple[int, ...]
) -> ir.Schedule:
    """With no lanes and no forks, so that all runs once and in Python's order. A unit is one item."""
    return _Site(program, layouts, sizes, sizes, True, 0, spreads_maps=False).place(None, 1)


def simplified(program: ir.Program) -> ir.Program:
    return run_passes(
        program, Stage.RUNNABLE, fuse_maps, promote, functools.partial(flatten, floats=True), ir.prune
    )


def _varying(plan: ir.Schedule, *blocks: ir.Block) -> dict[ir.Value, ir.Spread]:
    if plan.axis is not None and plan.lanes > 1:
        mapped = [param for param, layout in plan.layouts.items() if layout.dims[plan.axis] is not None]
        return spreads(blocks, mapped, plan.lane_index)
    found: dict[ir.Value, ir.Spread] = {}
    for op in (
        op for block in blocks for op in block.find(ir.Map) if op.spreading and op.spreading.lanes > 1
    ):
        found |= spreads([op.body], (), op.counter)
    return found


def _analysed(plan: ir.Schedule) -> ir.Schedule:
    """Finds what differs between lanes, flattens the short branches that do, and counts the cost."""
    if varying := _varying(plan, plan.program.body):
        program = run_passes(
            plan.program, Stage.SCHEDULED, functools.partial(flatten, floats=True, varying=varying)
        )
        varying = varying if program is plan.program else _varying(plan, program.body)
        plan = dataclasses.replace(plan, program=program, spreads=varying)
    return dataclasses.replace(plan, cycles=lane_choice.LaunchModel(plan).block(plan.program.body))


@dataclasses.dataclass(frozen=True)
class _Site:
    """A program and its launch, before lanes and threads are chosen."""

    program: ir.Program
    layouts: Sequence[ir.Layout]
    sizes: tuple[int | None, ...]  # as in a `Schedule`
    known: tuple[int, ...]  # the sizes to make choices for
    wide: bool
    vector_bits: int
    spreads_maps: bool

    def _strided(self, program: ir.Program) -> set[ir.Value]:
        return {x for x, layout in zip(program.params, self.layouts, strict=True) if not layout.is_dense}

    def on_lanes(self, axes: Sequence[int]) -> ir.Schedule | None:
        """A schedule with lanes along one of these axes of the launch, if that is best."""
        forced, bits = settings.current().lanes, self.vector_bits
        if not axes or forced == 1 or ir.growth.is_used_in(self.program.body):
            return None
        if forced:
            return self.place(axes[0], forced)
        alone = Options(self.program, bits, self._strided(self.program)).block(self.program.body)
        return lane_choice.best(self.program, self.place, axes, self.known, bits, alone)

    def place(self, axis: int | None, lanes: int) -> ir.Schedule:
        bits = self.vector_bits
        by_param = dict(zip(self.program.params, self.layouts, strict=True))
        placement = Placement(self.program, by_param, axis, lanes, gpu=False)
        program = promote(placement.run(self.program))
        if lanes == 1 and self.spreads_maps:
            program = spread_maps(program, bits, math.prod(self.known) <= _FEW_ITEMS, self._strided(program))
        else:
            program = serial.serialize(program)
        # With lanes a bounds check is cheap.
        program = run_passes(program, Stage.SCHEDULED, version_loops if lanes == 1 else lambda same: same)
        by_param = dict(zip(program.params, self.layouts, strict=True))
        # A lane keeps its partial sum for a run of items, in which only `axis` changes.
        partials = tuple(
            output
            for output, mode in placement.modes.items()
            if mode == abi.SUMMED and 0 < output.buffer.size <= _LARGEST_PARTIAL
            if axis is None or by_param[output].dims[axis] is None
        )
        plan = ir.Schedule(
            program,
            layouts=by_param,
            sizes=self.sizes,
            axis=axis,
            lanes=lanes,
            mask_bits=lane_choice.mask_bits(program.body, bits),
            wide=self.wide,
            modes=placement.modes,
            partials=partials,
            aliases=placement.aliases,
        )
        return _analysed(plan)
