"""The primitive that does a kernel's prints.

Note [Printing]. A launch may run an item on any lane or thread, or again on the way to a derivative. So an
ordinary launch never prints, and a kernel that does is bound to this primitive, which has an effect.

A single item on one CPU device runs *live*: its launch calls Python at each print, from the serial code
between its maps. Any other is split. One part keeps the prints and the checks: a callback runs it on the
host, an item at a time. The other keeps the results, and is an ordinary launch. It takes the callback's
result as an operand, so the lines are out before it can fail or hang. Derivatives come from that part too.

A program that prints takes the address of a `Receiver` as its first input.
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
from loopax._src.base import dtypes, settings, side_effect
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.primitive import compile, placement, rules, stored
from loopax._src.primitive.launch import Launch, Port
from loopax._src.runtime import direct, payload
from loopax._src.runtime.receiver import Receiver

_DONE = np.int32(0)
_ADDRESS = jax.ShapeDtypeStruct((2,), dtypes.UINT32)

print_p = Primitive("loopax_print")
"""It gives the results of the primitive `rest`, if it has one, and then a number for others to wait for."""
print_p.multiple_results = True


@print_p.def_impl
def _print_now(*operands: Any, **params: Any) -> Any:
    """It waits, so that an error comes before anything else is started."""
    return jax.block_until_ready(xla.apply_primitive(print_p, *operands, **params))


def bind(rest: Primitive, launch: Launch, operands: Sequence[Any]) -> list[Any]:
    """As `rest.bind`, for a launch that prints."""
    operands = placement.align(operands)
    if launch.sizes or not launch.results:
        return _split(rest, launch, *operands)[:-1]
    return print_p.bind(*operands, launch=launch, rest=rest)[:-1]


def _split(rest: Primitive, launch: Launch, *operands: Any) -> list[Any]:
    (done,) = print_p.bind(*operands, launch=_only_prints(launch), rest=None)
    return [*(rest.bind(done, *operands, launch=silent(launch)) if launch.results else ()), done]


def _with_input(launch: Launch, program: ir.Program, like: Any) -> Launch:
    param = ir.Value(ir.Buffer(like.dtype, like.size, "in"))
    ports = (Port(param, ir.Layout(like.shape, (None,) * len(launch.sizes))), *launch.ports)
    program = dataclasses.replace(program, params=tuple(x.param for x in ports))
    return dataclasses.replace(launch, program=program, ports=ports)


@functools.lru_cache(maxsize=32)
def _only_prints(launch: Launch) -> Launch:
    inputs = launch.with_ports(launch.operands)
    program = ir.prune(dataclasses.replace(launch.program, params=tuple(x.param for x in inputs.ports)))
    return dataclasses.replace(inputs, program=program)


@functools.lru_cache(maxsize=32)
def silent(launch: Launch) -> Launch:
    return _with_input(launch, lower.without_prints(launch.program), _DONE)


@functools.lru_cache(maxsize=32)
def live(launch: Launch) -> Launch:
    """It has one more result, so that something can wait for its end."""
    b, done, body = ir.Builder(), ir.Value(ir.Buffer(dtypes.INT32, 1, "out")), launch.program.body
    b.store(done, 0, ir.Const(dtypes.INT32, 0))
    program = dataclasses.replace(launch.program, body=ir.Block((), (*body.ops, *b.scope.ops), ()))
    return _with_input(launch.with_ports([*launch.ports, Port(done, ir.Layout((), ()))]), program, _ADDRESS)


@print_p.def_effectful_abstract_eval
def _result_types(*operands: Any, launch: Launch, rest: Primitive | None) -> tuple[list[Any], set[Any]]:
    results = rest.abstract_eval(*operands, launch=launch)[0] if rest else []
    return [*results, placement.array_type(_DONE, (), operands)], {side_effect.printing()}


def _batch(
    operands: Sequence[Any], dims: Sequence[int | None], *, launch: Launch, rest: Primitive | None
) -> tuple[list[Any], list[int | None]]:
    results = _split(rules.launch_p, rules.batched(launch, operands, dims), *operands)
    return results, [*[0] * len(launch.results), None]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    *results, done = print_p.bind(*operands, **params)
    zero = ad.Zero(jax.typeof(done).to_tangent_aval())
    found = (
        rules.tangents_of(silent(params["launch"]), [done, *operands], [zero, *tangents], results)
        if results
        else []
    )
    return [*results, done], [*found, zero]


@functools.lru_cache(maxsize=32)
def _printer(launch: Launch) -> direct.Printer:
    def make() -> tuple[bytes, tuple[Any, ...]]:
        told = _with_input(launch, launch.program, _ADDRESS)
        plan = lower.schedule_in_order(told.swept(), [port.layout for port in told.ports], told.sizes)
        return payload.pack(cpu_codegen.emit(plan).llvm_ir, optimise=False), compile.shows(plan)

    return direct.Printer(*stored.result(lambda: ("prints", launch), make))


def _call_back(*operands: Any, launch: Launch) -> list[Any]:
    if not all(isinstance(size, int) for size in launch.sizes):
        raise NotImplementedError(f"The kernel {launch.name} prints, so it cannot be exported.")
    printer = _printer(launch)

    def run(*arrays: Any) -> Any:
        printer.run(arrays, past_failures=launch.on_error == "nan")
        return _DONE

    # The callback's thread may not know that x64 is on, and JAX would narrow these.
    words = (jax.lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x for x in operands)
    return [io_callback(run, _DONE, *words)]


def _run_live(rest: Primitive, launch: Launch, *operands: Any) -> list[Any]:
    shows = compile.cpu_call(live(launch), has_peers=False).shows
    receivers: dict[bytes, Receiver] = {}  # that of a run which fails stays as long as the program

    def start() -> np.ndarray:
        receiver = Receiver(shows)
        receivers[receiver.address.tobytes()] = receiver
        return receiver.address

    def finish(address: Any, done: Any) -> Any:
        del receivers[np.asarray(address).tobytes()]
        return _DONE

    address = io_callback(start, _ADDRESS)
    results = list(rest.bind(address, *operands, launch=live(launch)))
    done = results.pop(len(launch.results))
    return [*results, io_callback(finish, _DONE, address, done)]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, launch: Launch, rest: Primitive | None) -> Any:
    if rest is None:
        whole = ctx.replace(avals_in=list(map(placement.anywhere, ctx.avals_in)))
        return mlir.lower_fun(_call_back)(whole, *operands, launch=launch)
    module = ctx.module_context
    is_alone = isinstance(module.axis_context, mlir.ShardingContext) and module.axis_context.num_devices == 1
    is_live = is_alone and set(module.platforms) == {"cpu"} and not settings.current().gpu_stand_in
    return mlir.lower_fun(functools.partial(_run_live if is_live else _split, rest, launch))(ctx, *operands)


batching.primitive_batchers[print_p] = _batch
ad.primitive_jvps[print_p] = _jvp
mlir.register_lowering(print_p, _lower, cacheable=False)
