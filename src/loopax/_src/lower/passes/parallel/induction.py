"""An integer that every iteration steps by the same amount, as `k += 1` does, follows from the counter."""

from loopax._src import ir
from loopax._src.base import dtypes


def close_counters(program: ir.Program) -> ir.Program:
    for _ in range(3):  # an outer loop's step shows once those of its inner loops are closed
        steps = {op: found for op in program.body.find(ir.Loop) if (found := _steps(op))}
        if not steps:
            break
        program = ir.prune(_Close(steps).run(program))
    return program


def _steps(loop: ir.Loop) -> dict[ir.Carry, ir.affine.Terms]:
    found = {}
    for carry in loop.carries if loop.origin and loop.is_counted and loop.count != ir.FOREVER else ():
        if dtypes.is_int(carry.param.dtype) and carry.next.made_by("add", "sub"):
            terms = _sum(carry.next)
            if terms.pop(carry.param, 0) == 1 and (
                not any(terms) or ir.homes(loop.body).keys().isdisjoint(terms)
            ):
                found[carry] = terms
    return found


def _sum(x: ir.Value) -> ir.affine.Terms:
    """Unlike `linear_form`, it stops at conversions, so it holds even if the sum wraps."""
    terms = ir.affine.Terms()
    for _ in range(32):
        if (op := x.made_by("add", "sub")) is None:
            break
        x, step = op.args
        key, factor = (None, step.value) if isinstance(step, ir.Const) else (step, 1)
        terms[key] += factor if op.kind == "add" else -factor
    terms[x] += 1
    return terms


class _Close(ir.Rewriter):
    def __init__(self, steps: dict[ir.Loop, dict[ir.Carry, ir.affine.Terms]]) -> None:
        super().__init__()
        self.steps = steps

    def loop(self, op: ir.Loop) -> list[ir.Value]:
        if op not in self.steps:
            return super().loop(op)
        b, count = self.b, self[op.count]
        steps = {
            carry: ir.affine.evaluate(b, ((x and self[x], k) for x, k in terms.items()), carry.param.dtype)
            for carry, terms in self.steps[op].items()
        }
        others = [carry for carry in op.carries if carry not in steps]

        def after(n: ir.Value) -> list[ir.Value]:
            return [
                b.op("add", self[carry.init], b.op("mul", b.convert(n, step.dtype), step))
                for carry, step in steps.items()
            ]

        def body(i: ir.Value, params: list[ir.Value]) -> list[ir.Value]:
            self.bind((carry.param for carry in (*steps, *others)), [*after(i), *params])
            return [self.block(op.body, i)[0], *(self[carry.next] for carry in others)]

        results = b.loop(count, ir.TRUE, [self[carry.init] for carry in others], body, **ir.fields_of(op))
        self.bind((carry.result for carry in (*steps, *others)), [*after(b.op("max", count, 0)), *results])
        return self.values(op.results)
