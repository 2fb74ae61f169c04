"""Which read-only arrays would share memory in Python.

Arguments stand for NumPy's arrays, and so does what `+=` makes of one. JAX's arrays never change, so they
share nothing that matters.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.frontend import views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Access, Array, Window


def origins(cx: Context, value: Any) -> Iterator[Array]:
    """The views of arguments, and of updated copies of them, that the arrays in `value` may be."""
    for leaf in map(cx.lifted, jax.tree.leaves(value)):
        if isinstance(leaf, Array | Window) and leaf.access in (Access.INPUT, Access.FROZEN):
            a = views.memory(leaf)
            if a.ref in cx.origins:
                yield from cx.origins[a.ref]
            elif a.access == Access.INPUT or a.ref in cx.updated_copies:
                yield a


def note_meeting(cx: Context, merged: Any, *sides: Any) -> None:
    """`merged` is one of `sides`, by the path taken. Where it has a buffer of its own, that hides which."""
    leaves = [jax.tree.leaves(value) for value in (merged, *sides)]
    for position, leaf in enumerate(leaves[0]):
        if isinstance(leaf, Array | Window) and leaf.access != Access.MUTABLE:
            ref = views.memory(leaf).ref
            parts = [cx.lifted(side[position]) for side in leaves[1:] if len(side) == len(leaves[0])]
            if not any(isinstance(part, Array | Window) and views.memory(part).ref is ref for part in parts):
                cx.origins[ref] = set(origins(cx, parts))


def is_numpys(cx: Context, x: Any) -> bool:
    return next(origins(cx, x), None) is not None


def may_share(cx: Context, x: Any, y: Any) -> bool:
    return any(_overlap(a, b) for a in origins(cx, x) for b in origins(cx, y))


def _overlap(a: Array, b: Array) -> bool:
    if a.ref is not b.ref:
        return False
    first, second = views.model(a), views.model(b)
    if first is None or second is None or a.dtype != b.dtype:
        return True
    if not (isinstance(a.offset, ir.Const) and isinstance(b.offset, ir.Const)):
        return True
    # Both layouts are put on one base address. Nothing is read.
    steps = (b.offset.value - a.offset.value, *second.strides)
    shifted = np.lib.stride_tricks.as_strided(first, (2, *second.shape), steps)[1]
    return np.shares_memory(first, shifted)
