"""Objects whose fields change.

Note [Objects]. An object that never changes is a Python object that holds the kernel's values, and paths
merge it field by field. One that is being constructed, or whose class has had a field assigned, is an
`Instance`: an identity, whose fields are shared variables. So they cost what variables do, and every name
sees a change.

Where two instances meet in one name, a third takes the fields of both. It may then be the same object as
either, so a write to one of them unsets that field of the others. If such a field is read, or an instance is
put into memory, the objects from its site lie in a pool instead: see Note [Pools] in pools.py.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from loopax._src import ir
from loopax._src.base import objects
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Cell, Closure, Env, Generator
from loopax._src.frontend.guesses import Holding, Path, Retrace
from loopax._src.frontend.values import (
    Dynamic,
    Missing,
    Pointer,
    Stack,
    Unset,
    clock,
    describe,
    describe_object,
)

_ONE_NAME = "Change an object through one name only, or keep the choice as a number and branch on it."
_MAY_BE_CHANGED = Unset("may have been changed through another name, depending on the path taken.", _ONE_NAME)
FROM_A_LOOP = Unset("holds an object that a loop made or replaced.", "Give it an object before the loop.")


@dataclass(eq=False)
class Instance(Dynamic):
    cls: type
    number: int
    birthplace: ir.Scope
    path: Path
    sites: set[Hashable] = field(default_factory=set)
    others: set[Instance] = field(default_factory=set)  # that may be the same object
    is_foreign: bool = False  # it may be an object that the kernel did not make
    birth: int = field(default_factory=lambda: next(clock))

    def cell(self, name: str) -> Cell:
        return Cell(self.number, name, self.birthplace, self.birth)

    def describe(self) -> str:
        return describe_object(self.cls)


def class_of(x: Any) -> type:
    return x.cls if isinstance(x, Instance | Pointer | Stack) else type(x)


def python_class(x: Any) -> type:
    """The class that it would have in plain Python."""
    return getattr(cls := class_of(x), "stands_for", cls)


def fresh(cx: Context, cls: type) -> Instance:
    return Instance(cls, cx.guesses.next_site(cx.hints, cx.b.location), cx.b.scope, cx.guesses.path)


def give_identity(cx: Context, cls: type) -> None:
    """Traces again, unless the objects of this class are instances already, or cannot be."""
    if classes.is_plain(cls) and cls not in cx.hints.mutable:
        cx.hints.mutable.add(cls)
        raise Retrace


def fields_in(env: Env, x: Any) -> dict[str, Any]:
    if not isinstance(x, Instance):
        return objects.fields_of(x)
    return {key.name: value for key, value in env.items() if isinstance(key, Cell) and key.owner == x.number}


def fields(cx: Context, x: Any) -> dict[str, Any]:
    """The fields that any object has now."""
    return fields_in(cx.frames[-1].env, x)


def new(cx: Context, cls: type, site: Hashable) -> Instance:
    made = fresh(cx, cls)
    made.sites.add(site)
    for name in sorted(name for owner, name in cx.hints.shadowed if owner is cls):
        cx.frames[-1].env[made.cell(name)] = classes.lookup(cls, name)
    return made


def finish(cx: Context, made: Instance) -> Any:
    """Ends a construction. An object that will not change leaves the variables."""
    frame, own = cx.frames[-1], fields(cx, made)
    if made.cls in cx.hints.mutable or hasattr(made.cls, "stands_for"):
        return made
    is_held = any(x is made for x in classes.within(list(frame.shared_variables().values())))
    if is_held or any(isinstance(x, Closure) for x in classes.within(own)):
        return made
    for name in own:
        del frame.env[made.cell(name)]
    return objects.assemble(made.cls, own)


def write(cx: Context, owner: Any, name: str, value: Any) -> None:
    frame, cls = cx.frames[-1], class_of(owner)
    if not isinstance(owner, Instance):
        give_identity(cx, cls)
    if not isinstance(owner, Instance) or owner.is_foreign:
        raise KernelError(
            "A kernel can change only the objects that it makes, "
            f"and {describe(owner)} may come from elsewhere.",
            "Make the object in the kernel, or keep the value in a variable and return it.",
        )
    cell = owner.cell(name)
    is_default = cell not in frame.env and classes.lookup(cls, name) is not classes.ABSENT
    if is_default and cx.b.scope is not owner.birthplace and (cls, name) not in cx.hints.shadowed:
        cx.hints.shadowed.add((cls, name))  # the other paths need the class's value in the same variable
        raise Retrace
    changes = {other.cell(name): _MAY_BE_CHANGED for other in owner.others} | {cell: value}
    if not frame.can_assign(changes):
        cx.hints.require(Holding.STORED, sites_of(cx, owner))
    frame.check_assignable(changes)
    frame.env.update(changes)


def usable(cx: Context, owner: Any, name: str, value: Any) -> Any:
    """The value of a field, which must have one."""
    if isinstance(value, Missing) or value is _MAY_BE_CHANGED or value is FROM_A_LOOP:
        cx.hints.require(Holding.STORED, sites_of(cx, owner))
    if isinstance(value, Missing):
        raise KernelError(f"The field `{name}` is not set on every path.", "Set it first, in `__init__`.")
    if isinstance(value, Unset):
        cx.hints.require(Holding.STORED, value.sites)
        raise KernelError(f"The field `{name}` {value.problem}", value.fix)
    return value


def from_a_loop(cx: Context, made: Iterable[Instance]) -> Unset:
    return replace(FROM_A_LOOP, sites=frozenset(site for x in made for site in sites_of(cx, x)))


def sites_of(cx: Context, x: Any) -> frozenset[Hashable]:
    """Where an instance or a container that is not in memory may have been made."""
    if isinstance(x, Instance):
        return frozenset(site for z in (x, *x.others) for site in z.sites)
    return cx.sites[id(x)].sites if id(x) in cx.sites else frozenset()


def path_of(cx: Context, x: Any) -> Path:
    """The loops in which it was made."""
    return x.path if isinstance(x, Instance) else cx.sites[id(x)].path if id(x) in cx.sites else ()


def reached(cx: Context, values: Iterable[Any]) -> Iterator[Any]:
    """All that these values hold, or that the functions among them can read, outside memory."""
    owned: dict[int, list[Any]] = {}
    for key, x in cx.frames[-1].env.items():
        if isinstance(key, Cell):
            owned.setdefault(key.owner, []).append(x)
    pending, seen = [list(values)], set()
    while pending:
        for x in classes.within(pending.pop(), lambda z: isinstance(z, Stack)):
            holder = getattr(x, "frame", None) if isinstance(x, Closure | Generator) else None
            if isinstance(x, Instance) and x not in seen:
                seen.add(x)
                pending.append(owned.get(x.number, []))
            elif isinstance(x, Generator) and not holder:
                pending.append([z for z in x.operands if z is not x])
            elif holder and holder not in seen and holder not in cx.frames:
                seen.add(holder)
                pending.append(list(holder.env.values()))
            yield x
