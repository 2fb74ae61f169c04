"""Decides whether a launch is one kernel, is split, or runs on the host."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from loopax._src import ir
from loopax._src.base import abi, limits, settings
from loopax._src.lower import gpu
from loopax._src.lower.gpu.costs import FULL, WARP
from loopax._src.stages.choose import choose
from loopax._src.stages.kernels import Array, Kernel, Kernels
from loopax._src.stages.split import Split
from loopax._src.stages.steps import Fresh, Library, Stage, Step, While, walk
from loopax._src.stages.times import CROSSING, LAUNCH, Times

_FEW_ITEMS = 3  # with more, tests that force stages still get the single launch
_MOST_STAGES = 256  # each takes tens of milliseconds to compile
_STAGES_PER_FORCED = 4  # which keeps the tests quick
_SPLIT_GAIN = 1.05  # the model is rough, so a split must promise this much
_CAPACITY_GAIN = 4  # and so must a GPU, if a few items would run there within a capacity


class OnHost(NamedTuple):
    """The whole launch runs as it does in a CPU program."""

    work: float


@dataclasses.dataclass(frozen=True)
class Staged:
    program: ir.Program
    steps: list[Step]
    kernels: dict[Stage, Kernel]
    arrays: dict[ir.Value, Array]
    sizes: tuple[int, ...]
    modes: dict[ir.Value, int]  # as in a `Schedule`
    aliases: dict[ir.Value, ir.Value]
    failed: ir.Value | None


def plan(
    program: ir.Program, layouts: Sequence[ir.Layout], sizes: tuple[Any, ...], grows: bool
) -> Staged | OnHost | None:
    """How a launch runs in a GPU program, unless it is one kernel. On the CPU, its memory `grows`."""
    if not all(isinstance(size, int) for size in sizes) or (items := math.prod(sizes)) == 0:
        return None
    if settings.current().stages < 0 or not program.body.has(
        ir.Product, *(() if items >= FULL else (ir.Repeat, ir.Copy, ir.Alloc))
    ):
        return None
    chosen, (program, placement) = settings.current(), gpu.before_stages(program, layouts, items)
    by_param = dict(zip(program.params, layouts, strict=True))

    def split(times: Times, most: int) -> Staged | None:
        summed = [x for x, mode in placement.modes.items() if mode == abi.SUMMED]
        found = choose(program, times, summed)
        steps = Split(*found)
        if not steps.is_cut or sum(isinstance(step, Stage) for step in walk(steps.steps)) > most:
            return None
        kernels = Kernels(found.program, steps, by_param, sizes)
        fields = kernels.of, kernels.arrays, sizes, placement.modes, placement.aliases, kernels.failed
        return Staged(found.program, steps.steps, *fields) if _completes(kernels, steps.steps) else None

    if chosen.stages and items <= _FEW_ITEMS:
        times = Times(program, by_param, sizes, chosen.host)
        times.force(program, chosen.stages)
        if staged := split(times, _STAGES_PER_FORCED * chosen.stages):
            return staged
    times, ops = Times(program, by_param, sizes, chosen.host), program.body.ops
    whole, route = LAUNCH + times.costs.kernel(ops, items)[0], times.route(program.body, items, "item")
    on_host = times.transfer(program.params) + times.on_host(ops) if chosen.host else math.inf

    def beats(time: float) -> bool:
        return (
            on_host < _CAPACITY_GAIN * time
            if grows and items <= WARP
            else on_host + CROSSING <= time + LAUNCH
        )

    pays = route.is_cut and _SPLIT_GAIN * route.time < whole
    if pays and not beats(route.time) and (staged := split(times, _MOST_STAGES)):
        return staged
    return OnHost(items * sum(times.work(op, 1) for op in ops)) if beats(whole) else None


def _completes(kernels: Kernels, steps: Sequence[Step]) -> bool:
    """Gives arrays to what only XLA touches, and tells whether every kernel can take its own."""
    for step in walk(steps):
        for x in (*step.op.reads, *step.op.writes) if isinstance(step, Library) else ():
            kernels.array(x)
        if isinstance(step, Fresh | While):
            kernels.array(step.array if isinstance(step, Fresh) else step.counter)
    return all(
        len(plan.layouts) + len(plan.modes) <= limits.MOST_GPU_ARRAYS for plan, _ in kernels.of.values()
    )
