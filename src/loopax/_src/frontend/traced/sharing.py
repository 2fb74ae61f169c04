"""What an undecorated function does to NumPy's arrays, which its jaxpr does not show.

To JAX, `a += b` rebinds a name and `m[0]` is a new array. So the function is also tried on NumPy arrays that
cannot be written to. JAX has traced it already, so its path cannot depend on their values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from loopax._src.frontend import aliases, pairs
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import boundary, closures
from loopax._src.frontend.values import Access, Array


@dataclass
class _Trial:
    updates: bool = False
    # For each leaf of the result that is a NumPy array, the arguments that it is a view of.
    views: dict[int, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Sharing:
    updates: bool = False  # an argument, in place
    reaches_a_local: bool = False  # by an update, or by a view that it returns


def sharing_of(
    cx: Context, callee: Any, args: Sequence[Any], keywords: dict[str, Any], result: Any
) -> Sharing:
    """Also notes which arrays in `result`, which JAX's trace gave, would be NumPy's in Python."""
    export = closures.Export(callee.__name__)
    make = export.add((callee, tuple(args), keywords))
    given = export.values
    from_jax = [isinstance(x, Array) and _is_from_jax(cx, x) for x in given]
    if all(is_jax or not isinstance(x, Array) for x, is_jax in zip(given, from_jax, strict=True)):
        return Sharing()
    types = [boundary.type_of(cx, x) for x in given]
    key = (sharing_of, *export.key, *types, *from_jax)
    if key not in cx.jaxprs:
        cx.jaxprs[key] = _try(make, types, from_jax)
    trial = cx.jaxprs[key]
    refs = {x.storage for x in given if isinstance(x, Array)}
    reached = list(given) if trial.updates else []
    for position, leaf in enumerate(closures.flatten(result)[0]):
        if position in trial.views and isinstance(leaf, Array) and leaf.storage not in refs:
            viewed = [given[k] for k in trial.views[position]]
            leaf.storage.origins = {leaf, *aliases.origins(cx, viewed)}
            reached += viewed
    is_local = (isinstance(x, Array) and x.access in (Access.MUTABLE, Access.MIXED) for x in reached)
    return Sharing(trial.updates, any(is_local))


def _try(make: closures.Maker, types: Sequence[Any], from_jax: Sequence[bool]) -> _Trial:
    trial = _Trial()

    def run(*tracers: Any) -> None:
        kept = (is_jax or pairs.is_key(x.dtype) for x, is_jax in zip(tracers, from_jax, strict=True))
        given = [x if keep else _zeros(x) for x, keep in zip(tracers, kept, strict=True)]
        arrays = {k: x for k, x in enumerate(given) if isinstance(x, np.ndarray)}
        for position, leaf in enumerate(closures.flatten(closures.invoke(*make(given)))[0]):
            if isinstance(leaf, np.ndarray):
                trial.views[position] = [k for k, x in arrays.items() if np.may_share_memory(leaf, x)]

    try:
        with np.errstate(all="ignore"):
            jax.eval_shape(run, *types)
    except Exception as error:  # any other, as from `a.at[i]`, means that it is written for JAX's arrays
        trial.updates = isinstance(error, ValueError) and "read-only" in str(error)
    return trial


def _is_from_jax(cx: Context, a: Array) -> bool:
    return a.access == Access.FROZEN and not aliases.is_numpys(cx, a)


def _zeros(like: Any) -> Any:
    zero = np.zeros((), like.dtype)[()]
    return np.broadcast_to(zero, like.shape) if like.shape else zero
