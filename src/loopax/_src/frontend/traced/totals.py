"""Primitives that combine the elements along an axis: reductions, running totals, products and sorts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from loopax._src.frontend import pairs
from loopax._src.frontend.arrays import (
    elements,
    folds,
    gathers,
    indices,
    lazy,
    loops,
    products,
    sorting,
    views,
)
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation, Rule, unsupported
from loopax._src.frontend.values import Array, Element, Index

_OPS = {"sum": "add", "prod": "mul", **{op: op for op in ("max", "min", "and", "or", "xor")}}


def _op(cx: Context, name: str, x: Array) -> str:
    if pairs.width(x.dtype) == 2 and name not in ("sum", "prod"):
        raise unsupported(cx, f"`{name}` of complex numbers")
    return _OPS.get(name, "max")


def _reduction(cx: Context, e: Equation, x: Array) -> Array:
    return folds.reduce(cx, _op(cx, e.name.removeprefix("reduce_"), x), x, e["axes"], e.dtype)


def _search(cx: Context, e: Equation, x: Array) -> Array:
    _op(cx, e.name.removeprefix("arg"), x)
    return folds.search(cx, e.name, x, e["axes"][0], e.dtype)


def _reduce(cx: Context, e: Equation, *args: Array) -> list[Array]:
    xs, starts, axes = args[: len(args) // 2], args[len(args) // 2 :], e["dimensions"]
    kept, results = indices.other_axes(xs[0].ndim, axes), [lazy.new(cx, x.dtype, e.shape) for x in xs]

    def entry(outer: Index) -> None:
        def step(inner: Index, *old: Element) -> Sequence[Element]:
            new = (lazy.read(cx, x, indices.gathered((kept, outer), (axes, inner))) for x in xs)
            return interpreter.on_elements(cx, e["jaxpr"], *old, *new)

        shape = tuple(xs[0].shape[axis] for axis in axes)
        totals = loops.fold(cx, shape, [lazy.read(cx, start, ()) for start in starts], step)
        for result, total in zip(results, totals, strict=True):
            lazy.write(cx, result, outer, total)

    loops.each(cx, e.shape, entry)
    return results


def _running(cx: Context, e: Equation, x: Array) -> Array:
    name = e.name.removeprefix("cum")
    op = _op(cx, name, x)

    def log_add(total: Element, term: Element) -> Element:
        return interpreter.on_elements(cx, jnp.logaddexp, total, term)[0]

    combine = log_add if name == "logsumexp" else functools.partial(elements.combine, cx.b, op)
    start = folds.identity(op, folds.accumulator(x.dtype))
    return folds.scan(cx, x, e["axis"], start, combine, e["reverse"], folds.may_regroup(op, x.dtype))


def _dot(cx: Context, e: Equation, *xs: Array) -> Array:
    summed, batched = e["dimension_numbers"]
    x, y = (
        views.transpose(cx, z, [*batch, *indices.other_axes(z.ndim, batch, inner), *inner])
        for z, batch, inner in zip(xs, batched, summed, strict=True)
    )
    return products.contract(cx, x, y, len(batched[0]), len(summed[0]), e.dtype)


def _convolve(cx: Context, e: Equation, x: Array, weights: Array) -> Array:
    """A product of the weights with a view that holds every window of the padded input."""
    x_axes, weight_axes, result_axes = e["dimension_numbers"]
    x, weights = views.transpose(cx, x, x_axes), views.transpose(cx, weights, weight_axes)
    widths = [(*ends, step - 1) for ends, step in zip(e["padding"], e["lhs_dilation"], strict=True)]
    x = gathers.pad(cx, x, [(0, 0, 0), (0, 0, 0), *widths], elements.constant(x.dtype, 0))
    places = [e.shape[axis] for axis in result_axes[2:]]
    by_batch, by_feature = e["batch_group_count"], e["feature_group_count"]  # one of them is 1
    groups, batch, (outputs, inputs, *window) = by_batch * by_feature, e.shape[result_axes[0]], weights.shape
    rank = 2 + len(
        places
    )  # the view has the group, the batch and the places, then the features and the window
    moves = enumerate(zip(e["window_strides"], e["rhs_dilation"], strict=True), 1)
    steps = [{1: 1}, {rank: 1}, *({1 + k: int(stride), rank + k: int(gap)} for k, (stride, gap) in moves)]
    steps[by_batch == 1][0] = inputs if by_batch == 1 else batch
    windows = views.affine(cx, x, (groups, batch, *places, inputs, *window), [0] * x.ndim, steps)
    weights = views.reshape(cx, weights, (groups, outputs // groups, inputs, *window))
    result = products.contract_lazily(cx, weights, windows, 1, rank - 1, e.dtype)
    result = views.reshape(cx, result, (outputs, batch, *places))
    return views.expand(cx, result, e.shape, [result_axes[1], result_axes[0], *result_axes[2:]])


def _largest(x: Any, k: int, axis: int) -> list[Any]:
    places = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    values, places = lax.sort((jnp.flip(x, axis), jnp.flip(places, axis)), axis, num_keys=1)  # it is stable
    return [lax.slice_in_dim(jnp.flip(z, axis), 0, k, axis=axis) for z in (values, places)]


RULES: dict[str, Rule] = {
    **{f"reduce_{name}": _reduction for name in _OPS},
    **dict.fromkeys(("argmin", "argmax"), _search),
    "reduce": _reduce,
    **{f"cum{name}": _running for name in ("sum", "prod", "max", "min", "logsumexp")},
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "sort": lambda cx, e, *xs: sorting.sort(cx, xs, e["dimension"], e["num_keys"]),
    "top_k": lambda cx, e, x: interpreter.inline(cx, _largest, x, k=e["k"], axis=e["axis"]),
}
