"""Rewrites the ops that the rules do not take, or would reverse slowly, as ones that they take."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

from loopax._src import ir
from loopax._src.autodiff.reverse import matrices
from loopax._src.autodiff.reverse.filters import unroll_filters
from loopax._src.autodiff.reverse.linearity import Parts
from loopax._src.autodiff.reverse.updates import as_updates


def normalise(program: ir.Program, flipped: Collection[ir.Value]) -> Parts:
    parts = Parts(program, flipped)
    parts.check()
    parts = as_updates(unroll_filters(_with_final_sizes(parts)))
    rewriter = _Normalise(parts)
    return parts.of(rewriter.run(parts.program)) if rewriter.chosen or rewriter.hoisted else parts


def _with_final_sizes(parts: Parts) -> Parts:
    grown = {op.buffer for op in parts.program.body.find(ir.Grow) if op.buffer in parts.linear}
    return parts.of(ir.growth.count_sizes(_FinalSizes(grown).run(parts.program))) if grown else parts


class _FinalSizes(ir.Rewriter):
    def __init__(self, grown: set[ir.Value]) -> None:
        super().__init__()
        self.grown = grown

    def block(self, block: ir.Block, *params: ir.Value) -> list[ir.Value]:
        yields = super().block(block, *params)
        for op in block.ops:
            if isinstance(op, ir.Alloc) and op.buffer in self.grown:
                self.b.grow(self[op.buffer], self.b.size(self[op.buffer]))
        return yields


class _Normalise(ir.Rewriter):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts, self.nesting = parts, parts.nesting
        self.chosen = set(filter(self._is_unfit, parts.program.body.walk()))
        self.hoisted: defaultdict[ir.Op, list[ir.Op]] = defaultdict(list)
        self.moved: set[ir.Op] = set()
        for op in parts.program.body.find(ir.Repeat):
            self._find_invariants(op)

    def _is_unfit(self, op: ir.Op) -> bool:
        match op:
            case ir.Copy():
                return op.target in self.parts.residuals
            case ir.Product():
                return self.parts.is_linear(op) and any(self._changes(op, x) for x in (op.left, op.right))
        return False

    def _changes(self, op: ir.Product, factor: ir.Matrix) -> bool:
        return factor.buffer not in self.parts.linear and not self.nesting.is_settled(factor.buffer, op)

    def _find_invariants(self, op: ir.Repeat) -> None:
        """A load of one unchanging element in every iteration moves before the loop.

        If it is linear, its cotangent is then summed in a register, and reaches memory and the other lanes
        once. Only the backward sweep uses its index, so the checks that it passes over have been made by
        then. Any other moves only if it would be saved in each iteration, and passes over no check.
        """
        loads, is_checked = [], False
        for x in op.body.ops:
            is_checked = is_checked or any(isinstance(inner, ir.Check) for inner in (x, *x.inner()))
            if isinstance(x, ir.Load) and (
                x.buffer in self.parts.linear or not (is_checked or self.nesting.is_settled(x.buffer, x))
            ):
                loads.append(x)
        if not loads or op.most == 1:
            return
        fixed: dict[ir.Value, ir.Op] = {}

        def is_fixed(x: ir.Value) -> bool:
            return x in fixed or self.nesting.home(x) is not op.body

        for inner in op.body.ops:
            if isinstance(inner, ir.Apply) and inner.kind != "assume" and all(map(is_fixed, inner.args)):
                fixed[inner.result] = inner

        def is_unchanged(x: ir.Load) -> bool:
            writers = (inner for inner in op.inner() if x.buffer in inner.writes)
            return all(self.nesting.are_apart(x, inner, self.nesting.home(op)) for inner in writers)

        if loads := [x for x in loads if all(map(is_fixed, x.operands)) and is_unchanged(x)]:
            self.hoisted[op] = [*fixed.values(), *loads]
            self.moved.update(self.hoisted[op])

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b = self.b
        if op in self.moved:
            return self.values(op.results)
        if isinstance(op, ir.Repeat) and op in self.hoisted:
            self._hoist(op)
        match op:
            case ir.Copy() if op in self.chosen:
                return ir.expand.copy_as_map(b, self[op.target], self[op.source], op.start)
            case ir.Product() if op in self.chosen:
                self._product(op)
                return []
        return super().rewrite(op)

    def _hoist(self, op: ir.Repeat) -> None:
        b, loads = self.b, [x for x in self.hoisted[op] if isinstance(x, ir.Load)]
        for x in self.hoisted[op][: -len(loads)]:
            self.bind(x.results, super().rewrite(x))
        go = self[op.go] if isinstance(op, ir.Loop) else ir.TRUE
        found = b.if_(
            b.op("and", go, b.op("lt", 0, self[op.count])),
            lambda: [b.load(self[x.buffer], self[x.index]) for x in loads],
            lambda: [ir.Const(x.result.dtype, 0) for x in loads],
        )
        self.bind((x.result for x in loads), found)

    def _product(self, old: ir.Product) -> None:
        """The backward sweep reads a copy of a factor that changes later. If its size is unknown, maps do."""
        op = old.rename(self.__getitem__)
        changes, factors = [self._changes(old, x) for x in (old.left, old.right)], (op.left, op.right)
        if not all(map(matrices.static_shape, factors)):
            matrices.product_by_sums(self.b, op)
            return
        left, right = (
            matrices.packed(self.b, x, x.buffer.dtype) if is_copied else x
            for x, is_copied in zip(factors, changes, strict=True)
        )
        self.b.emit(dataclasses.replace(op, left=left, right=right))
