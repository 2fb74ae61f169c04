"""Saves what the reverse of a map will read, where that changes in the meantime.

A reversed iteration runs its body again. If it needs elements of an array that is overwritten later, there
are three ways to have them, of which the cheapest is taken:

- The map stores each value that it loads, in an array with an element for each iteration.
- The window of the array that it reads is copied beforehand, and the map reads the copy.
- If either would cost far more than the map's own work, it becomes a loop, whose loads are taped.

Maps that read the same part of an array, before it changes, share one window.

What keeping.py finds cheaper to keep than to compute again is stored in the first way too.
"""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from loopax._src import ir
from loopax._src.autodiff.nesting import capacity, likely_size
from loopax._src.autodiff.reverse.keeping import Keeping
from loopax._src.autodiff.reverse.linearity import Parts
from loopax._src.base.dtypes import INT64
from loopax._src.ir.prune import contents, dependences

_MOST_PER_READ, _FREE = 8, 64  # elements that a map may save for each that it reads, and beyond those


@dataclasses.dataclass
class Saves:
    arrays: set[ir.Value] = dataclasses.field(default_factory=set)  # filled once, by the map that reads them
    recalled: dict[ir.Value, ir.Value] = dataclasses.field(default_factory=dict)  # as read back from those
    # The forward sweep has no need of a window, and reads the array itself.
    originals: dict[ir.Op, ir.Op] = dataclasses.field(default_factory=dict)
    optional: int = 0  # the bytes that only save time


class _Window(NamedTuple):
    buffer: ir.Value
    start: list[tuple[ir.Value | None, int]]
    size: int
    readers: list[ir.Op]


class _Need(NamedTuple):
    """Reads of one array by one map."""

    buffer: ir.Value
    readers: list[ir.Op]
    rows: list[ir.footprint.Row | None]
    each: float  # elements, if each value is stored
    is_early: bool  # the map has not changed what they read, so a window will do

    @property
    def size(self) -> float:
        window = likely_size(self.buffer) if self.buffer.buffer.is_unbounded else _window([self]).size
        return min(self.each, window if self.is_early else math.inf)


@dataclasses.dataclass
class _Plan:
    values: list[ir.Value]
    needs: list[_Need] = dataclasses.field(default_factory=list)
    windows: list[_Window] = dataclasses.field(default_factory=list)
    locals: list[tuple[ir.Op, ir.Value]] = dataclasses.field(
        default_factory=list
    )  # each with its last writer


def save_for_maps(parts: Parts, budget: int) -> tuple[Parts, Saves]:
    while True:
        keeping = Keeping(parts, budget)
        plans = {op: _Planner(parts, op, keeping).plan() for op in parts.program.body.find(ir.Map)}
        # What is left to an inner map depends on whether the outer one stays.
        serial = {op for op, plan in plans.items() if plan is None}
        if not serial:
            break
        parts = parts.of(_as_loops(parts, serial))
    chosen = {op: plan for op, plan in plans.items() if plan and (plan.values or plan.needs or plan.locals)}
    for block in {parts.nesting.homes[op] for op in chosen}:
        _meet_needs(block, chosen)
    rewriter = _Save(parts, chosen)
    rewriter.saves.optional = budget - keeping.left
    return parts.of(rewriter.run(parts.program)) if rewriter.plans else parts, rewriter.saves


def _meet_needs(block: ir.Block, plans: Mapping[Any, _Plan]) -> None:
    """Chooses between values and windows for the maps of `block`."""
    writes: Counter[ir.Value] = Counter()
    alike: defaultdict[object, list[tuple[_Plan, _Need]]] = defaultdict(list)
    for op in block.ops:
        plan = plans.get(op) or _Plan([])
        for need in plan.needs:
            base = need.rows[0] and need.rows[0].base
            key = (need.buffer, writes[need.buffer], base) if need.is_early else object()
            alike[key].append((plan, need))
        writes.update(x for inner in (op, *op.inner()) for x in inner.writes)
    for group in alike.values():
        needs = [need for _, need in group]
        if len(group) > 1 and min((window := _window(needs)).size, likely_size(window.buffer)) < sum(
            need.size for need in needs
        ):
            group[0][0].windows.append(window)
            continue
        for plan, need in group:
            if need.size == need.each:
                plan.values += (x for op in need.readers for x in op.results)
            else:
                plan.windows.append(_window([need]))


