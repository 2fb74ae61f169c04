"""The derivative of each elementwise op. An op without a row has none: its result is piecewise constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from loopax._src import ir
from loopax._src.base.dtypes import FLOAT32, FLOAT64, is_float


class Term:
    """An IR value with arithmetic operators, so that a row reads as mathematics."""

    def __init__(self, b: ir.Builder, value: ir.Value) -> None:
        self.b, self.value = b, value

    def op(self, kind: str, *operands: Term | float) -> Term:
        return Term(self.b, self.b.op(kind, *(x.value if isinstance(x, Term) else x for x in operands)))

    def __call__(self, kind: str, *others: Term | float) -> Term:
        return self.op(kind, self, *others)

    def __neg__(self) -> Term:
        return self("neg")

    def __add__(self, other: Term | float) -> Term:
        return self("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.op("sub", other, self)

    def __mul__(self, other: Term | float) -> Term:
        return self("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self("div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.op("div", other, self)

    def where(self, x: Term | float, y: Term | float, like: Term) -> Term:
        x, y = (z if isinstance(z, Term) else Term(self.b, ir.Const(like.value.dtype, z)) for z in (x, y))
        return self("select", x, y)


def add(b: ir.Builder, x: ir.Value | None, y: ir.Value) -> ir.Value:
    """A sum of tangents. No branch depends on how those round, so they fuse wherever they can."""
    if x is None:
        return y
    for product, rest in ((y, x), (x, y)):
        if (op := product.made_by("mul")) and y.dtype in (FLOAT32, FLOAT64):
            return b.op("fma", *op.args, rest)
    for guarded, rest in ((y, x), (x, y)):  # one masked multiply-add, where the machine has those
        if (op := guard_of(guarded)) and op.args[2].made_by("mul"):
            return b.op("select", op.args[0], rest, add(b, rest, op.args[2]))
    return b.op("sub", x, op.args[0]) if (op := y.made_by("neg")) else b.op("add", x, y)


def guard_of(x: ir.Value) -> ir.Apply | None:
    """The op that makes `x` zero where a cotangent is. See Note [Unused values] in reverse/linearity.py."""
    op = x.made_by("select")
    return op if op and op.args[0].made_by("is_zero") and op.args[1] == ir.Const(x.dtype, 0) else None


def _share(t: Term, z: Term, mine: Term, other: Term) -> Term:
    """The chosen argument of `min` or `max` takes the whole derivative, and at a tie each takes half."""
    return mine("eq", z).where(other("eq", z).where(t * 0.5, t, t), 0, t)


def _is_fixed(y: ir.Value) -> bool:
    """Whether the exponent `y` comes from a constant or an integer, perhaps through `_pow_base`."""
    while (op := y.made_by("select", "sub")) and isinstance(op.args[1], ir.Const):
        y = op.args[2 if op.kind == "select" else 0]
    return isinstance(y, ir.Const) or bool((op := y.made_by("convert")) and not is_float(op.args[0].dtype))


def _pow_base(t: Term, z: Term, x: Term, y: Term) -> Term:
    """At y = 0 the slope is 0, even if x**-1 is infinite. But its own derivative by y is that x**-1."""
    flat = y("eq", 0)
    if not _is_fixed(y.value):
        flat = flat("and", x("abs")("lt", float(jnp.finfo(x.value.dtype).tiny)))
    return t * y * x("pow", flat.where(0, y - 1, y))


def _pow_exponent(t: Term, z: Term, x: Term, y: Term) -> Term:
    return t * (z * x("eq", 0).where(1, x, x)("log"))


def _atan2(t: Term, side: Term, y: Term, x: Term) -> Term:
    """It divides twice by the radius, whose square could overflow or vanish."""
    radius = y("hypot", x)
    return t * (side / radius / radius)


def _tanh(t: Term, z: Term, x: Term) -> Term:
    """The usual 1 - z * z has no correct digit once z rounds to 1."""
    small = (x("abs") * -2)("exp")
    return t * (small * 4 / ((small + 1) * (small + 1)))


def _zeta(x: Term, s: Term | float) -> Term:
    return x.op("zeta", s, x)


_ERF = 2 / math.sqrt(math.pi)
Partial = Callable[..., Term]
"""Takes the argument's tangent t, the result z and the arguments. It must be linear in t."""

