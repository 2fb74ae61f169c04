"""The variables that a loop carries, as the reductions of a map. See Note [Chains] in updates.py."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.analysis.nest import Nest, Use, bounds_tests, conjuncts
from loopax._src.lower.passes.parallel import updates

Entry = tuple[str, ir.Value]
"""A kind of reduction, and its init."""

_MOST_CHOICES = 64


@dataclasses.dataclass
class Reduction:
    """Some carries. Each kind says what they start from in an iteration, and how the map combines them."""

    carries: Sequence[ir.Carry]

    def starts(self, new: ir.Rewriter) -> list[ir.Value]:
        return [ir.Const(carry.param.dtype, 0) for carry in self.carries]

    def entries(self, new: ir.Rewriter, counter: ir.Value) -> list[Entry]:
        """A search, and the picks of the carries."""
        return [("argmax", counter), *(("pick", new[carry.init]) for carry in self.carries)]

    def terms(self, new: ir.Rewriter, i: ir.Value) -> list[ir.Value]:
        return [i, *(new[carry.next] for carry in self.carries)]

    def results(self, new: ir.Rewriter, found: Sequence[ir.Value]) -> Sequence[ir.Value]:
        return found[1:]


class Last(Reduction):
    """Every iteration sets them, and none reads them."""


@dataclasses.dataclass
class LastSet(Reduction):
    """Some iterations set it. `is_set` emits whether this one has."""

    is_set: Callable[[ir.Rewriter], ir.Value]

    def starts(self, new: ir.Rewriter) -> list[ir.Value]:
        return [new[self.carries[0].init]]

    def terms(self, new: ir.Rewriter, i: ir.Value) -> list[ir.Value]:
        b = new.b
        return [b.op("select", self.is_set(new), b.op("add", i, 1), 0), new[self.carries[0].next]]


@dataclasses.dataclass
class Fold(Reduction):
    kind: str

    def starts(self, new: ir.Rewriter) -> list[ir.Value]:
        return [updates.neutral(self.kind, self.carries[0].param.dtype)]

    def entries(self, new: ir.Rewriter, counter: ir.Value) -> list[Entry]:
        return [(self.kind, new[self.carries[0].init])]

    def terms(self, new: ir.Rewriter, i: ir.Value) -> list[ir.Value]:
        return [new[self.carries[0].next]]

    def results(self, new: ir.Rewriter, found: Sequence[ir.Value]) -> Sequence[ir.Value]:
        return found


@dataclasses.dataclass
class Search(Reduction):
    """The first carry is a minimum or a maximum, and the others are set along with it.

    If it `compares`, as `if x < best` does, a NaN never wins. Otherwise it does, as in `np.minimum`.
    """

    kind: str
    compares: bool = True

    def starts(self, new: ir.Rewriter) -> list[ir.Value]:
        return [ir.reductions.identity(self.kind, self.carries[0].param.dtype), *super().starts(new)[1:]]

    def entries(self, new: ir.Rewriter, counter: ir.Value) -> list[Entry]:
        return [(f"arg{self.kind}", counter), *(("pick", start) for start in self.starts(new))]

    def terms(self, new: ir.Rewriter, i: ir.Value) -> list[ir.Value]:
        return super().terms(new, new[self.carries[0].next])

    def results(self, new: ir.Rewriter, found: Sequence[ir.Value]) -> Sequence[ir.Value]:
        b, inits = new.b, [new[carry.init] for carry in self.carries]
        if not self.compares:
            return [b.op(self.kind, inits[0], found[1])]
        wins = b.op("lt", found[1], inits[0]) if self.kind == "min" else b.op("lt", inits[0], found[1])
        return [b.op("select", wins, x, init) for x, init in zip(found[1:], inits, strict=True)]


def chain_of(nest: Nest, loop: ir.Loop, carry: ir.Carry) -> updates.Chain:
    return updates.follow(nest, carry.param, Use(loop, (carry.param, carry.result)), loop)


def recognise(
    ints: Integers, loop: ir.Loop, chains: Mapping[ir.Carry, updates.Chain]
) -> tuple[list[Reduction], list[ir.Carry]]:
    """The reductions among a loop's carries, and the carries that are in none."""
    left, found, last = dict(chains), list[Reduction](), []
    for carry in sorted(chains, key=lambda carry: chains[carry].stray is None):
        if carry not in left:
            continue
        chain = chains[carry]
        own = _compound(ints, loop, carry) if chain.stray else _simple(ints.nest, loop, carry, chain)
        if own is None or not all(member in left for member in own.carries):
            continue
        for member in own.carries:
            del left[member]
        if isinstance(own, Last):
            last.append(carry)
        else:
            found.append(own)
    return [*found, *([Last(last)] if last else [])], list(left)


