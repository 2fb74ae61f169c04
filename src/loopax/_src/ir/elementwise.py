"""The pure ops on scalars. An `Apply` names one of them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loopax._src.base.dtypes import BOOL, DType

CASTS = ("convert", "bitcast")
"""The ops whose arguments do not tell the dtype of their result."""

TESTING = ("select", "checked")
"""The ops whose first argument is a bool."""


@dataclass(frozen=True)
class Elementwise:
    """A pure op on scalars. It never traps, so it may run where the program would not have run it."""

    arity: int
    kinds: str  # of the dtype that its arguments share
    cost: int = 1  # roughly, in cycles
    fold: Callable[..., Any] | None = None  # on Python numbers; None leaves constants to LLVM
    result: DType | None = None


def _routines(arity: int, cost: int, names: str) -> dict[str, Elementwise]:
    return dict.fromkeys(names.split(), Elementwise(arity, "f", cost))


def _fits(kinds: str, cost: int, function: Callable[[int, int], int]) -> Elementwise:
    low = -(2**63) if kinds == "i" else 0
    return Elementwise(2, kinds, cost, lambda x, y: 0 <= function(x, y) - low < 2**64, BOOL)


ELEMENTWISE: dict[str, Elementwise] = {
    "add": Elementwise(2, "iuf", fold=operator.add),
    "sub": Elementwise(2, "iuf", fold=operator.sub),
    "mul": Elementwise(2, "iuf", fold=operator.mul),
    "neg": Elementwise(1, "iuf", fold=operator.neg),
    "abs": Elementwise(1, "iuf", fold=abs),
    "fma": Elementwise(3, "f"),
    # A product that may fuse with the sum that takes it. `prepare` decides: see Note [One rounding].
    "fusable_mul": Elementwise(2, "f"),
    # On integers, div and rem truncate and the other two floor. A zero divisor counts as 1.
    "div": Elementwise(2, "iuf", 5),
    "rem": Elementwise(2, "iuf", 10),
    "floordiv": Elementwise(2, "iu", 8, lambda x, y: x // (y or 1)),
    "mod": Elementwise(2, "iu", 8, lambda x, y: x % (y or 1)),
    # These two return NaN if either argument is NaN.
    "min": Elementwise(2, "iuf", fold=lambda x, y: x if x < y or x != x else y),
    "max": Elementwise(2, "iuf", fold=lambda x, y: x if x > y or x != x else y),
    "and": Elementwise(2, "biu", fold=operator.and_),
    "or": Elementwise(2, "biu", fold=operator.or_),
    "xor": Elementwise(2, "biu", fold=operator.xor),
    "not": Elementwise(1, "biu", fold=lambda x: not x if isinstance(x, bool) else ~x),
    # A count outside [0, bits) shifts everything out. shr keeps the sign of a signed dtype.
    "shl": Elementwise(2, "iu", fold=lambda x, n: x << (n if 0 <= n < 64 else 64)),
    "shr": Elementwise(2, "iu", fold=lambda x, n: x >> (n if 0 <= n < 64 else 64)),
    "popcount": Elementwise(1, "iu", 3),
    "clz": Elementwise(1, "iu", 3),
    "eq": Elementwise(2, "biuf", fold=operator.eq, result=BOOL),
    "ne": Elementwise(2, "biuf", fold=operator.ne, result=BOOL),
    "lt": Elementwise(2, "biuf", fold=operator.lt, result=BOOL),
    "le": Elementwise(2, "biuf", fold=operator.le, result=BOOL),
    # x == 0, in a guard of the backward sweep. No branch of the value depends on it.
    "is_zero": Elementwise(1, "f", fold=lambda x: x == 0, result=BOOL),
    "select": Elementwise(3, "biuf"),
    # checked(ok, x) is x, which has wrapped unless ok. See Note [Python's integers] in frontend/integers.py.
    "checked": Elementwise(2, "iu", 0),
    # Whether an op on integers of 64 bits is exact.
    "add_fits": _fits("i", 2, operator.add),
    "sub_fits": _fits("i", 2, operator.sub),
    "mul_fits": _fits("i", 4, operator.mul),
    "umul_fits": _fits("u", 4, operator.mul),
    # A float converts to an integer by truncating and saturating, with NaN as 0.
    "convert": Elementwise(1, "biuf"),
    "convert_fits": Elementwise(1, "f", 1, lambda x: -(2**63) <= x < 2**63, BOOL),  # to an int64
    "bitcast": Elementwise(1, "iuf", 0),
    # Index arithmetic has ops of its own, for range analysis to recognise.
    # `wrap` leaves an index that is out of range as it is, so the error needs no second copy of it.
    "wrap": Elementwise(2, "i", 2, lambda i, n: i + n if -n <= i < 0 else i),
    "below": Elementwise(2, "iu", 1, lambda i, n: 0 <= i < n, BOOL),  # n is not negative
    "assume": Elementwise(3, "iu", 0, lambda x, low, high: x),  # x, known to lie in [low, high]
    "distance": Elementwise(2, "i", 2, lambda start, stop: max(stop - start, 0)),  # as an unsigned number
    "rarely": Elementwise(1, "b", 0, lambda x: x),  # x, which a model of cost may take to be false
    "stop_gradient": Elementwise(1, "f", 0, lambda x: x),
    # as_power(z, x, n) is z, which is known to equal x ** n for a constant n < 0. It has the derivative of
    # the power. That of the steps which made z would pass through z * z, and overflow long before z does.
    "as_power": Elementwise(3, "f", 0, lambda z, x, n: z),
    **_routines(1, 1, "floor ceil trunc rint"),
    # signed_like is a copysign that can change only the sign of a zero, so its derivative is 1.
    **_routines(2, 1, "copysign signed_like"),
    **_routines(1, 6, "sqrt"),
    **_routines(1, 15, "exp exp2 expm1 log log2 log10 log1p sin cos tanh"),
    **_routines(1, 30, "tan asin acos atan sinh cosh asinh acosh atanh cbrt erf erfc"),
    **_routines(1, 80, "lgamma gamma digamma"),
    **_routines(2, 40, "pow atan2 hypot"),
    **_routines(2, 300, "zeta"),
}
