"""Writes the program of each stage, and schedules it. See Note [Stages]."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopax._src import ir
from loopax._src.base import abi, dtypes
from loopax._src.ir.footprint import Footprint
from loopax._src.lower import gpu
from loopax._src.lower.analysis import costs
from loopax._src.lower.gpu.costs import Costs
from loopax._src.stages import host
from loopax._src.stages.split import Split
from loopax._src.stages.steps import Guard, Path, Stage, maps_of, walk


class Array(NamedTuple):
    """An XLA array. Its `layout` has the launch's axes, and one for each map around its definition."""

    buffer: ir.Buffer
    layout: ir.Layout
    shape: tuple[int, ...]


class Kernel(NamedTuple):
    plan: ir.Schedule | host.Offloaded
    arrays: dict[ir.Value, ir.Value]  # for each parameter, the name of its array


def _extents(path: Path) -> tuple[int, ...]:
    return tuple(op.most or 0 for op in maps_of(path))


class Kernels:
    """An array is named by the buffer or the scalar that it holds. `failed` counts each item's failures."""

    def __init__(
        self,
        program: ir.Program,
        split: Split,
        layouts: Mapping[ir.Value, ir.Layout],
        sizes: tuple[int, ...],
    ) -> None:
        self.program, self.split, self.sizes = program, split, sizes
        self.arrays = {x: Array(x.buffer, layout, layout.full_shape(sizes)) for x, layout in layouts.items()}
        self.failed = ir.Value(dtypes.INT32) if program.body.has(ir.Check) else None
        if self.failed:
            split.paths[self.failed] = ()
        counts = ir.affine.counts_of(program.body)
        self._collisions = functools.cache(lambda op: Footprint(op, counts).collisions())
        # From the last to the first, so that each knows which of its values later ones load.
        stages = [step for step in walk(split.steps) if isinstance(step, Stage)]
        self.of = {stage: self._kernel(stage) for stage in reversed(stages)}

    def array(self, x: ir.Value) -> Array:
        if x not in self.arrays:
            buffer = x.buffer if x.is_buffer else ir.Buffer(x.dtype, 1, "local")
            path = self.split.paths[x]
            axes = () if path is None else (*self.sizes, *_extents(path))
            layout = ir.Layout((buffer.size,), tuple(range(len(axes))))
            self.arrays[x] = Array(buffer, layout, (*axes, buffer.size))
        return self.arrays[x]

    def _kernel(self, stage: Stage) -> Kernel:
        writer, maps = _Writer(self, stage), maps_of(stage.path)
        writer.guarded(stage.path)
        params, sizes = writer.params, (*self.sizes, *_extents(stage.path))
        program = ir.Program(
            self.program.name,
            tuple(params.values()),
            (*self.program.indices, *(op.counter for op in maps)),
            (*self.program.extents, *_extents(stage.path)),
            writer.b.scope.finish(),
            self.program.location,
        )
        layouts, modes = {}, {}
        for x, param in params.items():
            own = self.array(x).layout
            layouts[param] = ir.Layout(own.shape, (*own.dims, *[None] * (len(sizes) - len(own.dims))))
            if param.buffer.kind == "out":
                collides = x is self.failed or own.is_shared or any(x in self._collisions(op) for op in maps)
                modes[param] = abi.SUMMED if collides else abi.ZEROED
        if stage.on_host:
            work = math.prod(sizes) * Costs(program, layouts, math.prod(sizes)).serial(program.body.ops, None)
            offloaded, names = (
                host.offloaded(program, layouts, len(sizes), work),
                {p: x for x, p in params.items()},
            )
            return Kernel(offloaded, names | {old: names[new] for new, old in offloaded.updates})
        flags = (params[self.failed],) if self.failed in writer.written else ()
        axis = _thread_axis(program, layouts, sizes)
        plan = gpu.schedule_stage(program, layouts, sizes, axis, modes, flags)
        return Kernel(plan, dict(zip(plan.program.params, params, strict=True)))


def _thread_axis(
    program: ir.Program, layouts: Mapping[ir.Value, ir.Layout], sizes: Sequence[int]
) -> int | None:
    """The axis along which the most accesses go to neighbouring elements."""
    merit: Counter[int] = Counter()
    first = len(sizes) - len(program.indices)
    for op, weight in costs.weighted(program.body):
        if isinstance(op, ir.Load | ir.Store) and (layout := layouts.get(op.buffer)):
            terms = ir.linear_form(op.index)
            for axis in range(len(sizes)):
                steps_by_one = axis >= first and abs(terms[program.indices[axis - first]]) == 1
                merit[axis] += round(weight) * (layout.is_innermost(axis) or steps_by_one)
    return max(range(len(sizes)), key=lambda axis: (sizes[axis] >= 8, merit[axis], axis), default=None)


class _Writer(ir.Rewriter):
    def __init__(self, kernels: Kernels, stage: Stage) -> None:
        super().__init__()
        self.kernels, self.split, self.stage = kernels, kernels.split, stage
        self.params: dict[ir.Value, ir.Value] = {}
        self.env = {x: x for x in (*kernels.program.indices, *(op.counter for op in maps_of(stage.path)))}
        self.body = ir.Block((), tuple(stage.ops), ())
        self.kept = [x for op in stage.ops for x in op.results if x in kernels.arrays]
        self.written = {*self.kept, *stage.assigns, *(x for op in self.body.walk() for x in op.writes)}
        if kernels.failed and self.body.has(ir.Check) and not stage.on_host:
            self.written.add(kernels.failed)

    def param(self, x: ir.Value) -> ir.Value:
        if x not in self.params:
            buffer = self.kernels.array(x).buffer
            self.params[x] = ir.Value(ir.Buffer(x.dtype, buffer.size, "out" if x in self.written else "in"))
        return self.params[x]

    def get(self, x: ir.Value) -> ir.Value:
        """Brings a value from outside the stage into it."""
        if x in self.env or isinstance(x, ir.Const | ir.Undef):
            return self[x]
        if x in self.split.same:
            found = self.get(self.split.same[x])
        elif op := self.split.repeated.get(x):
            for operand in op.operands:
                self.get(operand)
            (found,) = self.rewrite(op)
        else:
            found = self.param(x) if x.is_buffer else self.b.load(self.param(x), 0)
        self.env[x] = found
        return found

    def guarded(self, path: Path) -> None:
        """After a failure, a value from an earlier stage may be anything, so that is tested first."""
        failed = self.kernels.failed
        self.b.if_(
            self.b.op("eq", self.get(failed), 0) if failed else ir.TRUE, lambda: self._enter(path), list
        )

    def _enter(self, path: Path) -> None:
        if not path:
            return self._work()
        b, entry = self.b, path[0]
        if isinstance(entry, Guard):
            is_in = self.get(entry.condition) if entry.wanted else b.op("not", self.get(entry.condition))
        else:
            is_in = ir.TRUE if entry.static_count else b.op("lt", entry.counter, self.get(entry.count))
        b.if_(is_in, lambda: self._enter(path[1:]), list)

    def _work(self) -> None:
        for op in self.stage.ops:
            block = ir.Block((), (op,), ())
            for x in ir.free_values(block):
                self.get(x)
            self.block(block)
        values = {**{x: x for x in self.kept}, **self.stage.assigns}
        for variable, x in [(variable, self.get(x)) for variable, x in values.items()]:
            self.b.store(self.param(variable), 0, x)
