"""The JAX code that a launch lowers to on one device: the call through XLA, and what follows a failure."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from loopax._src import ir, lower, stages
from loopax._src.base import dtypes, settings
from loopax._src.codegen.ptx import GpuCode
from loopax._src.primitive import compile, relay
from loopax._src.primitive.launch import Launch
from loopax._src.primitive.peers import Peers
from loopax._src.runtime import cpu, gpu

_MOST_SITES_LISTED = 8

Runner = Callable[..., list[jax.Array]]
"""As `runtime.gpu.launch`."""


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
    if on_gpu and (staged := compile.staged(launch)):
        program, kernels = staged.program, (compile.stage_code(plan).ptx for plan in staged.plans)
        code = "".join([ir.show(program), *kernels]).encode()
    elif on_gpu:
        plan = compile.schedule(launch, "cuda")
        program, code = plan.program, compile.gpu_code(launch, plan).ptx.encode()
    else:
        plan = compile.schedule(launch, "cpu")
        program, code = plan.program, compile.shared_payload(launch, plan, _relays(plan))
    arrays = [(port.layout, port.param.dtype.name) for port in (*launch.operands, *launch.results)]
    return ascii((arrays, launch.sizes, launch.on_error, _gpu_failure(program))).encode() + code


class _Outcome(NamedTuple):
    program: ir.Program
    outputs: list[tuple[ir.Layout, jax.Array]]  # one for each result, and then the counts of failed items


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
    totals = [(layout, peers.total(x, layout) if peers else x) for layout, x in outputs]
    results = [x.astype(type_.dtype) for (_, x), type_ in zip(totals, wanted, strict=False)]
    if not (flags := dict(totals[len(wanted) :])):
        return results
    if launch.on_error == "nan":
        return [_spoil(x, port.layout, flags) for x, port in zip(results, launch.results, strict=True)]
    failures = peers.failures(outputs[-1][1]) if peers else outputs[-1][1]
    return device.require(failures == 0, _gpu_failure(program), results)


def _types(plan: ir.Schedule, sizes: tuple[Any, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(plan.layouts[out].full_shape(sizes), out.dtype) for out in plan.modes]


def _run_on_cpu(launch: Launch, operands: Sequence[Any], peers: Peers | None) -> _Outcome:
    plan = compile.schedule(launch, "cpu")
    types = _types(plan, launch.sizes)
    call = functools.partial(cpu.launch, aliases=plan.aliased, name=launch.name)
    if peers and _relays(plan):
        *outputs, message = call(
            compile.shared_payload(launch, plan, True), [*types, relay.MESSAGE], *operands
        )
        outputs = relay.raise_together(message, outputs, peers)
    else:
        outputs = call(compile.shared_payload(launch, plan, False), types, *operands)
    return _Outcome(
        plan.program, [(plan.layouts[out], x) for out, x in zip(plan.modes, outputs, strict=True)]
    )


def _run_on_gpu(launch: Launch, operands: Sequence[Any], run: Runner) -> _Outcome:
    plan = compile.schedule(launch, "cuda")
    given = dict(zip(plan.buffer_order, operands, strict=False))
    with jax.enable_x64():
        given |= {x: jnp.zeros(plan.layouts[x].full_shape(launch.sizes), x.dtype) for x in plan.zeroed}
    outputs = _launch(run, compile.gpu_code(launch, plan), plan, launch.sizes, given)
    return _Outcome(plan.program, [(plan.layouts[out], x) for out, x in outputs.items()])


def _run_stages(launch: Launch, staged: stages.Staged, operands: Sequence[Any], run: Runner) -> _Outcome:
    found, failed = stages.execute(
        staged, operands, lambda plan, given: _launch(run, compile.stage_code(plan), plan, plan.sizes, given)
    )
    outputs = [(port.layout, x) for port, x in zip(launch.results, found, strict=True)]
    if failed is None:
        return _Outcome(staged.program, outputs)
    whole = [ir.Layout((), (None,) * len(launch.sizes))]
    spoilt = [port.layout for port in launch.results] if launch.on_error == "nan" else whole
    for layout in dict.fromkeys(map(lower.flag_layout, spoilt)):
        kept = [layout.dims.index(dim) for dim in range(layout.rank)]
        summed = [axis for axis in range(failed.ndim) if axis not in kept]
        outputs.append((layout, failed.transpose(*summed, *kept).max(range(len(summed)))))
    return _Outcome(staged.program, outputs)


def _launch(
    run: Runner, code: GpuCode, plan: ir.Schedule, sizes: tuple[Any, ...], given: dict[ir.Value, Any]
) -> dict[ir.Value, jax.Array]:
    """Gives the outputs. Those among `given` are updated in place."""
    inputs, outputs = [given[x] for x in plan.buffer_order if x not in plan.modes], list(plan.modes)
    with jax.enable_x64():
        lengths = jnp.array([*sizes, 0], dtypes.INT64)  # never empty
    # The kernel ignores these parameters, so any array can stand for one that has no contents yet.
    starts = [given.get(x, lengths) for x in plan.zeroed]
    aliases = {len(inputs) + 1 + k: outputs.index(x) for k, x in enumerate(plan.zeroed) if x in given}
    types = [*_types(plan, sizes), jax.ShapeDtypeStruct((max(code.scratch_bytes, 1),), dtypes.UINT8)]
    dims = {"grid": (code.blocks, 1, 1), "block": (code.threads, 1, 1)}
    found = run(code.ptx, code.name, types, *inputs, lengths, *starts, aliases=plan.aliased | aliases, **dims)
    return dict(zip(outputs, found, strict=False))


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