PARTIALS: dict[str, Sequence[Partial | None]] = {
    "add": [lambda t, *_: t, lambda t, *_: t],
    "sub": [lambda t, *_: t, lambda t, *_: -t],
    "neg": [lambda t, *_: -t],
    "mul": [lambda t, z, x, y: t * y, lambda t, z, x, y: t * x],
    "fma": [lambda t, z, x, y, _: t * y, lambda t, z, x, y, _: t * x, lambda t, *_: t],
    "div": [lambda t, *_: t, lambda t, z, x, y: t * -z],  # then both are divided by y
    "rem": [lambda t, *_: t, lambda t, z, x, y: t * -((x - z) / y)("rint")],
    "abs": [lambda t, z, x: x("lt", 0).where(-t, t, t)],
    "min": [lambda t, z, x, y: _share(t, z, x, y), lambda t, z, x, y: _share(t, z, y, x)],
    "max": [lambda t, z, x, y: _share(t, z, x, y), lambda t, z, x, y: _share(t, z, y, x)],
    "copysign": [lambda t, z, x, y: t * (t.op("copysign", 1, x) * t.op("copysign", 1, y)), None],
    "signed_like": [lambda t, *_: t, None],
    "sqrt": [lambda t, z, x: t * (1 / z * 0.5)],
    "cbrt": [lambda t, z, x: t / (z * z * 3)],
    "exp": [lambda t, z, x: t * z],
    "exp2": [lambda t, z, x: t * (z * math.log(2))],
    "expm1": [lambda t, z, x: t * x("exp")],
    "log": [lambda t, z, x: t / x],
    "log2": [lambda t, z, x: t * (1 / math.log(2) / x)],
    "log10": [lambda t, z, x: t * (1 / math.log(10) / x)],
    "log1p": [lambda t, z, x: t / (x + 1)],
    "pow": [_pow_base, _pow_exponent],
    "as_power": [None, lambda t, z, _, x, n: t * (z * (1 / x * n)), None],
    "sin": [lambda t, z, x: t * x("cos")],
    "cos": [lambda t, z, x: t * -x("sin")],
    "tan": [lambda t, z, x: t * (z * z + 1)],
    "asin": [lambda t, z, x: t / ((1 - x) * (x + 1))("sqrt")],
    "acos": [lambda t, z, x: t / -((1 - x) * (x + 1))("sqrt")],
    "atan": [lambda t, z, x: t / (x * x + 1)],
    "atan2": [lambda t, z, y, x: _atan2(t, x, y, x), lambda t, z, y, x: _atan2(t, -y, y, x)],
    "sinh": [lambda t, z, x: t * x("cosh")],
    "cosh": [lambda t, z, x: t * x("sinh")],
    "tanh": [_tanh],
    "asinh": [lambda t, z, x: t / x("hypot", 1)],
    "acosh": [lambda t, z, x: t / ((x - 1)("sqrt") * (x + 1)("sqrt"))],
    "atanh": [lambda t, z, x: t / ((1 - x) * (x + 1))],
    "hypot": [
        lambda t, z, x, y: t * (x / z("eq", 0).where(1, z, z)),
        lambda t, z, x, y: t * (y / z("eq", 0).where(1, z, z)),
    ],
    "erf": [lambda t, z, x: t * ((-x * x)("exp") * _ERF)],
    "erfc": [lambda t, z, x: t * ((-x * x)("exp") * -_ERF)],
    "lgamma": [lambda t, z, x: t * x("digamma")],
    "gamma": [lambda t, z, x: t * (z * x("digamma"))],
    "digamma": [lambda t, z, x: t * _zeta(x, 2)],
    "zeta": [lambda t, z, s, q: t * math.nan, lambda t, z, s, q: t * (-s * _zeta(q, s + 1))],
}


def tangent(
    b: ir.Builder, op: ir.Apply, z: ir.Value, args: list[ir.Value], tangents: list[Any]
) -> ir.Value | None:
    """The tangent of `z = op(*args)`. A tangent of None is zero."""
    if op.kind == "convert":
        return tangents[0] and b.convert(tangents[0], z.dtype)
    if op.kind == "select":
        return b.op("select", args[0], *(t or ir.Const(z.dtype, 0) for t in tangents[1:]))
    if op.kind == "div" and args[0] == ir.Const(z.dtype, 1):  # which needs no further division
        return tangents[1] and (Term(b, tangents[1]) * Term(b, z) * -Term(b, z)).value
    total = None
    for partial, t in zip(PARTIALS[op.kind], tangents, strict=True):
        if partial is not None and t is not None:
            total = add(b, total, partial(*(Term(b, x) for x in (t, z, *args))).value)
    return b.op("div", total, args[1]) if total and op.kind == "div" else total


def differentiable_args(op: ir.Apply) -> Sequence[ir.Value]:
    if op.kind in ("convert", "select"):
        return op.args
    return [arg for arg, partial in zip(op.args, PARTIALS.get(op.kind, ()), strict=False) if partial]
