"""A rough model of one GPU kernel, and its choices for a team: see Note [Teams] in teams.py.

The unit is one operation of one thread, taken as 3 ns. The numbers are estimates for an H100, from its
specification. None is measured.
"""

import enum
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from loopax._src import ir
from loopax._src.base import limits, settings
from loopax._src.ir import reductions
from loopax._src.ir.footprint import Footprint
from loopax._src.lower.analysis.costs import local_bytes
from loopax._src.lower.gpu import counts
from loopax._src.lower.transform import sharing

WARP = 32
PROCESSORS = 132
FULL = 2**16
"""The threads that run at full speed at once."""

TEAMS = (WARP, 128, 256, 512)
SECTOR_BYTES = 32

_NEAR, _FAR = 2, 4  # an access to a small local, and to any other array
_APART, _CONTENDED = 4, 16  # how much slower it is if a warp's threads reach many sectors, or one address
_NEAR_BYTES, _OWN_BYTES = 2**15, 512  # of a small local: for a team, and for a thread that has its own
_WARP_SYNC, _BLOCK_SYNC, _REDUCE = 5, 25, 50
_PARTIAL = 4  # for one thread to keep a partial sum, and add it to the others
_TEAM_START = 300  # less than this is not worth a team
_TEAM_WASTE = 1.15  # on a full device, a team must gain this much
_SHARED_BYTES = 228 * 2**10  # of a processor
_MOST_OWN_BYTES = 2**26  # of the locals of a team's threads together
_MOST_FLAT = 2**30

Lane = ir.Map | Literal["item"] | None
"""What differs between neighbouring threads: the iteration of a map, the item, or nothing."""


class Way(enum.Enum):
    """How a team runs an op."""

    ALONE = enum.auto()  # one thread does, or each does the same
    TOGETHER = enum.auto()  # all go through it in step, and share the maps inside
    THREADS = enum.auto()  # a thread for each iteration
    FLAT = enum.auto()  # a thread for each iteration of the one map inside
    WARPS = enum.auto()  # a warp for each iteration
    TERMS = enum.auto()  # one map stores the terms, and another combines them


class Choice(NamedTuple):
    cost: float
    way: Way


def lanes_for(op: ir.Map, team: int) -> int:
    """How many threads may share it. Those of a sum are its partial sums."""
    if op.width == 1 or reductions.has_order(op):
        return op.width if op.width and op.width <= WARP else 1
    return team


def sole_map(outer: ir.Map) -> ir.Map | None:
    """The map that ends the body of `outer`, if each of its iterations can repeat what comes before it."""
    *before, inner = outer.body.ops or (None,)
    if not isinstance(inner, ir.Map) or inner.kinds or inner.is_open or outer.is_open:
        return None
    written = {buffer for op in outer.inner() for buffer in op.writes}
    repeats = all(isinstance(op, ir.Apply | ir.Load) and written.isdisjoint(op.reads) for op in before)
    return inner if repeats and 0 < (outer.most or 0) * (inner.most or 0) < _MOST_FLAT else None


def tiling(op: ir.Product, threads: float) -> tuple[float, int]:
    """The least cost of a product on so many threads, and the side of their tiles."""
    rows, columns, depth = counts.lengths(op)

    def cost(side: int) -> float:
        tiles = math.ceil(rows / side) * math.ceil(columns / side)
        return math.ceil(tiles / threads) * (depth * side * (side + 2 * _NEAR) + side * side * _FAR)

    return min((cost(side), side) for side in (1, 2, 4))


