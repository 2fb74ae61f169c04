"""What earlier traces of a kernel, and of each loop, found out."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from loopax._src.frontend.values import clock

Path = tuple[Any, ...]
"""The loops around a point, outermost first. Each is its location, and which copy of that it is."""


class Holding(enum.IntEnum):
    """See Note [Containers] in containers.py."""

    CONSTANT = 0
    CHANGING = 1
    STORED = 2
    GROWING = 3


@dataclass
class Hints:
    """What only some kernels need, and the rest should not pay for. It is found out by tracing."""

    read_only: set[int] = field(default_factory=set)  # ids of Refs that nothing writes to
    unset: set[tuple[Any, str]] = field(
        default_factory=set
    )  # definitions and names: see Note [Unset variables]
    holdings: dict[Hashable, Holding] = field(default_factory=dict)  # of containers and objects, by site
    all_containers_change: bool = False
    unstorable: dict[Hashable, Any] = field(default_factory=dict)  # why memory cannot hold a site's lists
    families: dict[Hashable, Any] = field(default_factory=dict)  # see Note [Families] in items.py
    heirs: dict[Hashable, Any] = field(default_factory=dict)  # a family for the next list from a site
    loops: set[Hashable] = field(default_factory=set)  # the comprehensions and walks that take a generator
    unrolled: set[Hashable] = field(
        default_factory=set
    )  # the loops that fill a list which memory cannot hold
    short_slices: set[Hashable] = field(default_factory=set)  # see Note [Short slices] in versions.py
    refuses_short_slices: bool = False
    totals: dict[Hashable, Any] = field(default_factory=dict)  # see Note [Totals] in zeros.py
    is_stale: bool = False  # the present trace has learnt something that it needed earlier
    mutable: set[type] = field(default_factory=set)  # see Note [Objects]
    shadowed: set[tuple[type, str]] = field(default_factory=set)  # a class's values that become fields
    sites: dict[Hashable, int] = field(default_factory=dict)  # a number for each
    recursive: set[Any] = field(default_factory=set)  # definitions: see Note [Recursion]
    # For each that is shared, the places of the arguments that vary. None means that it cannot be.
    helpers: dict[Hashable, set[int] | None] = field(default_factory=dict)
    may_be_open: bool = False  # see Note [Open results]
    is_wide: bool = False  # some array needs 64-bit indices
    has_static_loops: bool = False  # which read nothing that is known only at run time
    unrolls_them: bool = False

    def require(self, holding: Holding, sites: Iterable[Hashable]) -> None:
        """Traces again, unless what these sites make is held in that way already."""
        if news := [site for site in sites if self.holdings.get(site, Holding.CONSTANT) < holding]:
            self.holdings.update(dict.fromkeys(news, holding))
            raise Retrace

    def unroll(self, loops: Path) -> None:
        if news := {location for location, _ in loops} - self.unrolled:
            self.unrolled |= news
            raise Retrace


class Retrace(Exception):
    """The hints have changed, so the trace must start again."""


class Guesses:
    """The record of one loop, or of the whole kernel, with those of the loops directly inside it.

    It keeps the traces of nested loops from multiplying.

    A guess can widen a type, so the copies that inlining and unrolling make of a loop must not share one.
    They are told apart by the order in which one trace of the enclosing body meets them.
    """

    def __init__(self, path: Path = ()) -> None:
        self.path = path
        self.templates: dict[Any, Any] = {}
        self.start = -1  # the `clock` time at which the present trace of the body began
        self.turns: tuple[float, ...] = (math.inf,) * len(path)  # the most that each of those loops takes
        self.has_aliases = False  # arrays that were taken to be apart turned out to meet
        self._inner: dict[Hashable, Guesses] = {}
        self._met: Counter[Hashable] = Counter()

    def start_pass(self) -> None:
        self._met.clear()
        self.start = next(clock)

    def _next(self, place: Hashable) -> Hashable:
        self._met[place] += 1
        return place, self._met[place]

    def next_loop(self, place: Hashable) -> Guesses:
        key = self._next(place)
        if key not in self._inner:
            self._inner[key] = Guesses((*self.path, key))
        return self._inner[key]

    def next_site(self, hints: Hints, place: Hashable) -> int:
        """A number for this visit to `place`, which every trace of the kernel and its loops gives it."""
        return hints.sites.setdefault((self.path, self._next(("site", place))), len(hints.sites))
