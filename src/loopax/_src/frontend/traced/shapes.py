"""Primitives that only rearrange elements. Each rewrites the index."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from loopax._src import ir
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import elementwise, tensors
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.traced.tensors import At, Element, Index, Tensor
from loopax._src.frontend.views import Shape


def flat_index(cx: Context, index: Index, shape: Shape) -> ir.Value:
    flat = tensors.position(cx, 0)
    for i, n in zip(index, shape, strict=True):
        flat = cx.b.op("add", cx.b.op("mul", flat, n), i)
    return flat


def _transposed(x: Tensor, order: Sequence[int]) -> At:
    return lambda index: x.at(tensors.gathered((order, index)))


def _reshape(cx: Context, e: Equation, x: Tensor) -> At:
    order = e.eqn.params.get("dimensions") if e.name == "reshape" else None
    shape = x.shape if order is None else tuple(x.shape[axis] for axis in order)
    source = x.at if order is None else _transposed(x, order)

    def at(index: Index) -> Element:
        if [n for n in shape if n != 1] == [n for n in e.shape if n != 1]:
            kept = (i for i, n in zip(index, e.shape, strict=True) if n != 1)
            return source([tensors.position(cx, 0) if n == 1 else next(kept) for n in shape])
        flat = flat_index(cx, index, e.shape)
        steps = (cx.b.op("floordiv", flat, math.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        return source([cx.b.op("mod", i, n) for i, n in zip(steps, shape, strict=True)])

    return at


def _broadcast(cx: Context, e: Equation, x: Tensor) -> At:
    return lambda index: elementwise.broadcast_at(cx, x, [index[k] for k in e["broadcast_dimensions"]])


def _slice(cx: Context, e: Equation, x: Tensor) -> At:
    def at(index: Index) -> Element:
        axes = zip(index, e["start_indices"], e["strides"] or [1] * len(index), strict=True)
        return x.at([cx.b.op("add", cx.b.op("mul", i, step), start) for i, start, step in axes])

    return at


def _reverse(cx: Context, e: Equation, x: Tensor) -> At:
    def at(index: Index) -> Element:
        axes = enumerate(zip(index, x.shape, strict=True))
        return x.at([cx.b.op("sub", n - 1, i) if axis in e["dimensions"] else i for axis, (i, n) in axes])

    return at


def _tile(cx: Context, e: Equation, x: Tensor) -> At:
    return lambda index: x.at([cx.b.op("mod", i, n) for i, n in zip(index, x.shape, strict=True)])


def _pick(cx: Context, i: ir.Value, pieces: Sequence[tuple[int, Callable[[], Element]]]) -> Element:
    """The last piece that starts at or before `i`."""
    if len(pieces) == 1:
        return pieces[0][1]()
    half = len(pieces) // 2
    sides = (functools.partial(_pick, cx, i, side) for side in (pieces[:half], pieces[half:]))
    return tensors.choose(cx, cx.b.op("lt", i, pieces[half][0]), *sides)


def _shifted(cx: Context, x: Tensor, axis: int, by: int, index: Index) -> Element:
    return x.at(tensors.replaced(index, axis, cx.b.op("add", index[axis], by)))


def _concatenate(cx: Context, e: Equation, *xs: Tensor) -> At:
    axis = e["dimension"]
    starts = itertools.accumulate((x.shape[axis] for x in xs), initial=0)
    placed = [(start, x) for start, x in zip(starts, xs, strict=False) if x.shape[axis]]
    return lambda index: _pick(
        cx, index[axis], [(k, functools.partial(_shifted, cx, x, axis, -k, index)) for k, x in placed]
    )


def _stack(cx: Context, e: Equation, *xs: Tensor) -> At:
    def at(index: Index) -> Element:
        rest = [i for axis, i in enumerate(index) if axis != e["axis"]]
        return _pick(cx, index[e["axis"]], [(k, functools.partial(x.at, rest)) for k, x in enumerate(xs)])

    return at


def _split(cx: Context, e: Equation, x: Tensor) -> tuple[At, ...]:
    starts = itertools.accumulate(e["sizes"][:-1], initial=0)
    return tuple(functools.partial(_shifted, cx, x, e["axis"], start) for start in starts)


def _unstack(cx: Context, e: Equation, x: Tensor) -> tuple[At, ...]:
    def at(k: int, index: Index) -> Element:
        return x.at([*index[: e["axis"]], tensors.position(cx, k), *index[e["axis"] :]])

    return tuple(functools.partial(at, k) for k in range(len(e.avals)))


def padded_at(
    cx: Context, x: Tensor, index: Index, lows: Sequence[int], steps: Sequence[int], filler: Element
) -> Element:
    """An element of `x`, once it is spread out by `steps` and shifted by `lows`."""
    b, source = cx.b, []
    inside: ir.Value = ir.TRUE
    for i, n, low, step in zip(index, x.shape, lows, steps, strict=True):
        shifted = b.op("sub", i, low)
        source.append(b.op("floordiv", shifted, step))
        inside = b.op("and", inside, b.op("below", source[-1], n))
        inside = b.op("and", inside, b.op("eq", b.op("mod", shifted, step), 0)) if step > 1 else inside
    return tensors.choose(cx, inside, lambda: x.at(source), lambda: filler)


def _pad(cx: Context, e: Equation, x: Tensor, filler: Tensor) -> At:
    lows, steps = [low for low, _, _ in e["padding_config"]], [gap + 1 for _, _, gap in e["padding_config"]]
    return lambda index: padded_at(cx, x, index, lows, steps, filler.at(()))


def _identity(cx: Context, e: Equation, *xs: Tensor) -> list[Tensor]:
    return list(xs)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda cx, e, x: _transposed(x, e["permutation"]),
    "slice": _slice,
    "rev": _reverse,
    "tile": _tile,
    "concatenate": _concatenate,
    "stack": _stack,
    "split": _split,
    "unstack": _unstack,
    "pad": _pad,
    "iota": lambda cx, e: lambda index: elementwise.convert(cx, index[e["dimension"]], e.dtype),
    "empty": lambda cx, e: lambda index: tensors.constant(e.dtype, 0),
    **dict.fromkeys(("copy", "optimization_barrier", "name", "random_clone"), _identity),
    **dict.fromkeys(("device_put", "pvary", "reshard", "sharding_constraint"), _identity),
}
