"""Chooses the nests whose data outgrow the cache, and how to cut them."""

import math
from collections import defaultdict

from loopax._src import ir
from loopax._src.ir.footprint import Counts
from loopax._src.lower.analysis import costs
from loopax._src.lower.scheduler.loops import is_forced, outside_maps
from loopax._src.lower.transform import lagging, tiles

_LINE_BYTES = 64
_SECOND_CACHE, _TILE_BYTES = 2**19, 2**17
_LEAST_ROW, _LEAST_WIDTH = 32, 8  # iterations
_ROWS_PER_LAG, _LEAST_BLOCKS, _MOST_BLOCKS = 8, 8, 64


def lag_stencils(program: ir.Program) -> ir.Program:
    counts, chosen = ir.affine.counts_of(program.body), []
    serial = (op for op in outside_maps(program.body) if not isinstance(op, ir.Map))
    for block in (program.body, *(region for op in serial for region in op.regions)):
        for chain in lagging.chains(block, counts):
            rows, lag = max(member.op.static_count or 0 for member in chain), max(chain[-1].lag, 1)
            height = 2 * lag + 1 if is_forced() else max(_ROWS_PER_LAG * lag, rows // _MOST_BLOCKS)
            if rows >= height if is_forced() else rows >= _LEAST_BLOCKS * height and _outgrows(chain):
                chosen.append((chain, height))
    return lagging.with_lags(program, chosen)


def _outgrows(chain: list[lagging.Member]) -> bool:
    """Whether its arrays do not fit the cache, and its rows are long enough for lanes."""
    buffers = {buffer for member in chain for buffer in member.footprint.users}
    has_rows = all(any(costs.trips(op) >= _LEAST_ROW for op in x.op.body.find(ir.Map)) for x in chain)
    return has_rows and sum(buffer.buffer.nbytes for buffer in buffers) > 2 * _SECOND_CACHE


def tile_nests(program: ir.Program) -> ir.Program:
    counts, widths = ir.affine.counts_of(program.body), dict[ir.Op, int]()
    for op in outside_maps(program.body):
        inner = tiles.inner_map(op) if isinstance(op, ir.Map) else None
        if isinstance(op, ir.Map) and inner and (width := 3 if is_forced() else _width(op, inner, counts)):
            widths[op] = width
    return tiles.in_tiles(program, widths, counts)


def _width(outer: ir.Map, inner: ir.Map, counts: Counts) -> int | None:
    """The inner iterations of a tile, if the next outer iteration would find its data gone."""
    inside = ir.homes(inner.body)
    rows = defaultdict[ir.Value, dict[int, float]](dict)  # the bytes of an inner iteration, in each row
    shared = set()
    # Lanes go to the tile, unless it holds rows of its own for them.
    has_rows = any(not op.kinds and costs.trips(op) >= _LEAST_ROW for op in inner.body.find(ir.Map))
    for op in inner.body.find(ir.Load, ir.Store):
        assert isinstance(op, ir.Access)
        terms, size = ir.linear_form(op.index), op.buffer.dtype.itemsize
        steps = {x: abs(factor) for x, factor in terms.items() if x in inside and factor}
        if op.buffer in inside or inner.counter not in steps or any(x not in counts for x in steps):
            continue
        down = abs(terms[outer.counter])
        elements = math.prod(counts[x] for x in steps if x is not inner.counter)
        rows[op.buffer][round(terms[None] / down) if down else 0] = elements * min(
            min(steps.values()) * size, _LINE_BYTES
        )
        # Lanes on the outer map already share a row that streams past them all.
        streams = not has_rows and steps[inner.counter] > min(steps.values())
        if not streams and (down * size < _LINE_BYTES or len(rows[op.buffer]) > 1):
            shared.add(op.buffer)
    nbytes = {buffer: sum(row.values()) for buffer, row in rows.items()}
    each, reused = sum(nbytes.values()), sum(nbytes[buffer] for buffer in shared)
    if costs.trips(outer) < _LEAST_WIDTH or each * costs.trips(inner) <= _SECOND_CACHE or reused < each / 3:
        return None
    width = max(2 ** int(math.log2(max(_TILE_BYTES / each, 1))), _LEAST_WIDTH if has_rows else _LEAST_ROW)
    return width if 2 * width <= costs.trips(inner) else None
