"""Chooses the serial loops that become maps after all."""

from collections.abc import Iterator

from loopax._src import ir
from loopax._src.base import settings
from loopax._src.lower.analysis import costs
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.passes.parallel import version_loops
from loopax._src.lower.transform import scans, skew

_LEAST_SIDE, _LEAST_CELLS = 32, 2**13
_COSTLY_CELL = 25  # cycles
_BLOCK, _LEAST_BLOCKS = 4096, 16
# Where a test forces lanes and threads, the smallest loops are cut too.
_FORCED_TILES, _FORCED_BLOCK = skew.Tiles(rows=4, steps=3, band=2), 4


def is_forced() -> bool:
    forced = settings.current().spread
    return forced is not None and forced.threads


def outside_maps(block: ir.Block) -> Iterator[ir.Op]:
    """The ops that no map encloses. Inside one, lanes and threads have a simpler use."""
    for op in block.ops:
        yield op
        for region in () if isinstance(op, ir.Map) else op.regions:
            yield from outside_maps(region)


def _loops(program: ir.Program) -> list[ir.Loop]:
    return [op for op in outside_maps(program.body) if isinstance(op, ir.Loop)]


def _may_be_sweep(op: ir.Loop) -> bool:
    inner = skew.inner_loop(op)
    if inner is None or not inner.body.has(ir.Store):
        return False
    sides = costs.trips(op), costs.trips(inner)
    return is_forced() or (min(sides) >= _LEAST_SIDE and sides[0] * sides[1] >= _LEAST_CELLS)


def _may_be_scan(op: ir.Loop) -> bool:
    if not scans.has_only_totals(op):
        return False
    sizes = (store.buffer.buffer.size for store in op.body.find(ir.Store) if not costs.is_guessed(op.count))
    length = max(sizes, default=0) if op.is_open else costs.trips(op) * _inner_trips(op)
    return is_forced() or length >= _LEAST_BLOCKS * _BLOCK


def _inner_trips(op: ir.Loop) -> float:
    return max((n for _, n in costs.weighted(op.body)), default=1)


def settle_checks(program: ir.Program) -> ir.Program:
    """Neither a sweep nor a scan may have checks, which one test before it can often settle."""
    loops = [op for op in _loops(program) if op.body.has(ir.Check)]
    return version_loops(program, [op for op in loops if _may_be_sweep(op) or _may_be_scan(op)])


def skew_sweeps(program: ir.Program) -> ir.Program:
    if not (loops := list(filter(_may_be_sweep, _loops(program)))):
        return program
    ints = Integers.of(program)
    sweeps = filter(None, (skew.sweep_of(ints, op) for op in loops))
    chosen = {x.outer: (x, _tiles(x.inner)) for x in sweeps}
    return skew.skew(program, ints, chosen, 1 if is_forced() else _LEAST_SIDE)


def _tiles(inner: ir.Loop) -> skew.Tiles:
    """Eight rows hide the latency of a light cell. A costly one repays lanes, which want more."""
    band = 8 if costs.Model().block(inner.body) < _COSTLY_CELL else 32
    return _FORCED_TILES if is_forced() else skew.Tiles(rows=64, steps=256, band=band)


def split_scans(program: ir.Program) -> ir.Program:
    """A block counts the iterations of inner loops too."""
    counts, blocks = ir.affine.counts_of(program.body), dict[ir.Op, int]()
    for op in _loops(program):
        is_free = _may_be_scan(op) and not any(op in x.inner() for x in blocks)
        if is_free and scans.is_scan(op, counts):
            blocks[op] = _FORCED_BLOCK if is_forced() else max(int(_BLOCK / _inner_trips(op)), 1)
    return scans.in_two_passes(program, blocks)
