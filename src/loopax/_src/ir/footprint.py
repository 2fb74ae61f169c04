"""Which elements of an array a loop touches, where its indices are sums of multiples of counters.

Whether two accesses can meet at all is another question, for `lower/analysis/dependence.py`.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from loopax._src.ir import ops
from loopax._src.ir.affine import Terms, evaluate, linear_form
from loopax._src.ir.core import Op, Value
from loopax._src.ir.rewrite import Rewriter
from loopax._src.ir.uses import homes

Counts = Mapping[Value | None, int]
"""For some counters, a number that each stays below."""

Base = frozenset[tuple[Value | None, int]]
"""A sum of multiples of values that do not move."""


class Reach(NamedTuple):
    """The elements that one index takes: its base and start, plus a multiple of each step."""

    base: Base
    start: int
    steps: tuple[tuple[int, float], ...]  # a stride and a count, which is infinite if it is not known

    @property
    def low(self) -> float:
        return self.start + sum(stride * (count - 1) for stride, count in self.steps if stride < 0)

    @property
    def high(self) -> float:
        return self.start + sum(stride * (count - 1) for stride, count in self.steps if stride > 0)

    @property
    def is_bounded(self) -> bool:
        return all(count < math.inf for _, count in self.steps)

    @property
    def is_dense(self) -> bool:
        """Whether it counts through neighbouring elements, as the digits of a number do."""
        span: float = 1
        for stride, count in sorted(self.steps, key=lambda step: abs(step[0])):
            if abs(stride) != span and count > 1:
                return False
            span *= count
        return self.is_bounded

    def lies_within(self, size: int) -> bool:
        return not self.base and self.is_bounded and self.low >= 0 and self.high < size


def reach(terms: Terms, moving: Container[object], counts: Counts) -> Reach:
    """Of an index with these terms, as the `moving` values go through all that they can be."""
    named = {x: factor for x, factor in terms.items() if x is not None and factor}
    steps = tuple((factor, counts.get(x, math.inf)) for x, factor in named.items() if x in moving)
    return Reach(frozenset(term for term in named.items() if term[0] not in moving), terms[None], steps)


class Row(NamedTuple):
    """The `size` elements from base + start + stride * counter on."""

    base: Base
    start: int
    stride: int
    size: int

    @property
    def is_private(self) -> bool:
        """Whether the rows of different iterations are apart."""
        return self.size <= abs(self.stride)

    def offset(self, rewriter: Rewriter, index: Value, counter: Value) -> Value:
        """Emits the place within the row of an old index into it."""
        terms = linear_form(index)
        terms.subtract({counter: self.stride, None: self.start, **dict(self.base)})
        return evaluate(rewriter.b, ((x and rewriter[x], n) for x, n in terms.items() if n), index.dtype)


def _by_counter(
    indices: Iterable[Value], counter: Value, inside: Container[object], counts: Counts
) -> tuple[int, list[Reach]] | None:
    """The counter's factor and the reach of all else in each index, if the factors and bases agree."""
    forms = list(map(linear_form, indices))
    strides = {terms.pop(counter, 0) for terms in forms}
    found = [reach(terms, inside, counts) for terms in forms]
    return (strides.pop(), found) if len(strides) == len({x.base for x in found}) == 1 else None


def row_of(indices: Iterable[Value], counter: Value, inside: Container[object], counts: Counts) -> Row | None:
    """The row of all these indices in one iteration of a loop, whose body defines what is `inside`."""
    stride, found = _by_counter(indices, counter, inside, counts) or (0, [])
    if not found or not all(x.is_bounded for x in found):
        return None
    low, high = int(min(x.low for x in found)), int(max(x.high for x in found))
    return Row(found[0].base, low, stride, high - low + 1)


_Repeat = TypeVar("_Repeat", bound=ops.Repeat)


class Footprint(Generic[_Repeat]):
    """What an iteration of `op` touches of the arrays from outside it."""

    def __init__(self, op: _Repeat, counts: Counts) -> None:
        self.op, self.counts, self.inside = op, counts, homes(op.body)
        self.users: defaultdict[Value, list[Op]] = defaultdict(list)
        self.written: dict[Value, None] = {}  # in order, so that passes repeat
        for inner in op.inner():
            for buffer in dict.fromkeys((*inner.reads, *inner.writes)):
                if buffer not in self.inside:
                    self.users[buffer].append(inner)
            self.written.update((buffer, None) for buffer in inner.writes if buffer not in self.inside)

    def _indices(self, users: list[Op]) -> list[Value]:
        """Of all of them, or else of none."""
        found = [op.index for op in users if isinstance(op, ops.Load | ops.Store)]
        return found if len(found) == len(users) else []

    def row(self, buffer: Value, along: Value | None = None) -> Row | None:
        """The row of each value of the counter, or of another integer."""
        return row_of(self._indices(self.users[buffer]), along or self.op.counter, self.inside, self.counts)

    def is_private(self, buffer: Value) -> bool:
        """Whether each iteration keeps to a row of its own."""
        return (row := self.row(buffer)) is not None and row.is_private

    def is_only_stored(self, buffer: Value) -> bool:
        return all(isinstance(op, ops.Store) and not op.combine for op in self.users[buffer])

    def holds(self, row: Row, buffer: Value) -> bool:
        """Whether `buffer` has the whole of each iteration's row, though a branch may keep it from some."""
        terms = Terms({**dict(row.base), self.op.counter: row.stride, None: row.start})
        starts = reach(terms, terms, self.counts)
        return not buffer.buffer.is_unbounded and starts.lies_within(buffer.buffer.size - row.size + 1)

    def collisions(self) -> dict[Value, str]:
        """The buffers of which two iterations may update one element, with how they combine.

        That is empty for one that is also read or stored to, as no copy could stand in for it.
        """
        found = {}
        for buffer in self.written:
            kinds = {op: _update(op, buffer) for op in self.users[buffer]}
            if (updates := [op for op, kind in kinds.items() if kind]) and not self._are_apart(updates):
                found[buffer] = "+".join(set(kinds.values())) if all(kinds.values()) else ""
        return found

    def _are_apart(self, users: list[Op]) -> bool:
        """Whether each iteration has a row or a column of its own."""
        indices, op = self._indices(users), self.op
        if (row := row_of(indices, op.counter, self.inside, self.counts)) and row.is_private:
            return True
        stride, found = _by_counter(indices, op.counter, self.inside, self.counts) or (0, [])
        period = math.gcd(*(step for x in found for step, _ in x.steps))
        is_short = period == 0 or abs(stride) * ((op.most or math.inf) - 1) < period
        return stride != 0 and len({x.start for x in found}) == 1 and is_short


def _update(op: Op, buffer: Value) -> str:
    """How `op` combines something with the elements of `buffer`, if that is all that it does to them."""
    if isinstance(op, ops.Product):
        return "add" if op.adds and buffer not in op.reads else ""
    return (op.combine or "") if isinstance(op, ops.Store) else ""