def has_order(found: Reduction) -> bool:
    return isinstance(found, Fold) and ir.reductions.rounds(found.kind, found.carries[0].param.dtype)


def without_order(ints: Integers, loop: ir.Loop) -> list[Reduction] | None:
    """All the carries, if they are reductions that no order of the terms can change."""
    found, left = recognise(ints, loop, {carry: chain_of(ints.nest, loop, carry) for carry in loop.carries})
    return None if left or any(has_order(x) or isinstance(x, LastSet) for x in found) else found


def _simple(nest: Nest, loop: ir.Loop, carry: ir.Carry, chain: updates.Chain) -> Reduction | None:
    """The reduction of a carry that stands alone."""
    if chain.stray:
        return None
    if carry.next not in chain.members:
        return None if chain.kind else Last([carry])
    if chain.kind is None:
        return _last_set(nest, loop, carry, chain.members)
    if chain.is_reset:
        return None
    if chain.kind in ("min", "max") and dtypes.is_float(carry.param.dtype):
        return Search([carry], chain.kind, compares=False)
    return Fold([carry], chain.kind)


def _last_set(nest: Nest, loop: ir.Loop, carry: ir.Carry, members: set[ir.Value]) -> LastSet | None:
    choices = {x: _arms(x) for x in members if x is not carry.param}
    sources = (arms[1:] if arms else nest.sources[x] for x, arms in choices.items())
    others = {source for pair in sources for source in pair} - members
    if len(others) == 1 and isinstance(flag := others.pop(), ir.Const) and dtypes.is_int(flag.dtype):
        return LastSet([carry], lambda new: new.b.op("eq", new[carry.next], flag))
    depth = len(nest.paths[loop]) + 1
    if len(members) > _MOST_CHOICES or not all(
        x.op and arms and len(nest.paths[x.op]) == depth for x, arms in choices.items()
    ):
        return None

    def is_set(new: ir.Rewriter) -> ir.Value:
        found: dict[ir.Value, ir.Value] = {carry.param: ir.FALSE}
        for x in sorted(choices, key=nest.times.__getitem__):
            c, *arms = choices[x]
            found[x] = new.b.op("select", new[c], *(found.get(arm, ir.TRUE) for arm in arms))
        return found[carry.next]

    return LastSet([carry], is_set)


def _arms(x: ir.Value, c: ir.Value | None = None) -> tuple[ir.Value, ...]:
    """(condition, then, else), if `x` is a choice. The builder folds one by `c` that has a constant bool."""
    if isinstance(x.op, ir.If):
        return next((x.op.condition, one, two) for result, one, two in x.op.merges if result is x)
    if op := x.made_by("select"):
        return op.args
    if c and (op := x.made_by("or", "and")) and x.dtype == dtypes.BOOL:
        negation = op.args[0].made_by("not")
        if op.args[0] is c:
            return (c, ir.TRUE, op.args[1]) if op.kind == "or" else (c, op.args[1], ir.FALSE)
        if negation and negation.args[0] is c:
            return (c, op.args[1], ir.TRUE) if op.kind == "or" else (c, ir.FALSE, op.args[1])
    return ()


