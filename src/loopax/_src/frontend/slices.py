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


def width(key: slice) -> int:
    """How far a forward slice stops from its start, if that is a constant, as in x[i:i + 3]. Otherwise 0."""
    is_forward = key.step is None or (isinstance(key.step, int) and key.step > 0)
    if not (is_forward and isinstance(key.start, Num) and isinstance(key.stop, Num)):
        return 0
    terms = ir.linear_form(key.stop.value)
    terms.subtract(ir.linear_form(key.start.value))
    gap = terms.pop(None, 0)
    return 0 if any(terms.values()) else gap


def of_width(
    cx: Context, key: slice, start: ir.Value, size: int, extent: int, tests: list[ir.Value] | None
) -> tuple[ir.Value, Extent, ir.Value | int]:
    """See Note [Short slices] in versions.py."""
    b, step = cx.b, key.step or 1
    stop, count = b.op("add", start, size), len(range(0, size, step))
    position = b.op("wrap", start, extent) if dtypes.is_signed(start.dtype) else start
    fits = b.op(
        "and", b.op("below", position, max(extent - (size - 1) // step * step, 0)), b.op("ne", stop, 0)
    )
    if step > 1:
        fits = b.op("and", fits, b.op("eq", b.op("lt", start, 0), b.op("lt", stop, 0)))
    if key.stop.dtype.itemsize < stop.dtype.itemsize:  # then it can wrap within the axis
        exact, stop = stop, b.convert(key.stop.value, stop.dtype)
        fits = b.op("and", fits, b.op("eq", stop, exact))
    if tests is not None:
        tests.append(fits)
    elif fits not in cx.whole_slices:
        if _is_cut(cx, key.start.value, size, extent):
            first, length, _ = clamp(cx, key, extent)
            return first, Length(length.value, count), step
        advice = f"; to cut it short, stop at min(..., {extent})"
        text = ("slice ", ":", f" does not lie within an axis of size {extent}{advice}")
        b.check(fits, ir.Failure("IndexError", text), start, stop)
    return position, count, step


def _is_cut(cx: Context, start: ir.Value, size: int, extent: int) -> bool:
    frame, (low, high) = cx.reading, cx.bounds(start)
    if cx.hints.refuses_short_slices or frame.source.is_library or _is_loaded(start):
        return False
    if low >= 0 and high + size <= extent:
        return False
    if (site := (frame.caller, frame.active[-1])) not in cx.hints.short_slices:
        cx.hints.short_slices.add(site)
        cx.hints.is_stale = True
    return True


def _is_loaded(x: ir.Value) -> bool:
    found = [x]
    for value in found:
        found += set(value.op.args) - set(found) if isinstance(value.op, ir.Apply) else ()
    return any(isinstance(value.op, ir.Load) and value.op.buffer.buffer.size > 1 for value in found)
