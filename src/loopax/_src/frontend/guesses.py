"""What earlier traces of a kernel, and of each loop, found out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Hints:
    """What only some kernels need, and the rest should not pay for. It is found out by tracing."""

    read_only: set[int] = field(default_factory=set)  # ids of Refs that nothing writes to
    unset: set[tuple[Any, str]] = field(
        default_factory=set
    )  # definitions and names: see Note [Unset variables]
    lists: dict[Hashable, Any] = field(default_factory=dict)  # items by site: see Note [Lists]
    mutable: set[type] = field(default_factory=set)  # see Note [Objects]
    shadowed: set[tuple[type, str]] = field(default_factory=set)  # a class's values that become fields
    sites: dict[Hashable, int] = field(default_factory=dict)  # a number for each
    recursive: set[Any] = field(default_factory=set)  # definitions: see Note [Recursion]
    is_wide: bool = False  # some array needs 64-bit indices
    has_static_loops: bool = False  # which read nothing that is known only at run time
    unrolls_them: bool = False


class Retrace(Exception):
    """The hints have changed, so the trace must start again."""


class Guesses:
    """The record of one loop, or of the whole kernel, with those of the loops directly inside it.

    It keeps the traces of nested loops from multiplying.

    A guess can widen a type, so the copies that inlining and unrolling make of a loop must not share one.
    They are told apart by the order in which one trace of the enclosing body meets them.
    """

    def __init__(self, path: Hashable = ()) -> None:
        self._path = path
        self.templates: dict[Any, Any] = {}
        self.has_aliases = False  # arrays that were taken to be apart turned out to meet
        self._inner: dict[Hashable, Guesses] = {}
        self._met: Counter[Hashable] = Counter()

    def start_pass(self) -> None:
        self._met.clear()

    def _next(self, place: Hashable) -> Hashable:
        self._met[place] += 1
        return place, self._met[place]

    def next_loop(self, place: Hashable) -> Guesses:
        key = self._next(place)
        if key not in self._inner:
            self._inner[key] = Guesses((self._path, key))
        return self._inner[key]

    def next_site(self, hints: Hints, place: Hashable) -> int:
        """A number for this visit to `place`, which every trace of the kernel and its loops gives it."""
        return hints.sites.setdefault((self._path, self._next(("site", place))), len(hints.sites))
