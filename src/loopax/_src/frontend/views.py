"""Views whose layout follows from their shapes. None of these emits an op."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend.values import Access, Array, Extents, Formula, Window

Shape = tuple[int, ...]


def dense_strides(shape: Shape, dtype: DType) -> tuple[ir.Value, ...]:
    return tuple(ir.Const(dtype, math.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def whole(ref: ir.Value, shape: Shape, access: Access, element: DType | None = None) -> Array:
    dtype = ref.buffer.index_type
    return Array(ref, ir.Const(dtype, 0), dense_strides(shape, dtype), shape, access, element)


def window(a: Array, shape: Extents) -> Array | Window:
    """`a`, cut down to the run-time lengths in `shape`."""
    return a if all(isinstance(n, int) for n in shape) else Window(a, shape)


def memory(a: Array | Window) -> Array:
    return a.array if isinstance(a, Window) else a


def model(a: Array) -> np.ndarray | None:
    """A NumPy array of bytes with the layout of `a`, if that is static. It must never be read."""
    steps = [stride.value for stride in a.strides if isinstance(stride, ir.Const)]
    if len(steps) < len(a.shape):
        return None
    return np.lib.stride_tricks.as_strided(np.empty(1, np.int8), a.shape, steps)


def is_dense(a: Array) -> bool:
    expected = dense_strides(a.shape, a.offset.dtype)
    return all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, expected, strict=True))


def reshape(a: Array, shape: Shape) -> Array | None:
    """The view that NumPy's reshape gives, or None where it copies or the strides are not static."""
    dtype = a.offset.dtype
    if is_dense(a) or a.size == 0:
        return dataclasses.replace(a, shape=shape, strides=dense_strides(shape, dtype))
    if (layout := model(a)) is None:
        return None
    try:
        strides = np.reshape(layout, shape, copy=False).strides
    except ValueError:
        return None
    return dataclasses.replace(a, shape=shape, strides=tuple(ir.Const(dtype, step) for step in strides))


def transpose(a: Any, axes: Sequence[int]) -> Any:
    """Of an array of any kind."""
    shape = tuple(a.shape[axis] for axis in axes)
    if isinstance(a, Window):
        return window(transpose(a.array, axes), shape)
    if isinstance(a, Formula):
        return dataclasses.replace(
            a, shape=shape, at=lambda index: a.at([index[k] for k in np.argsort(axes)])
        )
    return dataclasses.replace(a, shape=shape, strides=tuple(a.strides[axis] for axis in axes))


def common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise KernelError(f"Shapes {listed} do not broadcast.", "Give the arrays matching shapes.") from None


def broadcast(a: Array, shape: Shape) -> Array:
    extra = len(shape) - len(a.shape)
    old_shape = ((1,) * extra + a.shape)[max(-extra, 0) :]
    if a.size != math.prod(old_shape) or common_shape(old_shape, shape) != shape:
        raise KernelError(
            f"Shape {a.shape} does not fit into shape {shape}.", "Give the arrays matching shapes."
        )
    zero = ir.Const(a.offset.dtype, 0)
    old_strides = ((zero,) * extra + a.strides)[max(-extra, 0) :]
    strides = tuple(
        s if old == new else zero for s, old, new in zip(old_strides, old_shape, shape, strict=True)
    )
    return dataclasses.replace(a, shape=shape, strides=strides)
