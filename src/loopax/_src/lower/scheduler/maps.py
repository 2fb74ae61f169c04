"""Spreads the maps of an item that has a CPU's lanes to itself, and perhaps its threads too.

Threads go to the outermost map that has enough work, and lanes to the map where they cost least. Every other
map becomes a loop.
"""

import dataclasses
from collections.abc import Collection, Sequence

from loopax._src import ir
from loopax._src.base import settings
from loopax._src.ir import reductions
from loopax._src.ir.expand import Terms
from loopax._src.lower.analysis import costs
from loopax._src.lower.scheduler import lanes
from loopax._src.lower.scheduler.options import Option, Options
from loopax._src.lower.transform import products, serial, sharing
from loopax._src.lower.transform.columns import transpose_shared_rows
from loopax._src.lower.transform.edges import peel_edges
from loopax._src.lower.transform.staging import Staging, contended


def spread_maps(
    program: ir.Program, vector_bits: int, threads: bool, strided: Collection[ir.Value]
) -> ir.Program:
    """The `strided` parameters do not lie in one piece."""
    if not program.body.has(ir.Map, ir.Product):
        return program
    program = serial.in_blocks(peel_edges(program), threads)
    options = Options(program, vector_bits, strided)
    if (transposed := transpose_shared_rows(program, options)) is not program:
        program = ir.prune(transposed)
        options = Options(program, vector_bits, strided)
    return ir.prune(_Spread(options, threads).run(program))


