"""`lax.custom_linear_solve` and `lax.custom_root` around plain loops, against JAX's direct solutions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.counts import check_cost
from support.oracles import same

import loopax

pytestmark = pytest.mark.usefixtures("x64")
rng = np.random.default_rng(0)
A, B = rng.normal(size=(20, 20)) / 4 + 6 * np.eye(20), rng.normal(size=20)


@loopax.kernel
def gauss_seidel(a, b):
    x, change = np.zeros_like(b), math.inf
    while change > 1e-15:
        change = 0.0
        for i in range(len(b)):
            step = (b[i] - a[i] @ x) / a[i, i]
            x[i] += step
            change = max(change, abs(step))
    return x


def solved(a, b):
    x = jax.lax.custom_linear_solve(
        lambda x: a @ x, b, lambda _, b: gauss_seidel(a, b), lambda _, b: gauss_seidel(a.T, b)
    )
    return np.sin(x) @ b


def solved_directly(a, b):
    return jnp.sin(jnp.linalg.solve(a, b)) @ b


@loopax.kernel
def bisect(mean, e):
    """No derivative passes through its steps."""
    low, high = -8.0, 8.0
    for _ in range(56):
        middle = (low + high) / 2
        low, high = (middle, high) if middle - e * math.sin(middle) < mean else (low, middle)
    return low


def anomalies(means, e):
    total = 0.0
    for mean in means:
        total += jax.lax.custom_root(
            lambda x, mean=mean: x - e * jnp.sin(x) - mean,
            mean,
            lambda f, _, mean=mean: bisect(mean, e),
            lambda g, y: y / g(1.0),
        )
    return total


def anomalies_by_newton(means, e):
    return jax.lax.fori_loop(
        0, 30, lambda _, x: x - (x - e * jnp.sin(x) - means) / (1 - e * jnp.cos(x)), means
    ).sum()


CASES = [(solved, solved_directly, (A, B)), (anomalies, anomalies_by_newton, (B, np.float64(0.4)))]


@pytest.mark.parametrize(("f", "oracle", "args"), CASES)
def test_a_gradient_takes_one_more_solve_and_no_tape(f, oracle, args):
    with backends.use("scalar"):
        found, *_ = check_cost(loopax.kernel(f), *args, times=2.5)
    same(found, list(jax.jit(jax.grad(oracle, (0, 1)))(*args)), 1e-10, 1e-12)


def curvature(f):
    return jax.hessian(f, 1)


def twice_backwards(f):
    return jax.grad(lambda *args: (jax.grad(f)(*args) ** 2).sum(), (0, 1))


def batched_with_a_loss(f):
    return jax.grad(lambda x, y: (jax.vmap(f, (0, None))(jnp.stack([x, 1.1 * x]), y) ** 2).sum(), (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.jacfwd, curvature, twice_backwards, batched_with_a_loss])
@pytest.mark.parametrize(("f", "oracle", "args"), CASES)
def test_under_transformations(f, oracle, args, transform):
    wanted = jax.jit(transform(oracle))(*args)
    same(jax.jit(transform(loopax.kernel(f)))(*args), wanted, 1e-9, 1e-11)
    same(transform(loopax.kernel(f))(*args), wanted, 1e-9, 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("name", backends.NAMES)
@pytest.mark.parametrize(("f", "oracle", "args"), CASES)
def test_on_each_back_end(f, oracle, args, name):
    with backends.use(name):
        found = jax.grad(loopax.kernel(f), (0, 1))(*args)
    same(found, jax.grad(oracle, (0, 1))(*args), 1e-10, 1e-12)
