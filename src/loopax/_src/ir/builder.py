"""Builds blocks, folding constants and reusing equal pure ops as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from loopax._src.base import dtypes, limits
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import Location
from loopax._src.ir import ops
from loopax._src.ir.core import FALSE, TRUE, Apply, Block, Buffer, Const, Op, Type, Undef, Value
from loopax._src.ir.elementwise import CASTS, ELEMENTWISE, TESTING
from loopax._src.ir.fold import simplify

Operand = Value | float
"""A Python number takes the dtype of the values beside it."""


@dataclass(frozen=True, slots=True, eq=False)
class Slot(Op):
    """Keeps a place in a scope for ops that are written later."""

    ops: list[Op]


class Scope:
    """A block that is still being written."""

    def __init__(self, parent: Scope | None) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.params: list[Value] = []
        self.ops: list[Op] = []
        self.defined: set[Value] = set()
        self.known: dict[tuple[Any, ...], Value] = {}

    def param(self, type_: Type) -> Value:
        self.params.append(value := Value(type_))
        self.defined.add(value)
        return value

    def finish(self, yields: Sequence[Value] = ()) -> Block:
        ops = self.ops
        if Slot in map(type, ops):
            ops = [op for item in ops for op in (item.ops if type(item) is Slot else (item,))]
        return Block(tuple(self.params), tuple(ops), tuple(yields))


class Builder:
    def __init__(self) -> None:
        self.scope = Scope(None)
        self.location: Location | None = None

    @contextmanager
    def inside(self, scope: Scope | None = None) -> Iterator[Scope]:
        """Writes to `scope` for a while, or to a new one nested in the current one."""
        outer, location = self.scope, self.location
        self.scope = scope or Scope(outer)
        try:
            yield self.scope
        finally:
            self.scope, self.location = outer, location

    def emit(self, op: Op) -> tuple[Value, ...]:
        """Appends `op` as it is, and makes it the definition of its results."""
        results = op.results
        for result in results:
            result.op = op
        self.scope.ops.append(op)
        self.scope.defined.update(results)
        return results

    def find(self, kind: str, args: tuple[Value, ...], dtype: DType) -> Value | None:
        """The result of this pure op, if it has run on every path to here."""
        key, scope = (kind, args, dtype), self.scope
        while (found := scope.known.get(key)) is None and scope.parent is not None:
            scope = scope.parent
        return found

    # Scalars

    def op(self, kind: str, *operands: Operand, dtype: DType | None = None) -> Value:
        """An elementwise op. Only a cast needs the `dtype` of its result."""
        shared = [x.dtype for x in operands[kind in TESTING :] if isinstance(x, Value)][0]  # noqa: RUF015
        return self._op(
            kind, tuple([x if isinstance(x, Value) else Const(shared, x) for x in operands]), dtype
        )

    def _op(self, kind: str, args: tuple[Value, ...], dtype: DType | None) -> Value:
        """Every pass spends most of its time here."""
        if dtype is None and (dtype := ELEMENTWISE[kind].result) is None:
            dtype = args[kind in TESTING].dtype
            dtype = dtypes.int_type(dtype.itemsize, signed=False) if kind == "distance" else dtype
        result = simplify(self, kind, args, dtype) or self.find(kind, args, dtype)
        if result is None:
            scope, result = self.scope, Value(dtype)
            scope.known[kind, args, dtype], result.op = (
                result,
                Apply(kind, args, result, location=self.location),
            )
            scope.ops.append(result.op)
            scope.defined.add(result)
        return result

    def apply(self, like: Apply, args: Sequence[Value]) -> Value:
        """The same op as `like`, on other arguments."""
        return self._op(like.kind, tuple(args), like.result.dtype if like.kind in CASTS else None)

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self._op("convert", (x,), dtype)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return self.op("bitcast", x, dtype=dtype)

    # Memory

    def alloc(self, dtype: DType, size: int, zeroed: bool = False, used: Value | None = None) -> Value:
        return self.local(Buffer(dtype, size, "local"), zeroed, used)

    def local(self, type_: Buffer, zeroed: bool = False, used: Value | None = None) -> Value:
        if zeroed and type_.is_unbounded:
            return self.zeros(type_, used)
        used = used if type_.size > limits.SMALL else None
        return self.emit(ops.Alloc(Value(type_), zeroed, used, location=self.location))[0]

    def zeros(self, type_: Buffer, used: Value | None) -> Value:
        """A local that is zeroed as far as it is used."""
        buffer = self.local(type_, used is None, used)
        if used is not None:
            self.map(used, lambda i: self.store(buffer, i, Const(type_.dtype, 0)))
        return buffer

    def grow(self, buffer: Value, used: Value) -> None:
        self.emit(ops.Grow(buffer, used, location=self.location))

    def size(self, buffer: Value) -> Value:
        """How many elements it has."""
        if not buffer.buffer.is_unbounded:
            return self.index(buffer, buffer.buffer.size)
        return self.emit(ops.Size(buffer, Value(buffer.buffer.index_type), location=self.location))[0]

    def index(self, buffer: Value, index: Value | int) -> Value:
        """`index`, in the dtype that `buffer` takes."""
        dtype = buffer.buffer.index_type
        return self.convert(index, dtype) if isinstance(index, Value) else Const(dtype, index)

    def load(self, buffer: Value, index: Value | int) -> Value:
        args = (buffer, self.index(buffer, index))
        if buffer.buffer.size == 0:  # no check lets an item get here
            return Undef(buffer.dtype)
        is_pure = buffer.buffer.kind == "in"
        result = self.find("load", args, buffer.dtype) if is_pure else None
        if result is None:
            (result,) = self.emit(ops.Load(*args, Value(buffer.dtype), location=self.location))
            if is_pure:
                self.scope.known["load", args, buffer.dtype] = result
        return result

    def store(self, buffer: Value, index: Value | int, x: Value, combine: str | None = None) -> None:
        if buffer.buffer.size:
            self.emit(ops.Store(buffer, self.index(buffer, index), x, combine, location=self.location))

    def accumulate(self, buffer: Value, index: Value | int, x: Value) -> None:
        self.store(buffer, index, x, "add")

    def copy(self, target: Value, source: Value, start: int = 0) -> None:
        """Fills all of `target`, from `source[start:]`. A small copy is unrolled, to stay in registers."""
        if target.buffer.size > limits.SMALL:
            self.emit(ops.Copy(target, source, start, location=self.location))
        else:
            for i in range(target.buffer.size):
                self.store(target, i, self.convert(self.load(source, start + i), target.dtype))

    def product(self, target: ops.Matrix, left: ops.Matrix, right: ops.Matrix, adds: bool = False) -> None:
        self.emit(ops.Product(target, left, right, adds, location=self.location))

    # Control

    def check(self, ok: Value, failure: ops.Failure, *values: Value) -> None:
        if ok != TRUE:
            shown = tuple(op.args[0] if (op := _widening(x)) else x for x in values)
            self.emit(ops.Check(ok, failure, shown, location=self.location))

    def if_(
        self,
        c: Value,
        then: Callable[[], Sequence[Value] | None],
        other: Callable[[], Sequence[Value] | None],
    ) -> list[Value]:
        if isinstance(c, Const):
            return list((then if c.value else other)() or ())
        with self.inside() as first:
            first_yields = then() or ()
        with self.inside() as second:
            second_yields = other() or ()
        return self.join(c, first, first_yields, second, second_yields)

    def join(
        self, c: Value, first: Scope, xs: Sequence[Value], second: Scope, ys: Sequence[Value]
    ) -> list[Value]:
        """An `if` of two scopes. A choice between values from outside them needs only a `select`."""
        pairs = list(zip(xs, ys, strict=True))
        merged: dict[tuple[Value, Value], Value] = {}
        for x, y in pairs:
            if x in first.defined or y in second.defined:
                continue
            if x == y or isinstance(x, Undef) or isinstance(y, Undef):
                merged[x, y] = y if isinstance(x, Undef) else x
            elif not x.is_buffer:
                merged[x, y] = self.op("select", c, x, y)
        rest = list(dict.fromkeys(pair for pair in pairs if pair not in merged))
        if rest or first.ops or second.ops:
            regions = first.finish([x for x, _ in rest]), second.finish([y for _, y in rest])
            results = tuple(Value(max(x.type, y.type, key=lambda t: getattr(t, "size", 0))) for x, y in rest)
            merged.update(
                zip(rest, self.emit(ops.If(c, *regions, results, location=self.location)), strict=True)
            )
        return [merged[pair] for pair in pairs]

    def loop(
        self,
        count: Value | int,
        go: Value,
        inits: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
        types: Sequence[Type] = (),
        **fields: Any,
    ) -> list[Value]:
        """`body` takes the counter and the carries, and returns whether to go on, then the carries.

        `fields` go to the `Loop`.
        """
        count = _count(count)
        if go == FALSE or (isinstance(count, Const) and count.value <= 0):
            return list(inits)
        with self.inside() as scope:
            counter = scope.param(count.dtype)
            yields = body(counter, [scope.param(type_) for type_ in types or (init.type for init in inits)])
        return self.close_loop(count, go, inits, scope.finish(yields), **fields)

    def close_loop(
        self, count: Value, go: Value, inits: Sequence[Value], body: Block, **fields: Any
    ) -> list[Value]:
        """A loop around a body that is written already."""
        results = tuple(Value(param.type) for param in body.params[1:])
        return list(
            self.emit(ops.Loop(count, tuple(inits), body, results, go, location=self.location, **fields))
        )

    def call(self, name: Value, args: Sequence[Value], types: Sequence[Type]) -> list[Value]:
        return list(self.emit(ops.Call(name, tuple(args), tuple(map(Value, types)), location=self.location)))

    def repeat(self, count: Value | int, body: Callable[[Value], object], **fields: Any) -> None:
        """A loop that runs for its whole count, with no carries."""

        def step(i: Value, _: list[Value]) -> list[Value]:
            body(i)
            return [TRUE]

        self.loop(count, TRUE, [], step, **fields)

    def map(
        self,
        count: Value | int,
        body: Callable[[Value], Sequence[Value] | None],
        reductions: Sequence[tuple[str, Value]] = (),
        **fields: Any,
    ) -> list[Value]:
        """Independent iterations: see Note [Maps]. A reduction is a kind and an init.

        `body` takes the counter, and returns a term for each reduction. `fields` go to the `Map`.
        """
        count, inits = _count(count), tuple(init for _, init in reductions)
        if isinstance(count, Const) and count.value <= 0:
            return list(inits)
        with self.inside() as scope:
            terms = body(scope.param(count.dtype)) or ()
        kinds, results = tuple(kind for kind, _ in reductions), tuple(Value(init.type) for init in inits)
        op = ops.Map(count, inits, scope.finish(terms), results, kinds, location=self.location, **fields)
        return list(self.emit(op))


def _widening(x: Value) -> Apply | None:
    op = x.made_by("convert")
    return op if op and (op.args[0].dtype, x.dtype) == (dtypes.INT32, dtypes.INT64) else None


def _count(count: Value | int) -> Value:
    return count if isinstance(count, Value) else Const(dtypes.index_type(count), count)
