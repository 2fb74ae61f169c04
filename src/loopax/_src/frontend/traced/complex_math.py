"""Elementwise primitives on complex numbers, in real arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from loopax._src import ir
from loopax._src.frontend.arrays import elements

Z = tuple[ir.Value, ir.Value]


def _partwise(op: str) -> Callable[..., Z]:
    return lambda b, *zs: (b.op(op, *(z[0] for z in zs)), b.op(op, *(z[1] for z in zs)))


def _divide(b: ir.Builder, z: Z, w: Z) -> Z:
    """The divisor is scaled first, so that its square neither overflows nor vanishes."""
    scale = b.op("stop_gradient", b.op("max", b.op("abs", w[0]), b.op("abs", w[1])))
    zero = b.op("eq", scale, 0)  # then each part is divided by it, as in NumPy
    x, y = (b.op("select", zero, one, b.op("div", part, scale)) for one, part in zip((1, 0), w, strict=True))
    size = b.op("add", b.op("mul", x, x), b.op("mul", y, y))
    real, imag = elements.combine(b, "mul", z, (b.op("div", x, size), b.op("neg", b.op("div", y, size))))
    return b.op("div", real, scale), b.op("div", imag, scale)


# Each takes the builder and pairs of IR values. The comparisons serve keys too.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{op: _partwise(op) for op in ("add", "sub", "neg")},
    "add_any": _partwise("add"),
    "stop_gradient": lambda b, z: z if z[0].dtype.kind == "u" else _partwise("stop_gradient")(b, z),
    "mul": lambda b, z, w: elements.combine(b, "mul", z, w),
    "square": lambda b, z: elements.combine(b, "mul", z, z),
    "div": _divide,
    "real": lambda b, z: z[0],
    "imag": lambda b, z: z[1],
    "conj": lambda b, z: (z[0], b.op("neg", z[1])),
    "abs": lambda b, z: b.op("hypot", *z),
    "eq": lambda b, z, w: b.op("and", *_partwise("eq")(b, z, w)),
    "ne": lambda b, z, w: b.op("or", *_partwise("ne")(b, z, w)),
}


def _times(size: Any, factor: Any) -> Any:
    """A zero factor wins over a size that has overflowed."""
    return jnp.where(factor == 0, factor, size * factor)


def _angle(z: Any, at_limit: Any) -> Any:
    """The imaginary part. A function that has reached its limit ignores it, even if it is not finite."""
    return jnp.where(at_limit & ~jnp.isfinite(z.imag), 0, z.imag)


def _exp(z: Any) -> Any:
    size, angle = lax.exp(z.real), _angle(z, z.real == -math.inf)
    return lax.complex(size * lax.cos(angle), _times(size, lax.sin(angle)))


def _expm1(z: Any) -> Any:
    real = lax.expm1(z.real) * lax.cos(z.imag) - 2 * lax.sin(z.imag / 2) ** 2
    return lax.complex(real, _exp(z).imag)


def _scaled(z: Any, factor: Any) -> Any:
    return lax.complex(z.real * factor, z.imag * factor)


def _log(z: Any) -> Any:
    huge = abs(z) == math.inf  # which it can be for finite parts
    size = lax.log(abs(_scaled(z, jnp.where(huge, 0.5, 1)))) + jnp.where(huge, math.log(2), 0)
    # Next to the unit circle, the rounded modulus has lost the digits that matter.
    is_flat = abs(z.imag) < abs(z.real)
    long, short = jnp.where(is_flat, z.real, z.imag), jnp.where(is_flat, z.imag, z.real)
    near = lax.log1p((long - 1) * (long + 1) + short * short) / 2
    return lax.complex(jnp.where(abs(size) < 0.3, near, size), lax.atan2(z.imag, z.real))


def _log1p(z: Any) -> Any:
    x, y = z.real, z.imag
    real = jnp.where(abs(z) < 0.5, lax.log1p(x * (x + 2) + y * y) / 2, lax.log(abs(z + 1)))
    return lax.complex(real, lax.atan2(y, x + 1))


def _sqrt(z: Any) -> Any:
    x, y = z.real, z.imag
    root = jnp.where(abs(z) > 1, 0.5, 2)  # scaled by its square, the sum neither overflows nor is flushed
    w = _scaled(z, root * root)
    large = lax.sqrt((abs(w) + abs(w.real)) / 2) / root
    small = jnp.where((large == 0) | jnp.isinf(y), y, y / (2 * large))
    sign = jnp.copysign(1, lax.stop_gradient(y))
    return lax.complex(jnp.where(x < 0, sign * small, large), jnp.where(x < 0, sign * large, small))


def _sinh(z: Any) -> Any:
    return lax.complex(lax.sinh(z.real) * lax.cos(z.imag), _times(lax.cosh(z.real), lax.sin(z.imag)))


def _cosh(z: Any) -> Any:
    return lax.complex(lax.cosh(z.real) * lax.cos(z.imag), _times(lax.sinh(z.real), lax.sin(z.imag)))


def _tanh(z: Any) -> Any:
    t, u = lax.tanh(z.real), lax.tan(_angle(z, jnp.isinf(z.real)))
    size = 1 + (t * u) ** 2
    return lax.complex(t * (1 + u * u) / size, u / lax.cosh(z.real) ** 2 / size)


def _turned(z: Any) -> Any:
    return lax.complex(-z.imag, z.real)


def _power(z: Any, w: Any) -> Any:
    w = w.astype(z.dtype)
    return jnp.where(w == 0, 1, jnp.where((z == 0) & (w.real > 0), 0, _exp(w * _log(z))))


# JAX functions of scalars, which take complex numbers apart.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: 1 / _sqrt(z),
    "pow": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: -_turned(_sinh(_turned(z))),
    "cos": lambda z: _cosh(_turned(z)),
    "tan": lambda z: -_turned(_tanh(_turned(z))),
    "sign": lambda z: jnp.where(z == 0, 0, z / abs(z)),
}
