"""Decides how each parameter is reached: in place, through a local copy, or by summing.

Note [Updates in place]. A program may copy an input to a local, change a little of it, and copy it to an
output, as it does with a Ref. If the output stands in for the local and XLA gives it the memory of the input,
neither copy is needed. XLA makes one itself where the input lives on. Such a program cannot be run a second
time to find its first failure, so a map that has checks loses its lanes. So it is done only where the copies
would be most of the work, and for Refs, whose memory XLA can always give, where no map has a check.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base import abi, dtypes, limits
from loopax._src.lower.analysis.costs import weighted
from loopax._src.lower.transform.staging import MOST_STAGED_BYTES

_LARGE_BYTES = 2**18
_LONG_ITEM = 300  # ops, beside which a few gathers cost nothing, and they compile faster than a copy
_LEAST_UPDATED = 256  # elements; fewer are copied in no time


def _final_copies(body: ir.Block, copies: list[ir.Copy]) -> dict[ir.Value, ir.Copy]:
    """For each output that is a copy of a local which never changes afterwards: that copy."""
    found = {}
    written: set[ir.Value] = set()
    for op in reversed(list(body.walk())):
        if (
            isinstance(op, ir.Copy)
            and op in copies
            and op.source.buffer.kind == "local"
            and op.source not in written
        ):
            found[op.target] = op
        written.update(op.writes)
    return found


def _first_copies(body: ir.Block, copies: list[ir.Copy]) -> dict[ir.Value, ir.Copy]:
    """For each local that starts as a copy of an input which nothing else reads: that copy."""
    readers = Counter(buffer for op in body.walk() for buffer in op.reads)
    first: dict[ir.Value, ir.Op] = {}
    for op in body.walk():
        if not isinstance(op, ir.Alloc) or op.zeroed:
            for buffer in (*op.reads, *op.writes, *op.results):
                first.setdefault(buffer, op)
    return {
        op.target: op
        for op in copies
        if op.source.buffer.kind == "in" and readers[op.source] == 1 and first[op.target] is op
    }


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
        self.aliases: dict[ir.Value, ir.Value] = {}  # for an output, the input whose memory it takes
        self._dropped: set[ir.Op] = set()
        self._in_place: set[ir.Value] = set()  # locals that an output stands in for
        self._has_threads = lanes == 1 and not gpu
        self._summed: set[ir.Value] = set()
        self._stand_ins: dict[ir.Value, ir.Value] = {}
        self._copies_out: list[tuple[ir.Value, ir.Value]] = []
        self._copies_in: set[ir.Copy] = set()
        stored: set[ir.Value] = set()
        traffic: defaultdict[ir.Value, float] = defaultdict(float)
        work = 0.0
        for op, weight in weighted(program.body):
            work += weight
            if not (op.combine if isinstance(op, ir.Store) else isinstance(op, ir.Product) and op.adds):
                stored.update(op.writes)
            for used in (*op.reads, *op.writes):
                traffic[used] += weight * (1 if isinstance(op, ir.Load | ir.Store) else used.buffer.size)
        copies = [
            op
            for op in program.body.ops
            if isinstance(op, ir.Copy) and op.is_whole and op.target.dtype == op.source.dtype
        ]

        def is_staged(param: ir.Value) -> bool:
            layout, buffer = layouts[param], param.buffer
            in_rows = axis is not None and layout.dims[axis] is not None and not layout.is_innermost(axis)
            fits = buffer.size > 1 and buffer.nbytes * lanes <= MOST_STAGED_BYTES
            return lanes > 1 and in_rows and layout.is_dense and fits and traffic[param] >= buffer.size / 2

        for op in copies:
            if op.source.buffer.kind == "in" and op.target.buffer.kind == "local" and is_staged(op.source):
                self._copies_in.add(op)
                traffic[op.source] -= op.source.buffer.size
        finals = _final_copies(program.body, copies)
        starts = _first_copies(program.body, copies) if lanes == 1 else {}
        is_free = program.writes_refs and not any(op.body.has(ir.Check) for op in program.body.find(ir.Map))
        least_updated = max(0 if is_free else work, _LEAST_UPDATED)
        for param in program.params:
            buffer, layout = param.buffer, layouts[param]
            filled = finals.get(param)
            start = starts.pop(filled.source, None) if filled and filled.source not in self.env else None
            if start and (layouts[start.source] != layout or buffer.size < least_updated):
                start = None
            if buffer.kind == "in":
                is_minor = buffer.size < 4 and traffic[param] <= 2 * buffer.size and work > _LONG_ITEM
                if is_staged(param) and not is_minor:
                    self._stand_ins[param] = self.b.alloc(buffer.dtype, buffer.size)
                    self._transfer(self._stand_ins[param], param, inward=True)
            elif layout.is_shared:
                self.env[param] = ir.Value(ir.Buffer(dtypes.sum_type(buffer.dtype), buffer.size, "out"))
                self._summed.add(param)
                self.modes[self[param]] = abi.SUMMED
            elif filled and is_staged(param):
                self._dropped.add(filled)
                self._copies_out.append((param, filled.source))
            elif (
                filled
                and lanes == 1
                and (start or not gpu)
                and layout.is_dense
                and filled.source not in self.env
            ):
                if start:
                    self._dropped.add(start)
                    self.aliases[param] = start.source
                local = filled.source
                self._dropped.add(filled)
                self._in_place.add(local)
                self.env[local] = param
            elif is_staged(param) or (param not in stored and buffer.size <= limits.SMALL):
                self._stand_ins[param] = self.b.alloc(buffer.dtype, buffer.size, param not in stored)
                self._copies_out.append((param, self._stand_ins[param]))
            elif param not in stored:
                self.modes[param] = abi.ZEROED
        self._tiled = {param for param, _ in self._copies_out if is_staged(param)}

    def run(self, program: ir.Program) -> ir.Program:
        placed = super().run(program)
        for output, local in self._copies_out:
            if output in self._tiled:
                self._transfer(self[local], output, inward=False)
            else:
                for i in range(output.buffer.size):
                    self.b.store(output, i, self.b.load(self[local], i))
        self.modes = {p: self.modes.get(p, abi.WRITTEN) for p in placed.params if p.buffer.kind == "out"}
        return dataclasses.replace(placed, body=self.b.scope.finish())

    def _is_large(self, local: ir.Value) -> bool:
        """Whether threads might share the work of zeroing it."""
        return self._has_threads and local.buffer.nbytes >= _LARGE_BYTES

    def _transfer(self, local: ir.Value, param: ir.Value, inward: bool) -> None:
        self.b.emit(ir.Transfer(local, param, self.b.index(param, 0), inward))

    def _load(self, buffer: ir.Value, index: ir.Value) -> ir.Value:
        return self.b.load(self._stand_ins.get(buffer) or self[buffer], index)

    def _store(self, buffer: ir.Value, index: ir.Value, x: ir.Value, combine: str | None = None) -> None:
        if buffer in self._summed:
            self.b.accumulate(self[buffer], index, self.b.convert(x, self[buffer].dtype))
        else:
            self.b.store(self._stand_ins.get(buffer) or self[buffer], index, x, combine)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if op in self._dropped:
            return []
        match op:
            case ir.Alloc() if op.buffer in self._in_place or (op.zeroed and self._is_large(op.buffer)):
                size = op.buffer.buffer.size
                buffer = (
                    self[op.buffer] if op.buffer in self._in_place else self.b.alloc(op.buffer.dtype, size)
                )
                if op.zeroed:
                    self.b.map(size, lambda i: self.b.store(buffer, i, ir.Const(buffer.dtype, 0)))
                return [buffer]
            case ir.Product():
                product = op.rename(lambda x: self._stand_ins.get(x) or self[x])
                self.b.emit(dataclasses.replace(product, adds=op.adds or op.target.buffer in self._summed))
            case ir.Load():
                return [self._load(op.buffer, self[op.index])]
            case ir.Store():
                self._store(op.buffer, self[op.index], self[op.value], op.combine)
            case ir.Copy() if op in self._copies_in:
                self._transfer(self[op.target], op.source, inward=True)
            case ir.Copy():
                ir.expand.copy_as_map(self.b, op.target, op.source, op.start, self._load, self._store)
            case _:
                return super().rewrite(op)
        return []
