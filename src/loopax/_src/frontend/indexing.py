"""Subscripts: checked indices, slices, masks, and look-ups in tuples."""

import functools
import operator
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.base.errors import KernelError
from loopax._src.frontend import (
    classes,
    containers,
    heap,
    keys,
    lists,
    lookups,
    merge,
    ndarrays,
    protocols,
    slices,
    snapshots,
    ufuncs,
)
from loopax._src.frontend.arrays import elements, gathers, indices, lazy, maps, overlap, views
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.frame import Deferred, Method
from loopax._src.frontend.guesses import Holding
from loopax._src.frontend.heap import Instance
from loopax._src.frontend.promotion import cast, kind_of
from loopax._src.frontend.stdlib import sequences
from loopax._src.frontend.values import (
    Array,
    Dynamic,
    Extent,
    Flat,
    Int,
    Num,
    Stack,
    Total,
    Unreachable,
    describe,
    extents_of,
    is_number,
    is_ragged,
    is_static,
    most,
    static_int,
)

_MOST_CHOICES = 4  # items, of a list of numbers that a run-time index writes to in registers


def is_left_to_jax(container: Any, key: Any) -> bool:
    """Whether JAX code reads this as JAX does, where a position that is out of range is clamped."""
    parts = key if isinstance(key, tuple) else (key,)
    positions = [part for part in parts if not (part is None or part is ... or isinstance(part, slice))]
    are_static = all(is_static(part) for part in parts if isinstance(part, slice))
    is_jaxs = isinstance(container, Array) and not (container.access.may_change or is_ragged(container))
    return (
        is_jaxs and are_static and bool(positions) and not any(_is_mask(x) or is_ragged(x) for x in positions)
    )


def read(cx: Context, container: Any, key: Any) -> Any:
    container = containers.given(cx, container)
    if protocols.method(container, "getitem"):
        return protocols.invoke(cx, container, "getitem", key)
    if containers.is_container(container):
        return _item(cx, container, key)
    key = for_arrays(cx, key)
    if isinstance(container, Array) and _is_everything(key) and _is_ref(cx, container):
        return ndarrays.settle(cx, ndarrays.freeze(lazy.copy(cx, container)))
    if isinstance(container, Flat) and not is_number(key):  # it gives a copy
        return read(cx, views.reshape(cx, lazy.copy(cx, container.base), container.shape), key)
    if isinstance(container, Array):
        if _is_mask(key):
            return gathers.compress(cx, [container], _fitted(cx, key, container))[0]
        if has_arrays(key):
            source, positions, axes = _selection(cx, container, key)
            return views.transpose(cx, gathers.take(cx, source, *positions), axes)
        return ndarrays.settle(cx, view(cx, container, key))
    if isinstance(container, Method) and container.name == "at":
        if isinstance(container.owner, Array) and _is_ref(cx, container.owner) and not has_arrays(key):
            cx.ref_views.append(part := view(cx, container.owner, key))
            return part
        return Deferred(operator.getitem, (container, key))
    if isinstance(container, Dynamic):
        raise KernelError(f"{describe(container).capitalize()} cannot be indexed.", "Use the value itself.")
    key = _known(key)
    if isinstance(key, Num) and isinstance(container, tuple | list | range) and container:
        return _pick(cx, container, key)
    if (
        isinstance(container, dict)
        and hasattr(container, "__missing__")
        and is_static(key)
        and key not in container
    ):
        raise KernelError(f"A `{type(container).__name__}` would make up the item {key!r}.", "Use `.get`.")
    if not is_static(key):
        raise KernelError(
            f"{describe(container).capitalize()} cannot be indexed like this at run time.", "Use an array."
        )
    return run_static(operator.getitem, container, key)


def for_arrays(cx: Context, x: Any) -> Any:
    """A key or a value, as NumPy takes it."""
    return x if type(x) in (Num, Array, int, float, slice) else snapshots.for_numpy(cx, x)


