"""Lengths that only the running kernel knows.

Note [Lengths]. Every `Length` has a bound. Where arithmetic on shapes, counters and constants gives a modest
one, a new array is a static local that holds so much, which lanes and a GPU can have. Any other is packed:
its strides are computed at run time, and its buffer is as large as it is. See Note [Unbounded locals].

The bound is checked at run time in either case, so nothing here has to be exact.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.dtypes import INT64
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import indices
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Extent, Int, Shape, capacity, is_known, most

Span = tuple[int, int]

_DEEPEST = 16  # ops between a length and what bounds it


def _corners(function: Callable[[int, int], int]) -> Callable[[Span, Span], Span]:
    def rule(x: Span, y: Span) -> Span:
        ends = [function(*corner) for corner in itertools.product(x, y)]
        return min(ends), max(ends)

    return rule


_SPANS: dict[str, Callable[..., Span | None]] = {
    **{kind: _corners(getattr(operator, kind)) for kind in ("add", "sub", "mul")},
    "min": _corners(min),
    "max": _corners(max),
    "convert": lambda x: x,
    "checked": lambda _, x: x,
    "select": lambda _, x, y: (min(x[0], y[0]), max(x[1], y[1])),
    "assume": lambda x, low, high: (max(x[0], low[0]), min(x[1], high[1])),
    "floordiv": lambda x, y: (min(x[0], 0), x[1] // max(y[0], 1)) if min(x[0], y[0]) >= 0 else None,
    "mod": lambda _, y: (0, y[1] - 1) if y[0] > 0 else None,
}


def _span(cx: Context, x: ir.Value, depth: int = 0) -> Span:
    if isinstance(x, ir.Const):
        return int(x.value), int(x.value)
    if x in cx.spans:
        return cx.spans[x]
    if (n := cx.lengths.get(x)) and n.most <= limits.LARGEST_BOUND:
        return 0, n.most
    op = x.made_by(*_SPANS)
    if op and depth < _DEEPEST and not dtypes.is_float(op.args[-1].dtype):
        found = _SPANS[op.kind](*(_span(cx, arg, depth + 1) for arg in op.args))
        if found and dtypes.holds(x.dtype, *found):
            return found
    return (0, 1) if x.dtype == dtypes.BOOL else dtypes.bounds(x.dtype)


def of(cx: Context, n: ir.Value) -> Extent:
    """An integer of any dtype, as the length of an axis. The item fails if it is negative or too large."""
    cx.b.check(cx.b.op("le", 0, n), ir.Failure("ValueError", ("an array cannot have the length ", "")), n)
    known = cx.lengths.get(n)
    bound = known.most if known else max(_span(cx, n)[1], 0)
    length = _within(cx, n, min(bound, cx.most_elements))
    return known or length


def _within(cx: Context, n: ir.Value, bound: int) -> Extent:
    cx.b.check(cx.b.op("le", n, min(bound, dtypes.bounds(n.dtype)[1])), ir.growth.too_long(bound), n)
    return indices.extent(indices.of(cx, n), bound)


def _combined(cx: Context, kind: str, extents: Sequence[Extent], bound: int) -> Extent:
    if is_known(extents):
        return bound
    if len(extents) == 1:
        return extents[0]
    b = cx.b
    result: ir.Value = ir.Const(INT64, kind == "mul")
    for n in extents:
        term = b.convert(indices.value(cx, n), INT64)
        if kind == "mul" and bound >= 2**63:  # it saturates where this factor could overflow
            most_before = b.op("div", 2**62, b.op("max", term, 1)) if cx.index == INT64 else 2**32
            result = b.op("min", result, most_before)
        result = b.op(kind, result, term)
    if bound > cx.most_elements:
        return _within(cx, result, cx.most_elements)
    return indices.extent(indices.of(cx, result), bound)


def total(cx: Context, extents: Sequence[Extent]) -> Extent:
    return _combined(cx, "add", extents, sum(map(most, extents)))


def product(cx: Context, shape: Shape) -> Extent:
    """The number of elements."""
    return _combined(cx, "mul", shape, capacity(shape))


def most_in(cx: Context, shape: Shape) -> int:
    """The most elements that an array of this shape can have in memory."""
    return min(capacity(shape), cx.most_elements) if layouts.is_packed(shape) else capacity(shape)


def packed_strides(
    cx: Context, shape: Shape, dtype: Any, order: layouts.Order | None = None
) -> tuple[Int, ...]:
    """The strides that leave no gap between elements."""
    strides: list[Int] = [0] * len(shape)
    step: Int = pairs.width(dtype)
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, indices.advance(cx, 0, indices.count(shape[axis]), step)
    return tuple(strides)


def strides(cx: Context, shape: Shape, dtype: Any, order: layouts.Order | None = None) -> tuple[Int, ...]:
    """Those of a new array."""
    if layouts.is_packed(shape):
        return packed_strides(cx, shape, dtype, order)
    return layouts.dense_strides(shape, dtype, order)


def _numpys_strides(cx: Context, a: Array) -> Sequence[Int] | None:
    """What the strides of `a` would be, if its storage had no room to spare in its rows."""
    if not layouts.is_padded(a.storage):
        return a.strides
    if a.storage.made is None or not layouts.is_static(a):
        return None
    shape, padded = a.storage.made
    order = sorted(range(len(shape)), key=lambda axis: (-padded[axis], most(shape[axis]) == 1))  # type: ignore[operator]
    # Its dtype may be that of a part, so the least stride gives the width of an element.
    width, packed = padded[order[-1]], packed_strides(cx, shape, cx.index, order)

    def unpadded(stride: Any) -> Int:
        axis = next((axis for axis in order if padded[axis] and stride % padded[axis] == 0), order[-1])
        return indices.advance(cx, 0, stride // max(padded[axis], 1) * width, packed[axis])  # type: ignore[type-var]

    return [*map(unpadded, a.strides)]


def is_contiguous(cx: Context, a: Array) -> ir.Value | None:
    """Whether the elements of `a` would follow one another in NumPy, row by row, if that is known."""
    if layouts.is_dense(a) or not a.size:
        return ir.TRUE
    if (found := _numpys_strides(cx, a)) is None:
        return None
    result: ir.Value = ir.TRUE
    for n, stride, wanted in zip(a.shape, found, packed_strides(cx, a.shape, a.dtype), strict=True):
        if stride != wanted:
            fits = cx.b.op("or", indices.test(cx, "le", n, 1), indices.test(cx, "eq", stride, wanted))
            result = cx.b.op("and", result, fits)
    return result


def scalars_used(cx: Context, shape: Shape, dtype: Any, order: layouts.Order | None) -> ir.Value | None:
    """How much of its buffer a new array takes, if that varies. The item fails unless the array fits."""
    if is_known(shape):
        return None
    if layouts.is_packed(shape):
        return indices.value(cx, product(cx, (*shape, 2) if pairs.width(dtype) == 2 else shape))
    outer = order[0] if order else 0
    used = indices.advance(
        cx, 0, indices.count(shape[outer]), layouts.dense_strides(shape, dtype, order)[outer]
    )
    return None if isinstance(used, int) else used
