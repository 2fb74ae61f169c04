"""The ways in which a map could run on a CPU, and what each should cost."""

import math
from collections.abc import Collection
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import settings
from loopax._src.ir import Spread, reductions
from loopax._src.lower.analysis import costs
from loopax._src.lower.analysis.uniformity import spreads
from loopax._src.lower.scheduler import lanes
from loopax._src.lower.transform import products, sharing, skipping, staging
from loopax._src.lower.transform.serial import Tiles

_MOST_MULTIPLIES = 2**13  # of a product that may take its lanes from a map around it
_ACROSS_LANES, _SEARCH_ACROSS_LANES = 12, 50  # cycles to combine the lanes of one value
_FEWEST_GATHERED = 6  # iterations; with fewer, nothing hides the latency of a gather
_ADD_LATENCY = 3
_GATHER_AFTER_SCATTER = 5  # cycles for each lane: a gather waits until the stores have reached the cache
_BYTES_PER_CYCLE = 64
_LIGHT = 40  # cycles of a term, up to which a sum's lanes are its partial sums
_LEAST_SKIPPED = 16  # iterations
_BUSY_SHARE = 0.3  # a guess at how many iterations pass a test of the data
_MOST_WASTED = 64  # cycles


class Option(NamedTuple):
    op: ir.Map  # the map, whose products may have been expanded
    lanes: int
    group_cycles: float
    cycles: float
    stages: list[staging.Stage]

    @property
    def groups(self) -> int:
        return math.ceil(costs.trips(self.op) / self.lanes)


