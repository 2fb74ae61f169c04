"""What a `for` can run over: a count, and a way to get each item."""

import functools
from collections.abc import Callable, Iterator, MappingView
from dataclasses import dataclass
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.dtypes import INT64, UINT64
from loopax._src.base.errors import KernelError
from loopax._src.frontend import integers, lists, ndarrays, scalars
from loopax._src.frontend.arrays import indices
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.promotion import array_dtype, cast, kind_of
from loopax._src.frontend.values import Array, Num, Opaque, Stack, describe, static_int

Position = ir.Value | int


@dataclass(eq=False)
class Iteration(Opaque):
    count: Position
    item: Callable[[Position], Any]
    unrolled: bool = False  # its items may differ in type, so `item` takes only Python integers
    once: bool = False  # Python would exhaust it, so the kernel's code sees it as a `Generator`
    bounds: tuple[Any, ...] = ()  # of a `range`
    runs_code: bool = False  # getting an item may have an effect


@dataclass(eq=False)
class Range(Opaque):
    """A `range` that depends on the path taken."""

    bounds: tuple[Any, ...]


def iterate(cx: Context, x: Any) -> Iteration:
    x = range_(cx, *x.bounds) if isinstance(x, Range) else cx.lift(x)
    if isinstance(x, Iteration):
        return x
    if isinstance(x, Array):
        n = x.shape[0]
        return Iteration(n if isinstance(n, int) else n.value, lambda k: ndarrays.get(cx, x, [k]))
    if isinstance(x, Stack):
        n = lists.extent(cx, x)
        return Iteration(
            n if isinstance(n, int) else n.value, lambda k: lists.read(cx, x, indices.value(cx, k))
        )
    if isinstance(x, range):
        low, high = sorted((x[0], x[-1]) if x else (0, 0))
        dtype = next((d for d in (cx.int, INT64, UINT64) if dtypes.holds(d, low, high)), None)
        if dtype is None:
            raise KernelError(
                "The items of this range need more than 64 bits.", "Count from a smaller start."
            )

        def item(k: Position) -> Any:
            if isinstance(k, int):
                return x[k]
            cx.spans[value := _nth(cx, k, ir.Const(dtype, x.start), x.step)] = low, high
            return integers.number(cx, value, dtype != cx.int)

        return Iteration(run_static(len, x), item)
    if isinstance(x, tuple | list | dict | set | frozenset | str | MappingView):
        items: list[Any] = list(x)  # type: ignore[arg-type]
        return Iteration(len(items), lambda k: cx.lift(items[k]), unrolled=True)  # type: ignore[index]
    raise KernelError(f"Cannot iterate over {describe(x)}.", "Loop over range(...), an array or a tuple.")


def unroll(cx: Context, x: Any) -> Iterator[Any]:
    iteration = iterate(cx, x)
    if not isinstance(iteration.count, int):
        raise KernelError("The number of items must be known at trace time here.", "Write a `for` loop.")
    for k in range(iteration.count):
        cx.step()
        yield iteration.item(k)


def count_of(cx: Context, iteration: Iteration) -> ir.Value:
    count = iteration.count
    return ir.Const(kind_of(cx, count).dtype, count) if isinstance(count, int) else count


def _nth(cx: Context, k: Position, start: ir.Value, step: ir.Value | int) -> ir.Value:
    position = ir.Const(start.dtype, k) if isinstance(k, int) else cx.b.convert(k, start.dtype)
    return cx.b.op("add", cx.b.op("mul", position, step), start)


def range_(cx: Context, *args: Any) -> range | Iteration:
    known = [static_int(arg) for arg in args]
    if None not in known or len(args) > 3:
        return run_static(range, *known)
    kinds = [kind_of(cx, arg) for arg in args]
    if any(
        isinstance(arg, Array) or dtypes.is_float(kind.dtype) for arg, kind in zip(args, kinds, strict=True)
    ):
        raise KernelError(
            "`range` takes integers.", "Convert its bounds with int(...), or write a `while` loop."
        )
    bounds = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    spans = [integers.bounds(cx, x) for x in bounds]
    b, dtype = cx.b, cx.int if dtypes.holds(cx.int, *ir.intervals.hull(*spans)) else INT64
    rising, falling = (spans[0][0], spans[1][1] - 1), (spans[1][0] + 1, spans[0][1])
    reach = rising if spans[2][0] > 0 else falling if spans[2][1] < 0 else ir.intervals.hull(rising, falling)
    start, stop, step = (cast(cx, x, dtype) for x in bounds)
    b.check(b.op("ne", step, 0), ir.Failure("ValueError", ("range() arg 3 must not be zero",)))
    up = b.op("lt", 0, step)
    if start == ir.Const(dtype, 0) and step == ir.Const(dtype, 1):
        count = stop
    else:
        count = b.op("distance", b.op("select", up, start, stop), b.op("select", up, stop, start))
        stride = b.convert(b.op("abs", step), count.dtype)
        if stride != ir.Const(count.dtype, 1):
            strides = b.op("add", b.op("div", b.op("sub", count, 1), stride), 1)
            count = b.op("select", b.op("eq", count, 0), 0, strides)

    def item(k: Position) -> Num:
        low = b.op("select", up, start, b.op("add", stop, 1))
        high = b.op("select", up, b.op("sub", stop, 1), start)
        cx.bounds.tell(value := b.op("assume", _nth(cx, k, start, step), low, high), *reach)
        return integers.number(cx, value, any(array_dtype(cx, kind).itemsize > 4 for kind in kinds))

    return Iteration(count, item, bounds=bounds)


