"""Removes what has no effect on the outputs and the checks."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress

from loopax._src.ir import ops
from loopax._src.ir.core import Apply, Block, Op, Program, Value
from loopax._src.ir.reductions import SEARCHES
from loopax._src.ir.rewrite import Rewriter
from loopax._src.ir.uses import Graph


def prune(program: Program, kept: Iterable[Value] = ()) -> Program:
    """Keeps the checks, the prints, the writes to outputs and to `kept` buffers, and what they need.

    Every loop is taken to end.
    """
    needs = dependences(program.body)
    roots = [contents(param) for param in program.params if param.buffer.kind == "out"]
    roots += (*map(contents, kept), *program.body.find(ops.Check, ops.Print))
    return _Prune(needs.reach(roots)).run(program)


def needed(block: Block) -> Block:
    """`block` with only what its yields need. Its checks go too, so the caller must know that they pass."""
    rewriter = _Prune(dependences(block).reach(block.yields))
    yields = rewriter.block(block)
    return dataclasses.replace(rewriter.b.scope.finish(yields), params=block.params)


def dependences(block: Block) -> Graph:
    """Leads from each op, value and `contents` to those that it needs."""
    needs = Graph()
    _link(needs, block, None)
    return needs


def contents(buffer: Value) -> Hashable:
    return (buffer, "contents")


def _slots(op: ops.Push | ops.Pop) -> list[Hashable]:
    return [(op.label, position) for position in range(len(op.values))]


def _link(needs: Graph, block: Block, parent: Op | None) -> None:
    for op in block.ops:
        if type(op) is Apply:
            needs.link_one(op.result, op)
            needs.link_one(op, parent, *op.args)
            continue
        needs.link([op], [parent])
        needs.link(op.results, [op])
        for region in op.regions:
            _link(needs, region, op)
        match op:
            case ops.If():
                needs.link([op], [op.condition])
                for result, x, y in op.merges:
                    _link_merge(needs, [result], [x, y])
            case ops.Loop():
                needs.link([op], [op.count, op.go, op.again])
                for carry in op.carries:
                    _link_merge(needs, [carry.param, carry.result], [carry.init, carry.next])
            case ops.Map():
                needs.link([op], [op.count])
                search = None
                for kind, init, term, result in op.reductions:
                    search = result if kind in SEARCHES else search
                    needs.link([result], [init, term, search if kind == "pick" else None])
            case ops.Function():
                needs.link([op], op.body.yields)
            case ops.Call():  # a function that is needed keeps all its calls, with all that they pass
                needs.link([op], op.operands)
                needs.link([op.function], [op])
                for merged, source in op.merges:
                    _link_merge(needs, [merged], [source])
            case ops.Push():
                needs.link([op.label], [op])
                for slot, x in zip(_slots(op), op.values, strict=True):
                    needs.link([slot], [x])
            case ops.Pop():
                needs.link([op], [op.label])
                for slot, x in zip(_slots(op), op.values, strict=True):
                    needs.link([x], [slot])
            case _:
                needs.link(map(contents, op.writes), [op])
                needs.link([op], [*op.operands, *map(contents, op.reads)])


def _link_merge(needs: Graph, merged: list[Value], sources: list[Value]) -> None:
    needs.link(merged, sources)
    if merged[0].is_buffer:  # they may be one buffer, so a write to any may be read through any
        aliases = [contents(buffer) for buffer in (*merged, *sources)]
        needs.link(aliases, aliases)


class _Prune(Rewriter):
    def __init__(self, live: set[Hashable]) -> None:
        super().__init__()
        self.live = live

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.live:
            return []
        if not (op.regions or isinstance(op, ops.Push | ops.Pop)):
            return super().rewrite(op)
        op = self._trim(op)
        self.bind(op.results, super().rewrite(op))
        return []

    def _trim(self, op: Op) -> Op:
        """`op` without the results and the taped values that nothing needs."""
        keep = [result in self.live for result in op.results]

        def kept(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(compress(values, keep))

        def trimmed(block: Block) -> Block:
            return dataclasses.replace(block, yields=kept(block.yields))

        match op:
            case ops.If():
                then, other = trimmed(op.then), trimmed(op.other)
                return dataclasses.replace(op, outputs=kept(op.outputs), then=then, other=other)
            case ops.Loop():
                keep = [carry.param in self.live or carry.result in self.live for carry in op.carries]
                params, nexts = kept(op.body.params[1:]), kept(op.body.yields[1:])
                body = Block((op.counter, *params), op.body.ops, (op.again, *nexts))
                return dataclasses.replace(op, inits=kept(op.inits), outputs=kept(op.outputs), body=body)
            case ops.Map():
                kinds, inits, outputs = tuple(compress(op.kinds, keep)), kept(op.inits), kept(op.outputs)
                return dataclasses.replace(
                    op, kinds=kinds, inits=inits, outputs=outputs, body=trimmed(op.body)
                )
            case ops.Push() | ops.Pop():
                keep = [slot in self.live for slot in _slots(op)]
                return dataclasses.replace(op, values=kept(op.values))
        return op
