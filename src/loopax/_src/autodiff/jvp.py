"""Forward mode: each value that depends on a chosen input gains a tangent, and each such buffer a twin."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence

from loopax._src import ir
from loopax._src.autodiff import custom, flow, rules
from loopax._src.base import dtypes


def jvp(
    program: ir.Program, inputs: Collection[ir.Value], prepare: custom.Prepare
) -> tuple[ir.Program, dict[ir.Value, ir.Value]]:
    """The program with further parameters, and for each parameter that has one, its tangent."""
    active = flow.dependents(program, inputs, _tangent_sources)
    if (serial := ir.expand.serialize(program, lambda op: _needs_order(op, active))) is not program:
        program, active = serial, flow.dependents(serial, inputs, _tangent_sources)
    twins = {param: ir.Value(param.type) for param in program.params if param in active}
    derived = _Jvp(active, twins, prepare).run(program)
    return dataclasses.replace(derived, params=(*program.params, *twins.values())), twins


def _tangent_sources(op: ir.Apply) -> Sequence[ir.Value]:
    return rules.differentiable_args(op) if dtypes.is_float(op.result.dtype) else ()


def _needs_order(op: ir.Op, active: set[Hashable]) -> bool:
    """Whether `op` is a map whose tangent is no map: that of a running product needs the product so far."""
    if not isinstance(op, ir.Map):
        return False
    updates = (store for store in op.body.find(ir.Store) if store.combine not in (None, "add"))
    return any(r.kind == "mul" and r.result in active for r in op.reductions) or any(
        store.buffer in active for store in updates
    )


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
        if isinstance(op, ir.Custom):
            return self._custom(op)
        if not any(x in self.active for x in (*op.results, *op.writes)):
            return super().rewrite(op)
        if isinstance(op, ir.If | ir.Loop):
            return self._control(op)
        if isinstance(op, ir.Map):
            return self._map(op)
        if isinstance(op, ir.Store):
            return self._store(op)
        b, results = self.b, super().rewrite(op)
        match op:
            case ir.Apply():
                tangents = [self.tangents.get(arg) for arg in op.args]
                self.tangents[op.result] = rules.tangent(b, op, results[0], self.values(op.args), tangents)
            case ir.Alloc():
                self.tangents[op.buffer] = b.alloc(op.buffer.dtype, op.buffer.buffer.size, op.zeroed)
            case ir.Load():
                self.tangents[op.result] = b.load(self.tangent(op.buffer), self[op.index])
            case ir.Copy() if op.source in self.active:
                b.copy(self.tangent(op.target), self.tangent(op.source), op.start)
            case ir.Copy():
                target = self.tangent(op.target)
                b.map(target.buffer.size, lambda i: b.store(target, i, ir.Const(target.dtype, 0)))
            case ir.Product():
                self._product(op)
        return results

    def _store(self, op: ir.Store) -> Sequence[ir.Value]:
        b, buffer, index = self.b, self[op.buffer], self[op.index]
        if op.combine in (None, "add"):
            b.store(buffer, index, self[op.value], op.combine)
            if op.combine is None or op.value in self.active:
                b.store(self.tangent(op.buffer), index, self.tangent(op.value), op.combine)
            return []
        args = [b.load(buffer, index), self[op.value]]
        tangents = [b.load(self.tangent(op.buffer), index), self.tangents.get(op.value)]
        update = ir.Apply(op.combine, tuple(args), b.op(op.combine, *args))
        b.store(buffer, index, update.result)
        b.store(
            self.tangent(op.buffer), index, rules.tangent(b, update, update.result, args, tangents) or args[0]
        )
        return []

    def _product(self, op: ir.Product) -> None:
        def primal(x: ir.Matrix) -> ir.Matrix:
            return x.rename(self.__getitem__)

        def moved(x: ir.Matrix) -> ir.Matrix:
            return primal(x)._replace(buffer=self.tangent(x.buffer))

        b, target = self.b, moved(op.target)
        terms = [(moved(op.left), primal(op.right))] if op.left.buffer in self.active else []
        terms += [(primal(op.left), moved(op.right))] if op.right.buffer in self.active else []
        for position, factors in enumerate(terms):
            b.product(target, *factors, adds=op.adds or position > 0)
        if not terms and not op.adds:
            zero = ir.Const(target.buffer.dtype, 0)
            ir.expand.each_element(b, target, lambda index: b.store(target.buffer, index, zero))

    def _custom(self, op: ir.Custom) -> Sequence[ir.Value]:
        if op.rule.jvp is None:
            raise custom.only_reverse(op)
        ir.Rewriter(self.b, self.env).rewrite(op)
        if moving := tuple(k for k, buffer in enumerate(op.inputs) if buffer in self.active):
            tangents = map(self.tangent, (*(op.inputs[k] for k in moving), *custom.float_outputs(op)))
            ir.splice(self.b, self.prepare(op.rule.jvp(moving)), [*self.values(op.inputs), *tangents])
        return []

    def _control(self, op: ir.If | ir.Loop) -> Sequence[ir.Value]:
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

        if isinstance(op, ir.If):
            results = self.b.if_(self[op.condition], lambda: region(op.then), lambda: region(op.other))
        else:
            results = self.b.loop(
                self[op.count], self[op.go], with_tangents(op.inits), step, **ir.fields_of(op)
            )
        receive(op.results, results)
        return results[:count]

    def _map(self, op: ir.Map) -> Sequence[ir.Value]:
        """A sum or a pick has one more as its tangent. That of an extreme is the mean over its ties."""
        b = self.b
        has_extreme = any(r.kind in ("min", "max") and r.result in self.active for r in op.reductions)
        if has_extreme:  # the ties are known only afterwards, so the terms are computed twice
            self.bind(op.results, ir.Rewriter(b, self.env).map(op))
        # Each entry is a kind, an init, and a function that gives the term once the body has run.
        entries: list[tuple[str, ir.Value, Callable[[], ir.Value]]] = []
        for r in op.reductions:
            entries.append((r.kind, self[r.init], lambda r=r: self[r.term]))
            if r.result in self.active and r.kind in ("min", "max"):
                is_candidate = r.init != ir.reductions.identity(r.kind, r.init.dtype)
                for share in (self.tangent, lambda x: ir.Const(x.dtype, 1)):
                    init = (
                        self._if_tied(r.init, r.result, share) if is_candidate else ir.Const(r.init.dtype, 0)
                    )
                    entries.append(("add", init, functools.partial(self._if_tied, r.term, r.result, share)))
            elif r.result in self.active:
                entries.append((r.kind, self.tangent(r.init), functools.partial(self.tangent, r.term)))

        def body(i: ir.Value) -> list[ir.Value]:
            self.block(op.body, i)
            return [term() for _, _, term in entries]

        pairs = [(kind, init) for kind, init, _ in entries]
        found, results = iter(b.map(self[op.count], body, pairs, **ir.fields_of(op))), []
        for r in op.reductions:
            results.append(next(found))
            if r.result in self.active:
                tangent = next(found)
                if r.kind in ("min", "max"):
                    tangent = b.op("div", tangent, b.op("max", next(found), 1))
                self.tangents[r.result] = tangent
        return self.values(op.results) if has_extreme else results

    def _if_tied(self, x: ir.Value, extreme: ir.Value, share: Callable[[ir.Value], ir.Value]) -> ir.Value:
        return self.b.op("select", self.b.op("eq", self[x], self[extreme]), share(x), 0)
