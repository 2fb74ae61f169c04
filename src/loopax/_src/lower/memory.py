"""Decides how each parameter is reached: in place, through a local copy, or by summing."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import abi, dtypes, limits
from loopax._src.lower.patterns import copied_from, weighted

_MOST_STAGED_BYTES = 2**21  # of one parameter, for a whole group of lanes
_LONG_ITEM = 300  # ops, beside which a few gathers cost nothing, and they compile faster than a copy


def _final_copies(
    body: ir.Block, copies: dict[ir.Op, tuple[ir.Value, ir.Value]]
) -> dict[ir.Value, tuple[ir.Op, ir.Value]]:
    """For each output that is a copy of a local which never changes afterwards: the copy, and the local."""
    found, written = {}, set()
    for op in reversed(list(body.walk())):
        if op.kind in ir.WRITES:
            written.add(op.args[0])
        elif op in copies and (local := copies[op][1]).made_by("alloc") and local not in written:
            found[copies[op][0]] = (op, local)
    return found


class Placement(ir.Rewriter):
    """Rewrites a program for `lanes` lanes along `axis`, and fills in `modes` for its outputs.

    Lanes that each own a contiguous row would have to gather and scatter every element. Such a row is
    staged instead: copied to or from a local, whose lanes are interleaved, in transposed tiles.
    """

    def __init__(
        self, program: ir.Program, layouts: dict[ir.Value, ir.Layout], axis: int | None, lanes: int, gpu: bool
    ) -> None:
        super().__init__()
        self.modes: dict[ir.Value, int] = {}
        self._dropped: set[ir.Op] = set()
        self._summed: set[ir.Value] = set()
        self._stand_ins: dict[ir.Value, ir.Value] = {}
        self._copies_out: list[tuple[ir.Value, ir.Value]] = []
        self._copies_in: dict[ir.Op, ir.Value] = {}
        kinds: defaultdict[ir.Value, set[str]] = defaultdict(set)
        traffic: defaultdict[ir.Value, float] = defaultdict(float)
        work = 0.0
        for op, weight in weighted(program.body):
            work += weight
            if op.args and op.args[0].is_buffer:
                kinds[op.args[0]].add(op.kind)
                traffic[op.args[0]] += weight
        copies = {
            op: pair
            for op in program.body.ops
            if (pair := copied_from(op)) and pair[0].dtype == pair[1].dtype
        }

        def is_staged(param: ir.Value) -> bool:
            layout, buffer = layouts[param], param.buffer
            in_rows = axis is not None and layout.dims[axis] is not None and not layout.is_innermost(axis)
            fits = buffer.size > 1 and buffer.nbytes * lanes <= _MOST_STAGED_BYTES
            return lanes > 1 and in_rows and layout.is_dense and fits and traffic[param] >= buffer.size / 2

        for op, (target, source) in copies.items():
            if source.buffer.kind == "in" and target.buffer.kind == "local" and is_staged(source):
                self._copies_in[op] = source
                traffic[source] -= source.buffer.size
        finals = _final_copies(program.body, copies)
        for param in program.params:
            buffer, layout = param.buffer, layouts[param]
            filled = finals.get(param)
            if buffer.kind == "in":
                is_minor = buffer.size < 4 and traffic[param] <= 2 * buffer.size and work > _LONG_ITEM
                if is_staged(param) and not is_minor:
                    self._stand_ins[param] = self.b.alloc(buffer.dtype, buffer.size)
                    self.b.emit("copy", (self._stand_ins[param], param))
            elif layout.is_shared:
                self.env[param] = ir.Value(ir.Buffer(dtypes.sum_type(buffer.dtype), buffer.size, "out"))
                self._summed.add(param)
                self.modes[self[param]] = abi.SUMMED
            elif filled and is_staged(param):
                self._dropped.add(filled[0])
                self._copies_out.append((param, filled[1]))
            elif filled and lanes == 1 and not gpu and layout.is_dense and filled[1] not in self.env:
                op, local = filled
                assert local.op is not None
                self._dropped |= {op, local.op}
                self.env[local] = param
                self.modes[param] = abi.ZEROED if local.op.attr else abi.WRITTEN
            elif is_staged(param) or ("store" not in kinds[param] and buffer.size <= limits.SMALL):
                self._stand_ins[param] = self.b.alloc(buffer.dtype, buffer.size, "store" not in kinds[param])
                self._copies_out.append((param, self._stand_ins[param]))
            elif "store" not in kinds[param]:
                self.modes[param] = abi.ZEROED
        self._tiled = {param for param, _ in self._copies_out if is_staged(param)}

    def run(self, program: ir.Program) -> ir.Program:
        placed = super().run(program)
        for output, local in self._copies_out:
            if output in self._tiled:
                self.b.emit("copy", (output, self[local]))
            else:
                for i in range(output.buffer.size):
                    self.b.store(output, i, self.b.load(self[local], i))
        self.modes = {p: self.modes.get(p, abi.WRITTEN) for p in placed.params if p.buffer.kind == "out"}
        return dataclasses.replace(placed, body=self.b.scope.finish())

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b, buffer = self.b, op.args[0] if op.args else None
        if op in self._dropped:
            return []
        if op in self._copies_in:
            return b.emit("copy", (self[op.regions[0].ops[-1].args[0]], self._copies_in[op]))
        if buffer in self._summed:
            b.accumulate(self[buffer], self[op.args[1]], b.convert(self[op.args[2]], self[buffer].dtype))
            return []
        if buffer in self._stand_ins:
            op = dataclasses.replace(op, args=(self._stand_ins[buffer], *op.args[1:]))
        return super().rewrite(op)
