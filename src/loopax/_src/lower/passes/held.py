"""Holds in a register an element that each iteration of a loop reads and writes, as in `c[i, j] += x[k]`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from loopax._src import ir


class _Held(NamedTuple):
    before: list[ir.Op]  # what computes the indices
    loads: list[ir.Load]  # the first of each element


def hold_elements(program: ir.Program) -> ir.Program:
    chosen = {op: held for op in program.body.find(ir.Loop) if (held := _held(op)).loads}
    return ir.prune(_Hold(chosen).run(program)) if chosen else program


def _held(loop: ir.Loop) -> _Held:
    held = _Held([], [])
    if not any(isinstance(op, ir.Store) for op in loop.body.ops):
        return held
    moving, own, users = set(ir.homes(loop.body)), set(loop.body.ops), defaultdict(list)
    for op in loop.inner():
        for buffer in {*op.reads, *op.writes}:
            users[buffer].append(op)

    def is_like(op: ir.Op, load: ir.Load) -> bool:
        is_plain = isinstance(op, ir.Load) or (isinstance(op, ir.Store) and not op.combine)
        return is_plain and op in own and op.operands[1] == load.index

    for op in loop.body.ops:
        if any(isinstance(inner, ir.Check) for inner in (op, *op.inner())):
            break  # it may guard the loads that follow
        if isinstance(op, ir.Apply) and op.kind != "assume" and moving.isdisjoint(op.args):
            held.before.append(op)
            moving.remove(op.result)
        elif isinstance(op, ir.Load) and moving.isdisjoint(op.operands):
            first, *others = users[op.buffer]
            if first is op and any(x.writes for x in others) and all(is_like(x, op) for x in others):
                held.loads.append(op)
    return held


class _Hold(ir.Rewriter):
    def __init__(self, chosen: dict[ir.Loop, _Held]) -> None:
        super().__init__()
        self.chosen = chosen
        self.elements: dict[ir.Value, ir.Value] = {}  # what the held element of each buffer is now

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Load) and op.buffer in self.elements:
            return [self.elements[op.buffer]]
        if isinstance(op, ir.Store) and op.buffer in self.elements:
            self.elements[op.buffer] = self[op.value]
            return []
        return super().rewrite(op)

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op not in self.chosen:
            return super().loop(op)
        b, (before, loads), own = self.b, self.chosen[op], len(op.results)
        count, go, *inits = self.values(op.operands)

        def step(i: ir.Value, params: list[ir.Value]) -> list[ir.Value]:
            self.elements.update(zip((x.buffer for x in loads), params[own:], strict=True))
            return [*self.block(op.body, i, *params[:own]), *(self.elements.pop(x.buffer) for x in loads)]

        def run() -> list[ir.Value]:
            self.block(ir.Block((), tuple(before), ()))
            places = [self.values(x.operands) for x in loads]
            found = b.loop(count, go, [*inits, *(b.load(*x) for x in places)], step, **ir.fields_of(op))
            for (buffer, index), x in zip(places, found[own:], strict=True):
                b.store(buffer, index, x)
            return found[:own]

        return b.if_(b.op("and", go, b.op("lt", 0, count)), run, lambda: inits)