class Options(costs.Model):
    """As a model, it gives the cost of one item on one thread, with lanes wherever they help."""

    def __init__(self, program: ir.Program, vector_bits: int, strided: Collection[ir.Value]) -> None:
        """The `strided` parameters do not lie in one piece."""
        super().__init__()
        self.vector_bits, self.strided = vector_bits, strided
        self.counts = ir.affine.counts_with_grid(program)
        self._skips: dict[ir.Loop, skipping.Skipping | None] = {}
        self._found: dict[ir.Map, list[Option]] = {}

    def op(self, op: ir.Op) -> float:
        if isinstance(op, ir.Map):
            return min(option.cycles for option in self.of(op))
        if isinstance(op, ir.Loop) and (how := self.skips(op)):
            busy = _BUSY_SHARE * costs.trips(op) if op.is_counted else 1
            asking = costs.trips(op) * how.spreading.cycles / how.spreading.lanes
            return asking + busy * self.block(op.body) + _ACROSS_LANES
        if isinstance(op, ir.Product):
            op = products.oriented(op)
            return products.cycles(op, products.tiling_for(op, self.vector_bits, False))
        return op.target.buffer.size / 8 if isinstance(op, ir.Copy) else super().op(op)

    def of(self, op: ir.Map) -> list[Option]:
        """First as a loop, and then on lanes."""
        if op not in self._found:
            turn = self.block(op.body) + 1 + len(op.kinds)
            summing = 2 * op.width if op.width and op.width > 1 else 0
            loop = Option(op, 1, turn, costs.trips(op) * turn + summing, [])
            self._found[op] = [loop, *filter(None, [self.on_lanes(op)])]
        return self._found[op]

    def on_lanes(self, op: ir.Map, wanted: int | None = None) -> Option | None:
        trips, is_ordered = costs.trips(op), reductions.has_order(op)
        if any(costs.multiplies(product) > _MOST_MULTIPLIES for product in op.body.find(ir.Product)):
            return None
        if op.body.has(ir.Product):
            op = self._with_tiles(op)
        count = wanted or lanes.usual(op.body, op.most or math.inf, self.vector_bits)
        stages = staging.plan(op, count, self.counts, self.strided)
        model = _Lanes(op, count, {access for stage in stages for access in stage.accesses}, self.strided)
        if not wanted and trips < _FEWEST_GATHERED and any(map(model.scatters, op.body.find(ir.Load))):
            return None
        updates = (x for x in op.body.find(ir.Store) if x.combine)
        if not wanted and costs.is_guessed(op.count) and any(map(model.scatters, updates)):
            return None  # lanes take turns at such an update, and a short row leaves most of them idle
        cycles = model.block(op.body) + 1 + len(op.kinds)
        if is_ordered and op.width and op.width > 1 and (cycles <= _LIGHT or not sharing.can_store_terms(op)):
            model.lanes = op.width
        elif not wanted and not stages and lanes.gains_from_doubling(op.body, model, trips):
            model.lanes *= 2
        if model.lanes != count:
            cycles = (model.block(op.body) + 1 + len(op.kinds)) * max(model.lanes / count, 1) ** 0.5
        nbytes = costs.local_bytes(op.body) + sum(x.row.size * x.buffer.dtype.itemsize for x in stages)
        if nbytes * model.lanes > lanes.MOST_GROUP_BYTES or (
            op.width == 1 and not sharing.can_store_terms(op)
        ):
            return None
        cycles += sum(stage.cycles(model.lanes) for stage in stages)
        cycles *= costs.cache_penalty(nbytes * model.lanes)
        across = sum(_SEARCH_ACROSS_LANES if x in reductions.SEARCHES else _ACROSS_LANES for x in op.kinds)
        ending = len(op.kinds) * trips * _ADD_LATENCY if is_ordered and op.width == 1 else across
        return Option(op, model.lanes, cycles, math.ceil(trips / model.lanes) * cycles + ending + 4, stages)

    def skips(self, op: ir.Loop) -> skipping.Skipping | None:
        """How lanes would find the iterations that do something, if that pays. See Note [Skipping]."""
        if op not in self._skips:
            self._skips[op] = self._skipping(op)
        return self._skips[op]

    def _skipping(self, op: ir.Loop) -> skipping.Skipping | None:
        forced = settings.current().spread
        is_long = costs.likely(op.count, op.bound) >= _LEAST_SKIPPED
        if not (forced.lanes > 1 if forced else is_long) or (op.origin and op.origin.is_fallback):
            return None
        if (probe := skipping.probe_of(op)) is None or not probe.has(ir.Load):
            return None
        asked = ir.Map(op.count, (), probe, (), (), bound=op.bound)
        count = forced.lanes if forced else lanes.usual(probe, op.most or math.inf, self.vector_bits)
        model = _Lanes(asked, count, set(), self.strided)
        if not forced and (
            probe.yields[0] not in model.spreads or any(map(model.scatters, probe.find(ir.Load)))
        ):
            return None
        cycles, group = model.block(probe) + 1, skipping.LARGEST_GROUP
        # Past the first hit, a search asks in vain.
        while group > count and (forced or (not op.is_counted and group // count * cycles > _MOST_WASTED)):
            group //= 2
        spreading = ir.Spreading(count, False, lanes.mask_bits(probe, self.vector_bits), math.ceil(cycles))
        return skipping.Skipping(probe, group, spreading)

    def _with_tiles(self, op: ir.Map) -> ir.Map:
        tiles = Tiles()
        tiles.map(op)
        (expanded,) = tiles.b.scope.ops
        assert isinstance(expanded, ir.Map)
        self.counts |= ir.affine.counts_of(tiles.b.scope.finish())
        return expanded


class _Lanes(costs.Model):
    def __init__(self, op: ir.Map, count: int, staged: set[ir.Access], strided: Collection[ir.Value]) -> None:
        super().__init__(count, spreads([op.body], (), op.counter))
        self.counter, self.staged, self.strided = op.counter, staged, strided
        self.scattered = {store.buffer for store in op.body.find(ir.Store) if self.scatters(store)}

    def _short_step(self, op: ir.Access) -> int | None:
        if op in self.staged or op.buffer in self.spreads or op.buffer in self.strided:
            return None
        return ir.affine.short_step(op, ir.linear_form(op.index), self.counter, self.spreads)

    def scatters(self, op: ir.Access) -> bool:
        if op in self.staged or op.index not in self.spreads:
            return False
        is_apart = self.spreads[op.index] == Spread.VARYING and not self._short_step(op)
        return is_apart or op.buffer in self.spreads or op.buffer in self.strided

    def op(self, op: ir.Op) -> float:
        if not isinstance(op, ir.Load | ir.Store) or op in self.staged or op.buffer in self.spreads:
            return super().op(op)
        if isinstance(op, ir.Load) and op.buffer in self.scattered and self.scatters(op):
            return self.lanes * _GATHER_AFTER_SCATTER
        if op.index not in self.spreads:
            return _ACROSS_LANES if isinstance(op, ir.Store) else 1
        step, buffer = self._short_step(op), op.buffer.buffer
        # What is not in the first cache comes at a limited rate, however few ops there are.
        traffic = (
            self.lanes * buffer.dtype.itemsize / _BYTES_PER_CYCLE if buffer.nbytes > costs.FIRST_CACHE else 0
        )
        return max(3 * abs(step) if step else super().op(op), traffic)
