"""The order of the passes that fit a program to a GPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import abi
from loopax._src.ir import Stage
from loopax._src.lower.gpu import arrays, teams, waves
from loopax._src.lower.gpu.costs import WARP, Costs
from loopax._src.lower.gpu.loops import as_maps, collapse_loose_nests, count_swaps
from loopax._src.lower.gpu.unrolled import Unrolled
from loopax._src.lower.passes.parallel import version_loops
from loopax._src.lower.passes.ranges import remove_checks
from loopax._src.lower.passes.registers import promote
from loopax._src.lower.passes.reuse import reuse_across_iterations
from loopax._src.lower.passes.stores import skip_zeroing
from loopax._src.lower.pipeline import is_wide, run_passes, simplified
from loopax._src.lower.scheduler import failures, lanes
from loopax._src.lower.transform import serial
from loopax._src.lower.transform.owners import map_owned
from loopax._src.lower.transform.placement import Placement

_MANY = 2**20  # stands for a symbolic size


def for_gpu(program: ir.Program) -> ir.Program:
    """See Note [Unbounded locals] in ir/growth.py."""
    if not ir.growth.is_used_in(program.body):
        return program
    return run_passes(program, Stage.RUNNABLE, ir.growth.with_capacities, remove_checks, ir.prune)


def _simplified(program: ir.Program) -> ir.Program:
    return run_passes(program, Stage.RUNNABLE, as_maps, simplified, collapse_loose_nests)


def schedule(
    program: ir.Program, layouts: Sequence[ir.Layout], sizes: Sequence[Any], on_error: str
) -> ir.Schedule:
    """One kernel for the whole launch. `sizes` guide choices, but smaller ones work too."""
    symbolic = not all(isinstance(size, int) for size in sizes)
    known = tuple(size if isinstance(size, int) else _MANY for size in sizes)
    counts = [math.prod(known), *(math.prod(layout.full_shape(known)) for layout in layouts)]
    wide = symbolic or is_wide(program, counts)
    program = _in_waves_if_quicker(_simplified(program), layouts, math.prod(known))
    # A failure spoils what they sum over, whether or not items own it.
    outputs = [x for x, param in zip(layouts, program.params, strict=True) if param.buffer.kind == "out"]
    program, layouts = map_owned(program, layouts)
    program = run_passes(program, Stage.RUNNABLE, reuse_across_iterations, skip_zeroing)
    mapped = [
        any(layout.dims[k] is not None for layout in layouts)
        for k in range(len(sizes) - len(program.extents))
    ]
    fixed = (*(None if read else size for read, size in zip(mapped, sizes, strict=False)), *program.extents)
    axis = next(iter(lanes.axes_to_try(layouts, known, WARP)), None)
    has_checks = program.body.has(ir.Check)
    placement = Placement(program, dict(zip(program.params, layouts, strict=True)), axis, 1, gpu=True)
    program = serial.in_blocks(promote(placement.run(program)), False)
    by_param = dict(zip(program.params, layouts, strict=True))
    program, team, work = _for_threads(program, by_param, math.prod(known), placement.modes)
    plan = ir.Schedule(
        program,
        layouts=by_param,
        sizes=fixed,
        axis=axis,
        lanes=1,
        mask_bits=1,
        wide=wide,
        modes=placement.modes,
        partials=(),
        aliases=placement.aliases,
        team=team,
        cycles=work,
    )
    if has_checks:
        plan = failures.with_flags(plan, outputs) if on_error == "nan" else failures.with_status(plan)
    return arrays.transpose_rows(arrays.place_sums(plan, known), known)


def _in_waves_if_quicker(program: ir.Program, layouts: Sequence[ir.Layout], items: int) -> ir.Program:
    def time(program: ir.Program) -> float:
        costs = Costs(program, dict(zip(program.params, layouts, strict=True)), items)
        return 0 if costs.forced > 1 else costs.kernel(program.body.ops, items)[0]

    reshaped = waves.reshape(program, items)
    return program if reshaped is program else min(reshaped, program, key=time)


def _for_threads(
    program: ir.Program, layouts: dict[ir.Value, ir.Layout], items: int, modes: dict[ir.Value, int]
) -> tuple[ir.Program, int, float]:
    """Also gives the threads that share an item, and the work of each.

    Sums must be cut into blocks already.
    """
    costs = Costs(program, layouts, items)
    forced = costs.forced if program.body.has(ir.Map, ir.Product) else 0
    if (team := forced or costs.kernel(program.body.ops, items)[1]) == 1:
        work = costs.serial(program.body.ops, None)
        return run_passes(program, Stage.SCHEDULED, Unrolled().run, promote, ir.prune, version_loops), 1, work
    summed = [x for x, mode in modes.items() if mode == abi.SUMMED]
    share = functools.partial(teams.share, costs=costs, team=team, summed=summed)
    work = costs.together(program.body.ops, team).cost
    return run_passes(program, Stage.SCHEDULED, share, version_loops), team, work


def before_stages(
    program: ir.Program, layouts: Sequence[ir.Layout], items: int
) -> tuple[ir.Program, Placement]:
    """Readies a program to be split, as Note [Stages] says. Also tells how its outputs start."""
    program = skip_zeroing(_simplified(run_passes(program, Stage.RUNNABLE, count_swaps)))
    placement = Placement(program, dict(zip(program.params, layouts, strict=True)), None, 1, gpu=False)
    in_blocks = functools.partial(serial.in_blocks, for_threads=True)
    program = waves.reshape(run_passes(program, Stage.RUNNABLE, placement.run, promote), items)
    return run_passes(program, Stage.RUNNABLE, in_blocks, ir.prune), placement


def schedule_stage(
    program: ir.Program,
    layouts: dict[ir.Value, ir.Layout],
    sizes: tuple[int, ...],
    axis: int | None,
    modes: dict[ir.Value, int],
    flags: tuple[ir.Value, ...],
) -> ir.Schedule:
    """A stage may read its outputs, so they stay where they are."""
    program, team, work = _for_threads(program, layouts, math.prod(sizes), modes)
    counts = [math.prod(sizes), *(math.prod(layout.full_shape(sizes)) for layout in layouts.values())]
    plan = ir.Schedule(
        program,
        layouts=layouts,
        sizes=sizes,
        axis=axis,
        lanes=1,
        mask_bits=1,
        wide=is_wide(program, counts),
        modes=modes,
        partials=(),
        flags=flags,
        team=team,
        cycles=work,
    )
    return arrays.transpose_rows(arrays.place_sums(plan, sizes), sizes)
