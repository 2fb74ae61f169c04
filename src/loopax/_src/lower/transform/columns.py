"""Transposes an array once, where an inner map would stage the same rows of it again and again.

In pairwise distances, lanes run along the rows of `y` for each row of `x`. They can then read `y.T` directly.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopax._src import ir
from loopax._src.lower.analysis import costs
from loopax._src.lower.scheduler.options import Options
from loopax._src.lower.transform.staging import Stage

_LEAST_REPEATS = 8
_MOST_BYTES = 2**19  # from a slower cache, so many streams would outrun the prefetcher
_PADDING = 8  # elements, which keep columns whose length is a power of two out of one set of the cache


def transpose_shared_rows(program: ir.Program, options: Options) -> ir.Program:
    rewriter = _Columns()
    for op, stage, around in _staged(program.body, options, ()):
        if _has_fixed_rows(stage, op) and (loop := _rereading(stage.buffer, around)):
            rewriter.ahead[loop].append((op, stage))
    return rewriter.run(program) if rewriter.ahead else program


_Nest = tuple[ir.Repeat, ...]


def _staged(block: ir.Block, options: Options, around: _Nest) -> Iterator[tuple[ir.Map, Stage, _Nest]]:
    """The stages of the maps that are likely to get lanes, with the loops around them."""
    for op in block.ops:
        best = min(options.of(op), key=lambda x: x.cycles) if isinstance(op, ir.Map) else None
        if best is None or best.lanes == 1:
            for region in op.regions:
                # A branch may be rare, so the loops outside it do not count.
                yield from _staged(region, options, (*around, op) if isinstance(op, ir.Repeat) else ())
        elif best.op is op:
            yield from ((best.op, stage, around) for stage in best.stages)


def _has_fixed_rows(stage: Stage, op: ir.Map) -> bool:
    """Whether they lie in the same place in every run of `op`, and exist even if it never runs."""
    buffer, row, count = stage.buffer.buffer, stage.row, op.static_count
    return (
        not (row.base or buffer.is_unbounded)
        and count is not None
        and 0 <= row.start <= buffer.size - (count - 1) * row.stride - row.size
        and count * row.size * buffer.dtype.itemsize <= _MOST_BYTES
    )


def _rereading(buffer: ir.Value, around: _Nest) -> ir.Repeat | None:
    """The outermost loop that leaves `buffer` alone, if that repeats enough."""
    for depth, loop in enumerate(around):
        if not any(buffer in (*op.writes, *op.results) for op in loop.inner()):
            return loop if math.prod(map(costs.trips, around[depth:])) >= _LEAST_REPEATS else None
    return None


class _Columns(ir.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.ahead: defaultdict[ir.Op, list[tuple[ir.Map, Stage]]] = defaultdict(list)  # of each loop
        self.moved: dict[ir.Op, tuple[ir.Map, Stage, ir.Value]] = {}

    def _transpose(self, op: ir.Map, stage: Stage) -> None:
        b, row, count = self.b, stage.row, op.static_count
        assert count is not None
        local = b.alloc(stage.buffer.dtype, row.size * (count + _PADDING))

        def element(j: ir.Value, k: ir.Value) -> None:
            terms = [(j, row.stride), (k, 1), (None, row.start)]
            x = b.load(self[stage.buffer], ir.affine.evaluate(b, terms, stage.buffer.buffer.index_type))
            b.store(local, self._place(local, stage, j, k), x)

        b.map(count, lambda j: b.repeat(row.size, lambda k: element(j, k)))
        self.moved |= dict.fromkeys(stage.accesses, (op, stage, local))

    def _place(self, local: ir.Value, stage: Stage, j: ir.Value, k: ir.Value) -> ir.Value:
        b = self.b
        return b.op(
            "add", b.op("mul", b.index(local, k), local.buffer.size // stage.row.size), b.index(local, j)
        )

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        for found in self.ahead.get(op, ()):
            self._transpose(*found)
        if not (isinstance(op, ir.Load) and op in self.moved):
            return super().rewrite(op)
        around, stage, local = self.moved[op]
        k = stage.row.offset(self, op.index, around.counter)
        return [self.b.load(local, self._place(local, stage, self[around.counter], k))]
