"""`fft`, `eig` and grouped convolutions, against NumPy, and their derivatives against JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax import lax
from support import backends

import loopax

slow = pytest.mark.slow


def normal(*shape, dtype=np.float32):
    parts = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def assert_close(found, expected, eps):
    np.testing.assert_allclose(found, expected, rtol=0, atol=eps * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("fft", (24,), np.complex64, {}),
        ("irfft2", (3, 4), np.complex128, {"s": (3, 7)}),
        ("rfft", (17,), np.float32, {}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                *(("fft", (n,), np.complex128, {}) for n in (1, 2, 3, 4, 8, 16, 35, 34, 1024)),
                ("ifft", (5, 19), np.complex64, {"norm": "ortho"}),
                ("fftn", (3, 4, 5), np.complex64, {}),
                ("ifft", (6, 2), np.complex64, {"axis": 0}),
                ("rfftn", (2, 6, 8), np.float64, {}),
                ("irfft", (9,), np.complex64, {}),
                ("irfft", (2,), np.complex64, {}),
                ("hfft", (5,), np.complex64, {}),
                ("fft", (0, 4), np.complex64, {}),
            ]
        ),
    ],
)
def test_fft(name, shape, dtype, options):
    x, k = normal(9, *shape, dtype=dtype), loopax.kernel(lambda x: getattr(jnp.fft, name)(x, **options))
    with jax.enable_x64(np.finfo(dtype).bits == 64):
        found = np.asarray(jax.vmap(k)(x))
    assert_close(found, [getattr(np.fft, name)(row, **options) for row in x], 10 * np.finfo(dtype).eps)


@backends.mostly("simd")
def test_the_gradient_of_a_spectral_filter(backend):
    def f(x):
        return jnp.sum(jnp.fft.irfft(jnp.fft.rfft(x) ** 2 * (1 + 2j), len(x)) ** 2 * jnp.arange(len(x)))

    x = normal(5, 20)
    assert_close(*(jax.jit(jax.vmap(jax.grad(g)))(x) for g in (loopax.kernel(f), f)), 1e-5)


def hard_matrices(n, dtype):
    """Random ones, then those that are defective, cyclic, skew, badly scaled, huge and tiny."""
    a = normal(300, n, n, dtype=dtype)
    a[0], a[1], a[2], a[3], a[4] = 0, np.eye(n), 1, np.eye(n, k=1), np.eye(n, k=-1) + np.eye(n)
    a[5], a[6], a[7] = np.roll(np.eye(n), 1, 0), a[6] - a[6].T, a[7] + a[7].T
    a[8] *= 10.0 ** (np.arange(n) - np.arange(n)[:, None]).clip(-6, 6)
    a[9] *= np.finfo(dtype).max / 1000
    a[10] *= np.finfo(dtype).tiny * 1e9
    a[200:] = np.round(a[200:] * 0.7)
    return a


@pytest.mark.parametrize(
    ("n", "dtype"),
    [
        (4, np.float32),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (1, np.float32),
                (2, np.float32),
                (3, np.float64),
                (5, np.complex64),
                (12, np.float64),
            ]
        ),
    ],
)
def test_eig(n, dtype):
    a, eps = hard_matrices(n, dtype), 100 * n * np.finfo(dtype).eps
    with jax.enable_x64(np.finfo(dtype).bits == 64):
        w, left, right = (
            np.asarray(x, complex) for x in jax.vmap(loopax.kernel(lambda a: lax.linalg.eig(a)))(a)
        )
    size = np.abs(a).max((1, 2), keepdims=True).astype(float) + np.finfo(dtype).tiny
    a, w = a / size, w[:, None] / size
    np.testing.assert_allclose(a @ right, right * w, rtol=0, atol=eps)
    np.testing.assert_allclose(a.mT @ left.conj(), left.conj() * w, rtol=0, atol=eps)
    np.testing.assert_allclose(np.linalg.norm([left, right], axis=2), 1, rtol=eps)
    for found, expected in zip(w[5:200, 0], np.linalg.eigvals(a[5:200]), strict=True):
        distances = abs(found[:, None] - expected)
        assert distances[scipy.optimize.linear_sum_assignment(distances)].max() < eps
    if np.dtype(dtype).kind == "f":
        np.testing.assert_array_equal(np.sort(w), np.sort(w.conj()))


@slow
def test_eigenvalues_have_jaxs_derivative_and_a_broken_matrix_has_none():
    def f(a):
        return abs(jnp.linalg.eigvals(a)).max()

    a = normal(20, 3, 3)
    assert_close(*(jax.jit(jax.vmap(jax.grad(g)))(a) for g in (loopax.kernel(f), f)), 1e-4)
    a[0, 1, 1], a[1, 2, 0] = np.nan, np.inf
    assert np.isnan(jax.vmap(loopax.kernel(f))(a)).tolist() == [True] * 2 + [False] * 18


@pytest.mark.parametrize(
    ("features", "batches"), [(3, 1), pytest.param(1, 2, marks=slow), pytest.param(6, 1, marks=slow)]
)
def test_grouped_convolutions_and_their_gradients(features, batches):
    def f(x, w):
        numbers = ("NWC", "WIO", "NWC")
        y = lax.conv_general_dilated(x, w, (2,), "SAME", None, (2,), numbers, features, batches)
        return jnp.sum(y**2 * jnp.arange(y.size).reshape(y.shape))

    x, w = normal(4, 7, 6), normal(3, 6 // features, 12)
    found, expected = (jax.jit(jax.value_and_grad(g, (0, 1)))(x, w) for g in (loopax.kernel(f), f))
    for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_close(*pair, 1e-5)
