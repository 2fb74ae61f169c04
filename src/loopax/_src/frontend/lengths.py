"""NumPy's rules for lengths that are known only at run time. See Note [Ragged arrays] in ragged.py."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend import views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Extent, Extents, Length, Num
from loopax._src.frontend.views import Shape


def are_known(shape: Extents) -> TypeGuard[Shape]:
    return all(isinstance(n, int) for n in shape)


def most(n: Extent) -> int:
    return n if isinstance(n, int) else n.most


def room(shape: Sequence[Extent]) -> Shape:
    """The static shape that holds an array of `shape`, whatever its lengths."""
    return tuple(map(most, shape))


def value(cx: Context, n: Extent) -> ir.Value:
    return ir.Const(cx.index, n) if isinstance(n, int) else n.value


def size(cx: Context, shape: Sequence[Extent]) -> Any:
    """The number of elements, as the kernel's own code sees it."""
    if are_known(shape := tuple(shape)):
        return math.prod(shape)
    dtype = cx.int if dtypes.holds(cx.int, 0, math.prod(room(shape))) else dtypes.INT64
    factors = (cx.b.convert(value(cx, n), dtype) for n in shape)
    return Num(functools.reduce(functools.partial(cx.b.op, "mul"), factors), weak=True)


def sliced(cx: Context, key: slice, extent: Extent) -> tuple[ir.Value, Length, ir.Value]:
    """The start, the length and the step of a slice whose parts are None, integers or integer `Num`s."""
    b, n, limit = cx.b, value(cx, extent), max(most(extent), 1)

    def near(x: Any, reach: int) -> ir.Value:
        """`x` as an index. Beyond `reach` on either side, every number means the same."""
        if isinstance(x, int):
            return ir.Const(cx.index, min(max(x, -reach), reach))
        if x.dtype != cx.index:
            lowest, highest = dtypes.bounds(x.dtype)
            x = Num(b.op("min", b.op("max", x.value, max(lowest, -reach)), min(highest, reach)))
        return b.convert(x.value, cx.index)

    step = b.op("max", near(1 if key.step is None else key.step, limit), -limit)
    b.check(b.op("ne", step, 0), ir.Failure("ValueError", ("slice step cannot be zero",)))
    up = b.op("lt", 0, step)
    low = b.op("select", up, 0, ir.Const(cx.index, -1))
    high = b.op("select", up, n, b.op("sub", n, 1))

    def bound(x: Any, forwards: ir.Value, backwards: ir.Value) -> ir.Value:
        if x is None:
            return b.op("select", up, forwards, backwards)
        return b.op("min", b.op("max", b.op("wrap", near(x, limit + 1), n), low), high)

    start, stop = bound(key.start, low, high), bound(key.stop, high, low)
    span = b.op("max", b.op("select", up, b.op("sub", stop, start), b.op("sub", start, stop)), 0)
    count = b.op("add", b.op("floordiv", b.op("sub", span, 1), b.op("abs", step)), 1)
    return start, Length(count, most(extent)), step


def require_equal(cx: Context, n: Extent, m: Extent, failure: ir.Failure) -> None:
    if n != m:
        both = value(cx, n), value(cx, m)
        cx.b.check(cx.b.op("eq", *both), failure, *both)


def common_shape(cx: Context, *shapes: Extents) -> Extents:
    """What the shapes broadcast to, if they do. `stride` checks that."""

    def common(n: Extent, m: Extent) -> Extent:
        if isinstance(n, int) and isinstance(m, int):
            return views.common_shape((n,), (m,))[0]
        if isinstance(n, Length) and isinstance(m, Length) and n != m:
            return Length(cx.b.op("select", cx.b.op("eq", n.value, 1), m.value, n.value), max(n.most, m.most))
        return m if n == 1 or (isinstance(m, int) and m != 1) else n

    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(common, axis) for axis in axes)[::-1]


def stride(cx: Context, n: Extent, wanted: Extent) -> ir.Value:
    """How far an index into `n` elements moves when they are broadcast to `wanted`: by 1, or not at all."""
    if n in (wanted, 1):
        return ir.Const(cx.index, n != 1)
    b, both = cx.b, (value(cx, n), value(cx, wanted))
    failure = ir.Failure("ValueError", ("could not broadcast an axis of length ", " to length ", ""))
    b.check(b.op("or", b.op("eq", *both), b.op("eq", both[0], 1)), failure, *both)
    return b.convert(b.op("ne", both[0], 1), cx.index)
