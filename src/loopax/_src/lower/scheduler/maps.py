"""Chooses for the loops of an item that has a CPU's lanes to itself, and perhaps its threads too.

Threads go to the outermost map that has enough work, and lanes to the map where they cost least. Nothing here
changes a program: `transform/spread.py` does.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import settings
from loopax._src.ir import reductions
from loopax._src.ir.footprint import Footprint
from loopax._src.lower.analysis import costs
from loopax._src.lower.scheduler import lanes
from loopax._src.lower.scheduler.options import Option, Options
from loopax._src.lower.transform import columns, products, sharing
from loopax._src.lower.transform.spread import Choice, Spread, Tiled
from loopax._src.lower.transform.staging import Stage

_MOST_OPS_TWICE = 400  # a second body, for short runs, takes as long to compile as the first
_LEAST_REPEATS = 8
_MOST_TRANSPOSED_BYTES = 2**19  # from a slower cache, so many streams would outrun the prefetcher


class _Place(NamedTuple):
    """What the loops around an op mean for it."""

    may_fork: bool
    repeats: float = 1
    contended: Collection[ir.Value] = ()  # among the threads of the map around


def choose(program: ir.Program, options: Options, may_fork: bool) -> dict[ir.Op, Choice]:
    chooser = _Chooser(options)
    chooser.block(program.body, _Place(may_fork and (chooser.forced is None or chooser.forced.threads)))
    return chooser.choices


class _Chooser:
    def __init__(self, options: Options) -> None:
        self.options, self.forced = options, settings.current().spread
        self.choices: dict[ir.Op, Choice] = {}

    def block(self, block: ir.Block, place: _Place) -> None:
        for op in block.ops:
            if isinstance(op, ir.Map):
                self._map(op, place)
            elif isinstance(op, ir.Product):
                self._product(op, place)
            elif isinstance(op, ir.Loop):
                if how := self.options.skips(op):
                    self.choices[op] = how
                self.block(op.body, place._replace(repeats=place.repeats * costs.trips(op)))
            else:
                for region in op.regions:
                    self.block(region, place)

    def _pays_to_fork(self, cycles: float, place: _Place) -> bool:
        is_enough = cycles >= costs.REPEATED_FORK_CYCLES and cycles * place.repeats >= costs.FORK_CYCLES
        return place.may_fork and (bool(self.forced) or is_enough)

    def _product(self, op: ir.Product, place: _Place) -> None:
        if not (self.forced and self.forced.lanes == 1):
            oriented, threads = products.oriented(op), self._pays_to_fork(self.options.op(op), place)
            self.choices[op] = Tiled(
                oriented, products.tiling_for(oriented, self.options.vector_bits, threads)
            )

    def _map(self, op: ir.Map, place: _Place) -> None:
        option = self._option(op, place)
        parts, colliding = self._parts(option, place)
        if option.lanes == 1 and parts == 1:
            return self.block(op.body, place._replace(repeats=place.repeats * costs.trips(op)))
        bits = lanes.mask_bits(option.op.body, self.options.vector_bits)
        self.choices[op] = Spread(
            option.op,
            ir.Spreading(option.lanes, False, bits, int(min(option.group_cycles, 2**40)) + 1),
            [x for x in option.stages if not (x.inward and x.outward and x.buffer in place.contended)],
            self._least(op, option, place),
            parts,
            int(option.cycles / (parts or 1)) + 1,
            colliding,
        )
        if option.lanes == 1:
            # A staged row is written back whole, so it would undo what other threads store within it.
            footprint = Footprint(op, self.options.counts)
            contended = {x for x in footprint.written if not (x in colliding or footprint.is_private(x))}
            self.block(op.body, _Place(False, 1, contended))

    def _option(self, op: ir.Map, place: _Place) -> Option:
        loop, *others = options = self.options.of(op)
        if self.forced:
            return (self.forced.lanes > 1 and self.options.on_lanes(op, self.forced.lanes)) or loop
        if not (others and self._pays_to_fork(others[0].cycles, place)):
            return min(options, key=lambda option: option.cycles)
        # Wide groups may be too few to go round.
        narrow = others[0].groups < costs.CORES and self.options.on_lanes(op, max(others[0].lanes // 2, 4))
        return min(
            [*options, *([narrow] if narrow else [])],
            key=lambda x: x.cycles / (costs.CORES if x is loop else min(x.groups, costs.CORES)),
        )

    def _least(self, op: ir.Map, option: Option, place: _Place) -> int:
        """The fewest iterations for which lanes pay, where the data may often give fewer. Otherwise 0."""
        if option.lanes == 1 or not costs.is_guessed(op.count) or place.repeats < _LEAST_REPEATS:
            return 0
        if (reductions.has_order(op) and op.width != 1) or sum(1 for _ in op.inner()) > _MOST_OPS_TWICE:
            return 0
        one_group = option.cycles - (option.groups - 1) * option.group_cycles
        least = min(math.ceil(one_group / self.options.of(op)[0].group_cycles), option.lanes)
        return least if least > 2 else 0

    def _parts(self, option: Option, place: _Place) -> tuple[int | None, dict[ir.Value, str]]:
        """As in a `Spread`: into how many parts threads cut the map, and what each needs a copy of."""
        op = option.op
        if not self._pays_to_fork(option.cycles, place) or (op.kinds and not sharing.can_store_terms(op)):
            return 1, {}
        inner = op.body.find(ir.Map, ir.Product) if option.lanes == 1 else ()
        holds_a_fork = any(self._pays_to_fork(self.options.op(x), place) for x in inner)
        is_few = (holds_a_fork and option.groups < 2 * costs.CORES) or (op.most or math.inf) <= option.lanes
        is_light = op.kinds and option.group_cycles < costs.CYCLES_TO_SHARE_A_TERM * option.lanes
        if not self.forced and (is_few or is_light):
            return 1, {}
        colliding = Footprint(op, self.options.counts).collisions()
        if not colliding:
            return None, {}
        if holds_a_fork and costs.cache_penalty(sum(x.buffer.nbytes for x in colliding)) > 2:
            return 1, {}  # the maps inside may need no copies
        cycles, groups = (2.0**30, 4) if self.forced else (option.cycles, option.groups)
        return sharing.copies_for(colliding, cycles, groups), colliding


def rows_to_transpose(program: ir.Program, options: Options) -> columns.Rows:
    """The rows that an inner map would stage again and again."""
    ahead = defaultdict[ir.Op, list[tuple[ir.Map, Stage]]](list)
    for op, stage, around in _staged(program.body, options, ()):
        if _has_fixed_rows(stage, op) and (loop := _rereading(stage.buffer, around)):
            ahead[loop].append((op, stage))
    return dict(ahead)


_Nest = tuple[ir.Repeat, ...]


def _staged(block: ir.Block, options: Options, around: _Nest) -> Iterator[tuple[ir.Map, Stage, _Nest]]:
    """The stages of the maps that are likely to get lanes, with the loops around them."""
    for op in block.ops:
        best = min(options.of(op), key=lambda x: x.cycles) if isinstance(op, ir.Map) else None
        if best is None or best.lanes == 1:
            for region in op.regions:
                # A branch may be rare, so the loops outside it do not count.
                yield from _staged(region, options, (*around, op) if isinstance(op, ir.Repeat) else ())
        elif best.op is op:
            yield from ((best.op, stage, around) for stage in best.stages)


def _has_fixed_rows(stage: Stage, op: ir.Map) -> bool:
    """Whether they lie in the same place in every run of `op`, and exist even if it never runs."""
    buffer, row, count = stage.buffer.buffer, stage.row, op.static_count
    return (
        not (row.base or buffer.is_unbounded)
        and count is not None
        and 0 <= row.start <= buffer.size - (count - 1) * row.stride - row.size
        and count * row.size * buffer.dtype.itemsize <= _MOST_TRANSPOSED_BYTES
    )


def _rereading(buffer: ir.Value, around: _Nest) -> ir.Repeat | None:
    """The outermost loop that leaves `buffer` alone, if that repeats enough."""
    for depth, loop in enumerate(around):
        if not any(buffer in (*op.writes, *op.results) for op in loop.inner()):
            return loop if math.prod(map(costs.trips, around[depth:])) >= _LEAST_REPEATS else None
    return None
