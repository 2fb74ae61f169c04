"""The JAX code around one kernel on a GPU: what XLA does to its arrays before and after."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.codegen.ptx import GpuCode

Runner = Callable[..., list[jax.Array]]
"""As `runtime.gpu.launch`."""

Arrays = dict[ir.Value, Any]


def whole(
    run: Runner, code: GpuCode, plan: ir.Schedule, sizes: tuple[Any, ...], operands: Sequence[Any]
) -> Arrays:
    """The outputs of a launch that is one kernel."""
    given = dict(zip(plan.buffer_order, operands, strict=False))
    with jax.enable_x64():
        for x in plan.zeroed:
            if x not in plan.partials:
                is_status = x in plan.flags and x.dtype == dtypes.BOOL
                start = jnp.full(plan.layouts[x].full_shape(sizes), is_status, x.dtype)
                given[x] = jnp.moveaxis(start, -1, plan.moved[x]) if x in plan.moved else start
        return update(run, code, plan, sizes, given)


def update(run: Runner, code: GpuCode, plan: ir.Schedule, sizes: tuple[Any, ...], given: Arrays) -> Arrays:
    """Gives the outputs, of which those among `given` start as that. It needs 64-bit types to be on."""
    given = given | {x: jnp.moveaxis(given[x], dim, -1) for x, dim in plan.moved.items() if x in given}
    inputs, outputs = [given[x] for x in plan.buffer_order if x not in plan.modes], list(plan.modes)
    # XLA would launch a kernel to fill a constant whose elements are all equal.
    lengths = jnp.array([*sizes, code.parts, -1], dtypes.INT64)
    in_place = {x: given[x].astype(x.dtype) for x in plan.zeroed if x in given and x not in plan.partials}
    # The kernel ignores these parameters, so any array can stand for one that is not updated in place.
    starts = [in_place.get(x, lengths) for x in plan.zeroed]
    aliases = {len(inputs) + 1 + k: outputs.index(x) for k, x in enumerate(plan.zeroed) if x in in_place}
    rows = (*(sizes[axis] for axis in plan.kept_axes), code.parts)
    types = [
        jax.ShapeDtypeStruct(
            (*rows, *layout.shape) if x in plan.partials else layout.full_shape(sizes), x.dtype
        )
        for x in outputs
        for layout in [plan.layouts[x]]
    ]
    scratch = jax.ShapeDtypeStruct((max(code.scratch_bytes, 1),), dtypes.UINT8)
    options = {"grid": (code.blocks, 1, 1), "block": (code.threads, 1, 1), "aliases": plan.aliased | aliases}
    results = run(code.ptx, code.name, [*types, scratch], *inputs, lengths, *starts, **options)
    found = dict(zip(outputs, results, strict=False))
    for x in plan.partials:
        total = sum_onto(plan.layouts[x], [*plan.kept_axes, None], found[x])
        found[x] = given[x] + total if x in given else total
    return found | {x: jnp.moveaxis(found[x], -1, dim) for x, dim in plan.moved.items() if x in found}


def sum_onto(layout: ir.Layout, axes: Sequence[int | None], x: jax.Array) -> jax.Array:
    """The leading dimensions of `x` are these `axes`. Those that `layout` lacks are summed over."""
    dims = [None if axis is None else layout.dims[axis] for axis in axes]
    total = x.sum([k for k, dim in enumerate(dims) if dim is None], dtype=x.dtype)
    kept = [dim for dim in dims if dim is not None]
    return jnp.moveaxis(total, range(len(kept)), kept)
