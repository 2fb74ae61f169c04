"""Traces one call of a kernel to a program."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes, tracebacks
from loopax._src.base.dtypes import INT64
from loopax._src.base.errors import KernelError, Location, locate
from loopax._src.frontend import calls, pairs, refs, results
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.guesses import Hints, Retrace
from loopax._src.frontend.values import (
    Num,
    Pair,
    Stack,
    Unreachable,
    Unset,
)


@dataclasses.dataclass(frozen=True)
class Traced:
    """The program's parameters are the operands, then the leaves of the result, then the Refs' new values."""

    program: ir.Program
    operands: list[Any]
    tree: Any
    shapes: list[tuple[int, ...]]
    summed: list[bool]
    dtypes: list[Any]
    refs: list[Any]

    def result(self, outputs: Sequence[Any]) -> Any:
        """Also writes to the Refs."""
        arrays, count = list(map(pairs.join, outputs, self.dtypes)), self.tree.num_leaves
        for ref, array in zip(self.refs, arrays[count:], strict=True):
            ref[...] = array
        return jax.tree.unflatten(self.tree, arrays[:count])


def trace(
    kernel: Any,
    name: str,
    location: Location | None,
    args: Sequence[Any],
    keywords: dict[str, Any],
    extents: tuple[int, ...],
    summed: Any,
) -> Traced:
    """Traces `kernel(*index, *args, **keywords)` for an index into `extents`. `summed` is `grid`'s `sum`."""

    hints = Hints()

    def attempt(wide: bool) -> Traced:
        cx = Context(wide, hints)
        indices = tuple(ir.Value(dtypes.index_type(extent)) for extent in extents)
        cx.spans.update((index, (0, max(n - 1, 0))) for index, n in zip(indices, extents, strict=True))
        numbers = [Num(cx.b.convert(index, cx.int), weak=True) for index in indices]
        leaves, tree = jax.tree.flatten(
            _run(cx, kernel, [*numbers, *args], keywords), is_leaf=lambda x: isinstance(x, Pair | Stack)
        )
        leaves = [cx.lift(leaf) for leaf in leaves]
        if not wide and any(dtypes.index_type(ref.buffer.size) == INT64 for ref in cx.inputs):
            return attempt(True)
        if unwritten := refs.unwritten(cx):
            hints.read_only |= unwritten
            raise Retrace
        refs.check_one_item(cx, extents)
        if not (leaves or cx.refs or hints.read_only or cx.b.scope.finish().has(ir.Print)):
            raise KernelError(
                "This kernel returns nothing.",
                "Return its results, or pass `jax.new_ref(x)` for an argument that it should write to.",
            )
        sums = _flags(summed, tree) + [False] * len(cx.refs)
        leaves += [local for _, local in cx.refs]
        cx.b.location = location
        outputs = [results.output(cx, leaf, is_sum) for leaf, is_sum in zip(leaves, sums, strict=True)]
        params = (*cx.inputs, *(lazy.buffer_of(cx, output) for output in outputs))
        body, writes_refs = cx.b.scope.finish(), bool(cx.refs)
        program = lazy.finish(cx, ir.Program(name, params, indices, extents, body, location, (), writes_refs))
        shapes = [output.shape + (2,) * (pairs.width(output.dtype) - 1) for output in outputs]
        for (file, line), message in cx.warnings.items():
            warnings.warn_explicit(message, UserWarning, file, line)
        types = [output.dtype for output in outputs]
        return Traced(program, cx.operands, tree, shapes, sums, types, [ref for ref, _ in cx.refs])

    try:
        return _settle(hints, lambda: attempt(any(dtypes.index_type(extent) == INT64 for extent in extents)))
    except KernelError as error:
        tracebacks.raise_in_source(locate(error, location))
    except RecursionError:
        raise KernelError(
            "An expression in this kernel is nested too deeply.",
            "Split it into several statements.",
            location,
        ) from None


def _settle(hints: Hints, attempt: Callable[[], Traced]) -> Traced:
    """Traces until the hints suffice. A refusal may go once a size that a loop computes is static."""
    refusal = None
    while True:
        try:
            return attempt()
        except Retrace:
            continue
        except KernelError as error:
            if refusal:
                raise refusal from refusal.__cause__
            if not hints.has_static_loops:
                raise
            refusal, hints.unrolls_them = error, True


def _run(cx: Context, kernel: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    try:
        result = calls.call(cx, kernel, args, keywords)
    except Unreachable:
        problem, where = "It never returns.", None
        for check in cx.b.scope.finish().find(ir.Check):
            if check.ok == ir.FALSE:
                failure = f"{check.failure.error}: {'...'.join(check.failure.text)}"
                problem, where = f"With these arguments the kernel always raises {failure}", check.location
        raise KernelError(problem, "Some path must reach a `return`.", where) from None
    if isinstance(result, Unset):
        raise KernelError(f"The result {result.problem}", result.fix, result.location)
    return result


def _flags(summed: Any, tree: Any) -> list[bool]:
    try:
        return jax.tree.leaves(jax.tree.broadcast(summed, jax.tree.unflatten(tree, range(tree.num_leaves))))
    except ValueError:
        raise ValueError(f"sum={summed!r} is not a prefix of the kernel's result, {tree}.") from None
