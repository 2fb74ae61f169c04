"""The array library as NumPy code sees it: elements are `Num`s and `Pair`s, and no array lacks axes."""

from collections.abc import Sequence
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import layouts, pairs
from loopax._src.frontend.arrays import indices, lazy, maps, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import (
    Kind,
    array_dtype,
    cast,
    fitted,
    inexact,
    is_narrowed,
    kind_of,
    promote,
)
from loopax._src.frontend.values import (
    Access,
    Array,
    Complex,
    Element,
    Extent,
    Flat,
    Index,
    Key,
    Length,
    Num,
    Pair,
    Shape,
    capacity,
    describe,
    extents_of,
    is_known,
)


def dtype_of(cx: Context, x: Any) -> DType:
    """The dtype of any number, key or array."""
    if isinstance(x, Array):
        return x.dtype
    if isinstance(x, Complex):
        return pairs.complex_dtype(promote(cx, kind_of(cx, x.first), kind_of(cx, x.second)).dtype)
    return pairs.key_dtype() if isinstance(x, Key) else array_dtype(cx, kind_of(cx, x))


def common_dtype(cx: Context, xs: Sequence[Any]) -> DType:
    found = [dtype_of(cx, x) for x in xs]
    if any(map(pairs.is_key, found)):
        return pairs.key_dtype()
    scalars = [part for x in xs for part in ((x.first, x.second) if isinstance(x, Pair) else (x,))]
    kinds = (Kind(pairs.part_dtype(x.dtype)) if isinstance(x, Array) else kind_of(cx, x) for x in scalars)
    kind = promote(cx, *kinds)
    is_complex = any(map(pairs.is_complex, found))
    return pairs.complex_dtype(inexact(cx, kind).dtype) if is_complex else array_dtype(cx, kind)


def size(cx: Context, shape: Sequence[Extent]) -> Any:
    """The number of elements."""
    if is_known(shape):
        return capacity(shape)
    dtype = cx.int if dtypes.holds(cx.int, 0, capacity(shape)) else dtypes.INT64
    product: ir.Value = ir.Const(dtype, 1)
    for n in shape:
        product = cx.b.op("mul", product, cx.b.convert(indices.value(cx, n), dtype))
    if len(shape) == 1 and isinstance(shape[0], Length):
        cx.lengths[product] = shape[0]
    return Num(product, weak=True)


# Scalars


def scalar(x: Element, weak: bool = False) -> Num | Pair:
    if not isinstance(x, tuple):
        return Num(x, weak)
    return (Complex if dtypes.is_float(x[0].dtype) else Key)(*(Num(part, weak) for part in x))


def element_of(cx: Context, x: Any, dtype: Any = None, wrap: bool = False) -> Element:
    """The scalar `x`, converted to `dtype`."""
    dtype = dtype_of(cx, x) if dtype is None else dtype
    _check_conversion(x, isinstance(x, Key), isinstance(x, Complex), dtype)
    if (
        wrap
        and isinstance(x, Num)
        and x.weak
        and all(dtypes.KINDS.get(d) in ("i", "u") for d in (x.dtype, dtype))
    ):
        return _wrapped(cx, x.value, dtype)
    if pairs.width(dtype) == 1:
        return cast(cx, x, dtype, wrap)
    parts = (x.first, x.second) if isinstance(x, Pair) else (x, 0.0)
    return tuple(cast(cx, part, pairs.part_dtype(dtype)) for part in parts)


def _wrapped(cx: Context, x: ir.Value, dtype: DType) -> ir.Value:
    """The mask tells that only the low bits are read. See Note [Python's integers] in integers.py."""
    if x.dtype.itemsize == 8 and not cx.numba and dtype != dtypes.INT64:
        x = cx.b.op("and", cx.b.convert(x, dtypes.UINT64), 256**dtype.itemsize - 1)
    return cx.b.convert(x, dtype)


def _check_conversion(x: Any, is_key: bool, is_complex: bool, dtype: Any) -> None:
    if is_key != pairs.is_key(dtype):
        raise KernelError(
            f"Keys are not numbers: {describe(x)} cannot become {dtype}.",
            "Use jax.random.key_data or jax.random.wrap_key_data.",
        )
    if is_complex and not pairs.is_complex(dtype):
        raise KernelError(f"A complex number cannot become {dtype}.", "Take z.real or abs(z).")


def settle(cx: Context, a: Array) -> Any:
    """An array with no axes left is read, as in NumPy."""
    return a if a.shape else scalar(lazy.read(cx, a, ()))


