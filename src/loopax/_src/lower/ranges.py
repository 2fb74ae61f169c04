"""Interval analysis of integers and bools. It removes needless checks, wraps and 64-bit ops."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import INT32, INT64

Range = tuple[int, int]
_EITHER, _FALSE, _TRUE = (0, 1), (0, 0), (1, 1)
_MOST_GUESSES = 3
# Given the same numbers, these give the same number in any dtype that holds them all.
_ANY_WIDTH = {
    *("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "and", "or", "xor", "shr"),
    *("lt", "le", "eq", "ne", "below", "select", "wrap"),
}


def remove_checks(program: ir.Program, given: Mapping[ir.Value, Range] | None = None) -> ir.Program:
    """The result holds for the items whose indices lie in the `given` ranges, or else for all."""
    whole = {i: (0, n - 1) for i, n in zip(program.indices, program.extents, strict=True)}
    return _Ranges({**whole, **(given or {})}).run(program)


def _corners(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    def rule(x: Range, y: Range) -> Range:
        values = [function(*corner) for corner in itertools.product(x, y)]
        return min(values), max(values)

    return rule


def _hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _less(x: Range, y: Range, gap: int) -> Range:
    return _TRUE if x[1] + gap <= y[0] else _FALSE if x[0] + gap > y[1] else _EITHER


def _equal(x: Range, y: Range) -> Range:
    return _FALSE if x[1] < y[0] or y[1] < x[0] else _TRUE if x[0] == x[1] == y[0] == y[1] else _EITHER


def _negated(x: Range) -> Range:
    return 1 - x[1], 1 - x[0]


def _wrap(x: Range, n: Range) -> Range:
    if x[1] < 0:
        return x[0] + n[0], x[1] + n[1]
    return x if x[0] >= 0 else (min(x[0] + n[0], 0), max(x[1], n[1] - 1))


def _and(x: Range, y: Range) -> Range | None:
    highs = [high for low, high in (x, y) if low >= 0]
    return (0, min(highs)) if highs else None


def _or(x: Range, y: Range) -> Range | None:
    return (0, (1 << max(x[1], y[1]).bit_length()) - 1) if min(x[0], y[0]) >= 0 else None


def _shift(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range | None]:
    return lambda x, n: _corners(function)(x, n) if n[0] >= 0 and n[1] < 64 else None


_RULES: dict[str, Callable[..., Range | None]] = {
    "add": _corners(operator.add),
    "sub": _corners(operator.sub),
    "mul": _corners(operator.mul),
    "min": _corners(min),
    "max": _corners(max),
    "neg": lambda x: (-x[1], -x[0]),
    "abs": lambda x: (max(x[0], -x[1], 0), max(x[1], -x[0])),
    "floordiv": lambda x, y: _corners(operator.floordiv)(x, y) if y[0] > 0 else None,
    "div": lambda x, y: _corners(operator.floordiv)(x, y) if y[0] > 0 and x[0] >= 0 else None,
    "mod": lambda x, y: (0, y[1] - 1) if y[0] > 0 else None,
    "rem": lambda x, y: (0 if x[0] >= 0 else 1 - y[1], y[1] - 1) if y[0] > 0 else None,
    "and": _and,
    "or": _or,
    "xor": _or,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "lt": lambda x, y: _less(x, y, 1),
    "le": lambda x, y: _less(x, y, 0),
    "eq": _equal,
    "ne": lambda x, y: _negated(_equal(x, y)),
    "below": lambda x, n: _TRUE if x[0] >= 0 and x[1] < n[0] else _EITHER,
    "select": lambda c, x, y: _hull(x, y),
    "convert": lambda x: x,
    "wrap": _wrap,
    "distance": lambda start, stop: (max(stop[0] - start[1], 0), max(stop[1] - start[0], 0)),
}


class _Ranges(ir.Rewriter):
    """`known` holds the ranges of new values, on the path that is being rewritten."""

    def __init__(self, known: dict[ir.Value, Range]) -> None:
        super().__init__()
        self.known = known
        self.undo: list[tuple[ir.Value, Range]] = []

    def range(self, x: ir.Value) -> Range:
        if isinstance(x, ir.Const):
            return int(x.value), int(x.value)
        own = self.known.get(x) or dtypes.bounds(x.dtype)
        if x.dtype == INT64 and (op := x.made_by("convert")) and op.args[0].dtype == INT32:
            narrow = self.range(op.args[0])
            low, high = max(own[0], narrow[0]), min(own[1], narrow[1])
            return (low, high) if low <= high else own
        return own

    def narrow(self, x: ir.Value, low: int, high: int) -> None:
        old = self.range(x)
        low, high = max(low, old[0]), min(high, old[1])
        if low > high or (low, high) == old:  # an empty range is a path never taken
            return
        self.undo.append((x, old))
        self.known[x] = (low, high)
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
            if op is None:
                continue
            if op.kind == "not":
                pending.append((op.args[0], not truth))
            elif op.kind == ("and" if truth else "or"):
                pending += ((arg, truth) for arg in op.args)
            elif op.kind == "if":  # a branch that yields the opposite constant was not taken
                yields = [region.yields[op.results.index(c)] for region in op.regions]
                for taken in (0, 1):
                    if yields[1 - taken] == ir.Const(c.dtype, not truth):
                        pending += ((op.args[0], taken == 0), (yields[taken], truth))
            elif op.kind in ("lt", "le", "eq", "ne", "below") and dtypes.is_int(op.args[0].dtype):
                self._learn_order(op.kind, op.args[0], op.args[1], truth)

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
        if op.kind == "if":
            return self._if(op)
        if op.kind == "check":
            ok = self._settled(self[op.args[0]])
            self.b.check(ok, op.attr, *self.values(op.args[1:]))
            self.learn(ok, True)
            return []
        if op.kind in ir.ELEMENTWISE and not any(dtypes.is_float(x.dtype) for x in (*op.args, *op.results)):
            return [self._elementwise(op, self.values(op.args))]
        return super().rewrite(op)

    def _settled(self, x: ir.Value) -> ir.Value:
        low, high = self.range(x)
        return ir.Const(x.dtype, low) if low == high else x

    def _elementwise(self, op: ir.Op, args: list[ir.Value]) -> ir.Value:
        ranges, dtype = [self.range(arg) for arg in args], op.results[0].dtype
        if op.kind == "assume":
            self.narrow(args[0], ranges[1][0], ranges[2][1])
            return args[0]
        found = _RULES[op.kind](*ranges) if op.kind in _RULES else None
        found = found if found and dtypes.holds(dtype, *found) else None  # otherwise it may wrap
        if found and op.kind in _ANY_WIDTH and dtypes.holds(INT32, *_hull(found, *ranges)):
            args = [self._in_32_bits(arg) for arg in args]
        result = self._cheaper(op.kind, args, ranges) or self.b.op(op.kind, *args, attr=op.attr)
        if found:
            self.narrow(result, *found)
        return self.b.convert(self._settled(result), dtype)

    def _in_32_bits(self, x: ir.Value) -> ir.Value:
        """`x`, which must fit. With x64 on, this halves the registers that index arithmetic takes."""
        if x.dtype != INT64:
            return x
        narrow = self.b.convert(x, INT32)
        self.narrow(narrow, *self.range(x))
        return narrow

    def _cheaper(self, kind: str, args: list[ir.Value], ranges: list[Range]) -> ir.Value | None:
        b, x = self.b, args[0]
        if kind in ("wrap", "abs") and ranges[0][0] >= 0:
            return x
        if kind == "wrap" and ranges[0][1] < 0:
            return b.op("add", *args)
        if kind in ("min", "max") and (order := _less(ranges[0], ranges[1], 0)) != _EITHER:
            return args[(order == _TRUE) == (kind == "max")]
        if kind in ("floordiv", "mod") and ranges[0][0] >= 0 and ranges[1][0] > 0:
            if kind == "mod" and ranges[0][1] < ranges[1][0]:
                return x
            if kind == "mod" and ranges[0][1] < 2 * ranges[1][0]:
                return b.op("select", b.op("lt", *args), x, b.op("sub", *args))
            unsigned = dtypes.int_type(x.dtype.itemsize, signed=False)
            plain = b.op("div" if kind == "floordiv" else "rem", *(b.convert(arg, unsigned) for arg in args))
            return b.convert(plain, x.dtype)
        return None

    def _if(self, op: ir.Op) -> Sequence[ir.Value]:
        c = self._settled(self[op.args[0]])
        found: list[list[Range]] = [[] for _ in op.results]

        def arm(truth: bool) -> list[ir.Value]:
            with self.path():
                self.learn(c, truth)
                yields = self.block(op.regions[not truth])
                for ranges, x in zip(found, yields, strict=True):
                    if not dtypes.is_float(x.dtype) and not isinstance(x, ir.Undef):
                        ranges.append(self.range(x))
            return yields

        results = self.b.if_(c, lambda: arm(True), lambda: arm(False))
        for result, ranges, *yields in zip(results, found, *(r.yields for r in op.regions), strict=True):
            # With nothing on the other side, the result may be an older value, of which less is known.
            is_older = result in self.values(yields) and not isinstance(c, ir.Const)
            if ranges and not is_older:
                self.narrow(result, *_hull(*ranges))
        return results

    def _loop(self, op: ir.Op) -> list[ir.Value]:
        b, (body,) = self.b, op.regions
        count, go, *inits = self.values(op.args)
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

        return taken(b.loop(count, go, held(inits), step, op.attr))

    def _iteration(
        self, body: ir.Block, count: ir.Value, i: ir.Value, params: list[ir.Value]
    ) -> list[ir.Value]:
        self.bind(body.params, [i, *params])
        self.narrow(i, 0, self.range(count)[1] - 1)
        return self.block(body)

    def _invariants(self, body: ir.Block, count: ir.Value, inits: list[ir.Value]) -> dict[int, Range]:
        """Ranges that carries of an innermost loop never leave, as the ends of a binary search do not.

        The guess is the span of where they all start. It is tried on a copy of the body that is thrown away.
        """
        kinds = {op.kind for op in body.walk()}
        starts = {k: x for k, x in enumerate(inits) if dtypes.is_int(x.dtype) and not isinstance(x, ir.Undef)}
        if not starts or "loop" in kinds or "check" not in kinds:
            return {}
        span = _hull(*map(self.range, starts.values()))
        guess = {k: span for k, x in starts.items() if dtypes.holds(x.dtype, *span)}
        for _ in range(_MOST_GUESSES):
            with self.b.inside() as scope, self.path():
                params = [scope.param(x.type) for x in inits]
                for k in guess:
                    self.narrow(params[k], *span)
                nexts = self._iteration(body, count, scope.param(count.dtype), params)[1:]
                kept = {k: span for k in guess if _hull(span, self.range(nexts[k])) == span}
            if kept == guess or not kept:
                return kept
            guess = kept
        return {}
