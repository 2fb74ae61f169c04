"""The tape of a group of lanes. See Note [The tape] in autodiff/transpose.py."""

from collections.abc import Callable, Sequence

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, llvm
from loopax._src.base.dtypes import BOOL
from loopax._src.base.llvm import I1, I8, I32, I64, PTR
from loopax._src.codegen import scalar, vectors
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.memory import thread_index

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
        b, (offsets, size) = self.b, ir.record_layout(op.values, self.schedule.spreads, lanes)
        top, values = self.top.set(llvm.offset(b, self.top.get(), I8, I64(-size))), []
        for result, offset in zip(op.values, offsets, strict=True):
            pointer = llvm.offset(b, top, I8, I64(offset))
            if self._is_bits(result):
                values.append(
                    b.bitcast(b.load(pointer, typ=ll.IntType(lanes), align=1), ll.VectorType(I1, lanes))
                )
            else:
                raw = b.load(pointer, typ=_stored_type(self.schedule, result, lanes), align=1)
                values.append(scalar.from_memory(b, raw, result.dtype))
        return values


def _stored_type(schedule: ir.Schedule, value: ir.Value, lanes: int) -> ll.Type:
    return llvm.vector_of(scalar.memory_type(value.dtype), lanes if value in schedule.spreads else 1)


class Ring:
    """A fixed number of slots, of which the oldest are overwritten.

    When the backward sweep needs one that is gone, `replay(position)` runs the item again up to there.
    A tape of length L in a ring of T so costs about L / 2T more runs. In that rerun `stop` is the position.
    """

    def __init__(
        self, frame: Frame, replay: Callable[[ll.Value], object] | None = None, stop: ll.Value | None = None
    ) -> None:
        self.b, self.frame, self.replay, self.stop = frame.b, frame, replay, stop
        assert frame.schedule.tape is not None
        self.tape = frame.schedule.tape
        self.position, self.written = Variable(self.b, I64), Variable(self.b, I64)
        self.written.set(self.position.set(I64(0)))
        self.base = llvm.offset(self.b, frame.scratch_pointer, I8, I64(frame.scratch.tape))
        if frame.machine.gpu:
            self.base = llvm.offset(
                self.b, self.base, ll.IntType(8 * self.tape.slot_bytes), thread_index(self.b)
            )

    def _slot(self, position: ll.Value, k: int) -> ll.Value:
        b = self.b
        slot = b.add(position, I64(k))
        slot = b.and_(slot, I64(self.tape.size - 1)) if self.tape.replay else slot
        return llvm.offset(
            b, self.base, ll.ArrayType(I8, self.tape.slot_bytes * self.frame.machine.sharers), slot
        )

    def push(self, op: ir.Push, lanes: int, xs: Sequence[ll.Value]) -> None:
        b, position = self.b, self.position.get()
        for k, (arg, x) in enumerate(zip(op.values, xs, strict=True)):
            raw = llvm.splat(b, scalar.to_memory(b, x, arg.dtype), lanes)
            vectors.store(b, self._slot(position, k), raw)
        position = self.written.set(self.position.set(b.add(position, I64(len(xs)))))
        if self.stop is not None:
            with b.if_then(b.icmp_signed(">=", position, self.stop), likely=False):
                b.ret(I32(0))

    def pop(self, op: ir.Pop, lanes: int) -> list[ll.Value]:
        b, end = self.b, self.position.get()
        position = self.position.set(b.sub(end, I64(len(op.values))))
        if self.replay is not None:
            with b.if_then(
                b.icmp_signed("<", position, b.sub(self.written.get(), I64(self.tape.size))), likely=False
            ):
                self.replay(self.written.set(end))
        types = [_stored_type(self.frame.schedule, result, lanes) for result in op.values]
        raws = (vectors.load(b, self._slot(position, k), type_) for k, type_ in enumerate(types))
        return [scalar.from_memory(b, raw, result.dtype) for raw, result in zip(raws, op.values, strict=True)]
