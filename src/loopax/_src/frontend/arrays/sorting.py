"""Stable sorting, with NaN last.

A short row goes through a network: its indices do not depend on the data, so all SIMD lanes move in step.
A long one is sorted by radix, which finds the order from the keys' bits, and then moves each array once.
So is a row of run-time length, but while it is short, each element counts those that precede it instead.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import elements, folds, indices, lazy, loops, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Element, Expression, Extent, Index, Int, Length, is_known, most

_LONGEST_NETWORK = 256
_LONGEST_COUNTED = 96
_TURN_COST = 20  # of a search


def sort(cx: Context, xs: Sequence[Array], axis: int, keys: int) -> list[Array]:
    """The arrays, each in the order that sorts the first `keys` of them along `axis`."""
    shape = xs[0].shape
    results = [lazy.new(cx, x.dtype, shape) for x in xs]
    others = indices.other_axes(len(shape), [axis])
    method = _by_network if is_known([shape[axis]]) and shape[axis] <= _LONGEST_NETWORK else _by_order

    def row(index: Index) -> None:
        positions = dict(zip(others, index, strict=True))
        targets, sources = ([views.fixed(cx, z, positions) for z in group] for group in (results, xs))
        method(cx, targets, sources, keys)

    if xs[0].size:
        loops.each_in_one_map(cx, tuple(shape[k] for k in others), row)
    return results


def search(
    cx: Context, a: Array, xs: Array, goes_after: Callable[[Element, Element], ir.Value], dtype: Any
) -> Array:
    """For each of `xs`, how many items of the sorted vector `a` it goes after."""
    b, (n,) = cx.b, a.shape

    def bisect(x: Element) -> ir.Value:
        def halve(k: ir.Value, low: ir.Value) -> list[ir.Value]:
            size = b.op("shr", indices.value(cx, n), b.convert(k, cx.index))
            half = b.op("shr", size, 1)
            is_after = goes_after(x, lazy.read(cx, a, [b.op("add", low, half)]))
            return [b.op("select", is_after, b.op("add", low, b.op("sub", size, half)), low)]

        bits: Extent = most(n).bit_length()
        if not isinstance(n, int):
            bits = Length(b.op("sub", 8 * cx.index.itemsize, b.op("clz", n.value)), most(bits))
        return loops.serial(cx, bits, halve, [indices.value(cx, 0)])[0]

    def at(index: Index) -> Element:
        x = lazy.read(cx, xs, index)
        if lazy.is_small(a.shape):
            return folds.total(cx, "add", dtype, a.shape, lambda i: goes_after(x, lazy.read(cx, a, i)))
        return b.convert(bisect(x), dtype)

    cost = _TURN_COST * most(n).bit_length()
    return lazy.define(cx, xs.shape, dtype, Expression(at, [a, xs], cost, guards=lazy.guards_of(cx, xs)))


# Networks


def _passes(n: int) -> Iterator[tuple[int, int, int]]:
    """Batcher's merge exchange. A pass (mask, bits, gap) orders i and i + gap wherever i & mask == bits."""
    powers = [1 << k for k in reversed(range((n - 1).bit_length()))]
    for mask in powers:
        yield mask, 0, mask
        yield from ((mask, mask, larger - mask) for larger in powers if larger > mask)


def precedes(b: ir.Builder, xs: Sequence[ir.Value], ys: Sequence[ir.Value]) -> ir.Value:
    """Lexicographic order."""

    def less(x: ir.Value, y: ir.Value) -> ir.Value:
        return b.op("and", b.op("eq", x, x), b.op("not", b.op("le", y, x)))

    result: ir.Value = ir.FALSE
    for x, y in zip(xs[::-1], ys[::-1], strict=True):
        result = b.op("or", less(x, y), b.op("and", b.op("not", less(y, x)), result))
    return result


def _by_network(cx: Context, results: Sequence[Array], xs: Sequence[Array], keys: int) -> None:
    b, (n,) = cx.b, xs[0].shape
    for result, x in zip(results, xs, strict=True):
        lazy.fill(cx, result, x)
    places = lazy.evaluate(cx, maps.iota(cx, (n,), 0))  # they break ties, which makes the sort stable
    columns = [*results[:keys], places, *results[keys:]]

    def exchange(low: Int, high: Int) -> None:
        lows, highs = ([lazy.read(cx, column, [i]) for column in columns] for i in (low, high))
        swap = precedes(b, elements.parts(*highs[: keys + 1]), elements.parts(*lows[: keys + 1]))
        for column, x, y in zip(columns, lows, highs, strict=True):
            lazy.write(cx, column, [low], elements.select(b, swap, y, x))
            lazy.write(cx, column, [high], elements.select(b, swap, x, y))

    def sweep(mask: Int, bits: Int, gap: Int) -> None:
        def visit(index: Index) -> None:
            far = indices.op(cx, "add", index[0], gap)
            is_low = indices.test(cx, "eq", indices.op(cx, "and", index[0], mask), bits)
            b.if_(
                b.op("and", is_low, indices.test(cx, "below", far, n)), lambda: exchange(index[0], far), list
            )

        loops.in_order(cx, (n,), visit)

    passes = list(_passes(n))
    if lazy.is_small((n,)):
        for numbers in passes:
            sweep(*numbers)
    else:
        plan = lazy.table(cx, (len(passes), 3), cx.index, [indices.value(cx, z) for p in passes for z in p])
        loops.serial(cx, len(passes), lambda k: sweep(*(lazy.read(cx, plan, [k, j]) for j in range(3))))


