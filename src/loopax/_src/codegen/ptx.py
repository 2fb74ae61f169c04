"""A schedule as PTX. A GPU thread is a group of one lane, and strides over the items."""

import functools
import hashlib
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from llvmlite import binding
from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import limits, llvm
from loopax._src.base.errors import KernelError
from loopax._src.base.llvm import I8, I32, I64, PTR
from loopax._src.codegen import group, scalar, warps
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.memory import Local, Memory
from loopax._src.codegen.scratch import Machine, Scratch

_BLOCK = 128
_MOST_BLOCKS = 2**15
_RESIDENT_BLOCKS = 2**11  # about what the largest GPUs run at once. More would only need more memory.
_FEWEST_BLOCKS = 2**8  # with which each of their processors has some
_SCRATCH_BUDGET = 240 * 2**20
_MOST_SCRATCH, _FEWEST_THREADS = 2**30, 2**13  # the budget grows, if it would leave fewer
_ENTRY = "loopax_entry"


class GpuCode(NamedTuple):
    """The entry takes the inputs, the sizes of the axes followed by `parts`, the outputs that it updates, all
    the outputs, and the scratch memory. In place of each partial it fills rows: see Note [Sums on a GPU]."""

    llvm_ir: str
    ptx: str
    name: str
    blocks: int
    threads: int  # in a block
    scratch_bytes: int
    parts: int  # the rows at each place along the kept axes


def emit(schedule: ir.Schedule, sizes: tuple[int | None, ...]) -> GpuCode:
    """`sizes`, where they are known, only size the launch: the code is right for any."""
    if (count := len(schedule.layouts) + len(schedule.modes)) > limits.MOST_GPU_ARRAYS:
        raise KernelError(
            f"A launch on a GPU has room for {limits.MOST_GPU_ARRAYS} arrays, where a result counts twice. "
            f"This one has {count}.",
            "Stack the leaves of its pytrees into fewer arrays.",
            schedule.program.location,
        )
    known = [2**20 if size is None else size for size in sizes]
    places = max(math.prod(known[axis] for axis in schedule.kept_axes), 1)
    items, threads = math.prod(known) // places, _BLOCK  # at each place
    while threads > 1 and (
        (size := Scratch(schedule, Machine(True, threads)).size) > _MOST_SCRATCH // 16
        or (threads >= 2 * items and (size or (schedule.partials and threads > warps.WARP)))
    ):
        threads //= 2
    scratch = Scratch(schedule, Machine(True, threads))
    most = _most_blocks(scratch)
    parts = max(min(-(-items // threads), most // places), 1)
    blocks, llvm_ir = min(places * parts, most), _module(scratch)
    digest = hashlib.sha256(llvm_ir.encode()).hexdigest()[:8]
    name = f"loopax_{re.sub('[^A-Za-z0-9_]', '_', schedule.program.name)[:64]}_{digest}"
    ptx = _compile(llvm_ir).replace(_ENTRY, name)
    return GpuCode(llvm_ir, ptx, name, blocks, threads, blocks * scratch.size, parts)


def _most_blocks(scratch: Scratch) -> int:
    most = _MOST_BLOCKS
    if elements := sum(x.buffer.size for x in scratch.schedule.partials):  # each block ends by summing them
        most = min(max(_RESIDENT_BLOCKS * warps.WARP // elements, _FEWEST_BLOCKS), _RESIDENT_BLOCKS)
    if scratch.size:
        wanted = max(_SCRATCH_BUDGET // scratch.size, _FEWEST_THREADS // scratch.machine.sharers)
        most = min(most, _RESIDENT_BLOCKS, wanted, _MOST_SCRATCH // scratch.size)
    return max(most, 1)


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
    *sizes, parts = (
        b.load(llvm.offset(b, args[len(inputs)], I64, I32(axis)), typ=I64) if size is None else I64(size)
        for axis, size in enumerate((*schedule.sizes, None))
    )
    mine = llvm.offset(b, args[-1], I8, b.mul(b.zext(warps.register(b, "ctaid.x"), I64), I64(scratch.size)))
    work.call(b, work.arguments(pointers), mine, sizes, parts)
    b.ret_void()
    return str(module)


def _work(module: ll.Module, scratch: Scratch) -> Frame:
    frame = Frame(module, "work", scratch, scratch.locals, [I64])
    frame.function.attributes.add("alwaysinline")
    b, schedule, threads, kept = frame.b, frame.schedule, frame.machine.sharers, frame.schedule.kept_axes
    counter = I64 if schedule.wide else I32
    thread, block, blocks, parts = (
        llvm.resize(b, x, counter)
        for x in (*(warps.register(b, f"{name}.x") for name in ("tid", "ctaid", "nctaid")), *frame.extras)
    )
    moving = sorted(set(range(schedule.rank)) - set(kept), key=lambda axis: (axis == schedule.axis, axis))

    def count(axes: Iterable[int]) -> ll.Value:
        return llvm.resize(b, functools.reduce(b.mul, (frame.sizes[axis] for axis in axes), I64(1)), counter)

    def run_part(place: ll.Value, part: ll.Value, parts: ll.Value, partials: dict[ir.Value, Local]) -> None:
        fixed, first = group.coordinates(frame, place, kept), b.add(b.mul(part, counter(threads)), thread)
        with llvm.counting(b, first, count(moving), b.mul(parts, counter(threads))) as item:
            group.run_group(frame, list(map(b.add, fixed, group.coordinates(frame, item, moving))), partials)

    if not schedule.partials:
        run_part(counter(0), block, blocks, {})
    else:
        with llvm.counting(b, block, b.mul(count(kept), parts), blocks) as row:
            partials = group.start_partials(frame)
            run_part(b.udiv(row, parts), b.urem(row, parts), parts, partials)
            memory = Memory.of_item(frame, [I64(0)] * schedule.rank, {})
            for output, local in partials.items():
                element, size = scalar.memory_type(output.dtype), output.buffer.size
                start = llvm.offset(
                    b, frame.pointers[output], element, b.mul(llvm.resize(b, row, I64), I64(size))
                )
                own = functools.partial(memory.load_local, local, mask=None)
                warps.sum_block(b, threads, element, size, own, start)
    b.ret(I32(0))
    return frame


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
        options.loop_unrolling = False  # but for the loops that ask for it
        llvm.run_pipeline(module, machine, options)
        return machine.emit_assembly(module)
