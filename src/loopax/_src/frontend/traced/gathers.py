"""Primitives that index at run time. As in JAX, an index out of range clamps, fills or is dropped."""

import functools
from collections.abc import Sequence

from jax.lax import GatherScatterMode as Mode

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter, tensors
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.traced.tensors import At, Element, Index, Tensor
from loopax._src.frontend.values import Array


def _clamped(cx: Context, i: ir.Value, highest: int) -> tuple[ir.Value, ir.Value]:
    """The nearest position in [0, highest], and whether it is `i`."""
    b = cx.b
    near = b.op("min", b.op("max", i, 0), min(highest, dtypes.bounds(i.dtype)[1]))
    return tensors.position(cx, near), b.op("eq", near, i)


def _moved(cx: Context, starts: Index, index: Index) -> Index:
    return [cx.b.op("add", start, i) for start, i in zip(starts, index, strict=True)]


def _corner(cx: Context, x: Tensor, starts: Sequence[Tensor], sizes: Sequence[int]) -> Index:
    return [_clamped(cx, i.at(()), n - size)[0] for i, n, size in zip(starts, x.shape, sizes, strict=True)]


def _dynamic_slice(cx: Context, e: Equation, x: Tensor, *starts: Tensor) -> At:
    corner = _corner(cx, x, starts, e.shape)
    return lambda index: x.at(_moved(cx, corner, index))


def _writable(cx: Context, e: Equation, x: Tensor) -> Array:
    """An update is made in place where it can be, so a loop of them takes linear time."""
    return x.array if x.array is not None and x.ref in e.spare else tensors.copy(cx, x)


def _dynamic_update(cx: Context, e: Equation, x: Tensor, update: Tensor, *starts: Tensor) -> list[Tensor]:
    corner, array = _corner(cx, x, starts, update.shape), _writable(cx, e, x)
    tensors.each(cx, update.shape, lambda at: tensors.put(cx, array, _moved(cx, corner, at), update.at(at)))
    return [tensors.stored(cx, array)]


def _locate(
    cx: Context,
    x: Tensor,
    starts: Tensor,
    index: Index,
    sizes: Sequence[int],
    numbers: Sequence[Sequence[int]],
) -> tuple[Index, ir.Value]:
    """Where in `x` an element of a gather's result, or of a scatter's update, lies, and whether it does.

    The dimension numbers of the two primitives have the same fields under different names.
    """
    window, collapsed, indexed, batching, starts_batching = numbers
    batch = [index[axis] for axis in tensors.other_axes(len(index), window)]
    spanned = tensors.other_axes(len(x.shape), collapsed, batching)
    found = list(
        tensors.gathered(
            (spanned, (index[axis] for axis in window)),
            (collapsed, [tensors.position(cx, 0)] * len(collapsed)),
            (batching, (batch[axis] for axis in starts_batching)),
        )
    )
    inside: ir.Value = ir.TRUE
    for k, axis in enumerate(indexed):
        start, fits = _clamped(cx, starts.at([*batch, tensors.position(cx, k)]), x.shape[axis] - sizes[axis])
        found[axis], inside = cx.b.op("add", start, found[axis]), cx.b.op("and", inside, fits)
    return found, inside


def _gather(cx: Context, e: Equation, x: Tensor, starts: Tensor) -> At:
    def at(index: Index) -> Element:
        source, inside = _locate(cx, x, starts, index, e["slice_sizes"], e["dimension_numbers"])
        if e["mode"] != Mode.FILL_OR_DROP:
            return x.at(source)
        filler = tensors.constant(x.dtype, 0 if e["fill_value"] is None else e["fill_value"])
        return tensors.select(cx, inside, x.at(source), filler)

    return at


def _scatter(cx: Context, e: Equation, x: Tensor, starts: Tensor, updates: Tensor) -> list[Tensor]:
    numbers, array = e["dimension_numbers"], _writable(cx, e, x)
    spanned = tensors.other_axes(len(x.shape), numbers.inserted_window_dims, numbers.operand_batching_dims)
    lengths = dict(zip(spanned, (updates.shape[axis] for axis in numbers.update_window_dims), strict=True))
    sizes = [lengths.get(axis, 1) for axis in range(len(x.shape))]

    def change(target: Index, new: Element) -> None:
        if e["update_jaxpr"] is not None:
            both = [tensors.uniform((), x.dtype, z) for z in (tensors.get(cx, array, target), new)]
            new = interpreter.run(cx, e["update_jaxpr"], both)[0].at(())
        tensors.put(cx, array, target, new)

    def visit(index: Index) -> None:
        target, inside = _locate(cx, x, starts, index, sizes, numbers)
        kept = ir.TRUE if e["mode"] == Mode.CLIP else inside
        cx.b.if_(kept, functools.partial(change, target, updates.at(index)), list)

    if x.size:
        tensors.each(cx, updates.shape, visit)
    return [tensors.stored(cx, array)]


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    **{f"scatter{suffix}": _scatter for suffix in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
