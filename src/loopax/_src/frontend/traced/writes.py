"""Whether an undecorated function updates an argument in place.

To JAX, `a += b` rebinds a name, so its trace shows nothing. The function is therefore tried on NumPy arrays
that cannot be written to. JAX has traced it already, so its path cannot depend on their values.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from loopax._src.frontend import aliases, pairs
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import boundary, closures
from loopax._src.frontend.values import Access, Array


def updates_an_argument(cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> bool:
    export = closures.Export(callee.__name__)
    make = export.add((callee, tuple(args), keywords))
    from_jax = [_is_from_jax(cx, x) for x in export.values]
    if all(is_jax or not isinstance(x, Array) for x, is_jax in zip(export.values, from_jax, strict=True)):
        return False
    types = [boundary.type_of(cx, x) for x in export.values]

    def run(*tracers: Any) -> None:
        given = zip(tracers, from_jax, strict=True)
        closures.invoke(*make([x if is_jax or pairs.is_key(x.dtype) else _zeros(x) for x, is_jax in given]))

    key = (updates_an_argument, *export.key, *types, *from_jax)
    if key not in cx.jaxprs:
        cx.jaxprs[key] = False
        try:
            with np.errstate(all="ignore"):
                jax.eval_shape(run, *types)
        except Exception as error:  # any other, as from `a.at[i]`, means that it is written for JAX's arrays
            cx.jaxprs[key] = isinstance(error, ValueError) and "read-only" in str(error)
    return cx.jaxprs[key]


def _is_from_jax(cx: Context, x: Any) -> bool:
    return isinstance(x, Array) and x.access == Access.FROZEN and not aliases.is_numpys(cx, x)


def _zeros(like: Any) -> Any:
    zero = np.zeros((), like.dtype)[()]
    return np.broadcast_to(zero, like.shape) if like.shape else zero