def _number(cx: Context, k: Position, count: Position) -> Any:
    if isinstance(k, int):
        return k
    most = count if isinstance(count, int) else cx.bounds(count)[1]
    cx.bounds.tell(k, 0, min(most, 2**63) - 1)
    return integers.number(cx, k)


def enumerate_(cx: Context, iterable: Any, start: Any = 0) -> Iteration:
    inner, dtype = iterate(cx, iterable), kind_of(cx, start).dtype
    if dtypes.is_float(dtype) or isinstance(start, Array):
        raise KernelError("`enumerate` starts from an integer.", "Convert the start with int(...).")
    if isinstance(start, Num):  # it counts in Python's integers, whatever the dtype of the start
        start = integers.number(cx, start.value)
    return Iteration(
        inner.count,
        lambda k: (scalars.binary(cx, "add", _number(cx, k, inner.count), start), inner.item(k)),
        inner.unrolled,
        True,
        runs_code=inner.runs_code,
    )


def length(cx: Context, iteration: Iteration) -> Any:
    """The number of items. A loop takes a negative count for 0, but nothing else does."""
    count = iteration.count
    wide = count if isinstance(count, int) else Num(cx.b.convert(count, INT64), weak=True)
    return scalars.extreme(cx, "max", wide, 0)


def zip_(cx: Context, *iterables: Any, strict: bool = False) -> Iteration:
    parts = [iterate(cx, iterable) for iterable in iterables]
    count, *others = [length(cx, part) for part in parts] or [0]
    for other in others:
        if strict:
            same = scalars.truth(cx, scalars.binary(cx, "eq", count, other))
            cx.b.check(same, ir.Failure("ValueError", ("zip() arguments differ in length",)))
        count = scalars.extreme(cx, "min", count, other)
    unrolled = any(part.unrolled for part in parts)
    if unrolled and isinstance(count, Num):
        raise KernelError(
            "A tuple cannot be zipped with a run-time number of items.", "Make the tuple an array."
        )
    count = count.value if isinstance(count, Num) else count
    return Iteration(
        count,
        lambda k: tuple(part.item(k) for part in parts),
        unrolled,
        True,
        runs_code=any(part.runs_code for part in parts),
    )


def reversed_(cx: Context, iterable: Any) -> Iteration:
    inner = iterate(cx, iterable[::-1] if isinstance(iterable, range) else iterable)
    if inner.once:
        raise KernelError("Python cannot reverse an iterator.", "Reverse what it iterates over.")
    if isinstance(iterable, range):
        return Iteration(inner.count, inner.item, once=True)

    def item(k: Position) -> Any:
        if isinstance(k, int) and isinstance(inner.count, int):
            return inner.item(inner.count - 1 - k)
        count = count_of(cx, inner)
        position = k if isinstance(k, int) else cx.b.convert(k, count.dtype)
        return inner.item(cx.b.op("sub", cx.b.op("sub", count, 1), position))

    return Iteration(inner.count, item, inner.unrolled, True)


def product(cx: Context, *iterables: Any, repeat: Any = 1) -> Iteration:
    """`itertools.product`, as one loop."""
    if (times := static_int(repeat)) is None or not 0 <= times <= limits.MAX_DEPTH:
        raise KernelError("`repeat` must be a small static count.", "Write nested loops.")
    parts = [_consumed(cx, cx.lift(iterable)) for iterable in iterables] * times
    counts = [length(cx, part) for part in parts]
    total = functools.reduce(functools.partial(scalars.binary, cx, "mul"), counts, 1)
    unrolled = any(part.unrolled for part in parts)
    if unrolled and isinstance(total, Num):
        raise KernelError("A tuple cannot be in a product of run-time length.", "Make the tuple an array.")

    def item(k: Position) -> tuple[Any, ...]:
        places: list[Position] = []
        for count in reversed(counts[1:]):
            if isinstance(k, int):
                k, place = divmod(k, count)
                places.append(place)
            else:
                n = cast(cx, count, k.dtype)
                outer = cx.b.op("div", k, n)
                rest = cx.b.op("sub", k, cx.b.op("mul", outer, n))
                places.append(cx.b.op("assume", rest, ir.Const(k.dtype, 0), cx.b.op("sub", n, 1)))
                k = outer
        return tuple(part.item(i) for part, i in zip(parts, [k, *reversed(places)], strict=False))

    return Iteration(total.value if isinstance(total, Num) else total, item, unrolled, True)


def _consumed(cx: Context, x: Any) -> Iteration:
    """The items of `x` as they are now. Rows stay views."""
    if isinstance(x, Array) and x.ndim == 1 and x.access.may_change:
        x = ndarrays.copy(cx, x)
    return iterate(cx, x)


def skip_first(cx: Context, inner: Iteration) -> Iteration:
    def shifted(k: Position, by: int) -> Position:
        return k + by if isinstance(k, int) else cx.b.op("add", k, by)

    return Iteration(shifted(inner.count, -1), lambda k: inner.item(shifted(k, 1)), inner.unrolled)
