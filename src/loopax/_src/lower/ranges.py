"""Interval analysis. It removes needless checks, wraps and 64-bit ops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from loopax._src.lower import intervals
from loopax._src.lower.intervals import Range, hull

_MOST_GUESSES = 3
# Given the same numbers, these give the same number in any dtype that holds them all.
_ANY_WIDTH = {
    *("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor", "shr"),
    *("lt", "le", "eq", "ne", "below", "select", "wrap"),
}
_COMPARISONS = ("lt", "le", "eq", "ne", "below")


def remove_checks(program: ir.Program, given: Mapping[ir.Value, Range] | None = None) -> ir.Program:
    """The result holds for the items whose indices lie in the `given` ranges, or else for all."""
    whole = {i: (0, max(n - 1, 0)) for i, n in zip(program.indices, program.extents, strict=True)}
    return _Ranges({**whole, **(given or {})}).run(program)


class _Ranges(ir.Rewriter):
    """`known` holds the ranges of new values, on the path that is being rewritten."""

    def __init__(self, known: dict[ir.Value, Range]) -> None:
        super().__init__()
        self.known = known
        self.undo: list[tuple[ir.Value, Range]] = []

    def range(self, x: ir.Value) -> Range:
        if isinstance(x, ir.Const) and not dtypes.is_float(x.dtype):
            return int(x.value), int(x.value)
        if isinstance(x, ir.Const) and x.value == x.value and intervals.is_tracked(x.dtype):
            return intervals.flushed((x.value, x.value), x.dtype)
        own = self.known.get(x) or dtypes.extremes(x.dtype)
        if x.dtype == INT64 and (op := x.made_by("convert")) and op.args[0].dtype == INT32:
            narrow = self.range(op.args[0])
            low, high = max(own[0], narrow[0]), min(own[1], narrow[1])
            return (low, high) if low <= high else own
        return own

    def narrow(self, x: ir.Value, low: Any, high: Any) -> None:
        old = self.range(x)
        low, high = max(low, old[0]), min(high, old[1])
        if low > high or (low, high) == old:  # an empty range is a path never taken
            return
        # Not `old`, which may include what this path knows of a narrower value.
        self.undo.append((x, self.known.get(x) or dtypes.extremes(x.dtype)))
        self.known[x] = (low, high)
        if dtypes.is_float(x.dtype):
            return
        # What is learnt of x + c, or of a widened x, is learnt of x.
        if (op := x.made_by("add")) and isinstance(op.args[1], ir.Const):
            c, inner = op.args[1].value, self.range(op.args[0])
            if dtypes.holds(x.dtype, inner[0] + c, inner[1] + c):
                self.narrow(op.args[0], low - c, high - c)
        elif op := x.made_by("convert"):
            source = op.args[0]
            if dtypes.is_int(source.dtype) and dtypes.holds(x.dtype, *self.range(source)):
                self.narrow(source, low, high)

    @contextmanager
    def path(self) -> Iterator[None]:
        mark = len(self.undo)
        yield
        while len(self.undo) > mark:
            x, old = self.undo.pop()
            self.known[x] = old

    def learn(self, c: ir.Value, truth: bool) -> None:
        pending = [(c, truth)]
        while pending:
            c, truth = pending.pop()
            self.narrow(c, int(truth), int(truth))
            op = c.op
            if isinstance(op, ir.If):  # a branch that yields the opposite constant was not taken
                x, y = next((x, y) for result, x, y in op.merges if result is c)
                for is_then, taken, other in ((True, x, y), (False, y, x)):
                    if other == ir.Const(c.dtype, not truth):
                        pending += ((op.condition, is_then), (taken, truth))
            elif not isinstance(op, ir.Apply):
                continue
            elif op.kind == "not":
                pending.append((op.args[0], not truth))
            elif op.kind == ("and" if truth else "or"):
                pending += ((arg, truth) for arg in op.args)
            elif op.kind in _COMPARISONS and dtypes.is_int(op.args[0].dtype):
                self._learn_order(op.kind, op.args[0], op.args[1], truth)
            elif op.kind in ("lt", "le") and op.args[0].dtype in (FLOAT32, FLOAT64):
                self._learn_float_order(op.kind, op.args[0], op.args[1], truth)

    def _learn_float_order(self, kind: str, x: ir.Value, y: ir.Value, truth: bool) -> None:
        """Only from a constant: if the other side could be NaN, a false comparison would say nothing."""
        x, y, is_strict = (x, y, kind == "lt") if truth else (y, x, kind == "le")
        for value, bound, direction in ((x, y, -1), (y, x, 1)):
            if isinstance(bound, ir.Const) and bound.value == bound.value:
                end = intervals.beyond(bound.value, x.dtype, direction) if is_strict else bound.value
                side = (-math.inf, end) if direction < 0 else (end, math.inf)
                self.narrow(value, *intervals.flushed(side, x.dtype))

    def _learn_order(self, kind: str, x: ir.Value, y: ir.Value, truth: bool) -> None:
        if kind in ("eq", "ne"):
            for one, other in ((x, y), (y, x)):
                (low, high), (least, most) = self.range(one), self.range(other)
                if truth == (kind == "eq"):
                    self.narrow(one, least, most)
                elif least == most:
                    self.narrow(one, low + (low == least), high - (high == least))
        elif truth or kind != "below":
            x, y, gap = (x, y, kind != "le") if truth else (y, x, kind == "le")
            self.narrow(x, 0 if kind == "below" else self.range(x)[0], self.range(y)[1] - gap)
            self.narrow(y, self.range(x)[0] + gap, self.range(y)[1])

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

    def _of_result(self, op: ir.Apply, args: list[ir.Value]) -> Range | None:
        if op.kind != "select":
            return intervals.of_result(op, [self.range(arg) for arg in args])
        sides = []
        for truth, x in zip((True, False), args[1:], strict=True):
            with self.path():
                if args[0].made_by(*_COMPARISONS):  # as in a clamp
                    self.learn(args[0], truth)
                sides.append(self.range(x))
        return hull(*sides)

    def _on_floats(self, op: ir.Apply, args: list[ir.Value]) -> ir.Value:
        dtype = op.result.dtype
        is_bounded = op.kind in ("select", "min", "max", "convert") or any(arg in self.known for arg in args)
        found = self._of_result(op, args) if is_bounded else None
        if found and dtype == INT64 and dtypes.holds(INT32, *found):
            result = self.b.convert(args[0], INT32)
        else:
            result = self.b.apply(op, args)
        if found:
            self.narrow(result, *found)
        return self.b.convert(result, dtype)

    def _settled(self, x: ir.Value) -> ir.Value:
        low, high = self.range(x)
        return ir.Const(x.dtype, low) if low == high else x

    def _on_integers(self, op: ir.Apply, args: list[ir.Value]) -> ir.Value:
        ranges, dtype = [self.range(arg) for arg in args], op.result.dtype
        if op.kind == "assume":
            self.narrow(args[0], ranges[1][0], ranges[2][1])
            return args[0]
        found = self._of_result(op, args)
        if found and op.kind in _ANY_WIDTH and dtypes.holds(INT32, *hull(found, *ranges)):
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
        return self._in_32_bits(count, UINT32, INT64) if dtypes.holds(INT32, *self.range(count)) else count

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
