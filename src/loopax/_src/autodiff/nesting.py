"""Where ops stand in a program, and whether an array still changes after they read it."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from loopax._src import ir

_TRIPS_BY_DATA = 24  # a guess at a loop whose bound says little about its length
_SIZE_BY_DATA = 2**16  # and at an unbounded local


def likely_size(buffer: ir.Value) -> int:
    return _SIZE_BY_DATA if buffer.buffer.is_unbounded else buffer.buffer.size


def capacity(repeats: Iterable[ir.Repeat]) -> float:
    return math.prod(math.inf if op.is_open else op.most or 0 for op in repeats)


class Nesting:
    def __init__(self, body: ir.Block) -> None:
        self.body, self.homes = body, ir.homes(body)
        self.owners: dict[ir.Block, ir.Op] = {}
        self.order: dict[ir.Op, int] = {}
        self.writers: dict[ir.Value, list[ir.Op]] = {}
        self.last_reads: dict[ir.Value, int] = {}
        for position, op in enumerate(body.walk()):
            self.order[op] = position
            self.owners.update(dict.fromkeys(op.regions, op))
            for buffer in op.reads:
                self.last_reads[buffer] = position
            for buffer in op.writes:
                self.writers.setdefault(buffer, []).append(op)

    def home(self, x: ir.Value | ir.Op) -> ir.Block:
        """Parameters and constants belong to the program's body."""
        return self.homes.get(x, self.body)

    def blocks(self, x: ir.Value | ir.Op) -> Iterator[ir.Block]:
        """The blocks around `x`, from its own outwards."""
        yield (block := self.home(x))
        while block is not self.body:
            yield (block := self.homes[self.owners[block]])

    def end(self, op: ir.Op) -> int:
        """The position of the last op inside it, or its own."""
        while inner := [x for region in op.regions for x in region.ops[-1:]]:
            op = inner[-1]
        return self.order[op]

    def sees(self, op: ir.Op, x: ir.Value) -> bool:
        return self.home(x) in self.blocks(op)

    def around(self, x: ir.Value | ir.Op, within: ir.Block | None = None) -> list[ir.Op]:
        """The ops around `x`, from the innermost outwards, as far as the block `within`."""
        blocks = itertools.takewhile(lambda block: block not in (within, self.body), self.blocks(x))
        return [self.owners[block] for block in blocks]

    def repeats(self, x: ir.Value | ir.Op, within: ir.Block | None = None) -> list[ir.Repeat]:
        return [op for op in self.around(x, within) if isinstance(op, ir.Repeat)]

    def root(self, x: ir.Value | ir.Op) -> ir.Block:
        """The body of the nearest map around `x`, or of the program. It has a tape of its own."""
        return next((op.body for op in self.around(x) if isinstance(op, ir.Map)), self.body)

    def written_outside(self, op: ir.Op) -> set[ir.Value]:
        return {buffer for inner in op.inner() for buffer in inner.writes if self.sees(op, buffer)}

    def is_settled(self, buffer: ir.Value, reader: ir.Op) -> bool:
        """Whether nothing writes to `buffer` once `reader` has started."""
        if buffer not in self.writers:
            return True
        outermost = [reader, *self.repeats(reader, self.home(buffer))][-1]
        return self.order[self.writers[buffer][-1]] < self.order[outermost]

    def are_apart(self, one: ir.Op, other: ir.Op, within: ir.Block) -> bool:
        """Whether two accesses never reach the same element, in one run of the block `within`."""
        if not (isinstance(one, ir.Load | ir.Store) and isinstance(other, ir.Load | ir.Store)):
            return False
        gap: Counter[tuple[ir.Value | None, int]] = Counter()
        for op, sign in ((one, 1), (other, -1)):
            inner = set(self.repeats(op, within))
            for x, factor in ir.linear_form(op.index).items():
                varies = x is not None and not inner.isdisjoint(self.repeats(x))
                gap[x, sign * varies] += sign * factor
        low = high = float(gap.pop((None, 0), 0))
        for (x, _), factor in gap.items():
            reach = factor and factor * (self.counts.get(x, math.inf) - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return 0 < low <= high < 2**31 or -(2**31) < low <= high < 0

    @functools.cached_property
    def counts(self) -> dict[ir.Value | None, int]:
        return ir.affine.counts_of(self.body)

    def likely_trips(self, op: ir.Repeat) -> int:
        """Its bound, unless that is likely to be far off, as for a row of a banded matrix."""
        if ir.is_rare(op.count):
            return 0
        if op.most is not None and op.is_counted and self._is_regular(op.count):
            return _SIZE_BY_DATA if op.is_open else op.most
        return min(op.most or _TRIPS_BY_DATA, _TRIPS_BY_DATA)

    def is_long(self, op: ir.Repeat) -> bool:
        return self.likely_trips(op) > _TRIPS_BY_DATA

    def _is_regular(self, count: ir.Value) -> bool:
        """Whether `count` is fixed for the whole program, or follows counters as a triangle's rows do."""
        while (op := count.made_by("convert", "max")) and all(isinstance(x, ir.Const) for x in op.args[1:]):
            count = op.args[0]
        if op := count.made_by("distance"):
            terms = ir.linear_form(op.args[1])
            terms.subtract(ir.linear_form(op.args[0]))
        else:
            terms = ir.linear_form(count)
        leaves = [x for x, factor in terms.items() if x is not None and factor]
        if not leaves:
            return isinstance(count, ir.Const)
        return all(not self.repeats(x) or x in self.home(x).params[:1] for x in leaves)
