"""Ends a run on the CPU with a message."""

from collections.abc import Sequence

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, dtypes, llvm
from loopax._src.base.errors import printable
from loopax._src.base.llvm import F64, I32, I64, PTR
from loopax._src.codegen import vectors
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.vectors import Mask

_LONGEST_LINE = 120


def failed_check(
    frame: Frame,
    worker: ll.Value,
    position: Sequence[ll.Value],
    op: ir.Check,
    values: list[ll.Value],
    lanes: Mask,
) -> None:
    """Reports the item and the values of the first of the `lanes` that failed. Lane 0 is at `position`."""
    b, schedule, item = frame.b, frame.schedule, list(position)
    if schedule.axis is not None and schedule.lanes > 1:
        item[schedule.axis] = b.add(item[schedule.axis], b.zext(vectors.first_lane(b, lanes), I64))
    picked = [
        b.extract_element(x, vectors.first_lane(b, lanes)) if llvm.lanes_of(x.type) > 1 else x for x in values
    ]
    text = list(op.failure.text)
    text[0] = f"{op.failure.error}: {text[0]}"
    text[-1] += f"\nin the loopax kernel {schedule.program.name}"
    if item:
        text[-1] += ", at item ["
        text += [*[", "] * (len(item) - 1), "]"]
    text[-1] += _origin(op)
    typed = [*zip(picked, op.values, strict=True), *((i, ir.Value(dtypes.INT64)) for i in item)]
    _report(b, worker, text, typed)


def no_memory(
    frame: Frame,
    worker: ll.Value,
    position: Sequence[ll.Value],
    op: ir.Alloc | ir.Grow | ir.Export,
    count: ll.Value,
) -> None:
    failure = ir.Failure("MemoryError", ("there is no memory for ", f" elements of {op.buffer.dtype}"))
    check = ir.Check(ir.FALSE, failure, (ir.Value(dtypes.INT64),), location=op.location)
    failed_check(frame, worker, position, check, [count], None)


def no_memory_for_tape(frame: Frame, worker: ll.Value) -> None:
    text = f"MemoryError: no memory is left for the tape of the kernel {frame.schedule.program.name}"
    _report(frame.b, worker, [text], [])


def interrupted(b: ll.IRBuilder, worker: ll.Value, text: str = abi.INTERRUPTED) -> None:
    _report(b, worker, [text], [])


def _origin(op: ir.Check) -> str:
    lines, location = [], op.location
    while location is not None:
        lines.append(f"\n  {location}\n    {printable(location.text.strip(), _LONGEST_LINE)}")
        location = location.caller
    return f", innermost call first:{''.join(lines)}"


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
