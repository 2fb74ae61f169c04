"""The values of a jaxpr while it is compiled.

Note [Tensors]. A tensor is a function from an index to an element, which emits the ops that compute it. So
a transpose or a slice only rewrites the index, and a chain of elementwise ops on a large array becomes one
loop. A small tensor is evaluated at once into a table of IR values, and reaches memory only if something
indexes it at run time.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from loopax._src import ir
from loopax._src.base import dtypes, limits
from loopax._src.frontend import arrays, pairs
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Array
from loopax._src.frontend.views import Shape

Element = Any
"""An IR value, or a tuple of two for a complex number or a key."""

Index = Sequence[ir.Value]
At = Callable[[Index], Element]


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: Any
    at: At
    array: Array | None = None  # the memory that holds it, if any does
    reads: frozenset[ir.Value] = frozenset()  # the buffers that `at` loads from
    depth: int = 0  # how many equations `at` runs through
    costly: bool = False  # `at` computes, so it should run only once for each index

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ref(self) -> ir.Value | None:
        return None if self.array is None else self.array.ref

    @property
    def is_small(self) -> bool:
        return self.size <= limits.SMALL


def dtype_of(aval: Any) -> Any:
    """The dtype of a jaxpr's variable. The tangent of an integer has no bits, and counts as a bool."""
    dtype = dtypes.BOOL if aval.dtype == jax.dtypes.float0 else aval.dtype
    pairs.part_dtype(dtype)
    return dtype


def parts(*elements: Element) -> list[ir.Value]:
    return [part for x in elements for part in (x if isinstance(x, tuple) else (x,))]


def element(values: Sequence[ir.Value]) -> Element:
    return tuple(values) if values[1:] else values[0]


def regroup(values: Iterable[ir.Value], like: Iterable[Element]) -> list[Element]:
    """The inverse of `parts`."""
    rest = iter(values)
    return [element([next(rest) for _ in parts(x)]) for x in like]


def constant(dtype: Any, value: Any) -> Element:
    part = pairs.part_dtype(dtype)
    if pairs.is_complex(dtype):
        return ir.Const(part, complex(value).real), ir.Const(part, complex(value).imag)
    return element([ir.Const(part, value)] * pairs.width(dtype))


def select(cx: Context, c: ir.Value, x: Element, y: Element) -> Element:
    return element([cx.b.op("select", c, *both) for both in zip(parts(x), parts(y), strict=True)])


def choose(cx: Context, c: ir.Value, then: Callable[[], Element], other: Callable[[], Element]) -> Element:
    """Unlike `select`, it evaluates only one side."""
    return element(cx.b.if_(c, lambda: parts(then()), lambda: parts(other())))


def position(cx: Context, i: ir.Value | int) -> ir.Value:
    return cx.b.convert(i, cx.index) if isinstance(i, ir.Value) else ir.Const(cx.index, i)


def indices(cx: Context, shape: Shape) -> Iterable[Index]:
    return itertools.product(*([ir.Const(cx.index, i) for i in range(n)] for n in shape))


def each(cx: Context, shape: Shape, body: Callable[[Index], object]) -> None:
    arrays.each(cx, shape, lambda index: body([position(cx, i) for i in index]))


def fold(
    cx: Context, shape: Shape, start: list[Element], step: Callable[..., list[Element]]
) -> list[Element]:
    """Runs `totals = step(index, *totals)` at every index, in row-major order."""

    def nest(index: Index, totals: list[Element]) -> list[Element]:
        rest = shape[len(index) :]
        if not rest:
            cx.step()
            return step(index, *totals)
        if arrays.is_unrolled(shape, len(index)):
            for i in range(rest[0]):
                totals = nest([*index, position(cx, i)], totals)
            return totals

        def turn(i: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            return [ir.TRUE, *parts(*nest([*index, i], regroup(carries, start)))]

        return regroup(cx.b.loop(position(cx, rest[0]), ir.TRUE, parts(*totals), turn), start)

    return nest([], start) if math.prod(shape) else start


def uniform(shape: Shape, dtype: Any, x: Element) -> Tensor:
    return Tensor(shape, dtype, lambda _: x)


def table(cx: Context, shape: Shape, dtype: Any, elements: Sequence[Element]) -> Tensor:
    """A tensor of values that exist already, in row-major order."""
    if len(set(elements)) <= 1:
        return uniform(shape, dtype, elements[0] if elements else constant(dtype, 0))
    scope = cx.b.scope

    @functools.cache
    def spilled() -> Tensor:
        with cx.b.inside(scope):
            array = arrays.new(cx, dtype, shape)
            for index, x in zip(indices(cx, shape), elements, strict=True):
                put(cx, array, index, x)
        return stored(cx, array)

    def at(index: Index) -> Element:
        flat = 0
        for i, n in zip(index, shape, strict=True):
            if not isinstance(i, ir.Const):
                return spilled().at(index)
            flat = flat * n + i.value
        return elements[flat]

    return Tensor(shape, dtype, at)


def elements_of(cx: Context, x: Tensor) -> list[Element]:
    return [x.at(index) for index in indices(cx, x.shape)]


def get(cx: Context, array: Array, index: Index) -> Element:
    return element(arrays.load(cx, arrays.at(cx, array, index)))


def put(cx: Context, array: Array, index: Index, x: Element) -> None:
    arrays.store(cx, arrays.at(cx, array, index), parts(x))


def stored(cx: Context, array: Array) -> Tensor:
    return Tensor(array.shape, array.dtype, functools.partial(get, cx, array), array, frozenset([array.ref]))


def write(cx: Context, array: Array, x: Tensor) -> Array:
    each(cx, x.shape, lambda index: put(cx, array, index, x.at(index)))
    return array


def copy(cx: Context, x: Tensor) -> Array:
    return write(cx, arrays.new(cx, x.dtype, x.shape), x)


def evaluate(cx: Context, x: Tensor) -> Tensor:
    """`x`, computed now: as a table if it is small, and otherwise in memory."""
    if x.is_small:
        return table(cx, x.shape, x.dtype, elements_of(cx, x))
    return stored(cx, copy(cx, x))


def row(x: Tensor, leading: Index) -> Tensor:
    """The part of `x` at an index into its leading axes."""
    shape = x.shape[len(leading) :]
    return dataclasses.replace(x, shape=shape, at=lambda index: x.at([*leading, *index]), array=None)


def replaced(index: Index, axis: int, i: ir.Value) -> Index:
    return [*index[:axis], i, *index[axis + 1 :]]


def gathered(*groups: tuple[Iterable[int], Iterable[ir.Value]]) -> Index:
    """An index, from groups of axes and their positions."""
    found = {int(axis): i for axes, values in groups for axis, i in zip(axes, values, strict=True)}
    return [found[axis] for axis in range(len(found))]


def other_axes(rank: int, *taken: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(*taken))