def _as_loops(parts: Parts, chosen: set[ir.Map]) -> ir.Program:
    """A sum must keep its order only if it is nonlinear, and its blocks take much code."""
    rewriter = _Loops(parts, chosen)
    program = rewriter.run(parts.program)
    return ir.prune(ir.expand.serialize(program, rewriter.left.__contains__))


class _Loops(ir.Rewriter):
    def __init__(self, parts: Parts, chosen: set[ir.Map]) -> None:
        super().__init__()
        self.linear, self.nesting, self.chosen = parts.linear, parts.nesting, chosen
        self.left: set[ir.Op] = set()

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op not in self.chosen:
            return super().map(op)
        sums = [r.result for r in op.reductions if ir.reductions.rounds(r.kind, r.result.dtype)]
        fixed = {x: x for x in sums if x not in self.linear and op.width != 1}
        if fixed:
            found = dict(zip(op.results, super().map(op), strict=True))
            if self.nesting.written_outside(op):  # so it cannot run twice
                self.left.update(self.b.scope.ops[-1:])
                return list(found.values())
            fixed = {x: found[x] for x in fixed}
        in_order, terms = dataclasses.replace(op, width=1), functools.partial(self.block, op.body)
        results = ir.expand.as_loop(self.b, in_order, self[op.count], self.values(op.inits), terms)
        return [fixed.get(old, new) for old, new in zip(op.results, results, strict=True)]


