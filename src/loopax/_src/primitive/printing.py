"""The primitive that does a kernel's prints.

Note [Printing]. A launch may run an item on any lane or thread, run it again after a failure, or on the way
to a derivative. So no launch prints. A kernel that does is split once it is prepared, when its rounding is
fixed. One part keeps the results, and is an ordinary launch. The other keeps the prints and the checks: a
callback runs it on the host, an item at a time, and Python formats what it sends. That serves both devices.
The launch takes the callback's result as an operand, so the lines are out before it can fail or hang.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from loopax._src import ir, lower
from loopax._src.base import dtypes, side_effect
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.primitive import placement, rules
from loopax._src.primitive.launch import Launch, Port
from loopax._src.runtime import direct, payload

_DONE = np.int32(0)

print_p = Primitive("loopax_print")


@print_p.def_impl
def _print_now(*operands: Any, launch: Launch) -> Any:
    """It waits, so that an error comes before anything else is started."""
    return xla.apply_primitive(print_p, *operands, launch=launch).block_until_ready()


def print_first(launch: Launch, operands: Sequence[Any]) -> tuple[Launch, list[Any]]:
    """Does the prints of `launch`. Gives the launch and the operands that do the rest."""
    inputs = launch.with_ports(launch.operands)
    program = ir.prune(dataclasses.replace(launch.program, params=tuple(x.param for x in inputs.ports)))
    done = print_p.bind(*placement.align(operands), launch=dataclasses.replace(inputs, program=program))
    port = Port(ir.Value(ir.Buffer(dtypes.INT32, 1, "in")), ir.Layout((), (None,) * len(launch.sizes)))
    ports = (port, *launch.ports)
    silent = dataclasses.replace(lower.without_prints(launch.program), params=tuple(x.param for x in ports))
    return dataclasses.replace(launch, program=silent, ports=ports), [done, *operands]


@print_p.def_effectful_abstract_eval
def _result_type(*operands: Any, launch: Launch) -> tuple[Any, set[Any]]:
    return placement.array_type(_DONE, (), operands), {side_effect.printing()}


def _batch(operands: Sequence[Any], dims: Sequence[int | None], *, launch: Launch) -> tuple[Any, None]:
    return print_p.bind(*operands, launch=rules.batched(launch, operands, dims)), None


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, launch: Launch) -> tuple[Any, Any]:
    done = print_p.bind(*operands, launch=launch)
    return done, ad.Zero(jax.typeof(done).to_tangent_aval())


@functools.lru_cache(maxsize=32)
def _printer(launch: Launch) -> direct.Printer:
    plan = lower.schedule_in_order(launch.swept(), [port.layout for port in launch.ports], launch.sizes)
    stored = payload.pack(cpu_codegen.emit(plan).llvm_ir, optimise=False)
    return direct.Printer(stored, [op.show for op in plan.program.body.find(ir.Print)])


def _call_back(*operands: Any, launch: Launch) -> Any:
    if not all(isinstance(size, int) for size in launch.sizes):
        raise NotImplementedError(f"The kernel {launch.name} prints, so it cannot be exported.")
    printer = _printer(launch)

    def run(*arrays: Any) -> Any:
        printer.run(arrays, past_failures=launch.on_error == "nan")
        return _DONE

    # The callback's thread may not know that x64 is on, and JAX would narrow these.
    words = (jax.lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x for x in operands)
    return io_callback(run, _DONE, *words)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, launch: Launch) -> Any:
    whole = ctx.replace(avals_in=list(map(placement.anywhere, ctx.avals_in)))
    return mlir.lower_fun(_call_back, multiple_results=False)(whole, *operands, launch=launch)


batching.primitive_batchers[print_p] = _batch
ad.primitive_jvps[print_p] = _jvp
mlir.register_lowering(print_p, _lower, cacheable=False)
