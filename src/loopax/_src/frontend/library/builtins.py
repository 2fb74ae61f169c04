"""Python's built-in functions."""

import collections
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import FLOAT64, INT64
from loopax._src.base.errors import KernelError
from loopax._src.frontend import (
    containers,
    integers,
    iteration,
    lists,
    ndarrays,
    operators,
    reductions,
    scalars,
    traced,
    updates,
)
from loopax._src.frontend.arrays import folds
from loopax._src.frontend.context import Context, run_static
from loopax._src.frontend.library import rounding, sharing
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.promotion import array_dtype, cast, kind_of
from loopax._src.frontend.values import (
    Array,
    Complex,
    Dynamic,
    Num,
    Stack,
    Word,
    describe,
    has_pairs,
    is_number,
    is_static,
    static_int,
)


def static_call(function: Callable[..., Any]) -> Rule:
    """A rule for a pure function that can run only at trace time."""

    def rule(cx: Context, *args: Any, **keywords: Any) -> Any:
        args = tuple(static_int(x) if isinstance(x, Num) and static_int(x) is not None else x for x in args)
        if not is_static((args, keywords)):
            name = getattr(function, "__name__", function)
            raise KernelError(
                f"`{name}` takes only values that are known at trace time.", "Write it as a loop."
            )
        return run_static(function, *args, **keywords)

    return rule


def _len(cx: Context, x: Any) -> Any:
    x = containers.plain(cx, x)
    if isinstance(x, Array):
        return ndarrays.size(cx, x.shape[:1])
    if isinstance(x, Stack):
        return lists.length(cx, x)
    if isinstance(x, iteration.Range | iteration.Iteration) and x.bounds:
        return to_int(cx, iteration.length(cx, iteration.iterate(cx, x)))
    if isinstance(x, Dynamic):
        raise KernelError(f"{describe(x).capitalize()} has no length.", "Was it mapped over once too often?")
    return run_static(len, x)


def to_int(cx: Context, x: Any = 0) -> Any:
    if isinstance(x, str | int) or (isinstance(x, float) and math.isfinite(x)):
        return run_static(int, x)
    kind = kind_of(cx, x)
    value = cast(cx, x, kind.dtype)
    if cx.numba:
        return Num(cx.b.convert(value, dtypes.UINT64 if kind.dtype == dtypes.UINT64 else INT64), weak=True)
    if dtypes.is_float(kind.dtype):
        return integers.of_float(cx, value)
    return integers.number(cx, value, not dtypes.holds(cx.int, *dtypes.bounds(array_dtype(cx, kind))))


def _float(cx: Context, x: Any = 0.0) -> Any:
    if not isinstance(x, Dynamic):
        return run_static(float, x)
    return Num(cast(cx, x, FLOAT64 if kind_of(cx, x).dtype == FLOAT64 else cx.float), weak=True)


def _bool(cx: Context, x: Any = False) -> Any:
    value = operators.truth(cx, x)
    return value.value if isinstance(value, ir.Const) else Num(value, weak=True)


def item(cx: Context, a: Any) -> Any:
    """The one element of `a`, as a Python number."""
    x = sharing.reshape(cx, a, ())
    if isinstance(x, Complex):
        return Complex(_float(cx, x.first), _float(cx, x.second))
    return {"b": _bool, "f": _float}.get(dtypes.KINDS[kind_of(cx, x).dtype], to_int)(cx, x)


def _round(cx: Context, number: Any, ndigits: Any = None) -> Any:
    if is_static((number, ndigits)) and (not isinstance(number, float) or math.isfinite(number)):
        return run_static(round, number, ndigits)
    kind = kind_of(cx, number)
    if ndigits is None:
        return to_int(cx, scalars.apply(cx, "rint", kind, number) if dtypes.is_float(kind.dtype) else number)
    return rounding.round_to(cx, number, ndigits, exact=kind.is_pythons)