class _Planner:
    """Decides for the arrays that lie outside one map, but inside any map around it."""

    def __init__(self, parts: Parts, op: ir.Map, keeping: Keeping) -> None:
        self.parts, self.nesting, self.op, self.keeping = parts, parts.nesting, op, keeping
        self.home = self.nesting.homes[op]

    def _repeats(self, x: ir.Value | ir.Op) -> list[ir.Repeat]:
        return self.nesting.repeats(x, self.home)

    def _trips(self, x: ir.Value | ir.Op) -> int:
        return math.prod(map(self.nesting.likely_trips, self._repeats(x)))

    def _is_outer(self, buffer: ir.Value) -> bool:
        return self.nesting.sees(self.op, buffer)

    def _changes(self, buffer: ir.Value) -> bool:
        nesting, is_ours = self.nesting, self.nesting.root(buffer) is self.nesting.root(self.op)
        is_read = buffer not in self.parts.linear and self._is_outer(buffer)
        return is_read and is_ours and not nesting.is_settled(buffer, self.op)

    def plan(self) -> _Plan | None:
        """None if the map had better be a loop."""
        inner = list(self.op.inner())
        readers = [(x, op) for op in inner for x in dict.fromkeys(op.reads) if self._changes(x)]
        costly = self.keeping.candidates(self.op)
        if not readers and not costly:
            return _Plan([])
        needed = self._needed(inner, [x for op in costly for x in op.results if x not in self.parts.linear])
        if len(chosen := self.keeping.choose(self.op, costly, needed)) < len(costly):
            # One that did not fit runs again, and may need those that were not needed before.
            chosen = {op: kept for op, kept in chosen.items() if kept}
            needed = self._needed(inner, [x for kept in chosen.values() for x in kept])
        plan, groups = (
            _Plan([x for kept in chosen.values() for x in kept if not x.is_buffer]),
            defaultdict(list),
        )
        plan.locals = [(op, x) for op, kept in chosen.items() for x in kept if x.is_buffer]
        inside = ir.homes(self.op.body)
        for buffer, op in readers:
            if op in needed and not isinstance(op, ir.Custom):
                indices = [op.index] if isinstance(op, ir.Load) else []
                # With the buffer in the counter's place, no counter is set apart.
                row = ir.footprint.row_of(indices, buffer, inside, self.nesting.counts)
                moves = any(ir.linear_form(index)[self.op.counter] for index in indices)
                groups[buffer, self._precedes_writes(op, buffer), row and row.base, moves].append((op, row))
        for (buffer, is_early, *_), members in groups.items():
            ops = [op for op, _ in members]
            each = sum(capacity(self._repeats(op)) if isinstance(op, ir.Load) else math.inf for op in ops)
            if buffer.buffer.is_unbounded and self._reads_in_step(ops):
                plan.values += (x for op in ops for x in op.results)
                continue
            plan.needs.append(need := _Need(buffer, ops, [row for _, row in members], each, is_early))
            if need.size > self._affordable(buffer, ops):
                return None
        return plan

    def _affordable(self, buffer: ir.Value, readers: Sequence[ir.Op]) -> float:
        """Once in an array's life, all of it can be copied."""
        is_once = not self.nesting.repeats(self.op, self.nesting.home(buffer))
        reads = sum(
            self._trips(op) * (1 if isinstance(op, ir.Load) else likely_size(buffer) ** 0.5) for op in readers
        )
        return max(min(_MOST_PER_READ * reads + _FREE, 2**31 - 1), is_once * likely_size(buffer))

    def _reads_in_step(self, readers: Sequence[ir.Op]) -> bool:
        """Whether a few loads take a new element in each iteration, again and again in the array's life."""
        for op in readers:
            if not isinstance(op, ir.Load) or not self.nesting.repeats(self.op, self.nesting.home(op.buffer)):
                return False
            repeats = self._repeats(op)
            is_box = all(self.nesting.sees(self.op, x.count) and x.is_counted for x in repeats)
            sources = dependences(self.op.body).reach([op.index], set(repeats))
            if not (is_box and all(x.counter in sources and self.nesting.is_long(x) for x in repeats)):
                return False
        return len(readers) <= 2

    def _needed(self, inner: Sequence[ir.Op], results: Sequence[ir.Value]) -> set[Hashable]:
        """What a reversed iteration depends on, if it is given the outer arrays and these results."""
        parts = self.parts
        roots: list[Hashable] = [x for op in inner for x in op.results if x in parts.linear]
        roots += (op for op in inner if isinstance(op, ir.Custom) or any(map(parts.is_swept, op.writes)))
        given = [contents(x) for op in inner for x in op.reads if self._is_outer(x)]
        return dependences(self.op.body).reach(roots, {*given, *results})

    def _precedes_writes(self, reader: ir.Op, buffer: ir.Value) -> bool:
        """Whether `reader` sees `buffer` as it was before the map."""
        loops = [op for op in self._repeats(reader) if isinstance(op, ir.Loop)]
        last = [reader, *loops[-1].inner()][-1] if loops else reader
        writers = (op for op in self.op.inner() if buffer in op.writes)
        earlier = (op for op in writers if self.nesting.order[op] <= self.nesting.order[last])
        return all(self.nesting.are_apart(reader, op, self.op.body) for op in earlier)


def _window(needs: Sequence[_Need]) -> _Window:
    """Their rows have one base, or are all unknown."""
    buffer, readers = needs[0].buffer, [op for need in needs for op in need.readers]
    if (known := [row for need in needs for row in need.rows if row]) and not buffer.buffer.is_unbounded:
        start = min(row.start for row in known)
        if (size := max(row.start + row.size for row in known) - start) < buffer.buffer.size:
            return _Window(buffer, [(None, start), *known[0].base], size, readers)
    return _Window(buffer, [], buffer.buffer.size, readers)


