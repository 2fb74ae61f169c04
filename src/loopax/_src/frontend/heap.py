"""Objects whose fields change.

Note [Objects]. An object that never changes is a Python object that holds the kernel's values, and paths
merge it field by field. One that is being constructed, or whose class has had a field assigned, is an
`Instance`: an identity, whose fields are shared variables. So they cost what variables do, and every name
sees a change.

Where two instances meet in one name, a third takes the fields of both. It may then be the same object as
either, so a write to one of them unsets that field of the others, and only reading those is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from loopax._src import ir
from loopax._src.base.errors import KernelError
from loopax._src.frontend import classes, lists
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Cell, Closure, Env
from loopax._src.frontend.guesses import Retrace
from loopax._src.frontend.values import DEAD, Array, Dynamic, Num, Stack, Unset, clock, describe

_ONE_NAME = "Change an object through one name only, or keep the choice as a number and branch on it."
_MAY_BE_CHANGED = Unset("may have been changed through another name, depending on the path taken.", _ONE_NAME)
_FROM_A_LOOP = Unset("holds an object that a loop made or replaced.", "Give it an object before the loop.")


@dataclass(eq=False)
class Instance(Dynamic):
    cls: type
    number: int
    birthplace: ir.Scope
    others: set[Instance] = field(default_factory=set)  # that may be the same object
    is_foreign: bool = False  # it may be an object that the kernel did not make
    birth: int = field(default_factory=lambda: next(clock))

    def cell(self, name: str) -> Cell:
        return Cell(self.number, name, self.birthplace)

    def describe(self) -> str:
        return f"an object of type {self.cls.__name__}"


def class_of(x: Any) -> type:
    return x.cls if isinstance(x, Instance) else type(x)


def _fresh(cx: Context, cls: type) -> Instance:
    return Instance(cls, cx.guesses.next_site(cx.hints, cx.b.location), cx.b.scope)


def _fields(env: Env, x: Any) -> dict[str, Any]:
    if not isinstance(x, Instance):
        return classes.fields_of(x)
    return {key.name: value for key, value in env.items() if isinstance(key, Cell) and key.owner == x.number}


def fields(cx: Context, x: Any) -> dict[str, Any]:
    """The fields that any object has now."""
    return _fields(cx.frames[-1].env, x)


def new(cx: Context, cls: type) -> Instance:
    made = _fresh(cx, cls)
    for name in sorted(name for owner, name in cx.hints.shadowed if owner is cls):
        cx.frames[-1].env[made.cell(name)] = classes.lookup(cls, name)
    return made


def finish(cx: Context, made: Instance) -> Any:
    """Ends a construction. An object that will not change leaves the variables."""
    frame, own = cx.frames[-1], fields(cx, made)
    is_held = any(x is made for x in classes.within(list(frame.shared_variables().values())))
    if made.cls in cx.hints.mutable or is_held or any(isinstance(x, Closure) for x in classes.within(own)):
        return made
    for name in own:
        del frame.env[made.cell(name)]
    return classes.assemble(made.cls, own)


def write(cx: Context, owner: Any, name: str, value: Any) -> None:
    frame, cls = cx.frames[-1], class_of(owner)
    if not isinstance(owner, Instance) and classes.is_plain(cls) and cls not in cx.hints.mutable:
        cx.hints.mutable.add(cls)
        raise Retrace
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
    frame.check_assignable(changes)
    frame.env.update(changes)


def present(cx: Context, value: Any) -> Any:
    """`value`, with each instance in it as a Python object that has its present fields."""
    active: set[Instance] = set()

    def copy(x: Any) -> Any:
        if not isinstance(x, Instance):
            found = classes.parts_of(x) if _holds_instances(x) else None
            return classes.rebuilt(x, found, list(map(copy, found[1]))) if found else x
        if x in active:
            raise KernelError(f"Here {describe(x)} refers to itself.", "Pass its fields instead.")
        active.add(x)
        own = {name: copy(part) for name, part in fields(cx, x).items()}
        active.remove(x)
        for name, part in own.items():
            if isinstance(part, Unset):
                raise KernelError(f"The field `{name}` of {describe(x)} {part.problem}", part.fix)
        return classes.assemble(x.cls, own)

    return copy(value)


def _holds_instances(value: Any) -> bool:
    return any(isinstance(x, Instance) for x in classes.within(value))


# Where paths meet


def _paired(cx: Context, x: Any, y: Any, visit: Callable[[Any, Any], tuple[Any, Any]]) -> tuple[Any, Any]:
    """`x` and `y`, with what `visit` gives for each two objects that have the same place in them."""
    if isinstance(x, Num | Array) or x is DEAD or y is DEAD or (x is y and not _holds_instances(x)):
        return x, y
    if isinstance(x, Stack) and isinstance(y, Stack):
        lists.meet(cx, x, y)
        return x, y
    if isinstance(x, Instance) or isinstance(y, Instance):
        return visit(x, y) if class_of(x) is class_of(y) else (x, y)
    one, two = classes.parts_of(x), classes.parts_of(y)
    if not (one and two and one[0] == two[0] and one[1]):
        return x, y
    xs, ys = zip(*(_paired(cx, *pair, visit) for pair in zip(one[1], two[1], strict=True)), strict=True)
    return classes.rebuilt(x, one, xs), classes.rebuilt(y, two, ys)


def _likenesses(x: Any) -> set[Instance]:
    """The instances that may be the same object as `x`."""
    return {x, *x.others} if isinstance(x, Instance) else set()


def _may_be(x: Any, y: Any) -> bool:
    return isinstance(x, Instance) and x in _likenesses(y)


def _link(x: Instance, others: Iterable[Instance]) -> bool:
    """Notes that `x` may be any of `others`. Tells whether that is news."""
    news = set(others) - {x} - x.others
    x.others |= news
    for other in news:
        other.others.add(x)
    return bool(news)


def _is_foreign(x: Any) -> bool:
    return not isinstance(x, Instance) or x.is_foreign


def meet(cx: Context, one: Env, two: Env) -> None:
    """Gives the variables of two paths the same instances."""
    made: dict[tuple[int, int], tuple[Instance, Any, Any]] = {}

    def visit(x: Any, y: Any) -> tuple[Any, Any]:
        if x is y:
            return x, y
        if (id(x), id(y)) not in made:
            target = _fresh(cx, class_of(x))
            target.is_foreign = _is_foreign(x) or _is_foreign(y)
            twins = [z for z, a, b in made.values() if _may_be(a, x) or _may_be(b, y)]
            made[id(x), id(y)] = target, x, y
            _link(target, [*_likenesses(x), *_likenesses(y), *twins])
            first, second = _fields(one, x), _fields(two, y)
            for name in first.keys() & second.keys():
                first[name], second[name] = _paired(cx, first[name], second[name], visit)
            for env, own in ((one, first), (two, second)):
                env.update({target.cell(name): value for name, value in own.items()})
        return (made[id(x), id(y)][0],) * 2

    for key in [key for key in one if key in two and one[key] is not two[key]]:
        one[key], two[key] = _paired(cx, one[key], two[key], visit)


class Turnover:
    """The instances of one loop that stand for another object in each turn."""

    def __init__(self, cx: Context, entry: Env) -> None:
        self.cx, self.entry, self.start = cx, entry, next(clock)
        self.stand_ins: dict[int, Instance] = {}

    def close(self, end: Env, keys: Iterable[Any]) -> bool:
        """Moves the objects at the `end` of a turn into those that the next turn starts with.

        Tells whether that has changed `entry`, or what is known of it, so that the body must be traced again.
        """
        cx, entry, old = self.cx, self.entry, dict(end)
        sources: dict[Instance, Any] = {}
        count = len(self.stand_ins)

        def visit(x: Any, y: Any) -> tuple[Any, Any]:
            if not self._stands_in(x):
                return (x, y) if x is y else (self._stand_in_for(x), y)
            sources[x], given = y, _fields(old, y)
            for name, value in _fields(entry, x).items():
                entry[x.cell(name)], end[x.cell(name)] = _paired(
                    cx, value, given.get(name, _FROM_A_LOOP), visit
                )
            return x, x

        for key in keys:
            if key in old and not (isinstance(key, Cell) and key.owner in self.stand_ins):
                entry[key], end[key] = _paired(cx, entry[key], old[key], visit)
        for key, value in old.items():
            is_new = entry.get(key, DEAD) is DEAD or isinstance(entry[key], Unset)
            if is_new and any(
                isinstance(x, Instance) and x.birth > self.start for x in classes.within(value)
            ):
                end[key] = _FROM_A_LOOP
        return any([len(self.stand_ins) > count, *(self._learn(x, sources) for x in sources)])

    def _stands_in(self, x: Any) -> bool:
        return isinstance(x, Instance) and self.stand_ins.get(x.number) is x

    def _stand_in_for(self, x: Any) -> Instance:
        made = _fresh(self.cx, class_of(x))
        made.is_foreign, self.stand_ins[made.number] = _is_foreign(x), made
        _link(made, _likenesses(x))
        self.entry.update({made.cell(name): value for name, value in _fields(self.entry, x).items()})
        return made

    def _learn(self, x: Instance, sources: dict[Instance, Any]) -> bool:
        alike, was_foreign = _likenesses(sources[x]), x.is_foreign
        x.is_foreign |= _is_foreign(sources[x])
        older = (z for z in alike if z.birth < self.start)
        twins = (z for z, source in sources.items() if _may_be(source, sources[x]))
        return _link(x, [*older, *twins]) or x.is_foreign != was_foreign
