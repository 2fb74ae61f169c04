"""Cuts the inner map of a nest into tiles, and runs the whole outer map on one tile after another.

What one outer iteration shares with the next is then still in the cache. What they all read is first copied
into one piece, with the inner iterations side by side, so that lanes find it there with no gather.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.ir.expand import ceiling
from loopax._src.ir.footprint import Counts, reach

_MOST_COPIED_BYTES = 2**21


def inner_map(outer: ir.Map) -> ir.Map | None:
    """The map that is all the work of `outer`, if no rounding or failure shows the order of the two."""
    *before, inner = outer.body.ops or (None,)
    if not isinstance(inner, ir.Map) or outer.kinds or inner.kinds or inner.count in ir.homes(outer.body):
        return None
    written, own = {buffer for op in inner.inner() for buffer in op.writes}, ir.homes(inner.body)
    can_repeat = all(
        ir.is_pure(op) or (isinstance(op, ir.Load) and op.buffer not in written) for op in before
    )
    simple = (ir.Repeat, ir.If, ir.Apply, ir.Load, ir.Store, ir.Alloc)
    is_plain = all(isinstance(op, simple) for op in inner.inner())
    adds = any(store.combine and store.buffer not in own for store in inner.body.find(ir.Store))
    return inner if can_repeat and is_plain and not adds else None


def _fixed_walks(outer: ir.Map, inner: ir.Map, width: int, counts: Counts) -> dict[ir.Load, list[ir.Value]]:
    """The loads that walk all of one small block in each outer iteration, with their loops' counters."""
    written, inside = {buffer for op in inner.inner() for buffer in op.writes}, ir.homes(outer.body)
    trips = {op.counter: op.static_count for op in inner.body.find(ir.Repeat) if op.is_counted}
    found: dict[ir.Load, list[ir.Value]] = {}
    for op in inner.body.find(ir.Load):
        terms, buffer = ir.linear_form(op.index), op.buffer.buffer
        counters = [x for x, factor in terms.items() if x and factor and x is not inner.counter]
        is_fixed = op.buffer not in written and op.buffer not in inside and outer.counter not in counters
        exists = not buffer.is_unbounded and reach(terms, terms, counts).lies_within(buffer.size)
        nbytes = math.prod(trips.get(x) or math.inf for x in counters) * width * op.buffer.dtype.itemsize
        if is_fixed and exists and terms[inner.counter] and counters and nbytes <= _MOST_COPIED_BYTES:
            found[op] = counters
    return found


def in_tiles(program: ir.Program, widths: Mapping[ir.Op, int], counts: Counts) -> ir.Program:
    return ir.prune(_Tiles(widths, counts).run(program)) if widths else program


class _Tile(NamedTuple):
    counter: ir.Value  # of the old inner map
    column: ir.Value  # stands for the place within the tile
    first: ir.Value
    length: ir.Value

    def enter(self, rewriter: ir.Rewriter, j: ir.Value) -> ir.Value:
        rewriter.bind((self.column, self.counter), (j, rewriter.b.op("add", j, self.first)))
        return rewriter[self.counter]


class _Tiles(ir.Rewriter):
    def __init__(self, widths: Mapping[ir.Op, int], counts: Counts) -> None:
        super().__init__()
        self.widths, self.counts = widths, counts
        self.copies: dict[ir.Op, tuple[ir.Value, list[tuple[ir.Value, int]]]] = {}  # each with its strides

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        return [self.b.load(*self._place(op))] if op in self.copies else super().rewrite(op)

    def _place(self, op: ir.Op) -> tuple[ir.Value, ir.Value]:
        copy, strides = self.copies[op]
        return copy, ir.affine.evaluate(self.b, ((self[x], n) for x, n in strides), copy.buffer.index_type)

    def _copy(self, op: ir.Load, counters: Sequence[ir.Value], width: int, tile: _Tile) -> None:
        b, sizes = self.b, [self.counts[x] for x in counters] + [width]
        strides = [(x, math.prod(sizes[k + 1 :])) for k, x in enumerate((*counters, tile.column))]
        self.copies[op] = b.alloc(op.buffer.dtype, math.prod(sizes)), strides

        def element(j: ir.Value) -> None:
            tile.enter(self, j)
            terms = ((x and self[x], n) for x, n in ir.linear_form(op.index).items() if n)
            x = b.load(self[op.buffer], ir.affine.evaluate(b, terms, op.index.dtype))
            b.store(*self._place(op), x)

        def nest(rest: Sequence[ir.Value]) -> None:
            def turn(k: ir.Value) -> None:
                self.env[rest[0]] = k
                nest(rest[1:])

            if rest:
                b.repeat(ir.Const(rest[0].dtype, self.counts[rest[0]]), turn)
            else:
                b.map(tile.length, element, bound=width)

        nest(counters)

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op not in self.widths:
            return super().map(op)
        b, width, (*before, inner) = self.b, self.widths[op], op.body.ops
        assert isinstance(inner, ir.Map)
        count = self[inner.count]

        def run(k: ir.Value) -> None:
            first = b.op("mul", k, width)
            is_full = inner.static_count is not None and inner.static_count % width == 0
            length = ir.Const(k.dtype, width) if is_full else b.op("min", b.op("sub", count, first), width)
            tile = _Tile(inner.counter, ir.Value(k.type), first, length)
            for load, counters in _fixed_walks(op, inner, width, self.counts).items():
                self._copy(load, counters, width, tile)

            def row(i: ir.Value) -> None:
                self.block(ir.Block(op.body.params, tuple(before), ()), i)
                b.map(
                    length,
                    lambda j: self.block(inner.body, tile.enter(self, j)),
                    bound=width,
                    origin=inner.origin,
                )

            b.map(self[op.count], row, **ir.fields_of(op))

        b.map(ceiling(b, count, width), run, bound=inner.most and -(-inner.most // width), origin=op.origin)
        return []
