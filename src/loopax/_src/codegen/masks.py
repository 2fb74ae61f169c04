"""Vectors of bools, kept in the form that suits the CPU.

Without mask registers, a comparison gives lanes as wide as its operands, and a blend wants them so. LLVM
packs a vector of bits into bytes wherever it crosses a basic block, which can cost half of a tight loop.
So each mask here is the sign of a vector of integers, behind a fence that LLVM cannot see through.
"""

from llvmlite import ir as ll

from loopax._src.base import llvm
from loopax._src.base.llvm import constant
from loopax._src.codegen.vectors import fence, halves

LOGIC = {"and": "and_", "or": "or_", "xor": "xor", "not": "xor"}


class Masks:
    def __init__(self, b: ll.IRBuilder, lanes: int, bits: int) -> None:
        """`bits` is the width of a lane, or 1 where the CPU has mask registers."""
        self.b, self.lanes, self.element = b, lanes, ll.IntType(bits)
        self._carriers: dict[ll.Value, ll.Value] = {}

    def _fenced(self, carrier: ll.Value) -> ll.Value:
        return carrier if self.element.width == 1 else fence(self.b, carrier)

    def _carrier(self, mask: ll.Value) -> ll.Value:
        if mask in self._carriers:
            return self._carriers[mask]
        return self._fenced(
            llvm.splat(self.b, llvm.resize(self.b, mask, self.element, signed=True), self.lanes)
        )

    def _of(self, carrier: ll.Value) -> ll.Value:
        mask = (
            carrier
            if self.element.width == 1
            else self.b.icmp_signed("<", carrier, constant(carrier.type, 0))
        )
        self._carriers[mask] = carrier
        return mask

    def hold(self, mask: ll.Value) -> ll.Value:
        return mask if mask in self._carriers else self._of(self._carrier(mask))

    def logic(self, kind: str, x: ll.Value, y: ll.Value | None = None) -> ll.Value:
        """One of the ops in LOGIC. An argument may be a scalar."""
        first = self._carrier(x)
        second = constant(first.type, -1) if y is None else self._carrier(y)
        return self._of(self._fenced(getattr(self.b, LOGIC[kind])(first, second)))

    def any(self, mask: ll.Value) -> ll.Value:
        carrier = self._carrier(mask)
        while carrier.type.count * self.element.width > 256:  # cheaper than packing several registers
            carrier = self.b.or_(*halves(self.b, carrier))
        return llvm.any_lane(self.b, self._of(carrier))

    def phi(self, mask: ll.Value, block: ll.Block) -> ll.Value:
        """It must be the last phi of its block, and `mask` must be held."""
        return self._of(llvm.phi(self.b, (self._carrier(mask), block)))

    def close(self, phi: ll.Value, mask: ll.Value) -> None:
        self._carrier(phi).add_incoming(self._carrier(mask), self.b.block)
