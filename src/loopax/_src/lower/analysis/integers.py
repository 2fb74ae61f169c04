"""What is known of a program's integers: each is a polynomial in atoms, which have bounds.

Note [Exact integers]. Sums and products wrap, so the `form` of a value equals it only modulo 2 ** bits. It
is `exact` if its bounds fit the dtype. Otherwise the value is an atom, which differs from its form by an
unknown multiple of 2 ** bits. In the same way an index that may be negative is an atom, which is what the
user wrote plus 0 or 1 times the length of the axis. Nothing here depends on the branches taken, so what is
known of a value holds wherever the value is used.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir import intervals
from loopax._src.ir.intervals import Range
from loopax._src.lower.analysis.nest import Nest, conjuncts
from loopax._src.lower.analysis.polynomials import Budget, Poly

_STEPS, _STEPS_PER_OP = 60_000, 20
_MOST_DEPTH, _MOST_TERMS, _MOST_DEGREE = 24, 16, 3
_MOST_SUBSTITUTIONS = 24  # in the search for one bound


class Bound(NamedTuple):
    """`scale * atom` is at most, or at least, `poly`."""

    poly: Poly
    scale: int = 1


@dataclasses.dataclass(frozen=True)
class Atom:
    """An integer that is not a polynomial in others. Its bounds name only atoms with lower numbers."""

    value: ir.Value | None
    level: int
    range: Range
    uppers: tuple[Bound, ...] = ()
    lowers: tuple[Bound, ...] = ()
    is_counter: bool = False


class Integers:
    """`in_range` has the `below` tests that a run-time test has settled: see guards.py."""

    def __init__(self, nest: Nest, budget: Budget, in_range: Collection[ir.Apply] = frozenset()) -> None:
        self.nest, self.budget, self.in_range = nest, budget, in_range
        self.atoms: list[Atom] = []
        self._settled = {x: test.args[1] for test in in_range for x in (subscript(test), test.args[0])}
        self._forms: dict[ir.Value, Poly] = {}
        self._exact: dict[ir.Value, Poly] = {}
        self._ranges: dict[ir.Value, Range] = {}
        self._quotients: dict[tuple[Poly, int], Poly] = {}
        self._twins: dict[tuple[int, int], int] = {}
        self._maxima: dict[Poly, int] = {}
        self._facts: dict[int, list[Poly]] = {}
        self._depth = self._substitutions = 0

    @staticmethod
    def of(program: ir.Program) -> Integers:
        nest = Nest(program)
        return Integers(nest, Budget(_STEPS + _STEPS_PER_OP * len(nest.paths)))

    def new(self, atom: Atom) -> Poly:
        self.atoms.append(atom)
        return Poly({(len(self.atoms) - 1,): 1})

    # Values as polynomials

    def form(self, x: ir.Value) -> Poly:
        if isinstance(x, ir.Const):
            half = 1 << 8 * x.dtype.itemsize - 1
            return Poly.of((int(x.value) + half) % (2 * half) - half)
        if x not in self._forms:
            self._depth += 1  # a chain of ops may be longer than Python's stack
            found = self._form(x) if self._depth < _MOST_DEPTH else None
            self._depth -= 1
            self._forms[x] = found or self._atom(x, dtypes.bounds(x.dtype))
        return self._forms[x]

    def exact(self, x: ir.Value) -> Poly:
        if isinstance(x, ir.Const):
            return Poly.of(int(x.value))
        if x not in self._exact:
            form, whole = self.form(x), dtypes.bounds(x.dtype)
            if x in self._settled:
                self._ranges[x] = (0, self.range(self._settled[x])[1] - 1)
            elif dtypes.holds(x.dtype, *(found := self.bounds(form))):
                self._ranges[x] = found
            elif self._settled and (span := self._from_operands(x)):
                self._ranges[x] = span
            else:
                modulus = whole[1] - whole[0] + 1
                turns = (-((found[1] - whole[0]) // modulus), (whole[1] - found[0]) // modulus)
                form = self._defined(x, form + self._atom(x, turns, is_value=False) * modulus, whole)
                self._ranges[x] = whole
            self._exact[x] = form
        return self._exact[x]

    def _from_operands(self, x: ir.Value) -> Range | None:
        """The range of a sum of settled indices, which the bounds of their atoms do not show."""
        op = x.made_by("add", "mul", "convert")
        if op is None or self._depth >= _MOST_DEPTH or not dtypes.is_int(op.args[0].dtype):
            return None
        self._depth += 1
        are_exact = all(self.exact(arg) == self.form(arg) for arg in op.args)
        self._depth -= 1
        return intervals.of_result(op, list(map(self.range, op.args))) if are_exact else None

    def range(self, x: ir.Value) -> Range:
        if isinstance(x, ir.Const):
            return int(x.value), int(x.value)
        self.exact(x)
        return self._ranges[x]

    def _atom(
        self,
        x: ir.Value,
        span: Range,
        uppers: Iterable[Bound] = (),
        lowers: Iterable[Bound] = (),
        is_value: bool = True,
    ) -> Poly:
        return self.new(Atom(x if is_value else None, self.nest.level(x), span, tuple(uppers), tuple(lowers)))

    def _defined(self, x: ir.Value, poly: Poly, span: Range, *uppers: Bound) -> Poly:
        return self._atom(x, span, [*uppers, Bound(poly)], [Bound(poly)])

    def _form(self, x: ir.Value) -> Poly | None:
        op, loop = x.op, self.nest.owners.get(x)
        if loop and x is loop.counter:
            span = (0, max(min(self.range(loop.count)[1], loop.most or 2**64) - 1, 0))
            uppers = () if isinstance(loop.count, ir.Const) else tuple(self._below(loop.count))
            return self.new(Atom(x, self.nest.level(x), span, uppers, is_counter=True))
        if x in self.nest.extents:
            return self._atom(x, (0, max(self.nest.extents[x] - 1, 0)))
        if x in self.nest.sources and (few := self._constants(x)):
            return self._atom(x, few)
        if not isinstance(op, ir.Apply) or x.dtype == dtypes.BOOL:
            return None
        if x in self.nest.limits:
            return self._checked(op, self.nest.limits[x])
        if not dtypes.is_int(op.args[-1].dtype):
            return self._atom(x, (0, 1)) if op.args[0].dtype == dtypes.BOOL else None
        if op.kind in ("add", "sub", "mul"):
            one, two = map(self.form, op.args)
            found = one + two if op.kind == "add" else one - two if op.kind == "sub" else one * two
            return found if len(found.terms) <= _MOST_TERMS and found.degree <= _MOST_DEGREE else None
        if op.kind == "neg":
            return -self.form(op.args[0])
        if op.kind == "shl" and isinstance(n := op.args[1], ir.Const) and 0 <= n.value < 32:
            return self.form(op.args[0]) * (1 << n.value)
        if op.kind in ("assume", "convert"):
            source = op.args[0]
            return self.form(source) if source.dtype.itemsize >= x.dtype.itemsize else self.exact(source)
        return self._piecewise(op)

    def _checked(self, op: ir.Apply, limit: ir.Value) -> Poly | None:
        """An index, with what its check says: that is what tells the axes of a flat buffer apart."""
        x, source = op.result, op.args[0]
        if not dtypes.is_int(source.dtype):
            return None
        poly, (low, high), last = self.exact(source), self.range(source), self.exact(limit) - 1
        if low >= 0 and (source in self._settled or self.proves(last - poly)):
            return poly
        most = max(self.range(limit)[1] - 1, 0)
        if low < 0 and op.kind == "wrap":
            poly, high = poly + self._atom(x, (0, 1), is_value=False) * self.exact(op.args[1]), most
        uppers = [] if last.is_constant else [Bound(last)]
        return self._defined(x, poly, (min(max(low, 0), most), max(min(high, most), 0)), *uppers)

    def _piecewise(self, op: ir.Apply) -> Poly | None:
        x, kind = op.result, op.kind
        if kind == "select":
            return self._atom(x, intervals.hull(*map(self.range, op.args[1:])))
        polys, ranges = list(map(self.exact, op.args)), list(map(self.range, op.args))
        span = intervals.of_result(op, ranges) or dtypes.bounds(x.dtype)
        if kind in ("wrap", "abs") and ranges[0][0] >= 0:
            return polys[0]
        if kind in ("min", "max", "distance"):
            one, two = (polys[1] - polys[0], Poly.of(0)) if kind == "distance" else polys
            for low, high in ((one, two), (two, one)):
                if self.proves(high - low):
                    return low if kind == "min" else high
            bounds = [Bound(one), Bound(two)]
            return self._atom(x, span, bounds) if kind == "min" else self._atom(x, span, (), bounds)
        if divisor := _divisor(op, ranges[0][0] >= 0):
            quotient = self._quotient(polys[0], divisor)
            is_quotient = kind in ("floordiv", "div", "shr")
            return self._defined(x, quotient if is_quotient else polys[0] - quotient * divisor, span)
        if kind == "mod" and ranges[1][0] > 0:
            return self._atom(x, span, [Bound(polys[1] - 1)])
        return self._atom(x, span)

    def _quotient(self, poly: Poly, divisor: int) -> Poly:
        """`i // n` and `i % n` share it. It names no value, as the other may be out of scope."""
        if (poly, divisor) not in self._quotients:
            upper, lower = Bound(poly, divisor), Bound(poly - (divisor - 1), divisor)
            level = max((self.atoms[a].level for a in poly.atoms), default=0)
            span = self.bounds(poly)
            atom = Atom(None, level, (span[0] // divisor, span[1] // divisor), (upper,), (lower,))
            self._quotients[poly, divisor] = self.new(atom)
        return self._quotients[poly, divisor]

    def _below(self, count: ir.Value, depth: int = 4) -> list[Bound]:
        """Bounds on a number that is not negative and is less than `count`."""
        op = count.op if depth and isinstance(count.op, ir.Apply) else None
        if op and op.kind == "distance":
            return [Bound(self.exact(op.args[1]) - self.exact(op.args[0]) - 1)]
        if op and op.kind == "max" and self.range(op.args[1])[1] <= 0:
            return self._below(op.args[0], depth - 1)
        if op and op.kind == "min":
            return [bound for arg in op.args for bound in self._below(arg, depth - 1)]
        if op and (strided := _strided(op)):
            return [Bound(poly, scale * strided[1]) for poly, scale in self._below(strided[0], depth - 1)]
        return [Bound(self.exact(count) - 1)]

    def _constants(self, x: ir.Value) -> Range | None:
        """The range of a value that only ever holds one of some constants, such as a slot in a pool."""
        found, seen, pending = [], {x}, [x]
        while pending and len(seen) < 64:
            x = pending.pop()
            if isinstance(x, ir.Const):
                found.append(int(x.value))
                continue
            choice = x.made_by("select")
            if not (sources := choice.args[1:] if choice else self.nest.sources.get(x)):
                return None
            pending += (source for source in sources if source not in seen)
            seen.update(sources)
        return (min(found), max(found)) if found and not pending else None

    # Bounds

    def interval(self, poly: Poly) -> Range:
        """From the ranges of its atoms alone."""
        low = high = 0
        for monomial, factor in poly.terms.items():
            least = most = factor
            for atom in monomial:
                x, y = self.atoms[atom].range
                ends = (least * x, least * y, most * x, most * y)
                least, most = min(ends), max(ends)
            low, high = low + least, high + most
        return low, high

    def bounds(self, poly: Poly) -> Range:
        return -self.maximum(-poly), self.maximum(poly)

    def proves(self, poly: Poly) -> bool:
        return self.interval(poly)[0] >= 0 or self.maximum(-poly) <= 0

    def maximum(self, poly: Poly) -> int:
        """Replaces atoms by their bounds, the latest first, so that i - j is small for j in range(i, n)."""
        if not any(self.atoms[a].uppers or self.atoms[a].lowers for m in poly.terms for a in m):
            return self.interval(poly)[1]
        if poly not in self._maxima:
            self._substitutions = _MOST_SUBSTITUTIONS
            self._maxima[poly] = self._maximum(poly)
        return self._maxima[poly]

    def _maximum(self, poly: Poly) -> int:
        best = self.interval(poly)[1]
        bounded = [a for a in poly.atoms if self.atoms[a].uppers or self.atoms[a].lowers]
        if not bounded or self._substitutions <= 0 or not self.budget.spend():
            return best
        self._substitutions -= 1
        factor, rest = poly.split(number := max(bounded))
        low, high = self.interval(factor)
        if low < 0 < high or number in factor.atoms:
            return best
        atom, is_rising = self.atoms[number], low >= 0
        for bound in atom.uppers if is_rising else atom.lowers:
            if (share := factor.divided(bound.scale)) is not None:
                best = min(best, self._maximum(share * bound.poly + rest))
        return min(best, self._maximum(factor * atom.range[1 if is_rising else 0] + rest))

    # Facts, for the solver

    def twin(self, poly: Poly, depth: int) -> Poly:
        """`poly` in another iteration of the loop at `depth`."""

        def renamed(bounds: tuple[Bound, ...]) -> tuple[Bound, ...]:
            return tuple(Bound(self.twin(bound.poly, depth), bound.scale) for bound in bounds)

        for number in sorted(self.closure([poly])) if self._lacks_twins(poly, depth) else ():
            if (atom := self.atoms[number]).level >= depth and (number, depth) not in self._twins:
                self.new(dataclasses.replace(atom, uppers=renamed(atom.uppers), lowers=renamed(atom.lowers)))
                self._twins[number, depth] = len(self.atoms) - 1
        return poly.renamed(lambda number: self._twins.get((number, depth), number))

    def _lacks_twins(self, poly: Poly, depth: int) -> bool:
        return any(self.atoms[a].level >= depth and (a, depth) not in self._twins for a in poly.atoms)

    def closure(self, polys: Iterable[Poly]) -> set[int]:
        """Their atoms, and those in the bounds of these."""
        found = {atom for poly in polys for atom in poly.atoms}
        pending = list(found)
        while pending:
            atom = self.atoms[pending.pop()]
            for bound in (*atom.uppers, *atom.lowers):
                pending += (new := bound.poly.atoms - found)
                found |= new
        self.budget.spend(len(found))
        return found

    def facts(self, polys: list[Poly]) -> list[Poly]:
        """All that is known of their atoms."""
        found = []
        for number in sorted(self.closure(polys)):
            if number not in self._facts:
                atom, x = self.atoms[number], Poly({(number,): 1})
                self._facts[number] = [
                    x - atom.range[0],
                    -x + atom.range[1],
                    *(poly - x * scale for poly, scale in atom.uppers),
                    *(x * scale - poly for poly, scale in atom.lowers),
                ]
            found += self._facts[number]
        for monomial in {m for poly in (*polys, *found) for m in poly.terms if len(m) > 1}:
            low, high = self.interval(product := Poly({monomial: 1}))
            found += (product - low, -product + high)
        return found

    def implied(self, c: ir.Value, truth: bool) -> tuple[list[Poly], list[Poly]]:
        """If `c` is `truth`: polynomials that are not negative, and others that are not zero."""
        facts, nonzero = [], []
        for part, holds in conjuncts(c, truth):
            op = part.made_by("lt", "le", "eq", "ne", "below")
            if op is None or not dtypes.is_int(op.args[0].dtype):
                continue
            x, y = map(self.exact, op.args)
            if op.kind in ("lt", "le"):
                gap = y - x - (op.kind == "lt")
                facts.append(gap if holds else -gap - 1)
            elif op.kind == "below":
                facts += (x, y - x - 1) if holds else ()
            elif holds == (op.kind == "eq"):
                facts += (x - y, y - x)
            else:
                nonzero.append(x - y)
        return facts, nonzero

    def is_in_range(self, test: ir.Apply) -> bool:
        """Whether the subscript of a `below` test lies in [0, n) as it is written."""
        x = subscript(test)
        if test in self.in_range or (x is test.args[0] and x in self.nest.limits):
            return test in self.in_range
        return self.range(x)[0] >= 0 and self.proves(self.exact(test.args[1]) - self.exact(x) - 1)


def subscript(test: ir.Apply) -> ir.Value:
    """What the user wrote for the index that a `below` tests."""
    wrap = test.args[0].made_by("wrap")
    return wrap.args[0] if wrap else test.args[0]


def _divisor(op: ir.Apply, is_natural: bool) -> int | None:
    """The constant by which `op` divides, rounding down, for the quotient or for the remainder."""
    if not isinstance(n := op.args[-1], ir.Const) or n.value <= 0:
        return None
    if op.kind in ("floordiv", "mod") or (op.kind in ("div", "rem") and is_natural):
        return n.value
    if op.kind == "shr" and n.value < 32:
        return 1 << n.value
    return n.value + 1 if op.kind == "and" and (n.value + 1).bit_count() == 1 else None


def _strided(op: ir.Apply) -> tuple[ir.Value, int] | None:
    """(n, step), if `op` is `0 if n == 0 else (n - 1) // step + 1`: the count of a range with a step."""
    if op.kind != "select" or dtypes.is_signed(dtype := op.result.dtype):
        return None
    zero, one, minus_one = (ir.Const(dtype, k) for k in (0, 1, -1))
    is_empty, total = op.args[0].made_by("eq"), op.args[2].made_by("add")
    quotient = total and total.args[0].made_by("div")
    last = quotient and quotient.args[0].made_by("add")
    if not (is_empty and total and quotient and last and isinstance(step := quotient.args[1], ir.Const)):
        return None
    n = is_empty.args[0]
    is_count = (is_empty.args[1], op.args[1], total.args[1], *last.args) == (zero, zero, one, n, minus_one)
    return (n, step.value) if is_count and step.value > 0 else None
