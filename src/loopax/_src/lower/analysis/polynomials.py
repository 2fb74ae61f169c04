"""Polynomials over the integers, and a test of whether inequalities between them can all hold."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable

Monomial = tuple[int, ...]
"""The numbers of the atoms that it multiplies, in order. The constant term has none."""

_MOST_ROWS = 120


class Poly:
    """The coefficient of each monomial. As a fact or a condition, it stands for `poly >= 0`."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @staticmethod
    def of(x: Poly | int) -> Poly:
        return x if isinstance(x, Poly) else Poly({(): x} if x else {})

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, int]], start: Poly | None = None) -> Poly:
        found = dict(start.terms) if start else {}
        for monomial, factor in terms:
            if total := found.get(monomial, 0) + factor:
                found[monomial] = total
            else:
                found.pop(monomial, None)
        return Poly(found)

    def __add__(self, other: Poly | int) -> Poly:
        return Poly.sum(Poly.of(other).terms.items(), self)

    def __sub__(self, other: Poly | int) -> Poly:
        return Poly.sum(((m, -k) for m, k in Poly.of(other).terms.items()), self)

    def __neg__(self) -> Poly:
        return self * -1

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return Poly({m: k * other for m, k in self.terms.items()} if other else {})
        return Poly.sum(
            (tuple(sorted(m + n)), j * k) for m, j in self.terms.items() for n, k in other.terms.items()
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return " + ".join("*".join([str(k), *(f"a{a}" for a in m)]) for m, k in self.terms.items()) or "0"

    @property
    def constant(self) -> int:
        return self.terms.get((), 0)

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    @property
    def degree(self) -> int:
        return max(map(len, self.terms), default=0)

    @property
    def atoms(self) -> set[int]:
        return {atom for monomial in self.terms for atom in monomial}

    def split(self, atom: int) -> tuple[Poly, Poly]:
        """(factor, rest), such that this is atom * factor + rest and `rest` lacks the atom."""
        factor, rest = {}, {}
        for m, k in self.terms.items():
            if atom in m:
                at = m.index(atom)
                factor[m[:at] + m[at + 1 :]] = k
            else:
                rest[m] = k
        return Poly(factor), Poly(rest)

    def divided(self, divisor: int) -> Poly | None:
        """The quotient, if it is exact."""
        if divisor == 1:
            return self
        is_exact = all(k % divisor == 0 for k in self.terms.values())
        return Poly({m: k // divisor for m, k in self.terms.items()}) if is_exact else None

    def renamed(self, new: Callable[[int], int]) -> Poly:
        return Poly.sum((tuple(sorted(map(new, m))), k) for m, k in self.terms.items())


class Budget:
    """Steps of work that are left. An analysis that runs out gives its safe answer."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def spend(self, steps: int = 1) -> bool:
        self.steps -= steps
        return self.steps >= 0


_Row = tuple[tuple[Monomial, int], ...]


def _insert(system: dict[_Row, int], terms: dict[Monomial, int], constant: int) -> bool:
    """Adds `terms + constant >= 0`, tightened to what integers allow. False if it plainly cannot hold."""
    divisor = math.gcd(*terms.values())
    if not divisor:
        return constant >= 0
    row = tuple(sorted((m, k // divisor) for m, k in terms.items() if k))
    constant //= divisor
    system[row] = min(constant, system.get(row, constant))
    opposite = system.get(_negated(row))
    return opposite is None or opposite + constant >= 0


def _negated(row: _Row) -> _Row:
    return tuple((m, -k) for m, k in row)


def may_hold(facts: Iterable[Poly], budget: Budget) -> bool:
    """False only if no integers satisfy all the facts. It is Fourier and Motzkin's elimination.

    Each monomial counts as a variable. Tightening makes it see that n * i + j = n * k + l, with j and l
    in [0, n), needs i = k. For that, the variables with the smallest coefficients go first.
    """
    system: dict[_Row, int] = {}
    for fact in facts:
        if not _insert(system, {m: k for m, k in fact.terms.items() if m}, fact.constant):
            return False
    while system:
        if len(system) > _MOST_ROWS or not budget.spend(len(system)):
            return True
        variable, equation = _next_variable(system)
        signed: dict[bool, list[tuple[_Row, int, int]]] = {True: [], False: []}
        for row in list(system):
            for m, k in row:
                if m == variable:
                    signed[k > 0].append((row, system.pop(row), abs(k)))
        for low, low_constant, j in signed[True]:
            for high, high_constant, k in signed[False]:
                if equation and low not in equation and high not in equation:
                    continue
                terms = {m: factor * k for m, factor in low}
                for m, factor in high:
                    terms[m] = terms.get(m, 0) + factor * j
                if not _insert(system, terms, low_constant * k + high_constant * j):
                    return False
    return True


def _next_variable(system: dict[_Row, int]) -> tuple[Monomial, tuple[_Row, ...]]:
    """The variable to eliminate, and the two rows of an equation that gives it, if there is one."""
    ups: Counter[Monomial] = Counter()
    downs: Counter[Monomial] = Counter()
    largest: dict[Monomial, int] = {}
    for row, constant in system.items():
        is_equation = row[0][1] > 0 and system.get(_negated(row)) == -constant
        if is_equation and (units := [m for m, k in row if abs(k) == 1]):
            return max(units), (row, _negated(row))
        for m, k in row:
            (ups if k > 0 else downs)[m] += 1
            largest[m] = max(largest.get(m, 0), abs(k))
    return min(largest, key=lambda m: (largest[m] * bool(ups[m] * downs[m]), ups[m] * downs[m])), ()
