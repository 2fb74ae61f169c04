"""Linear calls that have a transpose rule of their own. See Note [Custom rules] in ir/ops.py.

A solver is linear in its right-hand side, though its steps, which test for convergence, are not.
"""

import functools
from collections.abc import Collection, Hashable, Sequence

from loopax._src import ir
from loopax._src.autodiff import custom, flow


def use_transposes(program: ir.Program, flipped: Collection[ir.Value]) -> ir.Program:
    """Each such call that the flipped inputs reach becomes one that is known only by its transpose."""
    rules = {op.rule for op in program.body.find(ir.Custom) if op.rule.flip}
    if not (rules and flipped):
        return program
    program = custom.drop_rules(program, rules)
    inputs = [param for param in flipped if param.buffer.kind == "in"]
    return _Flip(flow.dependents(program, inputs, lambda op: op.args)).run(program)


class _Flip(ir.Rewriter):
    def __init__(self, linear: set[Hashable]) -> None:
        super().__init__()
        self.linear = linear

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        if not isinstance(op, ir.Custom) or op.rule.flip is None or self.linear.isdisjoint(op.inputs):
            return super().rewrite(op)
        b, outputs = self.b, tuple(self.values(op.outputs))
        b.location = op.location
        moving = tuple(k for k, x in enumerate(op.inputs) if x in self.linear)
        fixed = [self[x] for x in op.inputs if x not in self.linear]
        residuals = [b.alloc(x.dtype, x.buffer.size) for x in fixed]
        with b.inside() as scope:
            for x in outputs:
                b.repeat(x.buffer.size, lambda i, x=x: b.store(x, i, ir.Const(x.dtype, 0)))
        rule = ir.CustomRule(op.rule.name, None, functools.partial(op.rule.flip, moving), len(fixed))
        inputs = (*residuals, *(self[op.inputs[k]] for k in moving))
        b.emit(ir.Custom(rule, inputs, outputs, scope.finish(), location=op.location))
        for residual, x in zip(residuals, fixed, strict=True):
            b.copy(residual, x)
        return []
