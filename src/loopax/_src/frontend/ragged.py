"""Arrays with a length that is known only at run time.

Note [Ragged arrays]. `x[a:b]` is a `Window`: a view, with a run-time length for some of its axes. Arithmetic
on one gives a `Formula`, which computes an element when asked and so needs no memory. A reduction or an
assignment then runs one loop, of the run-time length.

A formula would change when what it reads is written, and would skip the checks of the elements that no one
asks for. So it lives only from one operation to the next within an expression, and only operations that take
every element are given one: see `expressions.operand`. Anywhere else it is `stored`, in a local with room for
its greatest length.

Neither is an `Array`, so code that knows only static shapes refuses them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base.dtypes import DType
from loopax._src.frontend import arrays, lengths, views
from loopax._src.frontend.arrays import Index
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import AnyArray, Array, Extents, Formula, Length, Ragged, Window, extents_of


def new(cx: Context, dtype: DType, shape: Extents) -> Array | Window:
    return views.window(arrays.new(cx, dtype, lengths.room(shape)), shape)


def tabulate(cx: Context, dtype: DType, shape: Extents, entry: Callable[[Index], Any]) -> Any:
    """A new array of `entry(index)`, or a scalar if it has no axes."""
    result = new(cx, dtype, shape)
    arrays.each(cx, shape, lambda index: arrays.put(cx, result, index, entry(index)))
    return arrays.settle(cx, result)


def reads(x: Any) -> tuple[Array, ...]:
    """The memory that the elements of `x` come from."""
    if isinstance(x, Formula):
        return x.reads
    return (views.memory(x),) if isinstance(x, Array | Window) else ()


def formula(
    cx: Context, dtype: DType, shape: Extents, at: Callable[[Index], Any], sources: Sequence[Any]
) -> AnyArray:
    """The array of `at(index)`, which reads only `sources`. One of static shape is computed at once."""
    location = cx.b.location

    def element(index: Index) -> Any:
        with cx.b.inside(cx.b.scope):
            cx.b.location = location
            return arrays.scalar(dtype, arrays.parts_of(cx, at(index), dtype))

    if lengths.are_known(shape):
        return tabulate(cx, dtype, shape, at)
    return Formula(shape, dtype, element, tuple(a for x in sources for a in reads(x)))


def broadcast(cx: Context, x: Any, shape: Extents) -> Callable[[Index], Any]:
    """Reads `x` at an index into `shape`. The item fails here if it does not fit."""
    own = extents_of(x)
    padding = (1,) * (len(own) - len(shape))
    strides = [lengths.stride(cx, *both) for both in zip(own[::-1], (*padding, *shape)[::-1], strict=False)]
    zero = ir.Const(cx.index, 0)

    def at(index: Index) -> Any:
        axes = zip(strides, (*padding, *index)[::-1], strict=False)
        return arrays.get(cx, x, [arrays.advance(cx, zero, i, stride) for stride, i in axes][::-1])

    return at


def fill(cx: Context, target: Array | Window, function: Callable[..., Any], *xs: Any) -> None:
    """`arrays.fill`, for arrays of any kind."""
    if isinstance(target, Array) and not any(isinstance(x, Ragged) for x in xs):
        return arrays.fill(cx, target, function, *xs)
    readers = [broadcast(cx, x, target.shape) for x in xs]
    return arrays.each(
        cx,
        target.shape,
        lambda index: arrays.put(cx, target, index, function(*(at(index) for at in readers))),
    )


def copy(cx: Context, x: AnyArray) -> Array | Window:
    result = new(cx, x.dtype, x.shape)
    fill(cx, result, lambda element: element, x)
    return result


def stored(cx: Context, x: Any) -> Any:
    """`x`, in memory if it is a formula."""
    return copy(cx, x) if isinstance(x, Formula) else x


def select(cx: Context, a: Array | Window, mask: AnyArray) -> Array | Window:
    """`a[mask]`: the chosen elements or rows, packed into a new array."""
    b, rank = cx.b, len(mask.shape)
    most = math.prod(lengths.room(mask.shape))
    chosen, count = new(cx, a.dtype, (most, *a.shape[rank:])), arrays.new(cx, cx.index, (), zeroed=True)

    def take(index: Index) -> None:
        (k,) = arrays.load(cx, count)
        place = arrays.row(cx, chosen, [k])
        fill(cx, place, lambda element: element, arrays.get(cx, a, index))
        arrays.store(cx, count, [b.op("add", k, 1)])

    arrays.each(cx, mask.shape, lambda at: b.if_(arrays.get(cx, mask, at).value, lambda: take(at), list))
    return views.window(views.memory(chosen), (Length(arrays.load(cx, count)[0], most), *chosen.shape[1:]))
