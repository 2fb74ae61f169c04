"""Arithmetic and assignment on whole arrays, of static or of run-time shape."""

from collections.abc import Callable
from typing import Any

from loopax._src.base import dtypes
from loopax._src.base.errors import KernelError
from loopax._src.frontend import ndarrays
from loopax._src.frontend.arrays import lazy, maps
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import as_literal
from loopax._src.frontend.values import Access, Array, Element

_READ_ONLY = {
    Access.INPUT: "JAX arrays and closed-over arrays are read-only, as are arguments under jit or vmap.",
    Access.FROZEN: "This array is immutable: it comes from JAX, or from `+=` on a read-only array.",
    Access.MIXED: "On some paths this array is read-only, such as a JAX array.",
}


class ReadOnly(KernelError):
    """A write to a read-only array. It may be allowed yet: see Note [NumPy arguments] in refs.py."""


def apply(cx: Context, function: Callable[..., Any], *xs: Any) -> Any:
    """Applies a function of numbers to numbers and arrays, with broadcasting."""
    arrays = [x for x in xs if isinstance(x, Array)]
    if not arrays:
        return function(*xs)
    xs = tuple(as_literal(cx, x) for x in xs)

    def on_elements(*elements: Element) -> Element:
        given = map(ndarrays.scalar, elements)
        return ndarrays.element_of(cx, function(*(next(given) if isinstance(x, Array) else x for x in xs)))

    return maps.elementwise(cx, on_elements, *arrays)


def check_writable(a: Array) -> None:
    if a.access in _READ_ONLY:
        fix = f"Write to a copy, made first with `{a.storage.copy_statement or '.copy()'}`, and return it."
        if a.access != Access.FROZEN:
            fix += " Or pass `jax.new_ref(array)`, or in a direct call a NumPy array, to update it in place."
        raise ReadOnly(_READ_ONLY[a.access], fix)


def assign(cx: Context, target: Array, x: Any) -> None:
    if target.shape or isinstance(x, Array):
        maps.assign(cx, target, ndarrays.converted(cx, x, target.dtype))
    else:
        lazy.write(cx, target, (), ndarrays.element_of(cx, x, target.dtype))


def update(cx: Context, target: Array, function: Callable[[Any, Any], Any], x: Any) -> None:
    """An augmented assignment in place."""
    check_writable(target)
    x = as_literal(cx, x)

    def combine(old: Element, new: Element) -> Element:
        result = function(ndarrays.scalar(old), ndarrays.scalar(new) if isinstance(x, Array) else x)
        dtype = ndarrays.dtype_of(cx, result)
        found, wanted = ("buifc".index(dtypes.KINDS.get(d, "c")) for d in (dtype, target.dtype))
        if found > wanted:
            raise KernelError(
                f"The result is {dtype}, which cannot be stored in place in an array of {target.dtype}.",
                "Give the array that dtype, or write `a = a + b`.",
            )
        return ndarrays.element_of(cx, result, target.dtype)

    # A number keeps its weak type by going around the map, whose operand is then of no use.
    maps.assign(cx, target, x if isinstance(x, Array) else target, combine)
