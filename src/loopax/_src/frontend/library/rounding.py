"""Rounding to a number of decimal digits."""

from typing import Any

import jax.numpy as jnp

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import cast, kind_of
from loopax._src.frontend.values import static_int


def round_to(cx: Context, x: Any, decimals: Any, exact: bool = False) -> Any:
    """Scales, takes the nearest even integer and scales back, as NumPy does. With `exact`, it is Python's."""
    b, digits, kind = cx.b, static_int(decimals), kind_of(cx, x)
    if digits is None or (digits < 0 and not dtypes.is_float(kind.dtype)):
        raise KernelError("This rounding is not supported.", "Scale the number, round it, and scale it back.")
    if kind.dtype == dtypes.BOOL:  # Python gives an int, and NumPy a float
        return kind.number(cast(cx, x, cx.int if exact else dtypes.FLOAT32))
    if dtypes.is_int(kind.dtype):
        return x
    value, scale = cast(cx, x, kind.dtype), ir.Const(kind.dtype, float(f"1e{abs(digits)}"))
    forth, back = ("mul", "div") if digits >= 0 else ("div", "mul")
    scaled = b.op(forth, value, scale)
    whole = b.op("rint", scaled)
    if not exact:
        return kind.number(b.op(back, whole, scale))

    # Scaling may round a number onto a tie, as it does 0.15 * 10. What it lost then decides.
    minus = b.op("neg", scaled)
    lost = b.op("fma", value, scale, minus) if digits >= 0 else b.op("fma", minus, scale, value)
    false_tie = b.op("and", b.op("eq", b.op("abs", b.op("sub", scaled, whole)), 0.5), b.op("ne", lost, 0))
    nearer = b.op("select", b.op("lt", lost, 0), b.op("floor", scaled), b.op("ceil", scaled))
    whole = b.op("select", false_tie, nearer, whole)
    rounded = b.op("select", b.op("eq", whole, 0), whole, b.op(back, whole, scale))  # the scale may be inf
    has_digits = b.op("lt", b.op("abs", scaled), 2 / float(jnp.finfo(kind.dtype).eps))
    return kind.number(b.op("select", has_digits, rounded, b.op("stop_gradient", value)))
