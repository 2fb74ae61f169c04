"""`jacfwd`, `jacrev` and `hessian` run the value once for all their tangents."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.counts import counted
from support.oracles import same

import loopax

rng = np.random.default_rng(0)
X, W = rng.uniform(0.5, 1, 160), rng.normal(size=(30, 30)) / 6


def chain(x):
    """A search, and a loop that branches and overwrites an array."""
    a, y, k = x.copy(), x[0], 0
    while math.sin(k * x[1] / 99) < 0.9:
        k += 1
    for i in range(600):
        k = (k * 2654435761 + 1) % 2**40
        if k % 3:
            y = math.sin(y + a[k % 160]) * x[i % 160]
        for j in range(2):
            a[(i + j) % 37] += math.exp(-y * y) / 8
            if y > 0.6:
                break
    return a[:3] * y


def layers(x):
    h = np.outer(x[:30], x[10:40])
    for i in range(4):
        h = np.sin(h @ (W * x[i])) + h / 2
    return h[:3].sum(axis=1)


def rows(x):
    """Each iteration of the map has an array of its own, and changes a row of another."""
    a = np.outer(x[:20], x)
    for i in loopax.prange(len(a)):
        row = np.sin(np.sin(a[i]) + x[i])
        a[i] *= row[::-1] * row.max()
    return a[:3] @ x


def slopes(f, x):
    return np.stack([(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))], -1)


@pytest.mark.parametrize("f", [chain, *(pytest.param(f, marks=pytest.mark.slow) for f in (layers, rows))])
def test_the_value_runs_once(f, x64):
    k = loopax.kernel(f)
    with backends.use("scalar"):
        (found,), counts = counted(jax.jacfwd(k), X)
        assert counts.sines <= counted(k, X)[1].sines
    same(found, slopes(f, X), 1e-5, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("f", [chain, layers, rows])
def test_second_order_batches_and_budgets(f, x64):
    k, frugal = loopax.kernel(f), loopax.kernel(f, tape_bytes=1)
    xs, total = np.stack([X, X[::-1]]), lambda x: k(x)[0]
    same(jax.vmap(jax.jacfwd(k))(xs), jax.vmap(jax.jacfwd(frugal))(xs))
    pull = jax.vmap(lambda k, c: jax.vjp(k, X)[1](c)[0], (None, 0), axis_size=90)
    cotangents = rng.normal(size=(90, 3))
    same(*(pull(jax.tree_util.Partial(each), cotangents) for each in (k, frugal)))
    with backends.use("scalar"):
        assert counted(jax.hessian(total), X)[1].sines <= 3 * counted(k, X)[1].sines
    same(jax.jit(jax.hessian(total))(X), slopes(jax.jit(jax.grad(total)), X), 1e-5, 1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU gives each tangent a thread")
def test_a_failure_is_raised_and_an_integer_keeps_its_bits():
    @loopax.kernel
    def picked(x, n):
        y, k = x[0], 1
        for _ in range(2000):
            k = (k * 2654435761 + 1) % 2**40
            y = math.sin(y) * x[k % n] + math.exp(-y * y)
        return y

    x = jnp.asarray(X, jnp.float32)
    compiled = jax.jit(jax.jacfwd(picked)).lower(x, 160).compile()
    assert compiled.memory_analysis().temp_size_in_bytes > 8 * 2000  # what goes between the two launches
    same(compiled(x, 160), jax.grad(picked)(x, 160), 1e-3, 1e-6)
    with pytest.raises(Exception, match="IndexError"):
        compiled(x, 161).block_until_ready()
