"""The types that Numba gives an `@njit` function, where they change its values.

Note [Numba's integers]. Numba does all integer arithmetic in 64 bits, unsigned if both operands are, and
hands Python integers back. So while such a function is traced, weak integers have 64 bits, and each operator
first makes its operands weak. An expression of whole arrays is one loop of that arithmetic, and only its
result takes the dtype that NumPy's rules give it. Floats keep JAX's rules, unless they are declared.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopax._src import ir
from loopax._src.base import dtypes
from loopax._src.base.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from loopax._src.frontend import ndarrays, scalars, ufuncs
from loopax._src.frontend.context import Context
from loopax._src.frontend.promotion import Kind, cast, inexact, kind_of, promote
from loopax._src.frontend.values import Access, Array, Complex, Num, has_pairs, is_number


@dataclass(frozen=True)
class _ArrayOf:
    dtype: DType


Declared = Any
"""The dtype of a scalar, an `_ArrayOf`, a tuple of these, or None for any other type."""


@dataclass(frozen=True)
class Declarations:
    """What the decorator was told, in a form that does not need Numba."""

    signatures: tuple[tuple[tuple[Declared, ...], Declared], ...]  # the parameters and the result
    variables: dict[str, Declared]


def declarations(dispatcher: Any) -> Declarations | None:
    """None for a function in object mode, which has Python's types."""
    if getattr(dispatcher, "targetoptions", {}).get("forceobj"):
        return None
    # A function with no declared signature also lists some: those of the calls that it has had.
    signatures = () if getattr(dispatcher, "_can_compile", True) else dispatcher.nopython_signatures
    return of_signatures(signatures, dispatcher)


def of_signatures(signatures: Sequence[Any], dispatcher: Any) -> Declarations:
    return Declarations(
        tuple((tuple(map(_declared, s.args)), _declared(s.return_type)) for s in signatures),
        {name: _declared(type_) for name, type_ in getattr(dispatcher, "locals", {}).items()},
    )


def _declared(type_: Any) -> Declared:
    from numba import types

    if isinstance(type_, types.Boolean | types.Number):
        return np.dtype(str(types.unliteral(type_)))
    if isinstance(type_, types.BaseAnonymousTuple):
        return tuple(map(_declared, type_))
    return _ArrayOf(_declared(type_.dtype)) if isinstance(type_, types.Array) else None


# Calls


def bind(cx: Context, declared: Declarations, args: Sequence[Any]) -> tuple[list[Any], Declared]:
    """The arguments as the nearest signature takes them, and the type of its result."""
    fitting = [signature for signature in declared.signatures if len(signature[0]) == len(args)]
    if not fitting:
        return list(args), None
    parameters, result = min(fitting, key=lambda signature: _distance(cx, tuple(args), signature[0]))
    return [convert(cx, *pair) for pair in zip(args, parameters, strict=True)], result


_EXACT, _PROMOTION, _SAFE, _UNSAFE, _UNFIT = 0, 1, 2**8, 2**16, 2**24  # Numba counts the worst ones first


def _distance(cx: Context, x: Any, type_: Declared) -> int:
    x = cx.lift(x)
    if isinstance(type_, tuple) and isinstance(x, tuple):
        return sum(_distance(cx, *pair) for pair in zip(x, type_, strict=False))
    if type_ is None or not (is_number(x) or isinstance(x, Array | Complex)):
        return _EXACT
    if isinstance(type_, tuple) or isinstance(type_, _ArrayOf) != isinstance(x, Array):
        return _UNFIT
    have, want = ndarrays.dtype_of(cx, x), type_.dtype if isinstance(type_, _ArrayOf) else type_
    if is_number(x) and kind_of(cx, x).weak and have != BOOL:
        have = FLOAT64 if dtypes.is_float(have) else UINT64 if have == UINT64 else INT64
    if have == want:
        return _EXACT
    return _UNSAFE if not np.can_cast(have, want) else _PROMOTION if have.kind == want.kind else _SAFE


def convert(cx: Context, x: Any, type_: Declared) -> Any:
    """`x` as the declared type. Numba converts scalars, and never arrays."""
    if isinstance(type_, tuple) and type(x) is tuple and len(x) == len(type_):
        return tuple(convert(cx, *pair) for pair in zip(x, type_, strict=True))
    if not isinstance(type_, np.dtype):
        return x
    x = cx.lift(x)
    if type(x) is int and dtypes.is_signed(type_) and dtypes.holds(type_, x, x):
        return x  # it may be a size, which must stay static
    if isinstance(x, Complex) or is_number(x):
        return ndarrays.scalar(ndarrays.element_of(cx, x, type_, wrap=True))
    return x


def boxed(cx: Context, x: Any) -> Any:
    """A result as Python receives it: its integers and bools have no dtype."""
    if type(x) is tuple:
        return tuple(boxed(cx, item) for item in x)
    if not isinstance(x, Num) or dtypes.is_float(x.dtype):
        return x
    if x.dtype == BOOL:
        return Num(x.value, weak=True)
    dtype = INT64 if dtypes.holds(INT64, 0, _greatest(x.value)) else UINT64
    return Kind(dtype, True, long=not cx.x64).number(cx.b.convert(x.value, dtype))


