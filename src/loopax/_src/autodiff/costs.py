"""Rough cycles of a CPU, to weigh keeping a value against computing it again."""

import math

from loopax._src import ir
from loopax._src.autodiff.nesting import Nesting
from loopax._src.ir.fold import number

COSTLY_OP = 15
"""Cycles, from which a record is cheaper than the op."""

LEAST_CYCLES = 10_000
"""What repays another array and another launch."""

_UNKNOWN_LENGTH = 64
_CACHED_BYTES = 2**18


def moving(nbytes: int) -> float:
    """To hand so much from one launch to the next."""
    return nbytes / 2 if nbytes <= _CACHED_BYTES else nbytes


class Costs:
    LANES = 8
    """How many times cheaper an op is on lanes."""

    def __init__(self, nesting: Nesting) -> None:
        self.nesting = nesting

    @staticmethod
    def nbytes(x: ir.Value) -> int:
        return x.buffer.nbytes if x.is_buffer else x.dtype.itemsize

    def keeping(self, x: ir.Value) -> float:
        """To store it beyond the caches, and load it again."""
        return self.nbytes(x)

    def block(self, block: ir.Block, on_lanes: bool = False) -> float:
        return sum(self.op(op, on_lanes) for op in block.ops)

    def op(self, op: ir.Op, on_lanes: bool = False) -> float:
        """For one lane."""
        match op:
            case ir.Product():
                lengths = map(number, (*op.target.shape, op.left.shape[1]))
                return math.prod(_UNKNOWN_LENGTH if n is None else n for n in lengths) / (2 * self.LANES)
            case ir.Copy():
                return op.target.buffer.size / self.LANES
            case ir.Repeat():
                return self.nesting.likely_trips(op) * self.block(op.body, on_lanes or isinstance(op, ir.Map))
        own = ir.ELEMENTWISE[op.kind].cost if isinstance(op, ir.Apply) else 1
        return own / (self.LANES if on_lanes else 1) + sum(self.block(x, on_lanes) for x in op.regions)
