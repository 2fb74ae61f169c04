"""Binds the launch of a traced kernel.

Note [Direct calls]. When a program fails, JAX loses all its results, and with them the memory of every Ref
that it was given. A call that no transformation encloses need not fail in XLA. If it has Refs, its launch
gives the message as one more result, and Python waits for that and raises it. Such a launch has a primitive
of its own, with no rules, which can also take 64-bit NumPy arrays as pairs of words while x64 is off.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import mlir, xla

from loopax._src import frontend, ir
from loopax._src.base import partitioner, platforms, trees
from loopax._src.primitive import placement, printing, rules, run
from loopax._src.primitive.launch import Launch, Port, prepare
from loopax._src.runtime import host

with jax.ensure_compile_time_eval():  # the import itself may be under a transformation
    _UNTRANSFORMED = get_opaque_trace_state()


def is_direct() -> bool:
    return get_opaque_trace_state() == _UNTRANSFORMED


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["leaves", "written", "message"],
    meta_fields=["tree", "has_checks", "has_open"],
)
@dataclasses.dataclass
class Outcome:
    """What leaves `jax.jit` where a kernel's result alone would not do."""

    leaves: list[Any]
    tree: trees.Tree
    written: Sequence[Any] = ()
    message: Any = None
    has_checks: bool = False
    has_open: bool = False

    def value(self) -> Any:
        value = self.tree.unflatten(self.leaves)
        if not self.has_open:
            return value
        parts, tree = trees.flatten(value, frontend.is_open)
        return tree.unflatten(x.value() if frontend.is_open(x) else x for x in parts)

    def raise_failure(self) -> None:
        __tracebackhide__ = True
        if self.message is None:
            return
        # Only the CPU can fail with no check, as by Ctrl-C, so a GPU is not waited for.
        may_fail = self.has_checks or next(iter(self.message.devices())).platform == "cpu"
        if may_fail and (message := np.asarray(self.message))[0]:
            text = message.tobytes().partition(b"\0")[0].decode(errors="replace")
            raise jax.errors.JaxRuntimeError(f"INVALID_ARGUMENT: {text}")


def launch(traced: frontend.Traced, on_error: str, tape_bytes: int | None, catches: bool) -> Any:
    """The kernel's result, or an `Outcome`."""
    program, count = traced.program, len(traced.operands)
    summed = {output for output, is_sum in zip(program.params[count:], traced.summed, strict=True) if is_sum}
    shared, own = (None,) * len(program.extents), tuple(range(len(program.extents)))
    ports = tuple(
        Port(param, ir.Layout(shape, shared if param.buffer.kind == "in" or param in summed else own))
        for param, shape in zip(program.params, traced.shapes, strict=True)
    )
    prepared, operands = prepare(program, summed), traced.operands
    whole = Launch(prepared, ports, program.extents, on_error, tape_bytes, traced.updates)
    primitive = direct_p if catches and whole.results else rules.launch_p
    if prepared.body.has(ir.Print):
        found = printing.bind(primitive, whole, operands)
    else:
        found = primitive.bind(*placement.align(operands), launch=whole) if whole.results else []
    if primitive is not direct_p:
        leaves, _ = traced.finish(found)
        return traced.tree.unflatten(leaves) if traced.tree.is_jaxs else Outcome(leaves, traced.tree)
    *outputs, message = found
    leaves, written = traced.finish(outputs)
    return Outcome(leaves, traced.tree, written, message, prepared.body.has(ir.Check), traced.has_open)


direct_p = Primitive("loopax_direct")
direct_p.multiple_results = True
direct_p.def_impl(functools.partial(xla.apply_primitive, direct_p))


@direct_p.def_abstract_eval
def _result_types(*operands: Any, launch: Launch) -> list[Any]:
    olds = {k: operands[old] for k, old in launch.updated.items()}
    types = [*(olds.get(k, launch.type_of(port)) for k, port in enumerate(launch.results)), run.MESSAGE]
    return [placement.array_type(x, [None] * x.ndim, operands) for x in types]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, launch: Launch) -> Any:
    def lower_for(platform: str, ctx: Any, *operands: Any) -> Any:
        whole = ctx.replace(avals_in=list(map(placement.anywhere, ctx.avals_in)))
        with host.for_kernel(platform, ctx):
            return mlir.lower_fun(functools.partial(run.catching, platform, launch))(whole, *operands)

    name = f"The loopax kernel {launch.name}"
    return partitioner.constrain(ctx, platforms.lower_for_each(name, lower_for, ctx, operands))


mlir.register_lowering(direct_p, _lower, cacheable=False)
