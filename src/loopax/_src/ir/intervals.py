"""Arithmetic on intervals: where the result of an op lies, given where its arguments do.

A float may also be NaN, whatever its interval.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType
from loopax._src.ir.core import Apply, Const, Undef, Value
from loopax._src.ir.ops import If

Range = tuple[Any, Any]
"""The least and the greatest value, as Python numbers."""

EITHER, FALSE, TRUE = (0, 1), (0, 0), (1, 1)

_DEEPEST = 12  # ops between a value and those whose bounds are known


class Bounds:
    """Where integers lie on every path, as far as the ops that make them show. Some are `given`."""

    def __init__(self, given: Mapping[Value, Range]) -> None:
        self._given = given
        self._found: dict[Value, Range] = {}

    def __call__(self, x: Value, depth: int = 0) -> Range:
        if isinstance(x, Const):
            return int(x.value), int(x.value)
        if x in self._given:
            return self._given[x]
        if x not in self._found:
            self._found[x] = (depth < _DEEPEST and self._of_op(x, depth + 1)) or dtypes.bounds(x.dtype)
        return self._found[x]

    def tell(self, x: Value, low: int, high: int) -> None:
        self._found[x] = meet(self(x), (low, high))

    def _of_op(self, x: Value, depth: int) -> Range | None:
        op = x.op
        if isinstance(op, If) or x.made_by("select"):
            sides = next(m for m in op.merges if m[0] is x) if isinstance(op, If) else op.operands  # type: ignore[union-attr]
            known = [self(side, depth) for side in sides[1:] if not isinstance(side, Undef)]
            return hull(*known) if known else None
        if not isinstance(op, Apply) or op.kind == "checked" or dtypes.is_float(op.args[-1].dtype):
            return None
        return of_result(op, [self(arg, depth) for arg in op.args])


def beyond(x: float, dtype: DType, direction: int) -> float:
    """The float of `dtype` next to `x`, upwards if `direction` is 1 and downwards if it is -1."""
    with np.errstate(all="ignore"):
        return float(np.nextafter(dtype.type(x), dtype.type(direction * math.inf)))


def flushed(x: Range, dtype: DType) -> Range:
    """`x`, with zero if it has a subnormal, which compiled code may take for zero."""
    tiny = float(np.finfo(dtype).tiny)
    return 0.0 if 0 < x[0] < tiny else x[0], 0.0 if -tiny < x[1] < 0 else x[1]


def is_tracked(dtype: DType) -> bool:
    return not dtypes.is_float(dtype) or dtype in (FLOAT32, FLOAT64)


def of_result(op: Apply, ranges: Sequence[Range]) -> Range | None:
    """The interval of an elementwise op, if one is known. An integer's is known only if it cannot wrap."""
    source, dtype = op.args[-1].dtype, op.result.dtype
    if not (is_tracked(source) and is_tracked(dtype)):
        return None
    if dtypes.is_float(dtype):
        return _of_float(op, ranges)
    if source == BOOL and op.kind in _LOGIC:
        return _LOGIC[op.kind](*ranges)
    if not dtypes.is_float(source):
        found = of_integers(op.kind, *ranges)
        return found if found and dtypes.holds(dtype, *found) else None
    if op.kind != "convert" or dtype == BOOL:
        return None
    least, most = dtypes.bounds(dtype)
    low, high = (int(min(max(x, least), most)) for x in ranges[0])
    return hull((low, high), (0, 0))


def of_integers(kind: str, *ranges: Range) -> Range | None:
    """The interval of an op on integers that have any number of bits."""
    return _INTEGER[kind](*ranges) if kind in _INTEGER else None


def _of_float(op: Apply, ranges: Sequence[Range]) -> Range | None:
    """Rounding keeps order, so the ends of the arguments give those of the result."""
    dtype = op.result.dtype
    if op.kind not in _FLOAT or (op.kind == "div" and ranges[1][0] <= 0 <= ranges[1][1]):
        return None
    if op.kind in ("add", "sub"):  # a product that fuses with it is not rounded first
        ranges = [
            x if isinstance(arg, Const) else (beyond(x[0], dtype, -1), beyond(x[1], dtype, 1))
            for arg, x in zip(op.args, ranges, strict=True)
        ]
    with np.errstate(all="ignore"):
        typed = [np.array(x, arg.dtype) for arg, x in zip(op.args, ranges, strict=True)]
        ends = [float(_FLOAT[op.kind](*corner).astype(dtype)) for corner in itertools.product(*typed)]
    if any(map(math.isnan, ends)):
        return None
    crosses_zero = op.kind == "abs" and ranges[0][0] < 0 < ranges[0][1]
    return flushed((0.0 if crosses_zero else min(ends), max(ends)), dtype)


