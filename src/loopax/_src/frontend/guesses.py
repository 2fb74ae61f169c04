"""What earlier traces of each loop settled on, so that the traces of nested loops do not multiply."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any


class Guesses:
    """The record of one loop, or of the whole kernel, with those of the loops directly inside it.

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
