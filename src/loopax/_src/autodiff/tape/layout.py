"""Gives each recorded iteration a position, for its kept arrays, and its record if there is no stack."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from loopax._src import ir
from loopax._src.autodiff.tape.budget import Plan
from loopax._src.base import limits
from loopax._src.base.dtypes import INT32, INT64, DType
from loopax._src.ir.growth import Shelves


@dataclasses.dataclass(frozen=True)
class Position:
    index: ir.Value
    capacity: int  # which `index` stays below, unless it `grows`
    grows: bool = False

    def split(self, b: ir.Builder, i: ir.Value, count: int) -> Position:
        """The i-th of `count` parts of this position."""
        index = b.op("add", b.op("mul", self.index, count), b.convert(i, INT32))
        return Position(index, self.capacity * count, self.grows)

    def or_spare(self, b: ir.Builder, is_own: ir.Value) -> Position:
        """This position, or else one that all share."""
        return Position(b.op("select", is_own, self.index, self.capacity), self.capacity + 1)


class Place(NamedTuple):
    """Where the ops that are being written stand."""

    root: ir.Scope  # of the program, or of a map's iteration
    records: Position
    slots: Position  # of checkpoints
    is_recorded: ir.Value = ir.TRUE
    is_metered: bool = False  # see Note [Meters] in budget.py

    @staticmethod
    def first(root: ir.Scope) -> Place:
        only = Position(ir.Const(INT32, 0), 1)
        return Place(root, only, only)


class Layout(ir.Rewriter):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.place = plan, Place.first(self.b.scope)
        self.is_rerun = False
        self.positions: dict[ir.Block, Position] = {}  # of the current iterations, by their forward bodies
        self.arrays: dict[object, ir.Value] = {}
        self._shelves: dict[object, Shelves] = {}
        self.stacks: dict[ir.Value, ir.Block | None] = {}  # for each kept array, the body that it belongs to

    @contextmanager
    def at(self, place: Place, loop: ir.Loop | None = None) -> Iterator[None]:
        outer, self.place = self.place, place
        if loop:
            self.positions[self.plan.forward[loop.label].body] = place.records
        yield
        self.place = outer

    def array(self, key: object, dtype: DType, size: int, zeroed: bool = False) -> ir.Value:
        """An array that lasts as long as the tape."""
        if key not in self.arrays:
            with self.b.inside(self.place.root):
                self.arrays[key] = self.b.alloc(dtype, size, zeroed)
        return self.arrays[key]

    def shelves(self, key: object, like: ir.Value, count: int, is_open: bool = False) -> Shelves:
        """The same for so many copies of an unbounded array."""
        if key not in self._shelves:
            with self.b.inside(self.place.root):
                self._shelves[key] = Shelves(self.b, like.buffer, count, is_open)
        return self._shelves[key]

    @property
    def meter(self) -> ir.Value:
        """An array whose one element counts bytes, whether or not they are recorded."""
        return self.array(self.place.root, INT64, 1, zeroed=True)

    def _spend(self, nbytes: ir.Value) -> None:
        self.b.store(self.meter, 0, self.b.op("add", self.b.load(self.meter, 0), nbytes))

    def metered(self, op: ir.Loop, place: Place) -> Place:
        """An iteration of a loop with a meter takes the next position, and its reversal gives that back."""
        b, meter = self.b, self.plan.meters[op.label]
        index = b.load(top := self.array((op.label, "top"), INT32, 1, zeroed=True), 0)
        if op.reverse:
            b.store(top, 0, index := b.op("sub", index, 1))
        else:
            b.store(top, 0, b.op("add", index, b.convert(place.is_recorded, INT32)))
            self._spend(ir.Const(INT64, meter.each))
        return place._replace(records=Position(index, meter.capacity, meter.grows), is_metered=True)

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if self.plan.is_left(op):
            return super().loop(op)
        has_records, is_turned = self.plan.has_records(op), op.reverse and op.label in self.plan.sweeps
        if not (has_records or is_turned):
            return super().loop(dataclasses.replace(op, label=None))
        b, place, most = self.b, self.place, self.plan.forward.get(op.label, op).most or 1

        def step(i: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            i = b.op("sub", most - 1, i) if is_turned else i
            if not has_records:
                return self.block(op.body, i, *carries)
            if op.label in self.plan.meters:
                inner = self.metered(op, place)
            else:
                inner = place._replace(
                    records=place.records.split(b, i, most), slots=place.slots.split(b, i, most)
                )
            with self.at(inner, op):
                return self.block(op.body, i, *carries)

        fields = ir.fields_of(dataclasses.replace(op, label=None, reverse=op.reverse and not is_turned))
        return b.loop(self[op.count], self[op.go], self.values(op.inits), step, **fields)

    def map(self, op: ir.Map) -> list[ir.Value]:
        b = self.b

        def body(i: ir.Value) -> list[ir.Value]:
            with self.at(Place.first(b.scope)):
                return self.block(op.body, i)

        count, inits = self[op.count], self.values(op.inits)
        # One that runs once was a map only to be run again.
        if op.most == 1 and set(op.kinds) <= {"add"} and not self.plan.budget.is_outer_only:
            return b.if_(
                b.op("lt", 0, count),
                lambda: [
                    b.op("add", *pair) for pair in zip(inits, body(ir.Const(count.dtype, 0)), strict=True)
                ],
                lambda: inits,
            )
        return b.map(count, body, list(zip(op.kinds, inits, strict=True)), **ir.fields_of(op))

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b = self.b
        match op:
            case _ if self.plan.is_left(op):
                return super().rewrite(op)
            case ir.Push():
                self.push(op.label, self.values(op.values))
            case ir.Pop():
                return self.pop(op.label, [x.dtype for x in op.values])
            case ir.Alloc() if op.buffer in self.plan.kept:
                return [self._keep(op)]
            case ir.Grow() if op.buffer in self.stacks:
                self._fit(op.buffer, self[op.used], keeps=True)
            case ir.Size():
                return [self.size(op.buffer)]
            case ir.Load():
                return [self.load(op.buffer, self[op.index])]
            case ir.Store():
                self.store(op.buffer, self[op.index], self[op.value], op.combine)
            case ir.Copy() if op.target in self.stacks or op.source in self.stacks:
                ir.expand.copy_as_map(b, op.target, op.source, op.start, self.load, self.store)
            case ir.Product():
                views = (op.target, op.left, op.right)
                target, left, right = (
                    x.rename(self.__getitem__)._replace(offset=self._index(x.buffer, self[x.offset]))
                    for x in views
                )
                b.product(target, left, right, op.adds)
            case ir.Map() if self.place.is_recorded != ir.TRUE and self._only_saves(op):
                b.if_(self.place.is_recorded, lambda: self.map(op), list)
            case _:
                return super().rewrite(op)
        return []

    def _only_saves(self, op: ir.Map) -> bool:
        written = {x for inner in op.inner() for x in inner.writes}
        return not op.kinds and not op.body.has(ir.Check) and written <= self.plan.saved

    # Records

    def push(self, label: int, values: Sequence[ir.Value]) -> None:
        b, index, capacity = self.b, self.place.records.index, self.place.records.capacity

        def record() -> None:
            if self.plan.is_stacked(label):
                most = capacity if not self.place.is_metered else max(capacity // len(self.plan.meters), 1)
                b.emit(
                    ir.Push(
                        label, tuple(values), most, self.is_rerun, self.place.is_metered, location=b.location
                    )
                )
                return
            for k, x in enumerate(values):
                b.store(self.array((label, k), x.dtype, capacity), index, x)

        b.if_(self.place.is_recorded, record, list)

    def pop(self, label: int, dtypes: Sequence[DType]) -> Sequence[ir.Value]:
        b, index, capacity = self.b, self.place.records.index, self.place.records.capacity
        if self.plan.is_stacked(label):
            return b.emit(ir.Pop(label, tuple(map(ir.Value, dtypes)), location=b.location))
        return [b.load(self.array((label, k), dtype, capacity), index) for k, dtype in enumerate(dtypes)]

    # Kept arrays

    def _keep(self, op: ir.Alloc) -> ir.Value:
        buffer, nesting = op.buffer, self.plan.nesting
        loops = (x.body for x in nesting.repeats(buffer, nesting.root(buffer)) if self.plan.is_forward(x))
        self.stacks[buffer] = next(loops, None)
        b, records, size = self.b, self.place.records, buffer.buffer.size
        end = b.op("add", self._position(buffer), 1)
        if buffer.buffer.is_unbounded and op.used is not None:
            shelves = self.shelves(buffer, buffer, records.capacity, is_open=records.grows)
            if records.grows:
                shelves.extend(end)
            self._fit(buffer, self[op.used], keeps=False)
            return shelves.pool
        if records.grows and buffer not in self.arrays:
            with b.inside(self.place.root):
                type_ = ir.Buffer(buffer.dtype, max(limits.MOST_ELEMENTS, 8 * size), "local", size)
                self.arrays[buffer] = b.local(type_, used=ir.Const(INT32, 0))
        self.env[buffer] = self.array(buffer, buffer.dtype, records.capacity * size)
        if records.grows:
            b.grow(self[buffer], b.op("mul", b.convert(end, INT64), size))
        if op.zeroed:
            self.b.map(buffer.buffer.size, lambda i: self.store(buffer, i, ir.Const(buffer.dtype, 0)))
        return self[buffer]

    def _fit(self, old: ir.Value, used: ir.Value, keeps: bool) -> None:
        b, shelves, position = self.b, self._shelves[old], self._position(old)
        if self.place.records.grows:
            more = b.convert(used, INT64)
            more = b.op("sub", more, b.convert(shelves.size(position), INT64)) if keeps else more
            self._spend(b.op("mul", b.op("max", more, 0), old.dtype.itemsize))
        shelves.fit(position, used, keeps)

    def _position(self, old: ir.Value) -> ir.Value:
        body = self.stacks[old]
        return ir.Const(INT32, 0) if body is None else self.positions[body].index

    def _index(self, old: ir.Value, index: ir.Value) -> ir.Value:
        if old not in self.stacks:
            return index
        b, stack = self.b, self[old]
        if old.buffer.is_unbounded:
            start = self._shelves[old].start(self._position(old))
        else:
            start = b.op("mul", b.index(stack, self._position(old)), old.buffer.size)
        return b.op("add", start, b.index(stack, index))

    def size(self, old: ir.Value) -> ir.Value:
        if old in self.stacks and old.buffer.is_unbounded:
            return self._shelves[old].size(self._position(old))
        return self.b.size(self[old] if old.buffer.is_unbounded else old)

    def load(self, old: ir.Value, index: ir.Value) -> ir.Value:
        return self.b.load(self[old], self._index(old, index))

    def store(self, old: ir.Value, index: ir.Value, x: ir.Value, combine: str | None = None) -> None:
        self.b.store(self[old], self._index(old, index), x, combine)
