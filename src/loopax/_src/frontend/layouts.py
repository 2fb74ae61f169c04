"""Where the elements of an array lie in its storage. Nothing here emits an op."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.frontend import pairs
from loopax._src.frontend.values import Access, Array, Shape, Storage, capacity, is_known, most

Order = Sequence[int]
"""The axes, from the one with the largest stride to the one with the smallest."""


def dense_strides(shape: Shape, dtype: Any, order: Order | None = None) -> tuple[int, ...]:
    """An axis of run-time length has room for its bound."""
    strides, step = [0] * len(shape), pairs.width(dtype)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= most(shape[axis])
    return tuple(strides)


def is_packed(shape: Shape) -> bool:
    """Whether a new array of this shape is unbounded. See Note [Lengths] in arrays/lengths.py."""
    return not is_known(shape) and capacity(shape) > limits.LARGEST_BOUND


def is_padded(storage: Storage) -> bool:
    """Whether its rows may lie further apart than NumPy's, since each has room for its bound."""
    if storage.made is None:
        return any(
            source is not None and source.made and is_padded(source) for source in storage.sources or ()
        )
    shape, strides = storage.made
    if is_packed(shape):
        return False
    return any(
        not isinstance(n, int) and m != 1 and axis != other and step <= outer  # type: ignore[operator]
        for axis, (n, step) in enumerate(zip(shape, strides, strict=True))
        for other, (m, outer) in enumerate(zip(shape, strides, strict=True))
    )


def whole(
    buffer: ir.Value, scope: ir.Scope, shape: Shape, dtype: Any, access: Access, order: Order | None = None
) -> Array:
    """The array that fills `buffer`."""
    return Array(
        shape, dtype, Storage(buffer.buffer, scope, buffer), 0, dense_strides(shape, dtype, order), access
    )


def has_strides(a: Array, strides: Sequence[Any]) -> bool:
    return all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, strides, strict=True))


def is_dense(a: Array) -> bool:
    """Whether the elements follow one another, in row-major order."""
    return is_known(a.shape[1:]) and has_strides(a, dense_strides(a.shape, a.dtype))


def is_whole(a: Array) -> bool:
    """Whether `a` is all of its storage, in row-major order."""
    fills = is_known(a.shape) and a.size * pairs.width(a.dtype) == a.storage.type.size
    return fills and a.offset == 0 and is_dense(a)


def is_static(a: Array) -> bool:
    return all(isinstance(stride, int) for stride in a.strides)


def model(shape: Sequence[int], strides: Sequence[Any], width: int = 1, offset: int = 0) -> np.ndarray:
    """A NumPy array with this layout, a byte to each scalar, for NumPy to reason about. It is never read."""
    base = _ORIGIN.view(f"int{8 * width}")
    return np.lib.stride_tricks.as_strided(base, (2, *shape), (offset, *strides))[1, ...]


_ORIGIN = np.empty(2, np.int8)


def order_of(*arrays: Array) -> Order:
    """The order that NumPy gives a result of these arrays, which have one rank. It also suits a loop nest."""
    rank = arrays[0].ndim
    known = [steps for a in arrays if rank > 1 and (steps := _steps(a))]
    if all(map(_descends, known)):
        return range(rank)
    result = np.nditer([*(model([2] * rank, steps) for steps in known), None]).operands[-1]
    return sorted(range(rank), key=lambda axis: -result.strides[axis])


def _steps(a: Array) -> list[int] | None:
    """Numbers in the order of the strides of `a`, if that is known, with 0 for an axis that has no say."""
    steps: list[Any] = [0 if n == 1 else stride for n, stride in zip(a.shape, a.strides, strict=True)]
    if {abs(x) for x in steps if isinstance(x, int)} - {0} == {pairs.width(a.dtype)}:  # none is smaller
        return [x if isinstance(x, int) else 3 + a.ndim - axis for axis, x in enumerate(steps)]
    return steps if all(isinstance(x, int) for x in steps) else None


def _descends(steps: Sequence[int]) -> bool:
    return all(x >= y for x, y in itertools.pairwise(abs(step) for step in steps if step))
