"""The base of passes: copies a program through a builder, op by op."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from loopax._src.ir import ops
from loopax._src.ir.builder import Builder
from loopax._src.ir.core import Apply, Block, Op, Program, Undef, Value


def fields_of(op: ops.Repeat) -> dict[str, Any]:
    """What `Builder.loop` or `Builder.map` needs to make one like `op`."""
    shared = {"bound": op.bound, "origin": op.origin}
    if isinstance(op, ops.Map):
        return {**shared, "width": op.width, "spreading": op.spreading}
    assert isinstance(op, ops.Loop)
    return {**shared, "reverse": op.reverse, "label": op.label, "sorting": op.sorting}


class Rewriter:
    """Subclasses override `rewrite`. Parameters of the program stay the same values unless bound."""

    def __init__(self, b: Builder | None = None, env: dict[Value, Value] | None = None) -> None:
        self.b = b or Builder()
        self.env = {} if env is None else env

    def __getitem__(self, old: Value) -> Value:
        return self.env.get(old, old)

    def values(self, olds: Iterable[Value]) -> list[Value]:
        find = self.env.get
        return [find(old, old) for old in olds]

    def bind(self, olds: Iterable[Value], news: Iterable[Value]) -> None:
        self.env.update(zip(olds, news, strict=False))

    def run(self, program: Program) -> Program:
        self.block(program.body)
        params = tuple(self.values(program.params))
        return dataclasses.replace(program, params=params, body=self.b.scope.finish())

    def block(self, block: Block, *params: Value) -> list[Value]:
        """Rewrites `block` into the current scope, with `params` for its own. Returns what it yields."""
        self.bind(block.params, params)
        for op in block.ops:
            self.b.location = op.location
            if len(news := self.rewrite(op)) == 1 and type(op) is Apply:  # most are, so this saves a fifth
                self.env[op.result] = news[0]
            elif news:
                self.bind(op.results, news)
        return self.values(block.yields)

    def rewrite(self, op: Op) -> Sequence[Value]:
        """Emits what replaces `op`, and returns what replaces its results."""
        b = self.b
        if type(op) is Apply:
            return [b.apply(op, self.values(op.args))]
        match op:
            case ops.Load() | ops.Store():
                return self.access(op, self[op.buffer], self[op.index])
            case ops.Check():
                b.check(self[op.ok], op.failure, *self.values(op.values))
            case ops.If():
                return b.if_(self[op.condition], lambda: self.block(op.then), lambda: self.block(op.other))
            case ops.Loop():
                return self.loop(op)
            case ops.Map():
                return self.map(op)
            case ops.Alloc():
                return [b.local(op.buffer.buffer, op.zeroed, *self.values(op.operands))]
            case ops.Grow():
                b.grow(self[op.buffer], self[op.used])
            case ops.Export():
                return b.emit(
                    ops.Export(self[op.buffer], self[op.count], Value(op.result.type), location=op.location)
                )
            case ops.Size():
                return [b.size(self[op.buffer])]
            case ops.Copy():
                b.copy(self[op.target], self[op.source], op.start)
            case ops.Product():
                b.emit(op.rename(self.__getitem__))
            case ops.Transfer():
                local, buffer, start = self.values(op.operands)
                b.emit(dataclasses.replace(op, local=local, buffer=buffer, start=start))
            case ops.Push() | ops.Print():
                b.emit(dataclasses.replace(op, values=tuple(self.values(op.values))))
            case ops.Pop():
                return b.emit(dataclasses.replace(op, values=tuple(Value(x.type) for x in op.values)))
            case ops.Function():
                name = self.env[op.name] = Value(op.name.type)
                with b.inside() as scope:
                    yields = self.block(op.body, *(scope.param(x.type) for x in op.body.params))
                return b.emit(dataclasses.replace(op, name=name, body=scope.finish(yields)))
            case ops.Call():
                return b.call(self[op.name], self.values(op.args), [x.type for x in op.outputs])
            case ops.Custom():
                with b.inside() as scope:
                    self.block(op.body)
                inputs, outputs = tuple(self.values(op.inputs)), tuple(self.values(op.outputs))
                b.emit(dataclasses.replace(op, inputs=inputs, outputs=outputs, body=scope.finish()))
            case _:
                raise NotImplementedError(type(op).__name__)
        return []

    def access(self, op: ops.Access, buffer: Value, index: Value) -> list[Value]:
        """The load or the store, of another element."""
        if isinstance(op, ops.Load):
            return [self.b.load(buffer, index)]
        self.b.store(buffer, index, self[op.value], op.combine)
        return []

    def loop(self, op: ops.Loop) -> list[Value]:
        """The loop, without the carries that never change."""
        changing = []
        for carry in op.carries:
            if carry.next in (carry.param, carry.init) or isinstance(carry.next, Undef):
                self.bind([carry.param, carry.result], [self[carry.init]] * 2)
            else:
                changing.append(carry)

        def step(i: Value, params: list[Value]) -> list[Value]:
            self.bind((carry.param for carry in changing), params)
            return [self.block(op.body, i)[0], *(self[carry.next] for carry in changing)]

        inits, types = [self[carry.init] for carry in changing], [carry.param.type for carry in changing]
        results = self.b.loop(self[op.count], self[op.go], inits, step, types, **fields_of(op))
        self.bind((carry.result for carry in changing), results)
        return self.values(op.results)

    def map(self, op: ops.Map) -> list[Value]:
        reductions = list(zip(op.kinds, self.values(op.inits), strict=True))
        return self.b.map(self[op.count], lambda i: self.block(op.body, i), reductions, **fields_of(op))


def splice(b: Builder, program: Program, args: Sequence[Value]) -> None:
    """Inlines the body of `program`, with `args` for its parameters and then its indices."""
    location = b.location
    Rewriter(b, dict(zip((*program.params, *program.indices), args, strict=False))).block(program.body)
    b.location = location
