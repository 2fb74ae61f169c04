"""Readies the variables of two paths to be merged, by giving them the same objects.

See Note [Objects] in heap.py, and Note [Containers] in containers.py.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from loopax._src.frontend import classes, containers, heap, items, lookups, pools
from loopax._src.frontend.containers import FIELD, Contents
from loopax._src.frontend.context import Context
from loopax._src.frontend.frame import Cell, Env
from loopax._src.frontend.guesses import Holding
from loopax._src.frontend.heap import FROM_A_LOOP, Instance
from loopax._src.frontend.values import DEAD, Array, Maybe, Num, Pointer, Stack, Unset, clock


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


def _instances(x: Any) -> list[Instance]:
    return [z for z in classes.within(x) if isinstance(z, Instance)]


def _nested_classes(x: Any, around: tuple[type, ...]) -> Iterator[type]:
    """Those of which one object holds another."""
    if type(x) in around:
        yield type(x)
    if around.count(type(x)) < 8 and (found := classes.parts_of(x)):
        for part in found[1]:
            yield from _nested_classes(part, (*around, type(x)))


class _Pairing:
    """Walks through the values that one variable has on two paths."""

    def __init__(self, cx: Context, one: Env, two: Env) -> None:
        self.cx, self.one, self.two = cx, one, two
        self._around: list[type] = []
        self.copies = 0  # of lists from outside, which have met lists in memory
        self.stand_ins: dict[int, Instance] = {}  # of a loop

    def objects(self, x: Any, y: Any) -> tuple[Any, Any]:
        """What stands for two objects of one class, of which at least one is an instance."""
        raise NotImplementedError

    def absent(self, env: Env, other: Env, x: Any) -> None:
        """The path with `env` has None, where the other has `x`."""
        self.store(*_instances(x))

    def store(self, *values: Any, holding: Holding = Holding.STORED) -> None:
        self.cx.hints.require(holding, (site for x in values for site in heap.sites_of(self.cx, x)))

    def fields(self, env: Env, x: Any) -> dict[str, Any]:
        return {FIELD: Contents.of(x)} if type(x) in (list, dict) else heap.fields_in(env, x)

    def stand_in(self, x: Any, y: Any) -> Instance:
        made = heap.fresh(self.cx, heap.class_of(x))
        made.is_foreign = _is_foreign(x) or _is_foreign(y)
        made.sites |= heap.sites_of(self.cx, x) | heap.sites_of(self.cx, y)
        return made

    def pair(self, x: Any, y: Any) -> tuple[Any, Any]:
        if isinstance(x, Num | Array) and not isinstance(y, Maybe):
            return x, y
        if x is DEAD or y is DEAD or (x is y and not (self.stand_ins and _instances(x))):
            return x, y
        if x is not y and (x is None or y is None or Maybe in (type(x), type(y))):
            return self._optional(x, y)
        if isinstance(x, Stack | Pointer) and isinstance(y, Stack | Pointer):
            items.meet(self.cx, x.family, y.family)
            is_news = self.cx.hints.is_stale and x.family.root is y.family.root
            return x, x if is_news else y  # which may not look alike until the next trace
        if heap.python_class(x) is not heap.python_class(y):
            return x, y
        if heap.class_of(x) is not heap.class_of(y) or {Stack, Pointer} & {type(x), type(y)}:
            for z in (x, y):
                if isinstance(z, Instance | list | dict | set):
                    containers.to_memory(self.cx, z, Holding.STORED)
            one, two = (self._in_memory(z) for z in (x, y))
            return (x, y) if one is x and two is y else self.pair(one, two)
        if isinstance(x, Instance) or isinstance(y, Instance):
            return self.objects(x, y)
        return self._parts(x, y)

    def _in_memory(self, x: Any) -> Any:
        if type(x) is not list or not lookups.is_from_outside(self.cx, x) or not x:
            return x
        self.copies += 1
        return lookups.in_memory(self.cx, x)

    def _parts(self, x: Any, y: Any) -> tuple[Any, Any]:
        one, two = classes.parts_of(x), classes.parts_of(y)
        if type(x) is dict and x.keys() == y.keys():
            two = one and (one[0], [y[key] for key in x])
        elif type(x) in (list, dict, set) and not (one and two and one[0] == two[0]):
            self.store(x, y, holding=Holding.CHANGING)  # and to memory, if the name is read
        if not (one and two and one[0] == two[0] and one[1]):
            return x, y
        self._around.append(type(x))
        xs, ys = zip(*map(self.pair, one[1], two[1]), strict=True)
        self._around.pop()
        return classes.rebuilt(x, one, xs), classes.rebuilt(y, two, ys)

    def _optional(self, x: Any, y: Any) -> tuple[Any, Any]:
        one, two = Maybe.of(x), Maybe.of(y)
        for own, theirs, envs in ((one, two, (self.one, self.two)), (two, one, (self.two, self.one))):
            if own.value is DEAD:
                for cls in _nested_classes(theirs.value, tuple(self._around)):
                    heap.give_identity(self.cx, cls)  # its objects link to one another
                self.absent(*envs, theirs.value)
        values = self.pair(one.value, two.value)
        both = zip((x, y), (one, two), values, strict=True)
        x, y = (z if value is old.value else Maybe(old.flag, value) for z, old, value in both)
        return x, y


class _Branches(_Pairing):
    def __init__(self, cx: Context, one: Env, two: Env) -> None:
        super().__init__(cx, one, two)
        self.made: dict[tuple[int, int], tuple[Instance, Any, Any]] = {}

    def absent(self, env: Env, other: Env, x: Any) -> None:
        for instance in _instances(x):
            if not heap.fields_in(env, instance):  # the other path made it
                own = heap.fields_in(other, instance)
                env.update(dict.fromkeys(map(instance.cell, own), DEAD))
                self.absent(env, other, list(own.values()))

    def objects(self, x: Any, y: Any) -> tuple[Any, Any]:
        if x is y:
            return x, y
        if (id(x), id(y)) not in self.made:
            target = self.stand_in(x, y)
            twins = [z for z, a, b in self.made.values() if _may_be(a, x) or _may_be(b, y)]
            self.made[id(x), id(y)] = target, x, y
            _link(target, [*_likenesses(x), *_likenesses(y), *twins])
            first, second = self.fields(self.one, x), self.fields(self.two, y)
            for name in [name for name in first if name in second]:
                first[name], second[name] = self.pair(first[name], second[name])
            for env, own in ((self.one, first), (self.two, second)):
                env.update({target.cell(name): value for name, value in own.items()})
        return (self.made[id(x), id(y)][0],) * 2


def meet(cx: Context, one: Env, two: Env) -> None:
    branches = _Branches(cx, one, two)
    for key in [key for key in one if key in two and one[key] is not two[key]]:
        one[key], two[key] = branches.pair(one[key], two[key])


class _Choice(_Pairing):
    def objects(self, x: Any, y: Any) -> tuple[Any, Any]:
        if x is not y:
            self.store(x, y)
        return x, y


def choose(cx: Context, x: Any, y: Any) -> None:
    """For a choice that cannot change variables, so that two objects can meet only in memory."""
    _Choice(cx, {}, {}).pair(x, y)


class Turnover(_Pairing):
    """Gives a loop instances that stand for another object in each turn. They join `entry`."""

    def __init__(self, cx: Context, entry: Env) -> None:
        super().__init__(cx, entry, {})
        self.start = next(clock)
        self._end: Env = {}
        self._sources: dict[Instance, Any] = {}

    def close(self, end: Env, keys: Iterable[Any]) -> bool:
        """Moves the objects at the `end` of a turn into those that the next turn starts with.

        Tells whether that has changed `entry`, or what is known of it, so that the body must be traced again.
        """
        entry, count, before = self.one, len(self.stand_ins), dict(self.one)
        self.two, self._end, self._sources = dict(end), end, {}
        keys = [key for key in keys if key in end]
        for key in keys:
            if not (isinstance(key, Cell) and key.owner in self.stand_ins):
                entry[key], end[key] = self.pair(entry[key], self.two[key])
        pools.hand_on(self.cx, [end[key] for key in keys if end[key] is not entry[key]])
        for key, value in self.two.items():
            is_new = entry.get(key, DEAD) is DEAD or isinstance(entry[key], Unset)
            if is_new and (made := [x for x in _instances(value) if x.birth > self.start]):
                end[key] = heap.from_a_loop(self.cx, made)
        is_copied = self.copies and any(entry[key] is not before[key] for key in keys)
        return any([is_copied, len(self.stand_ins) > count, *map(self._learn, self._sources)])

    def objects(self, x: Any, y: Any) -> tuple[Any, Any]:
        if not (isinstance(x, Instance) and self.stand_ins.get(x.number) is x):
            return (x, y) if x is y else (self._stand_in_for(x), y)
        self._sources[x], given = y, self.fields(self.two, y)
        x.sites |= heap.sites_of(self.cx, y)
        for name, value in self.fields(self.one, x).items():
            self.one[x.cell(name)], self._end[x.cell(name)] = self.pair(value, given.get(name, FROM_A_LOOP))
        return x, x

    def _stand_in_for(self, x: Any) -> Instance:
        made = self.stand_in(x, x)
        self.stand_ins[made.number] = made
        _link(made, _likenesses(x))
        self.one.update({made.cell(name): value for name, value in self.fields(self.one, x).items()})
        return made

    def _learn(self, x: Instance) -> bool:
        source, was_foreign = self._sources[x], x.is_foreign
        x.is_foreign |= _is_foreign(source)
        older = (z for z in _likenesses(source) if z.birth < self.start)
        twins = (z for z, other in self._sources.items() if _may_be(other, source))
        return _link(x, [*older, *twins]) or x.is_foreign != was_foreign
