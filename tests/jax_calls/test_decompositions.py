"""`svd`, `eigh`, `qr` and what is built on them, against LAPACK, and their derivatives against JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax import lax

import loopax

slow = pytest.mark.slow


def matrices(m, n, dtype):
    """Random ones, then those of low rank, with repeated values, graded, huge and tiny."""
    rng = np.random.default_rng(m * n)
    a = rng.normal(size=(12, m, n)) + (1j * rng.normal(size=(12, m, n)) if np.dtype(dtype).kind == "c" else 0)
    a[0], a[1], a[2], a[3] = 0, np.eye(m, n), 1, np.outer(a[3, :, 0], a[3, 0])
    a[4] *= 10.0 ** (-3 * np.arange(n))
    a[5] *= np.finfo(dtype).max / 1000
    a[6] *= np.finfo(dtype).tiny * 1e9
    a[7, 1:] = 0
    return a.astype(dtype)


def adjoint(a):
    return np.conj(np.swapaxes(a, -1, -2))


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [
        (3, 3, np.float32),
        pytest.param(5, 7, np.float64, marks=slow),
        pytest.param(4, 2, np.complex64, marks=slow),
        pytest.param(6, 6, np.complex128, marks=slow),
        pytest.param(1, 1, np.float32, marks=slow),
        pytest.param(20, 12, np.float32, marks=slow),
    ],
)
def test_factors_are_orthogonal_and_give_the_matrix_back(m, n, dtype):
    k, a = min(m, n), matrices(m, n, dtype)

    @loopax.kernel
    def factors(a):
        return np.linalg.svd(a), np.linalg.qr(a), np.linalg.eigh(a[:k, :k])

    with jax.enable_x64(np.finfo(dtype).bits == 64):
        (u, s, vh), (q, r), (w, v) = jax.tree.map(np.asarray, jax.vmap(factors)(a))
    size = np.abs(a).max((1, 2), keepdims=True).astype(float) + np.finfo(dtype).tiny
    a, s, r, w = a / size, s / size[:, 0], r / size, w / size[:, 0]
    lower = np.tril(a[:, :k, :k], -1)
    hermitian = lower + adjoint(lower) + a[:, :k, :k].real * np.eye(k)
    pairs = [
        (u[..., :k] * s[:, None] @ vh[:, :k], a),
        (s, np.linalg.svdvals(a)),
        (q @ r, a),
        (r[8:], np.linalg.qr(a[8:]).R),
        (v * w[:, None] @ adjoint(v), hermitian),
        (w, np.linalg.eigvalsh(hermitian)),
        *((adjoint(x) @ x - np.eye(x.shape[-1]), 0) for x in (u, vh, q, v)),
    ]
    for position, (found, expected) in enumerate(pairs):
        tolerance = 10 * max(m, n) * np.finfo(dtype).eps
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=f"pair {position}")


def test_derivatives_are_right_on_a_diagonal_matrix():
    def energy(f):
        u, s, vh = jnp.linalg.svd(f)
        w, v = jnp.linalg.eigh(f)
        return (u @ vh)[0, 1] + jnp.sum(s**3) + v[0, 0] * v[1, 0] * w[0] + jnp.linalg.qr(f).Q[1, 0]

    f = np.float32([np.diag([1, 2]), [[1, 0.3], [-0.2, 2]]])
    found, expected = (jax.jit(jax.vmap(jax.grad(g)))(f) for g in (loopax.kernel(energy), energy))
    assert abs(expected[0, 0, 1]) > 0.1
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@slow
def test_batches_second_derivatives_and_nan(backend):
    def f(a):
        return jnp.sum(jnp.linalg.svdvals(a) ** 3) + jnp.linalg.eigvalsh(a)[0, 0]

    a = matrices(2, 2, np.float32)[8:10]
    found, expected = (jax.jit(jax.hessian(g))(a) for g in (loopax.kernel(f), f))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    assert np.isnan(loopax.kernel(f)(a * np.float32([1, np.inf])))


@slow
@pytest.mark.parametrize("module", [np, jnp])
def test_pseudoinverses_and_least_squares(module):
    def f(a, b):
        x, residuals, rank, values = module.linalg.lstsq(a, b)
        return module.linalg.pinv(a), x, rank, values, residuals

    a, b = (
        np.float32([[[1, 2], [3, 5], [0, 1]], [[1, 2], [2, 4], [3, 6]], np.eye(3, 2) * [1, 1e-8]]),
        np.ones(3, "f"),
    )
    found = jax.vmap(loopax.kernel(f), (0, None))(a, b)
    for k in range(len(a)):
        for x, y in zip(found, f(a[k], b), strict=True):
            assert x.dtype == y.dtype
            if y.size:  # NumPy has no residuals where the rank is low
                np.testing.assert_allclose(x[k], y, rtol=1e-4, atol=1e-5)
    slopes = jax.grad(lambda a: sum(map(jnp.sum, loopax.kernel(f)(a, b)[:2])))(a[0])
    expected = jax.grad(lambda a: jnp.linalg.pinv(a).sum() + jnp.linalg.lstsq(a, b)[0].sum())(a[0])
    np.testing.assert_allclose(slopes, expected, rtol=1e-3, atol=1e-4)


@slow
def test_the_matrix_exponential():
    def f(a):
        return jax.scipy.linalg.expm(a)

    a = matrices(3, 3, np.float32)[8:] * np.float32([0.01, 0.3, 1, 3])[:, None, None]
    np.testing.assert_allclose(jax.vmap(loopax.kernel(f))(a), scipy.linalg.expm(a), rtol=1e-4, atol=1e-5)
    slopes = jax.grad(lambda a: loopax.kernel(f)(a).sum())(a[2])
    np.testing.assert_allclose(slopes, scipy.linalg.expm_frechet(a[2].T, np.ones((3, 3)))[1], rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=slow)])
def test_bessel_functions(dtype):
    @loopax.kernel
    def f(x):
        return jax.scipy.special.i0e(x), jax.scipy.special.i1e(x)

    x = np.array([0, 1e-20, 8, 1e30, np.inf, np.nan, *np.linspace(-30, 30, 200)], dtype)
    with jax.enable_x64(dtype == np.float64):
        found, slopes = jax.jvp(jax.vmap(f), (x,), (np.ones_like(x),))
    i0, i1 = scipy.special.i0e(x.astype(float)), scipy.special.i1e(x.astype(float))
    np.testing.assert_allclose(found, (i0, i1), rtol=30 * np.finfo(dtype).eps)
    np.testing.assert_allclose(slopes[0], i1 - np.sign(x) * i0, atol=30 * np.finfo(dtype).eps)


@slow
@pytest.mark.parametrize("name", ["iv", "jn", "kn", "yn"])
def test_bessel_functions_of_higher_order(name):
    if not hasattr(jax.scipy.special, name):
        pytest.skip("This JAX lacks it.")
    k, x = (
        loopax.kernel(lambda x: (getattr(jax.scipy.special, name)(2, x), np.i0(x))),
        np.float32([0.3, 4, 25]),
    )
    np.testing.assert_allclose(jax.vmap(k)(x), (getattr(scipy.special, name)(2, x), np.i0(x)), rtol=1e-4)


@slow
@pytest.mark.parametrize("shape", [(3, 4), (9, 11)])
def test_windows(shape):
    def largest(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (1, 2), "SAME")

    def pools(x):
        return (
            largest(x),
            lax.reduce_window(x, jnp.inf, lax.min, (1, 3), (1, 1), "VALID"),
            lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 1), ((1, 0), (0, 2)), (1, 2), (2, 1)),
            lax.reduce_window(x, 1.0, lambda a, b: a * b, (2, 1), (1, 1), "SAME"),
            jax.grad(lambda x: jnp.sum(largest(x) ** 2))(jnp.round(x)),  # with ties
        )

    x, tangent = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    kernel = loopax.kernel(jax.jit(pools))
    found, expected = (jax.jit(lambda x, g=g: jax.jvp(g, (x,), (tangent,)))(x) for g in (kernel, pools))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), found, expected)
