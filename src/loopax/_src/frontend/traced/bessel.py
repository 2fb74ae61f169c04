"""The scaled Bessel functions of JAX, as Chebyshev series that are fitted to SciPy's when first needed."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

_SPLIT = 8.0  # below it the series is in x, and above it in 1 / x


@functools.cache
def _coefficients(order: int) -> np.ndarray:
    """One column for each side of the split. The factor (1 + x) keeps the function there near 1."""
    from scipy import fft, special  # JAX requires SciPy, which is slow to import

    nodes = np.cos(np.pi * (np.arange(256) + 0.5) / 256)
    near, far = _SPLIT * (1 + nodes) / 2, 2 * _SPLIT / (1 + nodes)
    values = special.ive(order, near) / near**order * (1 + near), special.ive(order, far) * np.sqrt(far)
    return fft.dct(np.transpose(values), axis=0) / len(nodes)


def scaled(order: int, x: Any) -> Any:
    """exp(-|x|) I(x), for the modified function of the first kind, of order 0 or 1."""
    size = abs(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    is_near = size <= _SPLIT
    twice = jnp.where(is_near, size * (4 / _SPLIT), 4 * _SPLIT / size) - 2
    total = last = before = jnp.zeros_like(size)
    for near, far in _coefficients(order)[: 32 if size.dtype == jnp.float64 else 20][::-1].tolist():
        total, last, before = twice * total + (jnp.where(is_near, near, far) - last), total, last
    y = (total - before) / 2 * jnp.where(is_near, size**order / (1 + size), 1 / jnp.sqrt(size))
    return (jnp.copysign(y, x) if order else y).astype(x.dtype)
