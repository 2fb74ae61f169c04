"""Rows whose ends come from data, as in `for k in range(starts[i], starts[i + 1])`.

No proof can keep them apart. But one pass over their ends tells whether each lies wholly before the next.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base.dtypes import INT64
from loopax._src.lower.analysis import guards
from loopax._src.lower.analysis.integers import Integers
from loopax._src.lower.analysis.nest import Access, bounds_tests, conjuncts, is_constant_load
from loopax._src.lower.analysis.polynomials import Poly

_DEEPEST = 24  # ops between the end of a row and what it is computed from


class Rows(NamedTuple):
    """An iteration keeps to the elements from the least of `lows` to the greatest of `highs`."""

    lows: list[Poly]
    highs: list[Poly]


class Ragged:
    """What can be computed ahead, for each iteration of `loop`."""

    def __init__(self, ints: Integers, loop: ir.Loop) -> None:
        self.ints, self.nest, self.loop, self.depth = ints, ints.nest, loop, ints.nest.depths[loop]
        written = {buffer for op in loop.inner() for buffer in op.writes}
        self.loads: set[ir.Op] = set()  # that every iteration makes, before anything can fail
        for op in loop.body.ops:
            if isinstance(op, ir.Check) and not self._passes(op):
                break
            if (
                isinstance(op, ir.Load)
                and op.buffer not in written
                and not self.nest.is_inside(op.buffer, loop)
            ):
                self.loads.add(op)
        self._is_known = functools.cache(self._is_known_within)

    def _passes(self, op: ir.Check) -> bool:
        tests = list(bounds_tests(op))
        return len(tests) == len(conjuncts(op.ok)) and all(map(self.ints.is_in_range, tests))

    def _is_known_within(self, x: ir.Value | None, steps: int) -> bool:
        if x is None or x is self.loop.counter or not self.nest.is_inside(x, self.loop):
            return x is not None
        is_safe = isinstance(x.op, ir.Apply) or x.op in self.loads or is_constant_load(x.op)
        return bool(steps and is_safe and x.op and all(self._is_known(z, steps - 1) for z in x.op.operands))

    def are_known(self, polys: Iterable[Poly]) -> bool:
        return all(self._is_known(self.ints.atoms[a].value, _DEEPEST) for poly in polys for a in poly.atoms)

    def checks(self) -> dict[ir.Apply, guards.Conditions]:
        """The bounds tests in the loops over a row that its ends can settle."""
        loops = (op for op in self.loop.body.ops if isinstance(op, ir.Loop))
        found = (pair for op in loops for pair in guards.settled_checks(self.ints, op).items())
        return {test: conditions for test, conditions in found if self.are_known(conditions)}

    def rows(self, accesses: Sequence[Access]) -> Rows | None:
        forms = dict.fromkeys(self.ints.exact(access.index) for access in accesses)
        highs, lows = ([self._greatest(form * sign) for form in forms] for sign in (1, -1))
        rows = Rows([-x for x in lows if x is not None], [x for x in highs if x is not None])
        ends = [*rows.lows, *rows.highs]
        if len(ends) < 2 * len(forms) or not self.are_known(ends) or not all(map(guards.is_small, ends)):
            return None
        # Where a row has a fixed length, its start is an index from data, and those are seldom in order.
        is_ragged = any(not (high - low).is_constant for low, high in zip(*rows, strict=True))
        return rows if is_ragged and all(map(self._comes_from_data, rows.lows)) else None

    def _comes_from_data(self, poly: Poly) -> bool:
        atoms = (self.ints.atoms[a] for a in poly.atoms)
        return any(atom.level == self.depth and not atom.is_counter for atom in atoms)

    def _greatest(self, poly: Poly) -> Poly | None:
        """As the counters of inner loops run."""
        atoms = self.ints.atoms
        while inner := [a for a in poly.atoms if atoms[a].level > self.depth]:
            atom, (factor, poly) = atoms[max(inner)], poly.split(max(inner))
            if not (atom.is_counter and factor.is_constant):
                return None
            if factor.constant > 0:
                bound = next((x.poly for x in atom.uppers if x.scale == 1), None)
                poly += factor * (Poly.of(atom.range[1]) if bound is None else bound)
        return poly

    def always(self, new: ir.Rewriter, conditions: Sequence[Poly]) -> ir.Value:
        """Emits whether they hold in every iteration."""

        def tests(i: ir.Value) -> list[ir.Value]:
            here = self._at(new, i)
            return [guards.holds(self.ints, new.b, goal, here) for goal in guards.strongest(conditions)]

        return self._all(new, tests) if conditions else ir.TRUE

    def in_order(self, new: ir.Rewriter, buffers: Sequence[Rows]) -> ir.Value:
        """Emits whether, in each buffer, every row ends before the next one starts."""
        b, ints, last = new.b, self.ints, new.b.op("sub", new[self.loop.count], 1)

        def extreme(kind: str, polys: list[Poly], at: guards.Values) -> ir.Value:
            values = (guards.evaluate(ints, b, poly, INT64, at) for poly in polys)
            return functools.reduce(functools.partial(b.op, kind), values)

        def tests(i: ir.Value) -> Iterator[ir.Value]:
            here, there = self._at(new, i), self._at(new, b.op("min", b.op("add", i, 1), last))
            for lows, highs in buffers:
                stop = b.op("add", extreme("max", highs, here), 1)
                yield from (guards.cannot_overflow(ints, b, poly, here) for poly in (*lows, *highs))
                yield b.op("le", extreme("min", lows, here), stop)
                yield b.op("or", b.op("eq", i, last), b.op("le", stop, extreme("min", lows, there)))

        return self._all(new, tests)

    def _all(self, new: ir.Rewriter, tests: Callable[[ir.Value], Iterable[ir.Value]]) -> ir.Value:
        def term(i: ir.Value) -> list[ir.Value]:
            return [functools.reduce(functools.partial(new.b.op, "and"), tests(i))]

        return new.b.map(new[self.loop.count], term, [("and", ir.TRUE)], bound=self.loop.bound)[0]

    def _at(self, new: ir.Rewriter, i: ir.Value) -> guards.Values:
        """Computes values of iteration `i`, outside the loop."""

        @functools.cache
        def at(x: ir.Value) -> ir.Value:
            if x.op is None or not self.nest.is_inside(x, self.loop):
                return i if x is self.loop.counter else new[x]
            args = list(map(at, x.op.operands))
            if not isinstance(x.op, ir.Apply):
                return new.b.load(*args)
            return args[0] if x.op.kind == "assume" else new.b.apply(x.op, args)

        return at


def may_be_ragged(ints: Integers, loop: ir.Loop) -> bool:
    """Whether an inner loop that writes has a count which changes from one iteration to the next."""
    inner = (op for op in loop.body.ops if isinstance(op, ir.Repeat) and op.body.has(ir.Store))
    depth = ints.nest.depths[loop]
    return loop.is_counted and any(ints.nest.level(op.count) == depth for op in inner)
