"""Which read-only arrays would share memory in Python.

Arguments stand for NumPy's arrays, and so does what `+=` makes of one. JAX's arrays never change, so they
share nothing that matters.
"""

from collections.abc import Iterator
from typing import Any

import jax

from loopax._src.frontend.arrays import overlap
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Access, Array


def origins(cx: Context, value: Any) -> Iterator[Array]:
    """The views of arguments, and of updated copies of them, that the arrays in `value` may be."""
    for leaf in map(cx.lifted, jax.tree.leaves(value)):
        if isinstance(leaf, Array) and not leaf.access.may_change:
            if leaf.storage.origins is not None:
                yield from leaf.storage.origins
            elif leaf.access == Access.INPUT or leaf.storage.is_update:
                yield leaf


def note_meeting(cx: Context, merged: Any, *sides: Any) -> None:
    """`merged` is one of `sides`, by the path taken. Where it has a buffer of its own, that hides which."""
    leaves = [jax.tree.leaves(value) for value in (merged, *sides)]
    for position, leaf in enumerate(leaves[0]):
        if isinstance(leaf, Array) and leaf.access != Access.MUTABLE:
            parts = [cx.lifted(side[position]) for side in leaves[1:] if len(side) == len(leaves[0])]
            if not any(isinstance(part, Array) and part.storage is leaf.storage for part in parts):
                leaf.storage.origins = set(origins(cx, parts))


def is_numpys(cx: Context, x: Any) -> bool:
    return next(origins(cx, x), None) is not None


def may_share(cx: Context, x: Any, y: Any) -> bool:
    both = ((a, b) for a in origins(cx, x) for b in origins(cx, y))
    return any(a.storage is b.storage and overlap.shares_elements(cx, a, b) for a, b in both)
