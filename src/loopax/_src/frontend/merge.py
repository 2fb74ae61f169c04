"""Where paths meet: one description of values that differ, and the IR values that carry the difference.

A `Template` describes what a name holds after two paths meet. Its slots become results of an `if` or
carries of a loop. An array is merged by reference, so that names alias as they do in Python.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import aliases, classes, layouts, meetings, ndarrays, pairs, records
from loopax._src.frontend.arrays import indices, lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import Kind, as_variable, held, kind_of, unify
from loopax._src.frontend.values import (
    DEAD,
    Access,
    Array,
    Complex,
    Dynamic,
    Extent,
    Int,
    Length,
    Maybe,
    Num,
    Pair,
    Stack,
    Storage,
    Total,
    Unset,
    Word,
    describe,
    is_number,
    most,
)


@dataclass(frozen=True, eq=False)
class _Same:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and _equal(self.value, other.value)


@dataclass(frozen=True)
class _Slot:
    type: ir.Type


@dataclass(frozen=True)
class _Length(_Slot):
    most: int


@dataclass(frozen=True)
class _View:
    parts: tuple[Any, ...]  # each its value or a slot: the storage, the offset and the strides
    shape: tuple[Extent | _Length, ...]
    dtype: DType
    access: Access


@dataclass(frozen=True)
class Template:
    tree: Any
    leaves: tuple[_Same | Kind | _View, ...]
    key_orders: tuple[Any, ...] = ()  # of its dicts, which JAX would sort; None if the paths disagree
    is_aligned: bool = False

    @property
    def has_views(self) -> bool:
        return any(isinstance(leaf, _View) for leaf in self.leaves)

    def build(self, cx: Context, fresh: Callable[[ir.Type], ir.Value]) -> Any:
        """The merged value, with `fresh` called for each slot in turn."""
        if self.tree.num_nodes == len(self.leaves) == 1:
            return _build(cx, self.leaves[0], fresh)
        value = jax.tree.unflatten(self.tree, [_build(cx, leaf, fresh) for leaf in self.leaves])
        return records.closed(_reordered(cx, value, iter(self.key_orders)) if self.key_orders else value)

    def fill(self, cx: Context, value: Any, reached: Callable[[], ir.Value]) -> list[ir.Value]:
        """What one path puts in the slots. Where `reached()` is false, `value` may be garbage."""
        if all(isinstance(leaf, _Same) for leaf in self.leaves):
            return []
        if not self.is_aligned:
            return [x for pair in self._paired(cx, value) for x in _fill(cx, *pair, reached)]

        def is_given(flags: tuple[Any, ...]) -> ir.Value:
            known = (cx.lift(flag).value for flag in flags if isinstance(flag, Num))
            return functools.reduce(functools.partial(cx.b.op, "and"), known, reached())

        both = zip(self._paired(cx, value), _flags(self._shaped(cx, value)), strict=True)
        return [x for pair, flags in both for x in _fill(cx, *pair, functools.partial(is_given, flags))]

    def link(self, cx: Context, meeting: object, merged: Any, *sides: Any) -> None:
        """Tells the new storages of `merged` which they are on each path. See Note [Aliases]."""
        for (leaf, new), *olds in zip(*(self._paired(cx, value) for value in (merged, *sides)), strict=True):
            if isinstance(leaf, _View) and isinstance(leaf.parts[0], _Slot):
                new.storage.sources = [None if old is DEAD else cx.lift(old).storage for _, old in olds]
                new.storage.meeting = meeting

    def _shaped(self, cx: Context, value: Any) -> Any:
        """`value`, with the structure of the template."""
        if self.tree.num_nodes == 1 and value is not DEAD:
            return value
        model = jax.tree.unflatten(self.tree, [DEAD] * len(self.leaves))
        if value is DEAD:
            return model
        value = _opened(cx, value)
        return _widened(_aligned(cx, value, model)[0] if self.is_aligned else value, model)

    def _paired(self, cx: Context, value: Any) -> Iterator[tuple[_Same | Kind | _View, Any]]:
        return zip(self.leaves, jax.tree.leaves(self._shaped(cx, value)), strict=False)


class _Conflict(Exception):
    pass


def constant(value: Any) -> Template:
    return Template(jax.tree.structure(0), (_Same(value),))


def _is_dict(x: Any) -> bool:
    return type(x) is dict


def _key_orders(cx: Context, value: Any) -> Iterator[tuple[Any, ...] | None]:
    for node in filter(_is_dict, jax.tree.leaves(value, _is_dict)):
        yield None if id(node) in cx.unordered else tuple(node)
        yield from _key_orders(cx, [node[key] for key in sorted(node)])


def _reordered(cx: Context, value: Any, orders: Iterator[Any]) -> Any:
    def restore(node: Any) -> Any:
        if not _is_dict(node):
            return node
        order = next(orders, None)
        items = {key: _reordered(cx, item, orders) for key, item in node.items()}
        if order is None:
            cx.unordered[id(items)] = items
        return items if order is None else {key: items[key] for key in order}

    return jax.tree.map(restore, value, is_leaf=_is_dict)


def _is_optional(x: Any) -> bool:
    return x is None or isinstance(x, Maybe)


def _needs_aligning(x: Any) -> bool:
    return _is_optional(x) or type(x) in (str, Word, Total)


def _aligned(cx: Context, x: Any, y: Any) -> tuple[Any, Any]:
    """Both, with a `Maybe` where one may be None and a `Word` where strings differ. What lacks is DEAD."""
    if all(type(z) in (str, Word) for z in (x, y)):
        return (x, y) if x == y else (cx.word(x), cx.word(y))
    if Total in (type(x), type(y)) and all(isinstance(z, Total | Array) for z in (x, y)):
        return Total.of(x), Total.of(y)
    if x is None and y is None:
        return x, y
    if _is_optional(x) or _is_optional(y):
        x, y = Maybe.of(x), Maybe.of(y)
        one, two = (_dead_like(other.value) if z.value is DEAD else z.value for z, other in ((x, y), (y, x)))
        one, two = _aligned(cx, one, two)
        return Maybe(x.flag, one), Maybe(y.flag, two)
    one, two = classes.parts_of(x), classes.parts_of(y)
    if type(x) is type(y) is dict and x.keys() == y.keys() and x:
        pairs_ = {key: _aligned(cx, x[key], y[key]) for key in x}
        return {key: pairs_[key][0] for key in x}, {key: pairs_[key][1] for key in y}
    if not (one and two and one[0] == two[0] and one[1]):
        return x, y
    xs, ys = zip(*map(functools.partial(_aligned, cx), one[1], two[1]), strict=True)
    return classes.rebuilt(x, one, xs), classes.rebuilt(y, two, ys)


def _dead_like(x: Any) -> Any:
    dead = jax.tree.map(lambda _: DEAD, x)
    return {key: dead[key] for key in x} if _is_dict(x) else dead


def _flags(value: Any, around: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """For each leaf, the flags that must hold for it to have a value."""
    for x in jax.tree.leaves(value, lambda z: isinstance(z, Maybe)):
        yield around
        if isinstance(x, Maybe):
            yield from _flags(x.value, (*around, x.flag))


def _is_pair(x: Any) -> bool:
    return isinstance(x, Pair)


def _opened(cx: Context, value: Any) -> Any:
    """`value`, with the complex numbers and keys that came from outside as pairs, and its records opened."""
    value = records.opened(value)

    def is_closed(x: Any) -> bool:
        dtype = getattr(x, "dtype", None) if getattr(x, "ndim", None) == 0 else None
        return isinstance(x, complex) or (dtype is not None and pairs.width(dtype) == 2)

    if not any(map(is_closed, jax.tree.leaves(value))):
        return value
    return jax.tree.map(lambda x: cx.lift(x) if is_closed(x) else x, value)


def _widened(value: Any, other: Any) -> Any:
    """`value`, with its real numbers made complex where `other` has complex ones."""
    tree: Any
    (xs, tree), (ys, theirs) = jax.tree.flatten(value, _is_pair), jax.tree.flatten(other, _is_pair)
    if tree != theirs or not any(map(_is_pair, ys)):
        return value
    real = (is_number(x) or (isinstance(x, jax.Array) and not x.ndim) for x in xs)
    both = zip(xs, ys, real, strict=True)
    return tree.unflatten([Complex(x, 0.0) if ok and isinstance(y, Complex) else x for x, y, ok in both])


def template(cx: Context, x: Any, y: Any, inner: Container[object]) -> Template:
    """Describes a value that is `x` or `y`. The `inner` values and scopes end where they meet."""
    x, y = (y if x is DEAD else x), (x if y is DEAD else y)
    for value in (x, y):
        if isinstance(value, Unset):
            return constant(value)
    given, x, y = (x, y), records.opened(x), records.opened(y)
    orders = [list(_key_orders(cx, z)) for z in (x, y)]
    x, y = _opened(cx, x), _opened(cx, y)
    if is_aligned := any(
        map(_needs_aligning, jax.tree.leaves((x, y), lambda z: _needs_aligning(z) or isinstance(z, Stack)))
    ):
        x, y = _aligned(cx, x, y)
    agreed = tuple(
        one if one == two else None
        for one, two in zip(*(z or orders[0] or orders[1] for z in orders), strict=False)
    )
    agreed = (
        agreed if len(orders[0]) == len(orders[1]) or not all(orders) else (None,) * max(map(len, orders))
    )
    tree: Any
    (xs, tree), (ys, other) = jax.tree.flatten(_widened(x, y)), jax.tree.flatten(_widened(y, x))
    try:
        if tree != other:
            raise _Conflict(*given)
        return Template(
            tree, tuple(_leaf(cx, *pair, inner) for pair in zip(xs, ys, strict=True)), agreed, is_aligned
        )
    except _Conflict as conflict:
        one, two = conflict.args
        problem = f"is {describe(one)} on one path and {describe(two)} on another."
        fix = "Give it the same shape on every path, and arrays the same dtype."
        if one is two:
            problem, fix = (
                f"is {describe(one)}, which cannot outlive its branch.",
                "Write it where it is used.",
            )
        elif not any(is_number(x) or isinstance(x, Array | Pair | tuple | list | dict) for x in (one, two)):
            problem = problem.replace(f"and {describe(one)} on another", "and a different one on another")
            fix = "Only numbers and arrays can differ at run time. Keep a number, such as an enum's .value."
        return constant(Unset(problem, fix))


def guess(cx: Context, value: Any, earlier: Template | None) -> Template:
    """A first template for a name that a loop assigns, from its value before the loop.

    `earlier` is what an earlier trace of the same loop settled on. Starting there keeps the traces of
    nested loops from multiplying.
    """
    first, value = template(cx, value, value, ()), _opened(cx, value)
    hints = earlier.leaves if earlier and earlier.tree == first.tree else (None,) * len(first.leaves)
    leaves = []
    for leaf, x, hint in zip(first.leaves, map(cx.lift, jax.tree.leaves(value)), hints, strict=True):
        if is_number(x):
            leaf = as_variable(cx, kind_of(cx, x))
            leaf = unify(cx, leaf, hint) if isinstance(hint, Kind) else leaf
        elif (
            isinstance(x, Array)
            and isinstance(hint, _View)
            and (x.shape, x.dtype) == (hint.shape, hint.dtype)
        ):
            parts = zip(hint.parts, _parts(x), strict=True)
            kept = tuple(old if isinstance(old, _Slot) else new for old, new in parts)
            leaf = _view(cx, x, _build(cx, dataclasses.replace(hint, parts=kept), ir.Value), ())
        leaves.append(leaf)
    return Template(first.tree, tuple(leaves), first.key_orders, first.is_aligned)


def choice(cx: Context, c: ir.Value, x: Any, y: Any) -> Any:
    """`x if c else y`, of values that exist already."""
    meetings.choose(cx, x, y)
    merged = template(cx, x, y, ())
    results = iter(cx.b.if_(c, *(lambda z=z: merged.fill(cx, z, lambda: ir.TRUE) for z in (x, y))))
    chosen = merged.build(cx, lambda _: next(results))
    if merged.has_views:
        merged.link(cx, merged, chosen, x, y)
    aliases.note_meeting(cx, chosen, x, y)
    return chosen


def chosen(cx: Context, c: ir.Value, x: Any, y: Any) -> Any:
    """`choice`, for an item of a tuple or a list."""
    if isinstance(result := x if c == ir.TRUE else y if c == ir.FALSE else choice(cx, c, x, y), Unset):
        raise KernelError(f"With a run-time position, the item {result.problem}", result.fix)
    return result


def _equal(x: Any, y: Any) -> bool:
    if isinstance(x, Unset) and isinstance(y, Unset):
        return True
    if isinstance(x, Num) and isinstance(y, Num):
        return (type(x), x.value, x.weak, x.python) == (type(y), y.value, y.weak, y.python)
    return x is y or (type(x) is type(y) and isinstance(x, int | float | str) and repr(x) == repr(y))


def _parts(a: Array) -> tuple[Any, ...]:
    return (a.storage, a.offset, *a.strides)


def _ends(part: Storage | Int, inner: Container[object]) -> bool:
    return (part.scope if isinstance(part, Storage) else part) in inner


def _leaf(cx: Context, x: Any, y: Any, inner: Container[object]) -> _Same | Kind | _View:
    x, y = (y if x is DEAD else x), (x if y is DEAD else y)
    if _equal(x, y) and not isinstance(x, Dynamic):
        return _Same(x)
    x, y = cx.lift(x), cx.lift(y)
    if isinstance(x, Array) and isinstance(y, Array):
        return _view(cx, x, y, inner)
    if _equal(x, y) and (x.value if isinstance(x, Num) else getattr(x, "scope", None)) not in inner:
        return _Same(x)
    if is_number(x) and is_number(y):
        return unify(cx, kind_of(cx, x), kind_of(cx, y))
    raise _Conflict(x, y)


def _shape(cx: Context, x: Array, y: Array, inner: Container[object]) -> Iterator[Extent | _Length]:
    if len(x.shape) != len(y.shape):
        raise _Conflict(x, y)
    for n, m in zip(x.shape, y.shape, strict=True):
        if n == m and (isinstance(n, int) or n.value not in inner):
            yield n
        elif isinstance(n, Length) and n.value in inner and n.value.op is None and most(m) > n.most:
            yield _Length(cx.index, cx.most_elements)  # it grows with each turn of a loop
        else:
            yield _Length(cx.index, max(most(n), most(m)))


def _view(cx: Context, x: Array, y: Array, inner: Container[object]) -> _Same | _View:
    shape = tuple(_shape(cx, x, y, inner))
    if x is y and shape == x.shape and not any(_ends(part, inner) for part in _parts(x)):
        return _Same(x)
    if x.dtype != y.dtype and (pairs.is_key(x.dtype) or pairs.is_key(y.dtype)):
        raise _Conflict(x, y)
    dtype = ndarrays.common_dtype(cx, [x, y])
    accesses = {x.access, y.access}
    if accesses <= {Access.INPUT, Access.FROZEN}:
        access = Access.INPUT if accesses == {Access.INPUT} and x.dtype == y.dtype else Access.FROZEN
    else:
        access = Access.MUTABLE if accesses == {Access.MUTABLE} else Access.MIXED
    sides = []
    for a in (x, y):
        if a.dtype != dtype and a.access.may_change:
            raise _Conflict(x, y)
        if _is_copied(a, dtype, access):
            with cx.b.inside():  # thrown away: `_fill` makes the copy
                a = lazy.new(cx, dtype, a.shape)
            if not layouts.is_static(a):
                a = dataclasses.replace(a, strides=tuple(ir.Value(cx.index) for _ in a.shape))
        sides.append(a)
    types = [max((a.storage.type for a in sides), key=lambda buffer: buffer.size), *[cx.index] * (x.ndim + 1)]
    both = zip(*map(_parts, sides), types, strict=True)
    parts = tuple(p if p == q and not _ends(p, inner) else _Slot(type_) for p, q, type_ in both)
    if parts[0] is x.storage:  # the merged view finds its elements by its strides alone
        lazy.buffer_of(cx, x)
    return _View(parts, shape, dtype, access)


def _is_copied(a: Array, dtype: DType, access: Access) -> bool:
    """A read-only array is copied to meet a local or another dtype. No one can tell."""
    return a.dtype != dtype or (a.access == Access.INPUT and access != Access.INPUT)


def _build(cx: Context, leaf: _Same | Kind | _View, fresh: Callable[[ir.Type], ir.Value]) -> Any:
    if isinstance(leaf, _Same):
        return leaf.value
    if isinstance(leaf, Kind):
        return leaf.of(fresh(leaf.dtype))
    storage, offset, *strides = (fresh(part.type) if isinstance(part, _Slot) else part for part in leaf.parts)
    if isinstance(storage, ir.Value):
        storage = Storage(storage.buffer, cx.b.scope, storage, sources=None)
    shape = tuple(Length(fresh(n.type), n.most) if isinstance(n, _Length) else n for n in leaf.shape)
    offset, *strides = (indices.of(cx, n) for n in (offset, *strides))
    return Array(shape, leaf.dtype, storage, offset, tuple(strides), leaf.access)


def _fill(
    cx: Context, leaf: _Same | Kind | _View, x: Any, reached: Callable[[], ir.Value]
) -> Iterator[ir.Value]:
    if isinstance(leaf, _Same):
        return
    x = cx.lift(x)
    if isinstance(leaf, Kind):
        yield ir.Undef(leaf.dtype) if x is DEAD else held(cx, x, leaf.dtype, reached)
        return
    if x is not DEAD and _is_copied(x, leaf.dtype, leaf.access):
        source, x = x, lazy.new(cx, leaf.dtype, x.shape)
        cx.b.if_(reached(), lambda: lazy.initialize(cx, x, source), list)
    for position, part in enumerate((*leaf.parts, *leaf.shape)):
        if isinstance(part, _Slot) and x is DEAD:
            yield ir.Undef(part.type)
        elif isinstance(part, _Slot):
            yield indices.value(cx, (*_parts(x), *x.shape)[position]) if position else lazy.buffer_of(cx, x)
