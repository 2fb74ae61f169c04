"""Arguments that a kernel writes to: `jax.Ref`s, and NumPy arrays in a direct call.

Note [Refs]. The primitive is pure. A Ref is read into an operand, which the program copies to a local, and
that local is one more result, which is written back. So JAX's own rules for Refs give the transformations.
Lowering can remove the two copies: see Note [Updates in place] in lower/transform/placement.py.

Note [NumPy arguments]. They are read-only, like JAX's, until a trace meets a write to some argument. A trial
in which all of them are `Writable` then tells which ones are written. Each of those is passed as a Ref is,
and Python copies the result over it. It keeps its dtype even with x64 off, and the gaps and order of its
strides. So the elements that are not written keep their bits, and NumPy's views are views here.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import trees
from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import overlap
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Access, Array


class Write(Exception):
    """A trace that was asked to stop there has met a write to what may be a NumPy argument."""


class View(NamedTuple):
    """Where the elements of a NumPy argument lie in the memory that stands for it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] | None = None  # in elements, unless it is row-major

    @property
    def offset(self) -> int:
        return sum(-min(step, 0) * (n - 1) for n, step in zip(self.shape, self.strides or (), strict=False))

    @property
    def size(self) -> int:
        """Of the memory, in elements."""
        if self.strides is None:
            return math.prod(self.shape)
        return 1 + sum(abs(step) * (n - 1) for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def word(self) -> np.dtype:
        """The dtype in which JAX carries the memory, which must be one that it does not narrow."""
        part = pairs.part_dtype(self.dtype)
        return part if jax.dtypes.canonicalize_dtype(part) == part else np.dtype(np.uint32)


@dataclasses.dataclass(frozen=True, eq=False)
class Writable:
    """Stands among the arguments for a NumPy array."""

    view: View
    memory: Any  # the operand


def with_locals(
    cx: Context, arguments: Any, writables: Sequence[Writable]
) -> tuple[Any, dict[Writable, Array]]:
    """The arguments with a local in place of each of the `writables`, and the local of each."""
    found = {x: _local(cx, x) for x in writables}
    if not found:
        return arguments, found
    leaves, tree = trees.flatten(arguments)
    return tree.unflatten(found[x] if isinstance(x, Writable) else x for x in leaves), found


def _local(cx: Context, x: Writable) -> Array:
    shape, dtype, strides = x.view
    cx.operands.append(x.memory)
    cx.inputs.append(source := ir.Value(pairs.buffer(dtype, x.view.size, "in")))
    cx.b.copy(buffer := cx.b.alloc(source.dtype, source.buffer.size), source, 0)
    local, width = layouts.whole(buffer, cx.root, shape, dtype, Access.MUTABLE), pairs.width(dtype)
    cx.starts[local.storage] = source
    if strides is None:
        return local
    return dataclasses.replace(local, offset=x.view.offset * width, strides=tuple(n * width for n in strides))


def output(cx: Context, local: Array) -> ir.Value:
    """A result that is all the memory of a `Writable`."""
    assert local.storage.buffer is not None
    result = ir.Value(dataclasses.replace(local.storage.type, kind="out"))
    cx.b.copy(result, local.storage.buffer, 0)
    return result


def is_written(cx: Context, local: Array) -> bool:
    return any(overlap.may_alias(cx, local.storage, storage) for storage in set(cx.writes))


def may_update_argument(cx: Context) -> bool:
    """Whether `+=` has rebound an argument, or a copy was written to that in NumPy could be a view of one."""
    pending, seen = list(cx.writes), set(cx.writes)
    while pending:
        if (storage := pending.pop()).origins:
            return True
        sources = {source for source in storage.sources or () if source} - seen
        seen |= sources
        pending += sources
    return cx.rebinds_argument


def check_one_item(extents: tuple[int, ...], has_refs: bool, has_arrays: bool) -> None:
    if extents and (has_refs or has_arrays):
        what = "a Ref" if has_refs else "a NumPy argument"
        raise KernelError(
            f"The items of a grid cannot write to {what}, as they all share it.",
            "Return each item's part, with `a = a + b` for `a += b`, or loop over the indices in one kernel.",
        )
