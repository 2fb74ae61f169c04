"""Moves values to and from memory, where each number or array in them has a column of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, items, listed
from loopax._src.frontend.arrays import indices, lazy, maps, views
from loopax._src.frontend.context import Context, Made
from loopax._src.frontend.items import Constant, Field, Link, Members, Option, Record, Rows, Type
from loopax._src.frontend.promotion import Kind, cast, held
from loopax._src.frontend.values import DEAD, Array, Maybe, Member, Num, Pointer, Stack, describe

Columns = tuple[Array, ...]


def new(cx: Context, field: Field, size: int | None = None) -> Columns:
    """Without a `size` they grow, by `reserve`."""
    made = tuple(
        lazy.growing(cx, dtype, shape) if size is None else lazy.new(cx, dtype, (size, *shape))
        for dtype, shape in items.columns(cx, field.type)
    )
    cx.listings.columns.update(a.storage for a in made if field.gives_views)
    return made


def reserve(cx: Context, columns: Sequence[Array], count: ir.Value) -> None:
    for column in columns:
        if column.storage.type.is_unbounded:
            lazy.reserve(cx, column, count)
        else:  # the capacity is a bound, but memory must not rest on that
            failure = ir.Failure("MemoryError", ("this container is full",))
            cx.b.check(indices.test(cx, "le", count, column.shape[0]), failure)


def fitting(cx: Context, field: Field, columns: Columns) -> Iterator[Array]:
    """A stale trace goes on with columns of the type that it has learnt."""
    if [(a.dtype, a.shape[1:]) for a in columns] == list(items.columns(cx, field.type)):
        return iter(columns)
    cx.hints.is_stale = True
    return iter(new(cx, field))


def read(cx: Context, field: Field, columns: Columns, position: ir.Value, takes: bool = False) -> Any:
    """If it `takes` the value out, its arrays are its own."""
    rest = fitting(cx, field, columns)

    def number() -> Num:
        return Num(lazy.read(cx, next(rest), [position]), weak=True)

    def value(type_: Type | None) -> Any:
        match type_:
            case Kind():
                return type_.number(number().value)
            case Rows():
                return listed.handed_out(cx, field, views.row(cx, next(rest), [position]), takes)
            case Link():
                family = type_.family.root
                return Stack(None, (), number(), family) if family.cls is list else Pointer(number(), family)
            case Members():
                member = Member(type_.cls, number())
                member.scope = cx.b.scope
                return member
            case Option():
                flag = number()
                return None if type_.inner is None else Maybe(flag, value(type_.inner))
            case Record():
                made = type_.form.build([value(part) for part in type_.parts])
                if type_.sites:
                    cx.sites[id(made)] = Made(made, type_.sites, cx.guesses.path)
                return made
        assert isinstance(type_, Constant)
        return type_.value

    return value(field.type)


def write(
    cx: Context, field: Field, columns: Columns, position: ir.Value, x: Any, moves: bool = False
) -> None:
    """The field must have learnt the type of `x`. One that `moves` comes from these columns."""
    rest = fitting(cx, field, columns)

    def number(x: Any) -> None:
        column = next(rest)
        lazy.write(cx, column, [position], held(cx, x, column.dtype))

    def put(type_: Type | None, x: Any) -> None:
        x = cx.moved[id(x)][1] if id(x) in cx.moved else cx.lift(x)
        match type_:
            case Kind():
                number(x)
            case Rows():
                if not (moves and field.gives_views):
                    listed.put(cx, field, x)
                maps.assign(cx, views.row(cx, next(rest), [position]), x)
            case Link() if isinstance(x, Stack | Pointer):
                number(0 if x.index is None else x.index)  # which only a stale trace lacks
            case Link():
                raise KernelError(
                    f"This holds objects that the kernel makes, and {describe(x)} may come from elsewhere.",
                    "Make a copy of it in the kernel.",
                )
            case Members():
                number(x.position if isinstance(x, Member) else classes.position_of(x))
            case Option():
                x = Maybe.of(x)
                number(x.flag)
                if x.value is DEAD:
                    for _ in items.columns(cx, type_.inner):
                        next(rest)
                else:
                    cx.b.if_(cast(cx, x.flag, ir.TRUE.dtype), lambda: put(type_.inner, x.value), list)
            case Record():
                for pair in zip(type_.parts, classes.parts_of(x)[1], strict=True):  # type: ignore[index]
                    put(*pair)

    put(field.type, x)


def move(cx: Context, columns: Columns, source: ir.Value, target: ir.Value, count: ir.Value) -> None:
    """Copies `count` values to a place apart from them."""

    def one(k: ir.Value) -> None:
        for column in columns:
            old, new = (
                views.row(cx, column, [indices.op(cx, "add", start, k)]) for start in (source, target)
            )
            lazy.fill(cx, new, old)

    cx.b.repeat(count, one)
