"""Locals whose size only the running kernel knows.

Note [Unbounded locals]. Such a buffer has as many elements as its `Alloc` and its `Grow`s have asked for. Its
static `size` is only the most that its indices can reach, so no pass may touch an element for that reason
alone. On the CPU its memory comes from the worker's arena, and running out of that ends the run. It never
lies across lanes. A GPU has no arena, so there it becomes an ordinary local of its `capacity`, with checks.

Static locals are multiplied by multiplying their size, as for a pool or for checkpoints. `Shelves` does that
for unbounded ones.
"""

from collections.abc import Sequence

from loopax._src.base import dtypes, limits
from loopax._src.base.dtypes import INT32, INT64
from loopax._src.ir import ops
from loopax._src.ir.builder import Builder
from loopax._src.ir.core import Block, Buffer, Const, Op, Program, Value
from loopax._src.ir.rewrite import Rewriter

_NONE = Const(INT32, 0)
_LEAST_CAPACITY = 2**12
_ROUNDING = 16  # elements, so that shelves start on whole vectors
_SHARED_CAPACITY = 2**24  # on a GPU, shelves do not all fill up at once


def is_used_in(block: Block) -> bool:
    return any(op.buffer.buffer.is_unbounded for op in block.find(ops.Alloc))


class Shelves:
    """Numbered arrays of any size, in one unbounded `pool`.

    One that outgrows its place takes at least twice as much at the end, so at most half of the pool is waste.
    """

    def __init__(self, b: Builder, like: Buffer, count: int, is_open: bool = False) -> None:
        """There are `count` shelves. If it `is_open`, there are none until `extend`, and so many on a GPU."""
        each = like.capacity or like.size
        self.b, self.dtype = b, like.index_type
        size = max(like.size, limits.MOST_ELEMENTS) if self.dtype == INT32 else limits.MAX_LOCAL_BYTES
        capacity = min(each * count, max(2 * each, _SHARED_CAPACITY), size)
        self.pool = b.local(Buffer(like.dtype, size, "local", max(capacity, _LEAST_CAPACITY)), used=_NONE)
        self._top, self._count = b.alloc(self.dtype, 1, zeroed=True), b.alloc(INT32, 1, zeroed=True)
        table = Buffer(self.dtype, limits.MOST_ELEMENTS, "local", max(count, _LEAST_CAPACITY))
        self._tables = self._starts, self._rooms, self._sizes = [
            b.local(table, used=_NONE) if is_open else b.alloc(self.dtype, count, zeroed=True)
            for _ in range(3)
        ]

    def extend(self, count: Value) -> None:
        """Adds empty shelves, if there are fewer than `count`."""
        b, old = self.b, self.b.load(self._count, 0)

        def clear(k: Value) -> None:
            for table in self._tables:
                b.store(table, b.op("add", old, k), Const(self.dtype, 0))

        def add() -> None:
            for table in self._tables:
                b.grow(table, count)
            b.repeat(b.op("sub", count, old), clear)
            b.store(self._count, 0, count)

        b.if_(b.op("lt", old, count), add, list)

    def swap(self, one: Value, other: Value) -> None:
        """Exchanges the numbers of two arrays, which stay where they are."""
        for table in self._tables:
            x, y = self.b.load(table, one), self.b.load(table, other)
            self.b.store(table, one, y)
            self.b.store(table, other, x)

    def start(self, slot: Value) -> Value:
        """Where this array lies in the pool, until it is next fitted."""
        return self.b.load(self._starts, slot)

    def size(self, slot: Value) -> Value:
        return self.b.load(self._sizes, slot)

    def fit(self, slot: Value, used: Value, keeps: bool) -> None:
        """Makes it a new array of `used` elements, or if it `keeps` what it has, grows it."""
        b, wanted = self.b, self.b.convert(used, INT64)
        room = b.convert(b.load(self._rooms, slot), INT64)

        def move() -> None:
            old, top = self.start(slot), b.load(self._top, 0)
            is_last = b.op("eq", b.op("add", old, b.convert(room, self.dtype)), top)
            start = b.op("select", is_last, old, top)
            needed = b.op("and", b.op("add", wanted, _ROUNDING - 1), -_ROUNDING)
            larger = b.op("max", needed, b.op("mul", room, 2))
            b.grow(self.pool, end := b.op("add", b.convert(start, INT64), larger))

            def copy(i: Value) -> None:
                b.store(self.pool, b.op("add", start, i), b.load(self.pool, b.op("add", old, i)))

            if keeps:
                b.repeat(b.op("select", is_last, 0, self.size(slot)), copy)
            b.store(self._top, 0, b.convert(end, self.dtype))
            b.store(self._starts, slot, start)
            b.store(self._rooms, slot, b.convert(larger, self.dtype))

        b.if_(b.op("lt", room, wanted), move, list)
        size = b.convert(used, self.dtype)
        b.store(self._sizes, slot, b.op("max", size, self.size(slot)) if keeps else size)


