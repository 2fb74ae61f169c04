"""Objects and lists that other things in memory refer to.

Note [Pools]. An object that changes and is put into a list, or that links to others of its class, lies in the
pool of its family: columns for each field. A `Pointer` is its position there, so every name sees a change. A
list in a list or in such an object is a run of its pool's columns, and moves to one of twice the size when it
is full.

Nothing is freed on its own. But a pool belongs to the innermost loop that holds every use of it, and that
hands none of its pointers to the next turn. It starts empty in each turn, so those turns can still be
independent.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.frontend import classes, columns, items, listed
from loopax._src.frontend.arrays import indices, lazy
from loopax._src.frontend.columns import Columns
from loopax._src.frontend.context import Context
from loopax._src.frontend.guesses import Path
from loopax._src.frontend.items import Family
from loopax._src.frontend.values import Array, Num, Pointer, Stack, Unreachable


@dataclass
class Pool:
    used: Array  # how many objects it has; for lists, how many items too
    fields: dict[str, Columns]
    flags: dict[str, Array]  # whether each object has the field yet
    runs: Array | None  # the start, the length and the capacity of each list


@dataclass
class _Building:
    """An object whose constructor is being traced."""

    pointer: Pointer
    scope: ir.Scope
    done: set[str] = field(default_factory=set)  # the fields that it surely has


def _new(cx: Context, family: Family) -> Pool:
    own, size = family.fields.items(), None if family.cls is list else family.capacity
    return Pool(
        lazy.new(cx, cx.index, (2,), zeroed=True),
        {name: columns.new(cx, x, size) for name, x in own},
        {
            name: lazy.new(cx, dtypes.BOOL, (size,)) if size else lazy.growing(cx, dtypes.BOOL)
            for name, x in own
            if x.may_be_unset
        },
        lazy.growing(cx, cx.index, (3,)) if family.cls is list else None,
    )


def start(cx: Context) -> None:
    """Makes the pools that belong to the present loop, or to the kernel."""
    for family in dict.fromkeys(cx.hints.families.values()):
        if family.parent is None and family.home == cx.guesses.path:
            cx.pools[family] = _new(cx, family)


def outlive(cx: Context, family: Family, path: Path) -> None:
    """The pool must last for a whole turn of the loop at `path`."""
    both = zip(path, path if family.home is None else family.home, strict=False)
    items.revise(
        cx, family, home=tuple(x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], both))
    )


def of(cx: Context, family: Family) -> Pool:
    outlive(cx, family, cx.guesses.path)
    return _new(cx, family) if cx.hints.is_stale else cx.pools[family]


def hand_on(cx: Context, value: Any) -> None:
    """`value` goes from one turn of a loop, which has just been left, to the next."""
    for x in classes.within(value):
        if isinstance(x, Stack | Pointer) and x.index is not None:
            outlive(cx, x.family.root, cx.guesses.path)


def learn(cx: Context, family: Family, name: str, value: Any, path: Path) -> items.Field:
    """`value` is about to be stored in memory that belongs to the loop at `path`."""
    known = items.learn(cx, family, name, [value])
    for linked in items.links(known.type):
        outlive(cx, linked, path)
    return known


def take(cx: Context, pool: Pool, counter: int, count: ir.Value | int) -> tuple[ir.Value, ir.Value]:
    """The first of `count` new places, and the end of them."""
    first = lazy.read(cx, pool.used, [counter])
    lazy.write(cx, pool.used, [counter], end := cx.b.op("add", first, count))
    return first, end


# Objects


@contextmanager
def building(cx: Context, cls: type, key: Any) -> Iterator[Pointer]:
    """A new object, for its constructor to fill."""
    family = items.family(cx, cls, key)
    outlive(cx, family, cx.guesses.path)
    items.note_addition(cx, family, family.home)
    pool = of(cx, family)
    index, end = take(cx, pool, 0, 1)
    columns.reserve(cx, [*itertools.chain(*pool.fields.values()), *pool.flags.values()], end)
    for flags in pool.flags.values():
        lazy.write(cx, flags, [index], ir.FALSE)
    cx.building.append(made := _Building(Pointer(Num(index, weak=True), family), cx.b.scope))
    try:
        for name in list(family.fields):
            default = classes.lookup(cls, name)
            if family.fields[name].may_be_unset and not (
                default is classes.ABSENT or hasattr(default, "__get__")
            ):
                write(cx, made.pointer, name, default)
        yield made.pointer
    finally:
        cx.building.pop()
    for name in family.root.fields.keys() - made.done:
        items.revise(cx, family.root.fields[name], may_be_unset=True)


def has(pointer: Pointer, name: str) -> bool:
    return name in pointer.family.root.fields


def read(cx: Context, pointer: Pointer, name: str) -> Any:
    family, index = pointer.family.root, indices.value(cx, indices.of(cx, pointer.index.value))
    known = family.fields[name]
    if any(x.pointer.family.root is family and name not in x.done for x in cx.building):
        items.revise(cx, known, may_be_unset=True)
    pool = of(cx, family)
    if known.may_be_unset:
        is_set = ir.FALSE if known.type is None else lazy.read(cx, pool.flags[name], [index])
        text = f"'{family.cls.__name__}' object has no attribute '{name}'"
        cx.b.check(is_set, ir.Failure("AttributeError", (text,)))
    if known.type is None:
        raise Unreachable
    return columns.read(cx, known, pool.fields[name], index)


def write(cx: Context, pointer: Pointer, name: str, value: Any) -> None:
    index = indices.value(cx, indices.of(cx, pointer.index.value))
    outlive(cx, pointer.family.root, cx.guesses.path)
    known = learn(cx, pointer.family.root, name, value, pointer.family.root.home or ())
    pool, own = of(cx, pointer.family.root), [x for x in cx.building if x.pointer is pointer]
    if not own or name in own[0].done or own[0].scope is not cx.b.scope:
        listed.check_replacement(cx, known, pool.fields[name])
    else:
        own[0].done.add(name)
    columns.write(cx, known, pool.fields[name], index, value)
    if known.may_be_unset:
        lazy.write(cx, pool.flags[name], [index], ir.TRUE)


def are_same(cx: Context, x: Stack | Pointer, y: Stack | Pointer) -> Any:
    if x.family.root is not y.family.root:
        return False
    items.revise(cx, x.family.root, is_pooled=True)
    outlive(cx, x.family.root, cx.guesses.path)
    one, two = (
        0 if z.index is None else indices.of(cx, z.index.value) for z in (x, y)
    )  # None if it is stale
    return Num(indices.test(cx, "eq", one, two), weak=True)
