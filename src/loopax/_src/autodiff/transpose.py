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
from loopax._src.ir.splice import splice

Cotangents = dict[ir.Value, ir.Value]


def transpose(program: ir.Program, flipped: Collection[ir.Value], prepare: custom.Prepare) -> ir.Program:
    """A `flipped` output becomes an input for its cotangent, and a `flipped` input an output for its own."""
    return ir.prune(_Transpose(program, flipped, prepare).run())


def _stateful(program: ir.Program) -> set[ir.Value]:
    """The values that cannot be computed again without the tape."""
    found: set[ir.Value] = set()
    outside = {result for op in program.body.ops for result in op.results}
    for op in program.body.walk():
        found.update(param for region in op.regions for param in region.params[1:])
        if not ir.is_pure(op) or not found.isdisjoint(op.args):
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
        opaque = (op for op in program.body.walk() if op.kind == "custom")
        self.residuals = {buffer for op in opaque for buffer in op.args[: op.attr.residuals]}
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
            if op.kind == "if":
                ops.append(self._forward_if(op))
            elif op.kind == "loop":
                ops.append(self._forward_loop(op))
            elif not any(value in self.linear for value in (*op.args, *op.results)):
                ops.append(op)
        return ops

    def _nonlinear(self, op: ir.Op, values: Sequence[ir.Value]) -> list[ir.Value]:
        return [x for x, result in zip(values, op.results, strict=True) if result not in self.linear]

    def _forward_if(self, op: ir.Op) -> ir.Op:
        exports, regions = self.exports[op], []
        for region in op.regions:
            extra = (x if self.homes[x] is region else ir.Undef(x.type) for x in exports)
            regions.append(
                ir.Block((), tuple(self._forward(region)), (*self._nonlinear(op, region.yields), *extra))
            )
        return dataclasses.replace(
            op, results=(*self._nonlinear(op, op.results), *exports.values()), regions=tuple(regions)
        )

    def _forward_loop(self, op: ir.Op) -> ir.Op:
        (body,), b = op.regions, ir.Builder()
        groups = (op.args[2:], body.params[1:], body.yields[1:], op.results)
        inits, params, nexts, results = (self._nonlinear(op, values) for values in groups)
        b.location = op.location
        if op in self.trips:
            counter = body.params[0]
            inits.append(ir.Const(counter.dtype, 0))
            params.append(ir.Value(counter.dtype))
            nexts.append(b.op("add", counter, 1))
            results.append(self.trips[op])
        if self.records[body]:
            b.emit("push", self.records[body], attr=self.labels[body])
        region = ir.Block(
            (body.params[0], *params), (*self._forward(body), *b.scope.ops), (body.yields[0], *nexts)
        )
        return dataclasses.replace(op, args=(*op.args[:2], *inits), results=tuple(results), regions=(region,))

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
                if missing := [arg for arg in op.args if self._found(arg) is None]:
                    pending += missing
                    continue
                args = [self._primal(arg) for arg in op.args]
                with self.b.inside(reversal.scope):
                    self.b.location = op.location
                    again = (
                        self.b.load(*args) if op.kind == "load" else self.b.op(op.kind, *args, attr=op.attr)
                    )
                reversal.values[x] = again
            elif reversal.owner and reversal.owner.kind == "if":
                export = self.exports[reversal.owner][x] = ir.Value(x.type)
                self.homes[export] = self.homes[reversal.owner]
                reversal.values[x] = self._primal(export)
            else:
                self.records[home].append(x)
                reversal.values[x] = ir.Value(x.type)
        return self._found(wanted) or wanted

    def _is_cheaper_taped(self, op: ir.Op) -> bool:
        """A comparison takes one bit, where the floats that it compares take many."""
        is_comparison = op.results[0].dtype == dtypes.BOOL and dtypes.is_float(op.args[-1].dtype)
        return is_comparison and any(arg in self.stateful for arg in op.args)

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
            if op.kind in ("if", "loop"):
                if self._is_involved(op, cts):
                    (self._reverse_if if op.kind == "if" else self._reverse_loop)(op, cts)
            elif op.kind in ir.WRITES and op.args[0] in self.linear:
                self._reverse_write(op, cts)
            elif op.kind == "store" and op.args[0] in self.residuals:  # see Note [Custom rules]
                self.b.store(self._adjoint(op.args[0]), self._primal(op.args[1]), self._primal(op.args[2]))
            elif op.kind == "custom":
                self._reverse_custom(op)
            elif op.results and (ct := cts.pop(op.results[0], None)):
                if op.kind == "load":
                    self.b.accumulate(self._adjoint(op.args[0]), self._primal(op.args[1]), ct)
                else:
                    self._reverse_arithmetic(op, ct, cts)
        return cts

    def _is_involved(self, op: ir.Op, cts: Cotangents) -> bool:
        inner = (inner for region in op.regions for inner in region.walk())
        return any(r in cts for r in op.results) or any(
            o.kind in ir.WRITES and (o.args[0] in self.linear or o.args[0] in self.residuals) for o in inner
        )

    def _reverse_custom(self, op: ir.Op) -> None:
        b, count, inputs = self.b, op.attr.residuals, custom.inputs(op)
        shares = [b.alloc(buffer.dtype, buffer.buffer.size) for buffer in inputs[count:]]
        given = map(self._adjoint, (*inputs[:count], *custom.outputs(op)))
        splice(b, custom.drop_rules(self.prepare(op.attr.transpose())), [*given, *shares])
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

    def _reverse_write(self, op: ir.Op, cts: Cotangents) -> None:
        buffer, index, x = self._adjoint(op.args[0]), self._primal(op.args[1]), op.args[2]
        if x in self.linear:
            self._give(cts, x, self.b.load(buffer, index))
        if op.kind == "store" and buffer.buffer.kind == "local":  # what the element held before is lost
            self.b.store(buffer, index, ir.Const(buffer.dtype, 0))

    def _reverse_arithmetic(self, op: ir.Op, ct: ir.Value, cts: Cotangents) -> None:
        b, args = self.b, op.args

        def unless_unused(x: ir.Value) -> ir.Value:  # see Note [Unused values]
            return b.op("select", b.op("eq", ct, 0), 0, x) if op.results[0] in self.guarded else x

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

    def _reverse_if(self, op: ir.Op, cts: Cotangents) -> None:
        b, seeds = self.b, [cts.pop(result, None) for result in op.results]
        skipped, arms = b.op("not", self._primal(op.args[0])), []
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

    def _reverse_loop(self, op: ir.Op, cts: Cotangents) -> None:
        b, (body,) = self.b, op.regions
        count = op.args[0]
        if not ir.is_counted(op):
            count = self.trips[op] = ir.Value(count.dtype)
            self.homes[count] = self.homes[op]
        count = self._primal(count)
        carries = [carry for carry in ir.carries(op) if carry.result in self.linear]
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
            scope.ops.insert(0, ir.Op("pop", (), popped, (), self.labels[body], op.location))
        inits += (_take(cts, x) for x in inner)
        types = [init.type for init in inits]
        results = b.emit("loop", (count, ir.TRUE, *inits), types, [scope.finish([ir.TRUE, *yields])], True)
        for x, ct in zip([*(carry.init for carry in carries), *inner], results, strict=True):
            self._give(cts, x, ct)
