"""The nonlinear values that the backward sweep needs, and the forward sweep that supplies them.

Note [The tape]. The backward sweep needs the factors of its products, its indices, the branches taken and
the trip counts. One from outside every loop is simply still there. Inside a loop, a cheap op is computed
again, and an array that has not changed since is read again. What is left (carries, other loads, results of
inner loops and branches, and costly functions of those) is pushed as one record at the end of each iteration,
and popped at the start of its reversal. An iteration of a map is treated as a program of its own, with its
own tape.

The backward sweep may read an array that a finished iteration or branch allocated. Such a *kept* array is
out of scope until `lay_out_tape` gives each iteration a place for it. A loop and its reversal share a label.

Under SIMD a group of lanes shares one tape, so its pops must mirror its pushes as a group. That is why
a reversed loop counts down from the longest trip, with lanes joining as it reaches theirs, and why a
reversed `if` runs its `else` first.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

from loopax._src import ir
from loopax._src.autodiff.costs import COSTLY_OP
from loopax._src.autodiff.reverse.linearity import Parts
from loopax._src.autodiff.reverse.saving import Saves
from loopax._src.base import dtypes

T = TypeVar("T")


@dataclasses.dataclass
class _Reversal:
    """The backward version of one block, while it is being written."""

    scope: ir.Scope
    values: dict[ir.Value, ir.Value]


class Primals:
    def __init__(self, b: ir.Builder, parts: Parts, saves: Saves) -> None:
        self.b, self.parts, self.nesting, self.saves = b, parts, parts.nesting, saves
        self.reversals = {self.nesting.body: _Reversal(b.scope, {})}
        self.stateful = self._stateful()
        # What the forward sweep must add for the backward one.
        self.records: defaultdict[ir.Block, list[ir.Value]] = defaultdict(list)
        self.exports: defaultdict[ir.Op, dict[ir.Value, ir.Value]] = defaultdict(dict)
        self.trips: dict[ir.Op, ir.Value] = {}
        self.checked_later: set[ir.Block] = set()  # bodies of maps whose reversals make their checks

    def _is_root(self, block: ir.Block) -> bool:
        return block is self.nesting.body or isinstance(self.nesting.owners[block], ir.Map)

    def _stateful(self) -> set[ir.Value]:
        """The values inside loops and branches that take more than arithmetic and inputs to compute again."""
        found: set[ir.Value] = set()
        for op in self.nesting.body.walk():
            found.update(param for region in op.regions for param in region.params[1:])
            is_inside = not self._is_root(self.nesting.homes[op])
            if is_inside and (not ir.is_pure(op) or not found.isdisjoint(op.operands)):
                found.update(op.results)
        return found

    # What the backward sweep asks for.

    def enter(self, block: ir.Block, scope: ir.Scope, *params: ir.Value) -> None:
        """The reversal of `block` goes to `scope`."""
        self.reversals[block] = _Reversal(scope, dict(zip(block.params, params, strict=False)))

    def scope_of(self, block: ir.Block) -> ir.Scope:
        return self.reversals[block].scope

    def label(self, op: ir.Loop) -> int:
        return self.nesting.order[op]

    def pops(self, op: ir.Loop) -> list[ir.Op]:
        """What a reversed iteration starts with, once it has asked for all its values."""
        popped = tuple(self.reversals[op.body].values[x] for x in self.records[op.body])
        return [ir.Pop(self.label(op), popped, location=op.location)] if popped else []

    def trip_count(self, op: ir.Loop) -> ir.Value:
        if op.is_counted:
            return self[op.count]
        count = self.trips[op] = ir.Value(op.count.dtype)
        self.nesting.homes[count] = self.nesting.homes[op]
        return self[count]

    def _found(self, x: ir.Value) -> ir.Value | None:
        home = self.nesting.home(x)
        return x if x.is_buffer or self._is_root(home) else self.reversals[home].values.get(x)

    def __getitem__(self, wanted: ir.Value) -> ir.Value:
        pending = [wanted]  # a chain of ops may be longer than Python's stack
        while pending:
            x = pending[-1]
            if self._found(x) is not None:
                pending.pop()
                continue
            op, home = x.op, self.nesting.homes[x]
            reversal, owner = self.reversals[home], self.nesting.owners[home]
            if op and self._is_repeated(op):
                if missing := [arg for arg in op.operands if self._found(arg) is None]:
                    pending += missing
                    continue
                args = [self[arg] for arg in op.operands]
                with self.b.inside(reversal.scope):
                    self.b.location = op.location
                    again = self.b.apply(op, args) if isinstance(op, ir.Apply) else self.b.load(*args)
                reversal.values[x] = again
            elif isinstance(owner, ir.If):
                export = self.exports[owner][x] = ir.Value(x.type)
                self.nesting.homes[export] = self.nesting.homes[owner]
                reversal.values[x] = self[export]
            else:
                self.records[home].append(x)
                reversal.values[x] = ir.Value(x.type)
        return self._found(wanted) or wanted

    def _is_repeated(self, op: ir.Op) -> bool:
        if isinstance(op, ir.Load):
            return self._is_reloaded(op)
        if not isinstance(op, ir.Apply):
            return False
        if ir.ELEMENTWISE[op.kind].cost >= COSTLY_OP and op.result in self._on_the_way:
            return False
        # A comparison takes one bit of the tape, where the floats that it compares take many.
        is_comparison = op.result.dtype == dtypes.BOOL and dtypes.is_float(op.args[-1].dtype)
        return not (is_comparison and any(arg in self.stateful for arg in op.args))

    @functools.cached_property
    def _on_the_way(self) -> set[Hashable]:
        """The values that the forward sweep computes in any case, from others that would need the tape."""
        forward, backward, taped, used = ir.Graph(), ir.Graph(), list[ir.Value](), list[ir.Value]()
        for op in self.nesting.body.walk():
            taped += (param for region in op.regions for param in region.params[1:])
            used += (x for region in op.regions for x in region.yields if x not in self.parts.linear)
            if self._is_root(self.nesting.homes[op]) or (not op.regions and self.parts.is_linear(op)):
                continue
            if isinstance(op, ir.Apply) or (isinstance(op, ir.Load) and self._is_reloaded(op)):
                forward.link(op.operands, op.results)
                backward.link(op.results, op.operands)
            else:
                taped += op.results
                used += op.operands
        return forward.reach(taped) & backward.reach(used)

    def _is_reloaded(self, op: ir.Load) -> bool:
        nesting, buffer = self.nesting, op.buffer
        root = nesting.root(op)
        if ir.is_pure(op) or buffer in self.saves.arrays or nesting.root(buffer) is not root:
            return True  # saving.py has seen to what a map reads from outside
        if not nesting.is_settled(buffer, op):
            return False
        loads = math.prod(map(nesting.likely_trips, nesting.repeats(op, nesting.home(buffer))))
        return not nesting.repeats(buffer, root) or loads >= buffer.buffer.size

    # The forward sweep keeps the program's own values, so the backward one can name them.

    def forward(self, root: ir.Block) -> list[ir.Op]:
        """For the body of a map, this is a rerun, which changes nothing outside."""
        return self._forward(root, root, is_taped=True)

    def _forward(self, block: ir.Block, root: ir.Block, is_taped: bool) -> list[ir.Op]:
        def is_outer(buffer: ir.Value) -> bool:
            return root not in self.nesting.blocks(buffer)

        ops = []
        for op in block.ops:
            match op:
                case ir.If():
                    ops.append(self._forward_if(op, root, is_taped))
                case ir.Loop():
                    ops.append(self._forward_loop(op, root, is_taped))
                case ir.Map():
                    ops.append(self._forward_map(op, root))
                case ir.Load() if op in self.saves.originals and not is_outer(op.buffer):
                    ops.append(self.saves.originals[op])
                case ir.Check() if not self._is_checked(op, root):
                    pass
                case _ if not self.parts.is_linear(op) and not any(map(is_outer, op.writes)):
                    ops.append(op)
        return ops

    def _is_checked(self, op: ir.Check, root: ir.Block) -> bool:
        if root is not self.nesting.body:
            return root in self.checked_later
        return not self.checked_later or self.checked_later.isdisjoint(self.nesting.blocks(op))

    def _nonlinear(self, op: ir.Op, values: Sequence[T]) -> list[T]:
        return [x for x, result in zip(values, op.results, strict=True) if result not in self.parts.linear]

    def _forward_if(self, op: ir.If, root: ir.Block, is_taped: bool) -> ir.Op:
        exports, regions = self.exports[op] if is_taped else {}, []
        for region in op.regions:
            extra = (x if self.nesting.homes[x] is region else ir.Undef(x.type) for x in exports)
            ops = tuple(self._forward(region, root, is_taped))
            regions.append(ir.Block((), ops, (*self._nonlinear(op, region.yields), *extra)))
        outputs = (*self._nonlinear(op, op.results), *exports.values())
        return dataclasses.replace(op, outputs=outputs, then=regions[0], other=regions[1])

    def _forward_loop(self, op: ir.Loop, root: ir.Block, is_taped: bool) -> ir.Op:
        body, b = op.body, ir.Builder()
        groups = (op.inits, body.params[1:], body.yields[1:], op.results)
        inits, params, nexts, results = (self._nonlinear(op, values) for values in groups)
        b.location, is_reversed = op.location, is_taped and body in self.reversals
        if is_reversed and op in self.trips:
            inits.append(ir.Const(op.counter.dtype, 0))
            params.append(ir.Value(op.counter.dtype))
            nexts.append(b.op("add", op.counter, 1))
            results.append(self.trips[op])
        if is_reversed and self.records[body]:
            b.emit(ir.Push(self.label(op), tuple(self.records[body]), location=op.location))
        ops = (*self._forward(body, root, is_taped), *b.scope.ops)
        region, label = ir.Block((op.counter, *params), ops, (op.again, *nexts)), self.label(op)
        return dataclasses.replace(
            op, inits=tuple(inits), outputs=tuple(results), body=region, label=label if is_reversed else None
        )

    def _forward_map(self, op: ir.Map, root: ir.Block) -> ir.Op:
        inits, terms, results = (
            tuple(self._nonlinear(op, x)) for x in (op.inits, op.body.yields, op.results)
        )
        body = ir.Block(op.body.params, tuple(self._forward(op.body, root, is_taped=False)), terms)
        kinds = tuple(self._nonlinear(op, op.kinds))
        return dataclasses.replace(op, inits=inits, outputs=results, body=body, kinds=kinds)
