"""Takes the NumPy arguments that a kernel writes to through JAX, and back. See Note [NumPy arguments]."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from loopax._src import frontend
from loopax._src.base.errors import KernelError, Location

_MOST_WORK: Any = 100_000  # for NumPy's exact test of overlap; its older stubs allow only -1 and 0


class _Array(NamedTuple):
    position: int  # among the operands
    first: int  # the earliest position of the same array
    view: frontend.View


Arrays = tuple[_Array, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Written:
    arrays: Arrays
    closed_over: Sequence[np.ndarray]


def among(operands: Sequence[Any]) -> Arrays:
    """An array with no axes is a number, as it is everywhere in a kernel."""
    firsts: dict[int, int] = {}
    return tuple(
        _Array(k, firsts.setdefault(id(x), k), _view_of(x))
        for k, x in enumerate(operands)
        if isinstance(x, np.ndarray) and x.ndim
    )


def _view_of(x: np.ndarray) -> frontend.View:
    """A small layout like that of `x`, so that `ravel` and `reshape` give views just where NumPy's do."""
    if x.flags.c_contiguous:
        return frontend.View(x.shape, x.dtype)
    strides, step, inner, length = [0] * x.ndim, 1, x.itemsize, 1
    for axis in _axes(x):
        ratio, rest = divmod(stride := abs(x.strides[axis]), inner)
        step *= ratio if not rest and length <= ratio <= 2 * length else 2 * length + 1
        strides[axis], inner, length = step if x.strides[axis] > 0 else -step, stride or 1, x.shape[axis]
    return frontend.View(x.shape, x.dtype, tuple(strides))


def _axes(x: np.ndarray) -> list[int]:
    """From the innermost in memory."""
    return sorted((axis for axis, n in enumerate(x.shape) if n > 1), key=lambda axis: abs(x.strides[axis]))


def _window(memory: np.ndarray, view: frontend.View) -> np.ndarray:
    strides = view.strides and [stride * view.dtype.itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, memory, view.offset * view.dtype.itemsize, strides)


def as_operands(operands: Sequence[Any], written: Written) -> tuple[list[Any], list[np.ndarray]]:
    """The operands, with its memory in place of each written array; and those arrays."""
    result, arrays = list(operands), []
    for position, first, view in written.arrays:
        if position != first:
            result[position] = 0  # the first stands for it
            continue
        arrays.append(x := operands[position])
        _check(x, [*(other for other in operands if other is not x), *written.closed_over])
        if view.strides is None:
            memory = np.asarray(x).reshape(-1)
        else:
            _window(memory := np.zeros(view.size, view.dtype), view)[...] = x
        result[position] = memory.view(view.word)
    return result, arrays


def as_writable(operands: Sequence[Any], arrays: Arrays, is_trial: bool = False) -> list[Any]:
    """In a trace, the operands with what the frontend may write to. A trial's program is never run."""
    result = list(operands)
    for position, first, view in arrays:
        memory = None if is_trial else operands[position]
        result[position] = frontend.Writable(view, memory) if position == first else result[first]
    return result


def write_back(targets: Sequence[np.ndarray], arrays: Arrays, results: Sequence[jax.Array]) -> None:
    views = (view for position, first, view in arrays if position == first)
    for target, view, result in zip(targets, views, results, strict=True):
        np.copyto(target, _window(np.asarray(result), view))


def _check(x: np.ndarray, others: Sequence[Any]) -> None:
    if not x.flags.writeable:
        raise ValueError("The kernel writes to a NumPy array that is read-only. Pass it a `.copy()`.")
    if (not x.flags.forc and _overlaps_itself(x)) or any(_overlap(x, other) for other in others):
        raise KernelError(
            "The kernel writes to a NumPy array whose memory it can also reach in another way.",
            "Pass a `.copy()` of what it only reads, or pass the whole array and slice it in the kernel.",
        )


def _overlap(x: np.ndarray, other: Any) -> bool:
    try:
        return isinstance(other, np.ndarray) and np.shares_memory(x, other, max_work=_MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(x: np.ndarray) -> bool:
    reach = x.itemsize
    for axis in _axes(x):
        if abs(x.strides[axis]) < reach:
            return True
        reach += abs(x.strides[axis]) * (x.shape[axis] - 1)
    return False


def not_direct(location: Location | None) -> KernelError:
    return KernelError(
        "Under jit, vmap or grad, a kernel cannot update a NumPy argument in place, as `+=` does here.",
        "Write `a = a + b`, or pass `jnp.asarray(a)`, to leave the array as it is. Or pass `jax.new_ref(a)`.",
        location,
    )
