"""Elementwise functions of arrays, and assignment."""

from collections.abc import Callable, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import elements, indices, lazy, overlap, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Element, Expression, Index, Shape, capacity

_LOOP_COST = 200  # of a loop within an element


def elementwise(cx: Context, function: Callable[..., Element], *xs: Array) -> Array:
    """The array of `function` on the elements of `xs`, which broadcast.

    The function is traced here and once, so its errors and its dtypes belong to this line.
    """
    shape = indices.common_shape(cx, *(x.shape for x in xs))
    if not shape:
        cx.step()
        return lazy.scalar(cx, function(*(lazy.read(cx, x, ()) for x in xs)))
    arrays = [_broadcast(cx, x, shape) for x in xs if x.shape]
    constants = [None if x.shape else lazy.read(cx, x, ()) for x in xs]
    with cx.b.inside() as scope:
        result = function(
            *(_parameter(scope, x) if z is None else z for x, z in zip(xs, constants, strict=True))
        )
    body = scope.finish(elements.parts(result))

    def at(index: Index) -> Element:
        given, location = elements.parts(*(lazy.read(cx, x, index) for x in arrays)), cx.b.location
        found = ir.Rewriter(cx.b).block(body, *given)
        cx.b.location = location
        return elements.element(found)

    cost = sum(ir.ELEMENTWISE[op.kind].cost for op in body.find(ir.Apply))
    cost += sum(_LOOP_COST for _ in body.find(ir.Repeat))
    e = Expression(at, arrays, cost, is_elementwise=True, guards=lazy.guards_of(cx, *arrays))
    if body.has(ir.Check) and not body.has(ir.Print) and not lazy.is_small(shape):
        lazy.guard(cx, shape, e)
    array = lazy.define(cx, shape, elements.dtype_of(result), e, layouts.order_of(*arrays))
    if body.has(ir.Alloc, ir.Print):  # not every map may store, and a print must run just once
        lazy.buffer_of(cx, array)
    return array


def _parameter(scope: ir.Scope, x: Array) -> Element:
    return elements.element([scope.param(pairs.part_dtype(x.dtype)) for _ in range(pairs.width(x.dtype))])


def _broadcast(cx: Context, x: Array, shape: Shape) -> Array:
    """An operand that repeats goes through a lazy copy, which `apart` can store for less than the result."""
    repeats = x.storage.type.kind == "local" and x.storage.buffer and x.size < capacity(shape)
    return views.broadcast(cx, lazy.copy(cx, x, order=layouts.order_of(x)) if repeats else x, shape)


def iota(cx: Context, shape: Shape, axis: int) -> Array:
    """The position along `axis`."""
    return lazy.define(cx, shape, cx.index, Expression(lambda index: indices.value(cx, index[axis])))


def convert(cx: Context, x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else lazy.copy(cx, x, dtype, layouts.order_of(x))


def assign(cx: Context, target: Array, x: Array, combine: Callable[..., Element] | None = None) -> None:
    """target[...] = x, or combine(target, x), as if all of `x` were read first."""
    lazy.buffer_of(cx, target)
    lazy.fill(cx, target, apart(cx, _broadcast(cx, x, target.shape), target, in_place=True), combine)


def apart(cx: Context, x: Array, target: Array, in_place: bool = False) -> Array:
    """`x`, or a copy of it if writing to `target` could change it.

    With `in_place`, each element of `x` is read just before that of `target` at the same index is written.
    """
    seen: dict[tuple[Expression, bool], bool] = {}

    def conflicts(a: Array, aligned: bool) -> bool:
        e = a.storage.expression
        if e is None:
            is_same = overlap.may_alias(cx, a.storage, target.storage)
            return is_same and overlap.shares_elements(cx, a, target, aligned)
        key = (e, aligned and a.at is None and e.is_elementwise)
        if key not in seen:
            seen[key] = any(conflicts(operand, key[1]) for operand in e.operands)
        if seen[key] and e.array.size < x.size:
            lazy.buffer_of(cx, a)
            return False
        return seen[key]

    if not conflicts(x, in_place):
        return x
    order = layouts.order_of(x)
    if lazy.is_small(x.shape):
        return lazy.copy(cx, x)
    return lazy.evaluate(cx, x, order)


def assign_all(cx: Context, targets: Sequence[Array], xs: Sequence[Array]) -> None:
    """`assign` for each pair, as if all of `xs` were read first."""
    copies = [(target, lazy.copy(cx, x)) for target, x in zip(targets, xs, strict=True) if x is not target]
    for target, x in copies:
        assign(cx, target, x)
