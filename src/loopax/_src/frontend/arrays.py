"""Whole arrays as loops over their elements. Small ones are unrolled, so they can live in registers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import limits
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import pairs, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import Kind, cast, inexact, kind_of, promote
from loopax._src.frontend.values import (
    Access,
    AnyArray,
    Array,
    Complex,
    Extents,
    Formula,
    Key,
    Length,
    Num,
    Pair,
    Ragged,
    Window,
    describe,
    shape_of,
)
from loopax._src.frontend.views import Shape

Index = Sequence[ir.Value | int]


def new(cx: Context, dtype: DType, shape: Shape, zeroed: bool = False) -> Array:
    if math.prod(shape) * dtype.itemsize >= limits.MAX_LOCAL_BYTES:
        raise KernelError(
            f"A local {dtype} array of shape {shape} passes the limit of {limits.MAX_LOCAL_BYTES:,} bytes.",
            "Give each item a part of it, with jax.vmap or loopax.grid.",
        )
    buffer = pairs.buffer(dtype, math.prod(shape), "local")
    return views.whole(cx.b.alloc(buffer.dtype, buffer.size, zeroed), shape, Access.MUTABLE, dtype)


def dtype_of(cx: Context, x: Any) -> DType:
    """The dtype of any number, key or array."""
    if isinstance(x, AnyArray):
        return x.dtype
    if isinstance(x, Complex):
        return pairs.complex_dtype(promote(cx, kind_of(cx, x.first), kind_of(cx, x.second)).dtype)
    return pairs.key_dtype() if isinstance(x, Key) else kind_of(cx, x).dtype


def common_dtype(cx: Context, xs: Sequence[Any]) -> DType:
    found = [dtype_of(cx, x) for x in xs]
    if any(map(pairs.is_key, found)):
        return pairs.key_dtype()
    scalars = [part for x in xs for part in ((x.first, x.second) if isinstance(x, Pair) else (x,))]
    kinds = (Kind(x.ref.dtype) if isinstance(x, Array) else kind_of(cx, x) for x in scalars)
    kind = promote(cx, *kinds)
    return pairs.complex_dtype(inexact(cx, kind).dtype) if any(map(pairs.is_complex, found)) else kind.dtype


def scalar(dtype: DType, parts: Sequence[ir.Value], weak: bool = False) -> Num | Pair:
    numbers = [Num(part, weak) for part in parts]
    return (Key if pairs.is_key(dtype) else Complex)(*numbers) if parts[1:] else numbers[0]


def parts_of(cx: Context, x: Any, dtype: DType, wrap: bool = False) -> list[ir.Value]:
    """The scalar `x`, converted to `dtype`."""
    if isinstance(x, Key) != pairs.is_key(dtype):
        raise KernelError(
            f"Keys are not numbers: {describe(x)} cannot become {dtype}.",
            "Use jax.random.key_data or jax.random.wrap_key_data.",
        )
    if pairs.width(dtype) == 1:
        if isinstance(x, Complex):
            raise KernelError(f"A complex number cannot become {dtype}.", "Take z.real or abs(z).")
        return [cast(cx, x, dtype, wrap)]
    parts = (x.first, x.second) if isinstance(x, Pair) else (x, 0.0)
    return [cast(cx, part, pairs.part_dtype(dtype)) for part in parts]


def _offsets(cx: Context, a: Array) -> list[ir.Value]:
    """Where the parts of the first element of `a` lie in its buffer."""
    width = pairs.width(a.dtype)
    return [cx.b.op("add", cx.b.op("mul", a.offset, 2), k) for k in (0, 1)] if width == 2 else [a.offset]


def load(cx: Context, a: Array) -> list[ir.Value]:
    return [cx.b.load(a.ref, offset) for offset in _offsets(cx, a)]


def store(cx: Context, a: Array, parts: Sequence[ir.Value]) -> None:
    for offset, part in zip(_offsets(cx, a), parts, strict=True):
        cx.b.store(a.ref, offset, part)


def position(cx: Context, i: ir.Value | int) -> Any:
    """An index from `each`, as the kernel's own code sees it."""
    return i if isinstance(i, int) else Num(cx.b.convert(i, cx.int), weak=True)


def advance(cx: Context, offset: ir.Value, i: ir.Value | int, stride: ir.Value) -> ir.Value:
    step = cx.b.convert(i, stride.dtype) if isinstance(i, ir.Value) else i
    return cx.b.op("add", offset, cx.b.op("mul", step, stride))


def at(cx: Context, a: Array, index: Index) -> Array:
    """The view at `index` along the leading axes. The index must be in range."""
    offset = a.offset
    for i, stride in zip(index, a.strides, strict=False):
        offset = advance(cx, offset, i, stride)
    return dataclasses.replace(a, offset=offset, shape=a.shape[len(index) :], strides=a.strides[len(index) :])


def settle(cx: Context, a: AnyArray) -> Any:
    """An array with no axes left is read, as in NumPy."""
    if a.shape:
        return a
    return a.at(()) if isinstance(a, Formula) else scalar(a.dtype, load(cx, views.memory(a)))


def row(cx: Context, a: Array | Window, index: Index) -> Array | Window:
    """`at`, for a window too."""
    return views.window(at(cx, views.memory(a), index), a.shape[len(index) :])


