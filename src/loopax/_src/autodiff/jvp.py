"""Forward mode: each value that depends on a chosen input gains a tangent, and each such buffer a twin."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence

from loopax._src import ir
from loopax._src.autodiff import custom, flow, rules
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType

_CHEAP_CYCLES = 12
_MOST_STORED = 2**22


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


def _extremes(op: ir.Map, active: set[Hashable]) -> list[ir.Reduction]:
    return [r for r in op.reductions if r.kind in ("min", "max") and r.result in active]


def _nested(op: ir.Map, r: ir.Reduction) -> tuple[ir.Map, ir.Reduction] | None:
    """The map and the reduction that give the term of `r`, if they only continue it along another axis."""
    for inner in (x for x in op.body.ops if isinstance(x, ir.Map)):
        for nested in inner.reductions:
            if (nested.result, nested.kind) == (r.term, r.kind):
                return (
                    (inner, nested) if nested.init == ir.reductions.identity(r.kind, r.init.dtype) else None
                )
    return None


def _has_effects(op: ir.Map) -> bool:
    own = {alloc.buffer for alloc in op.body.find(ir.Alloc)}
    return any(buffer not in own for inner in op.inner() for buffer in inner.writes)


def _is_costly(op: ir.Map) -> bool:
    cycles = sum(ir.ELEMENTWISE[inner.kind].cost for inner in op.body.find(ir.Apply))
    return cycles > _CHEAP_CYCLES or op.body.has(ir.Repeat, ir.Product)


def _needs_order(op: ir.Op, active: set[Hashable]) -> bool:
    """Whether `op` is a map whose tangent is no map: that of a running product needs the product so far."""
    if not isinstance(op, ir.Map):
        return False
    updated = {store.buffer for store in op.body.find(ir.Store) if store.combine not in (None, "add")}
    own = {alloc.buffer for alloc in op.body.find(ir.Alloc)} if updated else set()
    return (
        any(r.kind == "mul" and r.result in active for r in op.reductions)
        or not active.isdisjoint(updated - own)
        or (bool(_extremes(op, active)) and op.is_open and _has_effects(op))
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
                self.tangents[op.buffer] = b.local(op.buffer.buffer, op.zeroed, *self.values(op.operands))
            case ir.Grow():
                b.grow(self.tangent(op.buffer), self[op.used])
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
        old = b.load(self.tangent(op.buffer), index)
        update = ir.Apply(op.combine, tuple(args), b.op(op.combine, *args))
        b.store(buffer, index, update.result)
        if op.combine == "mul":
            tangent = rules.tangent(b, update, update.result, args, [old, self.tangents.get(op.value)]) or old
        else:  # in a tie the element stays, as it does in Python's `min` and `max`
            stays = b.op("eq", update.result, args[0])
            tangent = b.op("select", stays, old, self.tangent(op.value))
        b.store(self.tangent(op.buffer), index, tangent)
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
            ir.splice(self.b, self.prepare(op.rule.jvp(moving)), [*self.values(op.operands), *tangents])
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
        """A sum or a pick has one more as its tangent. That of an extreme is found afterwards."""
        b, extremes = self.b, _extremes(op, self.active)
        moving = [r for r in op.reductions if r.result in self.active and r not in extremes]
        # That computes the terms again, unless that costs much or writes something.
        has_effects = bool(extremes) and _has_effects(op)
        is_stored = has_effects or (_is_costly(op) and op.most is not None and op.most <= _MOST_STORED)
        stored = {
            r.result: [b.alloc(r.term.dtype, op.most or 0) for _ in range(1 + has_effects)]
            for r in (extremes if is_stored else ())
        }

        def with_tangents(field: Callable[[ir.Reduction], ir.Value]) -> list[ir.Value]:
            pairs = ([self[field(r)], self.tangent(field(r))][: 1 + (r in moving)] for r in op.reductions)
            return [x for pair in pairs for x in pair]

        def body(i: ir.Value) -> list[ir.Value]:
            self.block(op.body, i)
            for r in extremes:
                for array, x in zip(
                    stored.get(r.result, ()), (self[r.term], self.tangent(r.term)), strict=False
                ):
                    b.store(array, i, x)
            return with_tangents(lambda r: r.term)

        kinds = [r.kind for r in op.reductions for _ in range(1 + (r in moving))]
        pairs = list(zip(kinds, with_tangents(lambda r: r.init), strict=True))
        found = iter(b.map(self[op.count], body, pairs, **ir.fields_of(op)))
        for r in op.reductions:
            self.env[r.result] = next(found)
            if r in moving:
                self.tangents[r.result] = next(found)
        for r in extremes:
            self.tangents[r.result] = self._mean_over_ties(op, r, stored.get(r.result, []))
        return self.values(op.results)

    def _ties(self, op: ir.Map, r: ir.Reduction, i: ir.Value, extreme: ir.Value, dtype: DType) -> ir.Value:
        """How many elements of iteration `i` equal `extreme`. Those of a nest of maps count one by one."""
        b = self.b
        if (found := _nested(op, r)) is None:
            self.block(op.body, i)
            return b.convert(b.op("eq", self[r.term], extreme), dtype)
        inner, nested = found
        self.block(ir.Block(op.body.params, op.body.ops[: op.body.ops.index(inner)], ()), i)
        return b.map(
            self[inner.count],
            lambda j: [self._ties(inner, nested, j, extreme, dtype)],
            [("add", ir.Const(dtype, 0))],
            bound=inner.bound,
        )[0]

    def _mean_over_ties(self, op: ir.Map, r: ir.Reduction, stored: list[ir.Value]) -> ir.Value:
        """There is usually one winner, and then only its iteration has a tangent, or is reversed."""
        b, count, extreme = self.b, self[op.count], self[r.result]
        zero, never = ir.Const(extreme.dtype, 0), ir.reductions.identity("min", count.dtype)

        def term(i: ir.Value) -> tuple[ir.Value, ir.Value]:
            if len(stored) == 2:
                return b.load(stored[0], i), b.load(stored[1], i)
            self.block(op.body, i)
            return self[r.term], self.tangent(r.term)

        def find(i: ir.Value) -> list[ir.Value]:
            is_tied = b.op("eq", b.load(stored[0], i) if stored else term(i)[0], extreme)
            return [b.convert(is_tied, count.dtype), b.op("select", is_tied, i, never)]

        def share(x: ir.Value, tangent: ir.Value) -> list[ir.Value]:
            return [b.op("select", b.op("eq", x, extreme), tangent, 0)]

        def weight(i: ir.Value) -> ir.Value:
            return self._ties(op, r, i, extreme, count.dtype)

        def weighted(i: ir.Value) -> list[ir.Value]:
            """The tangent of an inner map is the mean over its own ties."""
            (part,) = share(*term(i))
            return [b.op("mul", part, b.convert(weight(i), part.dtype)) if is_nest else part]

        def mean() -> list[ir.Value]:
            start = share(self[r.init], self.tangent(r.init))[0] if has_init else zero
            width = op.width or ir.reductions.width_for(op.most)
            (total,) = b.map(count, weighted, [("add", start)], bound=op.bound, width=width)
            (parts,) = b.map(count, lambda i: [weight(i)], starts[:1], bound=op.bound) if is_nest else [ties]
            return [b.op("div", total, b.convert(b.op("max", parts, 1), total.dtype))]

        is_nest = len(stored) < 2 and _nested(op, r) is not None
        has_init = r.init != ir.reductions.identity(r.kind, zero.dtype)
        init_ties = b.op("eq", self[r.init], extreme) if has_init else ir.FALSE
        starts = [("add", b.convert(init_ties, count.dtype)), ("min", never)]
        ties, winner = b.map(count, find, starts, bound=op.bound)
        is_sole = b.op("and", b.op("eq", ties, 1), b.op("not", init_ties))
        return b.if_(is_sole, lambda: [term(winner)[1]], mean)[0]
