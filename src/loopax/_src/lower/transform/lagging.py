"""Runs neighbouring maps over the rows of a grid in one pass, as for the sweeps of a stencil.

Note [Lagging]. A map that needs its neighbours' rows cannot be fused with the one before. But it can follow
a few rows behind, while those are still in the cache. Threads take blocks of rows. In each, a map with a lag
of n leaves out the first n rows and the last n, which depend on other blocks, and does them afterwards.
A local that only passes each row on to a later map shrinks to the rows that are under way.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.ir.footprint import Counts, Footprint, Row

_MOST_LAG = 4  # rows
_MOST_OPS = 600  # of a chain; its code is written twice


class Member(NamedTuple):
    footprint: Footprint[ir.Map]
    lag: int

    @property
    def op(self) -> ir.Map:
        return self.footprint.op


class _Ring(NamedTuple):
    row: Row
    lag: int  # of the map that reads it
    turning: int  # rows that are used again and again

    @property
    def rows(self) -> int:
        return 2 * self.lag + self.turning


def chains(block: ir.Block, counts: Counts) -> Iterator[list[Member]]:
    """Runs of maps that share arrays, and can all move down to the last."""
    chain: list[Member] = []
    for op in block.ops:
        is_unwritten = isinstance(op, ir.Load) and not any(op.buffer in x.footprint.written for x in chain)
        if ir.is_pure(op) or isinstance(op, ir.Alloc) or is_unwritten:
            continue
        footprint = Footprint(op, counts) if isinstance(op, ir.Map) and _is_plain(op) else None
        if footprint and (lag := _lag(chain, footprint)) is not None:
            chain.append(Member(footprint, lag))
            continue
        if len(chain) > 1:
            yield chain
        chain = [Member(footprint, 0)] if footprint else []
    if len(chain) > 1:
        yield chain


def _is_plain(op: ir.Map) -> bool:
    """Whether it is a nest of maps whose order shows in no rounding and no failure."""
    simple = (ir.Map, ir.If, ir.Apply, ir.Load, ir.Store)
    return (
        bool(op.static_count)
        and not op.kinds
        and op.body.has(ir.Map)
        and all(isinstance(inner, simple) for inner in op.inner())
        and not any(store.combine for store in op.body.find(ir.Store))
    )


def _lag(chain: Sequence[Member], new: Footprint[ir.Map]) -> int | None:
    """By how many rows `new` must follow the first of the chain, if it can."""
    shared = [(old, buffer) for old in chain for buffer in old.footprint.users if buffer in new.users]
    size = sum(1 for op in (new.op, *(old.op for old in chain)) for _ in op.inner())
    if not shared or size > _MOST_OPS or new.op.count.dtype != chain[0].op.count.dtype:
        return None
    lag = chain[-1].lag
    for old, buffer in shared:
        if buffer in old.footprint.written or buffer in new.written:
            x, y = old.footprint.row(buffer), new.row(buffer)
            if x is None or y is None or (x.base, x.stride) != (y.base, y.stride) or x.stride <= 0:
                return None
            span = max(x.start + x.size - y.start, y.start + y.size - x.start)
            lag = max(lag, old.lag + (span - 1) // x.stride)
    return lag if lag <= _MOST_LAG else None


def with_lags(program: ir.Program, chosen: Sequence[tuple[list[Member], int]]) -> ir.Program:
    """Each chain comes with the rows of a block: at least twice its greatest lag, and at most all."""
    return ir.prune(_Lags(program, chosen).run(program)) if chosen else program


class _Lags(ir.Rewriter):
    def __init__(self, program: ir.Program, chosen: Sequence[tuple[list[Member], int]]) -> None:
        super().__init__()
        self.chosen = {chain[-1].op: (chain, height) for chain, height in chosen}
        self.moved = {member.op for chain, _ in chosen for member in chain[:-1]}
        self.uses = ir.use_counts(program.body)
        self.places: dict[ir.Value, tuple[Row, ir.Value, ir.Value]] = {}  # a ring's row, counter and start

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Load | ir.Store) and op.buffer in self.places:
            row, counter, start = self.places[op.buffer]
            offset = self.b.index(self[op.buffer], row.offset(self, op.index, counter))
            return self.access(op, self[op.buffer], self.b.op("add", offset, start))
        return super().rewrite(op)

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op in self.chosen:
            self._emit(*self.chosen[op])
        return [] if op in self.chosen or op in self.moved else super().map(op)

    def _rings(self, chain: Sequence[Member]) -> Iterator[tuple[ir.Value, _Ring]]:
        for first in chain:
            for buffer in first.footprint.written:
                users = [member for member in chain if buffer in member.footprint.users]
                is_own = self.uses[buffer] == sum(len(x.footprint.users[buffer]) for x in users)
                is_fresh = isinstance(buffer.op, ir.Alloc) and not buffer.op.zeroed
                row, *others = {member.footprint.row(buffer) for member in users}
                if is_own and is_fresh and row and not others and row.is_private and users[0] is first:
                    is_all = all(x.op.count == first.op.count for x in users)
                    if is_all and row.size * (first.op.static_count or 0) == buffer.buffer.size:
                        yield buffer, _Ring(row, users[-1].lag, users[-1].lag - first.lag + 1)

    def _emit(self, chain: Sequence[Member], height: int) -> None:
        b, count = self.b, max(member.op.static_count or 0 for member in chain)
        number, blocks = functools.partial(ir.Const, chain[0].op.count.dtype), count // height
        rings = dict(self._rings(chain))
        self.env.update((x, b.alloc(x.dtype, blocks * r.rows * r.row.size)) for x, r in rings.items())

        def rows_of(block: ir.Value) -> ir.Value:
            """The last block takes what is left over."""
            return b.op("select", b.op("eq", block, blocks - 1), number(height + count % height), height)

        def row(member: Member, block: ir.Value, k: ir.Value, is_due: ir.Value) -> None:
            i = b.op("add", b.op("mul", block, height), k)
            exists = ir.TRUE if member.op.static_count == count else b.op("lt", i, member.op.count)
            self._place(rings, member, block, k, rows_of(block))
            b.if_(b.op("and", is_due, exists), lambda: self.block(member.op.body, i), list)

        def step(block: ir.Value, turn: ir.Value) -> None:
            for member in chain:
                is_due = b.op("le", 2 * member.lag, turn) if member.lag else ir.TRUE
                row(member, block, b.op("sub", turn, member.lag), is_due)

        def ends(member: Member, block: ir.Value) -> None:
            def end(k: ir.Value) -> None:
                late = b.op("add", k, b.op("sub", rows_of(block), 2 * member.lag))
                row(member, block, b.op("select", b.op("lt", k, member.lag), k, late), ir.TRUE)

            b.repeat(number(2 * member.lag), end)

        def middle(block: ir.Value) -> None:
            b.repeat(rows_of(block), functools.partial(step, block), bound=2 * height)

        b.map(number(blocks), middle, origin=ir.Origin.of_all(member.op.origin for member in chain))
        for member in chain:
            if member.lag:
                b.map(number(blocks), functools.partial(ends, member), origin=member.op.origin)
        self.places = {}

    def _place(
        self, rings: Mapping[ir.Value, _Ring], member: Member, block: ir.Value, k: ir.Value, rows: ir.Value
    ) -> None:
        """Finds row k of a block in each ring. The rows at both ends keep places of their own."""
        b = self.b
        for buffer, ring in rings.items():
            late = b.op("add", b.op("sub", k, rows), 2 * ring.lag)
            turning = b.op("add", b.op("mod", k, ring.turning), 2 * ring.lag)
            slot = b.op("select", b.op("lt", late, ring.lag), turning, late)
            slot = b.op("select", b.op("lt", k, ring.lag), k, slot)
            slot = b.index(self[buffer], b.op("add", b.op("mul", block, ring.rows), slot))
            self.places[buffer] = ring.row, member.op.counter, b.op("mul", slot, ring.row.size)
