"""The JAX code that a launch lowers to on one device: the call through XLA, and what follows a failure."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from loopax._src import ir, lower
from loopax._src.base import dtypes, settings
from loopax._src.primitive import compile, relay
from loopax._src.primitive.launch import Launch
from loopax._src.primitive.peers import Peers
from loopax._src.runtime import cpu, gpu

_MOST_SITES_LISTED = 8


def _gpu_runtime(platform: str) -> Any:
    return gpu if platform == "cuda" else settings.current().gpu_stand_in


def _relays(plan: ir.Schedule) -> bool:
    """Whether a failure would end the launch at once, which on one of several CPU devices it must not."""
    return not plan.flags and bool(compile.describe_checks(plan.program))


def is_empty(launch: Launch) -> bool:
    return any(isinstance(size, int) and size == 0 for size in launch.sizes)


def fingerprint(launch: Launch, platform: str) -> bytes:
    """Equal for launches that do the same on several devices, in any process, and for no others."""
    on_gpu = _gpu_runtime(platform) is not None
    plan = compile.schedule(launch, "cuda" if on_gpu else "cpu")
    arrays = [(port.layout, port.param.dtype.name) for port in (*launch.operands, *launch.results)]
    call = ascii((arrays, launch.sizes, launch.on_error, _gpu_failure(plan.program))).encode()
    return call + (
        compile.gpu_code(launch, plan).ptx.encode()
        if on_gpu
        else compile.shared_payload(launch, plan, _relays(plan))
    )


def run(platform: str, launch: Launch, peers: Peers | None, *operands: Any) -> list[jax.Array]:
    """What the primitive lowers to, on one device."""
    wanted = [launch.type_of(port) for port in launch.results]
    if is_empty(launch):
        return [jnp.zeros(type_.shape, type_.dtype) for type_ in wanted]
    device = _gpu_runtime(platform)
    plan = compile.schedule(launch, "cuda" if device else "cpu")
    types = [
        jax.ShapeDtypeStruct(plan.layouts[out].full_shape(launch.sizes), out.dtype) for out in plan.modes
    ]
    on_cpu = functools.partial(cpu.launch, aliases=plan.aliased, name=launch.name)
    if device:
        outputs = _run_on_gpu(launch, plan, types, operands, device.launch)
    elif peers and _relays(plan):
        *outputs, message = on_cpu(
            compile.shared_payload(launch, plan, True), [*types, relay.MESSAGE], *operands
        )
        outputs = relay.raise_together(message, outputs, peers)
    else:
        outputs = on_cpu(compile.shared_payload(launch, plan, False), types, *operands)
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
    code, outputs = compile.gpu_code(launch, plan), list(plan.modes)
    zeroed = [outputs.index(output) for output in plan.zeroed]
    with jax.enable_x64():
        sizes = jnp.array([*launch.sizes, 0], dtypes.INT64)  # never empty
        zeros = [jnp.zeros(types[k].shape, types[k].dtype) for k in zeroed]
    scratch = jax.ShapeDtypeStruct((max(code.scratch_bytes, 1),), dtypes.UINT8)
    aliases = plan.aliased | {len(operands) + 1 + position: k for position, k in enumerate(zeroed)}
    dims = {"grid": (code.blocks, 1, 1), "block": (code.threads, 1, 1)}
    return run(code.ptx, code.name, [*types, scratch], *operands, sizes, *zeros, aliases=aliases, **dims)[:-1]


def _spoil(x: jax.Array, layout: ir.Layout, flags: dict[ir.Layout, jax.Array]) -> jax.Array:
    """Makes NaN, or zero, each part of `x` that a failed item had a share in."""
    dims = sorted(dim for dim in layout.dims if dim is not None)
    failed = jax.lax.broadcast_in_dim(flags[lower.flag_layout(layout)] != 0, x.shape, dims)
    return jax.lax.select(failed, jax.lax.full_like(x, jnp.nan if dtypes.is_float(x.dtype) else 0), x)


def _gpu_failure(program: ir.Program) -> str:
    sites = [f"\n  {check}" for check in compile.describe_checks(program)]
    listed = "".join(sites[:_MOST_SITES_LISTED]) + ("\n  ..." if sites[_MOST_SITES_LISTED:] else "")
    return (
        f"The loopax kernel {program.name} ({program.location}) failed one of these checks on the GPU:"
        f"{listed}\nRun it on the CPU to see which, and with what values."
    )
