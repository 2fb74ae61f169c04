"""Reverse mode of a kernel inside another, against the same calls made from Python."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import same

import loopax

pytestmark = pytest.mark.usefixtures("x64")


@loopax.kernel(tape_bytes=200)
def misfit(p, target):
    y, t = p[0], 0.0
    while t < 1 + target:
        y -= 0.05 * p[1] * math.sin(y)
        t += 0.05
    return (y - target) ** 2


def descend(p, target):
    for _ in range(4):
        p = p - 0.3 * jax.grad(misfit)(p, target)
    return p[0] * p[1]


@pytest.mark.parametrize("name", backends.in_turn([]))
def test_an_optimiser_and_its_derivatives(name):
    p, targets = np.array([1.0, 0.7]), np.array([0.12, 0.33, 0.91])
    with backends.use(name):
        ours = jax.vmap(jax.value_and_grad(loopax.kernel(descend)), (None, 0))(p, targets)
    same(ours, jax.vmap(jax.value_and_grad(descend), (None, 0))(p, targets), 1e-10)


def test_a_mapped_kernel_with_a_shared_input():
    @loopax.kernel
    def unit(w, x):
        return np.tanh(w @ x).sum()

    def step(w, xs):
        y, pull = jax.vjp(lambda w, xs: jax.vmap(unit, (None, 0))(w, xs), w, xs)
        by_w, by_xs = pull(y)
        return (by_w * w).sum() + (by_xs**2).sum()

    w, xs = np.random.default_rng(0).normal(size=(2, 20, 20)) / 4
    same(
        *(jax.value_and_grad(f, (0, 1))(w, xs) for f in (loopax.kernel(lambda w, xs: step(w, xs)), step)),
        1e-9,
    )


def test_a_custom_rule_holds_at_second_order():
    steep = jax.custom_jvp(lambda x: jnp.sin(x))
    steep.defjvps(lambda t, y, x: 3 * t * steep(x))
    inner = loopax.kernel(lambda x: steep(x) + x)
    outer = loopax.kernel(lambda x: jax.grad(inner)(x))
    same(jax.value_and_grad(outer)(0.5), (3 * np.sin(0.5) + 1, 9 * np.sin(0.5)), 1e-12)
