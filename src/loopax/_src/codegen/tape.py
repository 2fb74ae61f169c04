"""The tape of a group of lanes. See Note [The tape] in autodiff/reverse/primals.py."""

from collections.abc import Callable, Sequence

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, llvm
from loopax._src.base.dtypes import BOOL
from loopax._src.base.llvm import I1, I8, I32, I64, PTR
from loopax._src.codegen import scalar
from loopax._src.codegen.frame import Frame

_FIRST_BYTES = 2**16


class Variable:
    def __init__(self, b: ll.IRBuilder, type_: ll.Type) -> None:
        self.b, self.type, self.slot = b, type_, llvm.stack(b, type_)

    def get(self) -> ll.Value:
        return self.b.load(self.slot, typ=self.type)

    def set(self, x: ll.Value) -> ll.Value:
        self.b.store(x, self.slot)
        return x


class Stack:
    """Records lie end to end, in scratch memory or in memory that grows, which a `worker` owns."""

    def __init__(self, frame: Frame, worker: ll.Value | None, out_of_memory: Callable[[], None]) -> None:
        self.b, self.schedule, self.worker, self.out_of_memory = (
            frame.b,
            frame.schedule,
            worker,
            out_of_memory,
        )
        self.records: dict[int, ir.Push] = {}  # the push that has set each one's layout
        self.top, self.end = Variable(self.b, PTR), Variable(self.b, PTR)
        if worker is None:
            self.top.set(llvm.offset(self.b, frame.scratch_pointer, I8, I64(frame.scratch.tape)))
        else:
            self._reload(I64(0))

    def _field(self, field: int) -> ll.Value:
        return self.b.gep(self.worker, [I32(0), I32(field)], source_etype=abi.WORKER)

    def _reload(self, used: ll.Value) -> None:
        b, base = self.b, self.b.load(self._field(abi.TAPE), typ=PTR)
        self.top.set(llvm.offset(b, base, I8, used))
        self.end.set(llvm.offset(b, base, I8, b.load(self._field(abi.TAPE_BYTES), typ=I64)))

    def _grow(self, size: int) -> None:
        b, old = self.b, self.b.load(self._field(abi.TAPE), typ=PTR)
        used = b.sub(b.ptrtoint(self.top.get(), I64), b.ptrtoint(old, I64))
        capacity = b.add(
            b.mul(b.load(self._field(abi.TAPE_BYTES), typ=I64), I64(2)), I64(max(size, _FIRST_BYTES))
        )
        new = llvm.call(b, "realloc", PTR, old, capacity)
        with b.if_then(b.icmp_unsigned("==", new, PTR(None)), likely=False):
            self.out_of_memory()
        b.store(new, self._field(abi.TAPE))
        b.store(capacity, self._field(abi.TAPE_BYTES))
        self._reload(used)

    def _is_bits(self, value: ir.Value) -> bool:
        return value.dtype == BOOL and value in self.schedule.spreads

    def push(self, op: ir.Push, lanes: int, xs: Sequence[ll.Value]) -> None:
        b, (offsets, size) = self.b, ir.record_layout(op.values, self.schedule.spreads, lanes)
        self.records[op.label] = op
        if self.worker is not None:
            full = b.icmp_unsigned(">", llvm.offset(b, self.top.get(), I8, I64(size)), self.end.get())
            with b.if_then(full, likely=False):
                self._grow(size)
        top = self.top.get()
        for arg, x, offset in zip(op.values, xs, offsets, strict=True):
            raw = (
                b.bitcast(x, ll.IntType(x.type.count))
                if self._is_bits(arg)
                else scalar.to_memory(b, x, arg.dtype)
            )
            b.store(raw, llvm.offset(b, top, I8, I64(offset)), align=1)
        self.top.set(llvm.offset(b, top, I8, I64(size)))

    def pop(self, op: ir.Pop, lanes: int) -> list[ll.Value]:
        b, pushed, varying = self.b, self.records[op.label].values, self.schedule.spreads
        offsets, size = ir.record_layout(pushed, varying, lanes)
        top, values = self.top.set(llvm.offset(b, self.top.get(), I8, I64(-size))), []
        for arg, result, offset in zip(pushed, op.values, offsets, strict=True):
            pointer = llvm.offset(b, top, I8, I64(offset))
            if self._is_bits(arg):
                x = b.bitcast(b.load(pointer, typ=ll.IntType(lanes), align=1), ll.VectorType(I1, lanes))
            else:
                type_ = llvm.vector_of(scalar.memory_type(arg.dtype), lanes if arg in varying else 1)
                x = scalar.from_memory(b, b.load(pointer, typ=type_, align=1), arg.dtype)
            values.append(llvm.splat(b, x, lanes) if result in varying else x)
        return values
