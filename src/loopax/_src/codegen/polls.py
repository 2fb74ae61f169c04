"""Where code on the CPU asks whether Ctrl-C has stopped it. See Note [Interrupts] in runtime/interrupts.py.

Only a loop that might run for long polls. Most tight loops cannot, since they walk through an array.
"""

import math
from typing import NamedTuple

from llvmlite import ir as ll

from loopax._src import ir
from loopax._src.base import abi, dtypes, llvm
from loopax._src.base.llvm import I8, PTR
from loopax._src.codegen import messages

_LONG_CYCLES = 2**30  # a quarter of a second, at worst
_COSTLY_GROUP = 500  # cycles, beside which a poll is nothing


class Polls(NamedTuple):
    loops: frozenset[ir.Op] = frozenset()  # which poll in each iteration
    each_group: bool = False  # of the launch's items


def choose(schedule: ir.Schedule) -> Polls:
    loops: set[ir.Op] = set()

    def cycles(op: ir.Op) -> float:
        """The most that it can take. In a loop that polls, only one iteration counts."""
        if isinstance(op, ir.Apply):
            return ir.ELEMENTWISE[op.kind].cost
        once = 1 + sum(cycles(inner) for region in op.regions for inner in region.ops)
        if not isinstance(op, ir.Repeat):
            return once
        lanes = op.spreading.lanes if isinstance(op, ir.Map) and op.spreading else 1
        if (total := once * (1 + _most_trips(op) / lanes)) < _LONG_CYCLES:
            return total
        loops.add(op)
        return once

    blocks = [schedule.program.body, *([schedule.interior.body] if schedule.interior else [])]
    group = max(sum(map(cycles, block.ops)) for block in blocks)
    return Polls(frozenset(loops), schedule.rank > 0 and group > _COSTLY_GROUP)


def _most_trips(op: ir.Repeat) -> float:
    """Each iteration's accesses are in range. So one that moves with the counter alone bounds the loop."""
    most, inside = op.most or math.inf, ir.homes(op.body)
    for access in (x for x in op.body.ops if isinstance(x, ir.Load | ir.Store)):
        terms = _terms(access.index, inside)
        if terms.pop(op.counter, 0) and not any(n and x in inside for x, n in terms.items()):
            most = min(most, 2 * access.buffer.buffer.size)  # an index may start below zero
    return most


def _terms(index: ir.Value, inside: dict[ir.Value | ir.Op, ir.Block]) -> ir.affine.Terms:
    """The linear form of an index, without its wraps and conversions."""
    terms = ir.linear_form(index, inside)
    for x, factor in list(terms.items()):
        op = x.made_by("wrap", "assume", "convert") if x and x in inside else None
        if op and all(dtypes.is_int(z.dtype) and z.dtype.itemsize >= 4 for z in (op.args[0], op.result)):
            del terms[x]
            terms.update({z: factor * n for z, n in _terms(op.args[0], inside).items()})
    return terms


def emit(b: ll.IRBuilder, worker: ll.Value) -> None:
    """The load is volatile and not atomic, since LLVM moves no other access across an atomic one."""
    flag = llvm.instruction(b, I8, "load volatile i8,", b.load(abi.field_of(b, worker, abi.STOP), typ=PTR))
    with b.if_then(b.icmp_unsigned("!=", flag, I8(0)), likely=False):
        messages.interrupted(b, worker)
