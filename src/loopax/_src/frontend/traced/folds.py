"""Reductions, running totals and products. Half-precision floats accumulate in float32."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend import arrays, pairs
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import elementwise, interpreter, shapes, tensors
from loopax._src.frontend.traced.equation import Equation, Rule, Unsupported
from loopax._src.frontend.traced.tensors import At, Element, Index, Tensor

_STEPS = {"sum": "add", "prod": "mul", **{op: op for op in ("max", "min", "and", "or", "xor")}}


def _wide(dtype: Any) -> Any:
    return dtypes.FLOAT32 if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else dtype


def _identity(op: str, dtype: Any) -> Element:
    if op not in ("max", "min"):
        return tensors.constant(dtype, {"mul": 1, "and": -1}.get(op, 0))
    if pairs.width(dtype) == 2:
        raise Unsupported(f"`{op}` of complex numbers")
    low, high = dtypes.extremes(dtype)
    return ir.Const(dtype, low if op == "max" else high)


def _total(cx: Context, op: str, dtype: Any, shape: Sequence[int], term: At) -> Element:
    """Folds `op` over the terms at every index of `shape`."""
    start = _identity(op, _wide(dtype))

    def step(index: Index, total: Element) -> list[Element]:
        x = elementwise.convert(cx, term(index), _wide(dtype))
        return [x if total is start else elementwise.apply(cx, op, total, x)]

    return elementwise.convert(cx, tensors.fold(cx, tuple(shape), [start], step)[0], dtype)


def _reduction(cx: Context, e: Equation, x: Tensor) -> At:
    op, axes = _STEPS[e.name.removeprefix("reduce_")], e["axes"]
    kept, sizes = tensors.other_axes(len(x.shape), axes), [x.shape[axis] for axis in axes]
    return lambda outer: _total(
        cx, op, e.dtype, sizes, lambda inner: x.at(tensors.gathered((kept, outer), (axes, inner)))
    )


def _arg_extreme(cx: Context, e: Equation, x: Tensor) -> At:
    """The first extreme, or the first NaN."""
    b, (axis,) = cx.b, e["axes"]

    def at(outer: Index) -> Element:
        def step(inner: Index, best: ir.Value, where: ir.Value) -> list[Element]:
            value = x.at([*outer[:axis], *inner, *outer[axis:]])
            no_better = b.op("le", *((value, best) if e.name == "argmax" else (best, value)))
            keep = b.op("or", no_better, b.op("ne", best, best))
            return [b.op("select", keep, best, value), b.op("select", keep, where, inner[0])]

        start = [_identity(e.name.removeprefix("arg"), x.dtype), tensors.position(cx, 0)]
        return b.convert(tensors.fold(cx, (x.shape[axis],), start, step)[1], e.dtype)

    return at


def _reduce(cx: Context, e: Equation, *args: Tensor) -> tuple[At, ...]:
    xs, starts, axes = args[: len(args) // 2], args[len(args) // 2 :], e["dimensions"]
    kept, sizes = tensors.other_axes(len(xs[0].shape), axes), tuple(xs[0].shape[axis] for axis in axes)

    def totals(outer: Index) -> list[Element]:
        def step(inner: Index, *old: Element) -> list[Element]:
            new = (x.at(tensors.gathered((kept, outer), (axes, inner))) for x in xs)
            both = [tensors.uniform((), x.dtype, z) for x, z in zip(args, (*old, *new), strict=True)]
            return [result.at(()) for result in interpreter.run(cx, e["jaxpr"], both)]

        return tensors.fold(cx, sizes, [start.at(()) for start in starts], step)

    return tuple(lambda outer, k=k: totals(outer)[k] for k in range(len(xs)))


def _running(cx: Context, e: Equation, x: Tensor) -> list[Tensor]:
    name, axis, wide = e.name.removeprefix("cum"), e["axis"], _wide(x.dtype)
    result, length = arrays.new(cx, x.dtype, x.shape), x.shape[axis]

    def combine(total: Element, term: Element) -> Element:
        if name != "logsumexp":
            return elementwise.apply(cx, _STEPS[name], total, term)
        both = (tensors.uniform((), wide, z) for z in (total, term))
        return interpreter.inline(cx, jnp.logaddexp, *both)[0].at(())

    def line(outer: Index) -> None:
        def step(inner: Index, total: Element) -> list[Element]:
            i = cx.b.op("sub", length - 1, inner[0]) if e["reverse"] else inner[0]
            index = [*outer[:axis], i, *outer[axis:]]
            total = combine(total, elementwise.convert(cx, x.at(index), wide))
            tensors.put(cx, result, index, elementwise.convert(cx, total, x.dtype))
            return [total]

        tensors.fold(cx, (length,), [_identity(_STEPS.get(name, "max"), wide)], step)

    tensors.each(cx, x.shape[:axis] + x.shape[axis + 1 :], line)
    return [tensors.stored(cx, result)]


def _product(cx: Context, dtype: Any, *factors: Element) -> Element:
    return elementwise.apply(cx, "mul", *(elementwise.convert(cx, z, _wide(dtype)) for z in factors))


def _dot(cx: Context, e: Equation, x: Tensor, y: Tensor) -> At:
    (x_summed, y_summed), (x_batch, y_batch) = e["dimension_numbers"]
    x_free = tensors.other_axes(len(x.shape), x_summed, x_batch)
    y_free = tensors.other_axes(len(y.shape), y_summed, y_batch)
    first, second = len(x_batch), len(x_batch) + len(x_free)

    def at(index: Index) -> Element:
        def term(inner: Index) -> Element:
            left = tensors.gathered(
                (x_batch, index[:first]), (x_free, index[first:second]), (x_summed, inner)
            )
            right = tensors.gathered((y_batch, index[:first]), (y_free, index[second:]), (y_summed, inner))
            return _product(cx, e.dtype, x.at(left), y.at(right))

        return _total(cx, "add", e.dtype, [x.shape[axis] for axis in x_summed], term)

    return at


def _convolve(cx: Context, e: Equation, x: Tensor, weights: Tensor) -> At:
    if e["feature_group_count"] != 1 or e["batch_group_count"] != 1:
        raise Unsupported("a grouped convolution")
    b, (x_axes, weight_axes, result_axes) = cx.b, e["dimension_numbers"]
    lows = dict(zip(x_axes[2:], (low for low, _ in e["padding"]), strict=True))
    steps = dict(zip(x_axes[2:], e["lhs_dilation"], strict=True))
    layout = [
        [given.get(axis, plain) for axis in range(len(x.shape))] for given, plain in ((lows, 0), (steps, 1))
    ]

    def at(index: Index) -> Element:
        batch, feature, *place = (index[axis] for axis in result_axes)

        def term(inner: Index) -> Element:
            axes = zip(place, e["window_strides"], inner[1:], e["rhs_dilation"], strict=True)
            spot = [b.op("add", b.op("mul", i, stride), b.op("mul", k, gap)) for i, stride, k, gap in axes]
            source = tensors.gathered((x_axes, [batch, inner[0], *spot]))
            value = shapes.padded_at(cx, x, source, layout[0], layout[1], tensors.constant(x.dtype, 0))
            return _product(
                cx, e.dtype, value, weights.at(tensors.gathered((weight_axes, [feature, *inner])))
            )

        return _total(cx, "add", e.dtype, [weights.shape[axis] for axis in weight_axes[1:]], term)

    return at


REDUCTIONS: dict[str, Rule] = {
    **{f"reduce_{name}": _reduction for name in _STEPS},
    **dict.fromkeys(("argmin", "argmax"), _arg_extreme),
}

RULES: dict[str, Rule] = {
    **REDUCTIONS,
    "reduce": _reduce,
    **{f"cum{name}": _running for name in ("sum", "prod", "max", "min", "logsumexp")},
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
}