def row(cx: Context, a: Array, index: Index) -> Array:
    """The view at `index` along the leading axes. The index must be in range."""
    index = [indices.of(cx, i) for i in index]
    if isinstance(a, Flat) and not layouts.is_dense(a.base):
        a, index = a.base, indices.unravel(cx, index[0], a.base.shape)
    return views.row(cx, a, index)


def get(cx: Context, a: Array, index: Index) -> Any:
    """An element or a row."""
    return settle(cx, row(cx, a, index))


# Arrays


def copy(cx: Context, a: Array, dtype: Any = None) -> Array:
    """It has the order of `a` in memory."""
    dtype = a.dtype if dtype is None else dtype
    _check_conversion(a, pairs.is_key(a.dtype), pairs.is_complex(a.dtype), dtype)
    return lazy.copy(cx, a, dtype, layouts.order_of(a))


def converted(cx: Context, x: Any, dtype: Any) -> Array:
    """A number or an array, as an array of `dtype`."""
    if not isinstance(x, Array):
        return lazy.scalar(cx, element_of(cx, x, dtype))
    if is_narrowed(cx, x.dtype, dtype):
        return for_jax(cx, x, dtype)
    return x if x.dtype == dtype else copy(cx, x, dtype)


def for_jax(cx: Context, x: Any, dtype: Any) -> Array:
    """`converted`, to the dtype that JAX gives `x`. The item fails unless its integers fit."""
    own = x.dtype if isinstance(x, Array | Num) else dtype
    if own == dtype or dtypes.KINDS.get(own) not in ("i", "u"):
        return converted(cx, x, dtype)
    source = x if isinstance(x, Array) else lazy.scalar(cx, x.value)
    return maps.elementwise(cx, lambda element: fitted(cx, element, dtype), source)


def from_nested(cx: Context, x: Any, dtype: DType | None = None) -> Array:
    """What `np.array` makes of numbers, arrays, and tuples and lists of them."""
    if isinstance(x, Array):
        return copy(cx, x, dtype)
    leaves: list[tuple[Index, Any]] = []

    def gather(item: Any, index: Index) -> Shape:
        cx.step()
        if not isinstance(item, tuple | list | range):
            leaves.append((index, cx.lift(item)))
            return extents_of(leaves[-1][1])
        first, *others = [gather(part, (*index, i)) for i, part in enumerate(item)] or [()]
        for shape in others:
            if indices.differ(first, shape):
                raise KernelError(
                    "The rows of this array differ in shape.", "Give every row the same length."
                )
            failure = ir.Failure("ValueError", ("the rows of an array have lengths ", " and ", ""))
            for n, m in zip(first, shape, strict=True):
                indices.require_equal(cx, n, m, failure)
        return (len(item), *first)

    shape = gather(x, ())
    if dtype is None:
        dtype = common_dtype(cx, as_operands(cx, [leaf for _, leaf in leaves])) if leaves else cx.float
    rows = [(i, views.resized(cx, converted(cx, leaf, dtype), shape[len(i) :])) for i, leaf in leaves]
    if lazy.is_small(shape):
        return lazy.table(cx, shape, dtype, [x for _, a in rows for x in lazy.read_all(cx, a)])
    result = lazy.new(cx, dtype, shape)
    for index, a in rows:
        lazy.fill(cx, views.row(cx, result, index), a)
    return result


def as_operands(cx: Context, xs: Sequence[Any]) -> list[Any]:
    """Outside ufuncs, NumPy makes an array of a Python int too, so a narrow partner does not cut it short."""
    xs = [from_sequence(cx, x) for x in xs]
    strong = [x.dtype for x in xs if isinstance(x, Array) or (isinstance(x, Num) and not x.weak)]
    if not any(dtypes.KINDS.get(d) in ("i", "u") and d.itemsize < cx.int.itemsize for d in strong):
        return xs

    def made_strong(x: Any) -> Any:
        is_int = isinstance(x, int | Num) and dtypes.is_int(kind_of(cx, x).dtype)
        return Num(element_of(cx, x)) if is_int else x

    return [made_strong(x) for x in xs]


def as_array(cx: Context, x: Any) -> Array:
    """`x` itself if it is an array. A number becomes an array with no axes."""
    return x if isinstance(x, Array) else from_nested(cx, x)


def from_sequence(cx: Context, x: Any) -> Any:
    """An array in place of a tuple, a list or a range, as NumPy takes them. Anything else stays as it is."""
    return from_nested(cx, x) if isinstance(x, tuple | list | range) else x


def freeze(x: Any) -> Any:
    return views.with_access(x, Access.FROZEN) if isinstance(x, Array) else x
