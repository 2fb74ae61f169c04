"""Sizes the tape. See Note [The tape] in autodiff/reverse/primals.py."""

from collections.abc import Iterator

from loopax._src import ir

_MOST_FIXED_BYTES = 2**25
_MOST_UNUSED_BYTES = 2**16  # a larger bound is usually a generous max_iter that items never reach


def _pushes(block: ir.Block, lanes: int, is_certain: bool) -> Iterator[tuple[ir.Push, int, bool]]:
    """Each kind of record, with its lanes, and whether the loops around it have a fixed count."""
    for op in block.ops:
        if isinstance(op, ir.Push) and not op.is_rerun:
            yield op, lanes, is_certain
        for region in op.regions:
            if isinstance(op, ir.Map) and op.spreading:
                yield from _pushes(region, op.spreading.lanes, is_certain)
            else:
                is_open = isinstance(op, ir.Loop) and op.static_count is None
                yield from _pushes(region, lanes, is_certain and not is_open)


def size(plan: ir.Schedule) -> ir.Tape | None:
    pushes = list(_pushes(plan.program.body, plan.lanes, True))
    total = sum(op.most * ir.record_layout(op.values, plan.spreads, lanes)[1] for op, lanes, _ in pushes)
    most = _MOST_FIXED_BYTES if all(is_certain for _, _, is_certain in pushes) else _MOST_UNUSED_BYTES
    grows = total > most or any(op.is_metered for op, _, _ in pushes)
    return ir.Tape(total, grows) if pushes else None
