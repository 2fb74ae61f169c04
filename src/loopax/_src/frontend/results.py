"""What a kernel hands back to JAX."""

from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts, ndarrays, pairs
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import (
    Access,
    Array,
    Member,
    Pair,
    capacity,
    describe,
    extents_of,
    is_number,
)


def output(cx: Context, x: Any, summed: bool) -> Array:
    if isinstance(x, Member):
        raise KernelError(f"A kernel cannot return a member of `{x.cls.__name__}`.", "Return its `.value`.")
    if not is_number(x) and not isinstance(x, Array | Pair):
        raise KernelError(
            f"A kernel cannot return {describe(x)}.", "Return numbers, arrays and pytrees of them."
        )
    dtype: Any = jax.dtypes.canonicalize_dtype(ndarrays.dtype_of(cx, x), allow_extended_dtype=True)
    if summed and pairs.is_key(dtype):
        raise KernelError("Keys cannot be summed.", "Leave this result out of `sum`.")
    if summed and not dtypes.is_float(pairs.part_dtype(dtype)):
        dtype = dtypes.sum_type(dtype)
    shape = extents_of(x)
    lazy.require_indices(cx, dtype, shape, capacity(shape) * pairs.width(dtype))
    buffer = ir.Value(pairs.buffer(dtype, capacity(shape), "out"))
    output = layouts.whole(buffer, cx.root, shape, dtype, Access.MUTABLE)
    is_kept = summed or dtypes.KINDS.get(dtype) not in ("i", "u")
    lazy.initialize(cx, output, x if isinstance(x, Array) and is_kept else ndarrays.for_jax(cx, x, dtype))
    return output
