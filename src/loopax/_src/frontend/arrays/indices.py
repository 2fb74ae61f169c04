"""Arithmetic on positions and lengths, which stay Python integers for as long as they are constants."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Extent, Index, Int, Length, Shape, is_known, most


def of(cx: Context, i: Int) -> Int:
    """An integer of any dtype, as a position."""
    if isinstance(i, int):
        return i
    return int(i.value) if isinstance(i, ir.Const) else cx.b.convert(i, cx.index)


def value(cx: Context, i: Int | Length) -> ir.Value:
    if isinstance(i, int):
        return ir.Const(cx.index, i)
    return i.value if isinstance(i, Length) else i


def count(n: Extent) -> Int:
    return n if isinstance(n, int) else n.value


def op(cx: Context, kind: str, x: Int, y: Int) -> Int:
    if isinstance(x, int) and isinstance(y, int) and (fold := ir.ELEMENTWISE[kind].fold):
        return fold(x, y)
    return of(cx, cx.b.op(kind, x, y))


def test(cx: Context, kind: str, x: Int | Length, y: Int | Length) -> ir.Value:
    return cx.b.op(kind, value(cx, x), value(cx, y))


def advance(cx: Context, start: Int, times: Int, step: Int) -> Int:
    """start + times * step"""
    if times == 0 or step == 0:
        return start
    moved = times if step == 1 else op(cx, "mul", times, step)
    return moved if start == 0 else op(cx, "add", start, moved)


def dot(cx: Context, start: Int, index: Iterable[Int], steps: Iterable[Int]) -> Int:
    for i, step in zip(index, steps, strict=True):
        start = advance(cx, start, i, step)
    return start


def ravel(cx: Context, index: Index, shape: Shape) -> Int:
    """The position of `index` in row-major order."""
    flat: Int = 0
    for i, n in zip(index, shape, strict=True):
        flat = advance(cx, i, flat, count(n))
    return flat


def unravel(cx: Context, flat: Int, shape: Shape) -> Index:
    index = []
    for n in map(count, shape[:0:-1]):
        index.append(op(cx, "mod", flat, n))
        flat = op(cx, "floordiv", flat, n)
    return [flat, *index[::-1]] if shape else []


def replaced(index: Index, axis: int, i: Int) -> Index:
    return [*index[:axis], i, *index[axis + 1 :]]


def inserted(index: Index, axis: int, i: Int) -> Index:
    return [*index[:axis], i, *index[axis:]]


def gathered(*groups: tuple[Iterable[int], Iterable[Int]]) -> Index:
    """An index, from groups of axes and their positions."""
    found = {int(axis): i for axes, values in groups for axis, i in zip(axes, values, strict=True)}
    return [found[axis] for axis in range(len(found))]


def other_axes(rank: int, *taken: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(*taken))


def extent(n: Int, bound: int) -> Extent:
    return n if isinstance(n, int) else Length(n, bound)


def require_equal(cx: Context, n: Extent, m: Extent, failure: ir.Failure) -> None:
    if n != m:
        cx.b.check(test(cx, "eq", n, m), failure, value(cx, n), value(cx, m))


def differ(shape: Sequence[Extent], other: Sequence[Extent]) -> bool:
    """Whether the two are known to differ."""
    return len(shape) != len(other) or any(
        is_known(both) and both[0] != both[1] for both in zip(shape, other, strict=True)
    )


def common_shape(cx: Context, *shapes: Shape) -> Shape:
    """What the shapes broadcast to, if they do. `views.broadcast` checks the run-time lengths."""

    def common(n: Extent, m: Extent) -> Extent:
        if isinstance(n, Length) and isinstance(m, Length) and n != m:
            return Length(cx.b.op("select", test(cx, "eq", n, 1), m.value, n.value), max(most(n), most(m)))
        return m if n == 1 or (isinstance(m, int) and m != 1) else n

    if len({*shapes} - {()}) < 2:
        return max(shapes, key=len)
    try:
        np.broadcast_shapes(*([n if isinstance(n, int) else 1 for n in shape] for shape in shapes))
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise KernelError(f"Shapes {listed} do not broadcast.", "Give the arrays matching shapes.") from None
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(common, axis) for axis in axes)[::-1]
