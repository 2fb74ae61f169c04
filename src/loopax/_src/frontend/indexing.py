"""Subscripts: checked indices, slices, masks, and look-ups in tuples."""

import dataclasses
import operator
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend import arrays, lengths, merge, ragged, ufuncs, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Deferred, Method
from loopax._src.frontend.promotion import cast, kind_of
from loopax._src.frontend.values import (
    AnyArray,
    Array,
    Dynamic,
    Extent,
    Num,
    Unset,
    Window,
    describe,
    extents_of,
    has_pairs,
    is_number,
    is_static,
    static_int,
)


def read(cx: Context, container: Any, key: Any) -> Any:
    if isinstance(container, Array | Window):
        key = arrays.from_nested(cx, key) if isinstance(key, list) else key
        if _is_mask(key):
            return ragged.select(cx, container, _fitted(cx, key, container))
        if isinstance(key, AnyArray):
            return _gather(cx, container, key)
        return arrays.settle(cx, view(cx, container, key))
    if isinstance(container, Method) and container.name == "at":
        return Deferred(operator.getitem, (container, key), {})
    if isinstance(container, Dynamic):
        raise KernelError(f"{describe(container).capitalize()} cannot be indexed.", "Use the value itself.")
    key = _known(key)
    if isinstance(key, Num) and isinstance(container, tuple | list | range) and container:
        return _pick(cx, container, key)
    if not is_static(key) or (isinstance(key, slice) and not is_static([key.start, key.stop, key.step])):
        raise KernelError(
            f"{describe(container).capitalize()} cannot be indexed like this at run time.", "Use an array."
        )
    return run_static(operator.getitem, container, key)


def target(cx: Context, container: Any, key: Any) -> Array | Window:
    """The view that an assignment to `container[key]` writes."""
    if not isinstance(container, Array | Window):
        raise KernelError(
            f"Only arrays can be written to, not {describe(container)}.",
            "Make a local array, as in np.zeros(n), or build a new tuple or dict.",
        )
    ufuncs.check_writable(cx, container)
    return view(cx, container, key)


def write(cx: Context, container: Any, key: Any, value: Any) -> None:
    if _is_mask(key) and len(key.shape) == len(extents_of(container)) and is_number(value):
        whole = target(cx, container, ...)
        new = arrays.scalar(whole.dtype, arrays.parts_of(cx, value, whole.dtype))
        mask = ufuncs.apart(cx, _fitted(cx, key, whole), whole)
        ragged.fill(cx, whole, lambda chosen, old: merge.choice(cx, chosen.value, new, old), mask, whole)
    else:
        value = arrays.from_sequence(cx, value)
        ufuncs.assign(cx, target(cx, container, key), value)


def view(cx: Context, a: Array | Window, key: Any) -> Array | Window:
    keys = [cx.lift(part) for part in (key if isinstance(key, tuple) else (key,))]
    named = sum(part is not None and part is not ... for part in keys)
    dots = [position for position, part in enumerate(keys) if part is ...] or [len(keys)]
    if named > len(a.shape) or len(dots) > 1:
        raise KernelError(f"Too many indices for {describe(a)}.", "Give at most one index for each axis.")
    keys[dots[0] : dots[0] + 1] = [slice(None)] * (len(a.shape) - named)
    memory = views.memory(a)
    offset, axes = memory.offset, iter(enumerate(zip(a.shape, memory.strides, strict=True)))
    zero = ir.Const(offset.dtype, 0)
    shape: list[Extent] = []
    strides: list[ir.Value] = []
    for part in keys:
        if part is None:
            shape.append(1)
            strides.append(zero)
            continue
        axis, (extent, stride) = next(axes)
        if isinstance(part, slice):
            start, length, step = _slice(cx, part, extent)
            shape.append(length)
            strides.append(arrays.advance(cx, zero, step, stride))
        else:
            start = _checked(cx, part, extent, f"axis {axis} with size ")
        offset = arrays.advance(cx, offset, start, stride)
    room = lengths.room(shape)
    return views.window(
        dataclasses.replace(memory, offset=offset, shape=room, strides=tuple(strides)), tuple(shape)
    )


def _checked(cx: Context, i: Any, extent: Extent, where: str) -> ir.Value:
    """The position that the Python index `i` names. The item fails if there is none."""
    b, index = cx.b, _integer(cx, i, lengths.most(extent))
    n = ir.Const(index.dtype, extent) if isinstance(extent, int) else b.convert(extent.value, index.dtype)
    position = b.op("wrap", index, n) if dtypes.is_signed(index.dtype) else index
    text = f" is out of bounds for {where}"
    rest, values = ((f"{text}{extent}",), ()) if isinstance(extent, int) else ((text, ""), (n,))
    b.check(b.op("below", position, n), ir.Failure("IndexError", ("index ", *rest)), position, *values)
    return position


def _is_mask(key: Any) -> bool:
    return isinstance(key, AnyArray) and key.dtype == dtypes.BOOL


