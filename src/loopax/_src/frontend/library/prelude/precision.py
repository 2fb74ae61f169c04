"""The dtypes in which statistics and comparisons work.

Note [Statistics]. Those of integers are computed in float64, and give the default float. Floats of 16 bits
are computed in 32. A count stays an integer until it divides, and a position is a float64.
"""

from typing import Any

import numpy as np

from loopax._src.frontend.values import is_static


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


def factors(a: Any, b: Any) -> Any:
    """Both as arrays. Integers meet in NumPy's dtype, where literals have 64 bits even with x64 off."""
    if not (is_whole(a) and is_whole(b)):
        return np.asarray(a), np.asarray(b)
    is_long = np.asarray(a).itemsize >= 4 and np.asarray(b).itemsize >= 4  # or else 32 bits leave room
    return alike(*[np.asarray(x, np.int64) if is_long and is_static(x) else x for x in (a, b)])