def get(cx: Context, x: Any, index: Index) -> Any:
    """An element or a row of an array. A scalar is the same at every index."""
    if isinstance(x, Formula):
        shape = x.shape[len(index) :]
        return settle(cx, dataclasses.replace(x, shape=shape, at=lambda rest: x.at([*index, *rest])))
    return settle(cx, row(cx, x, index)) if isinstance(x, Array | Window) else x


def put(cx: Context, a: Array | Window, index: Index, x: Any) -> None:
    store(cx, at(cx, views.memory(a), index), parts_of(cx, x, a.dtype))


def is_unrolled(shape: Extents, axis: int) -> bool:
    """Whether a loop nest over `shape` writes this axis out."""
    sizes = [n if isinstance(n, int) else math.inf for n in shape]
    return math.prod(sizes) <= limits.SMALL or math.prod(sizes[axis:]) <= 4 or sizes[axis] == 1


def each(cx: Context, shape: Extents, body: Callable[[Index], object]) -> None:
    """Runs `body` at every index, in row-major order."""

    def nest(*index: ir.Value | int) -> list[ir.Value]:
        if len(index) == len(shape):
            cx.step()
            body(index)
        elif isinstance(n := shape[len(index)], Length):
            cx.b.loop(n.value, ir.TRUE, [], lambda i, _: nest(*index, i))
        elif is_unrolled(shape, len(index)):
            for i in range(n):
                nest(*index, i)
        else:
            cx.b.repeat(n, lambda i: nest(*index, i))
        return [ir.TRUE]

    if 0 not in shape:
        nest()


def fill(cx: Context, target: Array, function: Callable[..., Any], *xs: Any) -> None:
    """target[...] = function(*xs), element by element. No x may overlap the target but at the same index."""
    assert not any(isinstance(x, Ragged) for x in xs)
    items = [views.broadcast(x, target.shape) if isinstance(x, Array) else x for x in (target, *xs)]
    if all(views.is_dense(x) for x in items if isinstance(x, Array)):
        items = [views.reshape(x, (x.size,)) if isinstance(x, Array) else x for x in items]
    flat, *sources = items
    each(cx, flat.shape, lambda index: put(cx, flat, index, function(*(get(cx, x, index) for x in sources))))


def copy(cx: Context, a: Array, dtype: DType | None = None) -> Array:
    result = new(cx, a.dtype if dtype is None else dtype, a.shape)
    copy_into(cx, result, a)
    return result


def copy_into(cx: Context, target: Array, x: Any) -> None:
    """Fills the whole buffer of `target`."""
    is_plain = (
        isinstance(x, Array)
        and pairs.width(x.dtype) == pairs.width(target.dtype)
        and not pairs.is_key(x.dtype)
    )
    if is_plain and views.is_dense(x) and isinstance(x.offset, ir.Const):
        cx.b.copy(target.ref, x.ref, x.offset.value * pairs.width(x.dtype))
    else:
        fill(cx, target, lambda element: element, x)


def reshape(cx: Context, a: Array, shape: Shape) -> Array:
    """A view where NumPy gives one, and otherwise a copy."""
    if (view := views.reshape(a, shape)) is not None:
        return view
    if not all(isinstance(stride, ir.Const) for stride in a.strides) and a.access != Access.INPUT:
        raise KernelError(
            "Whether this reshape copies depends on the path taken.", "Reshape a copy of the array."
        )
    return views.whole(copy(cx, a).ref, shape, Access.MUTABLE, a.dtype)


def from_nested(cx: Context, x: Any, dtype: DType | None = None) -> Array:
    """What `np.array` makes of numbers, arrays, and tuples and lists of them."""
    leaves: list[tuple[Shape, Any]] = []

    def gather(item: Any, index: Shape) -> Shape:
        cx.step()
        if not isinstance(item, tuple | list | range):
            leaves.append((index, cx.lift(item)))
            return shape_of(leaves[-1][1])
        shapes = {gather(part, (*index, i)) for i, part in enumerate(item)}
        if len(shapes) > 1:
            raise KernelError("The rows of this array differ in shape.", "Give every row the same length.")
        return (len(item), *next(iter(shapes), ()))

    shape = gather(x, ())
    if dtype is None:
        dtype = common_dtype(cx, [leaf for _, leaf in leaves]) if leaves else cx.float
    result = new(cx, dtype, shape)
    for index, leaf in leaves:
        fill(cx, at(cx, result, index), lambda element: element, leaf)
    return result


def as_array(cx: Context, x: Any) -> Array:
    """`x` itself if it is an array. A number becomes an array with no axes."""
    return x if isinstance(x, Array) else from_nested(cx, x)


def as_any_array(cx: Context, x: Any) -> AnyArray:
    return x if isinstance(x, AnyArray) else from_nested(cx, x)


def from_sequence(cx: Context, x: Any) -> Any:
    """An array in place of a tuple, a list or a range, as NumPy takes them. Anything else stays as it is."""
    return from_nested(cx, x) if isinstance(x, tuple | list | range) else x


def freeze(x: Any) -> Any:
    if isinstance(x, Window):
        return Window(freeze(x.array), x.shape)
    return dataclasses.replace(x, access=Access.FROZEN) if isinstance(x, Array) else x
