"""Which products may fuse with a sum.

Note [One rounding]. An array is computed again wherever it is read, and a helper wherever it is called, and
all those copies must round alike. So whether a product fuses depends on the source alone: it does where it is
written as a term of a sum, as in `a * b + c`, since nothing else can see it there. Only such a product is a
`fusable_mul`. Any other is rounded, whatever reads it.
"""

from dataclasses import dataclass
from typing import Any

from loopax._src import ir
from loopax._src.base.dtypes import FLOAT32, FLOAT64
from loopax._src.base.errors import Location
from loopax._src.frontend import layouts, operators, scalars, ufuncs
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Num, extents_of, has_pairs, is_number


@dataclass(frozen=True)
class Term:
    """A product of floats that waits for the sum that takes it."""

    factors: tuple[Any, Any]
    location: Location | None


def _is_real(x: Any) -> bool:
    return is_number(x) or (isinstance(x, Array) and not has_pairs(x))


def _is_constant(x: Any) -> bool:
    return isinstance(x.value, ir.Const) if isinstance(x, Num) else not isinstance(x, Array)


def term(cx: Context, name: str, x: Any, y: Any) -> Term | None:
    """The operator `name` as a term, if it is a product that can fuse."""
    if name == "pow" and type(y) is int and y == 2:
        name, y = "mul", x
    if name != "mul" or not (_is_real(x) and _is_real(y)) or (_is_constant(x) and _is_constant(y)):
        return None
    return Term((x, y), cx.b.location) if scalars.common(cx, x, y).dtype in (FLOAT32, FLOAT64) else None


def with_present_factors(cx: Context, t: Term) -> Term:
    """`t`, safe from writes that come before its sum."""
    x, y = (
        lazy.copy(cx, z, order=layouts.order_of(z)) if isinstance(z, Array) and z.access.may_change else z
        for z in t.factors
    )
    return Term((x, y), t.location)


def resolve(cx: Context, t: Any, partner: Any) -> Any:
    """The value of `t`, if it is a term, for its sum with `partner`."""
    if not isinstance(t, Term):
        return t

    def multiply(x: Any, y: Any) -> Num:
        return scalars.apply(cx, "fusable_mul", scalars.common(cx, x, y), x, y)

    outer, cx.b.location = cx.b.location, t.location
    others = partner.factors if isinstance(partner, Term) else (partner,)
    # A product that is broadcast may be stored for some of its readers, and not for others.
    if all(map(_is_real, others)) and not any(_repeats(t, other) for other in others):
        product = ufuncs.apply(cx, multiply, *t.factors)
    else:
        product = operators.binary(cx, "mul", *t.factors)
    cx.b.location = outer
    return product


def _repeats(t: Term, other: Any) -> bool:
    """Whether `t` is an array that lacks an axis of `other`."""
    shapes = [extents_of(x)[::-1] for x in t.factors]
    lacks = (
        n != 1 and all(shape[k : k + 1] in ((), (1,)) for shape in shapes)
        for k, n in enumerate(extents_of(other)[::-1])
    )
    return any(shapes) and any(lacks)
