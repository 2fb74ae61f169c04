"""The math routines give the same bits on a GPU as on the CPU, where their accuracy is tested."""

import math

import jax
import numpy as np
import pytest
from support import backends

import loopax

FUNCTIONS = (
    *(np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh),
    *(np.arcsinh, np.arccosh, np.arctanh, np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p),
    *(np.sqrt, np.cbrt, math.erf, math.erfc, math.lgamma),
)


@loopax.kernel(on_error="nan")
def everything(x, y):
    return (
        *[f(x) for f in FUNCTIONS],
        np.arctan2(x, y),
        np.hypot(x, y),
        np.power(x, y),
        np.fmod(x, y),
        x / y,
    )


@pytest.mark.parametrize("name", [name for name in backends.NAMES if name in ("ptx", "gpu")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_bits_are_the_cpus(name, dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(2, 4000)) * 10 ** rng.uniform(-3, 6, (2, 4000))).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        with backends.use("scalar"):
            wanted = np.array(jax.vmap(everything)(x, y))
        with backends.use(name):
            found = np.array(jax.vmap(everything)(x, y))
    is_normal = ~(np.abs(found) < np.finfo(dtype).tiny)  # XLA flushes the others on the CPU
    np.testing.assert_array_equal(found[is_normal], wanted[is_normal])
    assert np.isfinite(found).any(axis=1).all()
