"""Takes a launch down to machine code for one platform, and remembers what it has made."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from loopax._src import ir, lower, stages
from loopax._src.base import phases, settings
from loopax._src.base.dtypes import DType
from loopax._src.codegen import cpu as cpu_codegen
from loopax._src.codegen import ptx
from loopax._src.lower import gpu
from loopax._src.primitive import stored
from loopax._src.primitive.launch import Launch, Port
from loopax._src.runtime import cpu, payload

T = TypeVar("T")


def _stored(kind: Any, launch: Launch, make: Callable[[], T]) -> T:
    """What `make` gives for `launch`, perhaps in an earlier process."""
    if not all(isinstance(size, int) for size in launch.sizes):
        return make()
    return stored.result(lambda: (kind, launch, launch.rule_programs()), make)


def check_transposable(launch: Launch) -> None:
    """Refuses a transposed launch whose kernel is not linear."""
    _stored("linear", launch, lambda: launch.swept() is not None)


def schedule(launch: Launch, platform: str) -> ir.Schedule:
    return _schedule(launch, platform, settings.current())


@functools.lru_cache(maxsize=128)
def _schedule(launch: Launch, platform: str, _: settings.Settings) -> ir.Schedule:
    @phases.of("passes")
    def make() -> ir.Schedule:
        layouts = [port.layout for port in launch.ports]
        if platform == "cuda":
            return gpu.schedule(launch.runnable(platform), layouts, launch.sizes, launch.on_error)
        return lower.schedule(
            launch.runnable(platform), layouts, launch.sizes, cpu.vector_bits(), launch.on_error
        )

    return _stored("schedule", launch, make) if platform == "cuda" else make()  # `CpuCall` is far smaller


def staged(launch: Launch) -> stages.Staged | stages.OnHost | None:
    """How a launch runs in a GPU program, unless it is one kernel."""
    return _staged(launch, settings.current())


@functools.lru_cache(maxsize=128)
def _staged(launch: Launch, _: settings.Settings) -> stages.Staged | stages.OnHost | None:
    @phases.of("passes")
    def make() -> stages.Staged | stages.OnHost | None:
        layouts, grows = [port.layout for port in launch.ports], ir.growth.is_used_in(launch.swept().body)
        return stages.plan(launch.runnable("cuda"), layouts, launch.sizes, grows)

    return _stored("stages", launch, make)


def host_launch(stage: stages.Offloaded, sizes: tuple[int, ...]) -> Launch:
    ports = tuple(Port(x, stage.layouts[x]) for x in stage.program.params)
    return Launch(stage.program, ports, sizes, "nan", None, stage.updates)


@dataclasses.dataclass(frozen=True)
class _Planned:
    """A schedule, compared by what it was made from and by what the batch's size decided."""

    key: Hashable
    plan: ir.Schedule = dataclasses.field(compare=False)


def _planned(launch: Launch, plan: ir.Schedule, platform: str) -> _Planned:
    # The bounds of an interior depend on the grid alone, and those along vmap's axes are read at run time.
    decisions = (plan.sizes, plan.axis, plan.lanes, plan.wide, plan.interior is None, plan.forks, plan.team)
    key = (dataclasses.replace(launch, sizes=()), launch.budget(platform), settings.current(), decisions)
    return _Planned(key, plan)


def cpu_payload(plan: ir.Schedule, code: cpu_codegen.CpuCode) -> bytes:
    return payload.pack(code.llvm_ir, optimise=plan.optimise)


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
    make = phases.of("code generation")(lambda: ptx.emit(planned.plan, sizes))
    is_known = all(isinstance(size, int | None) for size in planned.plan.sizes)
    return stored.result(lambda: ("ptx", planned.plan, sizes), make) if is_known else make()


def _relays(plan: ir.Schedule) -> bool:
    """Whether a failure would end the launch at once, which on one of several CPU devices it must not."""
    return not plan.flags and plan.program.body.has(ir.Check)


class CpuCall(NamedTuple):
    """All that XLA needs to run a launch on the CPU."""

    payload: bytes
    outputs: tuple[tuple[ir.Layout, DType], ...]  # one for each result, and then the flags
    aliased: dict[int, int]  # as in a `Schedule`
    relays: bool
    shows: tuple[Any, ...]


def shows(plan: ir.Schedule) -> tuple[Any, ...]:
    """Those of its prints, as its code numbers them."""
    return tuple(op.show for op in plan.program.body.find(ir.Print))


def cpu_call(launch: Launch, has_peers: bool) -> CpuCall:
    return _cpu_call(launch, has_peers, settings.current())


@functools.lru_cache(maxsize=128)
def _cpu_call(launch: Launch, has_peers: bool, _: settings.Settings) -> CpuCall:
    def make() -> CpuCall:
        plan = schedule(launch, "cpu")
        code = _generate_payload(_planned(launch, plan, "cpu"), has_peers)
        return CpuCall(
            code,
            tuple((plan.layouts[x], x.dtype) for x in plan.modes),
            plan.aliased,
            _relays(plan),
            shows(plan),
        )

    return _stored(("cpu", cpu.vector_bits(), has_peers), launch, make)


@functools.lru_cache(maxsize=128)
@phases.of("code generation")
def _generate_payload(planned: _Planned, has_peers: bool) -> bytes:
    """It runs once for all batch sizes that lead to the same decisions."""
    plan = planned.plan
    # A device cannot stop alone, and to agree with the others just for that would slow every call.
    return cpu_payload(plan, cpu_codegen.emit(plan, stoppable=not has_peers or _relays(plan)))


def describe_checks(program: ir.Program) -> list[str]:
    checks = program.body.find(ir.Check)
    return list(
        dict.fromkeys(f"{op.failure.error}: {'...'.join(op.failure.text)} ({op.location})" for op in checks)
    )
