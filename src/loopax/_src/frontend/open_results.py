"""Results whose length comes from data, which only a direct call can give.

Note [Open results]. XLA knows only static shapes. So the kernel gives an `OpenResult`: a flat array that
holds as much as the bound or a GPU's capacity, and the true shape. Python waits for it and cuts it to size.
On the CPU a larger result comes in memory from `malloc`, so that nothing has to run twice.
"""

import ctypes
import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from loopax._src import ir
from loopax._src.base.dtypes import INT64, UINT32
from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts, ndarrays, pairs
from loopax._src.frontend.arrays import indices, lazy, lengths, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array, capacity

_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


class RunTimeLength(KernelError):
    """A result has a run-time length, and the trace does not allow that."""


def refusal() -> KernelError:
    return RunTimeLength(
        "The length of this result is known only at run time. Only a direct call can give it: under jit, "
        "vmap, grad or grid, a result's shape must be static.",
        "Give it one shape on every path. If its length depends on data, return an array of fixed length "
        "and the count, and slice outside; jnp.nonzero and its kin pad to `size=n`.",
    )


@functools.partial(jax.tree_util.register_dataclass, data_fields=["flat", "words"], meta_fields=[])
@dataclasses.dataclass(frozen=True, eq=False)
class OpenResult:
    flat: Any
    words: Any  # the two halves of the address, if it has one, and of each length

    def on_host(self) -> np.ndarray:
        """It may be called only once."""
        address, *shape = np.asarray(self.words).view(np.int64).tolist()
        if not address:
            return np.asarray(self.flat)[: math.prod(shape)].reshape(shape).copy()
        try:
            ctypes.memmove((result := np.empty(shape, self.flat.dtype)).ctypes.data, address, result.nbytes)
        finally:
            _free(address)
        return result

    def value(self) -> Any:
        return jax.device_put(self.on_host(), self.flat.sharding if self.flat.committed else None)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["columns"], meta_fields=["item"])
@dataclasses.dataclass(frozen=True, eq=False)
class OpenList:
    """A list of numbers, or of like tuples of them."""

    columns: tuple[Any, ...]
    item: Any  # the structure of one

    def value(self) -> list[Any]:
        return [
            self.item.unflatten(row)
            for row in zip(*(x.on_host().tolist() for x in self.columns), strict=True)
        ]


def is_open(x: Any) -> bool:
    return isinstance(x, OpenResult | OpenList)


def of(cx: Context, x: Array) -> OpenResult:
    if not cx.hints.may_be_open or pairs.is_key(x.dtype):
        raise refusal()
    b, dtype = cx.b, jax.dtypes.canonicalize_dtype(x.dtype)
    x, size = ndarrays.for_jax(cx, x, dtype), lengths.product(cx, x.shape)
    flat = lazy.new(cx, dtype, (cx.gpu_capacity if layouts.is_packed(x.shape) else capacity(x.shape),))

    def in_place() -> list[ir.Value]:
        lazy.fill(cx, views.reshape(cx, views.along(cx, flat, 0, 0, size), x.shape), x)
        return [ir.Const(INT64, 0)]

    def apart() -> tuple[ir.Value, ...]:
        copy, count = lazy.evaluate(cx, x), b.op("mul", indices.value(cx, size), pairs.width(dtype))
        return b.emit(ir.Export(lazy.buffer_of(cx, copy), count, ir.Value(INT64), location=b.location))

    fits = indices.test(cx, "le", size, flat.size) if layouts.is_packed(x.shape) else ir.TRUE
    numbers = [*b.if_(fits, in_place, apart), *(b.convert(indices.value(cx, n), INT64) for n in x.shape)]
    words = [b.convert(b.op("shr", n, shift), UINT32) for n in numbers for shift in (0, 32)]
    return OpenResult(flat, lazy.table(cx, (len(words),), UINT32, words))
