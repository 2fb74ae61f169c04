"""Takes a launch down to machine code for one platform, and calls it through XLA."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from loopax._src import ir, lower
from loopax._src.base import dtypes, settings
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.codegen import ptx
from loopax._src.primitive import relay
from loopax._src.primitive.launch import Launch
from loopax._src.primitive.peers import Peers
from loopax._src.runtime import cpu, gpu, payload

_MOST_SITES_LISTED = 8


def schedule(launch: Launch, platform: str) -> ir.Schedule:
    return _schedule(launch, platform, settings.current())


@functools.lru_cache(maxsize=128)
def _schedule(launch: Launch, platform: str, _: settings.Settings) -> ir.Schedule:
    target = lower.Target(gpu=True) if platform == "cuda" else lower.Target(False, cpu.vector_bits())
    layouts = [port.layout for port in launch.ports]
    return lower.schedule(
        launch.runnable(), layouts, launch.sizes, target, launch.on_error, launch.tape_bytes
    )


@dataclasses.dataclass(frozen=True)
class _Planned:
    """A schedule, compared by what it was made from and by what the batch's size decided."""

    key: Hashable
    plan: ir.Schedule = dataclasses.field(compare=False)


def _planned(launch: Launch, plan: ir.Schedule) -> _Planned:
    decisions = (plan.sizes, plan.axis, plan.lanes, plan.wide, plan.interior is None)
    return _Planned((dataclasses.replace(launch, sizes=()), settings.current(), decisions), plan)


def cpu_payload(plan: ir.Schedule, code: cpu_codegen.CpuCode) -> bytes:
    return payload.pack(code.llvm_ir, optimise=plan.lanes == 1)


def gpu_code(launch: Launch, plan: ir.Schedule) -> ptx.GpuCode:
    items = math.prod(launch.sizes)
    return _generate_ptx(_planned(launch, plan), items if isinstance(items, int) else None)


@functools.lru_cache(maxsize=128)
def _generate_ptx(planned: _Planned, items: int | None) -> ptx.GpuCode:
    return ptx.emit(planned.plan, items)


def _shared_payload(launch: Launch, plan: ir.Schedule, catching: bool) -> bytes:
    """The payload, which is generated once for all batch sizes that lead to the same decisions."""
    return _generate_payload(_planned(launch, plan), catching)


@functools.lru_cache(maxsize=128)
def _generate_payload(planned: _Planned, catching: bool) -> bytes:
    plan = planned.plan
    code = cpu_codegen.emit(plan)
    if catching:
        modes = list(plan.modes.values())
        code = code._replace(llvm_ir=relay.catching(code.llvm_ir, len(plan.layouts) - len(modes), modes))
    return cpu_payload(plan, code)


def _gpu_runtime(platform: str) -> Any:
    return gpu if platform == "cuda" else settings.current().gpu_stand_in


def _relays(plan: ir.Schedule) -> bool:
    """Whether a failure would end the launch at once, which on one of several CPU devices it must not."""
    return not plan.flags and bool(describe_checks(plan.program))


def is_empty(launch: Launch) -> bool:
    return any(isinstance(size, int) and size == 0 for size in launch.sizes)


def fingerprint(launch: Launch, platform: str) -> bytes:
    """Equal for launches that do the same on several devices, in any process, and for no others."""
    on_gpu = _gpu_runtime(platform) is not None
    plan = schedule(launch, "cuda" if on_gpu else "cpu")
    arrays = [(port.layout, port.param.dtype.name) for port in (*launch.operands, *launch.results)]
    call = ascii((arrays, launch.sizes, launch.on_error, _gpu_failure(plan.program))).encode()
    return call + (
        gpu_code(launch, plan).ptx.encode() if on_gpu else _shared_payload(launch, plan, _relays(plan))
    )


