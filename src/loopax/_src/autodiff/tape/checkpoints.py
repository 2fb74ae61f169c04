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

_ALARM = 2**50  # bytes, which end every segment that counts them


class Checkpoints(Layout):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.frozen: set[ir.Value] = set()  # in a rerun, the arrays that it must leave alone

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op.label not in self.plan.segments:
            return super().loop(op)
        loop = _Segmented(self, self.plan.forward[op.label])
        return loop.backward(op) if op.reverse else loop.metered() if loop.meter else loop.forward()

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if self.is_rerun and (isinstance(op, ir.Check) or not self.frozen.isdisjoint(op.writes)):
            return []
        return super().rewrite(op)


class _Progress(NamedTuple):
    """A segment that has run."""

    length: ir.Value
    carries: list[ir.Value]


class _Segmented:
    """Writes one checkpointed loop, in either direction."""

    def __init__(self, writer: Checkpoints, op: ir.Loop) -> None:
        assert op.label is not None
        self.writer, self.b, self.op, self.place = writer, writer.b, op, writer.place
        self.plan, self.state = writer.plan.segments[op.label], writer.plan.states[op.label]
        self.dtype = INT32 if op.count.dtype == INT32 else INT64
        self.meter = writer.plan.meters.get(op.label)
        self.summary = -1 - op.label  # labels the record of whether a loop with a meter was cut
        self.capacity = self.place.slots.capacity * self.plan.slots
        first = self.b.op("mul", self.place.slots.index, self.plan.slots)
        self.slots = slots.Slots(self.b, self.plan, self._saved("marks", self.dtype), first)

    def _saved(self, key: object, dtype: ir.Type, size: int = 1) -> ir.Value:
        assert not isinstance(dtype, ir.Buffer)
        return self.writer.array((self.op.label, "slots", key), dtype, self.capacity * size)

    def _place(self, op: ir.Loop, is_first: ir.Value, j: ir.Value, is_recorded: ir.Value) -> Place:
        """Iteration j of a segment. Later segments share a place, and unrecorded iterations its start."""
        b, length = self.b, self.plan.length
        place = self.place._replace(slots=self.place.slots.or_spare(b, is_first), is_recorded=is_recorded)
        if self.meter:
            return self.writer.metered(op, place)
        j = b.op("select", b.op("or", is_first, is_recorded), b.convert(j, INT32), 0)
        records = place.records.or_spare(b, is_first).split(b, j, length)
        return place._replace(records=records, slots=place.slots.split(b, j, length))

    def _is_full(self, start: ir.Value) -> ir.Value:
        """Whether the segment that began when the meter stood at `start` ends here."""
        b, arrays = self.b, [x for x in self.state.arrays if x.buffer.is_unbounded]
        used = b.op("sub", b.load(self.writer.meter, 0), start)

        def passes_state() -> list[ir.Value]:
            left = used
            for x in arrays:
                left = b.op("sub", left, b.op("mul", b.convert(self.writer.size(x), INT64), x.dtype.itemsize))
            return [b.op("le", 0, left)]

        is_full = b.op("le", self.plan.length, used)
        grows = arrays and self.meter and self.meter.grows
        return b.if_(is_full, passes_state, lambda: [ir.FALSE])[0] if grows else is_full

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

        def save() -> None:
            b.if_(b.op("eq", segment, 1), self.slots.clear, list)
            is_due, slot = self.slots.online(segment)
            b.if_(is_due, lambda: self._save(slot, segment, [start, *carries]), list)

        def save_each() -> None:
            self._save(self.slots.own(segment), segment, [start, *carries])

        b.if_(self.place.is_recorded, save_each if self.plan.has_slot_each else save, list)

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
            with writer.at(self._place(op, is_first, j, b.op("and", self.place.is_recorded, is_first)), op):
                return writer.block(op.body, counter, *carries)

        count, go, *inits = writer.values(op.operands)
        return b.loop(count, go, inits, step, bound=op.bound, origin=op.origin)

    def metered(self) -> list[ir.Value]:
        """The first slot also tells where the first segment ended, and which was the last."""
        b, writer, op, first = self.b, self.writer, self.op, self.slots.first
        start = b.load(writer.meter, 0)

        def step(counter: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            i, (last, *carries) = b.convert(counter, self.dtype), values

            def note() -> None:
                heads = self._saved("head", self.dtype)
                b.if_(b.op("eq", last, 0), lambda: b.store(heads, first, i), list)
                b.store(self._saved("last", self.dtype), first, b.op("add", last, 1))

            def cut() -> list[ir.Value]:
                b.if_(self.place.is_recorded, note, list)
                self._pass_boundary(b.op("add", last, 1), i, carries)
                b.store(writer.meter, 0, start)
                return [b.op("add", last, 1)]

            (segment,) = b.if_(self._is_full(start), cut, lambda: [last])
            is_first = b.op("eq", segment, 0)
            with writer.at(self._place(op, is_first, i, b.op("and", self.place.is_recorded, is_first)), op):
                again, *carries = writer.block(op.body, counter, *carries)
            return [again, segment, *carries]

        count, go, *inits = writer.values(op.operands)
        inits.insert(0, ir.Const(self.dtype, 0))
        last, *results = b.loop(count, go, inits, step, bound=op.bound, origin=op.origin)
        is_cut = b.op("lt", 0, last)
        b.store(writer.meter, 0, b.op("select", is_cut, b.op("add", start, _ALARM), b.load(writer.meter, 0)))
        writer.push(self.summary, [is_cut])
        return results

    def _segment(
        self, is_recorded: ir.Value, start: ir.Value, count: ir.Value, inits: list[ir.Value]
    ) -> _Progress:
        """Runs one that is not the first."""
        b, writer, op, zero = self.b, self.writer, self.op, ir.Const(INT64, 0)
        left, bound = b.op("sub", count, start), op.most if self.meter else self.plan.length
        if self.meter:
            b.store(writer.meter, 0, zero)

        def step(j: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            with writer.at(self._place(op, ir.FALSE, j, is_recorded), op):
                i = b.convert(b.op("add", j, start), op.counter.dtype)
                carries = writer.block(op.body, i, *values[1:])[1:]
            return [b.op("not", self._is_full(zero)) if self.meter else ir.TRUE, b.op("add", j, 1), *carries]

        longest = left if self.meter else b.op("min", left, self.plan.length)
        inits = [ir.Const(self.dtype, 0), *inits]
        length, *carries = b.loop(longest, ir.TRUE, inits, step, bound=bound, origin=op.origin)
        return _Progress(length, carries)

    # Running backwards

    def backward(self, op: ir.Loop) -> list[ir.Value]:
        b, writer, length = self.b, self.writer, self.plan.length
        count, zero = b.convert(writer[op.count], self.dtype), ir.Const(self.dtype, 0)
        if self.meter:
            last, head = b.if_(
                writer.pop(self.summary, [BOOL])[0],
                lambda: [b.load(self._saved(key, self.dtype), self.slots.first) for key in ("last", "head")],
                lambda: [zero, count],
            )
            segments = b.op("add", last, 1)
        else:
            segments = b.op("add", b.op("floordiv", b.op("sub", b.op("max", count, 0), 1), length), 1)

        def reverse_segment(segment: ir.Value, cts: list[ir.Value]) -> list[ir.Value]:
            is_first = b.op("eq", segment, 0)
            if self.meter:
                start, trips = b.if_(is_first, lambda: [zero, head], lambda: self._rerun(segment, count))
            else:
                b.if_(is_first, list, lambda: self._rerun(segment, count)[:0])
                start = b.op("mul", segment, length)
                trips = b.op("min", b.op("sub", count, start), length)

            def step(j: ir.Value, cts: list[ir.Value]) -> list[ir.Value]:
                with writer.at(self._place(op, is_first, j, ir.TRUE), op):
                    return writer.block(op.body, b.convert(b.op("add", j, start), op.counter.dtype), *cts)

            bound = op.most if self.meter else length
            return [ir.TRUE, *b.loop(trips, ir.TRUE, cts, step, bound=bound, origin=op.origin, reverse=True)]

        return b.loop(segments, ir.TRUE, writer.values(op.inits), reverse_segment, reverse=True)

    def _rerun(self, wanted: ir.Value, count: ir.Value) -> list[ir.Value]:
        """Records the segment `wanted`. Returns its start and its length."""
        b, writer = self.b, self.writer
        outer = writer.env, writer.stacks, False
        writer.env, writer.stacks, writer.is_rerun = dict(writer.env), dict(writer.stacks), True
        writer.frozen = set(ir.free_values(self.op.body)) - set(self.state.arrays)
        if self.plan.has_slot_each:
            start, carries = b.op("mul", wanted, self.plan.length), self._restore(self.slots.own(wanted))[1:]
            found = [start, self._segment(ir.TRUE, start, count, carries).length]
        else:
            found = self._rerun_from_latest(wanted, count)
        writer.env, writer.stacks, writer.is_rerun = outer
        return found

    def _rerun_from_latest(self, wanted: ir.Value, count: ir.Value) -> list[ir.Value]:
        b, found = self.b, self.slots.survey(wanted)
        restored = self._restore(found.latest)

        def step(left: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            due, _, start, *carries = values
            segment, is_last = b.op("sub", wanted, left), b.op("eq", left, 0)
            start = start if self.meter else b.op("mul", segment, self.plan.length)

            def save() -> list[ir.Value]:
                survey, is_new = self.slots.survey(wanted), b.op("ne", segment, found.segment)
                b.if_(is_new, lambda: self._save(survey.free, segment, [start, *carries]), list)
                free = b.op("sub", survey.free_count, b.convert(is_new, INT32))
                return [b.op("add", segment, slots.distance(b, b.op("add", left, 1), free))]

            (due,) = b.if_(b.op("and", b.op("eq", segment, due), b.op("not", is_last)), save, lambda: [due])
            done = self._segment(is_last, start, count, carries)
            return [ir.TRUE, due, done.length, b.op("add", start, done.length), *done.carries]

        inits = [found.segment, ir.Const(self.dtype, 0), *restored]
        runs = b.op("add", b.op("sub", wanted, found.segment), 1)
        _, length, end, *_ = b.loop(runs, ir.TRUE, inits, step, reverse=True)
        return [b.op("sub", end, length), length]
