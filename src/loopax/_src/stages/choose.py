"""Marks what `times.py` has chosen: the maps that are spread over the grid, XLA's work, and the host's.

Each spread map then has a bound, and no reductions.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir import expand
from loopax._src.lower.gpu import rows, tiles
from loopax._src.lower.gpu.costs import FULL, WARP, Lane
from loopax._src.stages import dots, host, sorts
from loopax._src.stages.times import Place, Times, has_thread_each, runs_of

THREADS = ir.Spreading(threads=True)


class Chosen(NamedTuple):
    program: ir.Program
    for_xla: set[ir.Op]
    for_host: set[ir.Op]


def choose(program: ir.Program, times: Times, summed: Collection[ir.Value]) -> Chosen:
    """Other items update the `summed` outputs too. Sums must be cut into blocks already."""
    rewriter = _Choose(times, summed)
    return Chosen(rewriter.run(program), rewriter.for_xla, rewriter.for_host)


def is_spread(op: ir.Op) -> bool:
    return isinstance(op, ir.Map) and op.spreading is not None


class _Choose(ir.Rewriter):
    def __init__(self, times: Times, summed: Collection[ir.Value]) -> None:
        super().__init__()
        self.times, self.costs, self.colliding = times, times.costs, set(summed)
        self.points: float = times.items
        self.lane: Lane = "item"
        self.for_xla: set[ir.Op] = set()
        self.for_host: set[ir.Op] = set()

    @contextlib.contextmanager
    def _within(self, op: ir.Map) -> Iterator[None]:
        outer = self.points, self.lane, self.colliding
        self.points, self.lane = self.points * max(op.most or 0, 1), op
        self.colliding = self.colliding | {self[x] for x in self.costs.collisions(op)}
        yield
        self.points, self.lane, self.colliding = outer

    def _copy(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        return ir.Rewriter(self.b, self.env).block(block, *params)

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        self.bind(block.params, params)
        for ops, place in zip(
            runs_of(block), self.times.route(block, self.points, self.lane).places, strict=True
        ):
            run, start = ir.Block((), ops, ()), len(self.b.scope.ops)
            if place == Place.SPLIT:
                super().block(run)
            elif place == Place.KERNEL:
                self._copy(run)
            else:
                host.Settled(self.b, self.env).block(run)
                self.for_host.update(self.b.scope.ops[start:])
        return self.values(block.yields)

    def _again(
        self, op: ir.Op, emit: Callable[[], Sequence[ir.Value] | None], are_apart: bool = False
    ) -> list[ir.Value]:
        """Chooses for the plain ops that `emit` writes in place of `op`."""
        with self.b.inside() as scope:
            results = emit() or ()
        block = scope.finish(results)
        self.costs.survey(block, self.costs.runs[op], are_apart)
        if self.times.forced:
            self.times.forced.update(x for x in block.ops if isinstance(x, ir.Map) and not x.kinds)
        return self.block(block)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if parts := sorts.parts_of(op):
            self.for_xla.add(sorts.emit(self, parts, THREADS))
            return []
        if not isinstance(op, ir.Product):
            return super().rewrite(op)
        b, product, (time, side) = self.b, op.rename(self.__getitem__), self.times.by_tiles(op, self.points)
        combine = product.target.buffer in self.colliding
        if time < self.times.by_xla(op, self.points):
            return self._again(op, lambda: tiles.emit(b, product, side, combine), are_apart=True)
        left, right = (dots.packed(b, x, THREADS) for x in (product.left, product.right))
        b.product(result := dots.dense(b, product.target), left, right)
        self.for_xla.add(b.scope.ops[-1])
        dots.move(b, product.target, result, THREADS, "add" if op.adds else None)
        return []

    def map(self, op: ir.Map) -> list[ir.Value]:
        b, count = self.b, self[op.count]
        if op.kinds:
            return self._again(op, lambda: self._through_terms(op))
        if not has_thread_each(op, self.points):
            return self._strided(op)
        with self._within(op):
            is_cut = self.times.route(op.body, self.points, op).is_cut
            if is_cut or not (walk := rows.walk_of(op, self.costs)):
                return b.map(
                    count,
                    lambda i: self.block(op.body, i),
                    bound=op.most,
                    origin=op.origin,
                    spreading=THREADS,
                )
        rows.emit(ir.Rewriter(b, self.env), op, walk, THREADS)
        return []

    def _strided(self, op: ir.Map) -> list[ir.Value]:
        b, count = self.b, self[op.count]
        step = min(max(2 * FULL // int(self.points), WARP), dtypes.bounds(count.dtype)[1])

        def strided(first: ir.Value) -> None:
            trips = expand.ceiling(b, b.op("sub", count, first), step)
            bound = op.most and -(-op.most // step)
            b.repeat(
                trips, lambda k: self._copy(op.body, b.op("add", b.op("mul", k, step), first)), bound=bound
            )

        return b.map(b.op("min", count, step), strided, bound=step, origin=op.origin, spreading=THREADS)

    def _through_terms(self, op: ir.Map) -> list[ir.Value]:
        """One map stores the terms, and a second combines them."""
        assert op.most is not None
        b, count = self.b, self[op.count]
        arrays = [b.alloc(x.dtype, op.most) for x in op.body.yields]

        def store(i: ir.Value) -> None:
            for array, x in zip(arrays, self._copy(op.body, i), strict=True):
                b.store(array, i, x)

        b.map(count, store, bound=op.most, origin=op.origin)
        pairs = list(zip(op.kinds, self.values(op.inits), strict=True))
        results = b.map(count, lambda i: [b.load(x, i) for x in arrays], pairs, bound=op.most, width=op.width)
        self.times.whole.update(b.scope.ops[-1:])
        return results
