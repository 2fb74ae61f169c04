"""The JAX code that runs the steps. See Note [Stages]."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src import ir
from loopax._src.base import abi, dtypes
from loopax._src.stages import dots
from loopax._src.stages.host import Offloaded
from loopax._src.stages.plan import Staged
from loopax._src.stages.sorts import Sort
from loopax._src.stages.steps import Fresh, Library, Stage, Step, When, While, walk

Arrays = dict[ir.Value, Any]

Launcher = Callable[[ir.Schedule | Offloaded, Arrays], Arrays]
"""Gives a stage's outputs. A kernel updates those that it is given, and the others start as anything. On the
host, so does an input that is not given."""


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
                    arrays |= self._stage(step, arrays)
                case Library(Sort(order, keys)):
                    pair = self.get(arrays, keys), self.get(arrays, order)
                    arrays[order] = jax.lax.sort(pair, is_stable=True, num_keys=1)[1]
                case Library(ir.Product() as op):
                    arrays[op.target.buffer] = self._product(op, arrays)
                case While():
                    arrays |= self._loop(step, arrays)
                case When():
                    arrays |= self._branch(step, arrays)
        return arrays

    def _stage(self, stage: Stage, arrays: Arrays) -> Arrays:
        plan, names = self.staged.kernels[stage]
        if isinstance(plan, ir.Schedule):
            given = {p: self.get(arrays, x) for p, x in names.items() if x in arrays or p not in plan.modes}
            return {names[p]: x.astype(names[p].dtype) for p, x in self.launch(plan, given).items()}
        found = self.launch(
            plan, {p: arrays[x] for p, x in names.items() if x in arrays and p not in plan.modes}
        )
        results = {
            names[p]: arrays[names[p]] + found[p] if plan.layouts[p].is_shared else found[p]
            for p in plan.modes
        }
        if plan.passed and (failed := self.staged.failed):
            results[failed] = arrays[failed] + (1 - found[plan.passed])
        return results

    def _product(self, op: ir.Product, arrays: Arrays) -> jax.Array:
        *batch, size = self.staged.arrays[op.target.buffer].shape
        left, right = (self._matrix(arrays, x, batch) for x in (op.left, op.right))
        product = jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
        return jnp.broadcast_to(product, (*batch, *product.shape[-2:])).reshape(*batch, size)

    def _matrix(self, arrays: Arrays, matrix: ir.Matrix, batch: Sequence[int]) -> jax.Array:
        """With the axes of the launch and of the maps in front, each of length 1 if the array lacks it."""
        if not dots.is_row_major(matrix):
            return self._matrix(arrays, matrix.T, batch).mT
        dims = self.staged.arrays[matrix.buffer].layout.dims
        present = [dim for dim in dims if dim is not None]
        x = jnp.moveaxis(self.get(arrays, matrix.buffer), present, range(len(present)))
        sizes = (1 if dim is None else size for dim, size in itertools.zip_longest(dims, batch))
        return x.reshape(*sizes, *dots.shape_of(matrix))

    def _changed(self, steps: Sequence[Step], arrays: Arrays) -> Arrays:
        """The arrays from outside `steps` that they write."""
        kernels = [self.staged.kernels[step] for step in walk(steps) if isinstance(step, Stage)]
        inside = {step.array for step in walk(steps) if isinstance(step, Fresh)}
        stages = (step for step in walk(steps) if isinstance(step, Stage))
        inside |= {x for stage in stages for op in stage.ops for x in op.results}
        written = [kernel.arrays[param] for kernel in kernels for param in kernel.plan.modes]
        if self.staged.failed and any(kernel.plan.program.body.has(ir.Check) for kernel in kernels):
            written.append(self.staged.failed)
        return {x: self.get(arrays, x) for x in written if x not in inside}

    def _any(self, arrays: Arrays, go: jax.Array) -> jax.Array:
        """Whether `go` is true in some thread of an item that has not failed."""
        flags = go.reshape(*self.staged.sizes, -1)
        return jnp.any(flags & (arrays[self.staged.failed] == 0) if self.staged.failed else flags)

    def _loop(self, step: While, arrays: Arrays) -> Arrays:
        changed, dtype = self._changed(step.body, arrays), step.counter.dtype

        def named(values: Sequence[Any]) -> Arrays:
            return arrays | dict(zip(changed, values, strict=True))

        def take(counter: Any, values: list[Any]) -> list[Any]:
            after = self.steps(step.body, named(values) | {step.counter: counter.reshape(1)})
            return [after[x] for x in changed]

        def take_all(first: Any, values: list[Any]) -> list[Any]:
            if step.steps == 1:
                return take(first, values)
            return jax.lax.while_loop(
                lambda state: state[0] < step.steps,
                lambda state: (state[0] + 1, take(first + state[0], state[1])),
                (jnp.zeros((), dtype), values),
            )[1]

        def goes_on(state: tuple[Any, list[Any]]) -> jax.Array:
            assert step.until is not None
            return self._any(named(state[1]), state[0] < named(state[1])[step.until])

        def body(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            return jnp.minimum(
                state[0], dtype.type(dtypes.bounds(dtype)[1] - step.steps)
            ) + step.steps, take_all(*state)

        start = np.zeros((), dtype), [*changed.values()]
        values = take_all(*start) if step.until is None else jax.lax.while_loop(goes_on, body, start)[1]
        return dict(zip(changed, values, strict=True))

    def _branch(self, step: When, arrays: Arrays) -> Arrays:
        changed = self._changed(step.body, arrays)

        def body(values: list[Any]) -> list[Any]:
            after = self.steps(step.body, arrays | dict(zip(changed, values, strict=True)))
            return [after[x] for x in changed]

        values = jax.lax.cond(
            self._any(arrays, arrays[step.go]), body, lambda same: same, [*changed.values()]
        )
        return dict(zip(changed, values, strict=True))
