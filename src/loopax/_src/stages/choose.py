"""Marks the maps that are worth launches of their own. Each then has a bound, and no reductions."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir import expand, reductions
from loopax._src.lower.analysis import costs
from loopax._src.lower.transform import sharing
from loopax._src.stages import dots

THREADS = ir.Spreading(threads=True)

_FULL = 2**17  # threads, past which more gain little
_WARP = 32
_LAUNCH_CYCLES = 1000  # what one thread could do, by the cost model, in the time that a split adds
_COSTLY_TERM = 40  # cycles, past which a reduction's terms each get a thread
_LONG_SUM = 256  # terms, from which a warp should read them side by side
_MOST_THREADS = 2**24  # for a count that is only bounded, and for stored terms
_MOST_CROSSING_BYTES = 2**28


def choose(program: ir.Program, items: int, forced: int) -> tuple[ir.Program, set[ir.Value]]:
    """Also gives the targets of the products that go to XLA. Sums must be cut into blocks already.

    So many of the costliest maps are `forced` onto threads, however small.
    """
    rewriter = _Choose(program, items, forced)
    return rewriter.run(program), rewriter.dots


def is_spread(op: ir.Op) -> bool:
    return isinstance(op, ir.Map) and op.spreading is not None


class Savings:
    """The cycles that one thread saves if an op is split, when there are so many threads already."""

    def __init__(self) -> None:
        self.cost = functools.cache(costs.Model().op)
        self.op = functools.cache(self._op)

    def block(self, block: ir.Block, threads: float) -> float:
        return sum(self.op(op, threads) for op in block.ops)

    def _op(self, op: ir.Op, threads: float) -> float:
        def shared(trips: float) -> float:
            return self.cost(op) * (1 - 1 / max(min(trips, _FULL / threads), 1))

        saved = 0.0
        if isinstance(op, ir.Product):
            saved = shared(math.prod(map(costs.likely, op.target.shape)))
        elif isinstance(op, ir.Map):
            trips = costs.trips(op)
            in_order = 4 * trips if op.width == 1 else 0
            saved = shared(trips) - in_order + self.block(op.body, threads * max(trips, 1))
        elif isinstance(op, ir.Loop):
            saved = costs.trips(op) * self.block(op.body, threads)
        elif isinstance(op, ir.If):
            saved = (self.block(op.then, threads) + self.block(op.other, threads)) / 2
        return max(saved - _LAUNCH_CYCLES, 0)


def _costliest(program: ir.Program, savings: Savings, count: int) -> set[ir.Op]:
    found = [
        (op, weight) for op, weight in costs.weighted(program.body) if isinstance(op, ir.Map | ir.Product)
    ]
    return {op for op, _ in sorted(found, key=lambda pair: -pair[1] * savings.cost(pair[0]))[:count]}


class _Choose(ir.Rewriter):
    def __init__(self, program: ir.Program, items: int, forced: int) -> None:
        super().__init__()
        self.savings, self.counts = Savings(), ir.affine.counts_of(program.body)
        self.items = self.threads = items
        self.may_split = True
        self.parent: ir.Map | None = None  # the nearest map that is spread
        self.dots: set[ir.Value] = set()
        self.deciding = dots.deciding(program)
        self.forced = _costliest(program, self.savings, forced) if forced else set()

    @contextlib.contextmanager
    def _within(self, trips: int = 1, may_split: bool = True, parent: ir.Map | None = None) -> Iterator[None]:
        outer = self.threads, self.may_split, self.parent
        self.threads, self.may_split = self.threads * trips, self.may_split and may_split
        self.parent = parent or self.parent
        yield
        self.threads, self.may_split, self.parent = outer

    def _pays(self, op: ir.Op) -> bool:
        if self.forced and not self.forced.isdisjoint((op, *op.inner())):
            return True
        if isinstance(op, ir.Map) and self.parent and op in self.parent.body.ops:
            # These need few launches or none, and bring neighbouring threads to neighbouring elements.
            is_alone = all(other is op or ir.is_pure(other) for other in self.parent.body.ops)
            if op.kinds and op.width != 1 and costs.trips(op) >= _LONG_SUM:
                return self.threads * _WARP <= _MOST_THREADS
            if is_alone and not op.kinds and op.static_count:
                return True
        return self.savings.op(op, self.threads) > 0

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not (self.may_split and (op.regions or isinstance(op, ir.Product))):
            return super().rewrite(op)
        if not self._pays(op):
            with self._within(may_split=False):
                return super().rewrite(op)
        if isinstance(op, ir.Product):
            return self._product(op)
        return self._spread(op) if isinstance(op, ir.Map) else super().rewrite(op)

    def _product(self, old: ir.Product) -> list[ir.Value]:
        b, op = self.b, old.rename(self.__getitem__)
        if self.threads > self.items or old.target.buffer in self.deciding or not dots.suits(op):
            with b.inside() as scope:
                expand.product_as_maps(b, op)
            maps = scope.finish()
            self.counts |= ir.affine.counts_of(maps)
            self.forced.update(maps.find(ir.Map))
            return self.block(maps)
        left, right = (dots.packed(b, x, THREADS) for x in (op.left, op.right))
        result = dots.dense(b, op.target)
        self.dots.add(result.buffer)
        b.product(result, left, right)
        dots.move(b, op.target, result, THREADS, "add" if op.adds else None)
        return []

    def _spread(self, op: ir.Map) -> list[ir.Value]:
        b, count, inits = self.b, self[op.count], self.values(op.inits)

        def terms(i: ir.Value) -> list[ir.Value]:
            return self.block(op.body, i)

        has_room = op.most is not None and self.threads * op.most <= _MOST_THREADS
        is_costly = self.savings.cost(op) > _COSTLY_TERM * costs.trips(op)
        if any(x.dtype.itemsize < 4 for x in sharing.collisions(op, self.counts)):  # no atomics are so narrow
            return expand.as_loop(b, op, count, inits, terms)
        if not op.kinds:
            self._each(op, count, terms, has_room or op.static_count is not None)
            return []
        if has_room and (is_costly or op.width == 1):
            return self._through_terms(op, count, inits, terms)
        if op.width == 1:
            return expand.as_loop(b, op, count, inits, terms)
        with self._within(may_split=False):
            return _by_lanes(b, op, count, inits, terms)

    def _each(self, op: ir.Map, count: ir.Value, body: sharing.Body, thread_each: bool) -> None:
        b = self.b
        if thread_each:
            assert op.most is not None
            fits = self.threads * op.most * costs.local_bytes(op.body) <= _MOST_CROSSING_BYTES
            with self._within(op.most, fits, op):
                b.map(count, body, bound=op.most, origin=op.origin, spreading=THREADS)
            return
        step = min(max(_FULL // self.threads, _WARP), dtypes.bounds(count.dtype)[1])

        def strided(first: ir.Value) -> None:
            trips = expand.ceiling(b, b.op("sub", count, first), step)
            b.repeat(trips, lambda k: body(b.op("add", b.op("mul", k, step), first)))

        with self._within(may_split=False):
            b.map(b.op("min", count, step), strided, bound=step, origin=op.origin, spreading=THREADS)

    def _through_terms(
        self, op: ir.Map, count: ir.Value, inits: Sequence[ir.Value], terms: expand.Terms
    ) -> list[ir.Value]:
        """Threads store the terms, and a second map combines them."""
        assert op.most is not None
        b = self.b
        arrays = [b.alloc(x.dtype, op.most) for x in op.body.yields]

        def store(i: ir.Value) -> None:
            for array, x in zip(arrays, terms(i), strict=True):
                b.store(array, i, x)

        def stored(i: ir.Value) -> list[ir.Value]:
            return [b.load(array, i) for array in arrays]

        self._each(op, count, store, True)
        if op.width == 1 or op.most < _LONG_SUM or self.threads * _WARP > _MOST_THREADS:
            return b.map(count, stored, list(zip(op.kinds, inits, strict=True)), **ir.fields_of(op))
        return _by_lanes(b, op, count, inits, stored)


def _by_lanes(
    b: ir.Builder, op: ir.Map, count: ir.Value, inits: Sequence[ir.Value], terms: expand.Terms
) -> list[ir.Value]:
    """A thread for each partial sum of Note [Order of sums], and then their tree."""
    width, empty = (reductions.has_order(op) and op.width) or _WARP, reductions.empty_state(op)
    arrays = [b.alloc(x.dtype, width) for x in empty]

    def lane(first: ir.Value) -> None:
        def step(k: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
            i = b.op("add", b.op("mul", k, width), first)
            return [ir.TRUE, *expand.next_state(b, op, state, i, terms(i))]

        if isinstance(count, ir.Const) and count.value % width == 0:
            trips: ir.Value = ir.Const(count.dtype, count.value // width)
        else:
            trips = expand.ceiling(b, b.op("sub", b.op("max", count, first), first), width)
        state = b.loop(trips, ir.TRUE, empty, step, bound=op.most and math.ceil(op.most / width))
        for array, x in zip(arrays, state, strict=True):
            b.store(array, first, x)

    b.map(ir.Const(count.dtype, width), lane, origin=op.origin, spreading=THREADS)
    states = [[b.load(array, k) for array in arrays] for k in range(width)]
    while half := len(states) // 2:
        states = [reductions.combine(b.op, op.kinds, states[k], states[k + half]) for k in range(half)]
    return expand.results_with_inits(b, op, count, inits, states[0])
