"""Gives maps their lanes and threads, as a schedule says. Every other map becomes a loop."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.ir import reductions
from loopax._src.ir.expand import Terms
from loopax._src.lower.transform import products, serial, sharing, skipping
from loopax._src.lower.transform.staging import Stage, Staging


class Spread(NamedTuple):
    """How to run one map."""

    op: ir.Map  # the map, whose products may have been expanded
    spreading: ir.Spreading  # of a thread's own iterations
    stages: Sequence[Stage]
    least: int  # with fewer iterations, it runs as a loop
    parts: int | None  # into which threads cut it. One means no threads, and None that they cut it anywhere
    part_cycles: int
    colliding: Mapping[ir.Value, str]  # the buffers that each part needs a copy of


class Tiled(NamedTuple):
    op: ir.Product  # the product, or its transpose
    tiling: products.Tiling


Choice = Spread | Tiled | skipping.Skipping


def spread(
    program: ir.Program, choices: Mapping[ir.Op, Choice], vector_bits: int, strided: Collection[ir.Value]
) -> ir.Program:
    """The `strided` parameters do not lie in one piece. Sums must be cut into blocks already."""
    has_work = choices or program.body.has(ir.Map, ir.Product)
    return ir.prune(_Spread(choices, vector_bits, strided).run(program)) if has_work else program


class _Spread(ir.Rewriter):
    def __init__(
        self, choices: Mapping[ir.Op, Choice], vector_bits: int, strided: Collection[ir.Value]
    ) -> None:
        super().__init__()
        self.choices, self.vector_bits, self.strided = choices, vector_bits, strided

    def _serial(self) -> serial.Serial:
        return serial.Serial(self.b, self.env)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        match self.choices.get(op):
            case Spread(least=least) as how if least:
                is_short = self.b.op("lt", self[how.op.count], least)
                return self.b.if_(is_short, lambda: self._serial().rewrite(op), lambda: self._spread(how))
            case Spread() as how:
                return self._spread(how)
            case Tiled(product, tiling):
                products.emit(self.b, product.rename(self.__getitem__), tiling, self.strided)
                return []
            case skipping.Skipping() as skips:
                assert isinstance(op, ir.Loop)
                return skipping.skip(self, op, skips, self._serial())
        return self._serial().rewrite(op) if isinstance(op, ir.Product) else super().rewrite(op)

    def map(self, op: ir.Map) -> list[ir.Value]:
        count, inits = self[op.count], self.values(op.inits)
        return ir.expand.as_loop(self.b, op, count, inits, lambda i: self.block(op.body, i))

    def _spread(self, how: Spread) -> list[ir.Value]:
        b, op, spreading = self.b, how.op, how.spreading
        count, inits = self[op.count], self.values(op.inits)

        def iteration(i: ir.Value) -> list[ir.Value]:
            return self.block(op.body, i) if spreading.lanes == 1 else self._on_lanes(how, i)

        def emit(length: ir.Value, body: sharing.Body, threads: bool = False) -> None:
            if spreading.lanes == 1 and not threads:
                b.repeat(length, body, bound=op.most, origin=op.origin)
            else:
                shared = dataclasses.replace(spreading, threads=threads)
                b.map(length, body, bound=op.most, origin=op.origin, spreading=shared)

        def share(length: ir.Value, body: sharing.Body) -> None:
            if how.parts is None or how.parts == 1:
                emit(length, body, threads=how.parts is None)
            else:
                each = ir.Spreading(threads=True, cycles=how.part_cycles)
                sharing.with_copies(
                    self, length, how.colliding, how.parts, each, body, emit, self._fill, op.origin
                )

        if how.parts == 1 and (not reductions.has_order(op) or op.width == spreading.lanes):
            fields = {**ir.fields_of(op), "spreading": spreading}
            return b.map(count, iteration, list(zip(op.kinds, inits, strict=True)), **fields)
        if op.kinds:
            return sharing.through_terms(
                b, op, count, inits, iteration, share, lambda *args: self._reduce(op, *args)
            )
        share(count, iteration)
        return []

    def _on_lanes(self, how: Spread, i: ir.Value) -> list[ir.Value]:
        inner, skipped = self._serial(), ir.linear_form(i)
        skipped.pop(self.b.scope.params[0], None)  # the counter of the map that is being written
        first = ir.affine.evaluate(self.b, skipped.items(), i.dtype)
        inner.staging = Staging(inner, how.op, how.stages, first)
        terms = inner.block(how.op.body, i)
        inner.staging.leave()
        return terms

    def _simple(self, lanes: int) -> ir.Spreading:
        return ir.Spreading(lanes, False, 1 if self.vector_bits >= 512 else 32, 3)

    def _fill(self, count: ir.Value, body: sharing.Body) -> None:
        self.b.map(count, body, spreading=self._simple(self.vector_bits // 16))

    def _reduce(self, op: ir.Map, count: ir.Value, inits: Sequence[ir.Value], terms: Terms) -> list[ir.Value]:
        """Combines terms that are in memory."""
        if op.width == 1:
            return ir.expand.as_loop(self.b, op, count, inits, terms)
        width = (reductions.has_order(op) and op.width) or self.vector_bits // 32
        pairs = list(zip(op.kinds, inits, strict=True))
        return self.b.map(count, terms, pairs, bound=op.most, width=op.width, spreading=self._simple(width))
