"""Where each op runs soonest: in one kernel with its neighbours, split over the grid, or on the host.

Times are in the unit of `lower/gpu/costs.py`, and are estimates too.
"""

import enum
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.lower.analysis.costs import local_bytes
from loopax._src.lower.gpu import counts
from loopax._src.lower.gpu.costs import FULL, PROCESSORS, TEAMS, Costs, Lane, lanes_for, tiling
from loopax._src.stages import dots, sorts, steps

LAUNCH, CROSSING = 1_300, 16_000  # 4 us for a launch in a loop, and 50 us for a visit to the host

_WAIT = 5_000
_BUS_BYTES, _MEMORY_BYTES = 60, 9_000  # that move in one unit: 20 GB/s and 3 TB/s
_HOST_SPEED = 10  # of a CPU core, against a GPU thread
_ITEM_LANES, _MAP_LANES = 4, 16  # what its vectors add, across items and along a map
_TERM = 6  # to load a stored term and combine it
_FALLBACK, _MOST_REGRET = (
    1 / 256,
    4,
)  # how often a run-time test fails, and how much that may lose to the host
_SORT_LAUNCHES = 10
_RADIX_TRIPS, _BATCH_TRIPS = 4, 64  # through memory in XLA's sort: for each byte of a key, and for many rows
_MOST_THREADS = 2**24  # for a count that is only bounded, and for stored terms
_MOST_CROSSING_BYTES = 2**30  # of locals that XLA holds for every thread; 8 times that for a few threads


class Place(enum.Enum):
    KERNEL = enum.auto()
    HOST = enum.auto()
    SPLIT = enum.auto()


class Route(NamedTuple):
    """The places of a block's first runs of ops."""

    time: float = 0
    places: tuple[Place, ...] = ()
    # What its last stage, if that is on the host, has there, and what it sends back.
    held: frozenset[ir.Value] = frozenset()
    returned: frozenset[ir.Value] = frozenset()

    @property
    def is_cut(self) -> bool:
        return any(place != Place.KERNEL for place in self.places)


def runs_of(block: ir.Block) -> Iterator[tuple[ir.Op, ...]]:
    """Each op that may take long, and the simple ones between."""
    for is_long, ops in itertools.groupby(
        block.ops, lambda op: bool(op.regions) or isinstance(op, ir.Product)
    ):
        run = tuple(ops)
        yield from zip(run) if is_long else [run]


def has_thread_each(op: ir.Map, points: float) -> bool:
    """Otherwise a fixed number of threads stride over its iterations."""
    fits = op.most is not None and points * op.most <= _MOST_THREADS
    return fits or (op.static_count is not None and not op.kinds)


def _buffers(ops: Sequence[ir.Op]) -> list[ir.Value]:
    return [x for x in ir.free_values(ir.Block((), tuple(ops), ())) if x.is_buffer]


