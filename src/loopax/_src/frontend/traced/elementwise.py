"""Elementwise primitives, as functions of IR values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from loopax._src import ir
from loopax._src.base import dtypes, jaxprs
from loopax._src.base.dtypes import BOOL
from loopax._src.frontend import scalars
from loopax._src.frontend.arrays import elements, maps
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import bessel, complex_math, interpreter
from loopax._src.frontend.traced.equation import Equation, Rule, unsupported
from loopax._src.frontend.values import Array, Element

V = ir.Value


def _combining(op: str) -> Callable[..., V]:
    return lambda b, x, y: elements.combine(b, op, x, y)


def _division(op: str) -> Callable[..., V]:
    def rule(b: ir.Builder, x: V, y: V) -> V:
        if dtypes.is_float(x.dtype):
            return b.op(op, x, y)
        return b.op("select", b.op("eq", y, 0), -1 if op == "div" else x, b.op(op, x, y))  # as XLA has it

    return rule


def _shift_right(signed: bool) -> Callable[..., V]:
    def rule(b: ir.Builder, x: V, n: V) -> V:
        dtype = dtypes.int_type(x.dtype.itemsize, signed)
        return b.convert(b.op("shr", b.convert(x, dtype), b.convert(n, dtype)), x.dtype)

    return rule


def _sign(b: ir.Builder, x: V) -> V:
    rest = b.op("stop_gradient", x) if dtypes.is_float(x.dtype) else x  # a zero or NaN
    return b.op("select", b.op("lt", x, 0), -1, b.op("select", b.op("lt", 0, x), 1, rest))


def _logistic(b: ir.Builder, x: V) -> V:
    small = b.op("exp", b.op("neg", b.op("abs", x)))  # it cannot overflow, nor can its derivative
    return b.op("div", b.op("select", b.op("lt", x, 0), small, 1), b.op("add", small, 1))


def _polygamma(b: ir.Builder, n: V, x: V) -> V:
    n = b.op("stop_gradient", n)
    order = b.op("add", n, 1)
    size = b.op("mul", b.op("gamma", order), b.op("zeta", order, x))
    higher = b.op("select", b.op("eq", b.op("rem", n, 2), 0), b.op("neg", size), size)
    return b.if_(b.op("eq", n, 0), lambda: [b.op("digamma", x)], lambda: [higher])[0]


def _same(op: str) -> Callable[..., V]:
    return lambda b, *xs: b.op(op, *xs)


_SAME_NAME = """sub neg abs and or xor not eq ne lt le clz floor ceil sqrt cbrt exp exp2 expm1 log log2 log1p
sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc lgamma digamma zeta"""

# Each takes the builder and real scalars.
_REAL: dict[str, Callable[..., Element]] = {
    **{op: _same(op) for op in _SAME_NAME.split()},
    **{op: _combining(op) for op in ("add", "mul", "max", "min")},
    **dict.fromkeys(("fma", "fmuladd"), _same("fma")),
    "add_any": _combining("add"),
    "div": _division("div"),
    "rem": _division("rem"),
    "gt": lambda b, x, y: b.op("lt", y, x),
    "ge": lambda b, x, y: b.op("le", y, x),
    "lt_to": lambda b, x, y: b.op("lt", elements.ordinal(b, x), elements.ordinal(b, y)),
    "le_to": lambda b, x, y: b.op("le", elements.ordinal(b, x), elements.ordinal(b, y)),
    "eq_to": lambda b, x, y: b.op("eq", elements.ordinal(b, x), elements.ordinal(b, y)),
    "shift_left": _same("shl"),
    "shift_right_arithmetic": _shift_right(signed=True),
    "shift_right_logical": _shift_right(signed=False),
    "population_count": _same("popcount"),
    "clamp": lambda b, low, x, high: b.op("min", b.op("max", x, low), high),
    "sign": _sign,
    "is_finite": lambda b, x: b.op("lt", b.op("abs", x), math.inf),
    "square": lambda b, x: b.op("mul", x, x),
    "rsqrt": lambda b, x: b.op("div", 1, b.op("sqrt", x)),
    "pow": lambda b, x, y: b.op("pow", x, b.convert(y, x.dtype)),
    "logistic": _logistic,
    "polygamma": _polygamma,
    "stop_gradient": lambda b, x: b.op("stop_gradient", x) if dtypes.is_float(x.dtype) else x,
    "complex": lambda b, x, y: (x, y),
    "conj": lambda b, x: (x, ir.Const(x.dtype, 0)),
}


def _half_turns(x: Any, cosine: bool) -> Any:
    whole = jnp.round(x)
    rest = x - whole
    near = jnp.sin(math.pi * (0.5 - abs(rest) if cosine else rest))
    return jnp.where(whole % 2 == 0, near, -near)


def _high_half(x: Any, y: Any) -> Any:
    """Of a product of integers, from the products of their halves."""
    half, unsigned = 4 * x.dtype.itemsize, dtypes.int_type(x.dtype.itemsize, signed=False)
    low = unsigned.type(2**half - 1)
    (a, b), (c, d) = ((z.astype(unsigned) >> half, z.astype(unsigned) & low) for z in (x, y))
    middle = a * d + (b * d >> half)
    high = (a * c + (middle >> half) + (b * c + (middle & low) >> half)).astype(x.dtype)
    return high - jnp.where(x < 0, y, 0) - jnp.where(y < 0, x, 0)


def _next_after(x: Any, y: Any) -> Any:
    bits = jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    moved = jax.lax.bitcast_convert_type(jnp.where((x < y) == (x > 0), bits + 1, bits - 1), x.dtype)
    least = jnp.copysign(jax.lax.bitcast_convert_type(jnp.ones_like(bits), x.dtype), y)
    return jnp.where(
        jnp.isnan(x) | jnp.isnan(y), jnp.nan, jnp.where(x == y, y, jnp.where(x == 0, least, moved))
    )


def _expanded(name: str) -> Callable[..., Any]:
    def function(*xs: Any) -> Any:
        dtype = jnp.promote_types(xs[0].dtype, jnp.float32)
        options = {} if name == "erf_inv" else {"dtype": dtype}
        return jaxprs.expansion(name)(*(x.astype(dtype) for x in xs), **options).astype(xs[0].dtype)

    return function


_ITERATIVE = ("igamma", "igammac", "igamma_grad_a", "random_gamma_grad", "regularized_incomplete_beta")

# JAX functions of real scalars, in simpler primitives.
_COMPOSED: dict[str, Callable[..., Any]] = {
    **{name: _expanded(name) for name in ("erf_inv", *_ITERATIVE)},
    "sinpi": functools.partial(_half_turns, cosine=False),
    "cospi": functools.partial(_half_turns, cosine=True),
    "tanpi": lambda x: _half_turns(x, False) / _half_turns(x, True),
    **{
        f"{name}pi": lambda *xs, name=name: getattr(jax.lax, name)(*xs) / math.pi
        for name in ("asin", "acos", "atan", "atan2")
    },
    "log2p1": lambda x: jnp.where(abs(x) < 0.5, jnp.log1p(x) / math.log(2), jnp.log2(1 + x)),
    "exp2m1": lambda x: jnp.where(abs(x) < 1, jnp.expm1(x * math.log(2)), jnp.exp2(x) - 1),
    "mulhi": _high_half,
    "nextafter": _next_after,
    **{f"bessel_i{order}e": functools.partial(bessel.scaled, order) for order in (0, 1)},
}


def apply(cx: Context, name: str, *xs: Element) -> Element:
    """A primitive without parameters, on real or complex scalars."""
    if not any(isinstance(x, tuple) for x in xs):
        return (
            _REAL[name](cx.b, *xs) if name in _REAL else interpreter.on_elements(cx, _COMPOSED[name], *xs)[0]
        )
    if name in complex_math.ARITHMETIC:
        return complex_math.ARITHMETIC[name](cx.b, *xs)
    if name not in complex_math.FUNCTIONS:
        raise unsupported(cx, f"`{name}` of complex numbers")
    return interpreter.on_elements(cx, complex_math.FUNCTIONS[name], *xs)[0]


def _integer_pow(cx: Context, e: Equation, x: Element) -> Element:
    if not isinstance(x, tuple) and dtypes.is_float(x.dtype):
        return scalars.whole_power(cx.b, x, e["y"])
    if e["y"] < 0:  # inverted last, its derivative would pass through the square of the result
        x = apply(cx, "div", elements.constant(e.dtype, 1), x)

    def power(n: int) -> Element:
        if n < 2:
            return x if n else elements.constant(e.dtype, 1)
        square = apply(cx, "square", power(n // 2))
        return apply(cx, "mul", square, x) if n % 2 else square

    return power(abs(e["y"]))


def _one_minus_square(cx: Context, e: Equation, x: Element) -> Element:
    one = elements.constant(e.dtype, 1)
    return apply(cx, "mul", apply(cx, "sub", one, x), apply(cx, "add", one, x))


def _round(cx: Context, e: Equation, x: V) -> V:
    b = cx.b
    if e["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return b.op("rint", x)
    whole = b.op("trunc", x)
    away = b.op("add", whole, b.op("copysign", 1, x))
    return b.op("select", b.op("le", 0.5, b.op("abs", b.op("sub", x, whole))), away, whole)


def _select(cx: Context, e: Equation, which: V, *cases: Element) -> Element:
    result = cases[0]
    for k, case in enumerate(cases[1:], 1):
        result = elements.select(
            cx.b, which if which.dtype == BOOL else cx.b.op("le", k, which), case, result
        )
    return result


def _fewer_bits(x: Any, exponent: int, mantissa: int) -> Any:
    """Rounds to even. What is too large becomes infinite, and what is too small zero."""
    info, word = jnp.finfo(x.dtype), dtypes.int_type(x.dtype.itemsize, signed=False)
    y = x
    if (dropped := info.nmant - mantissa) > 0:
        bits = jax.lax.bitcast_convert_type(x, word)
        bits += (bits >> dropped & 1) + word.type(2 ** (dropped - 1) - 1)
        y = jax.lax.bitcast_convert_type(bits >> dropped << dropped, x.dtype)
    if exponent < info.nexp:
        limit = 2.0**2 ** (exponent - 1)
        y = jnp.copysign(jnp.where(abs(y) >= limit, jnp.inf, jnp.where(abs(y) < 4 / limit, 0, y)), x)
    return jnp.where(jnp.isnan(x), x, y)


def _reduce_precision(cx: Context, e: Equation, x: V) -> Element:
    function = functools.partial(_fewer_bits, exponent=e["exponent_bits"], mantissa=e["mantissa_bits"])
    return interpreter.on_elements(cx, function, x)[0]


def _bitcast(cx: Context, e: Equation, x: V) -> V:
    if x.dtype.itemsize != e.dtype.itemsize:
        raise unsupported(cx, "a bitcast between dtypes of different sizes")
    return cx.b.bitcast(x, e.dtype)


def _term(cx: Context, e: Equation, x: Element, y: Element | None = None) -> Element:
    """A product, or with no `y` a square, that may fuse with its sum."""
    return elements.term(cx.b, *(elements.convert(cx.b, z, e.dtype) for z in (x, x if y is None else y)))


def _polynomial(cx: Context, e: Equation, x: Element, *coefficients: Element) -> Element:
    return functools.reduce(lambda y, c: apply(cx, "add", _term(cx, e, y, x), c), coefficients[::-1])


# Each takes the context, the equation and scalars.
_GENERAL: dict[str, Callable[..., Element]] = {
    **{name: lambda cx, e, *xs: apply(cx, e.name, *xs) for name in (*_REAL, *_COMPOSED, "real", "imag")},
    "mul": lambda cx, e, *xs: apply(cx, "mul", *(elements.convert(cx.b, x, e.dtype) for x in xs)),
    "bitcast_convert_type": _bitcast,
    "integer_pow": _integer_pow,
    "one_minus_square": _one_minus_square,
    "reduce_precision": _reduce_precision,
    "round": _round,
    "select_n": _select,
    "polynomial": _polynomial,
}


def _rule(cx: Context, e: Equation, *xs: Array) -> Array:
    is_product = e.name in ("mul", "square") or (e.name == "integer_pow" and e["y"] == 2)
    function = _term if is_product and e.is_term else _GENERAL[e.name]
    return maps.elementwise(cx, functools.partial(function, cx, e), *xs)


RULES: dict[str, Rule] = dict.fromkeys(_GENERAL, _rule)
RULES["convert_element_type"] = lambda cx, e, x: maps.convert(cx, x, e.dtype)