def count_sizes(program: Program) -> Program:
    """Replaces each `Size` by a count that is kept beside its buffer."""
    asked = {op.buffer for op in program.body.find(ops.Size)}
    return _Count(asked).run(program) if asked else program


class _Count(Rewriter):
    def __init__(self, asked: set[Value]) -> None:
        super().__init__()
        self.asked = asked
        self.counts: dict[Value, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        b = self.b
        if isinstance(op, ops.Size):
            return [b.load(self.counts[op.buffer], 0)]
        if isinstance(op, ops.Alloc | ops.Grow) and op.buffer in self.asked and op.used is not None:
            used = b.index(op.buffer, self[op.used])
            if isinstance(op, ops.Alloc):
                self.counts[op.buffer] = b.alloc(used.dtype, 1)
            else:
                used = b.op("max", used, b.load(self.counts[op.buffer], 0))
            b.store(self.counts[op.buffer], 0, used)
        return super().rewrite(op)


def too_long(bound: int) -> ops.Failure:
    """Of a check that its one value, which is a length, is at most `bound`."""
    return ops.Failure("MemoryError", ("an array of ", f" elements passes the limit of {bound:,}"))


def too_deep(where: str = "") -> ops.Failure:
    """Of a check that its one value, which counts the calls under way, is below the limit."""
    return ops.Failure("RecursionError", ("", f" calls are under way, which is the limit{where}"))


def with_capacities(program: Program) -> Program:
    """The program for a GPU, with no unbounded locals."""
    types = [op.buffer.buffer for op in program.body.find(ops.Alloc) if op.buffer.buffer.is_unbounded]
    return _Bound(types).run(program) if types else program


class _Bound(Rewriter):
    """It also tightens the checks of lengths, as a map needs a modest bound to get a GPU's threads."""

    def __init__(self, types: Sequence[Buffer]) -> None:
        super().__init__()
        self.loose = {too_long(x.size) for x in types}
        # Stacks of calls have less, and shelves more, than an array has.
        self.most = min((n for x in types if (n := x.capacity or 0) >= limits.GPU_CAPACITY), default=0)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, ops.Check) and op.failure in self.loose and self.most:
            self._check(self[op.values[0]], self.most)
            return []
        if isinstance(op, ops.Check) and op.failure == too_deep():
            depth, where = self[op.values[0]], " on a GPU; use loopax.on_cpu"
            self.b.check(self.b.op("lt", depth, limits.GPU_CALLS), too_deep(where), depth)
            return []
        if isinstance(op, ops.Export):  # its local has failed its check
            return [Const(INT64, 0)]
        if not isinstance(op, ops.Alloc | ops.Grow) or (capacity := op.buffer.buffer.capacity) is None:
            return super().rewrite(op)
        assert op.used is not None
        self._check(self[op.used], capacity)
        return [self.b.alloc(op.buffer.dtype, capacity)] if isinstance(op, ops.Alloc) else []

    def _check(self, count: Value, capacity: int) -> None:
        text = (
            "",
            f" elements pass the {capacity:,} that a GPU holds for an array or a list; "
            "bound the length, as in np.zeros(min(n, 50_000_000)), or use loopax.on_cpu",
        )
        fits = self.b.op("le", count, min(capacity, dtypes.bounds(count.dtype)[1]))
        self.b.check(fits, ops.Failure("MemoryError", text), count)
