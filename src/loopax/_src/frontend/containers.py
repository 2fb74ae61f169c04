"""Lists, dicts and sets.

Note [Containers]. Each is held in the cheapest way that its use allows, which is found by tracing. It starts
as Python's own. If it changes, it is an `Instance` whose one field has its present contents, so its length
and its keys are static, and its items may be anything. If the path taken decides those, or it is long, it
lies in memory: see Note [Lists] in lists.py, and stdlib/mappings.py.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.base.errors import KernelError, printable
from loopax._src.frontend import classes, heap, lists, pools
from loopax._src.frontend.arrays import overlap
from loopax._src.frontend.context import Birth, Context, Made, run_static
from loopax._src.frontend.guesses import Holding, Retrace, Site
from loopax._src.frontend.heap import Instance
from loopax._src.frontend.items import ITEM, Family, Field
from loopax._src.frontend.stdlib import mappings
from loopax._src.frontend.values import Extent, Maybe, Stack, Total, Unreachable, Unset, Walk, is_number

FIELD = "<contents>"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Contents:
    items: tuple[Any, ...]  # of a list, or the values of a dict
    keys: tuple[Any, ...] | None = field(metadata={"static": True})

    @classmethod
    def of(cls, x: Any) -> Contents:
        return cls(tuple(x.values()), tuple(x)) if isinstance(x, dict) else cls(tuple(x), None)

    def unpacked(self) -> Any:
        return list(self.items) if self.keys is None else dict(zip(self.keys, self.items, strict=True))


def is_fixed(x: Any) -> bool:
    """Whether it is a list or a dict that changes, though not by the path taken."""
    return isinstance(x, Instance) and x.cls in (list, dict)


def is_list(x: Any) -> bool:
    return heap.class_of(x) is list


def is_container(x: Any) -> bool:
    """Those of stdlib/mappings.py are objects like any other."""
    return heap.class_of(x) in (list, dict, set)


def call(cx: Context, callee: Any, *args: Any, **keywords: Any) -> Any:
    return cx.frames[-1].call(cx, callee, args, keywords)


def site_here(cx: Context, tag: Hashable = None) -> Site:
    return Site(tag, cx.b.location, cx.hints.unrolls_them)


def holding_at(cx: Context, site: Hashable, is_empty: bool = False) -> Holding:
    least = Holding.CHANGING if is_empty or cx.hints.all_containers_change else Holding.CONSTANT
    found = max(cx.hints.holding(site), least)
    return min(found, Holding.CHANGING) if site in cx.hints.unstorable else found


def made(cx: Context, x: Any, tag: Hashable = None) -> Any:
    """Takes a new list, dict or set, and gives what holds it."""
    site = site_here(cx, tag)
    holding = holding_at(cx, site, not x)
    if holding == Holding.CONSTANT:
        cx.sites[id(x)] = Made(x, frozenset([site]), cx.guesses.path)
        return x
    if type(x) is set:
        return call(cx, mappings.Set, tuple(x))
    if type(x) is dict and holding >= Holding.STORED and all(map(is_key, x)):
        return call(cx, mappings.Dict, tuple(x.items()))
    if type(x) is list and (holding >= Holding.STORED or (len(x) > limits.SMALL and all(map(is_number, x)))):
        return lists.of(cx, _family(cx, site), x, holding == Holding.GROWING)
    box = heap.new(cx, type(x), site)
    cx.frames[-1].env[box.cell(FIELD)] = Contents.of(x)
    return box


def is_key(x: Any) -> bool:
    """Whether a dict in memory can have it."""
    return all(map(is_key, x)) if isinstance(x, tuple) else is_number(x) or classes.is_member(x)


def _family(cx: Context, site: Hashable) -> Any:
    family = lists.family_at(cx, site)
    family.sites.add(site)
    return family


def unfilled(cx: Context, count: Extent, tag: Hashable = None) -> Stack:
    """A list in memory, whose maker writes every item."""
    site = site_here(cx, tag)
    return lists.new(cx, _family(cx, site), count, holding_at(cx, site) == Holding.GROWING)


def _contents(cx: Context, x: Instance) -> Contents:
    found = heap.fields(cx, x).get(FIELD, heap.FROM_A_LOOP)
    if isinstance(found, Unset):
        to_memory(cx, x, Holding.STORED)
        raise _refusal(cx, x, f"This {x.cls.__name__} {found.problem}", found.fix)
    return found


def _refusal(cx: Context, x: Any, problem: str, fix: str) -> KernelError:
    """If it could not go to memory, that is the cause."""
    causes = (cx.hints.unstorable[site] for site in heap.sites_of(cx, x) if site in cx.hints.unstorable)
    return next(causes, KernelError(problem, fix))


def plain(cx: Context, x: Any) -> Any:
    """`x`, where it must not be None and its identity does not matter. Its items stay as they are."""
    if id(x := given(cx, x)) in cx.moved:
        return cx.moved[id(x)][1]
    if not is_fixed(x):
        return x
    if not (contents := _contents(cx, x)).items and x.path != cx.guesses.path:
        cx.empty_in_loops |= x.sites
    return contents.unpacked()


def given(cx: Context, x: Any) -> Any:
    return x.given(cx.b) if isinstance(x, Maybe | Total) else x


def check(cx: Context, ok: ir.Value, failure: ir.Failure) -> None:
    cx.b.check(ok, failure)
    if ok == ir.FALSE:
        raise Unreachable


def attempt(cx: Context, function: Callable[..., Any], *args: Any) -> Any:
    """Runs a method of a container whose contents are static. It fails only if this path is taken."""

    def run() -> Any:
        try:
            return function(*args)
        except (LookupError, ValueError) as error:
            return check(cx, ir.FALSE, ir.Failure(type(error).__name__, (printable(str(error), 200),)))

    return run_static(run)


def look_up(cx: Context, table: Any, key: Any, *default: Any) -> Any:
    """A run-time key in a dict whose own keys are static."""
    if len(found := plain(cx, table)) > limits.SMALL and all(map(is_key, found)):
        cx.hints.require(Holding.GROWING, heap.sites_of(cx, table))
    return call(cx, mappings.look_up, tuple(found.items()), key, *default)


def in_order(cx: Context, x: Any) -> Any:
    if id(x) in cx.unordered:
        raise KernelError(
            "The order of this dict's keys depends on the path taken.",
            "Write its keys in one order on every path, or loop over sorted(...) of it.",
        )
    return x


def to_memory(cx: Context, x: Any, holding: Holding = Holding.GROWING) -> None:
    """Traces again with `x` in memory, unless that has been tried, or `x` comes from outside the kernel."""
    sites = heap.sites_of(cx, x)
    cx.hints.require(holding, sites)
    if not sites and not cx.hints.all_containers_change:  # paths may have met since it was made
        cx.hints.all_containers_change = True
        raise Retrace


def in_memory(cx: Context, x: Any, holding: Holding = Holding.GROWING) -> Any:
    """`x`, for what only a container in memory can do."""
    found, sites = plain(cx, x), heap.sites_of(cx, x)
    if isinstance(found, Stack) or not is_container(found):
        return found
    site, *others = sites or [None]
    if (
        type(found) is list
        and site
        and not others
        and site not in cx.hints.unstorable
        and holding_at(cx, site) < Holding.STORED
    ):
        return _moved(cx, x, site, holding)
    to_memory(cx, x, holding)
    raise _refusal(cx, x, *_cannot_change(x, bool(sites)))


def _moved(cx: Context, x: Any, site: Hashable, holding: Holding) -> Stack:
    """The trace is stale now. It goes on with a list in memory, so that it can find many such lists."""
    cx.hints.hold(holding, site)
    cx.hints.is_stale = True
    cx.hints.heirs[site] = cx.hints.families[site] = family = Family(list, {ITEM: Field()}, {site})
    stack = lists.of(cx, family, plain(cx, x), holding == Holding.GROWING)
    assert stack.count is not None
    cx.births[stack.count.storage] = Birth(
        heap.path_of(cx, x), ir.Scope(None), 0, 0
    )  # so its length is unknown
    cx.moved[id(x)] = x, stack
    return stack


def _cannot_change(x: Any, is_own: bool) -> tuple[str, str]:
    name = heap.class_of(x).__name__
    if is_own:
        return (
            f"The path taken decides what this {name} holds, so its keys must be numbers or tuples of them.",
            "Give it all its keys before the loop or the branch, or number them.",
        )
    return (
        f"A kernel can change only the {name}s that it makes, and this one may come from elsewhere.",
        f"Change a copy, made first with {name}(...), and return it.",
    )


def changeable(cx: Context, x: Any, resizes: bool) -> Any:
    """`x`, as an instance whose contents can be replaced here, or else in memory."""
    if isinstance(found := plain(cx, x), Stack):
        copies = (copy for _, copy in cx.copies.values())
        if found.family.root.is_foreign and (
            found.count is None or any(_may_be_same(cx, found, z) for z in copies)
        ):
            raise KernelError(*_cannot_change(found, False))
        if resizes:
            _check_walks(cx, found)
        return found
    is_in_a_loop = heap.path_of(cx, x) != cx.guesses.path
    is_stored = (resizes and is_in_a_loop and type(found) is list) or type(found) is set
    if is_stored and not heap.sites_of(cx, x).isdisjoint(cx.hints.unstorable):
        cx.hints.unroll(cx.guesses.path[len(heap.path_of(cx, x)) :])
    elif is_stored:
        return in_memory(cx, x)
    if not isinstance(x, Instance) or x.is_foreign:
        to_memory(cx, x, Holding.CHANGING)
        raise KernelError(*_cannot_change(x, False))
    if resizes:
        _check_walks(cx, x)
    if not cx.frames[-1].can_assign([x.cell(FIELD)]):
        return in_memory(cx, x, Holding.GROWING if resizes else Holding.STORED)
    return x


def update(cx: Context, x: Instance, new: Any) -> None:
    heap.write(cx, x, FIELD, Contents.of(new))


def _check_walks(cx: Context, x: Any) -> None:
    """A loop over a list that changes its length must ask for the length in each turn."""
    waiting = (z for generator in cx.generators if not generator.is_used for z in generator.operands)
    for walk in (z for z in (*cx.pending, *waiting) if isinstance(z, Walk)):
        if _may_be_same(cx, walk.container, x):
            if walk.site in cx.hints.loops:
                raise KernelError(
                    "This dict changes its size while a `for` runs over it.", "Loop over list(...) of it."
                )
            cx.hints.loops.add(walk.site)
            cx.hints.require(Holding.GROWING, heap.sites_of(cx, x))
            raise Retrace


def _may_be_same(cx: Context, x: Any, y: Any) -> bool:
    if isinstance(x, Stack) and isinstance(y, Stack):
        if x.count is None or y.count is None:
            return x.family.root is y.family.root
        return overlap.may_alias(cx, x.count.storage, y.count.storage)
    return x is y or (isinstance(x, Instance) and isinstance(y, Instance) and y in x.others)


@contextmanager
def learning(cx: Context) -> Iterator[None]:
    """Surrounds one trace of a kernel. Nothing that a stale one makes or raises counts."""
    cx.hints.is_stale = False
    pools.start(cx)
    try:
        yield
    except Exception as error:
        if isinstance(error, KernelError) and not cx.hints.is_stale:
            cx.hints.require(Holding.GROWING, cx.empty_in_loops)
            if cx.hints.short_slices:
                cx.hints.short_slices, cx.hints.refuses_short_slices, cx.hints.is_stale = set(), True, True
        if not cx.hints.is_stale:
            raise
    if cx.hints.is_stale:
        raise Retrace
