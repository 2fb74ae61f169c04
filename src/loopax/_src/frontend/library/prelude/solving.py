"""`np.linalg` for one matrix whose size is known only at run time. Fixed sizes take JAX's primitives."""

from typing import Any, NamedTuple

import numpy as np

from loopax._src.frontend.library.prelude.precision import float_for, widened


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def _square(a: Any) -> Any:
    if a.shape[0] != a.shape[1]:
        raise ValueError("the matrix must be square")
    return a


def _eliminate(a: Any) -> Any:
    """Leaves L and U in `a`. Gives the orders of its rows and columns, and the sign of their swaps.

    Columns are pivoted too, so zero pivots come last, and a singular matrix has its determinant's slope.
    """
    n, sign = len(a), 1
    rows, columns = np.arange(n), np.arange(n)
    for k in range(n):
        i, j = divmod(int(np.argmax(abs(a[k:, k:]))), n - k)
        for order, lines, other in ((rows, a, k + i), (columns, a.T, k + j)):
            if other != k:
                order[k], order[other], sign = order[other], order[k], -sign
                for q in range(n):
                    lines[k, q], lines[other, q] = lines[other, q], lines[k, q]
        if a[k, k] != 0:
            for row in range(k + 1, n):
                a[row, k] /= a[k, k]
                a[row, k + 1 :] -= a[row, k] * a[k, k + 1 :]
    return rows, columns, sign


def solve(a: Any, b: Any) -> Any:
    b = np.asarray(b)
    dtype = float_for(a, b)
    lu = np.array(_square(a), widened(np.zeros(1, dtype)).dtype)
    if len(b) != len(a):
        raise ValueError("the right-hand side must have as many rows as the matrix")
    rows, columns, _ = _eliminate(lu)
    y, x = b[rows].astype(lu.dtype), np.empty(b.shape, dtype)
    for k in range(len(a)):
        y[k] -= lu[k, :k] @ y[:k]
    for k in range(len(a) - 1, -1, -1):
        y[k] = (y[k] - lu[k, k + 1 :] @ y[k + 1 :]) / lu[k, k]
        x[columns[k]] = y[k]
    return x


def inv(a: Any) -> Any:
    return solve(a, np.eye(len(a), dtype=float_for(a)))


def _pivots(a: Any) -> Any:
    lu = widened(_square(a)).copy()
    sign = _eliminate(lu)[2]
    return sign, np.diagonal(lu)


def det(a: Any) -> Any:
    sign, pivots = _pivots(a)
    return (sign * pivots.prod()).astype(float_for(a))


def slogdet(a: Any) -> Any:
    sign, pivots = _pivots(a)
    sizes = abs(pivots)
    sign = sign * (pivots / np.where(sizes == 0, 1, sizes)).prod()
    return SlogdetResult(sign.astype(float_for(a)), np.log(sizes).sum().astype(float_for(abs(a))))


def cholesky(a: Any, /) -> Any:
    lower, is_positive = np.tril(widened(_square(a))), True
    for j in range(len(a)):
        column = lower[j:, j] - lower[j:, :j] @ lower[j, :j].conj()
        is_positive = is_positive and bool(column[0].real > 0)
        lower[j:, j] = column / np.sqrt(column[0].real)
    return (lower if is_positive else np.tril(lower * np.nan)).astype(float_for(a))
