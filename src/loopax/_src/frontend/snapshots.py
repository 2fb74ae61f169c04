"""Containers and objects as they are now, in the form that NumPy, JAX or the kernel's caller takes."""

import collections
from collections.abc import Callable
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes, limits, objects
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, containers, heap, lists, ndarrays, open_results, pools
from loopax._src.frontend.arrays import indices, lazy, views
from loopax._src.frontend.context import UNBOUNDED, Context
from loopax._src.frontend.frame import Generator
from loopax._src.frontend.heap import Instance
from loopax._src.frontend.items import ITEM, Kind, Link
from loopax._src.frontend.promotion import array_dtype
from loopax._src.frontend.values import Array, Length, Maybe, Num, Pointer, Stack, Total, Word, describe

_WITH_CONTENTS = Generator | Instance | Maybe | Stack | Pointer | Total | Word


def _copied(cx: Context, value: Any, leaf: Callable[[Any], Any], opens_objects: bool) -> Any:
    def copy(x: Any) -> Any:
        if isinstance(x, Num | Array):
            return x
        x = x if isinstance(x, Maybe) else containers.plain(cx, x)
        if isinstance(x, _WITH_CONTENTS):
            return leaf(x)
        is_changed = any(isinstance(z, _WITH_CONTENTS) for z in classes.within(x))
        is_opened = is_changed and (opens_objects or isinstance(x, tuple | list | dict))
        found = classes.parts_of(x) if is_opened else None
        return classes.rebuilt(x, found, list(map(copy, found[1]))) if found else x

    return copy(value)


def _given(cx: Context, x: Maybe) -> Any:
    """None may be a good answer here. If integer arguments decide it, this refusal makes them static."""
    sources = [x.flag.value]
    for value in sources:
        sources += set(value.op.args) - set(sources) if isinstance(value.op, ir.Apply) else ()
    leaves = [z for z in sources if not (isinstance(z, ir.Const) or isinstance(z.op, ir.Apply))]
    if leaves and all(isinstance(z.op, ir.Load) and _is_integer_argument(z.op.buffer.buffer) for z in leaves):
        raise KernelError(
            f"An argument decides whether this is {describe(x.value)} or None.", "Name it in static_argnames."
        )
    return x.given(cx.b)


def _is_integer_argument(buffer: ir.Buffer) -> bool:
    return buffer.kind == "in" and buffer.size == 1 and not dtypes.is_float(buffer.dtype)


def fields(cx: Context, x: Any) -> dict[str, Any]:
    """Those of any object."""
    if isinstance(x, Pointer):
        return {name: pools.read(cx, x, name) for name in list(x.family.root.fields)}
    return {name: heap.usable(cx, x, name, value) for name, value in heap.fields(cx, x).items()}


def present(cx: Context, value: Any, for_printing: bool = False, is_result: bool = False) -> Any:
    """`value` in Python's own objects."""
    active: list[Any] = []

    def opened(x: Any) -> Any:
        if isinstance(x, Stack | Maybe | Word) and for_printing:
            return x
        if isinstance(x, Generator):
            return x
        if isinstance(x, Word):
            raise KernelError(f"JAX cannot take {describe(x)}.", "Give a number that stands for it.")
        if isinstance(x, Maybe):
            return _copied(cx, _given(cx, x), opened, True)
        if is_result and isinstance(x, Stack) and not isinstance(count := lists.extent(cx, x), int):
            return _open_list(cx, x, count)
        key = x if isinstance(x, Instance) else x.family.root
        if key in active:
            raise KernelError(
                f"Here {describe(x)} may lead to itself, or to others like it.", "Pass its fields instead."
            )
        if hasattr(heap.class_of(x), "stands_for") and not for_printing:
            raise _of_run_time_length(x)
        active.append(key)
        parts = _copied(cx, _items(cx, x) if isinstance(x, Stack) else fields(cx, x), opened, True)
        active.pop()
        return parts if isinstance(x, Stack) else objects.assemble(heap.class_of(x), parts)

    return _copied(cx, value, opened, True)


