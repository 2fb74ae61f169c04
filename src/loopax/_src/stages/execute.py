"""The JAX code that runs the steps. See Note [Stages]."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from loopax._src import ir
from loopax._src.base import abi
from loopax._src.stages import dots
from loopax._src.stages.plan import Staged
from loopax._src.stages.steps import Dot, Fresh, Stage, Step, When, While, walk

Arrays = dict[ir.Value, Any]

Launcher = Callable[[ir.Schedule, Arrays], Arrays]
"""Gives a schedule's outputs. It updates those that it is given, and the others start as anything."""

_MOST_IDLE_STEPS = 2**12  # that a loop may go on for after a failure, so as not to wait for the host in each


def execute(staged: Staged, operands: Sequence[Any], launch: Launcher) -> tuple[list[jax.Array], Any]:
    """The outputs, and how often each item failed, if any can."""
    run = _Run(staged, launch)
    inputs = (x for x in staged.program.params if x not in staged.modes)
    arrays = dict(zip(inputs, operands, strict=True))
    arrays |= {output: arrays[source] for output, source in staged.aliases.items()}
    with jax.enable_x64():
        zeroed = [x for x, mode in staged.modes.items() if mode != abi.WRITTEN]
        arrays |= {x: run.zeros(x) for x in (*zeroed, staged.failed) if x}
        arrays = run.steps(staged.steps, arrays)
        failed = staged.failed and arrays[staged.failed].reshape(staged.sizes)
        return [run.get(arrays, x) for x in staged.modes], failed


class _Run:
    """An array that nothing has written yet is missing from `arrays`."""

    def __init__(self, staged: Staged, launch: Launcher) -> None:
        self.staged, self.launch = staged, launch

    def zeros(self, x: ir.Value) -> jax.Array:
        return jnp.zeros(self.staged.arrays[x].shape, x.dtype)

    def get(self, arrays: Arrays, x: ir.Value) -> jax.Array:
        return arrays[x] if x in arrays else self.zeros(x)

    def steps(self, steps: Sequence[Step], arrays: Mapping[ir.Value, Any]) -> Arrays:
        arrays = dict(arrays)
        for step in steps:
            match step:
                case Fresh(x, zeroed):
                    arrays |= {x: self.zeros(x)} if zeroed else {}
                case Stage():
                    plan, names = self.staged.kernels[step]
                    given = {
                        p: self.get(arrays, x) for p, x in names.items() if x in arrays or p not in plan.modes
                    }
                    arrays |= {
                        names[p]: x.astype(names[p].dtype) for p, x in self.launch(plan, given).items()
                    }
                case Dot(op):
                    left, right = self._matrix(arrays, op.left), self._matrix(arrays, op.right)
                    product = jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
                    shape = (*self.staged.sizes, *product.shape[-2:])
                    arrays[op.target.buffer] = jnp.broadcast_to(product, shape).reshape(*shape[:-2], -1)
                case While():
                    arrays |= self._loop(step, arrays)
                case When():
                    arrays |= self._branch(step, arrays)
        return arrays

    def _matrix(self, arrays: Arrays, matrix: ir.Matrix) -> jax.Array:
        """With the launch's axes in front, each of length 1 if the items share it."""
        if not dots.is_row_major(matrix):
            return self._matrix(arrays, matrix.T).mT
        dims = self.staged.arrays[matrix.buffer].layout.dims
        present = [dim for dim in dims if dim is not None]
        x = jnp.moveaxis(self.get(arrays, matrix.buffer), present, range(len(present)))
        sizes = (1 if dim is None else size for dim, size in zip(dims, self.staged.sizes, strict=True))
        return x.reshape(*sizes, *dots.shape_of(matrix))

    def _changed(self, steps: Sequence[Step], arrays: Arrays) -> Arrays:
        """The arrays from outside `steps` that they write."""
        kernels = [self.staged.kernels[step] for step in walk(steps) if isinstance(step, Stage)]
        inside = {step.array for step in walk(steps) if isinstance(step, Fresh)}
        stages = (step for step in walk(steps) if isinstance(step, Stage))
        inside |= {x for stage in stages for op in stage.ops for x in op.results}
        written = (kernel.arrays[param] for kernel in kernels for param in kernel.plan.modes)
        return {x: self.get(arrays, x) for x in written if x not in inside}

    def _any(self, arrays: Arrays, go: ir.Value | None) -> jax.Array:
        """Whether `go` is true in some thread of an item that has not failed."""
        flags = arrays[go].reshape(*self.staged.sizes, -1) if go else True
        return jnp.any(flags & (arrays[self.staged.failed] == 0) if self.staged.failed else flags)

    def _loop(self, step: While, arrays: Arrays) -> Arrays:
        changed = self._changed(step.body, arrays)

        def named(values: Sequence[Any]) -> Arrays:
            return arrays | dict(zip(changed, values, strict=True))

        def goes_on(state: tuple[Any, list[Any]]) -> jax.Array:
            if step.count is None:
                return self._any(named(state[1]), step.go)
            if self.staged.failed and step.count > _MOST_IDLE_STEPS:
                return (state[0] < step.count) & self._any(named(state[1]), None)
            return state[0] < step.count

        def body(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            after = self.steps(step.body, named(state[1]) | {step.counter: state[0].reshape(1)})
            return state[0] + 1, [after[x] for x in changed]

        _, values = jax.lax.while_loop(
            goes_on, body, (jnp.zeros((), step.counter.dtype), [*changed.values()])
        )
        return dict(zip(changed, values, strict=True))

    def _branch(self, step: When, arrays: Arrays) -> Arrays:
        changed = self._changed(step.body, arrays)

        def body(values: list[Any]) -> list[Any]:
            after = self.steps(step.body, arrays | dict(zip(changed, values, strict=True)))
            return [after[x] for x in changed]

        values = jax.lax.cond(self._any(arrays, step.go), body, lambda same: same, [*changed.values()])
        return dict(zip(changed, values, strict=True))
