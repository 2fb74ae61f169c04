"""Sizes the tape. See Note [The tape] in autodiff/transpose.py."""

import math
from collections.abc import Callable

from loopax._src import ir

DEFAULT_RING_BYTES = 16 * 1024
_MOST_FIXED_BYTES = 2**25  # a larger bound is usually a generous max_iter that items never reach


def _bound(block: ir.Block, size: Callable[[ir.Push, int], int], lanes: int = 1) -> float:
    total: float = 0
    for op in block.ops:
        if isinstance(op, ir.Map) and op.spreading:  # each group of lanes pops what it has pushed
            total += _bound(op.body, size, op.spreading.lanes)
            continue
        inner = sum(
            _bound(region, size, lanes) for region in op.regions
        )  # lanes may take both sides of an `if`
        if isinstance(op, ir.Repeat) and inner:
            inner *= op.static_count or math.inf
        total += inner + (size(op, lanes) if isinstance(op, ir.Push) else 0)
    return total


def stack(program: ir.Program, spreads: dict[ir.Value, ir.Spread], lanes: int) -> ir.Tape | None:
    bound = _bound(program.body, lambda push, lanes: ir.record_layout(push.values, spreads, lanes)[1], lanes)
    if not bound:
        return None
    return ir.Tape("fixed", int(bound)) if bound <= _MOST_FIXED_BYTES else ir.Tape("growing")


def ring(program: ir.Program, tape_bytes: int | None) -> ir.Tape | None:
    """A tape of about `tape_bytes` for each item. It needs no replay if everything fits."""
    pushes = list(program.body.find(ir.Push))
    if not pushes:
        return None
    slot_bytes = max(4, *(arg.dtype.itemsize for push in pushes for arg in push.values))
    wanted = max((tape_bytes or DEFAULT_RING_BYTES) // slot_bytes, *(len(push.values) for push in pushes))
    slots = 1 << (wanted - 1).bit_length()
    bound = _bound(program.body, lambda push, _: len(push.values))
    if bound <= slots:
        return ir.Tape("ring", int(bound), slot_bytes)
    return ir.Tape("ring", slots, slot_bytes, ir.prune(program, tape_only=True).body)