def run(platform: str, launch: Launch, peers: Peers | None, *operands: Any) -> list[jax.Array]:
    """What the primitive lowers to, on one device."""
    wanted = [launch.type_of(port) for port in launch.results]
    if is_empty(launch):
        return [jnp.zeros(type_.shape, type_.dtype) for type_ in wanted]
    device = _gpu_runtime(platform)
    plan = schedule(launch, "cuda" if device else "cpu")
    types = [
        jax.ShapeDtypeStruct(plan.layouts[out].full_shape(launch.sizes), out.dtype) for out in plan.modes
    ]
    if device:
        outputs = _run_on_gpu(launch, plan, types, operands, device.launch)
    elif peers and _relays(plan):
        *outputs, message = cpu.launch(
            _shared_payload(launch, plan, True), [*types, relay.MESSAGE], *operands, name=launch.name
        )
        outputs = relay.raise_together(message, outputs, peers)
    else:
        outputs = cpu.launch(_shared_payload(launch, plan, False), types, *operands, name=launch.name)
    totals = [
        peers.total(x, plan.layouts[o]) if peers else x for x, o in zip(outputs, plan.modes, strict=True)
    ]
    results = [x.astype(type_.dtype) for x, type_ in zip(totals, wanted, strict=False)]
    if not plan.flags:
        return results
    if launch.on_error == "nan":
        flags = {plan.layouts[flag]: x for flag, x in zip(plan.flags, totals[len(wanted) :], strict=True)}
        return [_spoil(x, port.layout, flags) for x, port in zip(results, launch.results, strict=True)]
    failures = peers.failures(outputs[-1]) if peers else outputs[-1]
    return device.require(failures == 0, _gpu_failure(plan.program), results)


def _run_on_gpu(
    launch: Launch,
    plan: ir.Schedule,
    types: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Any],
    run: Callable[..., list[jax.Array]],
) -> list[jax.Array]:
    code, outputs = gpu_code(launch, plan), list(plan.modes)
    zeroed = [outputs.index(output) for output in plan.zeroed]
    with jax.enable_x64():
        sizes = jnp.array([*launch.sizes, 0], dtypes.INT64)  # never empty
        zeros = [jnp.zeros(types[k].shape, types[k].dtype) for k in zeroed]
    scratch = jax.ShapeDtypeStruct((max(code.scratch_bytes, 1),), dtypes.UINT8)
    aliases = {len(operands) + 1 + position: k for position, k in enumerate(zeroed)}
    dims = {"grid": (code.blocks, 1, 1), "block": (code.threads, 1, 1)}
    return run(code.ptx, code.name, [*types, scratch], *operands, sizes, *zeros, aliases=aliases, **dims)[:-1]


def _spoil(x: jax.Array, layout: ir.Layout, flags: dict[ir.Layout, jax.Array]) -> jax.Array:
    """Makes NaN, or zero, each part of `x` that a failed item had a share in."""
    dims = sorted(dim for dim in layout.dims if dim is not None)
    failed = jax.lax.broadcast_in_dim(flags[lower.flag_layout(layout)] != 0, x.shape, dims)
    return jax.lax.select(failed, jax.lax.full_like(x, jnp.nan if dtypes.is_float(x.dtype) else 0), x)


def describe_checks(program: ir.Program) -> list[str]:
    checks = (op for op in program.body.walk() if op.kind == "check")
    return list(
        dict.fromkeys(f"{op.attr.error}: {'...'.join(op.attr.text)} ({op.location})" for op in checks)
    )


def _gpu_failure(program: ir.Program) -> str:
    sites = [f"\n  {check}" for check in describe_checks(program)]
    listed = "".join(sites[:_MOST_SITES_LISTED]) + ("\n  ..." if sites[_MOST_SITES_LISTED:] else "")
    return (
        f"The loopax kernel {program.name} ({program.location}) failed one of these checks on the GPU:"
        f"{listed}\nRun it on the CPU to see which, and with what values."
    )
