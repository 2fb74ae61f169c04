"""Tells, before a kernel runs, whether its scalar arguments ask for more room than a local array has."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.extend.core import Var

from loopax._src import ir
from loopax._src.primitive.direct import direct_p
from loopax._src.primitive.rules import launch_p


class _Room(NamedTuple):
    """A check of a length that follows from scalar parameters alone."""

    ok: ir.Value
    loads: frozenset[ir.Load]
    steps: tuple[ir.Apply, ...]  # from those to `ok`

    def overflows(self, numbers: Mapping[ir.Value, Any]) -> bool:
        if not all(op.buffer in numbers for op in self.loads):
            return False
        folder = ir.Rewriter(
            env={
                op.result: ir.Const(op.result.dtype, op.result.dtype.type(numbers[op.buffer]).item())
                for op in self.loads
            }
        )
        return folder.block(ir.Block((), self.steps, (self.ok,))) == [ir.FALSE]


@functools.lru_cache(maxsize=64)
def of(program: ir.Program) -> list[_Room]:
    loads: dict[ir.Value, frozenset[ir.Load]] = {}
    steps, rooms = [], []
    for op in program.body.walk():
        if isinstance(op, ir.Load) and op.buffer.buffer.kind == "in" and op.buffer.buffer.size == 1:
            loads[op.result] = frozenset([op])
        elif isinstance(op, ir.Apply) and all(x in loads or isinstance(x, ir.Const) for x in op.args):
            loads[op.result] = frozenset().union(*(loads.get(x, ()) for x in op.args))
            steps.append(op)
        elif isinstance(op, ir.Check) and op.failure.error == "MemoryError" and op.ok in loads:
            own = tuple(step for step in steps if loads[step.result] <= loads[op.ok])
            rooms.append(_Room(op.ok, loads[op.ok], own))
    return rooms


def too_large(jaxpr: Any, scalars: Mapping[int, Any]) -> set[int]:
    """Which of the concrete `scalars`, by their positions among the jaxpr's inputs, overflow a room."""
    positions = {jaxpr.invars[k]: k for k in scalars}
    found = set()
    for equation in jaxpr.eqns:
        is_launch = equation.primitive in (launch_p, direct_p)
        if is_launch and (rooms := of((launch := equation.params["launch"]).program)):
            given = {
                port.param: positions[x]
                for port, x in zip(launch.operands, equation.invars, strict=True)
                if isinstance(x, Var) and x in positions
            }
            numbers = {param: scalars[k] for param, k in given.items()}
            found |= {given[op.buffer] for room in rooms if room.overflows(numbers) for op in room.loads}
    return found
