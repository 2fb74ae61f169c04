"""Elementwise primitives that only `jax.lax` names, some in newer versions alone, against XLA."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import loopax

X = np.float32([0, 1e-9, -1e-4, 0.2, -0.3, 0.7, -0.9, 0.999])


def agree(f, *args, rtol=0):
    np.testing.assert_allclose(
        *(jax.jit(jax.vmap(g))(*args) for g in (loopax.kernel(jax.jit(f)), f)), rtol=rtol
    )


@pytest.mark.skipif(not hasattr(lax, "log2p1"), reason="this JAX lacks them")
def test_values_and_slopes():
    def f(x):
        unary = (lax.tanpi, lax.asinpi, lax.acospi, lax.atanpi, lax.log2p1, lax.exp2m1)
        others = lax.atan2pi(x, x - 2), lax.fma(x, x, x), lax.fmuladd(x, x, x)
        return jax.numpy.stack([*(g(x) for g in unary), *others])

    agree(f, X, rtol=2e-6)
    np.testing.assert_allclose(
        *(jax.jit(jax.vmap(jax.jacrev(g)))(X) for g in (loopax.kernel(f), f)), rtol=1e-4, atol=1e-7
    )


@pytest.mark.skipif(not hasattr(lax, "mulhi"), reason="this JAX lacks it")
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_the_high_half_of_a_product(dtype, x64):
    info = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(info.min, info.max, (2, 200), dtype, endpoint=True)
    found = jax.vmap(loopax.kernel(lambda x, y: lax.mulhi(x, y)))(x, y)
    assert found.tolist() == [a * b >> info.bits for a, b in zip(x.tolist(), y.tolist(), strict=True)]


@pytest.mark.parametrize(("exponent", "mantissa"), [(5, 10), (8, 7), (8, 23), (2, 1)])
def test_reduce_precision(exponent, mantissa):
    x = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32).view(np.float32)
    x = np.float32([*x[abs(x) > 1e-37], 0, np.nan, np.inf, 65519, 65520, 1.25, 1.75, 2**-14, 3.4e38])
    agree(functools.partial(lax.reduce_precision, exponent_bits=exponent, mantissa_bits=mantissa), x)
