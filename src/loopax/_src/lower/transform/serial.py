"""Turns maps and products into loops, for code whose lanes are taken already, or that has none."""

from collections.abc import Callable, Sequence

from loopax._src import ir
from loopax._src.lower.transform import products
from loopax._src.lower.transform.staging import Staging

_SHARED_TERMS = 4 * ir.reductions.BLOCK  # so many are worth cutting into blocks for threads


def in_blocks(program: ir.Program, for_threads: bool) -> ir.Program:
    """Cuts long sums into blocks, as Note [Order of sums] says, and `for_threads` other reductions too."""
    return _Blocks(for_threads).run(program) if any(op.kinds for op in program.body.find(ir.Map)) else program


class _Blocks(ir.Rewriter):
    def __init__(self, for_threads: bool) -> None:
        super().__init__()
        self.for_threads = for_threads

    def map(self, op: ir.Map) -> list[ir.Value]:
        def terms(i: ir.Value) -> list[ir.Value]:
            outer, self.for_threads = self.for_threads, False
            found = self.block(op.body, i)
            self.for_threads = outer
            return found

        always = self.for_threads and (op.most is None or op.most > _SHARED_TERMS)
        return ir.expand.in_blocks(self.b, op, self[op.count], self.values(op.inits), terms, always)


def serialize(program: ir.Program) -> ir.Program:
    return Serial().run(in_blocks(program, False)) if program.body.has(ir.Map, ir.Product) else program


def aside(rewriter: ir.Rewriter, emit: Callable[[], object]) -> list[ir.Value]:
    """Passes what `emit` writes through the rewriter once more."""
    with rewriter.b.inside() as scope:
        emit()
    return rewriter.block(scope.finish())


class Tiles(ir.Rewriter):
    """Expands products for one lane."""

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.Product):
            return super().rewrite(op)
        op = op.rename(self.__getitem__)
        return aside(self, lambda: products.emit(self.b, op, products.tiling_alone(op)))


class Serial(Tiles):
    """Its sums must be cut into blocks already."""

    staging: Staging | None = None

    def map(self, op: ir.Map) -> list[ir.Value]:
        return ir.expand.as_loop(
            self.b, op, self[op.count], self.values(op.inits), lambda i: self.block(op.body, i)
        )

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not (self.staging and isinstance(op, ir.Load | ir.Store) and op in self.staging.stages):
            return super().rewrite(op)
        return self.access(op, *self.staging.place(op))
