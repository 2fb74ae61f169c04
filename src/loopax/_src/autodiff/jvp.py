"""Forward mode: each value that depends on a chosen input gains a tangent, and each such buffer a twin."""

import dataclasses
from collections.abc import Collection, Hashable, Sequence

from loopax._src import ir
from loopax._src.autodiff import custom, flow, rules
from loopax._src.base import dtypes
from loopax._src.ir.splice import splice


def jvp(
    program: ir.Program, inputs: Collection[ir.Value], prepare: custom.Prepare
) -> tuple[ir.Program, dict[ir.Value, ir.Value]]:
    """The program with further parameters, and for each parameter that has one, its tangent."""
    active = flow.dependents(program, inputs, _tangent_sources)
    twins = {param: ir.Value(param.type) for param in program.params if param in active}
    derived = _Jvp(active, twins, prepare).run(program)
    return dataclasses.replace(derived, params=(*program.params, *twins.values())), twins


def _tangent_sources(op: ir.Op) -> Sequence[ir.Value]:
    if op.kind in ir.ELEMENTWISE and dtypes.is_float(op.results[0].dtype):
        return rules.differentiable_args(op)
    return op.args[:1] if op.kind == "load" else ()


class _Jvp(ir.Rewriter):
    def __init__(
        self, active: set[Hashable], twins: dict[ir.Value, ir.Value], prepare: custom.Prepare
    ) -> None:
        super().__init__()
        self.active, self.prepare = active, prepare
        self.tangents: dict[ir.Value, ir.Value | None] = dict(twins)

    def tangent(self, old: ir.Value) -> ir.Value:
        return old if isinstance(old, ir.Undef) else self.tangents.get(old) or ir.Const(old.dtype, 0)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b = self.b
        if op.kind == "custom":
            return self._custom(op)
        if op.kind in ("if", "loop") and any(result in self.active for result in op.results):
            return self._control(op)
        results = super().rewrite(op)
        if op.kind in ir.WRITES and op.args[0] in self.active:
            if op.kind == "store" or op.args[2] in self.active:
                b.store(self.tangent(op.args[0]), self[op.args[1]], self.tangent(op.args[2]), op.kind)
        elif op.results and (old := op.results[0]) in self.active:
            if op.kind == "alloc":
                self.tangents[old] = b.alloc(old.dtype, old.buffer.size, op.attr)
            elif op.kind == "load":
                self.tangents[old] = b.load(self.tangent(op.args[0]), self[op.args[1]])
            else:
                tangents = [self.tangents.get(arg) for arg in op.args]
                self.tangents[old] = rules.tangent(b, op, results[0], self.values(op.args), tangents)
        return results

    def _custom(self, op: ir.Op) -> Sequence[ir.Value]:
        if op.attr.jvp is None:
            raise custom.only_reverse(op)
        plain = ir.Rewriter()
        plain.b, plain.env = self.b, self.env
        plain.rewrite(op)
        inputs = custom.inputs(op)
        if moving := tuple(k for k, buffer in enumerate(inputs) if buffer in self.active):
            tangents = map(self.tangent, (*(inputs[k] for k in moving), *custom.outputs(op)))
            splice(self.b, self.prepare(op.attr.jvp(moving)), [*self.values(inputs), *tangents])
        return []

    def _control(self, op: ir.Op) -> Sequence[ir.Value]:
        count = len(op.results)
        moving = [position for position, result in enumerate(op.results) if result in self.active]

        def with_tangents(olds: Sequence[ir.Value]) -> list[ir.Value]:
            """The last `count` of `olds` are the ones that meet."""
            return [*self.values(olds), *(self.tangent(olds[position - count]) for position in moving)]

        def receive(olds: Sequence[ir.Value], news: Sequence[ir.Value]) -> None:
            self.bind(olds, news)
            self.tangents.update(
                zip((olds[position - count] for position in moving), news[len(olds) :], strict=True)
            )

        def region(block: ir.Block) -> list[ir.Value]:
            self.block(block)
            return with_tangents(block.yields)

        def step(i: ir.Value, params: list[ir.Value]) -> list[ir.Value]:
            receive(op.regions[0].params, [i, *params])
            return region(op.regions[0])

        if op.kind == "if":
            results = self.b.if_(
                self[op.args[0]], lambda: region(op.regions[0]), lambda: region(op.regions[1])
            )
        else:
            trips, go, *inits = with_tangents(op.args)
            results = self.b.loop(trips, go, inits, step)
        receive(op.results, results)
        return results[:count]
