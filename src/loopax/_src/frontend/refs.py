"""Arguments that are `jax.Ref`s.

Note [Refs]. The primitive is pure. A Ref is read into an operand, which the program copies to a local, and
that local is one more result, which is written back. So JAX's own rules for Refs give the transformations.
Lowering can remove the two copies: see Note [Updates in place] in lower/memory.py.
"""

from loopax._src.base.errors import KernelError
from loopax._src.frontend.arrays import overlap
from loopax._src.frontend.context import Context


def unwritten(cx: Context) -> frozenset[int]:
    """The ids of the Refs that got a local, although nothing writes to it."""
    writes = set(cx.writes)
    return frozenset(
        id(ref)
        for ref, local in cx.refs
        if not any(overlap.may_alias(cx, local.storage, storage) for storage in writes)
    )


def check_one_item(cx: Context, extents: tuple[int, ...]) -> None:
    if cx.refs and extents:
        raise KernelError(
            "The items of a grid cannot write to a Ref, as they all share it.",
            "Return each item's part, or loop over the indices in one kernel.",
        )
