"""The reverse of the elementwise ops that are linear."""

import math

from loopax._src import ir
from loopax._src.autodiff.reverse.sweep import Cotangents, Sweep


def reverse_apply(sweep: Sweep, op: ir.Apply, cts: Cotangents) -> None:
    b, args, ct = sweep.b, op.args, cts.pop(op.result)

    def factor_at(position: int) -> ir.Value:
        return b.convert(sweep.primals[args[position]], ct.dtype)

    def unless_unused(x: ir.Value) -> ir.Value:  # see Note [Unused values]
        return b.op("select", b.op("is_zero", ct), 0, x) if op.result in sweep.guarded else x

    for position, x in enumerate(args):
        if x not in sweep.linear:
            continue
        if op.kind in ("mul", "fma") and position < 2:
            factor = factor_at(1 - position)
            is_finite = isinstance(factor, ir.Const) and math.isfinite(factor.value)
            share = b.op("mul", ct, factor) if is_finite else unless_unused(b.op("mul", ct, factor))
        elif op.kind == "div":
            share = unless_unused(b.op("div", ct, factor_at(1)))
        elif op.kind == "select":
            share = b.op("select", sweep.primals[args[0]], *((ct, 0) if position == 1 else (0, ct)))
        elif op.kind == "neg" or (op.kind, position) == ("sub", 1):
            share = b.op("neg", ct)
        else:
            share = ct
        sweep.give(cts, x, share)
