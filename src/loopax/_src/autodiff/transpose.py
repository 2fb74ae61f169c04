"""Reverse mode: runs the nonlinear part of a program forwards, then its linear part backwards.

Note [The tape]. The backward sweep needs nonlinear values: the factors of its products, its indices, the
branches taken and the trip counts. One from outside every loop is simply still there. Inside a loop, a
pure op is computed again and an input is read again. What is left (carries, loads from mutable arrays,
results of inner loops and branches) is pushed as one record at the end of each iteration, and popped at
the start of its reversal. No array is ever copied.

Under SIMD a group of lanes shares one tape, so its pops must mirror its pushes as a group. That is why
a reversed loop counts down from the longest trip, with lanes joining as it reaches theirs, and why a
reversed `if` runs its `else` first.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

from loopax._src import ir
from loopax._src.autodiff import custom, linearity
from loopax._src.autodiff.rules import add
from loopax._src.base import dtypes, limits

Cotangents = dict[ir.Value, ir.Value]


def transpose(program: ir.Program, flipped: Collection[ir.Value], prepare: custom.Prepare) -> ir.Program:
    """A `flipped` output becomes an input for its cotangent, and a `flipped` input an output for its own."""
    program = ir.expand.serialize(program, lambda op: True)
    return ir.prune(_Transpose(program, flipped, prepare).run())


def _stateful(program: ir.Program) -> set[ir.Value]:
    """The values that cannot be computed again without the tape."""
    found: set[ir.Value] = set()
    outside = {result for op in program.body.ops for result in op.results}
    for op in program.body.walk():
        found.update(param for region in op.regions for param in region.params[1:])
        if not ir.is_pure(op) or not found.isdisjoint(op.operands):
            found.update(result for result in op.results if result not in outside)
    return found


def _shortened(b: ir.Builder, x: ir.Value, carried: Collection[ir.Value]) -> ir.Value:
    """(carry + y) * factor as one multiply-add on the carry, which is all that the next iteration awaits."""
    product = x.made_by("mul")
    total = product and product.args[0].made_by("add")
    if product and total and total.args[0] in carried and total.args[1] not in carried:
        return add(b, *(b.op("mul", term, product.args[1]) for term in reversed(total.args)))
    return x


def _take(cts: Cotangents, x: ir.Value) -> ir.Value:
    return cts.pop(x, ir.Const(x.dtype, 0))


@dataclasses.dataclass
class _Reversal:
    """The backward version of one block, while it is being written."""

    scope: ir.Scope
    owner: ir.Op | None
    values: dict[ir.Value, ir.Value] = dataclasses.field(default_factory=dict)  # the nonlinear ones


class _Transpose:
    def __init__(self, program: ir.Program, flipped: Collection[ir.Value], prepare: custom.Prepare) -> None:
        self.program, self.b, self.prepare = program, ir.Builder(), prepare
        opaque = program.body.find(ir.Custom)
        self.residuals = {buffer for op in opaque for buffer in op.inputs[: op.rule.residuals]}
        self.linear = linearity.linear_values(
            program, [param for param in flipped if param.buffer.kind == "in"]
        )
        self.guarded = linearity.sometimes_unused(program, self.linear)
        self.linear.update(flipped)
        self.homes = ir.homes(program.body)
        self.stateful = _stateful(program)
        self.adjoints = {
            param: ir.Value(
                dataclasses.replace(param.buffer, kind="out" if param.buffer.kind == "in" else "in")
            )
            for param in flipped
        }
        self.reversals = {program.body: _Reversal(self.b.scope, None)}
        # What the forward sweep must add for the backward one.
        self.records: defaultdict[ir.Block, list[ir.Value]] = defaultdict(list)
        self.exports: defaultdict[ir.Op, dict[ir.Value, ir.Value]] = defaultdict(dict)
        self.trips: dict[ir.Op, ir.Value] = {}
        self.labels: defaultdict[ir.Block, int] = defaultdict(itertools.count().__next__)

    def run(self) -> ir.Program:
        self._reverse(self.program.body, {})
        body = ir.Block((), (*self._forward(self.program.body), *self.b.scope.ops), ())
        params = tuple(self.adjoints.get(param, param) for param in self.program.params)
        return dataclasses.replace(self.program, params=params, body=body)

    # The forward sweep keeps the program's own values, so the backward one can name them.

    def _forward(self, block: ir.Block) -> list[ir.Op]:
        ops = []
        for op in block.ops:
            if isinstance(op, ir.If):
                ops.append(self._forward_if(op))
            elif isinstance(op, ir.Loop):
                ops.append(self._forward_loop(op))
            elif not any(value in self.linear for value in (*op.operands, *op.results)):
                ops.append(op)
        return ops

    def _nonlinear(self, op: ir.Op, values: Sequence[ir.Value]) -> list[ir.Value]:
        return [x for x, result in zip(values, op.results, strict=True) if result not in self.linear]

    def _forward_if(self, op: ir.If) -> ir.Op:
        exports, regions = self.exports[op], []
        for region in op.regions:
            extra = (x if self.homes[x] is region else ir.Undef(x.type) for x in exports)
            regions.append(
                ir.Block((), tuple(self._forward(region)), (*self._nonlinear(op, region.yields), *extra))
            )
        outputs = (*self._nonlinear(op, op.results), *exports.values())
        return dataclasses.replace(op, outputs=outputs, then=regions[0], other=regions[1])

    def _forward_loop(self, op: ir.Loop) -> ir.Op:
        body, b = op.body, ir.Builder()
        groups = (op.inits, body.params[1:], body.yields[1:], op.results)
        inits, params, nexts, results = (self._nonlinear(op, values) for values in groups)
        b.location = op.location
        if op in self.trips:
            inits.append(ir.Const(op.counter.dtype, 0))
            params.append(ir.Value(op.counter.dtype))
            nexts.append(b.op("add", op.counter, 1))
            results.append(self.trips[op])
        if self.records[body]:
            b.emit(ir.Push(self.labels[body], tuple(self.records[body]), location=op.location))
        region = ir.Block((op.counter, *params), (*self._forward(body), *b.scope.ops), (op.again, *nexts))
        return dataclasses.replace(op, inits=tuple(inits), outputs=tuple(results), body=region)

    # Nonlinear values, as the backward sweep sees them.

    def _found(self, x: ir.Value) -> ir.Value | None:
        home = self.homes.get(x, self.program.body)
        return x if home is self.program.body else self.reversals[home].values.get(x)

    def _primal(self, wanted: ir.Value) -> ir.Value:
        pending = [wanted]  # a chain of ops may be longer than Python's stack
        while pending:
            x = pending[-1]
            if self._found(x) is not None:
                pending.pop()
                continue
            op, home = x.op, self.homes[x]
            reversal = self.reversals[home]
            if op and ir.is_pure(op) and not self._is_cheaper_taped(op):
                if missing := [arg for arg in op.operands if self._found(arg) is None]:
                    pending += missing
                    continue
                args = [self._primal(arg) for arg in op.operands]
                with self.b.inside(reversal.scope):
                    self.b.location = op.location
                    again = self.b.apply(op, args) if isinstance(op, ir.Apply) else self.b.load(*args)
                reversal.values[x] = again
            elif isinstance(reversal.owner, ir.If):
                export = self.exports[reversal.owner][x] = ir.Value(x.type)
                self.homes[export] = self.homes[reversal.owner]
                reversal.values[x] = self._primal(export)
            else:
                self.records[home].append(x)
                reversal.values[x] = ir.Value(x.type)
        return self._found(wanted) or wanted

    def _is_cheaper_taped(self, op: ir.Op) -> bool:
        """A comparison takes one bit, where the floats that it compares take many."""
        is_comparison = op.results[0].dtype == dtypes.BOOL and dtypes.is_float(op.operands[-1].dtype)
        return is_comparison and any(arg in self.stateful for arg in op.operands)

    def _adjoint(self, buffer: ir.Value) -> ir.Value:
        if buffer not in self.adjoints:
            with self.b.inside(self.reversals[self.homes[buffer]].scope):
                self.adjoints[buffer] = self.b.alloc(buffer.dtype, buffer.buffer.size, zeroed=True)
        return self.adjoints[buffer]

    # The backward sweep.

    def _give(self, cts: Cotangents, x: ir.Value, ct: ir.Value) -> None:
        if x in self.linear:
            cts[x] = add(self.b, cts.get(x), ct)

    def _reverse(self, block: ir.Block, cts: Cotangents) -> Cotangents:
        """Takes the cotangents of what `block` yields, and returns those of what it uses from outside."""
        for op in reversed(block.ops):
            self.b.location = op.location
            match op:
                case ir.If() if self._is_involved(op, cts):
                    self._reverse_if(op, cts)
                case ir.Loop() if self._is_involved(op, cts):
                    self._reverse_loop(op, cts)
                case ir.Store() if op.buffer in self.linear:
                    self._reverse_store(op, cts)
                case ir.Store() if op.buffer in self.residuals:  # see Note [Custom rules]
                    self.b.store(self._adjoint(op.buffer), self._primal(op.index), self._primal(op.value))
                case ir.Custom():
                    self._reverse_custom(op)
                case ir.Load() if op.result in cts:
                    self.b.accumulate(self._adjoint(op.buffer), self._primal(op.index), cts.pop(op.result))
                case ir.Apply() if op.result in cts:
                    self._reverse_arithmetic(op, cts.pop(op.result), cts)
        return cts

    def _is_involved(self, op: ir.Op, cts: Cotangents) -> bool:
        written = (buffer for inner in op.inner() for buffer in inner.writes)
        return any(r in cts for r in op.results) or any(
            x in self.linear or x in self.residuals for x in written
        )

    def _reverse_custom(self, op: ir.Custom) -> None:
        assert op.rule.transpose is not None
        b, count, inputs = self.b, op.rule.residuals, op.inputs
        shares = [b.alloc(buffer.dtype, buffer.buffer.size) for buffer in inputs[count:]]
        given = map(self._adjoint, (*inputs[:count], *custom.float_outputs(op)))
        ir.splice(b, custom.drop_rules(self.prepare(op.rule.transpose())), [*given, *shares])
        for buffer, share in zip(inputs[count:], shares, strict=True):
            if buffer in self.linear:
                self._add_all(self._adjoint(buffer), share)

    def _add_all(self, target: ir.Value, source: ir.Value) -> None:
        b, size = self.b, source.buffer.size
        if size > limits.SMALL:
            b.repeat(size, lambda i: b.accumulate(target, i, b.load(source, i)))
        else:
            for i in range(size):
                b.accumulate(target, i, b.load(source, i))

    def _reverse_store(self, op: ir.Store, cts: Cotangents) -> None:
        buffer, index, x = self._adjoint(op.buffer), self._primal(op.index), op.value
        if x in self.linear:
            self._give(cts, x, self.b.load(buffer, index))
        if op.combine is None and buffer.buffer.kind == "local":  # what the element held before is lost
            self.b.store(buffer, index, ir.Const(buffer.dtype, 0))

    def _reverse_arithmetic(self, op: ir.Apply, ct: ir.Value, cts: Cotangents) -> None:
        b, args = self.b, op.args

        def unless_unused(x: ir.Value) -> ir.Value:  # see Note [Unused values]
            return b.op("select", b.op("eq", ct, 0), 0, x) if op.result in self.guarded else x

        for position, x in enumerate(args):
            if x not in self.linear:
                continue
            if op.kind in ("mul", "fma") and position < 2:
                factor = self._primal(args[1 - position])
                finite = isinstance(factor, ir.Const) and abs(factor.value) < float("inf")
                share = b.op("mul", ct, factor if finite else unless_unused(factor))
            elif op.kind == "div":
                share = unless_unused(b.op("div", ct, self._primal(args[1])))
            elif op.kind == "select":
                share = b.op("select", self._primal(args[0]), *((ct, 0) if position == 1 else (0, ct)))
            elif op.kind == "neg" or (op.kind, position) == ("sub", 1):
                share = b.op("neg", ct)
            else:
                share = b.convert(ct, x.dtype)
            self._give(cts, x, share)

    def _reverse_if(self, op: ir.If, cts: Cotangents) -> None:
        b, seeds = self.b, [cts.pop(result, None) for result in op.results]
        skipped, arms = b.op("not", self._primal(op.condition)), []
        for region in reversed(op.regions):
            with b.inside() as scope:
                self.reversals[region] = _Reversal(scope, op)
                inner: Cotangents = {}
                for x, seed in zip(region.yields, seeds, strict=True):
                    if seed is not None:
                        self._give(inner, x, seed)
                arms.append((scope, self._reverse(region, inner)))
        outer = list(dict.fromkeys(x for _, inner in arms for x in inner))
        (first, xs), (second, ys) = ((scope, [_take(inner, x) for x in outer]) for scope, inner in arms)
        for x, ct in zip(outer, b.join(skipped, first, xs, second, ys), strict=True):
            self._give(cts, x, ct)

    def _reverse_loop(self, op: ir.Loop, cts: Cotangents) -> None:
        b, body, count = self.b, op.body, op.count
        if not op.is_counted:
            count = self.trips[op] = ir.Value(count.dtype)
            self.homes[count] = self.homes[op]
        count = self._primal(count)
        carries = [carry for carry in op.carries if carry.result in self.linear]
        inits = [_take(cts, carry.result) for carry in carries]
        with b.inside() as scope:
            self.reversals[body] = reversal = _Reversal(scope, op, {body.params[0]: scope.param(count.dtype)})
            inner: Cotangents = {}
            for carry in carries:
                self._give(inner, carry.next, scope.param(carry.param.type))
            self._reverse(body, inner)
            yields = [_shortened(b, _take(inner, carry.param), scope.params) for carry in carries]
            # The cotangents of values from outside add up over the iterations.
            yields += (add(b, scope.param(x.type), ct) for x, ct in inner.items())
        if self.records[body]:
            popped = tuple(reversal.values[x] for x in self.records[body])
            scope.ops.insert(0, ir.Pop(self.labels[body], popped, location=op.location))
        inits += (_take(cts, x) for x in inner)
        results = b.close_loop(count, ir.TRUE, inits, scope.finish([ir.TRUE, *yields]), reverse=True)
        for x, ct in zip([*(carry.init for carry in carries), *inner], results, strict=True):
            self._give(cts, x, ct)
