"""Arrays that share the storage of another. Each is an affine map of indices."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import indices, lazy, lengths
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Access, Array, Element, Extent, Index, Int, Place, Shape, is_known

Steps = Mapping[int, Int]
"""How far a position moves with each axis of a view."""


def affine(
    cx: Context,
    a: Array,
    shape: Shape,
    starts: Index,
    steps: Sequence[Steps],
    guards: Sequence[Place] = (),
) -> Array:
    """The view in which axis k of `a` begins at `starts[k]` and moves by `steps[k]`."""
    strides: list[Int] = [0] * len(shape)
    for moves, stride in zip(steps, a.strides, strict=True):
        for axis, step in moves.items():
            strides[axis] = indices.advance(cx, strides[axis], step, stride)

    def at(index: Index) -> Element:
        axes = zip(starts, steps, strict=True)
        return lazy.read(
            cx, a, [indices.dot(cx, i, (index[k] for k in moves), moves.values()) for i, moves in axes]
        )

    offset = indices.dot(cx, a.offset, starts, a.strides)
    return Array(shape, a.dtype, a.storage, offset, tuple(strides), a.access, at, guards)


def window(cx: Context, a: Array, starts: Index, shape: Shape, steps: Index | None = None) -> Array:
    """A slice of every axis, which must lie within `a`."""
    return affine(cx, a, shape, starts, [{k: step} for k, step in enumerate(steps or [1] * a.ndim)])


def resized(cx: Context, a: Array, shape: Shape) -> Array:
    """`a`, with other names for its lengths. A check has shown that they are equal."""
    return (
        a
        if a.shape == shape
        else affine(cx, a, shape, [0] * a.ndim, [{k: 1} for k in range(a.ndim)], a.guards)
    )


def along(cx: Context, a: Array, axis: int, start: Int, length: Extent, step: Int = 1) -> Array:
    """A slice of one axis."""
    starts, steps = indices.replaced([0] * a.ndim, axis, start), indices.replaced([1] * a.ndim, axis, step)
    return window(cx, a, starts, (*a.shape[:axis], length, *a.shape[axis + 1 :]), steps)


def fixed(cx: Context, a: Array, positions: Mapping[int, Int]) -> Array:
    """The part of `a` at these positions of some of its axes."""
    if not positions:
        return a
    kept = indices.other_axes(a.ndim, positions)
    starts = [positions.get(axis, 0) for axis in range(a.ndim)]
    steps = [{} if axis in positions else {kept.index(axis): 1} for axis in range(a.ndim)]
    return affine(cx, a, tuple(a.shape[axis] for axis in kept), starts, steps)


def row(cx: Context, a: Array, leading: Index) -> Array:
    return fixed(cx, a, dict(enumerate(leading)))


def flip(cx: Context, a: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        last = indices.op(cx, "sub", indices.of(cx, indices.value(cx, a.shape[axis])), 1)
        a = along(cx, a, axis, last, a.shape[axis], -1)
    return a


def transpose(cx: Context, a: Array, axes: Sequence[int]) -> Array:
    order = [int(axis) % a.ndim for axis in axes]
    return expand(cx, a, tuple(a.shape[axis] for axis in order), [order.index(k) for k in range(a.ndim)])


def expand(cx: Context, a: Array, shape: Shape, axes: Sequence[int]) -> Array:
    """`a` in `shape`, where its own axes become `axes`. The item fails if a run-time length does not fit.

    It repeats along the other axes, and along those where it has one element. A negative axis is dropped.
    """
    if a.shape == shape and list(axes) == list(range(a.ndim)):
        return a
    wanted = [shape[axis] if axis >= 0 else 1 for axis in axes]
    if any(is_known((n, m)) and n not in (m, 1) for n, m in zip(a.shape, wanted, strict=True)):
        raise KernelError(
            f"Shape {a.shape} does not fit into shape {shape}.", "Give the arrays matching shapes."
        )
    moves = (_step(cx, n, m) for n, m in zip(a.shape, wanted, strict=True))
    steps = [{axis: step} if axis >= 0 else {} for axis, step in zip(axes, moves, strict=True)]
    added = [n for axis, n in enumerate(shape) if axis not in axes or a.shape[axes.index(axis)] != n]
    takes_all = is_known(added) and 0 not in added
    return affine(cx, a, shape, [0] * a.ndim, steps, a.guards if takes_all else ())


def _step(cx: Context, n: Extent, wanted: Extent) -> Int:
    """How far a position among `n` elements moves when they are broadcast to `wanted`: by 1 or by 0."""
    if n in (wanted, 1):
        return int(n == wanted)
    fits = cx.b.op("or", indices.test(cx, "eq", n, wanted), indices.test(cx, "eq", n, 1))
    failure = ir.Failure("ValueError", ("could not broadcast an axis of length ", " to length ", ""))
    cx.b.check(fits, failure, indices.value(cx, n), indices.value(cx, wanted))
    return 1 if wanted == 1 else indices.of(cx, indices.test(cx, "ne", n, 1))


def broadcast(cx: Context, a: Array, shape: Shape) -> Array:
    return expand(cx, a, shape, range(len(shape) - a.ndim, len(shape)))


def part(cx: Context, a: Array, k: int) -> Array:
    """The real or the imaginary parts of a complex array, or one word of each key."""
    offset, dtype = indices.advance(cx, a.offset, k, 1), pairs.part_dtype(a.dtype)
    return dataclasses.replace(a, dtype=dtype, offset=offset, at=lambda index: lazy.read(cx, a, index)[k])


def with_access(a: Array, access: Access) -> Array:
    return a if a.access == access else dataclasses.replace(a, access=access)


def reshape(cx: Context, a: Array, shape: Shape) -> Array:
    """A view where NumPy is known to give one, and otherwise a copy. The sizes must agree."""
    if a.shape == shape:
        return a
    if not is_known(a.shape + shape):
        return _reshape_by_lengths(cx, a, shape)
    strides = _reshaped_strides(a, shape)
    if strides is None:
        a, strides = lazy.copy(cx, a), layouts.dense_strides(shape, a.dtype)
    groups = _groups(a.shape, shape)
    if not lazy.is_small(shape) and any(sum(n > 1 for n in a.shape[old]) > 1 for old, _ in groups):
        lazy.buffer_of(cx, a)  # to find an element of axes that merge, it would have to divide

    def at(index: Index) -> Element:
        runs = ((indices.ravel(cx, index[new], shape[new]), a.shape[old]) for old, new in groups)
        return lazy.read(cx, a, [i for both in runs for i in indices.unravel(cx, *both)])

    return Array(shape, a.dtype, a.storage, a.offset, strides, a.access, at, a.guards)


def reshape_in_place(cx: Context, a: Array, shape: Shape) -> tuple[ir.Value, Array]:
    """For strides that are known only at run time: whether NumPy gives a view, and the view if it does."""
    lazy.buffer_of(cx, a)
    is_view: ir.Value = ir.TRUE
    strides: list[Int] = []
    for old, new in _groups(a.shape, shape):
        axes = [(n, stride) for n, stride in zip(a.shape[old], a.strides[old], strict=True) if n > 1]
        for (_, outer), inner in itertools.pairwise(axes):
            is_view = cx.b.op("and", is_view, indices.test(cx, "eq", outer, indices.op(cx, "mul", *inner)))
        steps = layouts.dense_strides(shape[new], cx.index)
        strides += [indices.advance(cx, 0, step, axes[-1][1] if axes else 0) for step in steps]
    return is_view, Array(shape, a.dtype, a.storage, a.offset, tuple(strides), a.access)


def _reshape_by_lengths(cx: Context, a: Array, shape: Shape) -> Array:
    old, new = ([axis for axis, n in enumerate(z) if n != 1] for z in (a.shape, shape))
    if [a.shape[axis] for axis in old] == [shape[axis] for axis in new]:
        return expand(cx, a, shape, [new[old.index(k)] if k in old else -1 for k in range(a.ndim)])
    a = flat(cx, a)
    steps = lengths.packed_strides(cx, shape, cx.index)
    return affine(cx, a, shape, [0], [dict(enumerate(steps))], a.guards)


def flat(cx: Context, a: Array) -> Array:
    """All the elements in row-major order: a view if they are known to lie so, and otherwise a copy."""
    shape = (lengths.product(cx, a.shape),)
    if a.ndim == 1 or is_known(a.shape):
        return reshape(cx, a, shape) if a.ndim != 1 else a
    if layouts.has_strides(a, lengths.packed_strides(cx, a.shape, a.dtype)):
        lazy.buffer_of(cx, a)
        return Array(shape, a.dtype, a.storage, a.offset, (pairs.width(a.dtype),), a.access)
    result = lazy.new(cx, a.dtype, shape)
    lazy.fill(cx, reshape(cx, result, a.shape), a)
    return result


def _reshaped_strides(a: Array, shape: Shape) -> tuple[Any, ...] | None:
    if layouts.is_dense(a) or a.size == 0:
        return layouts.dense_strides(shape, a.dtype)
    if [n for n in a.shape if n != 1] == [n for n in shape if n != 1]:
        kept = (stride for n, stride in zip(a.shape, a.strides, strict=True) if n != 1)
        return tuple(0 if n == 1 else next(kept) for n in shape)
    if not layouts.is_static(a):
        return None
    try:
        return np.reshape(layouts.model(a.shape, a.strides, pairs.width(a.dtype)), shape, copy=False).strides
    except ValueError:
        return None


def _groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Runs of axes of the two shapes that hold the same elements."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        ends = (j for j in range(len(new) + 1) if math.prod(new[:j]) == math.prod(old[:i]))
        cuts += [(i, j) for j in ends][:1]
    cuts.append((len(old), len(new)))
    return [(slice(i, m), slice(j, n)) for (i, j), (m, n) in itertools.pairwise(cuts)]
