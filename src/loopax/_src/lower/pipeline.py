"""The order of the passes. With `settings.override(show_passes=True)`, each prints the IR that it leaves."""

import dataclasses
from collections.abc import Callable, Collection

from loopax._src import ir
from loopax._src.base import settings
from loopax._src.ir import Stage
from loopax._src.lower.passes.calls import remove_calls, simplify_calls
from loopax._src.lower.passes.exact import make_exact
from loopax._src.lower.passes.flatten import flatten_branches, flatten_integer_branches
from loopax._src.lower.passes.fusion import fuse_maps
from loopax._src.lower.passes.held import hold_elements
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
from loopax._src.lower.scheduler.caches import lag_stencils, tile_nests
from loopax._src.lower.scheduler.loops import settle_checks, skew_sweeps, split_scans
from loopax._src.lower.transform.bands import extremes_in_bands, sums_in_bands
from loopax._src.lower.transform.edges import peel_edges
from loopax._src.lower.transform.unroll import unroll_short

Pass = Callable[[ir.Program], ir.Program]

# Once for each trace, before differentiation. No later pass may change how the program rounds.
RESOLVE: list[Pass] = [simplify_calls, resolve_references]
PREPARE: list[Pass] = [
    remove_calls,
    unroll,
    promote,
    make_exact,
    flatten_integer_branches,
    find_maps,
    remove_checks,
    ir.prune,
    forward_stores,
    reshape_nests,
    sums_in_bands,
    fuse,
    ir.prune,
    fix_widths,
]

# Once for each launch, when its backward sweep is made.
SIMPLIFY: list[Pass] = [fuse_maps, promote, flatten_branches, ir.prune]
SIMPLIFY_ON_CPU: list[Pass] = [extremes_in_bands, *SIMPLIFY]
SAVE_WORK: list[Pass] = [reuse_across_iterations, skip_zeroing]

# For an item that has a CPU's lanes to itself: before its maps are spread, and after.
RESHAPE: list[Pass] = [settle_checks, skew_sweeps, hold_elements, lag_stencils, tile_nests, peel_edges]
RESHAPE_FOR_THREADS: list[Pass] = [*RESHAPE, split_scans]
TIGHTEN: list[Pass] = [version_loops, unroll_short, promote]


def run_passes(program: ir.Program, stage: ir.Stage, *passes: Pass) -> ir.Program:
    """Each of the passes must give a program of `stage`."""
    for step in passes:
        old, program = program, step(program)
        if settings.current().show_passes and program is not old:
            print(f"After {getattr(step, 'func', step).__name__}:\n{ir.show(program)}\n")
        if settings.current().verify:
            ir.verify(program, stage)
    return program


def prepare(program: ir.Program, summed: Collection[ir.Value]) -> ir.Program:
    def add_to_outputs(program: ir.Program) -> ir.Program:
        return forward_sums(program, summed)

    origins = dict.fromkeys(op.origin for op in program.body.find(ir.Loop) if op.origin)
    program = dataclasses.replace(program, origins=tuple(origins))
    program = run_passes(program, Stage.TRACED, ir.prune, order_prints, add_to_outputs, *RESOLVE)
    return run_passes(program, Stage.PREPARED, *PREPARE)


def simplified(program: ir.Program) -> ir.Program:
    return run_passes(program, Stage.RUNNABLE, *SIMPLIFY)


def is_wide(program: ir.Program, counts: Collection[int]) -> bool:
    """Whether some array needs 64-bit offsets, if the launch and its arrays have these sizes."""
    locals_ = (op.buffer.buffer for op in program.body.find(ir.Alloc))
    return max(counts) >= 2**31 - 2**20 or any(buffer.index_type.itemsize > 4 for buffer in locals_)
