"""Small dense linear algebra. The algorithms are kernels themselves, and are inlined like any other."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from loopax._src.frontend import arrays, calls
from loopax._src.frontend.context import Context
from loopax._src.frontend.source import Inlined
from loopax._src.frontend.traced import interpreter, tensors
from loopax._src.frontend.traced.equation import Equation, Rule
from loopax._src.frontend.traced.tensors import Index, Tensor


@dataclasses.dataclass(frozen=True)
class _Kernel(Inlined):
    py_func: Callable[..., Any]


@_Kernel
def _cholesky(a: Any) -> Any:
    """It reads the lower triangle. A matrix that is not positive definite gives NaN."""
    n, positive = len(a), True
    for j in range(n):
        for i in range(j, n):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k].conjugate()
        positive = positive and a[j, j].real > 0
        a[j, j] = np.sqrt(a[j, j].real)
        for i in range(n):
            if i > j:
                a[i, j] /= a[j, j].real
    for i in range(n):
        for j in range(n):
            a[i, j] = 0 if j > i else a[i, j] if positive else np.nan
    return (a,)


@_Kernel
def _lu(a: Any) -> Any:
    """Partial pivoting. Every row is tested for being the pivot, so no index depends on the data."""
    m, n = a.shape
    pivots, order = np.zeros(min(m, n), np.int32), np.arange(m, dtype=np.int32)
    for k in range(min(m, n)):
        pivots[k], largest = k, abs(a[k, k].real) + abs(a[k, k].imag)
        for i in range(k + 1, m):
            size = abs(a[i, k].real) + abs(a[i, k].imag)
            if size > largest:
                pivots[k], largest = i, size
        for i in range(k + 1, m):
            if pivots[k] == i:
                order[k], order[i] = order[i], order[k]
                for j in range(n):
                    a[k, j], a[i, j] = a[i, j], a[k, j]
        for i in range(k + 1, m):
            a[i, k] /= a[k, k] if largest != 0 else 1
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return a, pivots, order


@_Kernel
def _triangular_solve(
    a: Any, x: Any, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Any:
    """Every case is forward substitution on some view of the arrays."""
    flipped = transpose_a == left_side
    matrix, rows = a.T if flipped else a, x if left_side else x.T
    if lower == flipped:
        matrix, rows = matrix[::-1, ::-1], rows[::-1]
    if conjugate_a:
        matrix = matrix.conjugate()
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            for k in range(i):
                rows[i, j] -= matrix[i, k] * rows[k, j]
            if not unit_diagonal:
                rows[i, j] /= matrix[i, i]
    return (x,)


def _for_each_matrix(kernel: _Kernel, *parameters: str) -> Rule:
    """The kernel gets copies of the matrices, which it may overwrite."""

    def rule(cx: Context, e: Equation, *xs: Tensor) -> list[Tensor]:
        results = [arrays.new(cx, tensors.dtype_of(aval), aval.shape) for aval in e.avals]

        def solve(batch: Index) -> None:
            matrices = [tensors.copy(cx, tensors.row(x, batch)) for x in xs]
            found = calls.call(cx, kernel, matrices, {name: e[name] for name in parameters})
            for result, matrix in zip(results, found, strict=True):
                tensors.write(cx, arrays.at(cx, result, batch), tensors.stored(cx, matrix))

        tensors.each(cx, e.shape[:-2], solve)
        return [tensors.stored(cx, result) for result in results]

    return rule


def _permutation(pivots: Any, size: int) -> Any:
    """The order of the rows after these swaps."""
    places = lax.broadcasted_iota(pivots.dtype, (*pivots.shape[:-1], size), pivots.ndim - 1)

    def swap(k: Any, order: Any) -> Any:
        pivot = pivots[..., k, None]
        return jnp.take_along_axis(
            order, jnp.where(places == k, pivot, jnp.where(places == pivot, k, places)), -1
        )

    return lax.fori_loop(0, pivots.shape[-1], swap, places)


def _linear_solve(cx: Context, e: Equation, *xs: Tensor) -> list[Tensor]:
    lengths = e["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return interpreter.run(cx, e["jaxprs"].solve, [*xs[start : start + lengths.solve], *xs[sum(lengths) :]])


_TRIANGULAR = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")

RULES: dict[str, Rule] = {
    "cholesky": _for_each_matrix(_cholesky),
    "lu": _for_each_matrix(_lu),
    "lu_pivots_to_permutation": lambda cx, e, x: interpreter.inline(cx, _permutation, x, size=e.shape[-1]),
    "triangular_solve": _for_each_matrix(_triangular_solve, *_TRIANGULAR),
    "custom_linear_solve": _linear_solve,
}