def _greatest(x: ir.Value, depth: int = 6) -> int:
    """An upper bound. Where it fits a signed integer, the caller can take the result below zero."""
    limit = dtypes.bounds(x.dtype)[1]
    if x.dtype != UINT64 or not depth:
        return limit
    if (op := x.made_by("convert")) and dtypes.KINDS[op.args[0].dtype] == "u":
        return _greatest(op.args[0])
    if not (op := x.made_by("add", "mul", "and", "or", "xor", "floordiv", "mod", "shr")):
        return limit
    first, second = (_greatest(operand, depth - 1) for operand in op.args)
    return min(limit, first * second if op.kind == "mul" else first + second)


# Operators


def _is_integral(cx: Context, x: Any) -> bool:
    is_real = is_number(x) or (isinstance(x, Array) and not has_pairs(x))
    return is_real and not dtypes.is_float(kind_of(cx, x).dtype)


def _widened(cx: Context, x: Any, dtype: DType) -> Any:
    if isinstance(x, int) and dtypes.holds(dtype, x, x):
        return int(x)  # a literal is of more use as such
    return Num(cast(cx, x, dtype, wrap=True), weak=True)


def index(cx: Context, x: Any) -> Any:
    """A bound of a slice, in the width that arithmetic on it has, so that `x[i:i + 3]` has a static shape."""
    return _widened(cx, x, INT64) if isinstance(x, Num) and dtypes.is_int(x.dtype) else x


def widen(cx: Context, name: str, *xs: Any) -> tuple[Any, ...]:
    """The operands of an operator, as Numba converts them if they are all integers or bools."""
    if not all(is_number(x) and _is_integral(cx, x) for x in xs) or not any(isinstance(x, Num) for x in xs):
        return xs
    found = [kind_of(cx, x).dtype for x in xs]
    if name in ("and_", "or_", "xor", "invert") and set(found) == {BOOL}:
        return tuple(Num(cast(cx, x, BOOL)) for x in xs)
    unsigned = all(dtypes.KINDS[dtype] == "u" for dtype in (found[:1] if name.endswith("shift") else found))
    if name == "truediv":
        return tuple(
            _widened(cx, x, UINT64 if d == UINT64 else INT64) for x, d in zip(xs, found, strict=True)
        )
    return tuple(_widened(cx, x, UINT64 if unsigned else INT64) for x in xs)


def arguments(cx: Context, callee: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The same for the functions that do arithmetic."""
    if isinstance(callee, np.ufunc) and all(_is_integral(cx, x) for x in args):
        kinds = [kind_of(cx, x) for x in args]
        if not all(kind.weak for kind in kinds) and all(kind.dtype != UINT64 for kind in kinds):
            literal = (kind.weak and kind.dtype == INT64 for kind in kinds)
            return [Num(cast(cx, x, INT64)) if weak else x for x, weak in zip(args, literal, strict=True)]
    return widen(cx, callee.__name__, *args) if callee is pow or callee is divmod else args


def takes(cx: Context, name: str, *xs: Any) -> bool:
    """Whether this operator is one that Numba widens."""
    return name != "matmul" and all(_is_integral(cx, x) for x in xs)


def operate(cx: Context, name: str, *xs: Any) -> Any:
    """An operator on integers, or on arrays of them. Its result is wide."""
    return ufuncs.apply(cx, functools.partial(_binary if xs[1:] else _unary, cx, name), *xs)


def _binary(cx: Context, name: str, x: Any, y: Any) -> Any:
    return scalars.binary(cx, name, *widen(cx, name, x, y))


def _unary(cx: Context, name: str, x: Any) -> Any:
    """Numba widens an integer only after it has negated or inverted it."""
    if isinstance(x, Num) and not x.weak and x.dtype != BOOL:
        return widen(cx, name, scalars.unary(cx, name, x))[0]
    return scalars.unary(cx, name, *widen(cx, name, x))


def narrow(cx: Context, result: Any, inputs: Sequence[Any]) -> Any:
    """The array `result` in the dtype of NumPy's ufuncs, where a Python integer counts as an int64."""
    if not isinstance(result, Array) or not all(_is_integral(cx, x) for x in inputs):
        return result
    found = [kind_of(cx, x).dtype for x in inputs]
    kind = Kind(functools.reduce(np.promote_types, found))
    if dtypes.is_float(result.dtype):  # which follows jax_enable_x64 unless an array has 64 bits
        kind = inexact(cx, promote(cx, *(kind_of(cx, x) for x in inputs)))
    if kind.dtype == result.dtype:
        return result
    return ufuncs.apply(cx, lambda element: Num(cast(cx, element, kind.dtype)), result)


def rebound(cx: Context, old: Any, new: Any) -> Any:
    """What a name takes in a loop or a branch, where Numba does not let an array change its dtype.

    So an array of 32 bits that becomes one of 64 had them all along, until JAX cut an argument down.
    """
    if cx.x64 or not (isinstance(old, Array) and isinstance(new, Array)):
        return new
    if (old.dtype, new.dtype) != (dtypes.INT32, INT64) or old.access != Access.MUTABLE:
        return new
    return ndarrays.copy(cx, new, old.dtype)
