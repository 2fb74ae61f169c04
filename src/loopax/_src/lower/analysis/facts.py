"""What is known of numbers on one path through a program, from its branches and its checks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import FLOAT32, FLOAT64, INT32, INT64
from loopax._src.ir import intervals
from loopax._src.ir.intervals import Range, hull

_COMPARISONS = ("lt", "le", "eq", "ne", "below")


class Facts:
    """`known` holds the ranges of values. A float may also be NaN, unless it is among the `numbers`."""

    def __init__(self, known: dict[ir.Value, Range]) -> None:
        self.known = known
        self.undo: list[tuple[ir.Value, Range]] = []
        self.numbers: dict[ir.Value, None] = {}  # in the order of their discovery

    def range(self, x: ir.Value) -> Range:
        if isinstance(x, ir.Const) and not dtypes.is_float(x.dtype):
            return int(x.value), int(x.value)
        if isinstance(x, ir.Const) and x.value == x.value and intervals.is_tracked(x.dtype):
            return intervals.flushed((x.value, x.value), x.dtype)
        own = self.known.get(x) or dtypes.extremes(x.dtype)
        if x.dtype == INT64 and (op := x.made_by("convert")) and op.args[0].dtype == INT32:
            narrow = self.range(op.args[0])
            low, high = max(own[0], narrow[0]), min(own[1], narrow[1])
            return (low, high) if low <= high else own
        return own

    def narrow(self, x: ir.Value, low: Any, high: Any) -> None:
        old = self.range(x)
        low, high = max(low, old[0]), min(high, old[1])
        if low > high or (low, high) == old:  # an empty range is a path never taken
            return
        # Not `old`, which may include what this path knows of a narrower value.
        self.undo.append((x, self.known.get(x) or dtypes.extremes(x.dtype)))
        self.known[x] = (low, high)
        if dtypes.is_float(x.dtype):
            return
        # What is learnt of x + c, or of a widened x, is learnt of x.
        if (op := x.made_by("add")) and isinstance(op.args[1], ir.Const):
            c, inner = op.args[1].value, self.range(op.args[0])
            if dtypes.holds(x.dtype, inner[0] + c, inner[1] + c):
                self.narrow(op.args[0], low - c, high - c)
        elif op := x.made_by("convert"):
            source = op.args[0]
            if dtypes.is_int(source.dtype) and dtypes.holds(x.dtype, *self.range(source)):
                self.narrow(source, low, high)
        elif op := x.made_by("checked"):
            self.narrow(op.args[1], low, high)
        elif op := x.made_by("wrap"):
            self.narrow(op.args[0], low - max(self.range(op.args[1])[1], 0), high)

    @contextmanager
    def path(self) -> Iterator[None]:
        mark, count = len(self.undo), len(self.numbers)
        yield
        while len(self.numbers) > count:
            self.numbers.popitem()
        while len(self.undo) > mark:
            x, old = self.undo.pop()
            self.known[x] = old

    def learn(self, c: ir.Value, truth: bool) -> None:
        pending = [(c, truth)]
        while pending:
            c, truth = pending.pop()
            self.narrow(c, int(truth), int(truth))
            op = c.op
            if isinstance(op, ir.If):  # a branch that yields the opposite constant was not taken
                x, y = next((x, y) for result, x, y in op.merges if result is c)
                for is_then, taken, other in ((True, x, y), (False, y, x)):
                    if other == ir.Const(c.dtype, not truth):
                        pending += ((op.condition, is_then), (taken, truth))
            elif not isinstance(op, ir.Apply):
                continue
            elif op.kind == "not":
                pending.append((op.args[0], not truth))
            elif op.kind == ("and" if truth else "or"):
                pending += ((arg, truth) for arg in op.args)
            elif op.kind in _COMPARISONS and dtypes.is_int(op.args[0].dtype):
                self._learn_order(op.kind, op.args[0], op.args[1], truth)
            elif op.kind in ("lt", "le") and op.args[0].dtype in (FLOAT32, FLOAT64):
                self._learn_float_order(op.kind, op.args[0], op.args[1], truth)

    def _learn_float_order(self, kind: str, x: ir.Value, y: ir.Value, truth: bool) -> None:
        """Only from a constant: if the other side could be NaN, a false comparison would say nothing."""
        if truth:
            self.numbers.update({x: None, y: None})
        x, y, is_strict = (x, y, kind == "lt") if truth else (y, x, kind == "le")
        for value, bound, direction in ((x, y, -1), (y, x, 1)):
            if isinstance(bound, ir.Const) and bound.value == bound.value:
                end = intervals.beyond(bound.value, x.dtype, direction) if is_strict else bound.value
                side = (-math.inf, end) if direction < 0 else (end, math.inf)
                self.narrow(value, *intervals.flushed(side, x.dtype))

    def _learn_order(self, kind: str, x: ir.Value, y: ir.Value, truth: bool) -> None:
        if kind in ("eq", "ne"):
            for one, other in ((x, y), (y, x)):
                (low, high), (least, most) = self.range(one), self.range(other)
                if truth == (kind == "eq"):
                    self.narrow(one, least, most)
                elif least == most:
                    self.narrow(one, low + (low == least), high - (high == least))
        elif truth or kind != "below":
            x, y, gap = (x, y, kind != "le") if truth else (y, x, kind == "le")
            self.narrow(x, 0 if kind == "below" else self.range(x)[0], self.range(y)[1] - gap)
            self.narrow(y, self.range(x)[0] + gap, self.range(y)[1])

    def of_result(self, op: ir.Apply, args: Sequence[ir.Value]) -> Range | None:
        if op.kind != "select":
            return intervals.of_result(op, [self.range(arg) for arg in args])
        sides = []
        for truth, x in zip((True, False), args[1:], strict=True):
            with self.path():
                if args[0].made_by(*_COMPARISONS):  # as in a clamp
                    self.learn(args[0], truth)
                sides.append(self.range(x))
        return hull(*sides)

    def of_floats(self, op: ir.Apply, args: Sequence[ir.Value]) -> tuple[Range | None, bool]:
        """The range of an op that takes or gives a float, and whether its result is surely no NaN."""
        if op.kind == "convert_fits":
            low, high = self.range(args[0])
            return intervals.TRUE if self._is_number(args[0]) and -(
                2**63
            ) <= low <= high < 2**63 else None, True
        is_choice = op.kind in ("select", "min", "max", "convert")
        found = self.of_result(op, args) if is_choice or any(arg in self.known for arg in args) else None
        if not (found and all(map(self._is_number, args))):
            return found, False
        return found, is_choice or all(math.isfinite(end) for arg in args for end in self.range(arg))

    def _is_number(self, x: ir.Value) -> bool:
        if isinstance(x, ir.Const):
            return x.value == x.value and intervals.is_tracked(x.dtype)
        return x in self.numbers or not dtypes.is_float(x.dtype)
