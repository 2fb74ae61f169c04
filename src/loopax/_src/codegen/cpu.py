"""A schedule as an LLVM module with the entry points of `base.abi`. A unit of work is one group of lanes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, llvm
from loopax._src.base.llvm import I1, I32, I64, PTR
from loopax._src.codegen import group, polls
from loopax._src.codegen.arena import Arena
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.maps import Host, needs_care, scratch_of
from loopax._src.codegen.scratch import Machine, Scratch

_Run = Callable[[ll.Value], None]


class CpuCode(NamedTuple):
    llvm_ir: str
    scratch_bytes: int


def emit(schedule: ir.Schedule, stoppable: bool = True) -> CpuCode:
    """Ctrl-C makes code that is `stoppable` fail."""
    module, scratch = ll.Module(), Scratch(schedule, Machine(gpu=False, sharers=schedule.lanes))
    work = _work(module, scratch, polls.choose(schedule) if stoppable else polls.Polls())
    _plan(module, scratch)
    if work.probe:
        work.probe.finish()

    run = ll.Function(module, abi.RUN_TYPE, abi.RUN_NAME)
    b, (buffers, begin, end, worker) = ll.IRBuilder(run.append_basic_block()), run.args
    pointers = {
        param: _field(b, buffers, abi.BUFFER, abi.DATA, k) for k, param in enumerate(schedule.buffer_order)
    }
    memory = _field(b, worker, abi.WORKER, abi.SCRATCH)
    sizes = _sizes(b, schedule, buffers)
    if schedule.forks:  # the runtime then knows of one unit, which stands for all
        begin, end = I64(0), _units(b, schedule, sizes)
    call = functools.partial(work.call, b, work.arguments(pointers), memory, sizes, begin, end, worker)
    receiver = abi.field_of(b, worker, abi.PRINT) if schedule.program.body.has(ir.Print) else None
    if receiver:  # see Note [Printing]
        b.store(b.load(pointers[schedule.program.params[0]], typ=PTR, align=4), receiver)
    status = call(I1(bool(schedule.aliases)))  # see Note [The first failure]
    if needs_care(schedule.program.body) and not schedule.flags and not schedule.aliases:
        with b.if_then(b.icmp_unsigned("!=", status, I32(0)), likely=False):
            if receiver:  # a print that has failed clears it, and the others have come out already
                with b.if_then(b.icmp_unsigned("==", b.load(receiver, typ=PTR), PTR(None))):
                    b.ret(status)
                b.store(PTR(None), receiver)
            call(I1(1))
    b.ret(status)

    abi.define_results(module, schedule.modes.values())
    forked = (op for op in schedule.program.body.find(ir.Map) if op.spreading and op.spreading.threads)
    return CpuCode(
        str(module), scratch.size + max((scratch_of(schedule, op).size for op in forked), default=0)
    )


def _field(b: ll.IRBuilder, pointer: ll.Value, struct: ll.Type, field: int, element: int = 0) -> ll.Value:
    return b.load(b.gep(pointer, [I32(element), I32(field)], source_etype=struct), typ=struct.elements[field])


def _sizes(b: ll.IRBuilder, schedule: ir.Schedule, buffers: ll.Value) -> list[ll.Value]:
    """The sizes of `vmap`'s axes come from the buffers, so the code suits any batch and any shard."""

    def read(axis: int) -> ll.Value:
        param, dim = next(
            (p, dim) for p, layout in schedule.layouts.items() if (dim := layout.dims[axis]) is not None
        )
        dims = _field(b, buffers, abi.BUFFER, abi.DIMS, schedule.buffer_order.index(param))
        return b.load(llvm.offset(b, dims, I64, I64(dim)), typ=I64)

    return [read(axis) if size is None else I64(size) for axis, size in enumerate(schedule.sizes)]


def _groups_in_row(b: ll.IRBuilder, schedule: ir.Schedule, sizes: Sequence[ll.Value]) -> ll.Value:
    size = I64(1) if schedule.axis is None else sizes[schedule.axis]
    return b.udiv(b.add(size, I64(schedule.lanes - 1)), I64(schedule.lanes))


