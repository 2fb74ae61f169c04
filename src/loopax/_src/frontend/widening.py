"""Mutable arrays that leave a branch with different dtypes.

The narrower one must be copied, which cuts it off from its views. So it is widened only if the branch made it
and nothing else refers to it.
"""

import jax

from loopax._src import ir
from loopax._src.frontend import ndarrays, records
from loopax._src.frontend.arrays import overlap
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Env, flag_of
from loopax._src.frontend.values import Access, Array, has_pairs

Side = tuple[ir.Scope, Env]


def widen(cx: Context, one: Side, two: Side, start: int) -> None:
    """Replaces arrays in the variables of each side. The branch began at the `clock` time `start`."""
    for name in [name for name in one[1] if name in two[1] and one[1][name] is not two[1][name]]:
        x, y = one[1][name], two[1][name]
        if not (isinstance(x, Array) and isinstance(y, Array)) or has_pairs(x) or has_pairs(y):
            continue
        if x.dtype == y.dtype or x.dtype.kind != y.dtype.kind or flag_of(name) in one[1]:  # it may be unset
            continue
        dtype = ndarrays.common_dtype(cx, [x, y])
        for (scope, env), a in ((one, x), (two, y)):
            if a.dtype != dtype and a.access == Access.MUTABLE and _is_private(a, env, start):
                with cx.b.inside(scope):
                    env[name] = ndarrays.copy(cx, a, dtype)


def _is_private(a: Array, env: Env, start: int) -> bool:
    arrays = (x for x in jax.tree.leaves(records.opened(list(env.values()))) if isinstance(x, Array))
    return (
        overlap.is_new(a.storage, start)
        and sum(overlap.may_be_same(a.storage, x.storage) for x in arrays) == 1
    )
