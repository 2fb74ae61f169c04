"""Interval analysis. It removes needless checks, wraps and 64-bit ops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import INT32, INT64, UINT32, UINT64, DType
from loopax._src.ir import intervals
from loopax._src.ir.intervals import Range, hull
from loopax._src.lower.analysis.facts import Facts

_MOST_GUESSES = 3
# Given the same numbers, these give the same number in any dtype that holds them all.
ANY_WIDTH = {
    *("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor", "shr"),
    *("lt", "le", "eq", "ne", "below", "select", "wrap"),
}


def remove_checks(program: ir.Program, given: Mapping[ir.Value, Range] | None = None) -> ir.Program:
    """The result holds for the items whose indices lie in the `given` ranges, or else for all."""
    whole = {i: (0, max(n - 1, 0)) for i, n in zip(program.indices, program.extents, strict=True)}
    return _Ranges({**whole, **(given or {})}).run(program)


class _Ranges(ir.Rewriter, Facts):
    """Its facts are of new values, on the path that is being rewritten."""

    def __init__(self, known: dict[ir.Value, Range]) -> None:
        ir.Rewriter.__init__(self)
        Facts.__init__(self, known)

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.If):
            return self._if(op)
        if isinstance(op, ir.Check):
            ok = self._settled(self[op.ok])
            self.b.check(ok, op.failure, *self.values(op.values))
            self.learn(ok, True)
            return []
        if not isinstance(op, ir.Apply):
            return super().rewrite(op)
        has_floats = any(dtypes.is_float(x.dtype) for x in (*op.args, *op.results))
        return [(self._on_floats if has_floats else self._on_integers)(op, self.values(op.args))]

    def _on_floats(self, op: ir.Apply, args: list[ir.Value]) -> ir.Value:
        dtype, (found, is_number) = op.result.dtype, self.of_floats(op, args)
        if dtype == dtypes.BOOL and found == intervals.TRUE:
            return ir.TRUE
        if found and dtype == INT64 and dtypes.holds(INT32, *found):
            result = self.b.convert(args[0], INT32)
        else:
            result = self.b.apply(op, args)
        if found:
            self.narrow(result, *found)
        if is_number:
            self.numbers[result] = None
        return self.b.convert(result, dtype)

    def _settled(self, x: ir.Value) -> ir.Value:
        low, high = self.range(x)
        return ir.Const(x.dtype, low) if low == high else x

    def _on_integers(self, op: ir.Apply, args: list[ir.Value]) -> ir.Value:
        ranges, dtype = [self.range(arg) for arg in args], op.result.dtype
        if op.kind == "assume":
            self.narrow(args[0], ranges[1][0], ranges[2][1])
            return args[0]
        found = self.of_result(op, args)
        if found and op.kind in ANY_WIDTH and dtypes.holds(INT32, *hull(found, *ranges)):
            args = [self._in_32_bits(arg, INT64) for arg in args]
        result = self._cheaper(op.kind, args, ranges) or self.b.apply(op, args)
        if found:
            self.narrow(result, *found)
        return self.b.convert(self._settled(result), dtype)

    def _in_32_bits(self, x: ir.Value, *wide: DType) -> ir.Value:
        """`x`, which must fit. With x64 on, this halves the registers that index arithmetic takes."""
        if x.dtype not in wide:
            return x
        narrow = self.b.convert(x, INT32)
        self.narrow(narrow, *self.range(x))
        return narrow

    def _cheaper(self, kind: str, args: list[ir.Value], ranges: list[Range]) -> ir.Value | None:
        b, x = self.b, args[0]
        if kind in ("wrap", "abs") and ranges[0][0] >= 0:
            return x
        if kind == "wrap" and -ranges[1][0] <= ranges[0][0] and ranges[0][1] < 0:
            return b.op("add", *args)
        if kind in ("min", "max") and (order := intervals.less(ranges[0], ranges[1], 0)) != intervals.EITHER:
            return args[(order == intervals.TRUE) == (kind == "max")]
        if kind in ("floordiv", "mod") and ranges[0][0] >= 0 and ranges[1][0] > 0:
            if kind == "mod" and ranges[0][1] < ranges[1][0]:
                return x
            if kind == "mod" and ranges[0][1] < 2 * ranges[1][0]:
                return b.op("select", b.op("lt", *args), x, b.op("sub", *args))
            unsigned = dtypes.int_type(x.dtype.itemsize, signed=False)
            plain = b.op("div" if kind == "floordiv" else "rem", *(b.convert(arg, unsigned) for arg in args))
            return b.convert(plain, x.dtype)
        return None

    def _if(self, op: ir.If) -> Sequence[ir.Value]:
        c = self._settled(self[op.condition])
        found: list[list[Range]] = [[] for _ in op.results]

        def arm(truth: bool) -> list[ir.Value]:
            with self.path():
                self.learn(c, truth)
                yields = self.block(op.then if truth else op.other)
                for ranges, x in zip(found, yields, strict=True):
                    if not isinstance(x, ir.Undef):
                        ranges.append(self.range(x))
            return yields

        results = self.b.if_(c, lambda: arm(True), lambda: arm(False))
        for result, ranges, *yields in zip(results, found, *(r.yields for r in op.regions), strict=True):
            # With nothing on the other side, the result may be an older value, of which less is known.
            is_older = result in self.values(yields) and not isinstance(c, ir.Const)
            if ranges and not is_older:
                self.narrow(result, *hull(*ranges))
        return results

    def _fields(self, op: ir.Repeat) -> dict[str, Any]:
        """The fields of `op`, with what is known of its count."""
        count = self[op.count]
        most = min(self.range(count)[1], op.bound or math.inf)
        return {**ir.fields_of(op), "bound": max(most, 0) if most < 2**31 - 1 else None}

    def _count(self, op: ir.Repeat) -> ir.Value:
        """The count, as an int32 where it fits: indices then follow from the counter with no conversion."""
        count = self[op.count]
        low, high = self.range(count)
        if low < -(2**31) and 0 <= high < 2**31:
            self.narrow(count := self.b.op("max", count, 0), 0, high)
        return (
            self._in_32_bits(count, UINT32, INT64, UINT64)
            if dtypes.holds(INT32, *self.range(count))
            else count
        )

    def map(self, op: ir.Map) -> list[ir.Value]:
        b = self.b
        count, inits, fields = self._count(op), self.values(op.inits), self._fields(op)

        def body(i: ir.Value) -> list[ir.Value]:
            with self.path():
                self.narrow(i, 0, (fields["bound"] or self.range(count)[1]) - 1)
                return self.block(op.body, b.convert(i, op.counter.dtype))

        results = b.map(count, body, list(zip(op.kinds, inits, strict=True)), **fields)
        for kind, init, result in zip(op.kinds, inits, results, strict=True):
            if kind in ir.reductions.SEARCHES and result is not init:
                self.narrow(result, *hull(self.range(init), (0, max(self.range(count)[1] - 1, 0))))
        return results

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        b, body = self.b, op.body
        count, go, inits = self._count(op), self[op.go], self.values(op.inits)
        bounds = self._invariants(body, count, inits)

        def held(values: Sequence[ir.Value]) -> list[ir.Value]:
            fits = (k in bounds and dtypes.holds(INT32, *bounds[k]) for k in range(len(values)))
            return [
                b.convert(x, INT32) if fit and x.dtype == INT64 else x
                for x, fit in zip(values, fits, strict=True)
            ]

        def taken(values: Sequence[ir.Value]) -> list[ir.Value]:
            for k, bound in bounds.items():
                self.narrow(values[k], *bound)
            return [b.convert(x, init.dtype) for x, init in zip(values, inits, strict=True)]

        def step(i: ir.Value, params: list[ir.Value]) -> list[ir.Value]:
            with self.path():
                again, *nexts = self._iteration(body, count, i, taken(params))
                return [again, *held(nexts)]

        return taken(b.loop(count, go, held(inits), step, **self._fields(op)))

    def _iteration(
        self, body: ir.Block, count: ir.Value, i: ir.Value, params: list[ir.Value]
    ) -> list[ir.Value]:
        self.narrow(i, 0, self.range(count)[1] - 1)
        return self.block(body, self.b.convert(i, body.params[0].dtype), *params)

    def _invariants(self, body: ir.Block, count: ir.Value, inits: list[ir.Value]) -> dict[int, Range]:
        """Ranges that carries of an innermost loop never leave, as the ends of a binary search do not.

        The guess is the span of where they all start. It is tried on a copy of the body that is thrown away.
        """
        starts = {k: x for k, x in enumerate(inits) if dtypes.is_int(x.dtype) and not isinstance(x, ir.Undef)}
        if not starts or body.has(ir.Repeat) or not body.has(ir.Check):
            return {}
        span = hull(*map(self.range, starts.values()))
        guess = {k: span for k, x in starts.items() if dtypes.holds(x.dtype, *span)}
        for _ in range(_MOST_GUESSES):
            with self.b.inside() as scope, self.path():
                params = [scope.param(x.type) for x in inits]
                for k in guess:
                    self.narrow(params[k], *span)
                nexts = self._iteration(body, count, scope.param(count.dtype), params)[1:]
                kept = {k: span for k in guess if hull(span, self.range(nexts[k])) == span}
            if kept == guess or not kept:
                return kept
            guess = kept
        return {}
