"""The order of the passes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import abi, limits, settings
from loopax._src.base.errors import KernelError
from loopax._src.ir import Stage
from loopax._src.lower import failures, tape
from loopax._src.lower import lanes as lane_choice
from loopax._src.lower.flatten import flatten
from loopax._src.lower.fuse import fix_widths, fuse
from loopax._src.lower.interior import with_interior
from loopax._src.lower.memory import Placement
from loopax._src.lower.owners import map_owned
from loopax._src.lower.ranges import remove_checks
from loopax._src.lower.references import resolve_references
from loopax._src.lower.registers import promote, unroll
from loopax._src.lower.reuse import reuse_across_iterations
from loopax._src.lower.spread import spreads
from loopax._src.lower.stores import forward_stores, skip_zeroing
from loopax._src.lower.sums import forward_sums
from loopax._src.lower.versions import version_loops

_MANY = 2**20  # stands for a symbolic size
_LARGEST_PARTIAL = 32


def _run(program: ir.Program, stage: ir.Stage, *passes: Callable[[ir.Program], ir.Program]) -> ir.Program:
    """Each of the passes must give a program of `stage`."""
    for step in passes:
        program = step(program)
        if settings.current().verify:
            ir.verify(program, stage)
    return program


def prepare(program: ir.Program, summed: Collection[ir.Value]) -> ir.Program:
    """Runs once for each trace. It fixes how the program rounds: no later pass may change that."""
    sums = functools.partial(forward_sums, summed=summed)
    program = _run(program, Stage.TRACED, ir.prune, sums)
    program = _run(program, Stage.PREPARED, resolve_references, unroll, promote)
    program = _run(program, Stage.PREPARED, functools.partial(flatten, floats=False), remove_checks, ir.prune)
    program = _run(program, Stage.PREPARED, forward_stores, fuse, ir.prune, fix_widths)
    if (size := lane_choice.local_bytes(program)) >= limits.MAX_LOCAL_BYTES:
        raise KernelError(
            f"This kernel's local arrays take {size:,} bytes, past the limit of {limits.MAX_LOCAL_BYTES:,}.",
            "Give each item a part of them, with jax.vmap or loopax.grid.",
            program.location,
        )
    return program


@dataclasses.dataclass(frozen=True)
class Target:
    gpu: bool
    vector_bits: int = 0


def schedule(
    program: ir.Program,
    layouts: Sequence[ir.Layout],
    sizes: Sequence[Any],
    target: Target,
    on_error: str,
    tape_bytes: int | None,
) -> ir.Schedule:
    """Fits `program` to a launch over `sizes`. They guide choices, but smaller ones work too."""
    symbolic = not all(isinstance(size, int) for size in sizes)
    known = tuple(size if isinstance(size, int) else _MANY for size in sizes)
    counts = [math.prod(known), *(math.prod(layout.full_shape(known)) for layout in layouts)]
    wide = symbolic or max(counts) >= 2**31 - _MANY
    program = _run(program, Stage.RUNNABLE, promote, functools.partial(flatten, floats=True), ir.prune)
    given = layouts  # a failure spoils what they sum over, whether or not items own it
    program, layouts = map_owned(program, layouts)
    program = _run(program, Stage.RUNNABLE, reuse_across_iterations, skip_zeroing)
    program = ir.expand.serialize(program, lambda op: not isinstance(op, ir.Copy))
    axis = lane_choice.choose_axis(layouts, known, 32 if target.gpu else target.vector_bits // 16)
    mapped = [
        any(layout.dims[k] is not None for layout in layouts)
        for k in range(len(sizes) - len(program.extents))
    ]
    fixed = (*(None if read else size for read, size in zip(mapped, sizes, strict=False)), *program.extents)
    place = functools.partial(_place, program, layouts, fixed, axis, wide, target)
    if axis is None or target.gpu or (on_error == "nan" and failures.sums_early(program, given, axis)):
        plan = place(1)
    elif forced := settings.current().lanes:
        plan = place(forced)
    else:
        plan = lane_choice.best(program, place, known[axis], target.vector_bits)
    if plan.lanes == 1 and not target.gpu:  # with lanes such checks are cheap, and a GPU waits for memory
        plan = dataclasses.replace(plan, program=_run(plan.program, Stage.SCHEDULED, version_loops))
    if (target.gpu or on_error == "nan") and program.body.has(ir.Check):
        outputs = [x for x, param in zip(given, program.params, strict=True) if param.buffer.kind == "out"]
        plan = failures.with_flags(
            plan, outputs if on_error == "nan" else [ir.Layout((), (None,) * plan.rank)]
        )
    plan = _with_tape(plan, target.gpu or settings.current().ring_tape, tape_bytes)
    return plan if axis is None or plan.lanes == 1 else with_interior(plan, known[axis], _analysed)


def _varying(plan: ir.Schedule, *blocks: ir.Block) -> dict[ir.Value, ir.Spread]:
    if plan.axis is None or plan.lanes == 1:
        return {}
    mapped = [param for param, layout in plan.layouts.items() if layout.dims[plan.axis] is not None]
    return spreads(blocks, mapped, plan.lane_index)


def _analysed(plan: ir.Schedule) -> ir.Schedule:
    """Finds what differs between lanes, flattens the short branches that do, and counts the cost."""
    if plan.lanes > 1:
        varying = _varying(plan, plan.program.body)
        program = _run(
            plan.program, Stage.SCHEDULED, functools.partial(flatten, floats=True, varying=varying)
        )
        plan = dataclasses.replace(plan, program=program, spreads=_varying(plan, program.body))
    return dataclasses.replace(plan, cycles=lane_choice.cycles(plan))


def _place(
    program: ir.Program,
    layouts: Sequence[ir.Layout],
    sizes: tuple[int | None, ...],
    axis: int | None,
    wide: bool,
    target: Target,
    lanes: int,
) -> ir.Schedule:
    placement = Placement(program, dict(zip(program.params, layouts, strict=True)), axis, lanes, target.gpu)
    program = _run(ir.expand.serialize(placement.run(program), lambda op: True), Stage.SCHEDULED, promote)
    by_param = dict(zip(program.params, layouts, strict=True))
    # A lane keeps its partial sum for a run of items, in which these axes change.
    moving = range(len(sizes)) if target.gpu else [axis] if axis is not None else []
    partials = tuple(
        output
        for output, mode in placement.modes.items()
        if mode == abi.SUMMED and 0 < output.buffer.size <= _LARGEST_PARTIAL
        if all(by_param[output].dims[moved] is None for moved in moving)
    )
    mask_bits = 1 if target.vector_bits >= 512 else lane_choice.working_bits(program)
    plan = ir.Schedule(
        program, by_param, sizes, axis, lanes, mask_bits, wide, {}, placement.modes, partials, (), None, 0
    )
    return _analysed(plan)


def _with_tape(plan: ir.Schedule, bounded: bool, tape_bytes: int | None) -> ir.Schedule:
    if not bounded:
        return dataclasses.replace(plan, tape=tape.stack(plan.program, plan.spreads, plan.lanes))
    ring = tape.ring(plan.program, tape_bytes)
    if ring and ring.replay:
        plan = dataclasses.replace(plan, spreads=_varying(plan, plan.program.body, ring.replay))
    return dataclasses.replace(plan, tape=ring)
