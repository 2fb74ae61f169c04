"""Indices in the forms from which LLVM makes cheap addresses on a CPU."""

import functools
from collections.abc import Callable

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import dtypes, llvm
from loopax._src.base.dtypes import INT32
from loopax._src.base.llvm import I32, I64
from loopax._src.codegen.memory import Memory
from loopax._src.ir import Spread


class Addresses:
    def __init__(self, memory: Memory, held: Callable[[ir.Value], ll.Value]) -> None:
        """`held` gives the scalar that stands for a uniform or a consecutive value."""
        self.memory, self.b, self.schedule, self.held = memory, memory.b, memory.schedule, held
        self.innermost: ir.Repeat | None = None
        self.map: ir.Map | None = None  # whose iterations the lanes run
        self.defined_in = functools.cache(lambda loop: ir.homes(loop.body))

    def sum(self, terms: ir.affine.Terms) -> ll.Value:
        """A linear form of what is held, in 32 bits."""
        b, total = self.b, I32(0)
        for x, factor in terms.items():
            term = I32(1) if x is None else llvm.resize(b, self.held(x), I32)
            total = b.add(total, b.mul(term, I32(ir.Const(INT32, factor).value)))
        return total

    def stepping(self, op: ir.Access) -> ll.Value | None:
        """What is held for the index, in 64 bits: a fixed part, a constant and a multiple of the counter.

        LLVM then steps one pointer for many accesses. It cannot by itself, as 32-bit sums might wrap.
        """
        b, loop, spreads = self.b, self.innermost, self.schedule.spreads
        if loop is None or {op.index.dtype, loop.counter.dtype} != {INT32} or self.memory.frame.machine.gpu:
            return None
        terms = ir.linear_form(op.index, self.defined_in(loop))
        step, offset = terms.pop(loop.counter, 0), terms.pop(None, 0) if loop.most else 0
        travel = 0 if loop.counter in spreads else step * (loop.most or 2**31 - 1)
        lowest = -self.memory.group.most if op.index in spreads else 0
        # The fixed part is what the rest leaves of an index that is in range. It must fit its 32 bits.
        fits = dtypes.holds(
            INT32, lowest - max(travel, 0) - offset, op.buffer.buffer.size - min(travel, 0) - offset
        )
        if not fits or any(x in spreads and spreads[x] != Spread.CONSECUTIVE for x in terms):
            return None
        counter = llvm.resize(b, self.held(loop.counter), I64, signed=True)
        return b.add(b.add(b.sext(self.sum(terms), I64), b.mul(counter, I64(step))), I64(offset))

    def strided(self, op: ir.Access) -> tuple[ll.Value, int] | None:
        """The first lane's index and the step to the next, if the lanes' elements lie close together."""
        item = self.memory.items.get(op.buffer)
        if self.map is None or item is None or not item.is_dense:
            return None
        terms = ir.linear_form(op.index, self.defined_in(self.map))
        if (step := ir.affine.short_step(op, terms, self.map.counter, self.schedule.spreads)) is None:
            return None
        position = self.b.trunc(self.memory.group.position, I32)
        return self.b.add(self.sum(terms), self.b.mul(position, I32(step))), step
