"""Algebra that is exact for every input, NaN and -0 included."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, DType
from loopax._src.ir.core import FALSE, TRUE, Const, Undef, Value
from loopax._src.ir.elementwise import CASTS, ELEMENTWISE

if TYPE_CHECKING:
    from loopax._src.ir.builder import Builder


def simplify(b: Builder, kind: str, args: tuple[Value, ...], dtype: DType) -> Value | None:
    """A simpler value that equals `kind(*args)`, if there is one."""
    if (
        type(args[0]) is Const
        and (evaluate := ELEMENTWISE[kind].fold)
        and all(type(x) is Const for x in args)
    ):
        return Const(dtype, evaluate(*(number(arg) for arg in args)))
    if kind in CASTS:
        return _cast(b, kind, args[0], dtype)
    rule = _RULES.get(kind)
    return rule(b, *args) if rule else None


def number(value: Value) -> float | None:
    return value.value if isinstance(value, Const) else None


def _cast(b: Builder, kind: str, x: Value, dtype: DType) -> Value | None:
    if x.dtype == dtype:
        return x
    if isinstance(x, Undef):
        return Undef(dtype)
    if isinstance(x, Const):
        if kind == "bitcast":
            folded = np.array(x.value, x.dtype).view(dtype).item()
            return Const(dtype, folded) if folded == folded else None  # a NaN would lose its bits
        if dtypes.is_float(x.dtype) and dtypes.is_int(dtype):
            low, high = dtypes.bounds(dtype)
            return Const(dtype, 0 if math.isnan(x.value) else min(max(x.value, low), high))
        return Const(dtype, x.value)
    inner = x.made_by("convert")
    if kind == "convert" and inner and dtypes.is_int(x.dtype):
        source = inner.args[0]
        is_whole = not dtypes.is_float(source.dtype)
        keeps_bits = (
            dtypes.is_int(source.dtype) and dtypes.is_int(dtype) and dtype.itemsize <= x.dtype.itemsize
        )
        if keeps_bits or (is_whole and dtypes.holds(x.dtype, *dtypes.bounds(source.dtype))):
            return b.convert(source, dtype)
    return None


def _is_minus_zero(x: Value) -> bool:
    return isinstance(x, Const) and x.value == 0 and math.copysign(1, x.value) < 0


def _add(b: Builder, x: Value, y: Value) -> Value | None:
    if dtypes.is_float(x.dtype):
        return y if _is_minus_zero(x) else x if _is_minus_zero(y) else None
    if isinstance(x, Const):
        return b.op("add", y, x)
    if not isinstance(y, Const):
        return None
    if y.value == 0:
        return x
    if (inner := x.made_by("add")) and isinstance(inner.args[1], Const):
        return b.op("add", inner.args[0], y.value + inner.args[1].value)
    return None


def _sub(b: Builder, x: Value, y: Value) -> Value | None:
    return b.op("add", x, -y.value) if isinstance(y, Const) and dtypes.is_int(y.dtype) else None


def _mul(b: Builder, x: Value, y: Value) -> Value | None:
    if isinstance(x, Const):
        return b.op("mul", y, x)
    if (factor := number(y)) == 1:
        return x
    if factor == -1:
        return b.op("neg", x)
    return y if factor == 0 and dtypes.is_int(x.dtype) else None


def _div(b: Builder, x: Value, y: Value) -> Value | None:
    if isinstance(x, Const) and isinstance(y, Const) and y.value and dtypes.is_float(y.dtype):
        return Const(x.dtype, x.value / y.value)
    return x if number(y) == 1 else None


def _exponent_of_two(y: Value) -> int | None:
    is_power = isinstance(y, Const) and y.value > 0 and y.value.bit_count() == 1
    return int(math.log2(y.value)) if isinstance(y, Const) and is_power else None


def _floordiv(b: Builder, x: Value, y: Value) -> Value | None:
    shift = _exponent_of_two(y)
    return None if shift is None else b.op("shr", x, shift) if shift else x


def _mod(b: Builder, x: Value, y: Value) -> Value | None:
    shift = _exponent_of_two(y)
    return None if shift is None else b.op("and", x, (1 << shift) - 1)


def _involution(kind: str) -> Callable[[Builder, Value], Value | None]:
    return lambda b, x: inner.args[0] if (inner := x.made_by(kind)) else None


def _logic(neutral: Const) -> Callable[[Builder, Value, Value], Value | None]:
    def rule(b: Builder, x: Value, y: Value) -> Value | None:
        for one, other in ((x, y), (y, x)):
            if isinstance(one, Const) and one.dtype == BOOL:
                return other if one == neutral else one
        return x if x is y else None

    return rule


def _select(b: Builder, c: Value, x: Value, y: Value) -> Value | None:
    if c == TRUE or isinstance(y, Undef) or x == y:
        return x
    if c == FALSE or isinstance(x, Undef):
        return y
    if inner := c.made_by("not"):
        return b.op("select", inner.args[0], y, x)
    if x.dtype != BOOL:
        return None
    if isinstance(y, Const) or y is c:
        return b.op("or", b.op("not", c), x) if y == TRUE else b.op("and", c, x)
    if isinstance(x, Const) or x is c:
        return b.op("and", b.op("not", c), y) if x == FALSE else b.op("or", c, y)
    return None


_RULES: dict[str, Callable[..., Value | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "floordiv": _floordiv,
    "mod": _mod,
    "neg": _involution("neg"),
    "not": _involution("not"),
    "and": _logic(TRUE),
    "or": _logic(FALSE),
    "select": _select,
    "checked": lambda b, ok, x: x if ok == TRUE else None,
    "assume": lambda b, x, low, high: x if isinstance(x, Const) else None,
}
