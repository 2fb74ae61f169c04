"""What earlier traces of a kernel, and of each loop, found out."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from loopax._src.base.errors import Location
from loopax._src.frontend.values import clock

Path = tuple[Any, ...]
"""The loops around a point, outermost first. Each is its location, and which copy of that it is."""


class Site(NamedTuple):
    """Where containers or objects are made."""

    tag: Hashable  # tells apart those of one location
    location: Location | None
    unrolls: bool  # what loops have taught does not hold once they are unrolled

    def for_any_caller(self) -> Site:
        return self._replace(location=self.location and replace(self.location, caller=None))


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
    holdings: dict[Site, dict[Any, Holding]] = field(
        default_factory=dict
    )  # by the site, and then its callers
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
    helpers: dict[Any, set[int] | None] = field(default_factory=dict)
    may_be_open: bool = False  # see Note [Open results]
    is_wide: bool = False  # some array needs 64-bit indices
    has_static_loops: bool = False  # which read nothing that is known only at run time
    unrolls_them: bool = False

    def holding(self, site: Any) -> Holding:
        """What two callers of a function have needed, the others get without a trace each."""
        others = sorted(self.holdings.get(site.for_any_caller(), {}).items(), key=lambda item: item[1])
        own = (holding for location, holding in others if location == site.location)
        return max([Holding.CONSTANT, *own, *(holding for _, holding in others[-2:-1])])

    def hold(self, holding: Holding, site: Any) -> None:
        self.holdings.setdefault(site.for_any_caller(), {})[site.location] = holding

    def require(self, holding: Holding, sites: Iterable[Any]) -> None:
        """Traces again, unless what these sites make is held in that way already."""
        news = [site for site in sites if self.holding(site) < holding]
        for site in news:
            self.hold(holding, site)
        if news:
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
