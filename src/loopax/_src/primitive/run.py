"""The JAX code that a launch lowers to on one device: the call through XLA, and what follows a failure."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src import ir, lower, stages
from loopax._src.base import abi, dtypes, sections, settings
from loopax._src.base.errors import printable
from loopax._src.primitive import compile, gpu_launch, relay
from loopax._src.primitive.launch import Launch
from loopax._src.primitive.peers import Peers
from loopax._src.runtime import cpu, gpu, payload

_MOST_SITES_LISTED = 8
MESSAGE = jax.ShapeDtypeStruct((4 * abi.MESSAGE_BYTES,), dtypes.UINT8)  # a GPU lists several checks


def _gpu_runtime(platform: str) -> Any:
    return gpu if platform == "cuda" else settings.current().gpu_stand_in


def on_platform(launch: Launch, platform: str) -> Launch:
    """A GPU takes no residual: it computes faster than it packs words, and would wait to test the first."""
    return launch.without_residual() if _gpu_runtime(platform) else launch


def is_empty(launch: Launch) -> bool:
    return any(isinstance(size, int) and size == 0 for size in launch.sizes)


def uses_host(launch: Launch, platform: str) -> bool:
    """Whether it has a CPU section in a GPU program."""
    staged = compile.staged(launch) if _gpu_runtime(platform) else None
    return any(x.on_host for x in staged.kernels) if isinstance(staged, stages.Staged) else staged is not None


def fingerprint(launch: Launch, platform: str) -> bytes:
    """Equal for launches that do the same on several devices, in any process, and for no others."""
    on_gpu = _gpu_runtime(platform) is not None
    if on_gpu and isinstance(staged := compile.staged(launch), stages.Staged):
        plans = (plan for plan, _ in staged.kernels.values() if isinstance(plan, ir.Schedule))
        kernels = (compile.stage_code(plan).ptx for plan in plans)
        code = "".join([ascii(_gpu_failure(staged.program)), ir.show(staged.program), *kernels]).encode()
    elif on_gpu:
        plan = compile.schedule(launch, "cuda")
        code = (ascii(_gpu_failure(plan.program)) + compile.gpu_code(launch, plan).ptx).encode()
    else:
        code = compile.cpu_call(launch, has_peers=True).payload
    arrays = [(port.layout, port.param.dtype.name) for port in (*launch.operands, *launch.results)]
    options = launch.sizes, launch.on_error, launch.updated
    return ascii((arrays, options)).encode() + code


class _Outcome(NamedTuple):
    failure: str  # what a GPU reports
    outputs: list[tuple[ir.Layout, jax.Array]]  # one for each result, and then the flags
    aliased: dict[int, int]  # from an operand to the result that it became in place
    message: jax.Array | None = None


def run(platform: str, launch: Launch, peers: Peers | None, *operands: Any) -> list[jax.Array]:
    """What the primitive lowers to, on one device."""
    if is_empty(launch):
        return [jnp.zeros(x.shape, x.dtype) for x in map(launch.type_of, launch.results)]
    device = _gpu_runtime(platform)
    outcome = _start(device, launch, operands, peers, False)
    results, ok = _finish(launch, operands, outcome, peers)
    if ok is None:
        return results
    return device.require(peers.all(ok) if peers else ok, outcome.failure, results)


def catching(platform: str, launch: Launch, *operands: Any) -> list[jax.Array]:
    """`run`, with a `MESSAGE` after the results in place of an error. See Note [Direct calls].

    An operand that is updated may be 64-bit numbers as words, and so is its result then.
    """
    types = [launch.type_of(port) for port in launch.operands]
    if _gpu_runtime(platform) and any(
        x.dtype != type_.dtype for x, type_ in zip(operands, types, strict=True)
    ):
        with jax.enable_x64():  # XLA's own ops use them there. The CPU's code takes only their addresses.
            found = catching(platform, launch, *map(_bits_as, operands, types))
            return [
                _bits_as(x, operands[launch.updated[k]]) if k in launch.updated else x
                for k, x in enumerate(found)
            ]
    silence = jnp.zeros(MESSAGE.shape, MESSAGE.dtype)
    if is_empty(launch):
        return [*run(platform, launch, None, *operands), silence]
    outcome = _start(_gpu_runtime(platform), launch, operands, None, True)
    (results, ok), message = _finish(launch, operands, outcome, None), outcome.message
    if ok is not None:
        text = printable(outcome.failure, MESSAGE.size - 1).encode().ljust(MESSAGE.size, b"\0")
        message = jnp.where(ok, silence, np.frombuffer(text, MESSAGE.dtype))
    if message is None:
        return [*results, silence]
    for k, old in launch.updated.items():
        if outcome.aliased.get(old) != k:
            results[k] = jax.lax.select(message[0] != 0, operands[old], results[k])
    return [*results, message]


def _bits_as(x: jax.Array, like: Any) -> jax.Array:
    pairs = x.reshape(-1, 2) if x.dtype.itemsize < like.dtype.itemsize else x
    return x if x.dtype == like.dtype else jax.lax.bitcast_convert_type(pairs, like.dtype).reshape(like.shape)


def _start(
    device: Any, launch: Launch, operands: Sequence[Any], peers: Peers | None, catches: bool
) -> _Outcome:
    if device is None:
        return _run_on_cpu(launch, operands, peers, catches)
    if isinstance(staged := compile.staged(launch), stages.Staged):
        return _run_stages(launch, staged, operands, device.launch, peers is not None)
    if staged:
        return _run_on_cpu(launch, operands, peers, catches, in_section=True)
    return _run_on_gpu(launch, operands, device.launch)


def _finish(
    launch: Launch, operands: Sequence[Any], outcome: _Outcome, peers: Peers | None
) -> tuple[list[jax.Array], jax.Array | None]:
    """The results, and on a GPU whether the checks have passed, if that is still to be raised."""
    ports, outputs = launch.results, list(outcome.outputs)
    ok = outputs.pop()[1] if launch.on_error != "nan" and len(outputs) > len(ports) else None
    totals = [(layout, peers.total(x, layout) if peers else x) for layout, x in outputs]
    updated = launch.updated
    results = [
        totals[k][1] if k in updated else totals[k][1].astype(x.param.dtype) for k, x in enumerate(ports)
    ]
    if flags := dict(totals[len(ports) :]):
        for k, (x, port) in enumerate(zip(results, ports, strict=True)):
            if (old := updated.get(k)) is None:
                spoilt = jax.lax.full_like(x, jnp.nan if dtypes.is_float(x.dtype) else 0)
                results[k] = _where_failed(flags, port.layout, spoilt, x)
            elif outcome.aliased.get(old) != k:  # in place, it holds only what it had or was given
                before = _laid_like(operands[old], launch.operands[old].layout, port.layout, x.shape)
                results[k] = _where_failed(flags, port.layout, before, x)
    return results, ok


def _call_cpu(
    launch: Launch, code: compile.CpuCall, message: jax.ShapeDtypeStruct | None, *operands: Any
) -> list[jax.Array]:
    """The outputs. With a `message`, that comes last, in place of an error."""
    types = [jax.ShapeDtypeStruct(layout.full_shape(launch.sizes), dtype) for layout, dtype in code.outputs]
    for k, old in launch.updated.items() if message is MESSAGE else ():
        types[k] = operands[old]
    stored = code.payload if message is None else payload.with_flag(code.payload, payload.OnFailure.CATCH)
    types += [] if message is None else [message]
    return cpu.launch(stored, types, *operands, aliases=code.aliased, name=launch.name)


def _outcome(code: compile.CpuCall, found: Sequence[jax.Array], catches: bool = False) -> _Outcome:
    laid = [(layout, x) for (layout, _), x in zip(code.outputs, found, strict=False)]
    return _Outcome("", laid, code.aliased, found[-1] if catches else None)


def _run_on_cpu(
    launch: Launch, operands: Sequence[Any], peers: Peers | None, catches: bool, in_section: bool = False
) -> _Outcome:
    code = compile.cpu_call(launch, has_peers=peers is not None)
    message = MESSAGE if catches else relay.MESSAGE if peers and code.relays else None
    call = functools.partial(_call_cpu, launch, code, message)
    found = sections.call(call, *operands) if in_section else call(*operands)
    if peers is None or message is None:
        return _outcome(code, found, catches)
    if not in_section:
        return _outcome(code, relay.raise_together(found[-1], found[:-1], peers))
    # A section has no collectives, so it only tells whether it has failed, as a GPU does.
    status = ir.Layout((), (None,) * len(launch.sizes)), found[-1][0] == 0
    return _Outcome(_gpu_failure(launch.swept()), [*_outcome(code, found).outputs, status], code.aliased)


def _host_stage(launch: Launch, given: gpu_launch.Arrays, has_peers: bool) -> gpu_launch.Arrays:
    """An array that holds nothing yet is made on the host, and so does not cross the bus."""
    code = compile.cpu_call(launch, has_peers)

    def section(*arrays: Any) -> list[jax.Array]:
        known = dict(zip(given, arrays, strict=True))
        operands = [
            known[x.param] if x.param in known else jnp.zeros_like(launch.type_of(x)) for x in launch.operands
        ]
        return _finish(launch, operands, _outcome(code, _call_cpu(launch, code, None, *operands)), None)[0]

    return dict(zip((x.param for x in launch.results), sections.call(section, *given.values()), strict=True))


def _run_on_gpu(launch: Launch, operands: Sequence[Any], run: gpu_launch.Runner) -> _Outcome:
    plan = compile.schedule(launch, "cuda")
    outputs = gpu_launch.whole(run, compile.gpu_code(launch, plan), plan, launch.sizes, operands)
    laid = [(plan.layouts[out], x) for out, x in outputs.items()]
    return _Outcome(_gpu_failure(plan.program), laid, plan.aliased)


def _run_stages(
    launch: Launch, staged: stages.Staged, operands: Sequence[Any], run: gpu_launch.Runner, has_peers: bool
) -> _Outcome:
    def start(plan: ir.Schedule | stages.Offloaded, given: gpu_launch.Arrays) -> gpu_launch.Arrays:
        if isinstance(plan, ir.Schedule):
            return gpu_launch.update(run, compile.stage_code(plan), plan, plan.sizes, given)
        return _host_stage(compile.host_launch(plan, launch.sizes), given, has_peers)

    found, failed = stages.execute(staged, operands, start)
    outputs = [(port.layout, x) for port, x in zip(launch.results, found, strict=True)]
    if failed is not None and launch.on_error == "nan":
        for layout in dict.fromkeys(lower.flag_layout(port.layout) for port in launch.results):
            outputs.append((layout, gpu_launch.sum_onto(layout, range(failed.ndim), failed)))
    elif failed is not None:
        outputs.append((ir.Layout((), (None,) * failed.ndim), jnp.all(failed == 0)))
    inputs, results = [x for x in staged.program.params if x not in staged.modes], list(staged.modes)
    aliased = {inputs.index(source): results.index(output) for output, source in staged.aliases.items()}
    return _Outcome(_gpu_failure(staged.program), outputs, aliased)


def _where_failed(
    flags: dict[ir.Layout, jax.Array], layout: ir.Layout, y: jax.Array, x: jax.Array
) -> jax.Array:
    """`x`, but `y` in each part that a failed item had a share in."""
    dims = sorted(dim for dim in layout.dims if dim is not None)
    failed = jax.lax.broadcast_in_dim(flags[lower.flag_layout(layout)] != 0, x.shape, dims)
    return jax.lax.select(failed, y, x)


def _laid_like(x: jax.Array, layout: ir.Layout, wanted: ir.Layout, shape: tuple[int, ...]) -> jax.Array:
    item = (dim for dim in range(wanted.rank) if dim not in wanted.dims)
    dims: list[Any] = [
        wanted.dims[layout.dims.index(d)] if d in layout.dims else next(item) for d in range(x.ndim)
    ]
    return jax.lax.broadcast_in_dim(x.transpose(np.argsort(dims)), shape, sorted(dims))


def _gpu_failure(program: ir.Program) -> str:
    sites = [f"\n  {check}" for check in compile.describe_checks(program)]
    listed = "".join(sites[:_MOST_SITES_LISTED]) + ("\n  ..." if sites[_MOST_SITES_LISTED:] else "")
    return (
        f"The loopax kernel {program.name} ({program.location}) failed one of these checks on the GPU:"
        f"{listed}\nRun it on the CPU to see which, and with what values."
    )
