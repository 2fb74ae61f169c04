"""Builds blocks, folding constants and reusing equal pure ops as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import Location
from loopax._src.ir.core import FALSE, TRUE, Block, Buffer, Const, Failure, Op, Type, Undef, Value
from loopax._src.ir.fold import simplify
from loopax._src.ir.ops import ELEMENTWISE

Operand = Value | float
"""A Python number takes the dtype of the values beside it."""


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
        return Block(tuple(self.params), tuple(self.ops), tuple(yields))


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

    def emit(
        self,
        kind: str,
        args: Sequence[Value] = (),
        types: Sequence[Type] = (),
        regions: Sequence[Block] = (),
        attr: Any = None,
    ) -> tuple[Value, ...]:
        results = tuple(map(Value, types))
        op = Op(kind, tuple(args), results, tuple(regions), attr, self.location)
        for result in results:
            result.op = op
        self.scope.ops.append(op)
        self.scope.defined.update(results)
        return results

    def find(self, kind: str, args: tuple[Value, ...], dtype: DType) -> Value | None:
        """The result of this pure op, if it has run on every path to here."""
        scope: Scope | None = self.scope
        while scope is not None and (kind, args, dtype) not in scope.known:
            scope = scope.parent
        return scope.known[kind, args, dtype] if scope else None

    def _pure(self, kind: str, args: tuple[Value, ...], dtype: DType, attr: Any = None) -> Value:
        if (result := self.find(kind, args, dtype)) is None:
            self.scope.known[kind, args, dtype] = result = self.emit(kind, args, [dtype], attr=attr)[0]
        return result

    def op(self, kind: str, *operands: Operand, attr: DType | None = None) -> Value:
        """An elementwise op."""
        shared = next(x.dtype for x in operands[kind == "select" :] if isinstance(x, Value))
        args = tuple(x if isinstance(x, Value) else Const(shared, x) for x in operands)
        if kind == "distance":
            shared = dtypes.int_type(shared.itemsize, signed=False)
        dtype = next(d for d in (attr, ELEMENTWISE[kind].result, shared) if d is not None)
        return simplify(self, kind, args, dtype) or self._pure(kind, args, dtype, attr)

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.op("convert", x, attr=dtype)

    def alloc(self, dtype: DType, size: int, zeroed: bool = False) -> Value:
        return self.emit("alloc", types=[Buffer(dtype, size, "local")], attr=zeroed)[0]

    def _index(self, buffer: Value, index: Value | int) -> Value:
        dtype = buffer.buffer.index_type
        return self.convert(index, dtype) if isinstance(index, Value) else Const(dtype, index)

    def load(self, buffer: Value, index: Value | int) -> Value:
        args = (buffer, self._index(buffer, index))
        if buffer.buffer.size == 0:  # no check lets an item get here
            return Undef(buffer.dtype)
        if buffer.buffer.kind == "in":
            return self._pure("load", args, buffer.dtype)
        return self.emit("load", args, [buffer.dtype])[0]

    def store(self, buffer: Value, index: Value | int, x: Value, kind: str = "store") -> None:
        if buffer.buffer.size:
            self.emit(kind, (buffer, self._index(buffer, index), x))

    def accumulate(self, buffer: Value, index: Value | int, x: Value) -> None:
        self.store(buffer, index, x, "accumulate")

    def check(self, ok: Value, failure: Failure, *values: Value) -> None:
        if ok != TRUE:
            self.emit("check", (ok, *values), attr=failure)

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
            regions = [first.finish([x for x, _ in rest]), second.finish([y for _, y in rest])]
            types = [max(x.type, y.type, key=lambda t: getattr(t, "size", 0)) for x, y in rest]
            merged.update(zip(rest, self.emit("if", [c], types, regions), strict=True))
        return [merged[pair] for pair in pairs]

    def loop(
        self,
        count: Value,
        go: Value,
        inits: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
        reverse: bool = False,
        types: Sequence[Type] = (),
    ) -> list[Value]:
        """`body` takes the counter and the carries, and returns whether to go on, then the carries."""
        if go == FALSE or (isinstance(count, Const) and count.value <= 0):
            return list(inits)
        types = types or [init.type for init in inits]
        with self.inside() as scope:
            yields = body(scope.param(count.dtype), [scope.param(type_) for type_ in types])
        return list(self.emit("loop", (count, go, *inits), types, [scope.finish(yields)], reverse))

    def repeat(self, count: int, body: Callable[[Value], object]) -> None:
        """A loop with a fixed count and no carries."""

        def step(i: Value, _: list[Value]) -> list[Value]:
            body(i)
            return [TRUE]

        self.loop(Const(dtypes.index_type(count), count), TRUE, [], step)
