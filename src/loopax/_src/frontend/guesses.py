"""What earlier traces of a kernel, and of each loop, found out."""

from __future__ import annotations

from collections import Counter, defaultdict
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

    def __init__(self) -> None:
        self.templates: dict[Any, Any] = {}
        self.has_aliases = False  # arrays that were taken to be apart turned out to meet
        self._inner: dict[Hashable, Guesses] = defaultdict(Guesses)
        self._met: Counter[Hashable] = Counter()

    def start_pass(self) -> None:
        self._met.clear()

    def next_loop(self, place: Hashable) -> Guesses:
        self._met[place] += 1
        return self._inner[place, self._met[place]]
