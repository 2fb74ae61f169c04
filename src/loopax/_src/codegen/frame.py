"""The LLVM function that runs items, and where its local arrays live."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import llvm
from loopax._src.base.llvm import I8, I64, PTR

_ALIGNMENT = 64


@dataclass(frozen=True)
class Machine:
    """What differs between the CPU and a GPU. `sharers` lanes or threads interleave their scratch memory."""

    gpu: bool
    sharers: int

    @property
    def stack_bytes(self) -> int:
        return 512 if self.gpu else 32 * 1024


class Scratch:
    """Lays out one worker's scratch memory. On a GPU, a worker is a block."""

    def __init__(self, schedule: ir.Schedule, machine: Machine) -> None:
        self.schedule, self.machine = schedule, machine
        self.size = 0
        tape = schedule.tape
        self.locals = self._place(schedule.program.body)
        self.replay_locals = self._place(tape.replay) if tape and tape.replay else {}
        self.tape = self._take(tape.size * (tape.slot_bytes * machine.sharers or 1)) if tape else 0

    def _take(self, nbytes: int) -> int:
        start = self.size
        self.size += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        # Arrays that lie a multiple of 4 KiB apart would contend for the same sets of the cache.
        self.size += 5 * _ALIGNMENT if nbytes >= 4096 and not self.machine.gpu else 0
        return start

    def _place(self, block: ir.Block) -> dict[ir.Value, int]:
        """The offsets of the locals that do not fit on the stack. The smallest go there first."""
        buffers = [op.buffer for op in block.find(ir.Alloc)]
        room, offsets = self.machine.stack_bytes, {}
        for buffer in sorted(buffers, key=lambda buffer: buffer.buffer.nbytes):
            room -= local_bytes(buffer, self.schedule.lanes)
            if room < 0:
                offsets[buffer] = self._take(local_bytes(buffer, self.machine.sharers))
        return offsets


def local_bytes(buffer: ir.Value, sharers: int) -> int:
    """One more element than it has, which takes the scattered stores of inactive lanes."""
    return (buffer.buffer.size + 1) * buffer.dtype.itemsize * sharers


class Frame:
    """An internal function. Each array is an argument of its own, so that LLVM knows that none overlap."""

    def __init__(
        self,
        module: ll.Module,
        name: str,
        scratch: Scratch,
        placed: dict[ir.Value, int],
        extras: Sequence[ll.Type],
    ) -> None:
        self.schedule, self.machine, self.scratch, self.placed = (
            scratch.schedule,
            scratch.machine,
            scratch,
            placed,
        )
        buffers = [*self.schedule.program.params, *placed]
        types = [*[PTR] * (len(buffers) + 1), *[I64] * self.schedule.rank, *extras]
        self.function = ll.Function(module, ll.FunctionType(llvm.I32, types), name)
        self.function.linkage = "internal"
        self.function.attributes.add("nounwind")
        self.b = ll.IRBuilder(self.function.append_basic_block())
        args = iter(self.function.args)
        self.pointers = dict(zip(buffers, args, strict=False))
        for pointer in self.pointers.values():
            pointer.add_attribute("noalias")
        self.scratch_pointer = next(args)
        self.sizes = [next(args) for _ in range(self.schedule.rank)]
        self.extras = list(args)

    def call(
        self,
        b: ll.IRBuilder,
        pointers: Mapping[ir.Value, ll.Value],
        scratch: ll.Value,
        sizes: Sequence[ll.Value],
        *extras: ll.Value,
    ) -> ll.Value:
        params = [pointers[param] for param in self.schedule.program.params]
        locals_ = [llvm.offset(b, scratch, I8, I64(offset)) for offset in self.placed.values()]
        return b.call(self.function, [*params, *locals_, scratch, *sizes, *extras])