class Costs:
    def __init__(self, program: ir.Program, layouts: Mapping[ir.Value, ir.Layout], items: int) -> None:
        self.batch = items / max(math.prod(program.extents), 1)  # the items of `vmap`
        self.forced = settings.current().team  # such a team shares every map that it can
        self.index = program.indices[-1] if program.indices else None
        self.strided = {x for x, layout in layouts.items() if not layout.is_dense}
        self.rows = {
            x
            for x, layout in layouts.items()
            if layout.is_dense and layout.rank > len(layout.shape) and x.buffer.nbytes >= SECTOR_BYTES
        }
        self.trips: dict[ir.Op, float] = {}
        self.runs: dict[ir.Op, float] = {}
        self.bounds: dict[ir.Value | None, int] = {}
        self.alone, self.choice = functools.cache(self._alone), functools.cache(self._choice)
        self._collisions: dict[ir.Op, Collection[ir.Value]] = {}
        self.survey(program.body, math.prod(program.extents))

    def survey(self, block: ir.Block, runs: float, are_apart: bool = False, is_rare: bool = False) -> None:
        """Takes in ops that run so many times. If their maps `are_apart`, no updates in them collide."""
        for op in block.ops:
            self.runs[op] = inner = max(runs, 1)
            rare = is_rare or counts.is_rare(op)
            if isinstance(op, ir.Repeat):
                # The maps of a rare path still get threads, but its loops must not outweigh all else.
                self.trips[op] = (
                    1 if rare and isinstance(op, ir.Loop) else counts.trips(op, inner, self.batch)
                )
                self.bounds |= {op.counter: op.most} if op.most else {}
                self._collisions |= {op: ()} if are_apart else {}
                inner *= self.trips[op]
            for region in op.regions:
                self.survey(region, inner, are_apart, rare)

    def collisions(self, op: ir.Map) -> Collection[ir.Value]:
        """The buffers of which two iterations may update one element."""
        if op not in self._collisions:
            self._collisions[op] = Footprint(op, self.bounds).collisions()
        return self._collisions[op]

    def can_share(self, op: ir.Map) -> bool:
        """No atomic is narrower than 32 bits."""
        return all(x.dtype.itemsize >= 4 for x in self.collisions(op))

    # One thread

    def serial(self, ops: Sequence[ir.Op], lane: Lane) -> float:
        return sum(self.alone(op, lane) for op in ops)

    def _alone(self, op: ir.Op, lane: Lane) -> float:
        match op:
            case ir.Apply():
                return ir.ELEMENTWISE[op.kind].cost
            case ir.Load() | ir.Store():
                return self._access(op, lane)
            case ir.Alloc():
                return _NEAR * op.buffer.buffer.size * op.zeroed
            case ir.Product():
                return (1 + _NEAR) * math.prod(counts.lengths(op))
            case ir.Repeat():
                partials = (op.width or 1) - 1 if isinstance(op, ir.Map) else 0
                return self.trips[op] * (2 + self.serial(op.body.ops, lane)) + _PARTIAL * partials
        return 1 + max((self.serial(region.ops, lane) for region in op.regions), default=0)

    def _access(self, op: ir.Access, lane: Lane) -> float:
        buffer, counter = op.buffer, lane.counter if isinstance(lane, ir.Map) else lane and self.index
        is_own = lane == "item" and buffer.buffer.kind == "local"
        is_near = buffer.buffer.kind == "local" and buffer.buffer.nbytes <= (
            _OWN_BYTES if is_own else _NEAR_BYTES
        )
        cost = _NEAR if is_near else _FAR
        if lane is None or is_own:
            return cost
        step = abs(counts.strides(op.index)[counter]) if counter else 0
        if isinstance(lane, ir.Map) and not step and buffer in op.writes and buffer in self.collisions(lane):
            return cost * _CONTENDED
        is_apart = buffer in self.rows if lane == "item" else step and buffer in self.strided
        return cost * _APART if is_apart or step * buffer.dtype.itemsize >= SECTOR_BYTES else cost

    # A team

    def together(self, ops: Sequence[ir.Op], team: int) -> Choice:
        choices = [self.choice(op, team) for op in ops]
        is_shared = any(way != Way.ALONE for _, way in choices)
        return Choice(sum(cost for cost, _ in choices), Way.TOGETHER if is_shared else Way.ALONE)

    def _choice(self, op: ir.Op, team: int) -> Choice:
        sync, options = _WARP_SYNC if team == WARP else _BLOCK_SYNC, []
        match op:
            case ir.Alloc() if op.zeroed:
                return Choice(math.ceil(op.buffer.buffer.size / team) * _NEAR + sync, Way.ALONE)
            case ir.Product():
                options = [Choice(tiling(op, team)[0] + sync, Way.THREADS)]
            case ir.Map():
                options = self._reductions(op, team, sync) if op.kinds else self._maps(op, team, sync)
            case ir.If():
                arms = [self.together(region.ops, team) for region in op.regions]
                if any(way != Way.ALONE for _, way in arms):
                    options = [Choice(1 + max(cost for cost, _ in arms), Way.TOGETHER)]
            case ir.Loop():
                options = self._in_turn(op, team)
        alone = [] if self.forced and options else [Choice(self.alone(op, None), Way.ALONE)]
        return min((*alone, *options), key=lambda choice: choice.cost)

    def _in_turn(self, op: ir.Repeat, team: int) -> list[Choice]:
        cost, way = self.together(op.body.ops, team)
        return [] if way == Way.ALONE else [Choice(self.trips[op] * (2 + cost), way)]

    def _by_threads(self, op: ir.Map, trips: float, lanes: int, team: int, extra: float) -> list[Choice]:
        if lanes == 1 or local_bytes(op.body) * team > _MOST_OWN_BYTES or not self.can_share(op):
            return []
        return [Choice(math.ceil(trips / lanes) * (2 + self.serial(op.body.ops, op)) + extra, Way.THREADS)]

    def _maps(self, op: ir.Map, team: int, sync: float) -> list[Choice]:
        """The ways to run its iterations, apart from any reductions."""
        trips = self.trips[op]
        options = [*self._by_threads(op, trips, team, team, sync), *self._in_turn(op, team)]
        if not self.can_share(op):
            return options
        if inner := sole_map(op):
            flat = trips * (inner.most or 0)
            extra = sync + math.ceil(flat / team) * (2 + self.serial(op.body.ops[:-1], None))
            options += (x._replace(way=Way.FLAT) for x in self._by_threads(inner, flat, team, team, extra))
        if team > WARP and local_bytes(op.body) * team <= _MOST_OWN_BYTES * WARP:
            cost, way = self.together(op.body.ops, WARP)
            options += [Choice(math.ceil(trips * WARP / team) * (2 + cost) + sync, Way.WARPS)] * (
                way != Way.ALONE
            )
        return options

    def _reductions(self, op: ir.Map, team: int, sync: float) -> list[Choice]:
        trips, lanes = self.trips[op], lanes_for(op, team)
        meeting = 2 * sync + _REDUCE * len(op.kinds) * (lanes > 1)
        options = self._by_threads(op, trips, lanes, team, meeting)
        if sharing.can_store_terms(op) and (maps := self._maps(op, team, sync)):
            combining = (math.ceil(trips / lanes) + math.ceil(trips / team)) * (2 + _NEAR) * len(op.kinds)
            options.append(Choice(min(cost for cost, _ in maps) + combining + meeting, Way.TERMS))
        return options

    # A kernel

    def kernel(self, ops: Sequence[ir.Op], items: float, lane: Lane = "item") -> tuple[float, int]:
        """The least time in which a kernel runs `ops` for so many items, and the size of its teams."""
        block = ir.Block((), tuple(ops), ())
        nbytes = max(local_bytes(block), 1)
        fit = limits.gpu_workers(nbytes)
        times = [(self.serial(ops, lane if items > 1 else None) * max(items / min(FULL, fit), 1), 1)]
        if not self.forced and times[0][0] > _TEAM_START and block.has(ir.Map, ir.Product, ir.Alloc):
            fit = min(fit, PROCESSORS * _SHARED_BYTES // min(nbytes, limits.GPU_SHARED_BYTES))
            for team in TEAMS:
                waves = max(_TEAM_WASTE * items / min(FULL / team, fit), 1)
                times.append((self.together(ops, team).cost * waves + _TEAM_START + team / WARP, team))
        return min(times)
