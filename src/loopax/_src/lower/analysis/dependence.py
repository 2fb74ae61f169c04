"""Whether two accesses can reach one element from different iterations of a loop, and from how far apart."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopax._src import ir
from loopax._src.lower.analysis import guards
from loopax._src.lower.analysis.guards import Conditions
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.analysis.nest import Access, Nest, Path
from loopax._src.lower.analysis.polynomials import Monomial, Poly, may_hold

_MOST_CASES = 2  # of facts that say `!=`, each of which doubles the work


def path_facts(ints: Integers, path: Path) -> tuple[list[Poly], list[Poly]]:
    """What the branches around an op say: polynomials that are not negative, and others that are not zero."""
    facts, nonzero = [], []
    for op, block in path:
        if isinstance(op, ir.If):
            found = ints.implied(op.condition, block is op.then)
            facts += found[0]
            nonzero += found[1]
    return facts, nonzero


class Pair:
    """An access in one iteration of `loop`, and an access in another."""

    def __init__(self, ints: Integers, loop: ir.Loop, first: Access, second: Access) -> None:
        self.ints, self.loop, self.first, self.second = ints, loop, first, second
        self.depth = ints.nest.depths[loop]
        self.gap = ints.exact(first.index) - ints.twin(ints.exact(second.index), self.depth)
        counter = ints.exact(loop.counter)
        self.distance = counter - ints.twin(counter, self.depth)

    def apart_if(self, may_test_ranges: bool) -> list[Conditions]:
        """Sets of conditions, each of which keeps the two apart. One is empty if they always are."""
        equations = self._by_axis(self.gap)
        if equations is None or self._excludes(equations):
            return [[]]
        if (strided := self._by_symbolic_axis()) and self._excludes(strided[0]):
            return [strided[1]]
        options = []
        for equation, sign in itertools.product(equations, (1, -1)):
            conditions = guards.for_all(self.ints, [equation * sign - 1], self.depth)
            if conditions is not None and (may_test_ranges or self._is_likely(equation, conditions)):
                options.append(conditions)
        return options

    def _is_likely(self, equation: Poly, conditions: Conditions) -> bool:
        """Whether a test is worth a second version of the loop, though the user did not ask for one.

        Two rows are usually different rows. A shift that changes as the program runs is usually a recurrence.
        """
        atoms = self.ints.atoms
        is_row = all(atoms[a].level < self.depth for a in equation.atoms)
        if not is_row and all(atoms[a].is_counter and atoms[a].level >= self.depth for a in equation.atoms):
            return False  # a constant shift, which only a loop of a few turns escapes
        return is_row or all(atoms[a].level == 0 for goal in conditions for a in goal.atoms)

    def _by_axis(self, gap: Poly) -> list[Poly] | None:
        """Equations that together say `gap == 0`, or None if it cannot be. This recovers an array's axes.

        Where the large terms are multiples of a stride, the sum of the small ones must be one too.
        """
        factors = sorted((abs(k) for m, k in gap.terms.items() if m), reverse=True)
        if not factors:
            return None if gap.constant else []
        # On a diagonal a factor is a sum of two strides, so each factor is split by the stride that is tried.
        for stride in sorted({*factors, *itertools.accumulate(factors, math.gcd)} - {1}, reverse=True):
            large = Poly.sum((m, (2 * k + stride) // (2 * stride)) for m, k in gap.terms.items() if m)
            small = gap - large * stride
            for bounds in (self.ints.interval, self.ints.bounds):
                low, high = bounds(small)
                least, most = -(-low // stride), high // stride
                if least > most:
                    return None
                if least == most:
                    rest = self._by_axis(small - least * stride)
                    return None if rest is None else [large + least, *rest]
        return [gap]

    def _by_symbolic_axis(self) -> tuple[list[Poly], Conditions] | None:
        """The same for strides that are known only at run time, with the conditions for that."""
        ints, gap = self.ints, self.gap
        equations: list[Poly] = []
        conditions: Conditions = []
        while True:
            factors = {a: gap.split(a)[0] for a in sorted(gap.atoms) if ints.atoms[a].level >= self.depth}
            stride = max(factors.values(), key=lambda factor: factor.degree, default=Poly.of(0))
            if stride.is_constant:
                return ([*equations, gap], conditions) if equations else None
            if any(ints.atoms[a].level >= self.depth for a in stride.atoms):
                return None
            lead = max(stride.terms, key=len)
            scale = math.gcd(*stride.terms.values()) * (1 if stride.terms[lead] > 0 else -1)
            unit = Poly({m: k // scale for m, k in stride.terms.items()})
            quotient = Poly.sum(_multiples(gap, lead, unit.terms[lead]))
            gap = gap - quotient * unit
            needed = guards.for_all(ints, [unit - 1 - gap, unit - 1 + gap], self.depth)
            if needed is None or len(equations) == 3:
                return None
            equations.append(quotient)
            conditions += needed

    def _excludes(self, equations: list[Poly]) -> bool:
        """Whether the equations cannot all hold in two different iterations."""
        ints = self.ints
        for equation in equations:
            low, high = ints.interval(equation)
            if low > 0 or high < 0 or equation in (self.distance, -self.distance):
                return True
        nonzero = list(self._distinct_slots())
        if any(gap in equations or -gap in equations for gap in nonzero):
            return True
        facts = [side for equation in equations for side in (equation, -equation)]
        related = ints.closure([*facts, self.distance])
        here, there = path_facts(ints, self.first.path), path_facts(ints, self.second.path)
        for kept, ours, theirs in zip((facts, nonzero), here, there, strict=True):
            found = [*ours, *(ints.twin(poly, self.depth) for poly in theirs)]
            kept += (poly for poly in found if not related.isdisjoint(ints.closure([poly])))
        cases = [self.distance, *list(dict.fromkeys(nonzero))[:_MOST_CASES]]
        return not self._may_hold([*facts, *ints.facts([*facts, *cases])], cases)

    def _may_hold(self, facts: list[Poly], nonzero: Sequence[Poly]) -> bool:
        sides = [nonzero[0] - 1, -nonzero[0] - 1]
        if self.first is self.second and nonzero[0] is self.distance:
            sides = sides[:1]
        return any(
            may_hold([*facts, side], self.ints.budget)
            and (not nonzero[1:] or self._may_hold([*facts, side], nonzero[1:]))
            for side in sides
        )

    def _distinct_slots(self) -> Iterator[Poly]:
        """Differences between slots in a pool that are never zero: see Note [Families]."""
        atoms, size = self.ints.atoms, 8
        slots = [
            (m[0], value)
            for m in self.gap.terms
            if len(m) == 1 and (value := atoms[m[0]].value) and atoms[m[0]].level < self.depth
            if not atoms[m[0]].is_counter and 0 <= atoms[m[0]].range[0] <= atoms[m[0]].range[1] < size
        ]
        for (one, x), (two, y) in itertools.combinations(slots, 2):
            if _differ(self.ints.nest, x, y, set()):
                yield Poly({(one,): 1, (two,): -1})


def distances(
    ints: Integers, outer: ir.Loop, inner: ir.Loop
) -> tuple[set[tuple[int, int]], list[int]] | None:
    """The rows and columns from a cell of two nested loops to later ones that meet it, if those are constant.

    They hold while the loops have at most so many turns, which keep a row from running into the next. What
    comes before the inner loop counts as part of its first cell.
    """
    nest, counters = ints.nest, [max(ints.exact(op.counter).atoms) for op in (outer, inner)]
    shared = defaultdict(list)
    for access in nest.accesses_in(outer):
        if not nest.is_inside(access.buffer, inner):
            shared[access.buffer].append(access)
    found, most = set[tuple[int, int]](), [2**63, 2**63]
    for accesses in (group for group in shared.values() if any(access.writes for access in group)):
        downs, acrosses, rests = set(), set(), []
        for access in accesses:
            down, rest = ints.form(access.index).split(counters[0])
            across, rest = rest.split(counters[1])
            downs.add(down)
            acrosses |= {across} if nest.is_inside(access.op, inner) else set()
            rests.append(rest)
        bases, steps = {rest - rest.constant for rest in rests}, [*downs, *(acrosses or [Poly.of(0)])]
        if len(bases) > 1 or len(steps) > 2 or not all(step.is_constant for step in steps):
            return None
        if any(ints.atoms[a].level >= nest.depths[outer] for a in bases.pop().atoms):
            return None
        written = {rest.constant for rest, access in zip(rests, accesses, strict=True) if access.writes}
        for gap in {rest.constant - start for rest in rests for start in written}:
            if (solved := _solutions([step.constant for step in steps], gap, most)) is None:
                return None
            found.update(max((di, dj), (-di, -dj)) for di, dj in solved)
    return found - {(0, 0)}, most


def _solutions(steps: list[int], gap: int, most: list[int]) -> list[tuple[int, int]] | None:
    """How many steps down and across make `gap`. It lowers `most` until there is no other way."""
    down, across = steps
    if not across:
        return [] if down and not gap else None
    if not down:  # every row meets the same elements, and the next row binds the most
        return [] if gap % across else [(1, -abs(gap // across))]
    minor = int(abs(across) <= abs(down))
    large, small = steps[1 - minor], steps[minor]
    if large % small:
        return None
    if gap % small:
        return []
    far = round(gap / large)
    near = (gap - far * large) // small
    most[minor] = min(most[minor], abs(large // small) - abs(near))
    return [(far, near) if minor else (near, far)]


def _multiples(poly: Poly, monomial: Monomial, factor: int) -> Iterator[tuple[Monomial, int]]:
    """The terms of `poly` that are multiples of a term, divided by it."""
    for m, k in poly.terms.items():
        rest = list(m)
        if k % factor == 0 and all(rest.count(a) >= monomial.count(a) for a in monomial):
            for a in monomial:
                rest.remove(a)
            yield tuple(rest), k // factor


def _differ(nest: Nest, x: ir.Value, y: ir.Value, assumed: set[tuple[ir.Value, ir.Value]]) -> bool:
    """Whether two integers always differ, by induction over the loops that swap them."""
    x, y = sorted((x, y), key=lambda value: -nest.times.get(value, -1))  # x is defined last
    if x == y or len(assumed) > 64:
        return False
    if (x, y) in assumed or (isinstance(x, ir.Const) and isinstance(y, ir.Const)):
        return True
    assumed.add((x, y))
    (place, xs), (other, ys) = _choice(nest, x), _choice(nest, y)
    if not xs:
        return False
    if place == other:
        return all(_differ(nest, one, two, assumed) for one, two in zip(xs, ys, strict=True))
    if (op := x.made_by("select")) and (free := op.args[0].made_by("ne")) and free.args == (y, xs[0]):
        return _differ(nest, xs[0], xs[1], assumed)  # the first slot, unless y has taken it
    return all(_differ(nest, source, y, assumed) for source in xs)


def _choice(nest: Nest, x: ir.Value) -> tuple[object, Sequence[ir.Value]]:
    """What chooses `x`, and from what."""
    if op := x.made_by("select"):
        return op.args[0], op.args[1:]
    if isinstance(x.op, ir.If):
        return x.op.condition, nest.sources[x]
    return (x.op, nest.owners.get(x)), nest.sources.get(x, ())
