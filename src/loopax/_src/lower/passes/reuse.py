"""Carries into a loop's next iteration what this one has computed for it.

A `while` loop tests its condition at the end of each iteration. In `while abs(f(x)) > tol: x -= f(x) / g(x)`,
or `while left[node] >= 0: node = left[node]`, the body then starts by repeating that work.
"""

from collections.abc import Hashable, Iterable, Sequence

from loopax._src import ir
from loopax._src.base.dtypes import BOOL

_LEAST_CYCLES = 4  # a carry takes a register, so less is computed again
_LOAD_CYCLES = 4


def reuse_across_iterations(program: ir.Program) -> ir.Program:
    repeats = {op: found for op in program.body.find(ir.Loop) if (found := _repeats(op))}
    return ir.prune(_Reuse(repeats).run(program)) if repeats else program


def _key(op: ir.Op, operands: Iterable[ir.Value]) -> Hashable:
    return op.kind if isinstance(op, ir.Apply) else "load", op.results[0].dtype, *operands


def _repeats(loop: ir.Loop) -> dict[ir.Op, ir.Value]:
    """For ops that only carries and outer values decide: the value that they will give next time."""
    if loop.is_counted:
        return {}
    body = loop.body
    inside = ir.homes(body)
    done = {_key(op, op.operands): op.results[0] for op in body.ops if ir.is_pure(op)}
    ahead = {carry.param: carry.next for carry in loop.carries}
    found: dict[ir.Op, ir.Value] = {}
    for op in body.walk():
        if ir.is_pure(op) and all(arg in ahead or arg not in inside for arg in op.operands):
            later = done.get(_key(op, (ahead.get(arg, arg) for arg in op.operands)))
            if later is not None:
                found[op] = ahead[op.results[0]] = later
    return {op: later for op, later in found.items() if later is not op.results[0]}


class _Reuse(ir.Rewriter):
    def __init__(self, repeats: dict[ir.Loop, dict[ir.Op, ir.Value]]) -> None:
        super().__init__()
        self.repeats = repeats
        self.carried: dict[ir.Op, ir.Value] = {}

    def _first_values(self, loop: ir.Loop) -> dict[ir.Op, ir.Value]:
        """The ops that are worth a carry, with what they give in the first iteration."""
        first = {carry.param: self[carry.init] for carry in loop.carries}
        inside, chosen = ir.homes(loop.body), {}
        cycles: dict[ir.Value, int] = {}
        for op in self.repeats[loop]:
            if any(arg in inside and arg not in first for arg in op.operands):
                continue
            args, (result,) = [first.get(arg) or self[arg] for arg in op.operands], op.results
            value: ir.Value | None
            if isinstance(op, ir.Apply):
                value, own = self.b.apply(op, args), ir.ELEMENTWISE[op.kind].cost
            else:  # a load is safe only if it has run already
                value, own = self.b.find("load", tuple(args), result.dtype), _LOAD_CYCLES
            if value is not None:
                first[result], cycles[result] = value, own + sum(cycles.get(arg, 0) for arg in op.operands)
                if cycles[result] >= _LEAST_CYCLES and result.dtype != BOOL:
                    chosen[op], cycles[result] = value, 0
        return chosen

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if op in self.carried:
            return [self.carried[op]]
        if not isinstance(op, ir.Loop) or op not in self.repeats:
            return super().rewrite(op)
        body, extra = op.body, self._first_values(op)

        def step(i: ir.Value, params: list[ir.Value]) -> list[ir.Value]:
            self.bind(body.params, [i, *params])
            self.carried.update(zip(extra, params[len(op.results) :], strict=True))
            return [*self.block(body), *(self[self.repeats[op][repeated]] for repeated in extra)]

        count, go, *inits = self.values(op.operands)
        return self.b.loop(count, go, [*inits, *extra.values()], step, **ir.fields_of(op))[: len(op.results)]
