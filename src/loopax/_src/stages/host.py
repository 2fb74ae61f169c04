"""A stage that runs on the host, as a program for the CPU's own scheduler. See Note [Stages]."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base.dtypes import INT32
from loopax._src.ir import expand, reductions


class Offloaded(NamedTuple):
    """An array that it changes has an input and an output, unless it is a sum over the items."""

    program: ir.Program
    layouts: dict[ir.Value, ir.Layout]
    updates: tuple[tuple[ir.Value, ir.Value], ...]  # as in a `Launch`
    passed: ir.Value | None  # an output that is 1 in each item that does not fail here
    work: float

    @property
    def modes(self) -> list[ir.Value]:
        return [x for x in self.program.params if x.buffer.kind == "out" and x is not self.passed]


def offloaded(
    program: ir.Program, layouts: Mapping[ir.Value, ir.Layout], rank: int, work: float
) -> Offloaded:
    """A stage may read its outputs, and write only part of them. A launch may do neither."""
    b, layouts = ir.Builder(), dict(layouts)
    changed = [x for x in program.params if x.buffer.kind == "out" and not layouts[x].is_shared]
    olds = {x: ir.Value(dataclasses.replace(x.buffer, kind="in")) for x in changed}
    copies = {x: b.alloc(x.dtype, x.buffer.size) for x in changed}
    for x, old in olds.items():
        b.copy(copies[x], old)
        layouts[old] = layouts[x]
    ir.Rewriter(b, dict(copies)).block(program.body)
    for x, copy in copies.items():
        b.copy(x, copy)
    if passed := ir.Value(ir.Buffer(INT32, 1, "out")) if program.body.has(ir.Check) else None:
        b.store(passed, 0, ir.Const(INT32, 1))
        layouts[passed] = ir.Layout((1,), tuple(range(rank)))
    program = dataclasses.replace(program, params=tuple(layouts), body=b.scope.finish())
    return Offloaded(program, layouts, tuple(olds.items()), passed, work)


class Settled(ir.Rewriter):
    """Keeps the order of sums that are cut into blocks already.

    The CPU's scheduler would take a short block for a whole sum, and add its terms in order.
    """

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op.width == 1 or not reductions.has_order(op):
            return super().map(op)
        b, count, whole = self.b, self[op.count], super().map

        def short() -> list[ir.Value]:
            return expand.as_loop(b, op, count, self.values(op.inits), lambda i: self.block(op.body, i))

        return b.if_(b.op("le", count, reductions.SHORT), short, lambda: whole(op))
