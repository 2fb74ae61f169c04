"""Whether writing to one array can change another.

Note [Aliases]. A storage that a branch or a loop hands on is one of its `sources`, by the path taken. Two
that come from one meeting are compared path by path, so arrays that a loop swaps are known to stay apart.

While a loop's body is traced, the source on its back edge is not known yet, and is taken to alias nothing.
The answers that rest on that are kept in `cx.assumed_apart`, and `flow.loop` asks again once it knows.
"""

import itertools
import math
from collections import Counter
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import indices
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, Storage, most

_MOST_WORK: Any = 10_000  # for NumPy's exact test of overlap; its older stubs allow only -1 and 0


def may_be_same(x: Storage, y: Storage) -> bool:
    pending, seen = [(x, y)], set()
    while pending:
        older, younger = both = tuple(sorted(pending.pop(), key=lambda storage: storage.birth))
        if older is younger:
            return True
        if both in seen or (older.type.kind, older.type.dtype) != (younger.type.kind, younger.type.dtype):
            continue
        seen.add(both)
        if younger.sources is None:
            return True
        met = younger.meeting is not None and older.meeting is younger.meeting
        others = older.sources if met and older.sources is not None else [older] * len(younger.sources)
        pending += ((p, q) for p, q in zip(others, younger.sources, strict=True) if p and q)
    return False


def may_alias(cx: Context, x: Storage, y: Storage) -> bool:
    if may_be_same(x, y):
        return True
    if x.sources or y.sources:
        cx.assumed_apart.append((x, y))
    return False


def any_may_alias(cx: Context, xs: set[Storage], ys: set[Storage]) -> bool:
    """Few storages have sources, and the others can be only themselves."""
    pairs_ = itertools.chain(
        itertools.product((x for x in xs if x.sources != ()), ys),
        itertools.product(xs, (y for y in ys if y.sources != ())),
    )
    return not xs.isdisjoint(ys) or any(may_alias(cx, x, y) for x, y in pairs_)


def shares_elements(cx: Context, a: Array, b: Array, but_in_place: bool = False) -> bool:
    """Whether the two views of one buffer may have an element in common.

    With `but_in_place`, one that has the same index in both does not count.
    """
    gap: Counter[ir.Value | None] = ir.linear_form(indices.value(cx, a.offset))
    gap.subtract(ir.linear_form(indices.value(cx, b.offset)))
    distance = gap.pop(None, 0)
    period = math.gcd(*gap.values())  # the offsets differ by `distance` and some multiple of this
    alike = but_in_place and a.dtype == b.dtype and layouts.has_strides(a, b.strides)
    if alike and not distance and not period:
        return False
    if not (layouts.is_static(a) and layouts.is_static(b)):
        return True
    if not period:
        try:
            return np.shares_memory(_model(a, distance), _model(b, 0), max_work=_MOST_WORK)
        except np.exceptions.TooHardError:
            return True
    (low, high), (other_low, other_high) = _reach(a), _reach(b)
    if alike and distance % period == 0 and high - low < period:  # as two rows: the same one, or apart
        return False
    return (distance + high - other_low) // period * period >= distance + low - other_high


def _model(a: Array, offset: int) -> np.ndarray:
    return layouts.model([*map(most, a.shape)], a.strides, pairs.width(a.dtype), offset)


def _reach(a: Array) -> tuple[int, int]:
    """The first and the last scalar of `a`, counted from its offset."""
    spans = [
        max(most(n) - 1, 0) * stride
        for n, stride in zip(a.shape, a.strides, strict=True)
        if isinstance(stride, int)
    ]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + pairs.width(a.dtype) - 1


def is_new(storage: Storage, start: int) -> bool:
    """Whether it was surely made after the `clock` time `start`."""
    pending, seen = [storage], set()
    while pending:
        seen.add(x := pending.pop())
        if x.birth < start or x.sources is None:
            return False
        pending += (source for source in x.sources if source and source not in seen)
    return True
