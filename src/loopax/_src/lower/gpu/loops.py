"""Frees loops of what would keep them on one thread, or give them another launch in each step."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir.footprint import Footprint

_LOOSE = 64  # times more iterations than a nest can have, at which its bounds are of no use


def count_swaps(program: ir.Program) -> ir.Program:
    """Computes from the counter the integers that alternate, as the slots of arrays that are swapped do."""
    found = {op: swaps for op in program.body.find(ir.Loop) if (swaps := _swaps(op))}
    return ir.prune(_Swaps(found).run(program)) if found else program


def _swaps(op: ir.Loop) -> dict[ir.Carry, ir.Const]:
    """Each carry that has its init after an even number of steps, with the constant that it has between."""
    carries = [x for x in op.carries if isinstance(x.init, ir.Const) and dtypes.is_int(x.init.dtype)]
    if not (carries and op.is_counted) or op.reverse or op.count == ir.FOREVER:
        return {}

    def step(state: Sequence[ir.Value]) -> list[ir.Value]:
        folder = ir.Rewriter(env={x.param: value for x, value in zip(carries, state, strict=True)})
        folder.block(ir.Block((), tuple(x for x in op.body.ops if isinstance(x, ir.Apply)), ()))
        return folder.values(x.next for x in carries)

    while carries:  # those that are left must not need the others
        odd = step([x.init for x in carries])
        steps = zip(carries, odd, step(odd), strict=True)
        found = {x: between for x, between, even in steps if isinstance(between, ir.Const) and even == x.init}
        if len(found) == len(carries):
            return found
        carries = list(found)
    return {}


class _Swaps(ir.Rewriter):
    def __init__(self, swaps: dict[ir.Loop, dict[ir.Carry, ir.Const]]) -> None:
        super().__init__()
        self.swaps = swaps

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if not (swaps := self.swaps.get(op)):
            return super().loop(op)
        b, count = self.b, self[op.count]

        def after(steps: ir.Value, values: Sequence[ir.Value]) -> list[ir.Value]:
            is_odd = b.op("ne", b.op("and", steps, 1), 0)
            return [
                b.op("select", is_odd, swaps[x], x.init) if x in swaps else value
                for x, value in zip(op.carries, values, strict=True)
            ]

        def step(i: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            return self.block(op.body, i, *after(i, values))

        results = b.loop(count, ir.TRUE, self.values(op.inits), step, **ir.rewrite.fields_of(op))
        return after(b.op("max", count, 0), results)


def as_maps(program: ir.Program) -> ir.Program:
    """A backward sweep often loses what made its loop serial, such as a sum that keeps Python's order."""
    counts = ir.affine.counts_of(program.body)

    def is_free(op: ir.Loop) -> bool:
        if op.inits or not op.is_counted or op.count == ir.FOREVER or op.body.has(ir.Print):
            return False
        footprint = Footprint(op, counts)
        return all(map(footprint.is_private, footprint.written))

    free = set(filter(is_free, program.body.find(ir.Loop)))
    return _Maps(free).run(program) if free else program


class _Maps(ir.Rewriter):
    def __init__(self, free: set[ir.Loop]) -> None:
        super().__init__()
        self.free = free

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op not in self.free:
            return super().loop(op)
        body = dataclasses.replace(op.body, yields=())
        return self.b.map(self[op.count], lambda i: self.block(body, i), bound=op.bound, origin=op.origin)


def collapse_loose_nests(program: ir.Program) -> ir.Program:
    """Makes one map of a nest that fills an array of run-time shape, where any length may be the capacity.

    No two iterations store to one element, so the array's size bounds them all together.
    """
    is_loose = any(op.static_count is None for op in program.body.find(ir.Map))
    return ir.prune(_Collapse().run(program)) if is_loose else program


def _perfect_nest(outer: ir.Map) -> list[ir.Map]:
    """Each of its maps ends the one before, after pure ops, and has a count that no counter goes into."""
    nest, moving = [outer], {outer.counter}
    while (ops := nest[-1].body.ops) and isinstance(inner := ops[-1], ir.Map) and not inner.kinds:
        for op in ops[:-1]:
            moving.update(() if moving.isdisjoint(op.operands) else op.results)
        if inner.count in moving or not all(isinstance(op, ir.Apply) for op in ops[:-1]):
            break
        moving.add(inner.counter)
        nest.append(inner)
    return nest


class _Collapse(ir.Rewriter):
    def map(self, op: ir.Map) -> list[ir.Value]:
        b, nest = self.b, [] if op.kinds or op.body.has(ir.Check) else _perfect_nest(op)
        stores = (
            [x for x in nest[-1].body.ops if isinstance(x, ir.Store) and not x.combine] if nest[1:] else []
        )
        sizes = (x.buffer.buffer.size for x in stores if x.buffer not in ir.homes(op.body))
        if _LOOSE * (most := min(sizes, default=math.inf)) >= math.prod(x.most or math.inf for x in nest):
            return super().map(op)
        dtype = dtypes.index_type(int(most))
        for x in nest[:-1]:  # for the counts
            self.block(ir.Block(x.body.params, x.body.ops[:-1], ()), ir.Const(x.counter.dtype, 0))
        counts = [b.convert(b.op("max", self[x.count], 0), dtype) for x in nest]

        def body(k: ir.Value) -> None:
            places = []
            for count in counts[:0:-1]:
                places.append(b.op("rem", k, count))
                k = b.op("div", k, count)
            for x, i in zip(nest, [k, *places[::-1]], strict=True):
                ops = x.body.ops if x is nest[-1] else x.body.ops[:-1]
                self.block(ir.Block(x.body.params, ops, ()), b.convert(i, x.counter.dtype))

        total = functools.reduce(functools.partial(b.op, "mul"), counts)
        return b.map(total, body, bound=int(most), origin=ir.Origin.of_all([x.origin for x in nest]))
