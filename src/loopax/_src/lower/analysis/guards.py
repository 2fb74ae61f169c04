"""Run-time tests, made before a loop, of what must hold in all of its iterations.

In `for k in range(start, stop): x[k]`, every k is in range if the first and the last are. A version of the
loop then runs without the wrap and the check. The other version fails where Python would.
"""

import functools
from collections.abc import Callable, Collection, Iterable

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import INT64, DType
from loopax._src.lower.analysis.integers import Integers, subscript
from loopax._src.lower.analysis.nest import Nest, bounds_tests, is_constant_load
from loopax._src.lower.analysis.polynomials import Poly

Conditions = list[Poly]
"""They hold if none is negative. Their atoms are values that the loop does not change."""

Guard = list[list[Conditions]]
"""It holds if, in each entry, some conditions do."""

Values = Callable[[ir.Value], ir.Value]
"""Gives the new value for an old one."""

_MOST_CONDITIONS = 48


def for_all(ints: Integers, goals: Iterable[Poly], depth: int, is_tight: bool = False) -> Conditions | None:
    """Conditions under which no goal is negative in any iteration of the loop at `depth`.

    With `is_tight`, only counters may vary in the goals, so that the conditions ask no more than is needed.
    """
    found, pending = [], list(goals)
    while pending:
        goal = pending.pop()
        if ints.proves(goal):
            continue
        if ints.maximum(goal) < 0 or not ints.budget.spend():
            return None
        unknown = [a for a in goal.atoms if ints.atoms[a].level >= depth or ints.atoms[a].value is None]
        if not unknown:
            if not is_small(goal):
                return None
            found.append(goal)
            continue
        factor, rest = goal.split(number := max(unknown))
        atom = ints.atoms[number]
        if number in factor.atoms or (is_tight and not atom.is_counter):
            return None
        # A stride whose sign is not known is likely to be positive.
        leans_up = factor.terms[max(factor.terms, key=len)] > 0
        is_rising = ints.proves(factor) or (leans_up and not ints.proves(-factor))
        pending.append(factor if is_rising else -factor)
        for bound in atom.lowers if is_rising else atom.uppers:
            if (share := factor.divided(bound.scale)) is not None:
                pending.append(share * bound.poly + rest)
                break
        else:
            pending.append(factor * atom.range[0 if is_rising else 1] + rest)
    return found


def settled_checks(ints: Integers, loop: ir.Loop) -> dict[ir.Apply, Conditions]:
    """The bounds tests in `loop` that a test before it can settle, and that it is likely to pass."""
    nest, found, is_worthwhile = ints.nest, {}, False
    depth = nest.depths[loop]
    for check in loop.body.find(ir.Check):
        if check in nest.repeated:
            continue
        for test in bounds_tests(check):
            if test in found or not nest.is_inside(test, loop) or ints.is_in_range(test):
                continue
            steps = nest.steps_within(nest.paths[check], loop)
            # A branch that compares integers may be what keeps the index in range.
            branches = (step.op for step in steps if isinstance(step.op, ir.If))
            if any(any(ints.implied(op.condition, truth)) for op in branches for truth in (True, False)):
                continue
            index = ints.form(subscript(test))
            conditions = for_all(ints, [index, ints.exact(test.args[1]) - 1 - index], depth, is_tight=True)
            if conditions is not None:
                found[test] = conditions
                is_worthwhile |= nest.level(test.result) >= depth
    distinct = {goal for conditions in found.values() for goal in conditions}
    return found if is_worthwhile and len(distinct) <= _MOST_CONDITIONS else {}


def _largest_operand(goal: Poly) -> int:
    """With no atom beyond this, `goal` is computed in 64 bits without overflow."""
    weight = sum(abs(k) for m, k in goal.terms.items() if m)
    return 1 << max(61 - weight.bit_length(), 0) // max(goal.degree, 1) if abs(goal.constant) < 2**61 else 0


