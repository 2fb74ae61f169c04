"""Finds the arrays of which each item of a grid touches only its own part, as in `x[i]` or `p[i, k]`.

Such an array is laid out as if `vmap` had mapped it. Its rows are then read in tiles, and its gradient is
written in place: no longer a sum over the items, it needs no copy for each thread, and no atomics.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import dtypes


def map_owned(program: ir.Program, layouts: Sequence[ir.Layout]) -> tuple[ir.Program, list[ir.Layout]]:
    """The arrays keep their shapes: leading dimensions of an item just become axes of the launch."""
    accesses = defaultdict(list)
    counts: dict[ir.Value | None, int] = {}
    for op in program.body.walk():
        if isinstance(op, ir.Repeat) and op.static_count:
            counts[op.counter] = op.static_count
        for arg in op.operands:
            if arg.is_buffer:
                accesses[arg].append(op)
    rewriter, found = _Narrow(program), list(layouts)
    for position, (param, layout) in enumerate(zip(program.params, layouts, strict=True)):
        ops, grid = accesses[param], len(program.indices)
        if not ops or not _spans_grid(layout, program.extents) or param.buffer.size >= 2**31:
            continue
        if param.buffer.kind == "out" and dtypes.sum_type(param.dtype) != param.dtype:
            continue  # as a sum over items, it is added up in a wider dtype
        shape = layout.shape[grid:]
        strides = {i: math.prod(layout.shape[k + 1 :]) for k, i in enumerate(program.indices)}
        if all(_is_own(op, strides, counts, math.prod(shape)) for op in ops):
            first = layout.rank - len(layout.shape)
            found[position] = ir.Layout(shape, (*layout.dims[:-grid], *range(first, first + grid)))
            rewriter.env[param] = ir.Value(ir.Buffer(param.dtype, math.prod(shape), param.buffer.kind))
    return ir.prune(rewriter.run(program)) if rewriter.env else program, found


def _spans_grid(layout: ir.Layout, extents: tuple[int, ...]) -> bool:
    """Whether the array's dimensions are those of `vmap`, then those of the grid, then any others."""
    grid, leading = len(extents), layout.rank - len(layout.shape)
    return (
        grid > 0
        and layout.shape[:grid] == extents
        and all(dim is None for dim in layout.dims[-grid:])
        and all(dim is None or dim < leading for dim in layout.dims)
    )


def _is_own(op: ir.Op, strides: dict[ir.Value, int], counts: dict[ir.Value | None, int], size: int) -> bool:
    """Whether `op` reaches one of the `size` elements that start at the item's own position."""
    if not (isinstance(op, ir.Load) or (isinstance(op, ir.Store) and op.combine == "add")):
        return False
    terms = ir.linear_form(op.index)
    if any(terms.pop(index, 0) != stride for index, stride in strides.items()):
        return False
    return ir.footprint.reach(terms, terms, counts).lies_within(size)


class _Narrow(ir.Rewriter):
    """Makes the offsets into the parameters that `env` replaces start from the item's own position."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__()
        self.params, self.indices = set(program.params), set(program.indices)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if (
            not isinstance(op, ir.Load | ir.Store)
            or op.buffer not in self.params
            or op.buffer not in self.env
        ):
            return super().rewrite(op)
        terms = ((x and self[x], n) for x, n in ir.linear_form(op.index).items() if x not in self.indices)
        return self.access(op, self[op.buffer], ir.affine.evaluate(self.b, terms, op.index.dtype))
