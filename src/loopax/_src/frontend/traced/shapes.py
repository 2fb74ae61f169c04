"""Primitives that only rearrange elements. Most are views."""

import itertools

from loopax._src.frontend.arrays import elements, gathers, indices, lazy, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.values import Array, Element, Index


def _reshape(cx: Context, e: Equation, x: Array) -> Array:
    order = e.eqn.params.get("dimensions")
    return views.reshape(cx, x if order is None else views.transpose(cx, x, order), e.shape)


def _tile(cx: Context, e: Equation, x: Array) -> Array:
    def at(index: Index) -> Element:
        axes = zip(index, x.shape, e.shape, strict=True)
        return lazy.read(cx, x, [i if n == m else indices.op(cx, "mod", i, n) for i, n, m in axes])

    return gathers.gather(cx, x, e.shape, at)


def _stack(cx: Context, e: Equation, *xs: Array) -> Array:
    axis = e["axis"]
    shape, others = (*e.shape[:axis], 1, *e.shape[axis + 1 :]), indices.other_axes(len(e.shape), [axis])
    return gathers.concatenate(cx, [views.expand(cx, x, shape, others) for x in xs], axis)


def _split(cx: Context, e: Equation, x: Array) -> list[Array]:
    sizes = [int(n) for n in e["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    return [views.along(cx, x, e["axis"], start, n) for start, n in zip(starts, sizes, strict=False)]


def _slice(cx: Context, e: Equation, x: Array) -> Array:
    return views.window(cx, x, [*map(int, e["start_indices"])], e.shape, [*map(int, e["strides"] or ())])


def _pad(cx: Context, e: Equation, x: Array, filler: Array) -> Array:
    return gathers.pad(cx, x, e["padding_config"], lazy.read(cx, filler, ()))


def _empty(cx: Context, e: Equation) -> Array:
    return lazy.full(cx, e.shape, e.dtype, elements.constant(e.dtype, 0))


def _identity(cx: Context, e: Equation, *xs: Array) -> list[Array]:
    return list(xs)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": lambda cx, e, x: views.expand(cx, x, e.shape, [*map(int, e["broadcast_dimensions"])]),
    "reshape": _reshape,
    "squeeze": lambda cx, e, x: views.reshape(cx, x, e.shape),
    "transpose": lambda cx, e, x: views.transpose(cx, x, e["permutation"]),
    "slice": _slice,
    "rev": lambda cx, e, x: views.flip(cx, x, e["dimensions"]),
    "tile": _tile,
    "concatenate": lambda cx, e, *xs: gathers.concatenate(cx, xs, e["dimension"]),
    "stack": _stack,
    "split": _split,
    "unstack": lambda cx, e, x: [views.fixed(cx, x, {e["axis"]: k}) for k in range(len(e.avals))],
    "pad": _pad,
    "iota": lambda cx, e: maps.convert(cx, maps.iota(cx, e.shape, e["dimension"]), e.dtype),
    **dict.fromkeys(("empty", "empty2"), _empty),
    **dict.fromkeys(("copy", "optimization_barrier", "name", "random_clone"), _identity),
    **dict.fromkeys(("device_put", "pvary", "reshard", "sharding_constraint"), _identity),
}