def _compound(ints: Integers, loop: ir.Loop, leader: ir.Carry) -> Reduction | None:
    """The reduction of a carry that decides branches: a search, or `ok = ok and ...`."""
    tainted = _dependents(ints, loop, [leader.param])
    if tainted is None:
        return None
    group = [leader, *(c for c in loop.carries if c.next in tainted and c.param is not leader.param)]
    if len(group) == 1 and leader.param.dtype == dtypes.BOOL:
        for kind, truth in (("and", True), ("or", False)):
            if [part for part in conjuncts(leader.next, truth) if part[0] in tainted] == [
                (leader.param, truth)
            ]:
                return Fold(group, kind)
    tainted = _dependents(ints, loop, [carry.param for carry in group])
    if tainted is None or sum(carry.next in tainted for carry in loop.carries) != len(group):
        return None
    steps = _Steps(ints.nest, tainted, {tuple(carry.param for carry in group)})
    if not steps.lead_to(tuple(carry.next for carry in group)) or len(steps.kinds) != 1:
        return None
    (kind,) = steps.kinds
    return Fold(group, kind) if len(group) == 1 and dtypes.is_int(leader.param.dtype) else Search(group, kind)


def _dependents(ints: Integers, loop: ir.Loop, params: Collection[ir.Value]) -> set[ir.Value] | None:
    """What depends on them within an iteration, unless an effect does."""
    nest, found, pending = ints.nest, set(params), list(params)
    while pending:
        for op, into in nest.uses[pending.pop()]:
            if op is loop and into:
                continue
            is_harmless = (
                into or isinstance(op, ir.Apply) or (isinstance(op, ir.If) and _is_harmless(ints, op))
            )
            if not is_harmless or not ints.budget.spend():
                return None
            pending += (new := set(into or op.results) - found)
            found |= new
    return found


def _is_harmless(ints: Integers, branch: ir.If) -> bool:
    """Whether it may run where Python would not have run it."""
    for op in branch.inner():
        if isinstance(op, ir.Check):
            tests = list(bounds_tests(op))
            is_needless = len(tests) == len(conjuncts(op.ok)) and all(map(ints.is_in_range, tests))
            if not (is_needless or op in ints.nest.repeated):
                return False
        elif not isinstance(op, ir.Apply | ir.Load | ir.If):
            return False
    return True


State = tuple[ir.Value, ...]


class _Steps:
    """Finds whether a state comes from a `known` one by steps of `if x < best: best, rest = x, ...` alone."""

    def __init__(self, nest: Nest, tainted: set[ir.Value], known: set[State]) -> None:
        self.nest, self.tainted, self.known = nest, tainted, known
        self.kinds: set[str] = set()
        self.left = _MOST_CHOICES

    def _choice(self, state: State) -> tuple[ir.Value, State, State] | None:
        self.left -= 1
        if not (first := _arms(state[0])) or self.left < 0:
            return None
        arms = [_arms(x, first[0]) for x in state]
        if not all(found and found[0] is first[0] for found in arms):
            return None
        return first[0], tuple(found[1] for found in arms), tuple(found[2] for found in arms)

    def lead_to(self, state: State) -> bool:
        if state in self.known:
            return True
        self.known.add(state)  # any failure ends the search
        if isinstance(inner := state[0].op, ir.Loop):
            if any(x.op is not inner for x in state):
                return False
            inits, params, nexts, _ = zip(
                *(inner.carries[inner.outputs.index(x)] for x in state), strict=True
            )
            self.known.add(params)
            return self.lead_to(inits) and self.lead_to(nexts)
        if (choice := self._choice(state)) is None:
            return False
        c, taken, kept = choice
        if c not in self.tainted:
            return self.lead_to(taken) and self.lead_to(kept)
        tests = [part for part in conjuncts(c) if part[0] in self.tainted]
        test = tests[0][0].made_by("lt") if len(tests) == 1 and tests[0][1] else None
        if test is None or kept[0] not in test.args:
            return False
        kind, x = ("min", test.args[0]) if test.args[1] is kept[0] else ("max", test.args[1])
        self.kinds.add(kind)
        return x not in self.tainted and self._takes(taken, x, kept) and self.lead_to(kept)

    def _takes(self, state: State, x: ir.Value, kept: State) -> bool:
        if state == kept or self.tainted.isdisjoint(state):
            return state == kept or self.nest.are_equal(state[0], x)
        choice = self._choice(state)
        return bool(
            choice and choice[0] not in self.tainted and all(self._takes(arm, x, kept) for arm in choice[1:])
        )
