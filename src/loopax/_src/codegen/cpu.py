"""A schedule as an LLVM module with the entry points of `base.abi`. A unit of work is one group of lanes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, dtypes, llvm
from loopax._src.base.errors import printable
from loopax._src.base.llvm import F64, I32, I64, PTR
from loopax._src.codegen import group, vectors
from loopax._src.codegen.frame import Frame, Machine, Scratch
from loopax._src.codegen.tape import Stack
from loopax._src.codegen.vectors import Mask

_CYCLES_PER_NANOSECOND = 4  # as the cost model counts them: it ignores that ops overlap
_LONGEST_LINE = 120

_Run = Callable[[ll.Value], None]


class CpuCode(NamedTuple):
    llvm_ir: str
    scratch_bytes: int


def emit(schedule: ir.Schedule) -> CpuCode:
    module, scratch = ll.Module(), Scratch(schedule, Machine(gpu=False, sharers=schedule.lanes))
    work = _work(module, scratch)
    _plan(module, scratch)

    run = ll.Function(module, abi.RUN_TYPE, abi.RUN_NAME)
    b, (buffers, begin, end, worker) = ll.IRBuilder(run.append_basic_block()), run.args
    pointers = {
        param: _field(b, buffers, abi.BUFFER, abi.DATA, k) for k, param in enumerate(schedule.buffer_order)
    }
    memory = _field(b, worker, abi.WORKER, abi.SCRATCH)
    b.ret(work.call(b, pointers, memory, _sizes(b, schedule, buffers), begin, end, worker))

    abi.define_results(module, schedule.modes.values())
    return CpuCode(str(module), scratch.size)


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


def _plan(module: ll.Module, scratch: Scratch) -> None:
    schedule, function = scratch.schedule, ll.Function(module, abi.PLAN_TYPE, abi.PLAN_NAME)
    b, (buffers, plan) = ll.IRBuilder(function.append_basic_block()), function.args
    sizes = _sizes(b, schedule, buffers)
    rows = (size for axis, size in enumerate(sizes) if axis != schedule.axis)
    fields = {
        abi.UNITS: functools.reduce(b.mul, rows, _groups_in_row(b, schedule, sizes)),
        abi.COST: I64(int(min(1 + schedule.cycles / _CYCLES_PER_NANOSECOND, 1e12))),
        abi.SCRATCH_BYTES: I64(scratch.size),
    }
    for field, value in fields.items():
        b.store(value, b.gep(plan, [I32(0), I32(field)], source_etype=abi.PLAN))
    b.ret_void()


def _work(module: ll.Module, scratch: Scratch) -> Frame:
    """Runs the units from `begin` to `end`, one row of groups along the lanes' axis at a time."""
    frame = Frame(module, "work", scratch, scratch.locals, [I64, I64, PTR])
    frame.function.attributes.add("noinline")
    b, schedule, (begin, end, worker) = frame.b, frame.schedule, frame.extras
    name, axis = schedule.program.name, schedule.axis

    def abort(op: ir.Check, values: list[ll.Value], lanes: Mask) -> None:
        picked = [
            b.extract_element(x, vectors.first_lane(b, lanes)) if llvm.lanes_of(x.type) > 1 else x
            for x in values
        ]
        text = list(op.failure.text)
        text[0] = f"{op.failure.error}: {text[0]}"
        text[-1] += _origin(name, op)
        _report(b, worker, text, list(zip(picked, op.values, strict=True)))

    def out_of_memory() -> None:
        _report(b, worker, [f"MemoryError: no memory is left for the tape of the kernel {name}"], [])

    in_row = _groups_in_row(b, schedule, frame.sizes)
    with llvm.counting(b, b.udiv(begin, in_row), b.udiv(b.add(end, b.sub(in_row, I64(1))), in_row)) as row:
        position = group.coordinates(frame, row, [other for other in range(schedule.rank) if other != axis])
        row_start = b.mul(row, in_row)
        first = b.sub(llvm.intrinsic(b, "umax", begin, row_start), row_start)
        last = llvm.intrinsic(b, "umin", b.sub(end, row_start), in_row)
        partials = group.start_partials(frame)

        def at(unit: ll.Value) -> list[ll.Value]:
            return [b.mul(unit, I64(schedule.lanes)) if k == axis else x for k, x in enumerate(position)]

        _each_unit(
            frame,
            first,
            last,
            lambda unit: group.run_group(
                frame, at(unit), partials, abort, lambda: Stack(frame, worker, out_of_memory)
            ),
            lambda unit: group.run_interior(frame, at(unit), partials, abort),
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


def _origin(kernel: str, op: ir.Check) -> str:
    lines, location = [], op.location
    while location is not None:
        lines.append(f"\n  {location}\n    {printable(location.text.strip(), _LONGEST_LINE)}")
        location = location.caller
    return f"\nin the loopax kernel {kernel}, innermost call first:{''.join(lines)}"


def _report(
    b: ll.IRBuilder, worker: ll.Value, text: list[str], values: list[tuple[ll.Value, ir.Value]]
) -> None:
    """Writes a message, with values between the pieces of `text`, and returns failure."""
    template, args = text[0].replace("%", "%%"), []
    for (x, source), piece in zip(values, text[1:], strict=True):
        if dtypes.is_float(source.dtype):
            spec, arg = ("%.15g", x) if x.type == F64 else ("%.7g", b.fpext(x, F64))
        elif source.dtype == dtypes.BOOL:
            spec, arg = "%s", b.select(x, llvm.text(b.module, "True"), llvm.text(b.module, "False"))
        else:
            signed = dtypes.is_signed(source.dtype)
            spec, arg = "%lld" if signed else "%llu", llvm.resize(b, x, I64, signed)
        template += spec + piece.replace("%", "%%")
        args.append(arg)
    snprintf = b.module.globals.get("snprintf") or ll.Function(
        b.module, ll.FunctionType(I32, [PTR, I64, PTR], var_arg=True), "snprintf"
    )
    message = abi.message_of(b, worker)
    b.call(snprintf, [message, I64(abi.MESSAGE_BYTES), llvm.text(b.module, template), *args])
    b.ret(I32(1))
