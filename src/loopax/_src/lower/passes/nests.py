"""Reshapes two maps of which one holds only the other, so that the inner one runs through memory in order."""

from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.ir.reductions import FOLDS, identity


def reshape_nests(program: ir.Program) -> ir.Program:
    """It may change the order of a sum, so it runs before that is fixed."""
    for rewriter in (_Interchange, _Collapse):
        for _ in range(3):  # each round moves a map past one other
            chosen = {op: inner for op in program.body.find(ir.Map) if (inner := rewriter.choose(op))}
            chosen = {op: inner for op, inner in chosen.items() if inner not in chosen}
            if not chosen:
                break
            program = ir.prune(rewriter(chosen).run(program))
    return program


def _sole_map(outer: ir.Map) -> ir.Map | None:
    """The map that ends the body of `outer` and feeds its reductions, if only pure ops come before it."""
    *before, inner = outer.body.ops or (None,)
    if (
        not isinstance(inner, ir.Map)
        or not all(map(ir.is_pure, before))
        or inner.count in ir.homes(outer.body)
    ):
        return None
    passes_on = inner.kinds == outer.kinds and inner.results == outer.body.yields
    is_free = all(r.kind in FOLDS and r.init == identity(r.kind, r.init.dtype) for r in inner.reductions)
    return inner if passes_on and is_free and not (outer.kinds and (outer.width or inner.width)) else None


def _accesses(op: ir.Map) -> list[ir.Access]:
    return [x for x in op.inner() if isinstance(x, ir.Load | ir.Store)]


class _Nests(ir.Rewriter):
    def __init__(self, chosen: dict[ir.Map, ir.Map]) -> None:
        super().__init__()
        self.chosen = chosen

    def iteration(self, outer: ir.Map, i: ir.Value, j: ir.Value) -> Sequence[ir.Value]:
        self.block(ir.Block(outer.body.params, outer.body.ops[:-1], ()), i)
        return self.block(self.chosen[outer].body, j)

    def reductions(self, op: ir.Map) -> list[tuple[str, ir.Value]]:
        return list(zip(op.kinds, self.values(op.inits), strict=True))


class _Interchange(_Nests):
    @staticmethod
    def choose(outer: ir.Map) -> ir.Map | None:
        inner = _sole_map(outer)
        # Which check fails first, and how colliding updates round, depend on the order.
        if (
            inner is None
            or inner.body.has(ir.Check)
            or any(store.combine for store in inner.body.find(ir.Store))
        ):
            return None
        forms = [(ir.linear_form(x.index), 1 + isinstance(x, ir.Store)) for x in _accesses(inner)]

        def strided(op: ir.Map) -> int:
            return sum(weight for terms, weight in forms if abs(terms[op.counter]) > 1)

        return inner if strided(outer) < strided(inner) and not inner.body.has(ir.Repeat) else None

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op not in self.chosen:
            return super().map(op)
        b, inner = self.b, self.chosen[op]

        def column(j: ir.Value) -> list[ir.Value]:
            return b.map(
                self[op.count], lambda i: self.iteration(op, i, j), self.reductions(inner), **ir.fields_of(op)
            )

        return b.map(self[inner.count], column, self.reductions(op), **ir.fields_of(inner))


class _Collapse(_Nests):
    @staticmethod
    def choose(outer: ir.Map) -> ir.Map | None:
        """Rows that lie end to end in every array are one run."""
        inner = _sole_map(outer)
        if (
            inner is None
            or not inner.static_count
            or not outer.most
            or outer.count.dtype != inner.count.dtype
        ):
            return None
        forms = (ir.linear_form(x.index) for x in _accesses(outer))
        are_joined = all(terms[outer.counter] == terms[inner.counter] * inner.static_count for terms in forms)
        fits = dtypes.holds(inner.count.dtype, 0, outer.most * inner.static_count)
        return inner if fits and are_joined and _only_index(outer, inner) else None

    def map(self, op: ir.Map) -> list[ir.Value]:
        if op not in self.chosen:
            return super().map(op)
        b, inner = self.b, self.chosen[op]
        assert op.most is not None and inner.static_count is not None
        count, first_row = (
            b.op("mul", b.op("max", self[op.count], 0), inner.count),
            ir.Const(op.counter.dtype, 0),
        )
        fields = {
            "bound": op.most * inner.static_count,
            "origin": ir.Origin.of_all([op.origin, inner.origin]),
        }
        return b.map(count, lambda k: self.iteration(op, first_row, k), self.reductions(op), **fields)


def _only_index(outer: ir.Map, inner: ir.Map) -> bool:
    """Whether the two counters go into nothing but indices, and into those linearly."""
    moving = {outer.counter, inner.counter}
    for op in outer.inner():
        used = [op.value] if isinstance(op, ir.Store) else [] if isinstance(op, ir.Load) else op.operands
        if not moving.isdisjoint(used):
            if not isinstance(op, ir.Apply) or not moving.intersection(ir.linear_form(op.result)) <= {
                outer.counter,
                inner.counter,
            }:
                return False
            if op.result in ir.linear_form(op.result):
                return False
            moving.add(op.result)
    return all(moving.isdisjoint(region.yields) for op in outer.inner() for region in op.regions)
