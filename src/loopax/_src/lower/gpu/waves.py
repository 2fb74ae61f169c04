"""Chooses the serial loops that get a GPU's threads after all: as a wavefront, or as a scan in blocks."""

import functools
from collections.abc import Iterator

from loopax._src import ir
from loopax._src.ir import Stage
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.gpu.costs import FULL, WARP, Costs
from loopax._src.lower.passes.parallel import version_loops
from loopax._src.lower.pipeline import run_passes
from loopax._src.lower.transform import scans, skew

# The least side of a sweep, the steps in a block of a scan, and the least blocks.
_SIZES, _FORCED_SIZES = (WARP, 128, 16), (3, 3, 1)


def reshape(program: ir.Program, items: int) -> ir.Program:
    """The second scan is of the first one's sums."""
    passes = (functools.partial(x, items=items) for x in (_settle_checks, _skew, _scan, _scan))
    return run_passes(program, Stage.RUNNABLE, *passes)


class _Loops:
    def __init__(self, program: ir.Program, items: int) -> None:
        self.costs = Costs(program, {}, items)
        self.side, self.block, self.blocks = _FORCED_SIZES if self.costs.forced > 1 else _SIZES
        found = list(self._idling(program.body, items))
        self.sweeps, self.scans = list(filter(self._may_sweep, found)), list(filter(self._may_scan, found))

    def _idling(self, block: ir.Block, threads: float) -> Iterator[ir.Loop]:
        """The loops around which the items and the maps do not fill the device."""
        for op in block.ops if threads < FULL else ():
            if isinstance(op, ir.Loop):
                yield op
            for region in op.regions:
                yield from self._idling(
                    region, threads * self.costs.trips[op] if isinstance(op, ir.Map) else threads
                )

    def _may_sweep(self, op: ir.Loop) -> bool:
        inner, trips = skew.inner_loop(op), self.costs.trips
        return inner is not None and inner.body.has(ir.Store) and min(trips[op], trips[inner]) >= self.side

    def _may_scan(self, op: ir.Loop) -> bool:
        return scans.has_only_totals(op) and self.steps(op) >= self.block * self.blocks

    def steps(self, op: ir.Loop) -> float:
        """Of its innermost loop, in one of its own runs."""
        return max((self.costs.runs[x] for x in op.inner()), default=0) / self.costs.runs[op]


def _settle_checks(program: ir.Program, items: int) -> ir.Program:
    """Neither a sweep nor a scan may have checks, which one test before it can often settle."""
    loops = _Loops(program, items)
    return version_loops(program, [op for op in (*loops.sweeps, *loops.scans) if op.body.has(ir.Check)])


def _skew(program: ir.Program, items: int) -> ir.Program:
    if not (loops := _Loops(program, items)).sweeps:
        return program
    ints = Integers.of(program)
    sweeps = filter(None, (skew.sweep_of(ints, op) for op in loops.sweeps))
    return skew.skew(program, ints, {x.outer: (x, None) for x in sweeps}, loops.side)


def _scan(program: ir.Program, items: int) -> ir.Program:
    loops, blocks = _Loops(program, items), dict[ir.Op, int]()
    for op in loops.scans:
        if not any(op in x.inner() for x in blocks) and scans.is_scan(op, loops.costs.bounds):
            blocks[op] = max(int(loops.block * loops.costs.trips[op] / loops.steps(op)), 1)
    return scans.in_two_passes(program, blocks)
