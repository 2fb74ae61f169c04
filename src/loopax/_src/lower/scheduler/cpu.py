"""Fits a program to a launch on the CPU: lanes go across its items, or else to each item's own loops."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import abi, settings
from loopax._src.ir import Stage
from loopax._src.lower import pipeline
from loopax._src.lower.analysis import costs
from loopax._src.lower.analysis.uniformity import spreads
from loopax._src.lower.passes.flatten import flatten_branches
from loopax._src.lower.passes.registers import promote
from loopax._src.lower.pipeline import is_wide, run_passes
from loopax._src.lower.scheduler import failures, maps, tape
from loopax._src.lower.scheduler import lanes as lane_choice
from loopax._src.lower.scheduler.interior import with_interior
from loopax._src.lower.scheduler.options import Options
from loopax._src.lower.transform import serial
from loopax._src.lower.transform.columns import transpose_shared_rows
from loopax._src.lower.transform.owners import map_owned
from loopax._src.lower.transform.placement import Placement
from loopax._src.lower.transform.spread import spread

_MANY = 2**20  # stands for a symbolic size
_LARGEST_PARTIAL = 32
_MOST_OPTIMISED_OPS = 2500
_FEW_ITEMS = 8  # they run one after another, if their maps can keep the threads busy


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
    program = run_passes(program, Stage.RUNNABLE, *pipeline.SIMPLIFY_ON_CPU)
    given = layouts  # a failure spoils what they sum over, whether or not items own it
    program, layouts = map_owned(program, layouts)
    program = run_passes(program, Stage.RUNNABLE, *pipeline.SAVE_WORK)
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
    plan = dataclasses.replace(
        plan, tape=tape.size(plan), optimise=plan.lanes == 1 and _is_mostly_serial(plan)
    )
    return plan if plan.axis is None or plan.lanes == 1 else with_interior(plan, known[plan.axis], _analysed)


def _is_mostly_serial(plan: ir.Schedule) -> bool:
    body = plan.program.body
    wide = [op for op in body.find(ir.Map) if op.spreading and op.spreading.lanes > 1]
    if not wide:
        return True
    lanes = {inner: op.spreading.lanes for op in wide for inner in op.inner() if op.spreading}
    work = [(weight / lanes.get(op, 1), op in lanes) for op, weight in costs.weighted(body)]
    share = sum(n for n, on_lanes in work if not on_lanes) / (sum(n for n, _ in work) or 1)
    if sum(1 for _ in body.walk()) > _MOST_OPTIMISED_OPS:
        return share > 0.99
    # A `while` on one lane may run far longer than the model can guess.
    has_while = any(not op.is_counted and op not in lanes for op in body.find(ir.Loop))
    return has_while or share > 1 / 2


def schedule_in_order(
    program: ir.Program, layouts: Sequence[ir.Layout], sizes: tuple[int, ...]
) -> ir.Schedule:
    """With no lanes and no forks, so that all runs once and in Python's order. A unit is one item."""
    return _Site(program, layouts, sizes, sizes, True, 0, spreads_maps=False).place(None, 1)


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
            plan.program, Stage.SCHEDULED, functools.partial(flatten_branches, varying=varying)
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

    def _spread(self, program: ir.Program) -> ir.Program:
        """Gives lanes, and threads if the items are few, to an item's own loops."""
        may_fork, bits, strided = (
            math.prod(self.known) <= _FEW_ITEMS,
            self.vector_bits,
            self._strided(program),
        )
        reshape = pipeline.RESHAPE_FOR_THREADS if may_fork else pipeline.RESHAPE
        in_blocks = functools.partial(serial.in_blocks, for_threads=may_fork)
        program = run_passes(program, Stage.RUNNABLE, *reshape, in_blocks)
        options = Options(program, bits, strided)
        if rows := maps.rows_to_transpose(program, options):
            program = run_passes(
                program, Stage.RUNNABLE, functools.partial(transpose_shared_rows, ahead=rows)
            )
            options = Options(program, bits, strided)
        choices = maps.choose(program, options, may_fork)
        step = functools.partial(spread, choices=choices, vector_bits=bits, strided=strided)
        return run_passes(program, Stage.SCHEDULED, step)

    def place(self, axis: int | None, lanes: int) -> ir.Schedule:
        bits = self.vector_bits
        by_param = dict(zip(self.program.params, self.layouts, strict=True))
        placement = Placement(self.program, by_param, axis, lanes, gpu=False)
        program = promote(placement.run(self.program))
        if lanes == 1 and self.spreads_maps:
            program = self._spread(program)
        else:
            program = run_passes(program, Stage.SCHEDULED, serial.serialize)
        if lanes == 1:  # with lanes, a bounds check and a loop's counter cost little
            program = run_passes(program, Stage.SCHEDULED, *pipeline.TIGHTEN)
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
