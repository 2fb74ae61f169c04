"""Tuples and lists that never change, where a run-time position picks the item."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.frontend import heap, items, lists
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import kind_of
from loopax._src.frontend.values import Stack, is_number, is_static


def are_alike(cx: Context, given: Sequence[Any]) -> bool:
    """Whether they are numbers of one type, or tuples of those, so that one variable holds each unchanged."""
    if all(type(x) is tuple for x in given):
        return len(set(map(len, given))) == 1 and all(
            are_alike(cx, part) for part in zip(*given, strict=True)
        )
    lifted = list(map(cx.lift, given))
    return all(map(is_number, lifted)) and len({kind_of(cx, x).without_span() for x in lifted}) == 1


def is_table(cx: Context, given: Sequence[Any]) -> bool:
    """Whether it is long, and its items are alike and constant."""
    if len(given) <= limits.SMALL or not (is_static(given) and are_alike(cx, given)):
        return False
    first = (cx.lift(x) for x in jax.tree.leaves(given[0]))
    return cx.x64 or all(kind_of(cx, x).dtype.itemsize < 8 for x in first)  # JAX would narrow the others


def read(cx: Context, given: Sequence[Any], position: ir.Value) -> Any:
    """Each number of the items of a table is an operand."""
    if type(given[0]) is tuple:
        return tuple(read(cx, part, position) for part in zip(*given, strict=True))
    kind, key = kind_of(cx, cx.lift(given[0])), tuple(map(repr, given))
    if key not in cx.tables:
        cx.tables[key] = cx.lift(np.array(given, kind.dtype))
    return kind.number(lazy.read(cx, cx.tables[key], [cx.b.convert(position, cx.index)]))


def is_ragged(given: Sequence[Any]) -> bool:
    """Whether it has lists of numbers that differ in length, as a graph's lists of neighbours do."""
    return all(type(x) is list for x in given) and len(set(map(len, given))) > 1


def is_from_outside(cx: Context, given: list[Any]) -> bool:
    return not heap.sites_of(cx, given) and is_static(
        jax.tree.map(lambda x: None if isinstance(x, jax.Array) else x, given)
    )


def in_memory(cx: Context, given: list[Any]) -> Stack:
    """A copy of a list from outside the kernel, made once at its start. Nothing may change it."""

    def copy(x: Any, depth: int) -> Any:
        if type(x) is not list:
            return x
        family = items.family(cx, list, ("table", number, depth))
        family.is_foreign = True
        return lists.of(cx, family, [copy(part, depth + 1) for part in x], False)

    if id(given) not in cx.copies:
        number = cx.guesses.next_site(cx.hints, ("table", cx.b.location))
        with cx.at_the_start():
            cx.copies[id(given)] = given, copy(given, 0)
    return cx.copies[id(given)][1]