def _item(cx: Context, container: Any, key: Any) -> Any:
    """Of a list or a dict."""
    items = containers.plain(cx, container)
    if isinstance(items, dict) and not is_static(key := keys.known(key)):
        return containers.look_up(cx, container, key)
    key = key if isinstance(items, dict) else _known(containers.given(cx, key))
    if isinstance(key, slice) and (isinstance(items, Stack) or not is_static(key)):
        return containers.call(cx, sequences.sliced, container, *list_slice(cx, items, key))
    if isinstance(items, list) and isinstance(key, Num):
        if len(items) > limits.SMALL or any(isinstance(x, Instance | Stack) for x in classes.within(items)):
            cx.hints.require(
                Holding.STORED,
                () if lookups.is_table(cx, items) and items is container else heap.sites_of(cx, container),
            )
        if not (lookups.is_ragged(items) and items is container and lookups.is_from_outside(cx, items)):
            if lookups.is_ragged(items):
                containers.to_memory(cx, container, Holding.STORED)
            return _pick(cx, items, key)
        items = lookups.in_memory(cx, items)
    if isinstance(items, Stack):
        return lists.read(cx, items, list_position(cx, items, key))
    if not is_static(key):
        raise KernelError(
            f"{describe(items).capitalize()} cannot be indexed by {describe(key)}.", "Use an integer."
        )
    found = containers.attempt(cx, operator.getitem, items, key)
    return containers.made(cx, found, "slice") if isinstance(key, slice) else found


def list_slice(cx: Context, items: Any, key: slice) -> list[Any]:
    """The start, the count and the step."""
    extent = lists.extent(cx, items) if isinstance(items, Stack) else len(items)
    start, count, step = _slice(cx, key, extent, has_shape=False)
    return [x if isinstance(x, int) else Num(x, weak=True) for x in (start, indices.count(count), step)]


def _set_item(cx: Context, container: Any, key: Any, value: Any) -> None:
    items = containers.plain(cx, container)
    key = keys.known(key) if isinstance(items, dict) else _known(containers.given(cx, key))
    if isinstance(key, slice):
        containers.call(cx, sequences.replace, container, *list_slice(cx, items, key), value)
        return
    is_few = isinstance(items, list) and len(items) <= _MOST_CHOICES and all(map(is_number, [*items, value]))
    if not (is_static(key) or (is_few and isinstance(key, Num))):
        container = containers.in_memory(cx, container, Holding.STORED)
    container = containers.changeable(cx, container, isinstance(items, dict) and key not in items)
    if isinstance(container, Stack):
        lists.replace(cx, container, list_position(cx, container, key), value)
        return
    items = items.copy()
    if isinstance(key, Num):
        position = _checked(cx, key, len(items), "a list of ")
        items = [merge.chosen(cx, cx.b.op("eq", position, k), value, x) for k, x in enumerate(items)]
    else:
        containers.attempt(cx, operator.setitem, items, key, value)
    containers.update(cx, container, items)


def _is_everything(key: Any) -> bool:
    return key is ... or (isinstance(key, tuple) and all(part is ... for part in key))


def _is_ref(cx: Context, a: Array) -> bool:
    """Whether `a` is the whole of a Ref or what `.at` gave of one, which `[...]` reads as JAX does."""
    return any(
        (a.shape, a.strides) == (local.shape, local.strides) and overlap.may_be_same(a.storage, local.storage)
        for local in (*(local for _, local in cx.refs), *(x for x in cx.ref_views if x.offset == a.offset))
    )


def target(cx: Context, container: Any, key: Any) -> Array:
    """The view that an assignment to `container[key]` writes."""
    if not isinstance(container, Array):
        raise KernelError(
            f"{describe(container).capitalize()} cannot be written to.",
            "Make it a list, or a local array, as in np.zeros(n).",
        )
    ufuncs.check_writable(container.base if isinstance(container, Flat) and is_number(key) else container)
    return view(cx, container, key)


def write(cx: Context, container: Any, key: Any, value: Any) -> None:
    container = containers.given(cx, container)
    if protocols.method(container, "setitem"):
        protocols.invoke(cx, container, "setitem", key, value)
    elif containers.is_container(container):
        _set_item(cx, container, key, value)
    else:
        value = value.value if isinstance(value, Total) else value  # the number would be broadcast
        _set_elements(cx, container, for_arrays(cx, key), for_arrays(cx, value))