def evaluate(ints: Integers, b: ir.Builder, poly: Poly, dtype: DType, new: Values) -> ir.Value:
    """Emits `poly`, modulo the width of `dtype`. What changes least often is added first."""
    total: ir.Value = ir.Const(dtype, 0)
    for monomial in sorted(filter(None, poly.terms), key=lambda m: max(ints.atoms[a].level for a in m)):
        term: ir.Value = ir.Const(dtype, poly.terms[monomial])
        for number in sorted(monomial, key=lambda a: ints.atoms[a].level):
            value = ints.atoms[number].value
            assert value is not None
            term = b.op("mul", b.convert(new(value), dtype), term)
        total = b.op("add", total, term)
    return b.op("add", total, poly.constant)


def is_small(poly: Poly) -> bool:
    return _largest_operand(poly) >= 2**10


def cannot_overflow(ints: Integers, b: ir.Builder, poly: Poly, new: Values) -> ir.Value:
    """Emits whether `evaluate` gives `poly` exactly in 64 bits."""
    ok: ir.Value = ir.TRUE
    most = _largest_operand(poly)
    for value in (ints.atoms[number].value for number in sorted(poly.atoms)):
        assert value is not None
        low, high = dtypes.bounds(value.dtype)
        if low < -most:
            ok = b.op("and", ok, b.op("le", -most, new(value)))
        if high > most:
            ok = b.op("and", ok, b.op("le", new(value), most))
    return ok


def holds(ints: Integers, b: ir.Builder, goal: Poly, new: Values) -> ir.Value:
    is_met = b.op("le", 0, evaluate(ints, b, goal, INT64, new))
    return b.op("and", is_met, cannot_overflow(ints, b, goal, new))


def emit(ints: Integers, guard: Guard, loop: ir.Loop, rewriter: ir.Rewriter) -> ir.Value:
    """Whether `guard` holds, just before `loop`."""
    b = rewriter.b
    hoisted = functools.cache(lambda x: hoist(ints.nest, x, loop, rewriter))

    def fold(kind: str, values: Iterable[ir.Value]) -> ir.Value:
        start: ir.Value = ir.TRUE if kind == "and" else ir.FALSE
        return functools.reduce(functools.partial(b.op, kind), values, start)

    required = strongest([goal for options in guard if len(options) == 1 for goal in options[0]])
    choices = [[required], *(options for options in guard if len(options) != 1)]
    return fold(
        "and",
        (
            fold("or", (fold("and", (holds(ints, b, goal, hoisted) for goal in x)) for x in options))
            for options in choices
        ),
    )


def strongest(goals: Collection[Poly]) -> Conditions:
    """Of those that differ by a constant, only the least."""
    least: dict[Poly, int] = {}
    for goal in goals:
        key = goal - goal.constant
        least[key] = min(goal.constant, least.get(key, goal.constant))
    return [key + constant for key, constant in least.items()]


def hoist(nest: Nest, wanted: ir.Value, loop: ir.Loop, rewriter: ir.Rewriter) -> ir.Value:
    """Computes before `loop` a value that the loop computes but does not change."""
    needed, pending = set(), [wanted]
    while pending:
        if nest.is_inside(x := pending.pop(), loop) and x not in needed:
            assert x.op is not None
            needed.add(x)
            pending += x.op.operands[:1] if x.made_by("assume") else x.op.operands
    made: dict[ir.Value, ir.Value] = {}
    for x in sorted(needed, key=nest.times.__getitem__):
        assert x.op is not None and (isinstance(x.op, ir.Apply) or is_constant_load(x.op))
        args = [made.get(arg) or rewriter[arg] for arg in x.op.operands]
        if x.made_by("assume"):  # which may hold only in the loop
            made[x] = args[0]
        else:
            made[x] = rewriter.b.apply(x.op, args) if isinstance(x.op, ir.Apply) else rewriter.b.load(*args)
    return made.get(wanted) or rewriter[wanted]
