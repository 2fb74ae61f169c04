"""What the CPU and a GPU do alike for a group of lanes: start it, give it a tape, count its failures."""

import functools
from collections.abc import Sequence

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import llvm
from loopax._src.base.dtypes import BOOL
from loopax._src.base.llvm import I1, I32, I64
from loopax._src.codegen import messages
from loopax._src.codegen.body import Body, Fail
from loopax._src.codegen.frame import Frame
from loopax._src.codegen.maps import Host, HostBody, new_stack
from loopax._src.codegen.memory import Local, Memory, new_local
from loopax._src.codegen.vectors import Mask
from loopax._src.ir import Spread


def coordinates(frame: Frame, flat: ll.Value, axes: Sequence[int]) -> list[ll.Value]:
    """The position of `flat` among `axes`, of which the last changes fastest. It is 0 along the others."""
    b, found = frame.b, [I64(0)] * frame.schedule.rank
    for axis in reversed(axes):
        size = llvm.resize(b, frame.sizes[axis], flat.type)
        found[axis] = llvm.resize(b, flat if axis == axes[0] else b.urem(flat, size), I64)
        flat = b.udiv(flat, size)
    return found


def start_partials(frame: Frame) -> dict[ir.Value, Local]:
    return {
        output: new_local(frame, frame.schedule.lanes, output, None, zeroed=True)
        for output in frame.schedule.partials
    }


def finish_partials(frame: Frame, position: Sequence[ll.Value], partials: dict[ir.Value, Local]) -> None:
    """Adds each lane's partial sums to the outputs."""
    if not partials:
        return
    b, memory = frame.b, Memory.of_item(frame, position, {})
    for output, local in partials.items():
        with llvm.counting(b, I32(0), I32(output.buffer.size)) as i:
            memory.write(output, i, Spread.UNIFORM, memory.load_local(local, i, None), None, "add")


def run_group(
    frame: Frame,
    position: Sequence[ll.Value],
    partials: dict[ir.Value, Local],
    host: Host | None = None,
) -> None:
    """Runs the items from `position` on. A failed check ends the run, unless the schedule has flags.

    With flags, a group in which lanes fail starts again without them. Items are pure, so that is safe,
    and it keeps failures out of the masks and the tape.
    """
    b, schedule = frame.b, frame.schedule
    memory = Memory.of_item(frame, position, partials)
    mask = memory.group.entry_mask(b)
    failures: list[tuple[Mask, ll.Block]] = []
    if schedule.flags:
        before, start, failed = b.block, b.append_basic_block(), b.append_basic_block()
        b.branch(start)
        b.position_at_end(start)
        mask = mask and llvm.phi(b, (mask, before))

    def count_failure(op: ir.Check, values: list[ll.Value], lanes: Mask) -> None:
        failures.append((lanes, b.block))
        b.branch(failed)

    if host is None:
        body = Body(memory, mask, None, count_failure)
    else:
        tape = new_stack(frame, host.worker) if schedule.tape else None
        body = HostBody(
            memory, mask, tape, count_failure if schedule.flags else _abort(frame, host, position), host
        )
    body.run(schedule.program.body)
    if not schedule.flags:
        return
    done = b.append_basic_block()
    b.branch(done)
    b.position_at_end(failed)
    lost = llvm.phi(b, *failures) if mask and failures else mask
    for flag in schedule.flags:
        mark, combine = (I1(0), None) if flag.dtype == BOOL else (I32(1), "add")
        memory.write(flag, I32(0), Spread.UNIFORM, mark, lost, combine)
    if mask is None:
        b.branch(done)
    else:
        rest = b.xor(mask, lost)
        mask.add_incoming(rest, b.block)
        b.cbranch(llvm.any_lane(b, rest), start, done)
    b.position_at_end(done)


def run_interior(
    frame: Frame, position: Sequence[ll.Value], partials: dict[ir.Value, Local], host: Host
) -> None:
    assert frame.schedule.interior is not None
    memory = Memory.of_item(frame, position, partials, is_full=True)
    body = Body(memory, None, None, _abort(frame, host, position), functools.partial(host.poll, frame.b))
    body.run(frame.schedule.interior.body)


def _abort(frame: Frame, host: Host, position: Sequence[ll.Value]) -> Fail:
    return functools.partial(messages.failed_check, frame, host.worker, position)