# Radix


def _unsigned(b: ir.Builder, x: ir.Value) -> ir.Value:
    """An unsigned integer that sorts as `x` does. The zeros are equal, and so are all NaNs."""
    dtype = dtypes.int_type(x.dtype.itemsize, signed=False)
    highest = dtypes.bounds(dtype)[1]
    if dtypes.KINDS[x.dtype] in "bu":
        return b.convert(x, dtype)
    if dtypes.is_int(x.dtype):
        return b.op("xor", b.convert(x, dtype), highest // 2 + 1)
    ordered = _unsigned(b, elements.ordinal(b, b.op("select", b.op("eq", x, 0), 0, x)))
    return b.op("select", b.op("eq", x, x), ordered, highest)


def _digits(key: Array) -> tuple[int, int]:
    """How many bits a digit has, and how many digits a part of the key."""
    (n,), size = key.shape, pairs.part_dtype(key.dtype).itemsize
    bits = 11 if isinstance(n, int) and n > 2**13 and size > 2 else 8
    return bits, -(-8 * size // bits)


def _halves(cx: Context, dtype: Any, n: Extent) -> Array:
    """Two rows. Each pass reads one and writes the other."""
    return lazy.new(cx, dtype, (2, n))


def _by_order(cx: Context, results: Sequence[Array], xs: Sequence[Array], keys: int) -> None:
    (n,) = xs[0].shape
    order = _halves(cx, cx.index, n)
    passes = [(key, k) for key in reversed(xs[:keys]) for k in reversed(range(pairs.width(key.dtype)))]
    half = sum(_digits(key)[1] for key, _ in passes) % 2  # where the last pass leaves the order

    def by_radix() -> list[ir.Value]:
        lazy.fill(cx, views.row(cx, order, [0]), maps.iota(cx, (n,), 0))
        functools.reduce(lambda start, next_: _sort_order(cx, order, start, *next_), passes, 0)
        return []

    def by_counting() -> list[ir.Value]:
        def ranked(index: Index) -> list[ir.Value]:
            return [*elements.parts(*(lazy.read(cx, x, index) for x in xs[:keys])), indices.value(cx, *index)]

        def place(index: Index) -> None:
            own = ranked(index)
            rank = folds.total(cx, "add", cx.index, (n,), lambda other: precedes(cx.b, ranked(other), own))
            lazy.write(cx, order, [half, rank], own[-1])

        loops.in_order(cx, (n,), place)
        return []

    is_short = ir.TRUE if most(n) <= _LONGEST_COUNTED else indices.test(cx, "le", n, _LONGEST_COUNTED)
    cx.b.if_(is_short, by_counting, by_radix)

    def move(index: Index) -> None:
        source = lazy.read(cx, order, [half, *index])
        for result, x in zip(results, xs, strict=True):
            lazy.write(cx, result, index, lazy.read(cx, x, [source]))

    loops.each(cx, (n,), move)


def _sort_order(cx: Context, order: Array, half: int, key: Array, part: int) -> int:
    """Sorts a half of `order` by one part of `key`, digit by digit. Returns the half that it ends in."""
    b, (n,) = cx.b, key.shape
    dtype = dtypes.int_type(pairs.part_dtype(key.dtype).itemsize, signed=False)
    (digit_bits, passes), words = _digits(key), _halves(cx, dtype, n)

    def encode(index: Index) -> None:
        x = lazy.read(cx, key, [lazy.read(cx, order, [half, *index])])
        lazy.write(cx, words, [half, *index], _unsigned(b, elements.parts(x)[part]))

    def one_pass(k: ir.Value) -> None:
        old = b.op("and", b.op("add", k, half), 1)
        shift, starts = (
            b.convert(b.op("mul", k, digit_bits), dtype),
            lazy.new(cx, cx.index, (1 << digit_bits,), zeroed=True),
        )

        def claim(i: Int) -> tuple[Element, ir.Value]:
            """The word at `i`, and the counter of its digit, which then goes up by one."""
            word = lazy.read(cx, words, [old, i])
            digit = b.convert(b.op("and", b.op("shr", word, shift), (1 << digit_bits) - 1), cx.index)
            place = lazy.read(cx, starts, [digit])
            lazy.write(cx, starts, [digit], b.op("add", place, 1))
            return word, place

        def accumulate(digit: Int, before: ir.Value) -> list[ir.Value]:
            count = lazy.read(cx, starts, [digit])
            lazy.write(cx, starts, [digit], before)
            return [b.op("add", before, count)]

        def distribute(i: Int) -> None:
            word, place = claim(i)
            new = [b.op("xor", old, 1), place]
            lazy.write(cx, words, new, word)
            lazy.write(cx, order, new, lazy.read(cx, order, [old, i]))

        loops.in_order(cx, (n,), lambda index: claim(*index))
        loops.serial(cx, 1 << digit_bits, accumulate, [indices.value(cx, 0)])
        loops.serial(cx, n, distribute)

    loops.each(cx, (n,), encode)
    sorting = None if layouts.is_packed(words.shape) else ir.Sorting(half, passes, most(n))
    with cx.repeating(passes):
        b.repeat(indices.value(cx, passes), one_pass, sorting=sorting)
    return (half + passes) % 2
