"""Decides whether a launch is split, and splits it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import limits, settings
from loopax._src.lower import gpu
from loopax._src.stages.choose import choose, is_spread
from loopax._src.stages.kernels import Array, Kernel, Kernels
from loopax._src.stages.split import Split
from loopax._src.stages.steps import Dot, Fresh, Stage, Step, When, While, walk

_MANY_ITEMS = 2**13  # they keep a GPU busy enough by themselves
_FEW_ITEMS = 3  # with more, tests that force stages still get the single launch
_MOST_STAGES = 256  # each takes tens of milliseconds to compile
_STAGES_PER_FORCED = 4  # which keeps the tests quick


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

    @property
    def plans(self) -> list[ir.Schedule]:
        return [self.kernels[step].plan for step in walk(self.steps) if isinstance(step, Stage)]

    def outline(self, steps: Sequence[Step] | None = None) -> list[str | ir.Schedule]:
        """A line for each step of XLA's, with the stages among them."""
        lines: list[str | ir.Schedule] = []
        for step in self.steps if steps is None else steps:
            if isinstance(step, Stage):
                lines.append(self.kernels[step].plan)
            elif isinstance(step, Dot):
                lines.append("XLA's matrix product")
            elif isinstance(step, While | When):
                name, count = ("loop", step.count) if isinstance(step, While) else ("branch", None)
                how = "that waits for the host" if count is None else f"of {count:,} steps"
                lines += [f"a {name} {how}, around:", *self.outline(step.body), f"the end of the {name}"]
        return lines


def plan(program: ir.Program, layouts: Sequence[ir.Layout], sizes: tuple[Any, ...]) -> Staged | None:
    """The stages of a launch on a GPU, unless it is better as one."""
    if not all(isinstance(size, int) for size in sizes) or not program.body.has(ir.Map, ir.Product, ir.Copy):
        return None
    items = math.prod(sizes)
    if not 0 < items < _MANY_ITEMS:
        return None
    program, placement = gpu.before_stages(program, layouts)
    forced = settings.current().stages if items <= _FEW_ITEMS else 0
    found = (forced and _split(program, items, forced, _STAGES_PER_FORCED * forced)) or _split(program, items)
    if not found:
        return None
    program, split = found
    kernels = Kernels(program, split, dict(zip(program.params, layouts, strict=True)), sizes)
    for step in walk(split.steps):
        for x in (*step.op.reads, *step.op.writes) if isinstance(step, Dot) else ():
            kernels.array(x)
        if isinstance(step, Fresh | While):
            kernels.array(step.array if isinstance(step, Fresh) else step.counter)
    if any(len(plan.layouts) + len(plan.modes) > limits.MOST_GPU_ARRAYS for plan, _ in kernels.of.values()):
        return None
    return Staged(
        program,
        split.steps,
        kernels.of,
        kernels.arrays,
        sizes,
        placement.modes,
        placement.aliases,
        kernels.failed,
    )


def _split(
    program: ir.Program, items: int, forced: int = 0, most: int = _MOST_STAGES
) -> tuple[ir.Program, Split] | None:
    program, dots = choose(program, items, forced)
    if not any(map(is_spread, program.body.walk())):
        return None
    split = Split(program, dots)
    return (program, split) if sum(isinstance(step, Stage) for step in walk(split.steps)) <= most else None