def _fitted(cx: Context, mask: AnyArray, a: Array | Window) -> AnyArray:
    """`mask`, which must have the shape of the leading axes of `a`."""
    axes = list(zip(mask.shape, a.shape, strict=False))
    if len(axes) < len(mask.shape) or any(lengths.are_known((n, m)) and n != m for n, m in axes):
        raise KernelError(
            f"As a mask, {describe(mask)} does not match {describe(a)}.", "Give the arrays matching shapes."
        )
    for n, m in axes:
        failure = ir.Failure("IndexError", ("a mask of length ", " does not match an axis of size ", ""))
        lengths.require_equal(cx, n, m, failure)
    return mask


def _integer(cx: Context, i: Any, extent: int) -> ir.Value:
    if _is_mask(i):
        raise KernelError(
            "A mask must be the only index, and the only write through it is `a[mask] = real number`.",
            "Read a[:, 0][mask] for a[mask, 0]. To write, use a[:] = np.where(mask, new, a), or a loop.",
        )
    if not isinstance(i, Num | int) or not dtypes.is_int(dtype := kind_of(cx, i).dtype):
        raise KernelError(
            f"An index must be an integer, not {describe(i)}.",
            "Convert a number with int(...). In place of several index arrays, or to write through one, "
            "write a loop.",
        )
    width = max(dtype.itemsize, dtypes.index_type(extent).itemsize)
    return cast(cx, i, dtypes.int_type(width, dtypes.is_signed(dtype)))


def _known(key: Any) -> Any:
    """`key`, with constants as Python integers."""
    if isinstance(key, slice):
        return slice(_known(key.start), _known(key.stop), _known(key.step))
    return key if isinstance(key, int) or static_int(key) is None else static_int(key)


def _slice(cx: Context, key: slice, extent: Extent) -> tuple[ir.Value | int, Extent, ir.Value | int]:
    """The start, the length and the step."""
    key = _known(key)
    parts = [key.start, key.stop, key.step]
    if is_static(parts) and isinstance(extent, int):
        positions = range(*run_static(key.indices, extent))
        return (positions.start if positions else 0), len(positions), positions.step
    if key == slice(None):
        return 0, extent, 1
    for part in parts:
        if part is not None and not isinstance(part, int):
            _integer(cx, part, 0)  # refuses the others
    if isinstance(extent, int) and (width := _width(key)) > 0:
        return _fixed_slice(cx, key, width, extent)
    return lengths.sliced(cx, key, extent)


def _width(key: slice) -> int:
    """How far a forward slice stops from its start, if that is a constant, as in x[i:i + 3]. Otherwise 0."""
    is_forward = key.step is None or (isinstance(key.step, int) and key.step > 0)
    if not (is_forward and isinstance(key.start, Num) and isinstance(key.stop, Num)):
        return 0
    terms = ir.linear_form(key.stop.value)
    terms.subtract(ir.linear_form(key.start.value))
    width = terms.pop(None, 0)
    return 0 if any(terms.values()) else width


def _fixed_slice(cx: Context, key: slice, width: int, extent: int) -> tuple[ir.Value, int, int]:
    """It has a static shape, so the item fails where Python would give a shorter slice."""
    b, step, start = cx.b, key.step or 1, _integer(cx, key.start, extent)
    stop = b.op("add", start, width)
    position = b.op("wrap", start, extent) if dtypes.is_signed(start.dtype) else start
    fits = b.op(
        "and", b.op("below", position, max(extent - (width - 1) // step * step, 0)), b.op("ne", stop, 0)
    )
    if step > 1:
        fits = b.op("and", fits, b.op("eq", b.op("lt", start, 0), b.op("lt", stop, 0)))
    if key.stop.dtype.itemsize < stop.dtype.itemsize:  # then it can wrap within the axis
        exact, stop = stop, b.convert(key.stop.value, stop.dtype)
        fits = b.op("and", fits, b.op("eq", stop, exact))
    advice = f"; to cut it short, stop at min(..., {extent})"
    text = ("slice ", ":", f" does not lie within an axis of size {extent}{advice}")
    b.check(fits, ir.Failure("IndexError", text), start, stop)
    return position, len(range(0, width, step)), step


def _gather(cx: Context, a: Array | Window, indices: AnyArray) -> AnyArray:
    _integer(cx, indices if has_pairs(indices) else Num(ir.Value(indices.dtype)), 0)
    shape, rank = indices.shape + a.shape[1:], len(indices.shape)

    def row(index: arrays.Index) -> Any:
        return read(cx, a, arrays.get(cx, indices, index))

    if not lengths.are_known(shape):
        return ragged.formula(
            cx, a.dtype, shape, lambda index: arrays.get(cx, row(index[:rank]), index[rank:]), (a, indices)
        )
    result = arrays.new(cx, a.dtype, shape)
    arrays.each(cx, shape[:rank], lambda at: arrays.fill(cx, arrays.at(cx, result, at), lambda x: x, row(at)))
    return result


def _pick(cx: Context, items: Any, i: Num) -> Any:
    """An element of a tuple at a run-time index, by a chain of choices."""
    position = _checked(cx, i, len(items), f"a {type(items).__name__} of ")
    result = items[0]
    for k in range(1, len(items)):
        cx.step()
        result = merge.choice(cx, cx.b.op("eq", position, k), items[k], result)
        if isinstance(result, Unset):
            raise KernelError(f"With a run-time index, the element {result.problem}", result.fix)
    return result
