"""With x64 off, JAX cuts NumPy's 64-bit integers to 32 bits in silence."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

_WIDE = {np.dtype(np.int64): np.iinfo(np.int32), np.dtype(np.uint64): np.iinfo(np.uint32)}
_FEW = 64  # numbers, which Python searches sooner than NumPy can start
_NUMPYS = (np.ndarray, np.generic)

LEAF_TYPES: set[type] = {bool, int, float, np.ndarray, *(np.dtype(code).type for code in "?bBhHiIlLefdFD")}
"""Classes of arrays and numbers, which are quicker to look up than to flatten. JAX's joins when it is met."""


def may_be_cut(x: Any) -> bool:
    """Whether JAX gives a 64-bit integer of NumPy's the type that `x` has."""
    if jax.enable_x64.value:
        return False
    return (type_ := jax.typeof(x)).dtype in (np.int32, np.uint32) and not type_.weak_type


def check(arguments: Iterable[Any], whose: str) -> None:
    """Raises if these pytrees have an integer that JAX would cut. It refuses a large Python int itself."""
    for argument in arguments:
        for x in (argument,) if type(argument) in LEAF_TYPES else _leaves(argument):
            if isinstance(x, _NUMPYS) and x.dtype in _WIDE and not jax.enable_x64.value:
                _check_values(x, whose)


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, jax.Array) and not isinstance(tree, jax.core.Tracer):
        LEAF_TYPES.add(type(tree))
    return jax.tree.leaves(tree)


def _check_values(x: Any, whose: str) -> None:
    # One pass settles the usual case, in which nothing is negative.
    bits = x.view(np.uint64)
    if not x.size or (max(bits.ravel().tolist()) if x.size <= _FEW else bits.max()) < 2**31:
        return
    limits = _WIDE[x.dtype]
    for value in (int(x.min()), int(x.max())):
        if not limits.min <= value <= limits.max:
            raise OverflowError(
                f"An argument of {whose} holds {value}, which JAX would cut to {limits.dtype}. "
                f"Turn on jax_enable_x64, or wrap it yourself with .astype(np.{limits.dtype})."
            )
