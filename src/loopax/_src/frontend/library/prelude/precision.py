"""The dtypes in which statistics and comparisons work.

Note [Statistics]. Those of integers are computed in float64, and give the default float. Floats of 16 bits
are computed in 32. A count stays an integer until it divides, and a position is a float64.
"""

from typing import Any

import numpy as np


def is_whole(a: Any) -> bool:
    return np.asarray(a).dtype.kind in "biu"


def widened(a: Any) -> Any:
    """`a` as an array of the dtype that its statistics are computed in."""
    a = np.asarray(a)
    return np.asarray(a, np.float64 if is_whole(a) else np.float32 if a.itemsize == 2 else a.dtype)


def float_for(*arrays: Any) -> Any:
    """The dtype of a statistic of these arrays. Python's floats among them stay weak."""
    one: Any = 1.0
    for a in arrays:
        one = one * (np.asarray(a).dtype.type(1) if np.ndim(a) else a)
    return one.dtype


def alike(a: Any, b: Any) -> Any:
    """Both as arrays of NumPy's dtype for the two. JAX's would round integers, or lose their signs."""
    dtype = np.promote_types(np.asarray(a).dtype, np.asarray(b).dtype)
    return np.asarray(a, dtype), np.asarray(b, dtype)
