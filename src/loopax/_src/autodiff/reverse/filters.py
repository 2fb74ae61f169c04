"""Unrolls the loops over a small filter's taps, so that its adjoint gathers as that of a stencil does."""

import math
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.autodiff.reverse.linearity import Parts
from loopax._src.base import limits

_MOST_TAPS, _MOST_OPS = 49, 24  # in all, and for each
_LEAST_POSITIONS = 2**12


def unroll_filters(parts: Parts) -> Parts:
    loads = (op for op in parts.program.body.find(ir.Load) if op.buffer in parts.linear)
    chosen = {loop for op in loads for loop in _taps(parts, op)}
    return parts.of(_Unroll(chosen).run(parts.program)) if chosen else parts


def _taps(parts: Parts, op: ir.Load) -> list[ir.Repeat]:
    """The short loops around `op` that slide its index as the maps around them do."""
    repeats = parts.nesting.repeats(op)
    terms, taps = ir.linear_form(op.index) if len(repeats) > 1 else {}, []
    while repeats and repeats[0].is_counted and 0 < (repeats[0].static_count or 0) <= limits.SMALL:
        taps.append(repeats.pop(0))
    grid = [x for x in repeats if isinstance(x, ir.Map) and x.static_count]
    strides = {abs(terms.get(x.counter, 0)) for x in grid} - {0}
    slides = any(abs(terms.get(x.counter, 0)) in strides for x in taps)
    if not slides or math.prod(x.static_count or 0 for x in grid) < _LEAST_POSITIONS:
        return []
    is_small = math.prod(x.static_count or 0 for x in taps) <= _MOST_TAPS
    return taps if is_small and sum(1 for _ in taps[-1].inner()) <= _MOST_OPS else []


class _Unroll(ir.Rewriter):
    def __init__(self, chosen: set[ir.Repeat]) -> None:
        super().__init__()
        self.chosen = chosen

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Repeat) and op in self.chosen:
            counters = [ir.Const(op.count.dtype, i) for i in range(op.static_count or 0)]
            return ir.expand.unrolled(self, op, counters)
        return super().rewrite(op)
