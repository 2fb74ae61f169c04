"""A schedule as PTX. A GPU thread is a group of one lane, and strides over the items."""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import binding
from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import limits, llvm
from loopax._src.base.errors import KernelError
from loopax._src.base.llvm import I8, I32, I64, PTR
from loopax._src.codegen import group
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.memory import thread_index
from loopax._src.codegen.scratch import Machine, Scratch

WARP = 32
_BLOCK = 128
_MOST_BLOCKS = 2**15
_MOST_BLOCKS_WITH_SUMS = 2**11  # each warp ends with atomics on the same few addresses
_SCRATCH_BUDGET = 2**30
_ENTRY = "loopax_entry"


class GpuCode(NamedTuple):
    """The entry takes the inputs, the sizes of the axes, the outputs that start as zeros, all the
    outputs, and the scratch memory."""

    llvm_ir: str
    ptx: str
    name: str
    blocks: int
    threads: int  # in a block
    scratch_bytes: int


def emit(schedule: ir.Schedule, items: int | None) -> GpuCode:
    """`items` only sizes the launch: the code is right for any number."""
    if (count := len(schedule.layouts) + len(schedule.modes)) > limits.MOST_GPU_ARRAYS:
        raise KernelError(
            f"A launch on a GPU has room for {limits.MOST_GPU_ARRAYS} arrays, where a result counts twice. "
            f"This one has {count}.",
            "Stack the leaves of its pytrees into fewer arrays.",
            schedule.program.location,
        )
    threads = _BLOCK
    while threads > 1 and (
        (size := Scratch(schedule, Machine(True, threads)).size) > _SCRATCH_BUDGET // 16
        or (size and items is not None and threads >= 2 * items)
    ):
        threads //= 2
    scratch = Scratch(schedule, Machine(True, threads))
    blocks = min(
        _MOST_BLOCKS_WITH_SUMS if schedule.partials else _MOST_BLOCKS,
        _MOST_BLOCKS if items is None else -(-items // threads),
        _SCRATCH_BUDGET // max(scratch.size, 1),
    )
    blocks, llvm_ir = max(blocks, 1), _module(scratch)
    digest = hashlib.sha256(llvm_ir.encode()).hexdigest()[:8]
    name = f"loopax_{re.sub('[^A-Za-z0-9_]', '_', schedule.program.name)[:64]}_{digest}"
    return GpuCode(
        llvm_ir, _compile(llvm_ir).replace(_ENTRY, name), name, blocks, threads, blocks * scratch.size
    )


def _register(b: ll.IRBuilder, name: str) -> ll.Value:
    return llvm.call(b, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32)


def _module(scratch: Scratch) -> str:
    module, schedule = ll.Module(), scratch.schedule
    work = _work(module, scratch)
    inputs = [param for param in schedule.buffer_order if param not in schedule.modes]
    skipped = 1 + len(schedule.zeroed)  # XLA passes an aliased buffer twice
    entry = ll.Function(
        module, ll.FunctionType(llvm.VOID, [PTR] * (len(schedule.layouts) + skipped + 1)), _ENTRY
    )
    entry.calling_convention = "ptx_kernel"
    b, args = ll.IRBuilder(entry.append_basic_block()), entry.args
    pointers = dict(
        zip(schedule.buffer_order, [*args[: len(inputs)], *args[len(inputs) + skipped : -1]], strict=True)
    )
    for param in inputs:  # which lets loads take the read-only cache
        pointers[param].add_attribute("noalias")
    sizes = [
        b.load(llvm.offset(b, args[len(inputs)], I64, I32(axis)), typ=I64) if size is None else I64(size)
        for axis, size in enumerate(schedule.sizes)
    ]
    mine = llvm.offset(b, args[-1], I8, b.mul(b.zext(_register(b, "ctaid"), I64), I64(scratch.size)))
    work.call(b, work.arguments(pointers), mine, sizes)
    b.ret_void()
    return str(module)


def _work(module: ll.Module, scratch: Scratch) -> Frame:
    frame = Frame(module, "work", scratch, scratch.locals, [])
    frame.function.attributes.add("alwaysinline")
    b, schedule, threads = frame.b, frame.schedule, frame.machine.sharers
    counter = I64 if schedule.wide else I32
    first = b.add(b.mul(_register(b, "ctaid"), I32(threads)), thread_index(b))
    stride = b.mul(_register(b, "nctaid"), I32(threads))
    items = functools.reduce(b.mul, frame.sizes, I64(1))
    order = sorted(range(schedule.rank), key=lambda axis: axis == schedule.axis)
    partials = group.start_partials(frame)
    with llvm.counting(b, *(llvm.resize(b, x, counter) for x in (first, items, stride))) as item:
        group.run_group(frame, group.coordinates(frame, item, order), partials)

    def across_warp(x: ll.Value, add: Callable[[ll.Value], None]) -> None:
        if threads < WARP:
            return add(x)
        for distance in (16, 8, 4, 2, 1):
            x = (b.add if isinstance(x.type, ll.IntType) else b.fadd)(x, _shuffle_down(b, x, distance))
        with b.if_then(b.icmp_unsigned("==", b.urem(thread_index(b), I32(WARP)), I32(0))):
            add(x)

    group.finish_partials(frame, [I64(0)] * schedule.rank, partials, across_warp)
    b.ret(I32(0))
    return frame


def _shuffle_down(b: ll.IRBuilder, x: ll.Value, distance: int) -> ll.Value:
    words = b.bitcast(x, ll.VectorType(I32, 2 if x.type in (I64, llvm.F64) else 1))
    for k in map(I32, range(words.type.count)):
        word = b.extract_element(words, k)
        moved = llvm.call(b, "llvm.nvvm.shfl.sync.down.i32", I32, I32(-1), word, I32(distance), I32(WARP - 1))
        words = b.insert_element(words, moved, k)
    return b.bitcast(words, x.type)


@functools.lru_cache(maxsize=256)
def _compile(llvm_ir: str) -> str:
    """The driver assembles this, so it is PTX of an old version, which every GPU since Turing takes."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("nvptx64-nvidia-cuda")
    with (
        target.create_target_machine("sm_75", "+ptx63", opt=3) as machine,
        binding.create_context() as context,
        binding.parse_assembly(llvm_ir, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = False  # ptxas unrolls
        llvm.run_pipeline(module, machine, options)
        return machine.emit_assembly(module)