def _units(b: ll.IRBuilder, schedule: ir.Schedule, sizes: Sequence[ll.Value]) -> ll.Value:
    rows = (size for axis, size in enumerate(sizes) if axis != schedule.axis)
    return functools.reduce(b.mul, rows, _groups_in_row(b, schedule, sizes))


def _plan(module: ll.Module, scratch: Scratch) -> None:
    schedule, function = scratch.schedule, ll.Function(module, abi.PLAN_TYPE, abi.PLAN_NAME)
    b, (buffers, plan) = ll.IRBuilder(function.append_basic_block()), function.args
    units = _units(b, schedule, _sizes(b, schedule, buffers))
    fields = {
        abi.UNITS: llvm.intrinsic(b, "umin", units, I64(1)) if schedule.forks else units,
        abi.COST: I64(int(min(1 + schedule.cycles / ir.CYCLES_PER_NANOSECOND, 1e12))),
        abi.SCRATCH_BYTES: I64(scratch.size),
    }
    for field, value in fields.items():
        b.store(value, b.gep(plan, [I32(0), I32(field)], source_etype=abi.PLAN))
    b.ret_void()


def _work(module: ll.Module, scratch: Scratch, chosen: polls.Polls) -> Frame:
    """Runs the units from `begin` to `end`, one row of groups along the lanes' axis at a time."""
    frame = Frame(module, "work", scratch, scratch.locals, [I64, I64, PTR, I1])
    frame.function.attributes.add("noinline")
    b, schedule, (begin, end, worker, carefully) = frame.b, frame.schedule, frame.extras
    axis, host = schedule.axis, Host(worker, carefully, chosen.loops, Arena(frame, worker))
    in_row = _groups_in_row(b, schedule, frame.sizes)
    with llvm.counting(b, b.udiv(begin, in_row), b.udiv(b.add(end, b.sub(in_row, I64(1))), in_row)) as row:
        position = group.coordinates(frame, row, [other for other in range(schedule.rank) if other != axis])
        row_start = b.mul(row, in_row)
        first = b.sub(llvm.intrinsic(b, "umax", begin, row_start), row_start)
        last = llvm.intrinsic(b, "umin", b.sub(end, row_start), in_row)
        partials = group.start_partials(frame)

        def start(unit: ll.Value) -> list[ll.Value]:
            """Begins a group, and gives its position."""
            if chosen.each_group:
                polls.emit(b, worker)
            return [b.mul(unit, I64(schedule.lanes)) if k == axis else x for k, x in enumerate(position)]

        _each_unit(
            frame,
            first,
            last,
            lambda unit: group.run_group(frame, start(unit), partials, host),
            lambda unit: group.run_interior(frame, start(unit), partials, host),
        )
        group.finish_partials(frame, position, partials)
    b.ret(I32(0))
    return frame


def _each_unit(frame: Frame, first: ll.Value, last: ll.Value, general: _Run, inside: _Run) -> None:
    """Runs the groups of one row in order: the interior with `inside`, and the rest with `general`."""
    b, schedule, interior = frame.b, frame.schedule, frame.schedule.interior

    def run(body: _Run, start: ll.Value, stop: ll.Value) -> None:
        with llvm.counting(b, start, stop) as unit:
            body(unit)

    if interior is None or schedule.axis is None:
        return run(general, first, last)
    room = llvm.intrinsic(b, "usub.sat", frame.sizes[schedule.axis], I64(interior.after))
    stop = llvm.intrinsic(b, "umin", b.udiv(room, I64(schedule.lanes)), last)
    start = llvm.intrinsic(b, "umax", I64(interior.before // schedule.lanes), first)
    start = llvm.intrinsic(b, "umin", start, last)
    stop = llvm.intrinsic(b, "umax", start, stop)
    # To emit each body once, one turn runs the first edge and the interior, and another the last edge.
    with llvm.counting(b, I32(0), I32(2)) as turn:
        is_first = b.icmp_unsigned("==", turn, I32(0))
        run(general, b.select(is_first, first, stop), b.select(is_first, start, last))
        run(inside, b.select(is_first, start, stop), stop)
