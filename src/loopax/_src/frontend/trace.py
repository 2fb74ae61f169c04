"""Traces one call of a kernel to a program."""

import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes, limits, phases, tracebacks, trees
from loopax._src.base.dtypes import INT64
from loopax._src.base.errors import KernelError, Location, locate
from loopax._src.frontend import calls, open_results, pairs, refs, results
from loopax._src.frontend.arrays import lazy
from loopax._src.frontend.context import Context
from loopax._src.frontend.guesses import Hints, Retrace
from loopax._src.frontend.refs import Writable
from loopax._src.frontend.ufuncs import ReadOnly
from loopax._src.frontend.values import (
    Num,
    Pair,
    Unreachable,
    Unset,
    is_ragged,
)

_FRAMES_PER_LEVEL = 30  # of Python's stack, for each call, loop or branch that a kernel nests
_lock = threading.RLock()
_old_limits: list[int] = []  # one for each trace under way, on any thread


@dataclasses.dataclass(frozen=True)
class Traced:
    """The program's parameters are the operands, the leaves of the result, and then the new values of the
    Refs and of the NumPy arguments."""

    program: ir.Program
    operands: list[Any]
    tree: trees.Tree
    shapes: list[tuple[int, ...]]  # of the parameters
    summed: list[bool]
    dtypes: list[Any]  # of the leaves and the Refs
    refs: list[Any]  # those that are written to
    has_refs: bool
    written: list[Writable]
    updates: tuple[
        tuple[ir.Value, ir.Value], ...
    ]  # the output with each new value, and the input with the old
    closed_over: list[np.ndarray]
    has_open: bool  # see Note [Open results]

    def finish(self, outputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Writes to the Refs. Gives the leaves of the result, and the memory of each written argument."""
        arrays, count = list(map(pairs.join, outputs, self.dtypes)), len(self.dtypes) - len(self.refs)
        for ref, array in zip(self.refs, arrays[count:], strict=True):
            ref[...] = array
        return arrays[:count], list(outputs[len(arrays) :])


def trace(
    kernel: Any,
    name: str,
    location: Location | None,
    args: Sequence[Any],
    keywords: dict[str, Any],
    extents: tuple[int, ...],
    summed: Any,
    stops_at_write: bool = False,
    is_direct: bool = False,
) -> Traced:
    """Traces `kernel(*index, *args, **keywords)` for an index into `extents`. `summed` is `grid`'s `sum`."""

    hints = Hints(is_wide=any(dtypes.index_type(extent) == INT64 for extent in extents))
    hints.may_be_open = is_direct and not extents and not summed
    given, _ = trees.flatten((args, keywords))
    writables = list(dict.fromkeys(x for x in given if isinstance(x, Writable)))

    def attempt() -> Traced:
        cx = Context(hints.is_wide, hints)
        indices = tuple(ir.Value(dtypes.index_type(extent)) for extent in extents)
        cx.spans.update((index, (0, max(n - 1, 0))) for index, n in zip(indices, extents, strict=True))
        numbers = [Num(cx.b.convert(index, cx.int), weak=True) for index in indices]
        (positional, named), locals_ = refs.with_locals(cx, (args, keywords), writables)
        with _watching(cx, stops_at_write):
            result = _run(cx, kernel, [*numbers, *positional], named)
        leaves, tree = trees.flatten(result, is_leaf=lambda x: isinstance(x, Pair))
        if has_open := any(map(is_ragged, leaves)):
            cx.b.location = location
            result = tree.unflatten(open_results.of(cx, x) if is_ragged(x) else x for x in leaves)
            leaves, tree = trees.flatten(result, is_leaf=lambda x: isinstance(x, Pair))
        leaves = [cx.lift(leaf) for leaf in leaves]
        if not hints.is_wide and any(dtypes.index_type(ref.buffer.size) == INT64 for ref in cx.inputs):
            hints.is_wide = True
            raise Retrace
        if unwritten := {id(ref) for ref, local in cx.refs if not refs.is_written(cx, local)}:
            hints.read_only |= unwritten
            raise Retrace
        written = {x: local for x, local in locals_.items() if refs.is_written(cx, local)}
        refs.check_one_item(extents, bool(cx.refs), bool(written))
        has_refs = bool(cx.refs or hints.read_only)
        if not (leaves or has_refs or locals_ or cx.b.scope.finish().has(ir.Print)):
            raise KernelError(
                "This kernel returns nothing.",
                "Return its results, or pass `jax.new_ref(x)` for an argument that it should write to.",
            )
        sums = _flags(summed, tree, len(leaves)) + [False] * len(cx.refs)
        leaves += [local for _, local in cx.refs]
        cx.b.location = location
        outputs = [results.output(cx, leaf, is_sum) for leaf, is_sum in zip(leaves, sums, strict=True)]
        memories = [refs.output(cx, local) for local in written.values()]
        params = (*cx.inputs, *(lazy.buffer_of(cx, output) for output in outputs), *memories)
        body, updated = cx.b.scope.finish(), [*(local for _, local in cx.refs), *written.values()]
        program = ir.Program(name, params, indices, extents, body, location, (), bool(updated))
        for (file, line), message in cx.warnings.items():
            warnings.warn_explicit(message, UserWarning, file, line)
        shapes = [
            *((x.buffer.size,) for x in cx.inputs[: len(locals_)]),
            *(x.shape for x in cx.operands[len(locals_) :]),
            *(output.shape + (2,) * (pairs.width(output.dtype) - 1) for output in outputs),
            *((x.buffer.size,) for x in memories),
        ]
        news = params[len(params) - len(updated) :]
        return Traced(
            program=lazy.finish(cx, program),
            operands=cx.operands,
            tree=tree,
            shapes=shapes,
            summed=sums + [False] * len(written),
            dtypes=[output.dtype for output in outputs],
            refs=[ref for ref, _ in cx.refs],
            has_refs=has_refs,
            written=list(written),
            updates=tuple(zip(news, (cx.starts[local.storage] for local in updated), strict=True)),
            closed_over=cx.closed_over,
            has_open=has_open,
        )

    try:
        with phases.phase("tracing"), _deep_stack():
            return _settle(hints, attempt)
    except KernelError as error:
        tracebacks.raise_in_source(locate(error, location))
    except RecursionError:
        raise KernelError(
            "An expression in this kernel is nested too deeply.",
            "Split it into several statements.",
            location,
        ) from None


@contextlib.contextmanager
def _deep_stack() -> Iterator[None]:
    """Python's usual limit would not hold the deepest nest that a kernel may have."""
    with _lock:
        _old_limits.append(_old_limits[0] if _old_limits else sys.getrecursionlimit())
        sys.setrecursionlimit(_old_limits[0] + _FRAMES_PER_LEVEL * limits.MAX_DEPTH)
    try:
        yield
    finally:
        with _lock:
            if not _old_limits[1:]:
                sys.setrecursionlimit(_old_limits[0])
            _old_limits.pop()


@contextlib.contextmanager
def _watching(cx: Context, stops_at_write: bool) -> Iterator[None]:
    try:
        yield
    except ReadOnly as error:
        error.__class__ = KernelError  # type: ignore[assignment]
        if stops_at_write:
            raise refs.Write from None
        raise
    except KernelError:
        if not (stops_at_write and refs.may_update_argument(cx)):
            raise
    if stops_at_write and refs.may_update_argument(cx):
        raise refs.Write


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


def _flags(summed: Any, tree: trees.Tree, count: int) -> list[bool]:
    if isinstance(summed, bool):
        return [summed] * count
    positions = tree.unflatten(range(count))
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(summed, positions))
    except ValueError:
        structure = jax.tree.structure(positions)
        raise ValueError(f"sum={summed!r} is not a prefix of the kernel's result, {structure}.") from None
    return [flag for _, flag in sorted(zip(jax.tree.leaves(positions), flags, strict=True))]
