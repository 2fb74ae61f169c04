"""Turns the marks that are left into checks.

Note [Totals]. A check of each addition would keep a total's loop in order. So a total that its loop only adds
to may wrap on the way, and is checked once, afterwards. Beside it the loop sums the upper parts of the same
terms, each `limb` bits shorter than the last, until one sum is too small to wrap. What the lower bits add to
each sum is small too, so each tells whether the one below it is exact.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from loopax._src import ir
from loopax._src.base.dtypes import INT64
from loopax._src.lower.analysis.nest import Nest, Use
from loopax._src.lower.passes.exact.survey import TURNS

_ADVICE = "mask it, as in x & (2**64 - 1), or use a float"
_FAILURES = {
    True: ir.Failure("OverflowError", (f"this Python int does not fit in 64 bits; {_ADVICE}",)),
    False: ir.Failure("OverflowError", (f"this Python int is unsigned, and leaves [0, 2**64); {_ADVICE}",)),
}


@dataclasses.dataclass(frozen=True)
class _Total:
    start: ir.Value  # the carry of the outermost loop
    mark: ir.Op
    limb: int
    limbs: int


def check_marks(program: ir.Program) -> ir.Program:
    marks = [op for op in program.body.find(ir.Apply) if op.kind == "checked"]
    if not marks:
        return program
    totals: dict[ir.Value, _Total] = {}
    if any(map(_is_of_sum, marks)):
        nest = Nest(program)
        for loop in program.body.find(ir.Loop):
            for carry in loop.carries if loop.origin and loop.is_counted and loop.count != ir.FOREVER else ():
                if carry.param.type == INT64 and carry.param not in totals:
                    totals |= _chain(nest, loop, carry)
    return ir.prune(_Check(totals).run(program))


def _is_of_sum(op: ir.Apply) -> bool:
    return op.kind == "checked" and op.args[0].made_by("add_fits", "sub_fits") is not None


def _chain(nest: Nest, loop: ir.Loop, carry: ir.Carry) -> dict[ir.Value, _Total]:
    """The values that a total passes through, if it has a mark and nothing else reads them."""
    members, pending, applied = {carry.param}, [carry.param], dict[ir.Apply, None]()
    while pending:
        for use in nest.uses[pending.pop()]:
            op, into = use
            if use == Use(loop, (carry.param, carry.result)):
                continue
            if isinstance(op, ir.Apply) and op.kind in ("add_fits", "sub_fits"):
                continue
            if isinstance(op, ir.Apply) and (op.kind in ("add", "sub", "select") or _is_of_sum(op)):
                applied[op], into = None, op.results
            elif not (into and isinstance(op, ir.If | ir.Loop) and nest.is_inside(op, loop)):
                return {}
            pending += (new := set(into) - members)
            members |= new
    steps = [op for op in applied if op.kind in ("add", "sub")]
    terms = [x for op in steps for x in op.args if x not in members]
    mark = next(filter(_is_of_sum, applied), None)
    if mark is None or len(terms) != len(steps) or carry.next not in members:
        return {}
    bounds = ir.intervals.Bounds({})

    def turns(step: ir.Op) -> int:
        around = (op for op, _ in nest.paths[step][len(nest.paths[loop]) :] if isinstance(op, ir.Repeat))
        return math.prod(max(bounds(op.count)[1], 1) for op in around)

    count_bits = (min(sum(map(turns, steps)), TURNS) + 1).bit_length()
    term_bits = max(abs(end) for x in terms for end in bounds(x)).bit_length()
    limb = 63 - count_bits
    limbs = max(-((62 - count_bits - term_bits) // limb), 1)
    return dict.fromkeys(members, _Total(carry.param, mark, limb, limbs))


class _Check(ir.Rewriter):
    def __init__(self, totals: dict[ir.Value, _Total]) -> None:
        super().__init__()
        self.totals = totals
        self.uppers: dict[ir.Value, list[ir.Value]] = {}

    def _uppers(self, x: ir.Value, total: _Total) -> list[ir.Value]:
        """The sums that go with a value of a total, or the upper parts of any other."""
        if self.totals.get(x) is total:
            return self.uppers[x]
        if isinstance(x, ir.Undef):
            return [x] * total.limbs
        return [self.b.op("shr", self[x], total.limb * k) for k in range(1, total.limbs + 1)]

    def _beside(self, merged: Sequence[ir.Value], sources: Sequence[ir.Value]) -> list[ir.Value]:
        """What goes with those of the `sources` that become a total where they meet."""
        pairs = zip(merged, sources, strict=True)
        return [z for x, source in pairs if x in self.totals for z in self._uppers(source, self.totals[x])]

    def _split(
        self, merged: Sequence[ir.Value], olds: Sequence[ir.Value], news: list[ir.Value]
    ) -> list[ir.Value]:
        """Takes off the end of `news` what `_beside` gave, for the `olds`."""
        rest = iter(news[len(merged) :])
        for x, old in zip(merged, olds, strict=True):
            if x in self.totals:
                self.uppers[old] = list(itertools.islice(rest, self.totals[x].limbs))
        return news[: len(merged)]

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        b = self.b
        if isinstance(op, ir.If):

            def arm(region: ir.Block) -> list[ir.Value]:
                return [*self.block(region), *self._beside(op.results, region.yields)]

            results = b.if_(self[op.condition], lambda: arm(op.then), lambda: arm(op.other))
            return self._split(op.results, op.results, results)
        if not isinstance(op, ir.Apply):
            return super().rewrite(op)
        if total := self.totals.get(op.result):
            tests = op.args[: op.kind in ir.elementwise.TESTING]
            parts = zip(*(self._uppers(x, total) for x in op.args[len(tests) :]), strict=True)
            self.uppers[op.result] = [
                xs[0] if op.kind == "checked" else b.op(op.kind, *self.values(tests), *xs) for xs in parts
            ]
        if op.kind != "checked":
            return super().rewrite(op)
        if total is None:
            b.check(self[op.args[0]], _FAILURES[op.result.dtype == INT64])
        return [self[op.args[1]]]

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        b, params = self.b, op.body.params[1:]

        def step(i: ir.Value, news: list[ir.Value]) -> list[ir.Value]:
            yields = self.block(op.body, i, *self._split(params, params, news))
            return [*yields, *self._beside(params, op.body.yields[1:])]

        inits = [*self.values(op.inits), *self._beside(params, op.inits)]
        news = b.loop(self[op.count], self[op.go], inits, step, **ir.fields_of(op))
        results = self._split(params, op.results, news)
        for carry, result in zip(op.carries, results, strict=True):
            if (total := self.totals.get(carry.param)) and total.start is carry.param:
                b.location = total.mark.location
                for low, high in itertools.pairwise([result, *self.uppers[carry.result]]):
                    carried = b.op("shr", b.op("sub", low, b.op("shl", high, total.limb)), total.limb)
                    b.check(
                        b.op("eq", b.op("add", high, carried), b.op("shr", low, total.limb)), _FAILURES[True]
                    )
        return results
