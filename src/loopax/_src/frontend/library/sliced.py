"""The NumPy functions that need a rule of their own for a run-time length, which JAX cannot trace."""

from typing import Any

import numpy as np

from loopax._src.base.errors import KernelError
from loopax._src.frontend import indexing, ndarrays, operators, reductions, scalars
from loopax._src.frontend.context import Context
from loopax._src.frontend.library import numeric
from loopax._src.frontend.library.creation import Rule
from loopax._src.frontend.values import describe


def _squares(cx: Context, a: Any, axis: Any) -> Any:
    a = operators.binary(cx, "truediv", a, 1)  # integers become floats first
    return reductions.reduce(cx, "sum", operators.binary(cx, "pow", a, 2), axis)


def _var(cx: Context, a: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    count = ndarrays.size(cx, [a.shape[k] for k in reductions.axes_of(a, axis)])
    freedom = scalars.extreme(cx, "max", scalars.binary(cx, "sub", count, ddof), 0)
    deviations = operators.binary(cx, "sub", a, reductions.reduce(cx, "mean", a, axis, keepdims=True))
    return operators.binary(cx, "truediv", _squares(cx, deviations, axis), freedom)


def _std(cx: Context, a: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    return numeric.FUNCTIONS[np.sqrt](cx, _var(cx, a, axis, ddof=ddof))


def _norm(cx: Context, x: Any, *, axis: Any = None) -> Any:
    return numeric.FUNCTIONS[np.sqrt](cx, _squares(cx, x, axis))


def _outer(cx: Context, a: Any, b: Any) -> Any:
    a, b = ndarrays.as_array(cx, a), ndarrays.as_array(cx, b)
    if len(a.shape) != 1 or len(b.shape) != 1:
        raise KernelError(
            f"Cannot take the outer product of {describe(a)} and {describe(b)}.", "Use vectors."
        )
    return operators.binary(cx, "mul", indexing.view(cx, a, (..., None)), b)


def _count_nonzero(cx: Context, a: Any, axis: Any = None) -> Any:
    return reductions.reduce(cx, "sum", operators.binary(cx, "ne", a, 0), axis)


METHODS: dict[str, Rule] = {"var": _var, "std": _std}

FUNCTIONS: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in METHODS.items()},
    np.linalg.norm: _norm,
    np.outer: _outer,
    np.count_nonzero: _count_nonzero,
}
