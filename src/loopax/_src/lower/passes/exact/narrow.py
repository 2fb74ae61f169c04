"""Rewrites a surveyed program without its needless marks and checks, and with 32 bits for what fits them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import INT32, INT64
from loopax._src.ir.intervals import Range
from loopax._src.lower.passes.exact.survey import Survey
from loopax._src.lower.passes.ranges import ANY_WIDTH

_ORDERS = ("lt", "le", "min", "max")


def narrow(program: ir.Program, survey: Survey) -> ir.Program:
    return ir.prune(_Narrow(program, survey).run(program))


def _fits(found: Range | None) -> bool:
    return found is not None and dtypes.holds(INT32, *found)


def _is_inside(found: Range | None) -> bool:
    """Whether a number that saturates at 32 bits cannot have done so."""
    return found is not None and _fits((found[0] - 1, found[1] + 1))


def _is_widened(x: ir.Value) -> bool:
    source = op.args[0].dtype if (op := x.made_by("convert")) else INT64
    return not dtypes.is_float(source) and _fits(dtypes.bounds(source))


def _wide_chains(program: ir.Program, survey: Survey) -> set[Hashable]:
    """The carries that keep 64 bits, and what they pass through. A conversion would hide a reduction."""
    graph, compared, carries = ir.Graph(), set[ir.Value](), list[ir.Carry]()
    for op in program.body.walk():
        graph.link_merges(op)
        if isinstance(op, ir.Loop):
            carries += (carry for carry in op.carries if carry.param.type == INT64)
        elif isinstance(op, ir.Apply) and op.args[-1].dtype == INT64:
            if op.kind in _ORDERS and not all(map(_fits, survey.given[op])):
                compared.update(op.args)
            if op.kind in ("select", "min", "max"):
                graph.link(op.args, op.results)
    fitting = (all(_fits(survey.found.get(x)) for x in (c.param, c.result)) for c in carries)
    return graph.reach(
        c.param for c, fits in zip(carries, fitting, strict=True) if not fits or c.param in compared
    )


class _Narrow(ir.Rewriter):
    def __init__(self, program: ir.Program, survey: Survey) -> None:
        super().__init__()
        self.survey, self.wide = survey, _wide_chains(program, survey)
        self.carried = {x for op in program.body.find(ir.Loop) for x in op.body.params[1:]}
        self.users: defaultdict[ir.Value, list[ir.Op | None]] = defaultdict(list)
        for op in program.body.walk():
            for x in op.operands:
                self.users[x].append(op)
            for x in (x for region in op.regions for x in region.yields):
                self.users[x].append(None)

    def _is_narrow(self, x: ir.Value) -> bool:
        return x.type == INT64 and _fits(self.survey.found.get(x)) and x not in self.wide

    def _as(self, dtype: dtypes.DType, values: Sequence[ir.Value], flags: Sequence[bool]) -> list[ir.Value]:
        return [self.b.convert(x, dtype) if flag else x for x, flag in zip(values, flags, strict=True)]

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if isinstance(op, ir.Apply):
            return [self._apply(op, self.values(op.args))]
        if isinstance(op, ir.Check) and op.failure.error == "OverflowError":
            return super().rewrite(op) if op in self.survey.unproved else []
        if not isinstance(op, ir.If):
            return super().rewrite(op)
        flags = list(map(self._is_narrow, op.results))
        arms = (lambda region=region: self._as(INT32, self.block(region), flags) for region in op.regions)
        return self._as(INT64, self.b.if_(self[op.condition], *arms), flags)

    def _apply(self, op: ir.Apply, args: list[ir.Value]) -> ir.Value:
        b, dtype = self.b, op.result.dtype
        if op.kind == "checked" and (op not in self.survey.unproved or self._is_only_an_index(op)):
            return args[1]
        if op.kind == "distance" and (gap := self._gap(op)) is not None:
            return ir.Const(dtype, max(gap, 0))
        if op.kind == "wrap" and (found := self._carried_range(op.args[0])):
            args = [b.op("assume", args[0], *found), args[1]]
        source = op.args[0].made_by("convert") if op.kind == "assume" else None
        if source and dtypes.is_float(source.args[0].dtype) and self._may_saturate(op.result):
            return b.convert(b.convert(self[source.args[0]], INT32), dtype)
        if op.kind in ANY_WIDTH and args[-1].dtype == INT64 and self.wide.isdisjoint(op.args):
            # Ops on other values stay wide until loops are maps: cut short, they would seem to wrap.
            has_cause = op.kind == "select" or any(map(_is_widened, args))
            fits = op.kind == "select" or all(map(_fits, self.survey.given[op]))
            if has_cause and fits and (dtype != INT64 or self._is_narrow(op.result)):
                return b.convert(b.apply(op, self._as(INT32, args, [x.dtype == INT64 for x in args])), dtype)
        return b.apply(op, args)

    def _gap(self, op: ir.Apply) -> int | None:
        """How far apart the ends of a range are, if that is a constant, as in `range(i, i + 4)`."""
        terms, (start, stop) = ir.linear_form(op.args[1]), self.survey.given[op]
        terms.subtract(ir.linear_form(op.args[0]))
        gap = terms.pop(None, 0)
        if any(terms.values()) or not (start and stop):
            return None
        # It is right at least modulo 2 ** 32, and the ranges may leave one way to be so.
        return gap if gap - 2**32 < stop[0] - start[1] and stop[1] - start[0] < gap + 2**32 else None

    def _carried_range(self, x: ir.Value) -> Range | None:
        """That of an index which is never negative, if it passes through memory or a loop."""
        found = self.survey.found.get(x)
        terms = filter(None, ir.linear_form(x)) if found and found[0] >= 0 else ()
        is_carried = any(isinstance(z.op, ir.Load | ir.Loop | ir.If) or z in self.carried for z in terms)
        return found if is_carried else None

    def _is_only_an_index(self, mark: ir.Apply) -> bool:
        """Whether it is a sum that fails as an index even if it wraps, as one of its terms is modest."""
        test = mark.args[0].made_by("add_fits", "sub_fits")
        if not (test and any(x and max(-x[0], x[1]) < 2**62 for x in self.survey.given[test])):
            return False
        wraps = [op for op in self.users[mark.result] if isinstance(op, ir.Apply) and op.kind == "wrap"]
        ends = (end for op in wraps for end in self.survey.settled[op.result])
        return len(wraps) == len(self.users[mark.result]) and all(0 <= end < 2**60 for end in ends)

    def _may_saturate(self, x: ir.Value) -> bool:
        """Whether all values of `x` past 32 bits fare alike, as when it is an index, or is clamped."""
        if _is_inside(self.survey.settled.get(x)):
            return True
        for op in self.users[x]:
            if not isinstance(op, ir.Apply) or op not in self.survey.given:
                return False
            inside = [_is_inside(found) for found in self.survey.given[op]]
            if all(ok for arg, ok in zip(op.args, inside, strict=True) if arg is x):
                continue
            if op.kind not in (*_ORDERS, "eq", "ne") or not any(inside):
                return False
            if op.result.dtype == INT64 and not self._may_saturate(op.result):
                return False
        return True

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        flags = [self._is_narrow(carry.param) for carry in op.carries]

        def step(i: ir.Value, params: list[ir.Value]) -> list[ir.Value]:
            again, *nexts = self.block(op.body, i, *self._as(INT64, params, flags))
            return [again, *self._as(INT32, nexts, flags)]

        inits = self._as(INT32, self.values(op.inits), flags)
        return self._as(
            INT64, self.b.loop(self[op.count], self[op.go], inits, step, **ir.fields_of(op)), flags
        )
