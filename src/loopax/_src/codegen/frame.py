"""An LLVM function that runs ops."""

from collections.abc import Mapping, Sequence

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import llvm, settings
from loopax._src.base.instructions import Builder
from loopax._src.base.llvm import I8, I64, PTR
from loopax._src.codegen.scratch import Scratch


class Frame:
    """An internal function. Each array is an argument of its own, so that LLVM knows that none overlap.

    It takes the parameters, the `shared` locals of its caller, its own slots of scratch, the scratch itself,
    the sizes of the launch, and then the `extras`.
    """

    def __init__(
        self,
        module: ll.Module,
        name: str,
        scratch: Scratch,
        placed: dict[ir.Value, int],
        extras: Sequence[ll.Type],
        shared: Sequence[ir.Value] = (),
    ) -> None:
        self.schedule, self.machine, self.scratch = scratch.schedule, scratch.machine, scratch
        self.placed = placed
        self._given = list(dict.fromkeys([*self.schedule.program.params, *shared]))
        self._slots = list(dict.fromkeys(placed.values()))
        types = [*[PTR] * (len(self._given) + len(self._slots) + 1), *[I64] * self.schedule.rank, *extras]
        self.function = ll.Function(module, ll.FunctionType(llvm.I32, types), module.get_unique_name(name))
        self.function.linkage = "internal"
        self.function.attributes.add("nounwind")
        self.b = Builder(self.function.append_basic_block())
        self.probe = None if self.machine.gpu else settings.current().probe
        if self.probe:
            self.probe.start(self.b, self.schedule)
        args = iter(self.function.args)
        self.pointers = dict(zip(self._given, args, strict=False))
        slots = dict(zip(self._slots, args, strict=False))
        for pointer in (*self.pointers.values(), *slots.values()):
            pointer.add_attribute("noalias")
        self.pointers |= {buffer: slots[offset] for buffer, offset in placed.items()}
        self.scratch_pointer = next(args)
        self.sizes = [next(args) for _ in range(self.schedule.rank)]
        self.extras = list(args)

    def arguments(self, pointers: Mapping[ir.Value, ll.Value]) -> list[ll.Value]:
        """Those of `pointers` that a call passes."""
        return [pointers[buffer] for buffer in self._given]

    def call(
        self,
        b: ll.IRBuilder,
        arrays: Sequence[ll.Value],
        scratch: ll.Value,
        sizes: Sequence[ll.Value],
        *extras: ll.Value,
    ) -> ll.Value:
        slots = [llvm.offset(b, scratch, I8, I64(offset)) for offset in self._slots]
        return b.call(self.function, [*arrays, *slots, scratch, *sizes, *extras])
