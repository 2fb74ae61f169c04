"""The memory of unbounded locals on the CPU. See Note [The arena] in runtime/arena.py."""

from collections.abc import Callable

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, llvm
from loopax._src.base.llvm import I64, PTR
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.tape import Variable

_SLACK_BYTES = 512  # a whole vector may be loaded where only its first lane is active


class Arena:
    """What one call of a function knows of its worker's blocks. It must be made at the function's start."""

    def __init__(self, frame: Frame, worker: ll.Value) -> None:
        self.b, self.worker, self.numbers = frame.b, worker, frame.scratch.blocks
        self._data = {k: Variable(self.b, PTR) for k in self.numbers.values()}
        self._room = {k: Variable(self.b, I64) for k in self.numbers.values()}  # in elements
        for k in self._data:
            self._data[k].set(PTR(None))
            self._room[k].set(I64(-1))

    def pointer(self, buffer: ir.Value) -> Variable:
        return self._data[self.numbers[buffer]]

    def reserve(self, buffer: ir.Value, count: ll.Value, keeps: bool, fail: Callable[[], None]) -> None:
        """Gives `buffer` at least `count` elements. The runtime is called only if they do not fit."""
        b, number, item = self.b, self.numbers[buffer], I64(buffer.dtype.itemsize)
        most = I64(buffer.buffer.size)
        with b.if_then(b.icmp_signed(">", count, self._room[number].get()), likely=False):
            with b.if_then(b.icmp_signed(">", count, most), likely=False):
                fail()
            size = Variable(b, I64)
            size.set(b.add(b.mul(count, item), I64(_SLACK_BYTES)))
            call = b.load(abi.field_of(b, self.worker, abi.RESERVE), typ=ll.PointerType(abi.RESERVE_TYPE))
            data = self._data[number].set(
                b.call(call, [self.worker, I64(number), size.slot, I64(int(keeps))])
            )
            with b.if_then(b.icmp_unsigned("==", data, PTR(None)), likely=False):
                fail()
            room = b.udiv(b.sub(size.get(), I64(_SLACK_BYTES)), item)
            self._room[number].set(llvm.intrinsic(b, "umin", room, most))
