"""Ops that have a derivative rule of their own. See Note [Custom rules] in ir/ops.py."""

from collections.abc import Callable, Collection, Sequence

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError

Prepare = Callable[[ir.Program], ir.Program]
"""Brings the program of a rule into the form that differentiation expects."""


def float_outputs(op: ir.Custom) -> list[ir.Value]:
    return [buffer for buffer in op.outputs if dtypes.is_float(buffer.dtype)]


def only_reverse(op: ir.Custom) -> KernelError:
    return KernelError(
        f"The custom_vjp rule in `{op.rule.name}` is not plainly linear, so it gives only first derivatives, "
        "in reverse mode.",
        "Use jax.grad or jax.vjp once, or give the function a jax.custom_jvp rule.",
        op.location,
    )


def drop_rules(program: ir.Program, kept: Collection[ir.CustomRule] = ()) -> ir.Program:
    """Inlines the calls whose rule will not be needed again."""
    return _Drop(kept).run(program) if program.body.has(ir.Custom) else program


class _Drop(ir.Rewriter):
    def __init__(self, kept: Collection[ir.CustomRule]) -> None:
        super().__init__()
        self.kept = kept

    def rewrite(self, op: ir.Op) -> Sequence[ir.Value]:
        is_dropped = isinstance(op, ir.Custom) and op.rule.jvp and op.rule not in self.kept
        return self.block(op.regions[0]) if is_dropped else super().rewrite(op)


def check_runnable(program: ir.Program) -> None:
    for op in program.body.find(ir.Custom):
        raise only_reverse(op)