def _set_elements(cx: Context, container: Any, key: Any, value: Any) -> None:
    if _is_mask(key) and key.ndim == len(extents_of(container)) and is_number(value):
        whole = target(cx, container, ...)
        new, mask = ndarrays.element_of(cx, value, whole.dtype), _fitted(cx, key, whole)
        maps.assign(cx, whole, mask, lambda old, is_chosen: elements.select(cx.b, is_chosen, new, old))
    elif has_arrays(key):
        whole, positions, axes = _selection(cx, target(cx, container, ...), key)
        shape = positions[0].shape + whole.shape[len(positions) :]
        x = ndarrays.converted(cx, ndarrays.from_sequence(cx, value), whole.dtype)
        x = views.broadcast(cx, x, tuple(shape[axis] for axis in axes))
        x = views.transpose(cx, x, [*map(axes.index, range(len(axes)))])
        gathers.put(cx, whole, positions, x, are_distinct=_is_mask(key))
    else:
        value = ndarrays.from_sequence(cx, value)
        ufuncs.assign(cx, target(cx, container, key), value)


def view(cx: Context, a: Array, key: Any, tests: list[ir.Value] | None = None) -> Array:
    """With `tests`, it only adds to them whether its slices are whole."""
    if is_number(key) and a.shape:
        return ndarrays.row(cx, a, [_checked(cx, key, a.shape[0], "axis 0 with size ")])
    parts = [cx.lift(part) for part in (key if isinstance(key, tuple) else (key,))]
    named = sum(part is not None and part is not ... for part in parts)
    dots = [position for position, part in enumerate(parts) if part is ...] or [len(parts)]
    if named > a.ndim or len(dots) > 1:
        raise KernelError(f"Too many indices for {describe(a)}.", "Give at most one index for each axis.")
    parts[dots[0] : dots[0] + 1] = [slice(None)] * (a.ndim - named)
    shape: list[Extent] = []
    starts: list[Int] = []
    steps: list[views.Steps] = []
    for part in parts:
        axis = len(starts)
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            start, length, step = _slice(cx, part, a.shape[axis], tests)
            starts.append(indices.of(cx, start))
            steps.append({len(shape): indices.of(cx, step)})
            shape.append(length)
        else:
            starts.append(indices.of(cx, _checked(cx, part, a.shape[axis], f"axis {axis} with size ")))
            steps.append({})
    return views.affine(cx, a, tuple(shape), starts, steps)


def _checked(cx: Context, i: Any, extent: Extent, where: str) -> ir.Value:
    """The position that the Python index `i` names. The item fails if there is none."""
    b, index = cx.b, _integer(cx, i, most(extent))
    n = ir.Const(index.dtype, extent) if isinstance(extent, int) else b.convert(extent.value, index.dtype)
    position = b.op("wrap", index, n) if dtypes.is_signed(index.dtype) else index
    text = f" is out of bounds for {where}"
    rest, values = ((f"{text}{extent}",), ()) if isinstance(extent, int) else ((text, ""), (n,))
    b.check(b.op("below", position, n), ir.Failure("IndexError", ("index ", *rest)), position, *values)
    return position


def list_position(cx: Context, stack: Stack, key: Any) -> ir.Value:
    if not is_number(key):
        raise KernelError(
            "This takes one integer index into a list.", "Write a loop, or index np.array(...) of the list."
        )
    return _checked(cx, key, lists.extent(cx, stack), "a list of ")


def _is_mask(key: Any) -> bool:
    return isinstance(key, Array) and key.dtype == dtypes.BOOL


def _fitted(cx: Context, mask: Array, a: Array) -> Array:
    """`mask`, which must have the shape of the leading axes of `a`."""
    leading = a.shape[: mask.ndim]
    if indices.differ(mask.shape, leading):
        raise KernelError(
            f"As a mask, {describe(mask)} does not match {describe(a)}.", "Give the arrays matching shapes."
        )
    for n, m in zip(mask.shape, leading, strict=True):
        failure = ir.Failure("IndexError", ("a mask of length ", " does not match an axis of size ", ""))
        indices.require_equal(cx, n, m, failure)
    return views.resized(cx, mask, leading)


