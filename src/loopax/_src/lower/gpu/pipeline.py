"""The order of the passes that fit a program to a GPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from loopax._src import ir
from loopax._src.ir import Stage
from loopax._src.lower.gpu import arrays
from loopax._src.lower.gpu.unrolled import Unrolled
from loopax._src.lower.passes.parallel import version_loops
from loopax._src.lower.passes.ranges import remove_checks
from loopax._src.lower.passes.registers import promote
from loopax._src.lower.passes.reuse import reuse_across_iterations
from loopax._src.lower.passes.stores import skip_zeroing
from loopax._src.lower.pipeline import is_wide, run_passes, simplified
from loopax._src.lower.scheduler import failures, lanes
from loopax._src.lower.transform import serial
from loopax._src.lower.transform.bands import reduce_in_bands
from loopax._src.lower.transform.owners import map_owned
from loopax._src.lower.transform.placement import Placement

_MANY = 2**20  # stands for a symbolic size


def for_gpu(program: ir.Program) -> ir.Program:
    """See Note [Unbounded locals] in ir/growth.py."""
    if not ir.growth.is_used_in(program.body):
        return program
    return run_passes(program, Stage.RUNNABLE, ir.growth.with_capacities, remove_checks, ir.prune)


def schedule(
    program: ir.Program, layouts: Sequence[ir.Layout], sizes: Sequence[Any], on_error: str
) -> ir.Schedule:
    """One kernel, with a thread for each item. `sizes` guide choices, but smaller ones work too."""
    symbolic = not all(isinstance(size, int) for size in sizes)
    known = tuple(size if isinstance(size, int) else _MANY for size in sizes)
    counts = [math.prod(known), *(math.prod(layout.full_shape(known)) for layout in layouts)]
    wide = symbolic or is_wide(program, counts)
    program = simplified(
        run_passes(program, Stage.RUNNABLE, functools.partial(reduce_in_bands, floats=False))
    )
    # A failure spoils what they sum over, whether or not items own it.
    outputs = [x for x, param in zip(layouts, program.params, strict=True) if param.buffer.kind == "out"]
    program, layouts = map_owned(program, layouts)
    program = run_passes(program, Stage.RUNNABLE, reuse_across_iterations, skip_zeroing)
    mapped = [
        any(layout.dims[k] is not None for layout in layouts)
        for k in range(len(sizes) - len(program.extents))
    ]
    fixed = (*(None if read else size for read, size in zip(mapped, sizes, strict=False)), *program.extents)
    axis = next(iter(lanes.axes_to_try(layouts, known, arrays.WARP)), None)
    has_checks = program.body.has(ir.Check)
    placement = Placement(program, dict(zip(program.params, layouts, strict=True)), axis, 1, gpu=True)
    program = Unrolled().run(serial.in_blocks(promote(placement.run(program)), False))
    program = run_passes(program, Stage.SCHEDULED, version_loops)
    plan = ir.Schedule(
        program,
        layouts=dict(zip(program.params, layouts, strict=True)),
        sizes=fixed,
        axis=axis,
        lanes=1,
        mask_bits=1,
        wide=wide,
        modes=placement.modes,
        partials=(),
        aliases=placement.aliases,
    )
    if has_checks:
        plan = failures.with_flags(plan, outputs) if on_error == "nan" else failures.with_status(plan)
    return arrays.transpose_rows(arrays.place_sums(plan, known), known)


def before_stages(program: ir.Program, layouts: Sequence[ir.Layout]) -> tuple[ir.Program, Placement]:
    """Readies a program to be split, as Note [Stages] says. Also tells how its outputs start."""
    program = skip_zeroing(simplified(program))
    placement = Placement(program, dict(zip(program.params, layouts, strict=True)), None, 1, gpu=False)
    in_blocks = functools.partial(serial.in_blocks, for_threads=True)
    return run_passes(program, Stage.RUNNABLE, placement.run, promote, in_blocks, ir.prune), placement


def schedule_stage(
    program: ir.Program,
    layouts: dict[ir.Value, ir.Layout],
    sizes: tuple[int, ...],
    axis: int | None,
    modes: dict[ir.Value, int],
    flags: tuple[ir.Value, ...],
) -> ir.Schedule:
    """A stage is one GPU thread's work. It may read its outputs, so they stay where they are."""
    program = run_passes(program, Stage.SCHEDULED, Unrolled().run, promote, ir.prune, version_loops)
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
    )
    return arrays.place_sums(plan, sizes)
