"""The types of the values that lie in memory: the items of lists, and the fields of objects.

Note [Families]. Lists that meet, in a name or in another list, are one `Family`, and so are the objects of a
class that lie in memory. A family has one type of item, or one for each field. Tracing learns those from what
is stored. News makes the trace stale: it goes on, to learn all that it can, and then starts again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError, Location
from loopax._src.frontend import classes, heap
from loopax._src.frontend.context import Context
from loopax._src.frontend.guesses import Holding, Path, Retrace
from loopax._src.frontend.promotion import Kind, kind_of, unify
from loopax._src.frontend.values import (
    Array,
    Dynamic,
    Maybe,
    Member,
    Pointer,
    Stack,
    Total,
    Word,
    describe,
    is_number,
    is_ragged,
)

ITEM = "<item>"
"""The one field of a family of lists."""

_LARGEST_CAPACITY = 4096
_DEEPEST = 12  # tuples and objects inside one another


@dataclass(frozen=True)
class Rows:
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class Record:
    """A tuple, or an object or a container that never changes. It is stored as its parts."""

    cls: type
    form: classes.Form
    parts: tuple[Type, ...]
    sites: frozenset[Hashable]  # where such a container is made


@dataclass(frozen=True)
class Option:
    inner: Type | None  # None while it has only ever been None


@dataclass(frozen=True)
class Link:
    """A list or an object in a pool. It is stored as its position there."""

    family: Family


@dataclass(frozen=True)
class Members:
    cls: type


@dataclass(frozen=True)
class Constant:
    value: Any


Type = Kind | Rows | Record | Option | Link | Members | Constant


@dataclass(eq=False)
class Field:
    type: Type | None = None
    first: tuple[str, Location | None] = ("", None)  # what was first stored in it, and where
    gives_views: bool = False  # see Note [Arrays in containers] in listed.py
    may_be_unset: bool = False


@dataclass(eq=False)
class Family:
    cls: type
    fields: dict[str, Field] = field(default_factory=dict)
    sites: set[Hashable] = field(default_factory=set)  # of lists that need not be in memory
    sizes: set[int | None] = field(default_factory=set)  # that its lists have, where None is any
    first_count: float = 0  # the most items that one of its lists starts with
    additions: dict[Hashable, float] = field(default_factory=dict)  # the most that each place adds to one
    is_pooled: bool = False
    is_foreign: bool = False  # some of its lists are copies of lists from outside
    home: Path | None = None  # see Note [Pools] in pools.py
    parent: Family | None = None

    @property
    def root(self) -> Family:
        return self.parent.root if self.parent else self

    @property
    def size(self) -> int | None:
        """The length of every list in it, at all times."""
        return next(iter(self.sizes)) if len(self.sizes) == 1 else None

    @property
    def capacity(self) -> int | None:
        """Of one of its lists, or of its pool of objects. A small static one allows lanes and registers."""
        most = self.first_count + sum(self.additions.values())
        return max(int(most), 1) if most <= _LARGEST_CAPACITY else None


class Unlike(Exception):
    """No one type holds both."""


def family(cx: Context, cls: type, key: Hashable) -> Family:
    if key not in cx.hints.families:
        cx.hints.families[key] = Family(cls, {ITEM: Field()} if cls is list else {})
    return cx.hints.families[key].root


def revise(cx: Context, x: Family | Field, **news: Any) -> None:
    for name, value in news.items():
        if getattr(x, name) != value:
            setattr(x, name, value)
            cx.hints.is_stale = True


def note_addition(cx: Context, x: Family, since: Path | None) -> None:
    """One more item or object, in each turn of the loops that have begun `since`."""
    turns = math.inf if since is None else math.prod(max(n, 1) for n in cx.guesses.turns[len(since) :])
    site, old = cx.guesses.next_site(cx.hints, ("addition", cx.b.location)), x.capacity
    x.additions[site] = max(turns, x.additions.get(site, 0))
    cx.hints.is_stale |= x.capacity != old


def type_of(cx: Context, x: Any, around: tuple[type, ...] = ()) -> Type:
    x = cx.moved[id(x)][1] if id(x) in cx.moved else cx.lift(x)
    if is_number(x):
        return kind_of(cx, x).without_span()
    if isinstance(x, Array) and not is_ragged(x):
        return Rows(x.shape, x.dtype)
    if x is None or isinstance(x, Maybe):
        return Option(None if x is None else type_of(cx, x.value, around))
    if isinstance(x, Stack | Pointer):
        revise(cx, x.family.root, is_pooled=True)
        return Link(x.family.root)
    if isinstance(x, Word | Total):
        raise Unlike
    if isinstance(x, Member) or classes.is_member(x):
        return Members(x.cls if isinstance(x, Member) else type(x))
    if isinstance(x, heap.Instance):
        cx.hints.require(
            Holding.STORED, (site for z in heap.reached(cx, [x]) for site in heap.sites_of(cx, z))
        )
    if not (found := classes.parts_of(x)):
        if isinstance(x, Dynamic | set):
            raise Unlike
        return Constant(x)
    if type(x) in around:
        heap.give_identity(cx, type(x))  # its objects link to one another
    if len(around) > _DEEPEST:
        raise Unlike
    parts = tuple(type_of(cx, part, (*around, type(x))) for part in found[1])
    return Record(type(x), found[0], parts, frozenset(heap.sites_of(cx, x)))


def _join(cx: Context, x: Type | None, y: Type | None, meetings: list[tuple[Family, Family]]) -> Any:
    """The type that holds both, once the families in `meetings` are one."""
    match x, y:
        case (None, other) | (other, None):
            return other
        case (Option(), _) | (_, Option()):
            one, two = (z.inner if isinstance(z, Option) else z for z in (x, y))
            return Option(_join(cx, one, two, meetings))
        case Kind(), Kind():
            return unify(cx, x, y).without_span()
        case Link(), Link():
            meetings.append((x.family, y.family))
            return x
        case (Link() as link, Record() as record) | (Record() as record, Link() as link):
            if (
                record.cls is getattr(link.family.cls, "stands_for", link.family.cls)
                or record.cls is link.family.cls
            ):
                cx.hints.require(Holding.STORED, record.sites)
                return link
        case Record(), Record() if x.form == y.form:
            parts = tuple(_join(cx, *both, meetings) for both in zip(x.parts, y.parts, strict=True))
            return dataclasses.replace(x, parts=parts, sites=x.sites | y.sites)
        case Record(), Record() if x.cls is y.cls:
            cx.hints.require(Holding.STORED, x.sites | y.sites)
        case _ if x == y:
            return x
    raise Unlike


def _unite(cx: Context, meetings: list[tuple[Family, Family]]) -> None:
    """Makes one family of each pair, or changes nothing."""
    parents: dict[Family, Family] = {}
    types: dict[tuple[Family, str], Type | None] = {}

    def root(x: Family) -> Family:
        return root(parents[x.root]) if x.root in parents else x.root

    for x, y in ((root(x), root(y)) for x, y in meetings):  # which grows meanwhile
        if x.cls is not y.cls:
            raise Unlike
        if x is not y:
            parents[y] = x
            for name in {*x.fields, *y.fields, *(name for z, name in types if z is y)}:
                one, two = (types.get((z, name), z.fields.get(name, Field()).type) for z in (x, y))
                types[x, name] = _join(cx, one, two, meetings)
    for y, x in parents.items():
        revise(cx, y, parent=x)
        x.sites, x.sizes, x.is_pooled = x.sites | y.sites, x.sizes | y.sizes, x.is_pooled or y.is_pooled
        x.fields, x.additions = y.fields | x.fields, y.additions | x.additions
        x.first_count, x.is_foreign = max(x.first_count, y.first_count), x.is_foreign or y.is_foreign
    for (x, name), type_ in types.items():
        x.fields[name].type = type_


def meet(cx: Context, x: Family, y: Family) -> None:
    """If their items are unlike, they stay apart, and the name in which they meet cannot be read."""
    try:
        _unite(cx, [(x, y)])
    except Unlike:
        return


def learn(cx: Context, owner: Family, name: str, given: Iterable[Any]) -> Field:
    """Widens a field to hold these values."""
    for x in given:
        known = owner.root.fields.setdefault(name, Field())
        meetings: list[tuple[Family, Family]] = []
        try:
            new = type_of(cx, x)
            joined = _join(cx, known.type, new, meetings)
            _unite(cx, meetings)
        except Unlike:
            raise _refusal(cx, owner.root, name, x) from None
        if known.type is None:
            known.first = describe(x), cx.b.location
        revise(cx, known, type=joined)
    return owner.root.fields[name]


def _refusal(cx: Context, owner: Family, name: str, x: Any) -> Exception:
    if cx.hints.is_stale:
        return Retrace()
    known, holder = (
        owner.fields[name],
        "This container" if name == ITEM or hasattr(owner.cls, "stands_for") else f"The field `{name}`",
    )
    problem = f"{holder} lies in memory, where it cannot hold {describe(x)}"
    if known.type is not None:
        problem += f" as well as {known.first[0]}, which it was given at {known.first[1]}"
    error = KernelError(
        f"{problem}.",
        "Give it one type: numbers, arrays of one shape and dtype, or tuples, containers or objects of one "
        "class "
        "that hold those.",
        cx.b.location,
    )
    if not owner.sites - cx.hints.unstorable.keys():
        return error
    cx.hints.unstorable.update(dict.fromkeys(owner.sites, error))  # they may yet do without memory
    return Retrace()


def columns(cx: Context, type_: Type | None) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The dtype and the shape of each array that holds a part of such a value."""
    match type_:
        case Kind():
            yield type_.dtype, ()
        case Rows():
            yield type_.dtype, type_.shape
        case Link() | Members():
            yield cx.index, ()
        case Option():
            yield dtypes.BOOL, ()
            yield from columns(cx, type_.inner)
        case Record():
            for part in type_.parts:
                yield from columns(cx, part)


def links(type_: Type | None) -> Iterator[Family]:
    match type_:
        case Link():
            yield type_.family.root
        case Option():
            yield from links(type_.inner)
        case Record():
            for part in type_.parts:
                yield from links(part)
