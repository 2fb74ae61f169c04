"""Under jit, a value and its derivative come from one launch, unless the derivative needs the value."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import same

import loopax

pytestmark = pytest.mark.usefixtures("x64")
X = np.array([[1, 0.5, 2], [0.3, 1.5, -1]])


@loopax.kernel(tape_bytes=1)
def orbit(x, shift):
    y, path = x[0], np.empty(20)
    for i in range(20):
        y = path[i] = math.sin(y) * x[i % 3] + shift
    return path


def orbit_in_jax(x, shift):
    return jax.lax.scan(lambda y, a: (jnp.sin(y) * a + shift,) * 2, x[0], x[np.arange(20) % 3])[1]


def mean_of_a_batch(f):
    return jax.value_and_grad(lambda x: jax.vmap(f, (0, None))(x, 0.5).mean())


def tangent(f):
    return lambda x: jax.jvp(lambda row: f(row, x[1, 0]), [x[0]], [x[1]])


def curvature(f):
    return lambda x: jax.jvp(jax.grad(lambda row: f(row, 0.5)[-1]), [x[0]], [x[1]])


def value_used_in_a_loop_first(f):
    def run(x):
        y, pull = jax.vjp(lambda row: f(row, 0.5), x[0])
        return jax.lax.fori_loop(0, 3, lambda _, z: z * y, y), pull(jnp.arange(20.0))

    return run


def squared(f):
    return jax.value_and_grad(lambda x: (f(x[0], 0.5) ** 2).sum())


def other_arguments(f):
    """The first value must not be taken from the second gradient."""
    return lambda x: (jax.vjp(f, x[0], 0.5)[0], jax.grad(lambda row: f(row, 0.25).sum())(x[0]))


@pytest.mark.parametrize(
    ("transform", "launches"),
    [
        (mean_of_a_batch, 1),
        (tangent, 1),
        (curvature, 1),
        (value_used_in_a_loop_first, 1),
        (squared, 2),
        (other_arguments, 2),
    ],
)
def test_launches(transform, launches):
    with backends.use("scalar"):
        compiled = jax.jit(transform(orbit)).lower(X).compile()
        same(compiled(X), jax.jit(transform(orbit_in_jax))(X), 1e-11, 1e-12)
    assert compiled.as_text().count("custom-call(") == launches


def test_a_failed_item_spoils_both(backend):
    @loopax.kernel(on_error="nan")
    def pick(x, i):
        return x[i] ** 2, i

    found = jax.jit(jax.vmap(jax.value_and_grad(pick, has_aux=True)))(X, np.array([2, 3]))
    same(found, ((np.array([4, np.nan]), np.array([2, 0])), np.array([[0, 0, 4], [np.nan] * 3])))