def _pow(cx: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(cx, "pow", base, exp)
    return static_call(pow)(cx, base, exp, mod)


def array_sum(cx: Context, a: Array, start: Any) -> Any:
    """The built-in `sum`, in no set order. None if it must add one by one."""
    if (
        a.shape[0] == 0
        or has_pairs(a)
        or has_pairs(start)
        or not (is_number(start) or isinstance(start, Array))
    ):
        return None
    zero = Num(ir.Const(a.dtype, 0))
    updates.check_accumulator(cx, "add", start, zero, True)
    # np.sum widens small integers, but `+` does not.
    first = operators.binary(cx, "add", updates.variable(cx, start, zero), zero)
    dtype = first.dtype if isinstance(first, Num) else ndarrays.dtype_of(cx, first)
    total = ndarrays.settle(cx, folds.reduce(cx, "add", a, [0], dtype))
    is_scalar = isinstance(first, Num) and isinstance(total, Num)
    return operators.binary(cx, "add", start, kind_of(cx, first).number(total.value) if is_scalar else total)


def array_search(cx: Context, name: str, a: Array) -> Any:
    """`any` or `all` of an expression, which would have to be stored to stop early. Otherwise None."""
    is_fused = a.ndim == 1 and a.storage.expression and not has_pairs(a)
    return _bool(cx, reductions.reduce(cx, name, a)) if is_fused else None


def classes_of(cx: Context, x: Num) -> set[type]:
    """Those that a number may have in plain Python. JAX narrows NumPy's, and its bools are never weak."""
    kind, pythons = dtypes.KINDS[x.dtype], {"b": bool, "f": float}.get(dtypes.KINDS[x.dtype], int)
    if x.weak or x.python:
        return {pythons}
    may_be_narrowed = not cx.x64 and x.dtype.itemsize >= 4
    wider = [np.dtype(f"{kind}{size}").type for size in (4, 8)] if may_be_narrowed else []
    return {x.dtype.type, *wider, *[bool] * (kind == "b")}


def _isinstance(cx: Context, x: Any, classes: Any) -> bool:
    x = "" if isinstance(x, Word) else x
    if isinstance(x, Num):
        first, *others = (run_static(issubclass, cls, classes) for cls in classes_of(cx, x))
        if all(answer == first for answer in others):
            return first
    if isinstance(x, Dynamic):
        wanted = jax.tree.leaves(classes)
        known = tuple | list | Mapping | set | frozenset | str | slice | collections.deque
        if not all(c is np.ndarray or (isinstance(c, type) and issubclass(c, known)) for c in wanted):
            raise KernelError("A run-time value has no Python class.", "Test x.ndim or x.dtype.")
        x = np.empty(0) if isinstance(x, Array) else x
    return run_static(isinstance, x, classes)


def _breakpoint(cx: Context, *args: Any, **keywords: Any) -> None:
    raise KernelError(
        "A compiled kernel cannot stop at a breakpoint.",
        "Print the values, or run the plain function, kernel.py_func(...), where pdb works.",
    )


FUNCTIONS: dict[Hashable, Rule] = {
    len: _len,
    range: iteration.range_,
    int: to_int,
    float: _float,
    bool: _bool,
    round: _round,
    pow: _pow,
    abs: lambda cx, x: operators.unary(cx, "abs", x),
    divmod: lambda cx, x, y: (operators.binary(cx, "floordiv", x, y), operators.binary(cx, "mod", x, y)),
    slice: lambda cx, *parts: run_static(slice, *parts),
    isinstance: _isinstance,
    print: traced.print_,
    breakpoint: _breakpoint,
    **{
        function: static_call(function)
        for function in (
            *(callable, chr, getattr, hasattr, issubclass, ord, repr, str),
            *(np.dtype, np.finfo, np.iinfo, np.issubdtype),
            *(jnp.finfo, jnp.iinfo, jnp.issubdtype),
        )
    },
}
