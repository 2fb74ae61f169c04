"""Guesses at how often ops run."""

import math
from collections.abc import Callable, Iterator

from loopax._src import ir

UNKNOWN_TRIPS = 24
"""A guess at a loop whose length the data decides."""


def trips(op: ir.Repeat) -> float:
    count = op.static_count
    if count is None:
        return UNKNOWN_TRIPS
    return count if op.is_counted else math.sqrt(count * min(count, UNKNOWN_TRIPS))


def weighted(
    block: ir.Block, stretch: Callable[[ir.Repeat], float] = lambda loop: 1, weight: float = 1
) -> Iterator[tuple[ir.Op, float]]:
    """Every op, with a guess at how often an item runs it. `stretch` scales the guess for a loop."""
    for op in block.ops:
        yield op, weight
        for region in op.regions:
            yield from weighted(
                region, stretch, weight * (trips(op) * stretch(op) if isinstance(op, ir.Repeat) else 1)
            )