def _corners(function: Callable[[Any, Any], Any]) -> Callable[[Range, Range], Range]:
    def rule(x: Range, y: Range) -> Range:
        values = [function(*corner) for corner in itertools.product(x, y)]
        return min(values), max(values)

    return rule


def hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def meet(x: Range, y: Range) -> Range:
    """What both hold. If that is nothing, no run gets there, and `x` will do."""
    low, high = max(x[0], y[0]), min(x[1], y[1])
    return (low, high) if low <= high else x


def less(x: Range, y: Range, gap: int) -> Range:
    return TRUE if x[1] + gap <= y[0] else FALSE if x[0] + gap > y[1] else EITHER


def _equal(x: Range, y: Range) -> Range:
    return FALSE if x[1] < y[0] or y[1] < x[0] else TRUE if x[0] == x[1] == y[0] == y[1] else EITHER


def _negated(x: Range) -> Range:
    return 1 - x[1], 1 - x[0]


def _wrap(x: Range, n: Range) -> Range:
    below, above = (x[0], min(x[1], -n[0] - 1)), (max(x[0], 0), x[1])
    wrapped = (max(x[0] + n[0], 0), min(x[1], -1) + n[1]) if x[0] < 0 else above
    return hull(*(part for part in (below, wrapped, above) if part[0] <= part[1]))


def _and(x: Range, y: Range) -> Range:
    highs = [high for low, high in (x, y) if low >= 0]
    return (0, min(highs)) if highs else _or(x, y)


def _or(x: Range, y: Range) -> Range:
    low, high = hull(x, y)
    size = 1 << max(high, ~low).bit_length()
    return 0 if low >= 0 else -size, size - 1


def _floordiv(x: Range, y: Range) -> Range:
    """A zero divisor gives what 1 does, here and in compiled code."""
    divisors = [(max(y[0], 1), max(y[1], 1))] * (y[1] >= 0) + [(y[0], min(y[1], -1))] * (y[0] < 0)
    return hull(*(_corners(operator.floordiv)(x, part) for part in divisors))


def _mod(x: Range, y: Range) -> Range:
    high = max(y[1] - 1, 0)
    return min(y[0] + 1, 0), min(high, x[1]) if x[0] >= 0 else high


def _shift(function: Callable[[Any, Any], Any]) -> Callable[[Range, Range], Range | None]:
    return lambda x, n: _corners(function)(x, n) if n[0] >= 0 and n[1] <= 64 else None


def _shr(x: Range, n: Range) -> Range:
    return _shift(operator.rshift)(x, n) or hull(x, (-(x[0] < 0), 0))


def _fits(kind: str, dtype: DType) -> Callable[[Range, Range], Range]:
    return lambda x, y: TRUE if dtypes.holds(dtype, *_corners(getattr(operator, kind))(x, y)) else EITHER


_LOGIC: dict[str, Callable[..., Range]] = {"not": _negated, "and": _corners(min), "or": _corners(max)}

_INTEGER: dict[str, Callable[..., Range | None]] = {
    "add": _corners(operator.add),
    "sub": _corners(operator.sub),
    "mul": _corners(operator.mul),
    "min": _corners(min),
    "max": _corners(max),
    "neg": lambda x: (-x[1], -x[0]),
    "abs": lambda x: (max(x[0], -x[1], 0), max(x[1], -x[0])),
    "floordiv": _floordiv,
    "div": lambda x, y: _corners(operator.floordiv)(x, y) if y[0] > 0 and x[0] >= 0 else None,
    "mod": _mod,
    "rem": lambda x, y: (0 if x[0] >= 0 else 1 - y[1], y[1] - 1) if y[0] > 0 else None,
    "and": _and,
    "or": _or,
    "xor": _or,
    "shl": _shift(operator.lshift),
    "shr": _shr,
    **{f"{kind}_fits": _fits(kind, INT64) for kind in ("add", "sub", "mul")},
    "umul_fits": _fits("mul", UINT64),
    "assume": lambda x, low, high: meet(x, (low[0], high[1])),
    "lt": lambda x, y: less(x, y, 1),
    "le": lambda x, y: less(x, y, 0),
    "eq": _equal,
    "ne": lambda x, y: _negated(_equal(x, y)),
    "below": lambda x, n: TRUE if x[0] >= 0 and x[1] < n[0] else EITHER,
    "convert": lambda x: x,
    "wrap": _wrap,
    "distance": lambda start, stop: (max(stop[0] - start[1], 0), max(stop[1] - start[0], 0)),
}

_FLOAT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fusable_mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "convert": np.asarray,
    "stop_gradient": np.asarray,
    **{kind: getattr(np, kind) for kind in ("abs", "floor", "ceil", "trunc", "rint")},
}
