"""The JAX code that a launch lowers to on one device: the call through XLA, and what follows a failure."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from loopax._src import ir, lower, stages
from loopax._src.base import dtypes, settings
from loopax._src.primitive import compile, gpu_launch, relay
from loopax._src.primitive.launch import Launch
from loopax._src.primitive.peers import Peers
from loopax._src.runtime import cpu, gpu, payload

_MOST_SITES_LISTED = 8
_CATCH = payload.OnFailure.CATCH


def _gpu_runtime(platform: str) -> Any:
    return gpu if platform == "cuda" else settings.current().gpu_stand_in


def is_empty(launch: Launch) -> bool:
    return any(isinstance(size, int) and size == 0 for size in launch.sizes)


def fingerprint(launch: Launch, platform: str) -> bytes:
    """Equal for launches that do the same on several devices, in any process, and for no others."""
    on_gpu = _gpu_runtime(platform) is not None
    if on_gpu and (staged := compile.staged(launch)):
        program, kernels = staged.program, (compile.stage_code(plan).ptx for plan in staged.plans)
        code = "".join([ir.show(program), *kernels]).encode()
    elif on_gpu:
        plan = compile.schedule(launch, "cuda")
        program, code = plan.program, compile.gpu_code(launch, plan).ptx.encode()
    else:
        plan = compile.schedule(launch, "cpu")
        program, code = plan.program, compile.shared_payload(launch, plan, has_peers=True)
    arrays = [(port.layout, port.param.dtype.name) for port in (*launch.operands, *launch.results)]
    return ascii((arrays, launch.sizes, launch.on_error, _gpu_failure(program))).encode() + code


class _Outcome(NamedTuple):
    program: ir.Program
    outputs: list[tuple[ir.Layout, jax.Array]]  # one for each result, and then the flags


def run(platform: str, launch: Launch, peers: Peers | None, *operands: Any) -> list[jax.Array]:
    """What the primitive lowers to, on one device."""
    wanted = [launch.type_of(port) for port in launch.results]
    if is_empty(launch):
        return [jnp.zeros(type_.shape, type_.dtype) for type_ in wanted]
    device = _gpu_runtime(platform)
    if device is None:
        program, outputs = _run_on_cpu(launch, operands, peers)
    elif staged := compile.staged(launch):
        program, outputs = _run_stages(launch, staged, operands, device.launch)
    else:
        program, outputs = _run_on_gpu(launch, operands, device.launch)
    ok = outputs.pop()[1] if launch.on_error != "nan" and len(outputs) > len(wanted) else None
    totals = [(layout, peers.total(x, layout) if peers else x) for layout, x in outputs]
    results = [x.astype(type_.dtype) for (_, x), type_ in zip(totals, wanted, strict=False)]
    if flags := dict(totals[len(wanted) :]):
        return [_spoil(x, port.layout, flags) for x, port in zip(results, launch.results, strict=True)]
    if ok is None:
        return results
    return device.require(peers.all(ok) if peers else ok, _gpu_failure(program), results)


def _run_on_cpu(launch: Launch, operands: Sequence[Any], peers: Peers | None) -> _Outcome:
    plan = compile.schedule(launch, "cpu")
    types = [
        jax.ShapeDtypeStruct(plan.layouts[out].full_shape(launch.sizes), out.dtype) for out in plan.modes
    ]
    call = functools.partial(cpu.launch, aliases=plan.aliased, name=launch.name)
    stored = compile.shared_payload(launch, plan, has_peers=peers is not None)
    if peers and compile.relays(plan):
        *outputs, message = call(payload.with_flag(stored, _CATCH), [*types, relay.MESSAGE], *operands)
        outputs = relay.raise_together(message, outputs, peers)
    else:
        outputs = call(stored, types, *operands)
    return _Outcome(
        plan.program, [(plan.layouts[out], x) for out, x in zip(plan.modes, outputs, strict=True)]
    )


def _run_on_gpu(launch: Launch, operands: Sequence[Any], run: gpu_launch.Runner) -> _Outcome:
    plan = compile.schedule(launch, "cuda")
    outputs = gpu_launch.whole(run, compile.gpu_code(launch, plan), plan, launch.sizes, operands)
    return _Outcome(plan.program, [(plan.layouts[out], x) for out, x in outputs.items()])


def _run_stages(
    launch: Launch, staged: stages.Staged, operands: Sequence[Any], run: gpu_launch.Runner
) -> _Outcome:
    found, failed = stages.execute(
        staged,
        operands,
        lambda plan, given: gpu_launch.update(run, compile.stage_code(plan), plan, plan.sizes, given),
    )
    outputs = [(port.layout, x) for port, x in zip(launch.results, found, strict=True)]
    if failed is not None and launch.on_error == "nan":
        for layout in dict.fromkeys(lower.flag_layout(port.layout) for port in launch.results):
            outputs.append((layout, gpu_launch.sum_onto(layout, range(failed.ndim), failed)))
    elif failed is not None:
        outputs.append((ir.Layout((), (None,) * failed.ndim), jnp.all(failed == 0)))
    return _Outcome(staged.program, outputs)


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
