"""Outputs that count failed items, for a launch that goes on without them: on a GPU, or to give NaN."""

import dataclasses
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import abi, dtypes


def sums_early(program: ir.Program, layouts: Sequence[ir.Layout], axis: int) -> bool:
    """Whether lanes add to outputs of their own before the last check. Then their group cannot restart."""
    own = {
        p: layout for p, layout in zip(program.params, layouts, strict=True) if layout.dims[axis] is not None
    }

    def adds(op: ir.Op) -> bool:  # a store does too, if the output is summed along another axis
        is_update = isinstance(op, ir.Store) and op.combine is not None
        return any(buffer in own and (is_update or own[buffer].is_shared) for buffer in op.writes)

    summing = False
    for top in program.body.ops:
        ops = [top, *top.inner()]
        summing = summing or any(map(adds, ops))
        if summing and any(isinstance(op, ir.Check) for op in ops):
            return True
    return False


def flag_layout(layout: ir.Layout) -> ir.Layout:
    """One flag for each slice of an output that a failed item spoils."""
    order = sorted(dim for dim in layout.dims if dim is not None)
    return ir.Layout((), tuple(None if dim is None else order.index(dim) for dim in layout.dims))


def with_flags(plan: ir.Schedule, spoilt: Sequence[ir.Layout]) -> ir.Schedule:
    """`spoilt` are the layouts of the outputs that a failure spoils in part."""
    flags = {ir.Value(ir.Buffer(dtypes.INT32, 1, "out")): x for x in dict.fromkeys(map(flag_layout, spoilt))}
    return _with_outputs(plan, flags)


def with_status(plan: ir.Schedule) -> ir.Schedule:
    """One flag that starts true, and that any failure clears. XLA's assertion takes it as it is."""
    return _with_outputs(
        plan, {ir.Value(ir.Buffer(dtypes.BOOL, 1, "out")): ir.Layout((), (None,) * plan.rank)}
    )


def _with_outputs(plan: ir.Schedule, flags: dict[ir.Value, ir.Layout]) -> ir.Schedule:
    return dataclasses.replace(
        plan,
        program=dataclasses.replace(plan.program, params=(*plan.program.params, *flags)),
        layouts=plan.layouts | flags,
        modes=plan.modes
        | {flag: abi.SUMMED if layout.is_shared else abi.ZEROED for flag, layout in flags.items()},
        flags=tuple(flags),
    )