class _Save(ir.Rewriter):
    def __init__(self, parts: Parts, plans: dict[ir.Map, _Plan]) -> None:
        super().__init__()
        self.nesting, self.plans, self.saves = parts.nesting, plans, Saves()
        self.arrays: dict[ir.Value, tuple[ir.Value, list[tuple[ir.Repeat, ir.Value | int]]]] = {}
        self.copies: defaultdict[ir.Op, dict[ir.Value, tuple[ir.Value, ir.Value]]] = defaultdict(dict)
        self.filled: defaultdict[ir.Op, list[ir.Value]] = defaultdict(list)

    def map(self, op: ir.Map) -> list[ir.Value]:
        if plan := self.plans.get(op):
            for x in (*plan.values, *(x for _, x in plan.locals)):
                self._allocate(x, self.nesting.repeats(x, self.nesting.homes[op]))
            for writer, x in plan.locals:
                self.filled[writer].append(x)
            for window in plan.windows:
                self._copy(window)
        return super().map(op)

    def _allocate(self, x: ir.Value, repeats: list[ir.Repeat]) -> None:
        b = self.b
        if (most := capacity(repeats)) < math.inf:
            lengths: list[ir.Value | int] = [op.most or 0 for op in repeats]
            array = b.alloc(x.dtype, int(most) * (x.buffer.size if x.is_buffer else 1))
        else:
            assert isinstance(x.op, ir.Load)
            counts = [b.op("max", b.convert(self[op.count], INT64), 0) for op in repeats]
            used, lengths = functools.reduce(functools.partial(b.op, "mul"), counts), [*counts]
            array = b.local(x.op.buffer.buffer, used=used)
        self.arrays[x] = array, list(zip(repeats, lengths, strict=True))
        self.saves.arrays.add(array)

    def _place(self, old: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The array that keeps `old`, and the number of the iteration."""
        b, (array, axes) = self.b, self.arrays[old]
        index = b.index(array, 0)
        for op, length in reversed(axes):
            index = b.op("add", b.op("mul", index, b.index(array, length)), b.index(array, self[op.counter]))
        return array, index

    def _copy(self, window: _Window) -> None:
        b, source = self.b, self[window.buffer]
        terms = [(x and self[x], factor) for x, factor in window.start]
        start = ir.affine.evaluate(b, terms, source.buffer.index_type)
        # Bounds are loose and loads conditional, so the window may reach past the array.
        start = b.op("max", b.op("min", start, source.buffer.size - window.size), 0)
        used = source.op.used if isinstance(source.op, ir.Alloc) else None
        used = b.size(source) if source.buffer.is_unbounded else used
        used = used if window.size == source.buffer.size else None
        copy = b.local(dataclasses.replace(source.buffer, size=window.size, kind="local"), used=used)
        b.map(
            used or window.size,
            lambda i: b.store(copy, i, b.load(source, b.op("add", b.index(source, i), start))),
        )
        for reader in window.readers:
            self.copies[reader][window.buffer] = copy, start

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        results = self._rewrite(op)
        for buffer in self.filled.get(op, ()):
            self._through_rows(buffer)
        return results

    def _rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b = self.b
        if op not in self.copies:
            return list(map(self._through_array, op.results, super().rewrite(op)))
        if isinstance(op, ir.Load):
            (copy, start), index = self.copies[op][op.buffer], self[op.index]
            x = b.load(copy, b.op("sub", index, start))
            assert x.op is not None
            self.saves.originals[x.op] = dataclasses.replace(
                op, buffer=self[op.buffer], index=index, result=x
            )
            return [x]
        env = {x: self[x] for x in op.operands} | {x: copy for x, (copy, _) in self.copies[op].items()}
        return ir.Rewriter(b, env).rewrite(op)

    def _through_array(self, old: ir.Value, x: ir.Value) -> ir.Value:
        if old.is_buffer or old not in self.arrays:
            return x
        b, (array, index) = self.b, self._place(old)
        b.store(array, index, x)
        self.saves.recalled[x] = b.load(array, index)
        return self.saves.recalled[x]

    def _through_rows(self, old: ir.Value) -> None:
        b, (array, index), size, source = self.b, self._place(old), old.buffer.size, self[old]
        start, self.env[old] = b.op("mul", index, size), b.alloc(old.dtype, size)
        b.map(size, lambda i: b.store(array, b.op("add", start, b.index(array, i)), b.load(source, i)))
        b.map(size, lambda i: b.store(self[old], i, b.load(array, b.op("add", start, b.index(array, i)))))
