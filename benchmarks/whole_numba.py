"""The whole functions in Numba, with `fastmath=True`.

Numba runs a program's own text where it can. It lacks most reductions along an axis, and widens float32 where
it meets a literal, so those programs are loops here.
"""

import math

import loop_nests
import numba
import numpy as np
from numba import float32, prange
from whole_numpy import bind

__all__ = ["bind", "formulations"]

serial = numba.njit(error_model="numpy", fastmath=True)
parallel = numba.njit(error_model="numpy", fastmath=True, parallel=True)

BAND = 128  # the columns that a thread takes at a time


def formula(x, y):
    out = np.empty_like(x)
    for i in prange(len(x)):
        r = math.sqrt(x[i] * x[i] + y[i] * y[i] + float32(1))
        out[i] = math.exp(float32(-0.5) * r) * math.sin(x[i]) + math.log(r) * y[i] / (float32(1) + r)
    return out


def polynomial(x, y):
    out = np.empty_like(x)
    for i in prange(len(x)):
        u, v = x[i] * y[i] + float32(1), (x[i] - y[i]) * (x[i] + y[i])
        cubic = ((float32(0.25) * u - float32(0.5)) * u + float32(2)) * u - v
        out[i] = cubic if u > v else float32(3) * v + abs(u)
    return out


def squared_error(x, y):
    total = float32(0)
    for i in prange(len(x)):
        u = x[i] * y[i] + float32(1)
        total += u * u
    return np.array(total, np.float32)  # a scalar would reach Python as a float64


def softmax_rows(x):
    out = np.empty_like(x)
    for i in prange(len(x)):
        top, total = x[i, 0], float32(0)
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


def softmax_columns(x):
    out = np.empty_like(x)
    for band in prange((x.shape[1] + BAND - 1) // BAND):
        part, new = x[:, band * BAND : (band + 1) * BAND], out[:, band * BAND : (band + 1) * BAND]
        width = part.shape[1]
        top, total = part[0].copy(), np.zeros(width, x.dtype)
        for i in range(len(x)):
            for j in range(width):
                top[j] = max(top[j], part[i, j])
        for i in range(len(x)):
            for j in range(width):
                new[i, j] = math.exp(part[i, j] - top[j])
                total[j] += new[i, j]
        for i in range(len(x)):
            for j in range(width):
                new[i, j] /= total[j]
    return out


def normalise_rows(x):
    out, n = np.empty_like(x), x.shape[1]
    for i in prange(len(x)):
        total = squares = float32(0)
        for j in range(n):
            total += x[i, j]
        mean = total / float32(n)
        for j in range(n):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = float32(1) / math.sqrt(squares / float32(n) + float32(1e-5))
        for j in range(n):
            out[i, j] = (x[i, j] - mean) * scale
    return out


def normalise_columns(x):
    out, (rows, columns) = np.empty_like(x), x.shape
    mean, scale = np.zeros(columns, x.dtype), np.zeros(columns, x.dtype)
    for i in range(rows):
        for j in range(columns):
            mean[j] += x[i, j]
    for j in range(columns):
        mean[j] /= float32(rows)
    for i in range(rows):
        for j in range(columns):
            scale[j] += (x[i, j] - mean[j]) * (x[i, j] - mean[j])
    for j in range(columns):
        scale[j] = float32(1) / math.sqrt(scale[j] / float32(rows) + float32(1e-5))
    for i in prange(rows):
        for j in range(columns):
            out[i, j] = (x[i, j] - mean[j]) * scale[j]
    return out


def smooth(u):
    """With `parallel=True`, Numba fuses the text's assignment with the reads that it overlaps."""
    u, new = u.copy(), u.copy()
    for _ in range(20):
        for i in prange(len(u) - 2):
            for j in range(u.shape[1] - 2):
                new[i + 1, j + 1] = 0.25 * (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])
        u, new = new, u
    return u


_AS_LOOPS = {
    f.__name__: f
    for f in (
        formula,
        polynomial,
        squared_error,
        softmax_rows,
        softmax_columns,
        normalise_rows,
        normalise_columns,
        smooth,
    )
}
# Their time goes to a library, so Numba finds nothing to share among threads.
_SERIAL = ("gram", "matrix_vector", "vector_matrix", "chain", "cholesky_solve", "kalman", "sort")


def formulations(text):
    if text.__module__ == loop_nests.__name__:
        return [parallel(text)]
    if text.__name__ in _SERIAL:
        return [serial(text)]
    return [jit(_AS_LOOPS.get(text.__name__, text)) for jit in (serial, parallel)]
