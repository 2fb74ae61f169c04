"""With x64 off, JAX cuts NumPy's 64-bit integers to 32 bits in silence."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_WIDE = {np.dtype(np.int64): np.iinfo(np.int32), np.dtype(np.uint64): np.iinfo(np.uint32)}
_FEW = 64  # numbers, which Python searches sooner than NumPy can start
_NUMPYS = (np.ndarray, np.generic)
_NEVER_CUT: set[type] = {bool, int, float, np.float32, np.float64, np.int32}  # and JAX's, once met


def check(arguments: Sequence[Any], whose: str) -> None:
    """Raises if these pytrees have an integer that JAX would cut. It refuses a large Python int itself."""
    if _NEVER_CUT.issuperset(map(type, arguments)):
        return
    leaves = jax.tree_util.default_registry.flatten(arguments)[0]
    if _NEVER_CUT.issuperset(map(type, leaves)):
        return
    for x in leaves:
        if isinstance(x, _NUMPYS):
            if x.dtype in _WIDE and not jax.enable_x64.value:
                _check_values(x, whose)
        elif isinstance(x, jax.Array):
            _NEVER_CUT.add(type(x))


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