class Times:
    """`points` counts the items, times the iterations of the spread maps around an op."""

    def __init__(
        self,
        program: ir.Program,
        layouts: Mapping[ir.Value, ir.Layout],
        sizes: tuple[int, ...],
        has_host: bool,
    ) -> None:
        self.costs, self.has_host, self.items = (
            Costs(program, layouts, math.prod(sizes)),
            has_host,
            math.prod(sizes),
        )
        self.nbytes = {
            x: math.prod(layout.full_shape(sizes)) * x.dtype.itemsize for x, layout in layouts.items()
        }
        self.deciding = dots.deciding(program)
        self.forced: set[ir.Op] = set()  # to be split, however small
        self.whole: set[ir.Op] = set()  # not to be split: their terms are stored already
        self._locals = functools.cache(
            lambda lane: {
                op.buffer for op in (lane if isinstance(lane, ir.Map) else program).body.find(ir.Alloc)
            }
        )
        self.route, self.work = functools.cache(self._route), functools.cache(self._work)

    def force(self, program: ir.Program, count: int) -> None:
        """Has so many of the costliest maps and products split."""
        costs, ops = self.costs, program.body.find(ir.Map, ir.Product)
        self.forced.update(sorted(ops, key=lambda op: -costs.runs[op] * costs.alone(op, None))[:count])

    def _route(self, block: ir.Block, points: float, lane: Lane) -> Route:
        """The quickest. A stage is paid for where it starts, so neighbours join on either device."""
        most = _MOST_CROSSING_BYTES * (8 if points <= PROCESSORS else 1)
        if points > 1 and points * local_bytes(block) > most:
            time = LAUNCH + self.costs.kernel(block.ops, points, lane)[0]
            return Route(time, tuple(Place.KERNEL for _ in runs_of(block)))
        best = {Place.SPLIT: Route()}  # by the place of the last stage
        for ops in runs_of(block):
            own = self.costs.kernel(ops, points, lane)[0]
            if all(ir.is_pure(op) or isinstance(op, ir.Alloc) for op in ops):  # they start no stage
                best = {
                    last: x._replace(
                        time=x.time + own, places=(*x.places, last if last == Place.HOST else Place.KERNEL)
                    )
                    for last, x in best.items()
                }
            else:
                best = self._extended(best, ops, own, points, lane)
        return min(best.values(), key=lambda route: route.time)

    def _extended(
        self, best: dict[Place, Route], ops: Sequence[ir.Op], own: float, points: float, lane: Lane
    ) -> dict[Place, Route]:
        buffers = _buffers(ops)
        # One kernel would have kept these in shared memory.
        small = (x.buffer for x in buffers if x in self._locals(lane))
        traffic = sum(x.nbytes for x in small if x.nbytes <= limits.GPU_SHARED_BYTES) * points / _MEMORY_BYTES
        is_forced = bool(self.forced) and not self.forced.isdisjoint((ops[0], *ops[0].inner()))
        split = self._split(ops[0], points, lane) if own > LAUNCH or lane != "item" or is_forced else math.inf
        times = {Place.KERNEL: own + traffic, Place.SPLIT: split + traffic}
        if is_forced and split < math.inf:
            del times[Place.KERNEL]
        elif self.has_host and lane == "item":
            times[Place.HOST] = self.on_host(ops)
        every = list(ir.Block((), tuple(ops), ()).walk())
        read = {x for op in every for x in op.reads}.intersection(buffers)
        written = {x for op in every for x in op.writes}.intersection(buffers)
        starts = {Place.KERNEL: LAUNCH, Place.HOST: CROSSING, Place.SPLIT: 0}

        def after(last: Place, place: Place) -> Route:
            old, time = best[last], times[place] + starts[place] * (last != place)
            if place != Place.HOST:
                return Route(old.time + time, (*old.places, place))
            time += self.transfer(read - old.held) + self.transfer(written - old.returned)
            return Route(
                old.time + time, (*old.places, place), old.held.union(buffers), old.returned | written
            )

        return {place: min((after(last, place) for last in best), key=lambda x: x.time) for place in times}

    # The host

    def transfer(self, buffers: Iterable[ir.Value]) -> float:
        return sum(self.nbytes.get(x, x.buffer.nbytes * self.items) for x in buffers) / _BUS_BYTES

    def on_host(self, ops: Sequence[ir.Op]) -> float:
        """On one core, whose lanes run the items or else the maps."""
        alone = sum(self.work(op, _MAP_LANES) for op in ops)
        if self.items >= _ITEM_LANES:
            alone = min(sum(self.work(op, 1) for op in ops) / _ITEM_LANES, alone)
        return self.items * alone / _HOST_SPEED

    def _work(self, op: ir.Op, lanes: int) -> float:
        """Only here are rare copies discounted. On the GPU, they should still get their threads."""
        if lanes > 1 and (isinstance(op, ir.Product) or (isinstance(op, ir.Map) and op.width != 1)):
            return self.work(op, 1) / lanes
        if not op.regions:
            return self.costs.alone(op, None)
        arms = ((counts.frequency(op, x, self.costs.runs[op]), x.ops) for x in op.regions)
        longest = max(often * sum(self.work(x, lanes) for x in ops) for often, ops in arms)
        return self.costs.trips.get(op, 1) * (2 + longest)

    # Splitting

    def _split(self, op: ir.Op, points: float, lane: Lane) -> float:
        if isinstance(op, ir.Product):
            return min(self.by_xla(op, points), self.by_tiles(op, points)[0])
        if isinstance(op, ir.Map):
            return self._spread(op, points, lane)
        if parts := sorts.parts_of(op):
            nbytes = parts.sorting.capacity * (parts.words.dtype.itemsize + parts.order.dtype.itemsize)
            trips = _RADIX_TRIPS * parts.words.dtype.itemsize if points == 1 else _BATCH_TRIPS
            return _SORT_LAUNCHES * LAUNCH + points * nbytes * trips / _MEMORY_BYTES
        routes = [self.route(region, points, lane) for region in op.regions]
        if not any(route.is_cut for route in routes):
            return math.inf
        time: float = LAUNCH * bool(op.results)
        time += sum(
            route.time * self._chance(op, x, route) for x, route in zip(op.regions, routes, strict=True)
        )
        if isinstance(op, ir.Loop):
            is_fixed = op.is_counted and op.static_count is not None
            return self.costs.trips[op] * (time + LAUNCH + _WAIT / steps.PERIOD * (not is_fixed))
        return time + _WAIT * any(Place.HOST in route.places for route in routes)

    def _chance(self, op: ir.Op, region: ir.Block, route: Route) -> float:
        """A fallback is taken to be rare only where little is lost if it always runs."""
        is_safe = not self.has_host or route.time <= _MOST_REGRET * self.on_host(region.ops)
        return _FALLBACK if is_safe and isinstance(op, ir.If) and counts.is_fallback(op, region) else 1

    def by_xla(self, op: ir.Product, points: float) -> float:
        if op.target.buffer in self.deciding or not dots.suits(op, points):
            return math.inf
        rows, columns, depth = counts.lengths(op)
        padded = math.prod(-(-n // dots.TILE) * dots.TILE for n in (rows, columns))
        copied = 2 * rows * columns * op.target.buffer.dtype.itemsize
        return 2 * LAUNCH + points * (padded * depth / FULL + copied / _MEMORY_BYTES)

    def by_tiles(self, op: ir.Product, points: float) -> tuple[float, int]:
        """Also gives the side of a tile."""
        time, side = tiling(op, max(FULL / points, 1))
        return LAUNCH + time * max(points / FULL, 1), side

    def _spread(self, op: ir.Map, points: float, lane: Lane) -> float:
        costs, trips = self.costs, self.costs.trips[op]
        if op in self.whole or not costs.can_share(op) or (op.kinds and not has_thread_each(op, points)):
            return math.inf
        if not has_thread_each(op, points):
            return LAUNCH + costs.kernel(op.body.ops, points * trips, op)[0]
        body = self.route(op.body, points * max(op.most or 0, 1), op)
        if not op.kinds:
            return max(body.time, LAUNCH)
        terms, lanes = trips * len(op.kinds), lanes_for(op, max(TEAMS))
        nbytes = trips * sum(x.dtype.itemsize for x in op.body.yields)
        combining = LAUNCH + _TERM * terms / lanes * max(points * lanes / FULL, 1)
        if self.has_host and lane == "item":
            combining = min(
                combining, CROSSING + points * (nbytes / _BUS_BYTES + _TERM * terms / _HOST_SPEED)
            )
        return max(body.time, LAUNCH) + combining + 2 * points * nbytes / _MEMORY_BYTES
