"""The NumPy functions that need a rule of their own for a ragged array. See Note [Ragged arrays]."""

from typing import Any

import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import arrays, indexing, lengths, operators, ragged, reductions, scalars
from loopax._src.frontend.context import Context
from loopax._src.frontend.library import creation, numeric
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import describe


def _array(cx: Context, a: Any, dtype: Any = None) -> Any:
    return ragged.stored(cx, creation.convert(cx, a, a.dtype if dtype is None else dtype))


def _asarray(cx: Context, a: Any, dtype: Any = None) -> Any:
    return a if creation.as_dtype(cx, dtype, a.dtype) == a.dtype else _array(cx, a, dtype)


def _full_like(cx: Context, a: Any, fill_value: Any, dtype: Any = None) -> Any:
    a = arrays.as_any_array(cx, a)
    result = ragged.new(cx, creation.as_dtype(cx, dtype, a.dtype), a.shape)
    ragged.fill(cx, result, lambda x: x, arrays.from_sequence(cx, fill_value))
    return result


def _constant_like(value: int) -> Rule:
    return lambda cx, a, dtype=None: _full_like(cx, a, value, dtype)


def _squares(cx: Context, a: Any, axis: Any) -> Any:
    a = operators.binary(cx, "truediv", a, 1)  # integers become floats first
    return reductions.reduce(cx, "sum", operators.binary(cx, "pow", a, 2), axis)


def _var(cx: Context, a: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    count = lengths.size(cx, [a.shape[k] for k in reductions.axes_of(a, axis)])
    freedom = scalars.extreme(cx, "max", scalars.binary(cx, "sub", count, ddof), 0)
    deviations = operators.binary(cx, "sub", a, reductions.reduce(cx, "mean", a, axis, keepdims=True))
    return operators.binary(cx, "truediv", _squares(cx, deviations, axis), freedom)


def _std(cx: Context, a: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    return numeric.FUNCTIONS[np.sqrt](cx, _var(cx, a, axis, ddof=ddof))


def _norm(cx: Context, x: Any, *, axis: Any = None) -> Any:
    return numeric.FUNCTIONS[np.sqrt](cx, _squares(cx, x, axis))


def _outer(cx: Context, a: Any, b: Any) -> Any:
    a, b = arrays.as_any_array(cx, a), arrays.as_any_array(cx, b)
    if len(a.shape) != 1 or len(b.shape) != 1:
        raise KernelError(
            f"Cannot take the outer product of {describe(a)} and {describe(b)}.", "Use vectors."
        )
    return operators.binary(cx, "mul", indexing.view(cx, ragged.stored(cx, a), (..., None)), b)


def _count_nonzero(cx: Context, a: Any, axis: Any = None) -> Any:
    return reductions.reduce(cx, "sum", operators.binary(cx, "ne", a, 0), axis)


METHODS: dict[str, Rule] = {"copy": lambda cx, a: ragged.copy(cx, a), "var": _var, "std": _std}

FUNCTIONS: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in METHODS.items()},
    np.array: _array,
    np.asarray: _asarray,
    np.full_like: _full_like,
    np.zeros_like: _constant_like(0),
    np.empty_like: _constant_like(0),
    np.ones_like: _constant_like(1),
    np.linalg.norm: _norm,
    np.outer: _outer,
    np.count_nonzero: _count_nonzero,
}
