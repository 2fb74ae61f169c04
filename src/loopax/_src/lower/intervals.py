"""Arithmetic on intervals: where the result of an op lies, given where its arguments do.

A float may also be NaN, whatever its interval.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT32, FLOAT64, DType

Range = tuple[Any, Any]
"""The least and the greatest value, as Python numbers."""

EITHER, FALSE, TRUE = (0, 1), (0, 0), (1, 1)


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


def of_result(op: ir.Apply, ranges: Sequence[Range]) -> Range | None:
    """The interval of an elementwise op, if one is known. An integer's is known only if it cannot wrap."""
    source, dtype = op.args[-1].dtype, op.result.dtype
    if not (is_tracked(source) and is_tracked(dtype)):
        return None
    if dtypes.is_float(dtype):
        return _of_float(op, ranges)
    if not dtypes.is_float(source):
        found = _INTEGER[op.kind](*ranges) if op.kind in _INTEGER else None
        return found if found and dtypes.holds(dtype, *found) else None
    if op.kind != "convert" or dtype == BOOL:
        return None
    least, most = dtypes.bounds(dtype)
    low, high = (int(min(max(x, least), most)) for x in ranges[0])
    return hull((low, high), (0, 0))


def _of_float(op: ir.Apply, ranges: Sequence[Range]) -> Range | None:
    """Rounding keeps order, so the ends of the arguments give those of the result."""
    dtype = op.result.dtype
    if op.kind not in _FLOAT or (op.kind == "div" and ranges[1][0] <= 0 <= ranges[1][1]):
        return None
    if op.kind in ("add", "sub"):  # a product that fuses with it is not rounded first
        ranges = [
            x if isinstance(arg, ir.Const) else (beyond(x[0], dtype, -1), beyond(x[1], dtype, 1))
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


def _and(x: Range, y: Range) -> Range | None:
    highs = [high for low, high in (x, y) if low >= 0]
    return (0, min(highs)) if highs else None


def _or(x: Range, y: Range) -> Range | None:
    return (0, (1 << max(x[1], y[1]).bit_length()) - 1) if min(x[0], y[0]) >= 0 else None


def _shift(function: Callable[[Any, Any], Any]) -> Callable[[Range, Range], Range | None]:
    return lambda x, n: _corners(function)(x, n) if n[0] >= 0 and n[1] < 64 else None


_INTEGER: dict[str, Callable[..., Range | None]] = {
    "add": _corners(operator.add),
    "sub": _corners(operator.sub),
    "mul": _corners(operator.mul),
    "min": _corners(min),
    "max": _corners(max),
    "neg": lambda x: (-x[1], -x[0]),
    "abs": lambda x: (max(x[0], -x[1], 0), max(x[1], -x[0])),
    "floordiv": lambda x, y: _corners(operator.floordiv)(x, y) if y[0] > 0 else None,
    "div": lambda x, y: _corners(operator.floordiv)(x, y) if y[0] > 0 and x[0] >= 0 else None,
    "mod": lambda x, y: (0, y[1] - 1) if y[0] > 0 else None,
    "rem": lambda x, y: (0 if x[0] >= 0 else 1 - y[1], y[1] - 1) if y[0] > 0 else None,
    "and": _and,
    "or": _or,
    "xor": _or,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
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
