"""A schedule as PTX. An item has a team, or one thread, which is a group of one lane."""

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
from loopax._src.codegen import group, scalar, teams, warps
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.memory import Local, Memory
from loopax._src.codegen.scratch import Machine, Scratch

_BLOCK = 128
_MOST_BLOCKS = 2**20
_RESIDENT_BLOCKS = 2**11  # about what the largest GPUs run at once. More would only need more memory.
_FEWEST_BLOCKS = 2**8  # with which each of their processors has some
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
    """Where `sizes` are not known, the code is right for any."""
    if (count := len(schedule.layouts) + len(schedule.modes)) > limits.MOST_GPU_ARRAYS:
        raise KernelError(
            f"A launch on a GPU has room for {limits.MOST_GPU_ARRAYS} arrays, where a result counts twice. "
            f"This one has {count}.",
            "Stack the leaves of its pytrees into fewer arrays.",
            schedule.program.location,
        )
    known = [2**20 if size is None else size for size in sizes]
    places = max(math.prod(known[axis] for axis in schedule.kept_axes), 1)
    items = math.prod(known) // places  # at each place
    scratch = _scratch(schedule, items, places)
    threads, most = scratch.machine.sharers, _most_blocks(scratch)
    needed = -(-items * schedule.team // threads)
    parts = max(min(needed, most // places), 1)
    blocks = min(places * parts, most)
    llvm_ir = _module(scratch, covers=None not in sizes and places * needed <= blocks)
    digest = hashlib.sha256(llvm_ir.encode()).hexdigest()[:8]
    name = f"loopax_{re.sub('[^A-Za-z0-9_]', '_', schedule.program.name)[:64]}_{digest}"
    ptx = _compile(llvm_ir).replace(_ENTRY, name)
    return GpuCode(llvm_ir, ptx, name, blocks, threads, blocks * scratch.size, parts)


def _scratch(schedule: ir.Schedule, items: int, places: int) -> Scratch:
    """That of a block, which is smaller where that saves memory or gives more processors some work."""
    team, threads = schedule.team, max(_BLOCK, schedule.team)
    while threads > max(team, warps.WARP) and places * items * team < _FEWEST_BLOCKS * threads:
        threads //= 2
    while True:
        scratch = (teams.TeamScratch if team > 1 else Scratch)(schedule, Machine(True, threads))
        spills = isinstance(scratch, teams.TeamScratch) and scratch.spills
        is_large = scratch.size > limits.MOST_GPU_SCRATCH_BYTES // 16
        is_idle = threads >= 2 * items * team and (
            scratch.size or (schedule.partials and threads > warps.WARP)
        )
        if threads == team or not (spills or is_large or is_idle):
            return scratch
        threads //= 2


def _most_blocks(scratch: Scratch) -> int:
    most = _MOST_BLOCKS
    if elements := sum(x.buffer.size for x in scratch.schedule.partials):  # each block ends by summing them
        most = min(max(_RESIDENT_BLOCKS * warps.WARP // elements, _FEWEST_BLOCKS), _RESIDENT_BLOCKS)
    if scratch.size:
        most = min(most, _RESIDENT_BLOCKS, limits.gpu_workers(scratch.size, scratch.machine.sharers))
    return most


def _module(scratch: Scratch, covers: bool) -> str:
    """Unless the grid `covers` the items, each thread or team strides over them."""
    module, schedule = ll.Module(), scratch.schedule
    work = _work(module, scratch, covers)
    inputs = [param for param in schedule.buffer_order if param not in schedule.modes]
    skipped = 1 + len(schedule.zeroed)  # XLA passes an aliased buffer twice
    entry = ll.Function(
        module, ll.FunctionType(llvm.VOID, [PTR] * (len(schedule.layouts) + skipped + 1)), _ENTRY
    )
    entry.calling_convention = "ptx_kernel"
    if schedule.team > 1:  # or the registers of a large block might not fit
        module.add_named_metadata("nvvm.annotations", [entry, "maxntidx", I32(scratch.machine.sharers)])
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


def _work(module: ll.Module, scratch: Scratch, covers: bool) -> Frame:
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
        fixed, team = group.coordinates(frame, place, kept), schedule.team
        first = b.add(b.mul(part, counter(threads // team)), b.udiv(thread, counter(team)))

        def run(item: ll.Value) -> None:
            position = list(map(b.add, fixed, group.coordinates(frame, item, moving)))
            (teams.run_item if team > 1 else group.run_group)(frame, position, partials)

        if covers:  # LLVM might merge a loop here with the item's own, and not unroll that
            with b.if_then(b.icmp_unsigned("<", first, count(moving))):
                run(first)
            return
        with llvm.counting(b, first, count(moving), b.mul(parts, counter(threads // team))) as item:
            run(item)
            if team > 1:  # the next item takes the same memory
                warps.barrier(b, team)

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