def _items(cx: Context, x: Stack) -> list[Any]:
    count = lists.extent(cx, x)
    if not isinstance(count, int):
        raise _of_run_time_length(x)
    if count > limits.MOST_UNROLLED:
        raise KernelError(
            f"JAX would take each of the {count:,} items of this list as an array of its own.",
            "Give np.array(...) of it.",
        )
    return [lists.read(cx, x, indices.value(cx, k)) for k in range(count)]


def _open_list(cx: Context, x: Stack, count: Length) -> Any:
    """See Note [Open results] in open_results.py."""
    if not cx.hints.may_be_open:
        raise open_results.refusal()
    if x.family.root.fields[ITEM].type is None:
        return []
    item: Any
    with cx.b.inside() as scope:  # thrown away
        numbers, item = jax.tree.flatten(lists.read(cx, x, scope.param(cx.index)))
    if not _holds_only_tuples(item.unflatten(numbers)):
        raise _of_run_time_length(x)
    columns = tuple(lazy.new(cx, z.dtype, (count,)) for z in numbers)

    def copy(k: ir.Value) -> None:
        for column, z in zip(columns, jax.tree.leaves(lists.read(cx, x, k)), strict=True):
            lazy.write(cx, column, [k], z.value)

    with cx.repeating(UNBOUNDED):
        cx.b.repeat(count.value, copy)
    return open_results.OpenList(columns, item)


def _holds_only_tuples(x: Any) -> bool:
    return all(map(_holds_only_tuples, x)) if isinstance(x, tuple) else isinstance(x, Num)


def _of_run_time_length(x: Any) -> KernelError:
    return KernelError(
        f"The length of {describe(x)} is known only at run time here, but JAX needs it to be static.",
        "Give an array of its items, as in np.array(list(...)), or one of fixed length and the count.",
    )


def for_numpy(cx: Context, value: Any) -> Any:
    """`value`, with an array for each list in memory."""

    def opened(x: Any) -> Any:
        if isinstance(x, Maybe):
            return for_numpy(cx, _given(cx, x))
        if isinstance(x, Generator):
            return for_numpy(cx, containers.call(cx, list, x)) if x.frame else x.use(cx)
        is_sequence = heap.python_class(x) is collections.deque
        return (
            for_numpy(cx, containers.call(cx, list, x))
            if is_sequence
            else _array(cx, x)
            if isinstance(x, Stack)
            else x
        )

    return _copied(cx, value, opened, False)


def _array(cx: Context, stack: Stack) -> Any:
    type_, count = stack.family.root.fields[ITEM].type, lists.extent(cx, stack)
    if type_ is None or count == 0:
        return []
    if (column := lists.column(cx, stack)) is not None:
        dtype = array_dtype(cx, type_) if isinstance(type_, Kind) else column.dtype
        return lazy.copy(cx, ndarrays.converted(cx, column, dtype))

    def row(k: ir.Value) -> Array:
        return ndarrays.as_array(cx, for_numpy(cx, lists.read(cx, stack, k)))

    if isinstance(type_, Link):  # the first row gives the length of all
        cx.b.check(indices.test(cx, "lt", 0, count), ir.Failure("ValueError", ("this list has no rows",)))
    with cx.b.inside(cx.b.scope if isinstance(type_, Link) else None):
        model = row(indices.value(cx, 0))
    result = lazy.new(cx, model.dtype, (count, *model.shape))

    def copy(k: ir.Value) -> None:
        found = row(k)
        for n, m in zip(model.shape, found.shape, strict=True):
            indices.require_equal(
                cx, n, m, ir.Failure("ValueError", ("the rows of an array have lengths ", " and ", ""))
            )
        lazy.fill(cx, views.row(cx, result, [k]), views.resized(cx, found, model.shape))

    with cx.repeating(UNBOUNDED):
        cx.b.repeat(indices.value(cx, count), copy)
    return result