class _Spread(ir.Rewriter):
    def __init__(self, options: Options, may_fork: bool) -> None:
        super().__init__()
        self.options, self.forced = options, settings.current().spread
        self.may_fork = may_fork and (self.forced is None or self.forced.threads)
        self.contended: set[ir.Value] = set()  # among the threads of the map around
        self.repeats = 1.0  # of the code at hand, by the loops around it

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.Product):
            return super().rewrite(op)
        op = products.oriented(op.rename(self.__getitem__))
        if self.forced and self.forced.lanes == 1:
            return serial.Serial(self.b).rewrite(op)
        threads = self.may_fork and self._pays_to_fork(self.options.op(op))
        tiling = products.tiling_for(op, self.options.vector_bits, threads)
        products.emit(self.b, op, tiling, self.options.strided)
        return []

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        outer, self.repeats = self.repeats, self.repeats * costs.trips(op)
        results = super().loop(op)
        self.repeats = outer
        return results

    def _pays_to_fork(self, cycles: float) -> bool:
        is_enough = cycles >= costs.REPEATED_FORK_CYCLES and cycles * self.repeats >= costs.FORK_CYCLES
        return bool(self.forced) or is_enough

    def _choose(self, op: ir.Map) -> Option:
        loop, *others = options = self.options.of(op)
        if self.forced:
            return (self.forced.lanes > 1 and self.options.on_lanes(op, self.forced.lanes)) or loop
        if not (self.may_fork and others and self._pays_to_fork(others[0].cycles)):
            return min(options, key=lambda option: option.cycles)
        # Wide groups may be too few to go round.
        narrow = others[0].groups < costs.CORES and self.options.on_lanes(op, max(others[0].lanes // 2, 4))
        return min(
            [*options, *([narrow] if narrow else [])],
            key=lambda x: x.cycles / (costs.CORES if x is loop else min(x.groups, costs.CORES)),
        )

    def _parts(self, option: Option) -> tuple[int | None, dict[ir.Value, str]]:
        """Into how many parts threads must cut the map, and the buffers that each part needs a copy of.

        One part means no threads, and None that they can cut it anywhere.
        """
        op = option.op
        has_larger = option.lanes == 1 and option.groups < 2 * costs.CORES and self._holds_a_fork(op)
        if not (self.may_fork and self._pays_to_fork(option.cycles)) or (
            op.kinds and not sharing.can_store_terms(op)
        ):
            return 1, {}
        if not self.forced and (has_larger or (op.most is not None and op.most <= option.lanes)):
            return 1, {}
        if not self.forced and op.kinds and option.group_cycles < costs.COSTLY_TERM * option.lanes:
            return 1, {}
        colliding = sharing.collisions(op, self.options.counts)
        if not colliding:
            return None, {}
        is_bulky = costs.cache_penalty(sum(x.buffer.nbytes for x in colliding)) > 2
        if is_bulky and option.lanes == 1 and self._holds_a_fork(op):
            return 1, {}  # the maps inside may need no copies
        cycles, groups = (2.0**30, 4) if self.forced else (option.cycles, option.groups)
        return sharing.copies_for(colliding, cycles, groups), colliding

    def _holds_a_fork(self, op: ir.Map) -> bool:
        return any(self._pays_to_fork(self.options.op(inner)) for inner in op.body.find(ir.Map, ir.Product))

    def map(self, op: ir.Map) -> list[ir.Value]:
        option = self._choose(op)
        op, b, (parts, colliding) = option.op, self.b, self._parts(option)
        count, inits = self[op.count], self.values(op.inits)
        spreading = self._spreading(option)
        if parts == 1 and option.lanes == 1:
            return ir.expand.as_loop(b, op, count, inits, lambda i: self.block(op.body, i))
        if parts == 1 and (not reductions.has_order(op) or op.width == option.lanes):
            fields = {**ir.fields_of(op), "spreading": spreading}
            return b.map(
                count, lambda i: self._iteration(option, i), list(zip(op.kinds, inits, strict=True)), **fields
            )

        def emit(length: ir.Value, body: sharing.Body, threads: bool = False) -> None:
            if option.lanes == 1 and not threads:
                b.repeat(length, body, bound=op.most, origin=op.origin)
            else:
                how = dataclasses.replace(spreading, threads=threads)
                b.map(length, body, bound=op.most, origin=op.origin, spreading=how)

        def share(length: ir.Value, body: sharing.Body) -> None:
            if parts is None or parts == 1:
                emit(length, body, threads=parts is None)
            else:
                each = ir.Spreading(threads=True, cycles=int(option.cycles / parts) + 1)
                sharing.with_copies(self, length, colliding, parts, each, body, emit, self._fill, op.origin)

        may_fork, self.may_fork, outer = self.may_fork, False, self.contended
        if parts != 1 and option.lanes == 1:
            self.contended = contended(op, self.options.counts).difference(colliding)
        if op.kinds:
            results = sharing.through_terms(
                b,
                op,
                count,
                inits,
                lambda i: self._iteration(option, i),
                share,
                lambda *args: self._reduce(op, *args),
            )
        else:
            results = []
            share(count, lambda i: self._iteration(option, i))
        self.may_fork, self.contended = may_fork, outer
        return results

    def _spreading(self, option: Option) -> ir.Spreading:
        bits = lanes.mask_bits(option.op.body, self.options.vector_bits)
        return ir.Spreading(option.lanes, False, bits, int(min(option.group_cycles, 2**40)) + 1)

    def _iteration(self, option: Option, i: ir.Value) -> list[ir.Value]:
        op = option.op
        if option.lanes == 1:
            return self.block(op.body, i)
        inner = serial.Serial(self.b, self.env)
        skipped = ir.linear_form(i)
        skipped.pop(self.b.scope.params[0], None)  # the counter of the map that is being written
        stages = [x for x in option.stages if not (x.inward and x.outward and x.buffer in self.contended)]
        inner.staging = Staging(inner, op, stages, ir.affine.evaluate(self.b, skipped.items(), i.dtype))
        terms = inner.block(op.body, i)
        inner.staging.leave()
        return terms

    def _simple(self, count: int) -> ir.Spreading:
        return ir.Spreading(count, False, 1 if self.options.vector_bits >= 512 else 32, 3)

    def _fill(self, count: ir.Value, body: sharing.Body) -> None:
        self.b.map(count, body, spreading=self._simple(self.options.vector_bits // 16))

    def _reduce(self, op: ir.Map, count: ir.Value, inits: Sequence[ir.Value], terms: Terms) -> list[ir.Value]:
        """Combines terms that are in memory."""
        if op.width == 1:
            return ir.expand.as_loop(self.b, op, count, inits, terms)
        width = (reductions.has_order(op) and op.width) or self.options.vector_bits // 32
        pairs = list(zip(op.kinds, inits, strict=True))
        return self.b.map(count, terms, pairs, bound=op.most, width=op.width, spreading=self._simple(width))
