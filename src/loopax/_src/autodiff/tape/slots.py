"""Which segments' states a loop holds, as the code that decides it at run time.

The forward sweep does not know how many segments will come. It saves the state at segment 1, and then at
every d-th segment, where d doubles whenever its share of the slots has been used. The backward sweep reruns
from the latest state that it has, and fills the free slots on its way at binomial distances (Griewank, 1992).
"""

from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.tape.budget import Segments
from loopax._src.base.dtypes import INT32, INT64


class Survey(NamedTuple):
    latest: ir.Value  # the slot of the latest state that is of use
    segment: ir.Value  # which starts from that state
    free: ir.Value  # a slot that is of no use
    free_count: ir.Value


class Slots(NamedTuple):
    """The slots from `first` on. `marks` has the segment whose state each one holds, or 0."""

    b: ir.Builder
    plan: Segments
    marks: ir.Value
    first: ir.Value

    def clear(self) -> None:
        self.b.repeat(self.plan.slots, lambda k: self.mark(self._slot(k), ir.Const(self.marks.dtype, 0)))

    def mark(self, slot: ir.Value, segment: ir.Value) -> None:
        self.b.store(self.marks, slot, segment)

    def _slot(self, k: ir.Value) -> ir.Value:
        return self.b.op("add", self.b.convert(k, INT32), self.first)

    def own(self, segment: ir.Value) -> ir.Value:
        """If each segment but the first has a slot."""
        return self._slot(self.b.op("sub", segment, 1))

    def online(self, segment: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Whether the forward sweep saves the state at `segment`, and where.

        The number of slots is odd, so the multiples of 2d land just where the odd multiples of d were.
        """
        b, count, t = self.b, self.plan.online, self.b.op("sub", segment, 1)
        rounds = b.op("floordiv", b.op("max", b.op("sub", t, 1), 0), count)
        d = b.op("shl", 1, b.op("sub", 8 * t.dtype.itemsize, b.op("clz", rounds)))
        k = b.op("select", b.op("eq", t, 0), 0, b.op("add", b.op("mod", t, count), 1))
        return b.op("eq", b.op("and", t, b.op("sub", d, 1)), 0), self._slot(k)

    def survey(self, wanted: ir.Value) -> Survey:
        """States after the segment `wanted` are of no use any more."""
        b = self.b

        def look(k: ir.Value, found: list[ir.Value]) -> list[ir.Value]:
            old, slot = Survey(*found), self._slot(k)
            segment = b.load(self.marks, slot)
            is_free = b.op("or", b.op("eq", segment, 0), b.op("lt", wanted, segment))
            is_later = b.op("and", b.op("not", is_free), b.op("lt", old.segment, segment))
            return [
                ir.TRUE,
                b.op("select", is_later, slot, old.latest),
                b.op("select", is_later, segment, old.segment),
                b.op("select", is_free, slot, old.free),
                b.op("add", old.free_count, b.convert(is_free, INT32)),
            ]

        nothing = Survey(self.first, ir.Const(wanted.dtype, 0), self.first, ir.Const(INT32, 0))
        return Survey(*b.loop(self.plan.slots, ir.TRUE, nothing, look))


def distance(b: ir.Builder, segments: ir.Value, free: ir.Value) -> ir.Value:
    """How far to run from a saved state before saving another, to reverse so many `segments`.

    With `free` more slots, and r runs of each segment, C(free + 1 + r, r) of them can be reversed.
    """
    length, free = b.convert(segments, INT64), b.convert(free, INT64)

    def repeat(i: ir.Value, reaches: list[ir.Value]) -> list[ir.Value]:
        _, last, whole, right = reaches
        r = b.op("add", i, 1)
        right = b.op("div", b.op("mul", right, b.op("add", free, r)), r)
        wider = b.op("add", whole, right)
        return [b.op("lt", wider, length), last, whole, wider, right]

    zero, one = ir.Const(INT64, 0), ir.Const(INT64, 1)
    older, _, _, right = b.loop(ir.FOREVER, ir.TRUE, [zero, zero, one, one], repeat)
    step = b.op("max", b.op("max", b.op("sub", length, right), older), 1)
    return b.convert(b.op("select", b.op("lt", 0, free), step, length), segments.dtype)
