"""The range of every integer of a program.

Note [Surveys]. The first sweep knows nothing of what loops carry or local arrays hold. It learns how each
carry can change in one turn, and what is stored. The next sweep starts from that. So every sweep is right,
and none is worse than the one before.

A carry that only steps lies within its start plus its steps times the turns. No loop is taken to run more
than `TURNS` of them in all, which would take plain Python a month. So a counter needs no check.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import INT64
from loopax._src.ir import intervals
from loopax._src.ir.intervals import Range, hull, meet
from loopax._src.lower.analysis.facts import Facts

TURNS = 2**48

_MOST_SWEEPS = 5
_DEEPEST = 100  # ops between a carry and its next value


class _Change(NamedTuple):
    """A value is some start plus a `shift`, or lies within `reset`. One that is None does not happen."""

    shift: Range | None = None
    reset: Range | None = None
    step: int = 0  # the largest of the terms that make up the shift

    def plus(self, term: Range, step: int) -> "_Change":
        shift, reset = (x and (x[0] + term[0], x[1] + term[1]) for x in (self.shift, self.reset))
        return _Change(shift, reset, max(self.step, step))

    def repeated(self, turns: int) -> Range:
        """The shift after at most so many turns."""
        low, high, most = *hull(self.shift or (0, 0), (0, 0)), TURNS * self.step
        return max(low * turns, -most), min(high * turns, most)


def _hull(*ranges: Range | None) -> Range | None:
    return hull(*known) if (known := [x for x in ranges if x]) else None


def _either(*changes: _Change) -> _Change:
    shifts, resets, steps = zip(*changes, strict=True)
    return _Change(_hull(*shifts), _hull(*resets), max(steps))


class _Turn(NamedTuple):
    """What one turn does to a carry. A range is None if the value is never read."""

    change: _Change
    last: Range | None  # of its next value
    going_on: Range | None  # of the same, where another turn follows


class Survey(Facts):
    """`marks` are the `checked` ops that matter. Those that ranges do not prove end up in `unproved`."""

    def __init__(self, program: ir.Program, marks: Collection[ir.Op]) -> None:
        self.marks = marks
        self.turns: dict[ir.Repeat, int] = {}
        self._carries: dict[ir.Value, _Turn] = {}
        self._contents: dict[ir.Value, Range] = {}
        self._order: dict[ir.Value, int] = {}
        for _ in range(_MOST_SWEEPS):
            indices = zip(program.indices, program.extents, strict=True)
            super().__init__({i: (0, max(n - 1, 0)) for i, n in indices})
            self.unproved: set[ir.Op] = set()  # checks and marks
            self.given: dict[
                ir.Op | ir.Block, list[Range | None]
            ] = {}  # operands and yields, where they stand
            self.found: dict[ir.Value, Range] = {}  # of values, wherever they are used
            self.settled: dict[ir.Value, Range] = {}  # of values, once the checks of their block have passed
            self._stored: dict[ir.Value, Range] = {}
            self._has_learnt = False
            self._block(program.body)
            if not self._has_learnt and self._stored == self._contents:
                break
            self._contents = self._stored

    def _ranges(self, values: Iterable[ir.Value]) -> list[Range | None]:
        return [None if isinstance(x, ir.Undef) or x.is_buffer else self.range(x) for x in values]

    def _define(self, x: ir.Value, found: Range | None) -> None:
        self._order.setdefault(x, len(self._order))
        if found and (dtypes.is_float(x.dtype) or dtypes.holds(x.dtype, *found)):
            self.known[x] = self.found[x] = found

    def _block(self, block: ir.Block) -> None:
        for op in block.ops:
            if isinstance(op, ir.Apply):
                self._apply(op)
            elif isinstance(op, ir.Check):
                if self.range(op.ok) != intervals.TRUE:
                    self.unproved.add(op)
                self.learn(op.ok, True)
            elif isinstance(op, ir.If):
                self._if(op)
            elif isinstance(op, ir.Repeat):
                self.turns[op] = max(min(self.range(op.count)[1], op.bound or TURNS, TURNS), 1)
                self._loop(op) if isinstance(op, ir.Loop) else self._map(op)  # type: ignore[arg-type]
            else:
                self._memory(op)
        self.given[block] = self._ranges(block.yields)
        for op in block.ops:
            if isinstance(op, ir.Apply) and op.kind in ("assume", "min", "max", "wrap"):
                self.settled[op.result] = self.range(op.result)

    def _apply(self, op: ir.Apply) -> None:
        args = op.args
        if dtypes.is_float(op.result.dtype) or dtypes.is_float(args[-1].dtype):
            found, is_number = self.of_floats(op, args)
            if is_number:
                self.numbers[op.result] = None
            return self._define(op.result, found)
        self.given[op] = self._ranges(args)
        if op.kind != "checked":
            return self._define(op.result, self.of_result(op, args))
        found = self.range(args[1])
        if op in self.marks and self.range(args[0]) != intervals.TRUE:
            self.unproved.add(op)
            if test := args[0].made_by("add_fits", "sub_fits", "mul_fits"):
                true = intervals.of_integers(test.kind[:3], *map(self.range, test.args))
                found = meet(found, true or found)
        return self._define(op.result, found)

    def _memory(self, op: ir.Op) -> None:
        if isinstance(op, ir.Load):
            self._define(op.result, self._contents.get(op.buffer))
        for buffer in () if isinstance(op, ir.Grow) else op.writes:
            if buffer.dtype == INT64 and buffer.buffer.kind == "local":
                found = dtypes.bounds(INT64)
                if isinstance(op, ir.Store) and not op.combine:
                    found = self.range(op.value)
                elif isinstance(op, ir.Copy) and dtypes.is_int(op.source.dtype):
                    source = self._contents.get(op.source) or dtypes.bounds(op.source.dtype)
                    found = source if dtypes.holds(INT64, *source) else found
                self._stored[buffer] = hull(found, self._stored.get(buffer, (0, 0)))
        for region in op.regions:
            with self.path():
                self._block(region)

    def _if(self, op: ir.If) -> None:
        for truth, region in zip((True, False), op.regions, strict=True):
            with self.path():
                self.learn(op.condition, truth)
                self._block(region)
        for result, *sides in zip(op.results, self.given[op.then], self.given[op.other], strict=True):
            self._define(result, None if dtypes.is_float(result.dtype) else _hull(*sides))

    def _count(self, op: ir.Repeat) -> None:
        self._define(op.counter, (0, self.turns[op] - 1))

    def _map(self, op: ir.Map) -> None:
        with self.path():
            self._count(op)
            self._block(op.body)
        for (kind, init, _, result), term in zip(op.reductions, self.given[op.body], strict=True):
            found, start = None, self.range(init)
            if kind in ir.reductions.SEARCHES:
                found = hull(start, self.found[op.counter])
            elif kind in ("min", "max", "pick"):
                found = _hull(start, term)
            elif kind == "add" and term and dtypes.is_int(init.dtype):
                low, high = _Change(term, None, max(map(abs, term))).repeated(self.turns[op])
                found = start[0] + low, start[1] + high
            self._define(result, found if dtypes.is_int(init.dtype) else None)

    def _loop(self, op: ir.Loop) -> None:
        carries = {k: carry for k, carry in enumerate(op.carries) if dtypes.is_int(carry.param.dtype)}
        self.given[op] = starts = self._ranges(op.inits)
        with self.path():
            self.learn(op.go, True)
            entries = self._ranges(op.inits)
        with self.path():
            self._count(op)
            for k, carry in carries.items():
                self._define(carry.param, self._reach(op, carry, entries[k], is_over=False))
            self._block(op.body)
            self.learn(op.again, True)
            going_on = self._ranges(op.body.yields[1:])
        for k, carry in carries.items():
            last = self.given[op.body][k + 1]
            self._carries[carry.param] = _Turn(
                self._change(carry.next, last, carry.param, {}), last, going_on[k]
            )
            self._has_learnt |= self._reach(op, carry, entries[k], is_over=False) != self.found[carry.param]
            self._define(carry.result, self._reach(op, carry, starts[k], is_over=True))

    def _reach(self, op: ir.Loop, carry: ir.Carry, start: Range | None, is_over: bool) -> Range:
        """The range of a carry as a turn begins, or once the loop is over."""
        whole = dtypes.bounds(carry.param.dtype)
        if (turn := self._carries.get(carry.param)) is None:
            return whole
        found = _hull(start, turn.last if is_over else turn.going_on) or whole
        if origin := _hull(start, turn.change.reset):
            low, high = turn.change.repeated(self.turns[op] - (not is_over))
            stepped = origin[0] + low, origin[1] + high
            return meet(found, stepped) if dtypes.holds(carry.param.dtype, *stepped) else found
        return found

    def _change(
        self, x: ir.Value, here: Range | None, start: ir.Value, seen: dict[ir.Value, _Change], depth: int = 0
    ) -> _Change:
        """How `x`, which lies within `here` where it is used, comes from the carry `start`."""
        if x is start:
            return _Change((0, 0))
        if x not in seen and self._order.get(x, -1) > self._order[start] and depth < _DEEPEST:

            def of(values: Sequence[ir.Value], ranges: Sequence[Range | None]) -> list[_Change]:
                return [
                    self._change(*both, start, seen, depth + 1) for both in zip(values, ranges, strict=True)
                ]

            op, change = x.op, _Change()
            if isinstance(op, ir.If):
                k = op.outputs.index(x)
                change = _either(
                    *of([r.yields[k] for r in op.regions], [self.given[r][k] for r in op.regions])
                )
            elif isinstance(op, ir.Loop):
                k = op.outputs.index(x)
                (before,), inner = (
                    of([op.inits[k]], [self.given[op][k]]),
                    self._carries[op.body.params[k + 1]],
                )
                either = _either(before, inner.change._replace(shift=None))
                change = either.plus(inner.change.repeated(self.turns[op]), 0)
            elif op := x.made_by("select", "checked", "min", "max"):
                first = op.kind in ir.elementwise.TESTING
                change = _either(*of(op.args[first:], self.given[op][first:]))
            elif (op := x.made_by("add", "sub")) and all(ranges := self.given[op]):
                sides = of(op.args, ranges)
                k = int(op.kind == "add" and sides[0].shift is None)
                low, high = ranges[1 - k] or (0, 0)
                change = sides[k].plus((low, high) if op.kind == "add" else (-high, -low), max(-low, high))
            seen[x] = change
        return seen[x] if x in seen and seen[x].shift else _Change(None, here)
