"""Whole arrays, complex numbers and half precision in the kernel itself, against the same code on NumPy."""

import cmath
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import loopax


def agree(f, *args, rtol=1e-5):
    found, expected = jax.tree.leaves(loopax.kernel(f)(*args)), jax.tree.leaves(f(*args))
    for position, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert x.shape == np.shape(y), position
        np.testing.assert_allclose(x, y, rtol=rtol, atol=rtol, err_msg=f"result {position}")


def matrix(n):
    return np.random.default_rng(n).normal(size=(n, n)).astype(np.float32)


@pytest.mark.parametrize("n", [4, 9])
def test_expressions_and_overlapping_slices(n):
    def f(m, i):
        a, v = m.copy(), m[i] + 0.5 * m[:, i]
        a[i, :] = v
        a[1:] += a[:-1]
        a[:, ::-1] = a
        a += a.T
        p, q, r = v[i : i + 3]
        return a, a @ v, (a * v).sum(0), a.max(), a.argmin(1), p * q - r, np.where(a > 0, a, v).mean()

    agree(f, matrix(n), 1)


def test_large_arrays_become_loops():
    def size(n):
        f = loopax.kernel(lambda x: jnp.tanh(x * 2).sum() + (x + x[::-1]).max())
        return len(loopax.inspect(f, np.ones(n))[0].ir.splitlines())

    assert size(100_000) == size(900_000) < 500


def test_functions_that_go_through_jax():
    def f(m, i):
        x, y = m[0], m[1]
        joined = np.concatenate([x, [1.0, y[0]]])
        joined[0] = 3
        ordered = y.copy()
        ordered.sort()
        return (
            (
                joined,
                np.stack((x, y), axis=1),
                np.cross(x, [0, 0, 1]),
                np.outer(x, y),
                np.diff(x),
                np.roll(x, i),
            ),
            (
                np.linalg.norm(x),
                np.linalg.solve(m, x),
                np.linalg.det(m),
                np.linalg.cholesky(m + 4 * np.eye(3)),
            ),
            (m.std(), x.cumsum(), np.cumsum(np.full(3, 100, np.int8)), ordered, np.argsort(y), np.diag(x)),
            (
                np.interp(0.1, ordered, x),
                np.searchsorted(ordered, 0.0),
                np.einsum("ij,j", m, x),
                x.clip(0, 0.2),
            ),
            (math.remainder(7.5 * i, 3), math.remainder(x[0], 0.3), math.dist(x, y), np.logaddexp(x, y)),
        )

    agree(f, matrix(3), 1)


def test_views_stay_views():
    def f(m):
        a = m.copy()
        np.flip(a, 1)[0, 0] = 1
        np.swapaxes(a, 0, 1)[2] += 2
        np.expand_dims(a, 0).squeeze()[1, 0] = 3
        diagonal, wide = np.diag(a), np.broadcast_to(a[1], (2, 3))
        a[1, 1] = 4
        return a, diagonal, wide, a.mT

    agree(f, matrix(3))


def test_complex_scalars(backend):
    def escape(c):
        z, total = 0j, 0
        for k in range(30):
            z = z * z + c
            total += z / (k + 1)
            if abs(z) > 2:
                break
        return k, total

    points = np.complex64([0.1 + 0.2j, 1 + 1j, -0.75 + 0.3j, -1.0])
    counts, totals = jax.vmap(loopax.kernel(escape))(points)
    assert totals.dtype == np.complex64
    np.testing.assert_allclose(np.transpose([counts, totals]), [escape(c) for c in points], rtol=1e-4)


def test_complex_arrays_and_functions():
    def f(z, x):
        a = np.zeros(len(z), complex)
        alias = a
        a += z * 2j
        a[0] = x
        a.imag[1] = 5
        for k in range(1, len(a)):
            a[k] -= a[k - 1].conjugate() * complex(x, k)
        w = z[0] if x > 0 else 1
        return (
            (alias, a.real, np.abs(a), a.sum(), z @ z, np.exp(z), -z[::-1], z == z[0], np.array([w, 1, 2j])),
            (cmath.sqrt(-x), cmath.exp(w), cmath.log(w, 2), cmath.polar(w), cmath.rect(x, 1.0), w**3, 2**w),
        )

    z = np.complex64([1 + 2j, -0.5j, 0.3])
    agree(f, z, np.float32(0.7))
    with jax.enable_x64():
        agree(f, np.tile(z, 7).astype(complex), 0.7, rtol=1e-12)


def test_complex_derivatives_follow_jax():
    def f(z, x):
        w = z[0]
        for k in range(1, 3):
            w = jnp.sin(w) * z[k].conj() + x
        return w, abs(w)

    args = np.complex64([0.3 + 0.2j, 1 - 1j, 0.5j]), np.float32(0.4)
    seeds = jnp.complex64(1 + 2j), jnp.float32(3)
    for found, expected in zip(*(jax.vjp(g, *args)[1](seeds) for g in (loopax.kernel(f), f)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    check_grads(loopax.kernel(f), args, order=1)


def test_a_complex_sum_over_a_grid():
    @loopax.kernel
    def term(i, x):
        return x[i] * cmath.exp(1j * i)

    x = matrix(5).ravel()
    np.testing.assert_allclose(loopax.grid(term, 25, sum=True)(x), x @ np.exp(1j * np.arange(25)), rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_float32(backend, dtype):
    @loopax.kernel
    def f(x):
        return x.sum(), x @ x, jnp.sum(x), jnp.dot(x, x), jnp.cumsum(x)[-1], np.sqrt(x[0] * 4) + 1

    results = jax.vmap(f)(jnp.ones((2, 4096), dtype))
    assert {y.dtype for y in results} == {np.dtype(dtype)}
    assert [float(y[1]) for y in results] == [4096] * 5 + [3]
    assert jax.grad(lambda x: f(x)[1])(jnp.ones(40, dtype)).tolist() == [2] * 40
