"""What the iterations of a map keep, so that their reversal need not compute it again.

If the map must run forwards in any case, it keeps what is costly for its size, as far as the budget goes: a
long reduction, what a search has found, a product, or a solver's result. saving.py gives those their arrays.
"""

import math
from collections.abc import Container, Hashable, Iterator, Sequence

from loopax._src import ir
from loopax._src.autodiff.costs import Costs
from loopax._src.autodiff.nesting import capacity
from loopax._src.autodiff.reverse.linearity import Parts
from loopax._src.ir.prune import contents

_MOST_UNUSED = 8  # places in an array, for each that is likely to be filled


class Keeping:
    """It must be asked about outer maps first."""

    def __init__(self, parts: Parts, budget: int) -> None:
        self.parts, self.nesting, self.costs = parts, parts.nesting, Costs(parts.nesting)
        self.left = budget
        self.taken: set[ir.Op] = set()

    def candidates(self, op: ir.Map) -> list[ir.Op]:
        if ir.is_checkpoint(op) or not op.body.has(ir.Repeat, ir.Product) or not self.parts.gives_primals(op):
            return []
        return list(self._candidates(op, op.body))

    def _candidates(self, around: ir.Map, block: ir.Block) -> Iterator[ir.Op]:
        for op in block.ops:
            if not (op.regions or isinstance(op, ir.Product)):
                continue
            is_reversed = any(map(self.parts.is_linear, op.inner()))
            # A loop that is reversed must run again for its records.
            can_skip = isinstance(op, ir.Map | ir.Product) or (isinstance(op, ir.Loop) and not is_reversed)
            if is_new := can_skip and op not in self.taken and self._pays(around, op):
                yield op
            if (is_reversed or not (is_new or op in self.taken)) and not ir.is_checkpoint(op):
                for region in op.regions:
                    yield from self._candidates(around, region)

    def _given(self, op: ir.Op) -> list[ir.Value]:
        """Its results, and the locals of its block that it is the last to write and that later ops read."""
        nesting, last = self.nesting, self.nesting.end(op)
        written = dict.fromkeys(x for inner in (op, *op.inner()) for x in inner.writes)
        filled = (
            x
            for x in written
            if nesting.home(x) is nesting.home(op)
            and nesting.order[nesting.writers[x][-1]] <= last < nesting.last_reads.get(x, 0)
        )
        return [x for x in (*op.results, *filled) if x not in self.parts.linear]

    def _pays(self, around: ir.Map, op: ir.Op) -> bool:
        repeats = self.nesting.repeats(op, self.nesting.home(around))
        if capacity(repeats) > _MOST_UNUSED * math.prod(map(self.nesting.likely_trips, repeats)):
            return False
        return 0 < sum(map(self.costs.keeping, self._given(op))) <= self.costs.op(op, on_lanes=True)

    def choose(
        self, around: ir.Map, candidates: Sequence[ir.Op], needed: Container[Hashable]
    ) -> dict[ir.Op, list[ir.Value]]:
        """The candidates that fit the budget, each with what it gives that is `needed`."""
        chosen = {}
        for op in candidates:
            kept = [x for x in self._given(op) if (contents(x) if x.is_buffer else x) in needed]
            places = capacity(self.nesting.repeats(op, self.nesting.home(around)))
            if (nbytes := places * sum(map(self.costs.nbytes, kept))) <= self.left:
                chosen[op], self.left = kept, self.left - int(nbytes)
        self.taken.update(chosen)
        return chosen