def _integer(cx: Context, i: Any, extent: int) -> ir.Value:
    if not isinstance(i, Num | int) or not dtypes.is_int(dtype := kind_of(cx, i).dtype):
        raise KernelError(
            f"An index must be an integer, not {describe(i)}.", "Convert it, with int(...) or .astype(int)."
        )
    width = max(dtype.itemsize, dtypes.index_type(extent).itemsize)
    return cast(cx, i, dtypes.int_type(width, dtypes.is_signed(dtype)))


def _known(key: Any) -> Any:
    """`key`, with constants as Python integers."""
    if isinstance(key, slice):
        return slice(_known(key.start), _known(key.stop), _known(key.step))
    return key if isinstance(key, int) or static_int(key) is None else static_int(key)


def _slice(
    cx: Context, key: slice, extent: Extent, tests: list[ir.Value] | None = None, has_shape: bool = True
) -> tuple[ir.Value | int, Extent, ir.Value | int]:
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
    if has_shape and isinstance(extent, int) and (width := slices.width(key)) > 0:
        return slices.of_width(cx, key, _integer(cx, key.start, extent), width, extent, tests)
    return slices.clamp(cx, key, extent)


def has_arrays(key: Any) -> bool:
    """Whether `key` has index arrays or masks, so that it selects a copy and no view."""
    parts = key if isinstance(key, tuple) else (key,)
    return any(isinstance(part, Array | list | tuple | range) for part in parts)


def _selection(cx: Context, a: Array, key: Any) -> tuple[Array, list[Array], list[int]]:
    """A view, positions along its leading axes, and how to transpose what they select to get `a[key]`."""
    parts = [
        ndarrays.from_sequence(cx, cx.lift(part)) for part in (key if isinstance(key, tuple) else (key,))
    ]
    widths = [part.ndim if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    if sum(widths) > a.ndim:
        raise KernelError(f"Too many indices for {describe(a)}.", "Give at most one index for each axis.")
    basic: list[Any] = []  # the key of the view
    chosen: dict[int, Array] = {}  # by the axis of the view
    axis = rank = 0  # of `a`, and of the view so far
    for part, width in zip(parts, widths, strict=True):
        width = a.ndim - sum(widths) if part is ... else width
        if _is_mask(part):
            mask = _fitted(cx, part, views.transpose(cx, a, [*range(axis, a.ndim), *range(axis)]))
            chosen.update(enumerate(gathers.nonzero(cx, mask, cx.index), rank))
        elif isinstance(part, Array):
            part = part if part.size else maps.convert(cx, part, cx.index)  # an empty list gives floats
            chosen[rank] = ufuncs.apply(cx, functools.partial(_position, cx, a, axis), part)
        basic += [slice(None)] * width if isinstance(part, Array) else [part]
        axis, rank = axis + width, rank + (1 if part is None else 0 if is_number(part) else width)
    source, shape = view(cx, a, tuple(basic)), indices.common_shape(cx, *(p.shape for p in chosen.values()))
    source = views.transpose(cx, source, [*chosen, *indices.other_axes(source.ndim, chosen)])
    # The selected axes stay in place if the key's arrays and integers are neighbours, or else come first.
    places = [k for k, part in enumerate(parts) if isinstance(part, Array) or is_number(part)]
    before = min(chosen) if places[-1] - places[0] < len(places) else 0
    others = range(len(shape), len(shape) + source.ndim - len(chosen))
    positions = [views.broadcast(cx, p, shape) for p in chosen.values()]
    return source, positions, [*others[:before], *range(len(shape)), *others[before:]]


def _position(cx: Context, a: Array, axis: int, i: Num) -> Num:
    return Num(_checked(cx, i, a.shape[axis], f"axis {axis} with size "))


def _pick(cx: Context, items: Any, i: Num) -> Any:
    """An element of a tuple at a run-time index, by a chain of choices."""
    position = _checked(cx, i, len(items), f"a {type(items).__name__} of ")
    if not items:
        raise Unreachable
    if lookups.is_table(cx, items):
        return lookups.read(cx, items, position)
    result = items[0]
    for k in range(1, len(items)):
        cx.step()
        result = merge.chosen(cx, cx.b.op("eq", position, k), items[k], result)
    return result
