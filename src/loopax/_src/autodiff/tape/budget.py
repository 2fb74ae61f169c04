"""Which loops are checkpointed, how long their segments are, and how many states they hold.

A loop whose records cannot fit is cut into segments. A third of its budget goes to the first segment, which
the forward sweep records, a third to the one that is being reversed, and a third to checkpoints. Loops in
sequence share a budget, and an iteration passes some of its own to the loops inside it.

Note [Meters]. Where only the data tell what an iteration records, as for a heap or a recursion, a segment
that is safe would be mostly empty, and a large state would be copied far too often. Such a nest of loops
counts its bytes as it runs. A segment ends once it has recorded its share, and at least as much as the state
takes. So copying an array never costs more than the work since its last copy, however little of it changed.
A segment also ends after a loop inside it has been cut, so one set of that loop's checkpoints is enough.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.costs import Costs
from loopax._src.autodiff.nesting import Nesting, likely_size
from loopax._src.base import limits

FEWEST_SLOTS = 8
"""However large the state. With these, time grows as n log n up to about 10**8 segments."""

_MOST_SLOTS = 128
_SHORT_SEGMENT_BYTES = 2**16  # a shorter one saves no cache misses
_NEAR_BYTES = 2**20  # of a core's own cache
_LARGE_STATE_BYTES = 2**12
_FRUGAL_TRIPS = 200
_CACHE_BYTES, _CYCLES_PER_BYTE = 2**23, 0.25  # past the one, a byte costs the other to write and read again
_UNEVEN = 4  # times more than is likely, that a loop may record
_SHELF_BYTES = 64
_LEAST_SIDE = 32  # of a sweep


class Budget(NamedTuple):
    """In bytes, for one lane or thread."""

    item: int
    iteration: int  # of a map
    has_stack: bool  # without one, records go to arrays, and the result is an ordinary program
    # A loop with no bound takes little of it. A further derivative would pay for the room that goes unused.
    is_frugal: bool = False
    lanes: int = 1  # items that share a cache
    is_outer_only: bool = False  # the tapes of maps are left for later
    is_alone: bool = False  # the item has all lanes and threads


class Segments(NamedTuple):
    length: int  # iterations, a power of two. For a loop with a meter, bytes.
    slots: int
    online: int  # the slots, beyond the first, that the forward sweep fills. It is odd.
    has_slot_each: bool = False


class Meter(NamedTuple):
    each: int  # the bytes of an iteration, without unbounded arrays and loops that have a meter
    capacity: int  # iterations on record at once
    grows: bool  # segments grow with unbounded arrays, so `capacity` is only a guess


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
        loops = [op for op in program.body.find(ir.Loop) if op.label is not None and self._covers(op)]
        self.backward = {op.label: op for op in loops if op.reverse}
        self.forward = {op.label: op for op in loops if not op.reverse and op.label in self.backward}
        readers = [(x, op) for op in program.body.walk() for x in op.reads if x.buffer.kind == "local"]
        self.kept = dict.fromkeys(x for x, op in readers if not self.nesting.sees(op, x) and self._covers(x))
        # The arrays that only the backward sweep reads.
        self.saved = self.kept.keys() - {x for x, op in readers if self.nesting.sees(op, x)}
        self.segments: dict[int | None, Segments] = {}
        self.states: dict[int | None, State] = {}
        self.meters: dict[int | None, Meter] = {}
        self.costs, self._needs = Costs(self.nesting), functools.cache(self._find_needs)
        self._fit_root(program.body, budget.item, budget.lanes)
        self.sweeps = {x for op in loops if budget.is_alone and not self.segments for x in self._sweep(op)}

    def _sweep(self, op: ir.Loop) -> list[int | None]:
        """The labels of `op` and the loop in it, if they fill a table, and so may run along its diagonals.

        The scheduler can do that only if they count up, and keep their records in arrays.
        """
        nest = [op, *op.body.find(ir.Repeat)]
        if len(nest) != 2 or not isinstance(inner := nest[1], ir.Loop) or not inner.body.has(ir.Store):
            return []
        is_table = all(x.is_counted and (x.static_count or 0) >= _LEAST_SIDE for x in nest)
        is_free = inner.label is not None and self.nesting.root(op) is self.nesting.body
        return [op.label, inner.label] if is_table and is_free else []

    def is_stacked(self, label: int) -> bool:
        return self.budget.has_stack and label not in self.sweeps

    def _covers(self, x: ir.Op | ir.Value) -> bool:
        return not self.budget.is_outer_only or self.nesting.root(x) is self.nesting.body

    def is_left(self, op: ir.Op) -> bool:
        """Whether a later plan must see it as it is."""
        return isinstance(op, ir.Loop | ir.Push | ir.Pop) and not self._covers(op)

    def is_forward(self, op: ir.Op) -> bool:
        return isinstance(op, ir.Loop) and self.forward.get(op.label) is op

    def has_records(self, op: ir.Loop) -> bool:
        return op.label in self.forward and self._needs(self.forward[op.label].body, False) > 0

    def _fit_root(self, root: ir.Block, budget: int, lanes: int) -> None:
        self._share(root, budget, lanes)
        for op in _own_ops(root, through_loops=True):
            if isinstance(op, ir.Map):
                # Unbounded locals never lie across lanes.
                is_alone = op.most == 1 or (self.budget.has_stack and ir.growth.is_used_in(op.body))
                part = budget if is_alone else min(budget, self.budget.iteration)
                self._fit_root(op.body, part, lanes if is_alone else max(lanes, self.costs.LANES))

    def _kept(self, block: ir.Block) -> list[ir.Value]:
        return [x for op in _own_ops(block) for x in op.results if x in self.kept]

    def _pushed(self, block: ir.Block) -> int:
        return sum(x.dtype.itemsize for op in _own_ops(block) if isinstance(op, ir.Push) for x in op.values)

    def _own(self, block: ir.Block) -> int:
        """The bytes that one run of `block` leaves, outside its loops."""
        return self._pushed(block) + sum(map(_bytes, self._kept(block)))

    def _loops(self, block: ir.Block) -> list[ir.Loop]:
        return [op for op in _own_ops(block) if isinstance(op, ir.Loop) and self.is_forward(op)]

    def _find_needs(self, block: ir.Block, likely: bool) -> float:
        """The bytes that one run of `block` leaves with no checkpoints: at most, or `likely`."""
        if not likely and self.budget.has_stack and any(x.buffer.is_unbounded for x in self._kept(block)):
            return math.inf
        return self._own(block) + sum(self._total(op, likely) for op in self._loops(block))

    def _total(self, op: ir.Loop, likely: bool = False) -> float:
        trips = self.nesting.likely_trips(op) if likely else math.inf if op.most is None else op.most
        return (each := self._needs(op.body, likely)) and trips and each * trips

    def _share(self, block: ir.Block, budget: float, lanes: int = 0) -> _Bytes:
        """Only a program's or a map's own block has `lanes`."""
        records, slots = float(self._own(block)), 0.0
        loops = sorted(self._loops(block), key=self._total)
        for position, op in enumerate(loops):
            part, total = max(budget, 1) / (len(loops) - position), self._total(op)
            if total <= part:
                is_whole = not (lanes and self._is_cheaper_rerun(op, lanes))
            else:
                is_whole = lanes > 0 and self._is_smaller_whole(op, part)
            if is_whole:
                used = _Bytes(total)
            elif lanes and total > part and self._is_uneven(op):
                self._meter_nest(op, part)
                used = _Bytes(part)
            else:
                used = self._fit(op, part, max(lanes, 1))
            records, slots, budget = records + used.records, slots + used.slots, budget - min(part, total)
        return _Bytes(records, slots)

    def _is_cheaper_rerun(self, op: ir.Loop, lanes: int) -> bool:
        """Whether it keeps so much for so little work that a second run beats the trip to memory."""
        if op.static_count is None or self._total(op) * lanes < _CACHE_BYTES or self._is_uneven(op):
            return False
        each, cycles = self._needs(op.body, False), self.costs.block(op.body, on_lanes=lanes > 1)
        return self._state_bytes(op) <= each / 2 and cycles <= _CYCLES_PER_BYTE * each

    def _is_smaller_whole(self, op: ir.Loop, budget: float) -> bool:
        """Whether checkpoints would take more."""
        state = self._state_bytes(op)
        return state >= _LARGE_STATE_BYTES and self._total(op) <= min(
            budget + FEWEST_SLOTS * state, 2**31 - 1
        )

    def _is_uneven(self, op: ir.Loop) -> bool:
        """Whether it needs a meter."""
        if not self.has_records(op):
            return False
        is_loose = self._needs(op.body, False) > _UNEVEN * self._needs(op.body, True)
        return (
            self._grows(op)
            or (is_loose and self._state_bytes(op) >= _LARGE_STATE_BYTES)
            or any(self._is_uneven(inner) for inner in self._loops(op.body))
        )

    def _grows(self, op: ir.Loop) -> bool:
        arrays = (*self._state(op).arrays, *self._kept(op.body))
        return self.budget.has_stack and any(x.buffer.is_unbounded for x in arrays)

    def _fit(self, op: ir.Loop, budget: float, lanes: int) -> _Bytes:
        state_bytes, likely = self._state_bytes(op), self._needs(op.body, True)
        if self.budget.is_frugal and op.most is None:
            budget = min(budget, _FRUGAL_TRIPS * (likely + state_bytes))
        most, third = op.most or math.inf, budget / 3
        allowed = max(budget / most / 2, min(max(2 * likely, math.sqrt(budget * likely) / 4), third))
        inner = self._share(op.body, allowed)
        if most * (each := sum(inner)) <= budget < self._total(op):
            return _Bytes(most * inner.records, most * inner.slots)
        longest, slots = min(max(third, state_bytes) / each, most), _slots(third / state_bytes)
        online = (slots // 2 - 1) | 1
        if most < math.inf:
            # Shorter segments stay in the cache, and cost no more while each has a slot.
            leanest = min(math.sqrt(most * state_bytes / each), _NEAR_BYTES / 2 / lanes / each)
            enough = max(most / (slots - 2), leanest, _SHORT_SEGMENT_BYTES / lanes / each)
            longest = min(longest, 2 * enough)
        length = 1 << int(math.log2(max(longest, 1)))
        if has_slot_each := most / length <= slots + 1:
            slots = max(math.ceil(most / length) - 1, 1)
        self.segments[op.label] = Segments(length, slots, online, has_slot_each)
        return _Bytes(length * inner.records, slots * state_bytes + length * inner.slots)

    # See Note [Meters].

    def _metered(self, op: ir.Loop) -> list[ir.Loop]:
        """The loops just inside `op` whose bytes must be counted as they run."""
        short = _UNEVEN * max(self._own(op.body), _SHELF_BYTES)

        def is_even(inner: ir.Loop) -> bool:
            fits = self._total(inner) <= self.budget.iteration
            return fits and inner.static_count is not None and not self._metered(inner)

        return [inner for inner in self._loops(op.body) if self._total(inner) > short and not is_even(inner)]

    def _meter_nest(self, op: ir.Loop, budget: float) -> None:
        nest = [op]
        for loop in nest:
            nest += self._metered(loop)
        grows = any(map(self._grows, nest))
        if self.budget.is_frugal:
            budget = min(budget, _FRUGAL_TRIPS * self._needs(op.body, True) + self._state_bytes(op))
        # Any one of the loops may fill a segment, so each has room for that in its arrays.
        rooms = sum(not self.budget.has_stack or self._keeps_arrays(loop) for loop in nest)
        self._meter(op, budget / 4 / (1 if grows else max(rooms, 1)), [], math.inf, grows)

    def _keeps_arrays(self, op: ir.Loop) -> bool:
        return any(x.buffer in self.kept for x in op.body.find(ir.Alloc))

    def _meter(self, op: ir.Loop, share: float, outer: list[float], runs: float, grows: bool) -> None:
        """`outer` has the bytes of a segment of each loop around it that is cut. It has so many `runs`."""
        inner, kept = self._metered(op), self._kept(op.body)
        each = self._pushed(op.body) + len(inner)
        each += sum(_SHELF_BYTES if x.buffer.is_unbounded and grows else _bytes(x) for x in kept)
        each += int(sum(self._total(loop) for loop in self._loops(op.body) if loop not in inner))
        is_unbounded = any(x.buffer.is_unbounded for x in self._state(op).arrays) and grows
        fixed = sum(x.buffer.nbytes for x in self._state(op).arrays if not x.buffer.is_unbounded)
        length = min(max(share, fixed if grows else self._state_bytes(op), 1), 2**40)
        # One pass over an array records only a multiple of it, and checkpoints take much code.
        is_pass = grows and not inner and op.is_open and (op.most or math.inf) <= limits.MOST_ELEMENTS
        is_cut = not outer or (self._total(op) > length and not is_pass)
        if is_cut:
            slots = 2 * FEWEST_SLOTS if is_unbounded else _slots(share / 2 / self._state_bytes(op))
            self.segments[op.label] = Segments(int(length), slots, (slots // 2 - 1) | 1)
        # Two segments of the outermost loop are on record, and one more of each loop inside it.
        lengths = [*outer, length if is_cut else min(length, self._total(op))]
        most = sum(sum(lengths[k:]) / each + 1 for k in (0, *range(len(lengths))))
        runs = (op.most or math.inf) * (runs if outer else 1)
        self.meters[op.label] = Meter(each, int(min(most, runs, 2**30)) + 1, grows)
        for loop in inner:
            self._meter(loop, share / 3 / len(inner) if is_cut else math.inf, lengths, runs, grows)

    def _state_bytes(self, op: ir.Loop) -> int:
        state = self._state(op)
        scalars = (op.counter, *op.inits, *state.scalars)
        return sum(map(_bytes, state.arrays)) + sum(x.dtype.itemsize for x in scalars)

    def _state(self, op: ir.Loop) -> State:
        if op.label in self.states:
            return self.states[op.label]
        nesting, backward = self.nesting, self.backward[op.label]
        free, read = ir.free_values(op.body), {x for inner in op.inner() for x in inner.reads}

        def is_at_hand(x: ir.Value) -> bool:
            return (x in self.kept or nesting.sees(backward, x)) and nesting.is_settled(x, op)

        scalars = [x for x in free if not x.is_buffer and not nesting.sees(backward, x)]
        self.states[op.label] = State(scalars, [x for x in free if x in read and not is_at_hand(x)])
        return self.states[op.label]


def _slots(affordable: float) -> int:
    return int(min(max(affordable, FEWEST_SLOTS), _MOST_SLOTS))


def _bytes(buffer: ir.Value) -> int:
    return likely_size(buffer) * buffer.dtype.itemsize


def _own_ops(block: ir.Block, through_loops: bool = False) -> Iterator[ir.Op]:
    """The ops of `block` and of its branches."""
    for op in block.ops:
        yield op
        if isinstance(op, ir.If) or (through_loops and isinstance(op, ir.Loop)):
            for region in op.regions:
                yield from _own_ops(region, through_loops)
