"""`reduce_window`, which pooling is made of, and the primitives of its derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from loopax._src import ir
from loopax._src.frontend import pairs
from loopax._src.frontend.arrays import elements, folds, gathers, lazy, loops, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation, Rule, unsupported
from loopax._src.frontend.values import Array, Element, Index, Shape


def _windows(cx: Context, e: Equation, x: Array, filler: Element, places: Shape) -> Array:
    """A view of `x`, padded. Its axes are those of the `places`, then those of one window."""
    rank, ones = x.ndim, (1,) * x.ndim
    spacings, gaps = (e.eqn.params.get(name, ones) for name in ("base_dilation", "window_dilation"))
    widths = [
        (int(low), int(high), int(k) - 1) for (low, high), k in zip(e["padding"], spacings, strict=True)
    ]
    moves = enumerate(zip(e["window_strides"], gaps, strict=True))
    steps = [{axis: int(stride), rank + axis: int(gap)} for axis, (stride, gap) in moves]
    shape = (*places, *map(int, e["window_dimensions"]))
    return views.affine(cx, gathers.pad(cx, x, widths, filler), shape, [0] * rank, steps)


def _monoid(kind: str, cx: Context, e: Equation, x: Array) -> Array:
    if kind != "add" and pairs.is_complex(x.dtype):
        raise unsupported(cx, f"`{kind}` of complex numbers")
    windows = _windows(cx, e, x, folds.identity(kind, x.dtype), e.shape)
    return folds.reduce(cx, kind, windows, range(x.ndim, 2 * x.ndim))


def _fold(
    cx: Context,
    e: Equation,
    xs: Sequence[Array],
    starts: Sequence[Element],
    places: Shape,
    combine: Callable[..., Sequence[Element]],
) -> list[Array]:
    """Runs `totals = combine(*totals, *elements)` through each window of the `xs`."""
    windows = [_windows(cx, e, x, start, places) for x, start in zip(xs, starts, strict=True)]
    results = [lazy.new(cx, x.dtype, places) for x in xs]

    def entry(place: Index) -> None:
        def step(inner: Index, *old: Element) -> Sequence[Element]:
            return combine(*old, *(lazy.read(cx, x, [*place, *inner]) for x in windows))

        totals = loops.fold(cx, windows[0].shape[len(places) :], starts, step)
        for result, total in zip(results, totals, strict=True):
            lazy.write(cx, result, place, total)

    loops.each(cx, places, entry)
    return results


def _general(cx: Context, e: Equation, *args: Array) -> list[Array]:
    xs, starts = args[: len(args) // 2], [lazy.read(cx, x, ()) for x in args[len(args) // 2 :]]
    return _fold(cx, e, xs, starts, e.shape, functools.partial(interpreter.on_elements, cx, e["jaxpr"]))


def _at_extremes(cx: Context, e: Equation, values: Array, keys: Array, places: Shape, none: int) -> Array:
    """For each window, the value at its first extreme key, or `none` if that is in the padding."""
    b, is_max = cx.b, e["select_prim"].name == "ge"

    def combine(value: Element, key: ir.Value, new_value: Element, new_key: ir.Value) -> list[Element]:
        better = b.op("lt", key, new_key) if is_max else b.op("lt", new_key, key)
        return [elements.select(b, better, new_value, value), b.op("select", better, new_key, key)]

    starts = [elements.constant(values.dtype, none), folds.identity("max" if is_max else "min", keys.dtype)]
    return _fold(cx, e, [values, keys], starts, places, combine)[0]


def _added(values: Any, positions: Any, size: int) -> Any:
    return jnp.zeros(size, values.dtype).at[positions].add(values, mode="drop")


def _select_and_scatter(cx: Context, e: Equation, values: Array, keys: Array) -> Array:
    numbered = views.reshape(cx, maps.iota(cx, (keys.size,), 0), keys.shape)
    positions = _at_extremes(cx, e, numbered, keys, values.shape, keys.size)
    return views.reshape(cx, interpreter.inline(cx, _added, values, positions, size=keys.size)[0], keys.shape)


RULES: dict[str, Rule] = {
    "reduce_window": _general,
    "reduce_window_sum": functools.partial(_monoid, "add"),
    "reduce_window_max": functools.partial(_monoid, "max"),
    "reduce_window_min": functools.partial(_monoid, "min"),
    "select_and_gather_add": lambda cx, e, values, keys: _at_extremes(cx, e, values, keys, e.shape, 0),
    "select_and_scatter_add": _select_and_scatter,
}
