"""Arithmetic and assignment on whole arrays, of static or of run-time shape."""

from collections.abc import Callable
from typing import Any

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import DType
from loopax._src.base.errors import KernelError
from loopax._src.frontend import arrays, lengths, pairs, ragged, views
from loopax._src.frontend.context import Context
from loopax._src.frontend.values import Access, AnyArray, Array, Ragged, Window, extents_of, shape_of

_READ_ONLY = {
    Access.INPUT: "Arguments and closed-over arrays are read-only.",
    Access.FROZEN: "This array is immutable: it comes from JAX, or from `+=` on a read-only array.",
    Access.MIXED: "On some paths this array is read-only, such as an argument.",
}


def _result_dtype(cx: Context, function: Callable[..., Any], *xs: Any) -> DType:
    def any_element(dtype: DType) -> Any:
        return arrays.scalar(dtype, [ir.Value(pairs.part_dtype(dtype))] * pairs.width(dtype))

    with cx.b.inside():  # thrown away
        elements = (any_element(x.dtype) if isinstance(x, AnyArray) else x for x in xs)
        return arrays.dtype_of(cx, function(*elements))


def apply(cx: Context, function: Callable[..., Any], *xs: Any) -> Any:
    """Applies a function of numbers to numbers and arrays, with broadcasting."""
    if not any(isinstance(x, AnyArray) for x in xs):
        return function(*xs)
    dtype = _result_dtype(cx, function, *xs)
    if any(isinstance(x, Ragged) for x in xs):
        shape = lengths.common_shape(cx, *map(extents_of, xs))
        readers = [ragged.broadcast(cx, x, shape) for x in xs]
        return ragged.formula(cx, dtype, shape, lambda index: function(*(at(index) for at in readers)), xs)
    result = arrays.new(cx, dtype, views.common_shape(*map(shape_of, xs)))
    arrays.fill(cx, result, function, *xs)
    return result


def check_writable(cx: Context, a: Array | Window) -> None:
    if a.access in _READ_ONLY:
        statement = cx.copy_statements.get(views.memory(a).ref, ".copy()")
        raise KernelError(
            _READ_ONLY[a.access], f"Write to a copy, made first with `{statement}`, and return it."
        )


def apart(cx: Context, x: Any, target: Array | Window) -> Any:
    """`x`, or a copy of it if writing to `target` could change it."""
    ref = views.memory(target).ref

    def is_distinct(a: Array) -> bool:
        are_new = isinstance(a.ref.op, ir.Alloc) and isinstance(ref.op, ir.Alloc)
        return a.access == Access.INPUT or bool(are_new and a.ref is not ref)

    if all(map(is_distinct, ragged.reads(x))):
        return x
    if isinstance(x, Array):
        return arrays.copy(cx, x)
    # No name holds the copy, so it can stand outside every loop, where reverse mode zeroes its adjoint once.
    with cx.b.inside(cx.root):
        spare = ragged.new(cx, x.dtype, x.shape)
    ragged.fill(cx, spare, lambda element: element, x)
    return spare


def assign(cx: Context, target: Array | Window, x: Any) -> None:
    ragged.fill(cx, target, lambda element: element, apart(cx, x, target))


def update(cx: Context, target: Array | Window, function: Callable[[Any, Any], Any], x: Any) -> None:
    """An augmented assignment in place."""
    check_writable(cx, target)
    dtype = _result_dtype(cx, function, target, x)
    found, wanted = ("buifc".index(dtypes.KINDS.get(d, "c")) for d in (dtype, target.dtype))
    if found > wanted:
        raise KernelError(
            f"The result is {dtype}, which cannot be stored in place in an array of {target.dtype}.",
            "Give the array that dtype, or write `a = a + b`.",
        )
    ragged.fill(cx, target, function, target, apart(cx, x, target))
