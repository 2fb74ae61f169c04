"""A rough model of what ops cost on a CPU, in cycles. An op on lanes is taken to fill two registers."""

import math
from collections.abc import Iterator, Mapping

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.ir import Spread

CORES = 4
"""The machine that choices are made for. The code suits any."""

FORK_CYCLES = 20_000
"""The least work that threads might gain on, once its data has moved between their caches."""

REPEATED_FORK_CYCLES = 5_000
"""The same for work that a loop repeats, where threads are awake and each keeps its part of the data."""

FIRST_CACHE = 2**15

CYCLES_TO_SHARE_A_TERM = 1
"""Past so many it pays to store the terms of a reduction, so that threads can compute them."""

_TRIPS_BY_DATA = 24  # a guess at a loop whose length the data decides
_TRIPS_BY_ARGUMENT = 200  # and at one whose length comes from a scalar argument
_TRIPS_BY_LENGTH = 2**19  # and at one that only the length of an unbounded array limits
MISPREDICTION = 5  # on average, for a branch on data
_MOST_ANCESTORS = 32
_CACHED_BYTES = 2**20


def _sources(x: ir.Value) -> list[ir.Op]:
    """The ops that give the values from which `x` is computed, apart from constants and counters."""
    pending, found = [x], []
    for _ in range(_MOST_ANCESTORS):
        op = pending.pop().op if pending else None
        if isinstance(op, ir.Apply):
            pending += op.args
        elif op is not None:
            found.append(op)
    return found


def _depends_on_data(x: ir.Value) -> bool:
    """Whether more than counters and scalar arguments go into `x`."""
    return not all(isinstance(op, ir.Load) and op.buffer.buffer.size == 1 for op in _sources(x))


def is_guessed(count: ir.Value) -> bool:
    """Whether the data decides it, so that it may as well be 3 as 3,000."""
    return not isinstance(count, ir.Const) and _depends_on_data(count)


def likely(count: ir.Value, bound: int | None = None) -> float:
    """A guess at a count or a length."""
    if isinstance(count, ir.Const) and count != ir.FOREVER:
        return max(count.value, 0)
    if ir.is_rare(count):
        return 2**-10
    if count == ir.FOREVER or _depends_on_data(count):
        return min(_TRIPS_BY_DATA, bound or math.inf)
    return (
        _TRIPS_BY_ARGUMENT
        if bound is None
        else _TRIPS_BY_LENGTH
        if bound > limits.LARGEST_BOUND
        else (bound + 1) / 2
    )


def trips(op: ir.Repeat) -> float:
    count = likely(op.count, op.bound)
    return count if op.is_counted else math.sqrt(count * min(count, _TRIPS_BY_DATA))


def weighted(block: ir.Block, weight: float = 1) -> Iterator[tuple[ir.Op, float]]:
    """Every op, with a guess at how often an item runs it."""
    for op in block.ops:
        yield op, weight
        for region in op.regions:
            yield from weighted(region, weight * (trips(op) if isinstance(op, ir.Repeat) else 1))


def working_bits(block: ir.Block) -> int:
    """The width of the float type that does most of the work."""
    work = {32: 0.0, 64: 0.0}
    for op, weight in weighted(block):
        x = (
            op.target.buffer
            if isinstance(op, ir.Product)
            else op.args[-1]
            if isinstance(op, ir.Apply)
            else None
        )
        if x is not None and dtypes.is_float(x.dtype):
            work[max(32, 8 * x.dtype.itemsize)] += weight * (
                multiplies(op) if isinstance(op, ir.Product) else 1
            )
    return max(work, key=work.__getitem__)


def local_bytes(block: ir.Block) -> int:
    return sum(op.buffer.buffer.nbytes for op in block.find(ir.Alloc))


def multiplies(op: ir.Product) -> float:
    return math.prod(map(likely, (*op.target.shape, op.left.shape[1])))


def transfer_cycles(size: int, lanes: int) -> float:
    return size * lanes / 4


def cache_penalty(nbytes: float) -> float:
    """How much slower a group of lanes runs when its locals take so much memory."""
    return 1 if nbytes <= FIRST_CACHE else 1.25 if nbytes <= _CACHED_BYTES else 2 if nbytes <= 2**24 else 4


class Model:
    """The cost of one group of `lanes`. It takes maps for loops, unless they are spread already."""

    def __init__(self, lanes: int = 1, spreads: Mapping[ir.Value, Spread] | None = None) -> None:
        self.lanes, self.spreads = lanes, spreads or {}

    def scatters(self, op: ir.Access) -> bool:
        """Whether the lanes' elements lie apart."""
        return False

    def block(self, block: ir.Block) -> float:
        return sum(map(self.op, block.ops))

    def stretch(self, op: ir.Repeat) -> float:
        """How much longer the slowest lane stays in a loop than the average one."""
        if op.count in self.spreads:
            return 2 if _sources(op.count) else 1.2
        if not self._diverges(op):
            return 1
        # Lanes that walk a tree seldom go down, or come back, at the same time.
        return 2.5 if any(map(self._diverges, op.body.find(ir.Loop))) else 1.2

    def _diverges(self, op: ir.Repeat) -> bool:
        return isinstance(op, ir.Loop) and (op.go in self.spreads or op.again in self.spreads)

    def op(self, op: ir.Op) -> float:
        match op:
            case ir.Apply():
                return ir.ELEMENTWISE[op.kind].cost * (1 if op.result in self.spreads else 0.5)
            case ir.Load() if self.scatters(op):  # no prefetcher follows a gather from a large array
                return self.lanes * (1.4 if op.buffer.buffer.nbytes <= _CACHED_BYTES else 2.5)
            case ir.Store() if self.scatters(op):
                return self.lanes * 3
            case ir.Load() | ir.Store():
                return 4 if self.spreads.get(op.index) == Spread.MOSTLY_CONSECUTIVE else 1
            case ir.Transfer():
                return transfer_cycles(op.local.buffer.size, self.lanes)
            case ir.Alloc() if op.zeroed:
                return op.buffer.buffer.size * self.lanes / 8
            case ir.Copy():
                return 2 * op.target.buffer.size
            case ir.Product():
                return 2 * multiplies(op)
            case ir.Map(spreading=ir.Spreading() as spreading):
                return math.ceil(trips(op) / spreading.lanes) * spreading.cycles
        may_miss = isinstance(op, ir.If) and is_guessed(op.condition)
        own = 2 if self.lanes > 1 else MISPREDICTION if may_miss else 1
        inner = sum(map(self.block, op.regions)) + (len(op.kinds) if isinstance(op, ir.Map) else 0)
        return own + inner * (trips(op) * self.stretch(op) if isinstance(op, ir.Repeat) else 1)
