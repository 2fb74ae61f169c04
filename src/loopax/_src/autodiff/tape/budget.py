"""Which loops are checkpointed, how long their segments are, and how many states they hold.

A loop whose records cannot fit is cut into segments. A third of its budget goes to the first segment, which
the forward sweep records, a third to the one that is being reversed, and a third to checkpoints. Loops in
sequence share a budget, and an iteration passes some of its own to the loops inside it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.nesting import Nesting, likely_size

FEWEST_SLOTS = 8
"""However large the state. With these, time grows as n log n up to about 10**8 segments."""

_MOST_SLOTS = 128
_SHORT_SEGMENT_BYTES = 2**16  # a shorter one saves no cache misses
_LARGE_STATE_BYTES = 2**12
_FRUGAL_TRIPS = 200
_CACHE_BYTES, _OPS_PER_BYTE = 2**23, 2
_LANES = 8  # that a map has, and a loop lacks


class Budget(NamedTuple):
    """In bytes, for one lane or thread."""

    item: int
    iteration: int  # of a map
    has_stack: bool  # without one, records go to arrays, and the result is an ordinary program
    # A loop with no bound takes little of it. A further derivative would pay for the room that goes unused.
    is_frugal: bool = False


class Segments(NamedTuple):
    length: int  # a power of two
    slots: int
    online: int  # the slots, beyond the first, that the forward sweep fills. It is odd.
    # A segment ends early once a loop inside it has needed checkpoints, so one set of those is enough.
    is_ragged: bool


class State(NamedTuple):
    """What a rerun of a loop needs beside its carries, and does not find where the reversed loop stands."""

    scalars: list[ir.Value]
    arrays: list[ir.Value]


class _Bytes(NamedTuple):
    records: float  # with kept arrays
    slots: float = 0


class Plan:
    def __init__(self, program: ir.Program, budget: Budget) -> None:
        self.budget, self.nesting = budget, Nesting(program.body)
        loops = [op for op in program.body.find(ir.Loop) if op.label is not None]
        self.backward = {op.label: op for op in loops if op.reverse}
        self.forward = {op.label: op for op in loops if not op.reverse and op.label in self.backward}
        readers = [(x, op) for op in program.body.walk() for x in op.reads if x.buffer.kind == "local"]
        self.kept = dict.fromkeys(x for x, op in readers if not self.nesting.sees(op, x))
        # The arrays that only the backward sweep reads.
        self.saved = self.kept.keys() - {x for x, op in readers if self.nesting.sees(op, x)}
        self.segments: dict[int | None, Segments] = {}
        self.states: dict[int | None, State] = {}
        self._fit_root(program.body, budget.item)

    def is_forward(self, op: ir.Op) -> bool:
        return isinstance(op, ir.Loop) and self.forward.get(op.label) is op

    def has_records(self, op: ir.Loop) -> bool:
        return op.label in self.forward and self._needs(self.forward[op.label].body) > 0

    def _fit_root(self, root: ir.Block, budget: int) -> None:
        self._share(root, budget, is_root=True)
        for op in _own_ops(root, through_loops=True):
            if isinstance(op, ir.Map):
                self._fit_root(op.body, budget if op.most == 1 else min(budget, self.budget.iteration))

    def _own(self, block: ir.Block) -> int:
        """The bytes that one run of `block` leaves, outside its loops."""
        ops = list(_own_ops(block))
        pushed = sum(x.dtype.itemsize for op in ops if isinstance(op, ir.Push) for x in op.values)
        return pushed + sum(_bytes(x) for op in ops for x in op.results if x in self.kept)

    def _loops(self, block: ir.Block) -> list[ir.Loop]:
        return [op for op in _own_ops(block) if isinstance(op, ir.Loop) and self.is_forward(op)]

    def _needs(self, block: ir.Block, likely: bool = False) -> float:
        """The bytes that one run of `block` leaves with no checkpoints: at most, or `likely`."""
        return self._own(block) + sum(self._total(op, likely) for op in self._loops(block))

    def _total(self, op: ir.Loop, likely: bool = False) -> float:
        trips = self.nesting.likely_trips(op) if likely else math.inf if op.most is None else op.most
        return (each := self._needs(op.body, likely)) and trips and each * trips

    def _share(self, block: ir.Block, budget: float, is_root: bool = False) -> _Bytes:
        records, slots = float(self._own(block)), 0.0
        loops = sorted(self._loops(block), key=self._total)
        for position, op in enumerate(loops):
            part, total = max(budget, 1) / (len(loops) - position), self._total(op)
            is_whole = total <= part and not (is_root and self._is_cheaper_rerun(op))
            used = _Bytes(total) if is_whole else self._fit(op, part, is_root and total > part)
            records, slots, budget = records + used.records, slots + used.slots, budget - min(part, total)
        return _Bytes(records, slots)

    def _is_cheaper_rerun(self, op: ir.Loop) -> bool:
        """Whether it keeps so much for so little work that a second run beats the trip to memory."""
        if op.static_count is None or self._total(op) < _CACHE_BYTES:
            return False
        each, state = self._needs(op.body), sum(_bytes(x) for x in self._state(op).arrays)
        return _LARGE_STATE_BYTES <= state <= each / 2 and self._work(op.body) <= _OPS_PER_BYTE * each

    def _work(self, block: ir.Block) -> float:
        total = 0.0
        for op in block.ops:
            if isinstance(op, ir.Product):
                sizes = (*op.target.shape, op.left.shape[1])
                total += math.prod(n.value if isinstance(n, ir.Const) else math.inf for n in sizes) / 4
            total += ir.ELEMENTWISE[op.kind].cost if isinstance(op, ir.Apply) else 1
            trips = self.nesting.likely_trips(op) if isinstance(op, ir.Repeat) else 1
            total += trips * sum(map(self._work, op.regions)) * (_LANES if isinstance(op, ir.Loop) else 1)
        return total

    def _fit(self, op: ir.Loop, budget: float, may_exceed: bool) -> _Bytes:
        state = self.states[op.label] = self._state(op)
        arrays = sum(_bytes(x) for x in state.arrays)
        state_bytes = arrays + sum(x.dtype.itemsize for x in (op.counter, *op.inits, *state.scalars))
        if (
            may_exceed
            and arrays >= _LARGE_STATE_BYTES
            and self._total(op) <= min(budget + FEWEST_SLOTS * arrays, 2**31 - 1)
        ):
            return _Bytes(self._total(op))  # checkpoints would take more
        if self.budget.is_frugal and op.most is None:
            budget = min(budget, _FRUGAL_TRIPS * (self._needs(op.body, likely=True) + state_bytes))
        most, third, likely = op.most or math.inf, budget / 3, self._needs(op.body, likely=True)
        allowed = max(budget / most / 2, min(max(2 * likely, math.sqrt(budget * likely) / 4), third))
        inner = self._share(op.body, allowed)
        if most * sum(inner) <= budget < self._total(op):
            return _Bytes(most * inner.records, most * inner.slots)
        is_ragged = inner.slots > max(allowed, _LARGE_STATE_BYTES / 8)
        each = inner.records + (0 if is_ragged else inner.slots)
        longest = min(third / each, most)
        slots = min(max(int(third / state_bytes), FEWEST_SLOTS), _MOST_SLOTS)
        online = (slots // 2 - 1) | 1
        if not is_ragged and most < math.inf:
            # Shorter segments stay in the cache, and cost no more while each has a slot.
            enough = max(
                most / (slots - 2), math.sqrt(most * state_bytes / each), _SHORT_SEGMENT_BYTES / each
            )
            longest = min(longest, 2 * enough)
        length = 1 << int(math.log2(max(longest, 1)))
        if not is_ragged and (count := most / length) <= slots:
            online = max(math.ceil(count) - 2, 0) | 1
            slots = online + 1
        self.segments[op.label] = Segments(length, slots, online, is_ragged)
        inner_slots = inner.slots * (2 if is_ragged else length)
        return _Bytes(length * inner.records + 16 * is_ragged, slots * state_bytes + inner_slots)

    def _state(self, op: ir.Loop) -> State:
        nesting, backward = self.nesting, self.backward[op.label]
        free, read = ir.free_values(op.body), {x for inner in op.inner() for x in inner.reads}

        def is_at_hand(x: ir.Value) -> bool:
            return (x in self.kept or nesting.sees(backward, x)) and nesting.is_settled(x, op)

        scalars = [x for x in free if not x.is_buffer and not nesting.sees(backward, x)]
        return State(scalars, [x for x in free if x in read and not is_at_hand(x)])


def _bytes(buffer: ir.Value) -> int:
    return likely_size(buffer) * buffer.dtype.itemsize


def _own_ops(block: ir.Block, through_loops: bool = False) -> Iterator[ir.Op]:
    """The ops of `block` and of its branches."""
    for op in block.ops:
        yield op
        if isinstance(op, ir.If) or (through_loops and isinstance(op, ir.Loop)):
            for region in op.regions:
                yield from _own_ops(region, through_loops)
