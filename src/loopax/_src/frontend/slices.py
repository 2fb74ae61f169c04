"""Python's rules for a slice whose bounds, or whose axis, are known only at run time."""

from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend.arrays import indices
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Extent, Length, Num, most


def clamp(cx: Context, key: slice, extent: Extent) -> tuple[ir.Value, Length, ir.Value]:
    """The start, the length and the step of a slice whose parts are None, integers or integer `Num`s."""
    b, n, limit = cx.b, indices.value(cx, extent), max(most(extent), 1)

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
