"""Spreads the maps of an item over a warp or a block.

Note [Teams]. The threads of a team all run an item's scalar code, on the same values, so they take the same
branches and meet at the same barriers. That code only reads. Every store lies in a spread map, whose `lanes`
iterations run at once: each on a thread, or on a warp if it holds spread maps itself. Serial code that writes
becomes a map of one iteration, and hands its values on through cells. A local belongs to the threads that run
its `Alloc`: to one thread, to a warp or to the block.

An update that no other iteration shares becomes a load and a store, so those that are left need atomics.
`codegen/teams.py` adds the barriers and the shuffles.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from loopax._src import ir
from loopax._src.base.dtypes import INT32
from loopax._src.ir import expand, reductions
from loopax._src.lower.gpu import tiles
from loopax._src.lower.gpu.costs import WARP, Costs, Way, lanes_for, sole_map, tiling
from loopax._src.lower.gpu.unrolled import Unrolled
from loopax._src.lower.transform import sharing


def share(program: ir.Program, costs: Costs, team: int, summed: Collection[ir.Value]) -> ir.Program:
    """Other items update the `summed` outputs too. Sums must be cut into blocks already."""
    return ir.prune(_Share(costs, team, summed).run(program))


def _writes(op: ir.Op) -> bool:
    """Whether it does when it is serial. The partial sums of a map may lie in an array."""
    return any(
        x.writes
        or (isinstance(x, ir.Alloc) and x is not op)
        or (isinstance(x, ir.Map) and (x.width or 1) > 1)
        for x in (op, *op.inner())
    )


class _Share(Unrolled):
    """Where its `team` is one thread, it makes loops."""

    def __init__(self, costs: Costs, team: int, summed: Collection[ir.Value]) -> None:
        super().__init__()
        self.costs, self.team, self.colliding = costs, team, set(summed)

    @contextlib.contextmanager
    def _within(self, team: int, *maps: ir.Map) -> Iterator[None]:
        """For the body of these maps, whose iterations run at once."""
        outer = self.team, self.colliding
        self.team = team
        self.colliding = self.colliding | {self[x] for op in maps for x in self.costs.collisions(op)}
        yield
        self.team, self.colliding = outer

    def _is_shared(self, op: ir.Op) -> bool:
        return self.costs.choice(op, self.team).way != Way.ALONE

    def _ops(self, ops: Sequence[ir.Op]) -> None:
        super().block(ir.Block((), tuple(ops), ()))

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        if self.team == 1:
            return super().block(block, *params)
        self.bind(block.params, params)
        uses, start = ir.use_counts(block), 0
        for end in (*(k for k, op in enumerate(block.ops) if self._is_shared(op)), len(block.ops)):
            serial = block.ops[start:end]
            writers = [k for k, op in enumerate(serial) if _writes(op)]
            first, last = (writers[0], writers[-1] + 1) if writers else (0, 0)
            self._ops(serial[:first])
            if writers:
                self._by_one_thread(serial[first:last], uses)
            self._ops(block.ops[start + last : end + 1])
            start = end + 1
        return self.values(block.yields)

    def _by_one_thread(self, ops: Sequence[ir.Op], uses: dict[ir.Value, int]) -> None:
        b, outside, own_uses = self.b, self.b.scope, ir.use_counts(ir.Block((), tuple(ops), ()))
        cells: dict[ir.Value, ir.Value] = {}
        shared = [op for op in ops if isinstance(op, ir.Alloc) and uses[op.buffer] > own_uses[op.buffer]]
        self._ops(shared)
        rest = [op for op in ops if op not in shared]

        def body(_: ir.Value) -> None:
            with self._within(1):
                self._ops(rest)
            for x in (x for op in rest for x in op.results if uses[x] > own_uses[x]):
                if self[x] in b.scope.defined:
                    with b.inside(outside):
                        cells[x] = b.alloc(x.dtype, 1)
                    b.store(cells[x], 0, self[x])

        b.map(1, body, spreading=ir.Spreading())
        self.env |= {x: b.load(cell, 0) for x, cell in cells.items()}

    def _again(self, op: ir.Op, emit: Callable[[], object], are_apart: bool = False) -> None:
        """Shares the plain maps that `emit` writes in place of `op`."""
        with self.b.inside() as scope:
            emit()
        block = scope.finish()
        self.costs.survey(block, self.costs.runs[op], are_apart)
        self.block(block)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b = self.b
        if self.team > 1 and isinstance(op, ir.Alloc):
            buffer, size = b.alloc(op.buffer.dtype, op.buffer.buffer.size), op.buffer.buffer.size
            zero, threads = ir.Const(buffer.dtype, 0), ir.Spreading(self.team)
            b.map(size * op.zeroed, lambda i: b.store(buffer, i, zero), spreading=threads)
            return [buffer]
        if self.team > 1 and not self._is_shared(op):
            with self._within(1):
                return super().rewrite(op)
        if self.team > 1 and isinstance(op, ir.Product):
            product, side = op.rename(self.__getitem__), tiling(op, self.team)[1]
            self._again(op, lambda: tiles.emit(b, product, side, combine=True), are_apart=True)
            return []
        return super().rewrite(op)

    def access(self, op: ir.Access, buffer: ir.Value, index: ir.Value) -> list[ir.Value]:
        if isinstance(op, ir.Load) or not op.combine or buffer in self.colliding:
            return super().access(op, buffer, index)
        self.b.store(buffer, index, self.b.op(op.combine, self.b.load(buffer, index), self[op.value]))
        return []

    def map(self, op: ir.Map) -> list[ir.Value]:
        if self.team == 1:
            return super().map(op)
        b, way, count, inits = (
            self.b,
            self.costs.choice(op, self.team).way,
            self[op.count],
            self.values(op.inits),
        )
        terms = functools.partial(self.block, op.body)
        if way == Way.TOGETHER:
            return expand.as_loop(b, op, count, inits, terms)
        if way == Way.FLAT:
            return self._flat(op)
        if way == Way.TERMS:
            return self._through_terms(op)
        lanes = self.team // WARP if way == Way.WARPS else lanes_for(op, self.team) if op.kinds else self.team
        with self._within(WARP if way == Way.WARPS else 1, op):
            return self._spread(op, lanes, count, inits, terms, op.bound)

    def _spread(
        self,
        op: ir.Map,
        lanes: int,
        count: ir.Value,
        inits: Sequence[ir.Value],
        terms: expand.Terms,
        bound: int | None,
    ) -> list[ir.Value]:
        width = op.width if reductions.has_order(op) else None
        pairs, spreading = list(zip(op.kinds, inits, strict=True)), ir.Spreading(lanes)
        return self.b.map(
            count, terms, pairs, bound=bound, origin=op.origin, width=width, spreading=spreading
        )

    def _flat(self, outer: ir.Map) -> list[ir.Value]:
        b, inner = self.b, sole_map(outer)
        assert inner and inner.most and outer.most
        row, spreading = inner.most, ir.Spreading(self.team)

        def body(k: ir.Value) -> None:
            i, j = (
                b.convert(b.op(kind, k, row), x.counter.dtype) for kind, x in (("div", outer), ("rem", inner))
            )
            self.block(ir.Block(outer.body.params, outer.body.ops[:-1], ()), i)
            exists = ir.TRUE if inner.static_count else b.op("lt", j, self[inner.count])
            b.if_(exists, lambda: self.block(inner.body, j), list)

        count = b.op("mul", b.convert(b.op("max", self[outer.count], 0), INT32), row)
        origin = ir.Origin.of_all([outer.origin, inner.origin])
        with self._within(1, outer, inner):
            return b.map(count, body, bound=outer.most * row, origin=origin, spreading=spreading)

    def _through_terms(self, op: ir.Map) -> list[ir.Value]:
        b, lanes = self.b, lanes_for(op, self.team)
        bound = min(op.most or sharing.MOST_TERMS, sharing.MOST_TERMS)

        def store(count: ir.Value, body: sharing.Body) -> None:
            self._again(op, lambda: b.map(count, body, bound=bound, origin=op.origin))

        def combine(count: ir.Value, inits: Sequence[ir.Value], terms: expand.Terms) -> list[ir.Value]:
            if lanes == 1:
                return expand.as_loop(b, op, count, inits, terms)
            return self._spread(op, lanes, count, inits, terms, bound)

        plain = functools.partial(ir.Rewriter(b, self.env).block, op.body)
        return sharing.through_terms(b, op, self[op.count], self.values(op.inits), plain, store, combine)
