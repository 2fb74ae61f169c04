"""What a map needs before threads can share it: no reductions, and no updates that collide."""

import math
from collections.abc import Callable, Mapping, Sequence

from loopax._src import ir
from loopax._src.ir import reductions
from loopax._src.ir.expand import Terms, ceiling

MOST_TERMS = 4096
_MOST_COPIES = 16
_CYCLES_PER_ELEMENT = 2  # of work that it takes to pay for each element of a copy
_CACHED_BYTES = 2**20  # a larger copy is zeroed, filled and merged at the pace of a slower cache

Body = Callable[[ir.Value], Sequence[ir.Value] | None]
Emit = Callable[[ir.Value, Body], object]
"""Emits a map with no reductions, given its count and its body."""


def can_store_terms(op: ir.Map) -> bool:
    is_short = op.most is not None and op.most <= MOST_TERMS
    goes_on = set(op.kinds) <= set(reductions.FOLDS) and (op.width == 1 or not reductions.has_order(op))
    return is_short or goes_on


def through_terms(
    b: ir.Builder,
    op: ir.Map,
    count: ir.Value,
    inits: Sequence[ir.Value],
    terms: Terms,
    emit: Emit,
    reduce: Callable[[ir.Value, Sequence[ir.Value], Terms], list[ir.Value]],
) -> list[ir.Value]:
    """One map stores the terms, and `reduce` then combines them in the order of `op`."""
    size = min(op.most or MOST_TERMS, MOST_TERMS)
    arrays = [b.alloc(x.dtype, size) for x in op.body.yields]

    def piece(start: ir.Value, length: ir.Value, totals: Sequence[ir.Value]) -> list[ir.Value]:
        def store(i: ir.Value) -> list[ir.Value]:
            for array, x in zip(arrays, terms(b.op("add", i, start)), strict=True):
                b.store(array, i, x)
            return []

        emit(length, store)
        return reduce(length, totals, lambda i: [b.load(array, i) for array in arrays])

    def step(k: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
        start = b.op("mul", k, size)
        return [ir.TRUE, *piece(start, b.op("min", b.op("sub", count, start), size), totals)]

    if op.most is not None and op.most <= size:
        return piece(ir.Const(count.dtype, 0), count, inits)
    return b.loop(ceiling(b, count, size), ir.TRUE, inits, step, bound=op.most and math.ceil(op.most / size))


def copies_for(colliding: Mapping[ir.Value, str], cycles: float, groups: float) -> int:
    """How many parts to cut a map into, if each needs a copy of these buffers. One means none pays."""
    if not set(colliding.values()) <= set(reductions.FOLDS):
        return 1
    each = _CYCLES_PER_ELEMENT * (1 if sum(x.buffer.nbytes for x in colliding) <= _CACHED_BYTES else 4)
    affordable = cycles / (each * sum(buffer.buffer.size for buffer in colliding) + 200)
    return 1 << int(math.log2(max(min(affordable, groups, _MOST_COPIES), 1)))


def with_copies(
    rewriter: ir.Rewriter,
    count: ir.Value,
    colliding: Mapping[ir.Value, str],
    parts: int,
    spreading: ir.Spreading,
    terms: Body,
    emit: Emit,
    fill: Emit,
    origin: ir.Origin | None,
) -> None:
    """Each part of the iterations updates a copy of its own. The copies then meet in order.

    `emit` emits a part's map, and `fill` a map that only moves elements.
    """
    b, originals = rewriter.b, {old: rewriter[old] for old in colliding}
    kept = {old: b.alloc(old.dtype, parts * old.buffer.size) for old in colliding}
    share = ceiling(b, count, parts)

    def size_of(buffer: ir.Value) -> ir.Value:
        return b.index(buffer, buffer.buffer.size)

    def slot(old: ir.Value, part: ir.Value | int, i: ir.Value) -> ir.Value:
        return b.op("add", b.index(kept[old], i), b.op("mul", b.index(kept[old], part), old.buffer.size))

    def run(part: ir.Value) -> None:
        own = {
            old: b.alloc(old.dtype, old.buffer.size, zeroed=kind == "add") for old, kind in colliding.items()
        }
        for old, kind in colliding.items():
            if kind != "add":
                fill(size_of(old), lambda i: b.store(own[old], i, reductions.identity(kind, old.dtype)))  # noqa: B023
        rewriter.env.update(own)
        start = b.op("min", b.op("mul", b.convert(part, count.dtype), share), b.op("max", count, 0))
        emit(b.op("min", b.op("sub", count, start), share), lambda i: terms(b.op("add", i, start)))
        rewriter.env.update(originals)
        for old in colliding:
            fill(size_of(old), lambda i: b.store(kept[old], slot(old, part, i), b.load(own[old], i)))  # noqa: B023

    b.map(parts, run, spreading=spreading, origin=origin)
    for old, kind in colliding.items():

        def merge(i: ir.Value, old: ir.Value = old, kind: str = kind) -> list[ir.Value]:
            total = b.load(kept[old], slot(old, 0, i))
            for part in range(1, parts):
                total = b.op(kind, total, b.load(kept[old], slot(old, part, i)))
            b.store(originals[old], i, total, kind)
            return []

        fill(size_of(old), merge)
