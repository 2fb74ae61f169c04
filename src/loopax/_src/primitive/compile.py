"""Takes a launch down to machine code for one platform, and remembers what it has made."""

import dataclasses
import functools
from collections.abc import Hashable

from loopax._src import ir, lower, stages
from loopax._src.base import settings
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.codegen import ptx
from loopax._src.primitive.launch import Launch
from loopax._src.runtime import cpu, payload


def schedule(launch: Launch, platform: str) -> ir.Schedule:
    return _schedule(launch, platform, settings.current())


@functools.lru_cache(maxsize=128)
def _schedule(launch: Launch, platform: str, _: settings.Settings) -> ir.Schedule:
    target = lower.Target(gpu=True) if platform == "cuda" else lower.Target(False, cpu.vector_bits())
    layouts = [port.layout for port in launch.ports]
    return lower.schedule(launch.runnable(platform), layouts, launch.sizes, target, launch.on_error)


def staged(launch: Launch) -> stages.Staged | None:
    """The stages of a launch on a GPU, if it has any."""
    return _staged(launch, settings.current())


@functools.lru_cache(maxsize=128)
def _staged(launch: Launch, _: settings.Settings) -> stages.Staged | None:
    layouts = [port.layout for port in launch.ports]
    return stages.plan(launch.runnable("cuda"), layouts, launch.sizes)


@dataclasses.dataclass(frozen=True)
class _Planned:
    """A schedule, compared by what it was made from and by what the batch's size decided."""

    key: Hashable
    plan: ir.Schedule = dataclasses.field(compare=False)


def _planned(launch: Launch, plan: ir.Schedule, platform: str) -> _Planned:
    # The bounds of an interior depend on the grid alone, and those along vmap's axes are read at run time.
    decisions = (plan.sizes, plan.axis, plan.lanes, plan.wide, plan.interior is None, plan.forks)
    key = (dataclasses.replace(launch, sizes=()), launch.budget(platform), settings.current(), decisions)
    return _Planned(key, plan)


def cpu_payload(plan: ir.Schedule, code: cpu_codegen.CpuCode) -> bytes:
    return payload.pack(code.llvm_ir, optimise=plan.lanes == 1 and all(x.lanes == 1 for x in plan.spreadings))


def gpu_code(launch: Launch, plan: ir.Schedule) -> ptx.GpuCode:
    sizes = tuple(size if isinstance(size, int) else None for size in launch.sizes)
    arrays = tuple(
        (layout, x.dtype, x in plan.partials, x in plan.warp_sums) for x, layout in plan.layouts.items()
    )
    return _generate_ptx(_Planned((_planned(launch, plan, "cuda").key, arrays), plan), sizes)


def stage_code(plan: ir.Schedule) -> ptx.GpuCode:
    return _generate_ptx(_Planned(plan.program, plan), plan.sizes)


@functools.lru_cache(maxsize=512)
def _generate_ptx(planned: _Planned, sizes: tuple[int | None, ...]) -> ptx.GpuCode:
    return ptx.emit(planned.plan, sizes)


def relays(plan: ir.Schedule) -> bool:
    """Whether a failure would end the launch at once, which on one of several CPU devices it must not."""
    return not plan.flags and plan.program.body.has(ir.Check)


def shared_payload(launch: Launch, plan: ir.Schedule, has_peers: bool) -> bytes:
    """The payload, which is generated once for all batch sizes that lead to the same decisions."""
    return _generate_payload(_planned(launch, plan, "cpu"), has_peers)


@functools.lru_cache(maxsize=128)
def _generate_payload(planned: _Planned, has_peers: bool) -> bytes:
    plan = planned.plan
    # A device cannot stop alone, and to agree with the others just for that would slow every call.
    return cpu_payload(plan, cpu_codegen.emit(plan, stoppable=not has_peers or relays(plan)))


def describe_checks(program: ir.Program) -> list[str]:
    checks = program.body.find(ir.Check)
    return list(
        dict.fromkeys(f"{op.failure.error}: {'...'.join(op.failure.text)} ({op.location})" for op in checks)
    )
