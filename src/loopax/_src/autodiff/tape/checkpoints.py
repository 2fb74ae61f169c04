"""Cuts a loop and its reversal into segments, of which at most two are on record at a time.

Note [Checkpoints]. The forward sweep records the first segment, so a loop that ends there pays nothing more.
Past it, the sweep records nothing, and only saves its state now and then: its carries and the arrays that it
changes. Before each later segment is reversed, it is run again from the latest state, on copies of those
arrays, and recorded. The reversed iterations are the same ops in the same order, so they give the same bits.

Lanes record at the same time, because both the reversal and the rerun count their segments down.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.tape import slots
from loopax._src.autodiff.tape.budget import Plan
from loopax._src.autodiff.tape.layout import Layout, Place
from loopax._src.base.dtypes import BOOL, INT32, INT64
from loopax._src.ir.growth import Shelves


class Checkpoints(Layout):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.frozen: set[ir.Value] = set()  # in a rerun, the arrays that it must leave alone

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op.label not in self.plan.segments:
            return super().loop(op)
        loop = _Segmented(self, self.plan.forward[op.label])
        return loop.backward(op) if op.reverse else loop.ragged() if loop.plan.is_ragged else loop.forward()

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if self.is_rerun and (isinstance(op, ir.Check) or not self.frozen.isdisjoint(op.writes)):
            return []
        return super().rewrite(op)


class _Progress(NamedTuple):
    """A segment that has run."""

    length: ir.Value
    again: ir.Value
    carries: list[ir.Value]


class _Segmented:
    """Writes one checkpointed loop, in either direction."""

    def __init__(self, writer: Checkpoints, op: ir.Loop) -> None:
        assert op.label is not None
        self.writer, self.b, self.op, self.place = writer, writer.b, op, writer.place
        self.plan, self.state = writer.plan.segments[op.label], writer.plan.states[op.label]
        self.dtype = INT32 if op.count.dtype == INT32 else INT64
        self.summary = -1 - op.label  # labels the record of how ragged segments fell
        self.capacity = self.place.slots.capacity * self.plan.slots
        first = self.b.op("mul", self.place.slots.index, self.plan.slots)
        self.slots = slots.Slots(self.b, self.plan, self._saved("marks", self.dtype), first)

    def _saved(self, key: object, dtype: ir.Type, size: int = 1) -> ir.Value:
        assert not isinstance(dtype, ir.Buffer)
        return self.writer.array((self.op.label, "slots", key), dtype, self.capacity * size)

    def _place(self, is_first: ir.Value, j: ir.Value, is_recorded: ir.Value) -> Place:
        """Iteration j of a segment. Later segments share a place, and unrecorded iterations its start."""
        b, place, length = self.b, self.place, self.plan.length
        j = b.op("select", b.op("or", is_first, is_recorded), b.convert(j, INT32), 0)
        records, saved = place.records.or_spare(b, is_first), place.slots.or_spare(b, is_first)
        saved = saved if self.plan.is_ragged else saved.split(b, j, length)
        return place._replace(records=records.split(b, j, length), slots=saved, is_recorded=is_recorded)

    # Saved states

    def _shelves(self, array: ir.Value) -> Shelves:
        return self.writer.shelves((self.op.label, array), array, self.capacity)

    def _copy(self, array: ir.Value, slot: ir.Value, size: ir.Value, is_saving: bool) -> None:
        b, writer = self.b, self.writer
        if array.buffer.is_unbounded:
            saved, start = self._shelves(array).pool, self._shelves(array).start(slot)
        else:
            saved = self._saved(array, array.dtype, array.buffer.size)
            start = b.op("mul", b.index(saved, slot), array.buffer.size)

        def move(i: ir.Value) -> None:
            place = b.op("add", start, b.index(saved, i))
            if is_saving:
                b.store(saved, place, writer.load(array, i))
            else:
                writer.store(array, i, b.load(saved, place))

        # A map of any length takes several bodies and a fork, which are slow to compile.
        (b.repeat if array.buffer.is_unbounded else b.map)(size, move)

    def _save(self, slot: ir.Value, segment: ir.Value, values: Sequence[ir.Value]) -> None:
        b, writer = self.b, self.writer
        self.slots.mark(slot, segment)
        for k, x in enumerate([*values, *writer.values(self.state.scalars)]):
            b.store(self._saved(k, x.dtype), slot, x)
        for array in self.state.arrays:
            size = writer.size(array)
            if array.buffer.is_unbounded:
                self._shelves(array).fit(slot, size, keeps=False)
            self._copy(array, slot, size, is_saving=True)

    def _restore(self, slot: ir.Value) -> list[ir.Value]:
        """Binds the state, and returns the start of the segment and the carries."""
        b, writer, scalars = self.b, self.writer, self.state.scalars
        dtypes = [self.dtype, *(x.dtype for x in (*self.op.inits, *scalars))]
        values = [b.load(self._saved(k, dtype), slot) for k, dtype in enumerate(dtypes)]
        writer.bind(scalars, values[1 + len(self.op.inits) :])
        for array in self.state.arrays:
            used = self._shelves(array).size(slot) if array.buffer.is_unbounded else None
            writer.env[array] = b.local(dataclasses.replace(array.buffer, kind="local"), used=used)
            writer.stacks.pop(array, None)
            self._copy(array, slot, used or b.size(array), is_saving=False)
        return values[: 1 + len(self.op.inits)]

    def _pass_boundary(self, segment: ir.Value, start: ir.Value, carries: Sequence[ir.Value]) -> None:
        """What the forward sweep does before each segment but the first."""
        b = self.b
        for alarm in self.place.alarms:
            b.store(alarm, 0, ir.TRUE)

        def save() -> None:
            b.if_(b.op("eq", segment, 1), self.slots.clear, list)
            is_due, slot = self.slots.online(segment)
            b.if_(is_due, lambda: self._save(slot, segment, [start, *carries]), list)

        b.if_(self.place.is_recorded, save, list)

    # Running forwards

    def forward(self) -> list[ir.Value]:
        """It stays one loop, so what is alike in all lanes is still known to be."""
        b, writer, op = self.b, self.writer, self.op

        def step(counter: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            i = b.convert(counter, self.dtype)
            segment, j = b.op("floordiv", i, self.plan.length), b.op("mod", i, self.plan.length)
            is_first = b.op("lt", i, self.plan.length)
            is_boundary = b.op("and", b.op("eq", j, 0), b.op("not", is_first))
            b.if_(is_boundary, lambda: self._pass_boundary(segment, i, carries), list)
            with writer.at(self._place(is_first, j, b.op("and", self.place.is_recorded, is_first)), op):
                return writer.block(op.body, counter, *carries)

        count, go, *inits = writer.values(op.operands)
        return b.loop(count, go, inits, step, bound=op.bound, origin=op.origin)

    def ragged(self) -> list[ir.Value]:
        b, writer, op = self.b, self.writer, self.op
        count, zero = b.convert(writer[op.count], self.dtype), ir.Const(self.dtype, 0)

        def step(segment: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            _, head, start, *carries = values
            is_first = b.op("eq", segment, 0)
            b.if_(is_first, list, lambda: self._pass_boundary(segment, start, carries))
            done = self._segment(
                is_first, b.op("and", self.place.is_recorded, is_first), start, count, carries
            )
            end, head = b.op("add", start, done.length), b.op("select", is_first, done.length, head)
            again = b.op("and", done.again, b.op("lt", end, count))
            return [again, b.op("add", segment, 1), head, end, *done.carries]

        segments, head, _, *results = b.loop(count, writer[op.go], [zero] * 3 + writer.values(op.inits), step)
        writer.push(self.summary, [segments, head])
        return results

    def _segment(
        self,
        is_first: ir.Value,
        is_recorded: ir.Value,
        start: ir.Value,
        count: ir.Value,
        inits: list[ir.Value],
    ) -> _Progress:
        b, writer, op = self.b, self.writer, self.op
        alarms = (b.alloc(BOOL, 1, zeroed=True),) if self.plan.is_ragged else ()
        longest = b.op("min", b.op("sub", count, start), self.plan.length)

        def step(j: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            place = self._place(is_first, j, is_recorded)
            with writer.at(place._replace(alarms=place.alarms + alarms), op):
                i = b.convert(b.op("add", j, start), op.counter.dtype)
                again, *carries = writer.block(op.body, i, *values[2:])
            goes_on = b.op("and", again, b.op("not", b.load(alarms[0], 0))) if alarms else ir.TRUE
            return [goes_on, b.op("add", j, 1), again, *carries]

        inits = [ir.Const(self.dtype, 0), ir.TRUE, *inits]
        length, again, *carries = b.loop(
            longest, ir.TRUE, inits, step, bound=self.plan.length, origin=op.origin
        )
        return _Progress(length, again, carries)

    # Running backwards

    def backward(self, op: ir.Loop) -> list[ir.Value]:
        b, writer, length = self.b, self.writer, self.plan.length
        count, zero = b.convert(writer[op.count], self.dtype), ir.Const(self.dtype, 0)
        if self.plan.is_ragged:
            segments, head = writer.pop(self.summary, [self.dtype] * 2)
        else:
            segments = b.op("add", b.op("floordiv", b.op("sub", b.op("max", count, 0), 1), length), 1)

        def reverse_segment(segment: ir.Value, cts: list[ir.Value]) -> list[ir.Value]:
            is_first = b.op("eq", segment, 0)
            if self.plan.is_ragged:
                start, trips = b.if_(is_first, lambda: [zero, head], lambda: self._rerun(segment, count))
            else:
                b.if_(is_first, list, lambda: self._rerun(segment, count)[:0])
                start = b.op("mul", segment, length)
                trips = b.op("min", b.op("sub", count, start), length)

            def step(j: ir.Value, cts: list[ir.Value]) -> list[ir.Value]:
                with writer.at(self._place(is_first, j, ir.TRUE), op):
                    return writer.block(op.body, b.convert(b.op("add", j, start), op.counter.dtype), *cts)

            return [ir.TRUE, *b.loop(trips, ir.TRUE, cts, step, bound=length, origin=op.origin, reverse=True)]

        return b.loop(segments, ir.TRUE, writer.values(op.inits), reverse_segment, reverse=True)

    def _rerun(self, wanted: ir.Value, count: ir.Value) -> list[ir.Value]:
        """Records the segment `wanted`. Returns its start and its length."""
        b, writer = self.b, self.writer
        outer = writer.env, writer.stacks, False
        writer.env, writer.stacks, writer.is_rerun = dict(writer.env), dict(writer.stacks), True
        writer.frozen = set(ir.free_values(self.op.body)) - set(self.state.arrays)
        found = self.slots.survey(wanted)
        restored = self._restore(found.latest)

        def step(left: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            due, _, start, *carries = values
            segment, is_last = b.op("sub", wanted, left), b.op("eq", left, 0)
            start = start if self.plan.is_ragged else b.op("mul", segment, self.plan.length)

            def save() -> list[ir.Value]:
                survey, is_new = self.slots.survey(wanted), b.op("ne", segment, found.segment)
                b.if_(is_new, lambda: self._save(survey.free, segment, [start, *carries]), list)
                free = b.op("sub", survey.free_count, b.convert(is_new, INT32))
                return [b.op("add", segment, slots.distance(b, b.op("add", left, 1), free))]

            (due,) = b.if_(b.op("and", b.op("eq", segment, due), b.op("not", is_last)), save, lambda: [due])
            done = self._segment(ir.FALSE, is_last, start, count, carries)
            return [ir.TRUE, due, done.length, b.op("add", start, done.length), *done.carries]

        inits = [found.segment, ir.Const(self.dtype, 0), *restored]
        runs = b.op("add", b.op("sub", wanted, found.segment), 1)
        _, length, end, *_ = b.loop(runs, ir.TRUE, inits, step, reverse=True)
        writer.env, writer.stacks, writer.is_rerun = outer
        return [b.op("sub", end, length), length]
