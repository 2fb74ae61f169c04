"""Primitives that index at run time. As in JAX, an index out of range clamps, fills or is dropped."""

import functools
from collections.abc import Sequence

from jax.lax import GatherScatterMode as Mode

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend import layouts
from loopax._src.frontend.arrays import elements, gathers, indices, lazy, loops, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.traced import interpreter
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.values import Array, Element, Index, Int


def _clamped(cx: Context, i: ir.Value, highest: int) -> tuple[Int, ir.Value]:
    """The nearest position in [0, highest], and whether it is `i`."""
    b = cx.b
    near = b.op("min", b.op("max", i, 0), min(highest, dtypes.bounds(i.dtype)[1]))
    return indices.of(cx, near), b.op("eq", near, i)


def _window(cx: Context, x: Array, starts: Sequence[Array], shape: Sequence[int]) -> Array:
    axes = zip(starts, x.shape, shape, strict=True)
    return views.window(
        cx, x, [_clamped(cx, lazy.read(cx, i, ()), n - m)[0] for i, n, m in axes], tuple(shape)
    )


def _writable(cx: Context, e: Equation, x: Array) -> Array:
    """An update is made in place where it can be, so a loop of them takes linear time."""
    if x.storage not in e.spare or not layouts.is_whole(x):
        return lazy.evaluate(cx, x)
    lazy.buffer_of(cx, x)
    return x


def _dynamic_update(cx: Context, e: Equation, x: Array, update: Array, *starts: Array) -> Array:
    array = _writable(cx, e, x)
    maps.assign(cx, _window(cx, array, starts, update.shape), update)
    return array


def _locate(
    cx: Context, x: Array, starts: Array, batch: Index, sizes: Sequence[int], numbers: Sequence[Sequence[int]]
) -> tuple[Index, list[views.Steps], ir.Value]:
    """The window of `x` that a gather reads or a scatter writes, as an affine view, and whether it fits.

    The dimension numbers of the two primitives have the same fields under different names.
    """
    _, collapsed, indexed, batching, starts_batching = numbers
    spanned = indices.other_axes(x.ndim, collapsed, batching)
    corner: dict[int, Int] = {axis: batch[k] for axis, k in zip(batching, starts_batching, strict=True)}
    inside: ir.Value = ir.TRUE
    for k, axis in enumerate(indexed):
        corner[axis], fits = _clamped(
            cx, lazy.read(cx, starts, [*batch, k]), x.shape[axis] - int(sizes[axis])
        )
        inside = cx.b.op("and", inside, fits)
    steps: list[views.Steps] = [{spanned.index(axis): 1} if axis in spanned else {} for axis in range(x.ndim)]
    return [corner.get(axis, 0) for axis in range(x.ndim)], steps, inside


def _gather(cx: Context, e: Equation, x: Array, starts: Array) -> Array:
    numbers = e["dimension_numbers"]
    window = numbers.offset_dims
    shape, others = tuple(e.shape[axis] for axis in window), indices.other_axes(len(e.shape), window)

    def at(index: Index) -> Element:
        corner, steps, inside = _locate(cx, x, starts, [index[k] for k in others], e["slice_sizes"], numbers)
        found = lazy.read(cx, views.affine(cx, x, shape, corner, steps), [index[k] for k in window])
        if e["mode"] != Mode.FILL_OR_DROP:
            return found
        filler = elements.constant(x.dtype, 0 if e["fill_value"] is None else e["fill_value"])
        return elements.select(cx.b, inside, found, filler)

    return gathers.gather(cx, x, e.shape, at, starts)


def _scatter(cx: Context, e: Equation, x: Array, starts: Array, updates: Array) -> Array:
    """Windows may overlap, so they go in order. Each is a map."""
    numbers, array = e["dimension_numbers"], _writable(cx, e, x)
    starts, updates = (maps.apart(cx, z, array) for z in (starts, updates))
    others = indices.other_axes(updates.ndim, numbers.update_window_dims)
    spanned = indices.other_axes(x.ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)
    lengths = dict(zip(spanned, (updates.shape[axis] for axis in numbers.update_window_dims), strict=True))
    sizes = [lengths.get(axis, 1) for axis in range(x.ndim)]

    def combine(old: Element, new: Element) -> Element:
        return interpreter.on_elements(cx, e["update_jaxpr"], old, new)[0]

    def visit(batch: Index) -> None:
        corner, steps, inside = _locate(cx, x, starts, batch, sizes, numbers)
        update = views.fixed(cx, updates, dict(zip(others, batch, strict=True)))
        target = views.affine(cx, array, update.shape, corner, steps)
        change = functools.partial(
            lazy.fill, cx, target, update, None if e["update_jaxpr"] is None else combine
        )
        cx.b.if_(ir.TRUE if e["mode"] == Mode.CLIP else inside, change, list)

    if x.size:
        loops.in_order(cx, tuple(updates.shape[axis] for axis in others), visit)
    return array


RULES: dict[str, Rule] = {
    "dynamic_slice": lambda cx, e, x, *starts: _window(cx, x, starts, e.shape),
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    **{f"scatter{suffix}": _scatter for suffix in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
