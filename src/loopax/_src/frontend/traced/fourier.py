"""`fft`. It is linear, so its steps give its derivatives."""

import cmath
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from loopax._src.base import limits
from loopax._src.frontend.arrays import elements, indices, lazy, loops, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.values import Array, Index

_RADICES = (4, 2, 3, 5, 7)


def _radices(n: int) -> list[int] | None:
    """Factors of `n`, unless it has a large prime one."""
    found = []
    for radix in _RADICES:
        while n % radix == 0:
            found.append(radix)
            n //= radix
    return found if n == 1 else None


def _turned(cx: Context, z: Any, dtype: Any, k: int, n: int) -> Any:
    """z * exp(2 pi i k / n). A quarter turn takes no product."""
    if 4 * k % n:
        return elements.combine(
            cx.b, "mul", z, elements.constant(dtype, cmath.exp(2j * math.pi * (k % n) / n))
        )
    for _ in range(4 * k // n % 4):
        z = cx.b.op("neg", z[1]), z[0]
    return z


def _butterfly(cx: Context, zs: Sequence[Any], dtype: Any, sign: int) -> list[Any]:
    """The transform of a few numbers."""
    n, add = len(zs), functools.partial(elements.combine, cx.b, "add")
    if n == 4:
        even, odd = (_butterfly(cx, zs[k::2], dtype, sign) for k in range(2))
        return [add(even[k % 2], _turned(cx, odd[k % 2], dtype, sign * k, n)) for k in range(n)]
    terms = ([_turned(cx, z, dtype, sign * j * k, n) for j, z in enumerate(zs)] for k in range(n))
    return [functools.reduce(add, row) for row in terms]


def _roots(n: int, sign: int, dtype: Any) -> Any:
    return np.exp(sign * 2j * np.pi * np.arange(n) / n).astype(dtype)


def _step(cx: Context, x: Array, radix: int, roots: Array, sign: int) -> Array:
    """One step of Stockham's method, which needs no reordering at its end.

    The last two axes of `x` are the digits of the frequency that are done, and the positions that are left.
    """
    *batch, done, rest = x.shape
    rest //= radix
    result = lazy.new(cx, x.dtype, (*batch, radix * done, rest))

    def butterfly(index: Index) -> None:
        *outer, p, j = index
        zs = [lazy.read(cx, x, [*outer, p, indices.op(cx, "add", j, k * rest)]) for k in range(radix)]
        for k, z in enumerate(_butterfly(cx, zs, x.dtype, sign)):
            if k and rest > 1:
                z = elements.combine(
                    cx.b, "mul", z, lazy.read(cx, roots, [indices.op(cx, "mul", j, k * done)])
                )
            lazy.write(cx, result, [*outer, indices.op(cx, "add", p, k * done), j], z)

    # Unrolled, many butterflies would be slow to compile.
    (loops.each if x.size <= limits.SMALL else loops.each_in_one_map)(cx, (*batch, done, rest), butterfly)
    return result


def _by_convolution(x: Any, sign: int) -> Any:
    """Bluestein's method, for any length."""
    n = x.shape[-1]
    size, chirp = 1 << (2 * n - 2).bit_length(), _roots(2 * n, sign, complex)[np.arange(n) ** 2 % (2 * n)]
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj())
    chirp, response = (z.astype(x.dtype).reshape((1,) * (x.ndim - 1) + (-1,)) for z in (chirp, response))
    return chirp * jnp.fft.ifft(jnp.fft.fft(x * chirp, size) * response)[..., :n]


def _along(cx: Context, x: Array, axis: int, sign: int) -> Array:
    order, n = list(range(x.ndim)), x.shape[axis]
    order[axis], order[-1] = order[-1], order[axis]
    x = views.transpose(cx, x, order)
    if (radices := _radices(n)) is None:
        (x,) = interpreter.inline(cx, _by_convolution, x, sign=sign)
    else:
        (roots,), shape = interpreter.inline(cx, _roots, n=n, sign=sign, dtype=x.dtype), x.shape
        x = views.reshape(cx, x, (*shape[:-1], 1, n))
        for radix in radices:
            x = _step(cx, x, radix, roots, sign)
        x = views.reshape(cx, x, shape)
    return views.transpose(cx, x, order)


def _of_real(x: Any, lengths: tuple[int, ...]) -> Any:
    half = lax.fft(lax.complex(x, jnp.zeros_like(x)), lax.FftType.FFT, lengths[-1:])[
        ..., : lengths[-1] // 2 + 1
    ]
    return jnp.fft.fftn(half, axes=range(-len(lengths), -1)) if lengths[1:] else half


def _to_real(x: Any, lengths: tuple[int, ...]) -> Any:
    half = jnp.fft.ifftn(x, axes=range(-len(lengths), -1)) if lengths[1:] else x
    mirrored = jnp.flip(half[..., 1 : (lengths[-1] + 1) // 2], -1).conj()
    return lax.fft(jnp.concatenate([half, mirrored], -1), lax.FftType.IFFT, lengths[-1:]).real


def _divided(x: Any, by: int) -> Any:
    return lax.complex(x.real * (1 / by), x.imag * (1 / by))


def _fft(cx: Context, e: Equation, x: Array) -> list[Array]:
    kind, lengths = e["fft_type"], tuple(map(int, e["fft_lengths"]))
    if not (x.size and math.prod(e.shape)):
        return [lazy.full(cx, e.shape, e.dtype, elements.constant(e.dtype, 0))]
    if kind in (lax.FftType.RFFT, lax.FftType.IRFFT):
        return interpreter.inline(cx, _of_real if kind == lax.FftType.RFFT else _to_real, x, lengths=lengths)
    for axis in range(x.ndim - len(lengths), x.ndim):
        x = _along(cx, x, axis, -1 if kind == lax.FftType.FFT else 1)
    return [x] if kind == lax.FftType.FFT else interpreter.inline(cx, _divided, x, by=math.prod(lengths))


RULES: dict[str, Rule] = {"fft": _fft}
