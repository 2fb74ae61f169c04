"""A value has one rounding, however often it is computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import same

import loopax
from loopax._src.primitive.rules import launch_p

X, Y = np.random.default_rng(0).normal(size=(2, 30, 20))


def best_bonus(reward, future):
    bonus = 0.9 * future
    q = reward + bonus
    return np.where(q == q.max(1, keepdims=True), bonus, 0).sum(1)


def less_its_element(x, y):
    t = x * y
    return np.sign(t - t[0, 0])


def less_its_maximum(x, y):
    t = -(x * y)
    return (t - t.max(1, keepdims=True) == 0).sum(1)


def in_jax(x, y):
    t = jnp.multiply(x, y)
    return jnp.sum(t - t.min(1, keepdims=True) == 0, 1)


def through_jax(x, y):
    return in_jax(x, y)


def score(a, b):
    return a * b + 0.3


def a_helper_in_two_places(x, y):
    a, b, hits = x.ravel(), y.ravel(), 0
    for i in range(len(a)):
        first = score(a[i], b[i])
        if a[i] * b[i] < 100:  # a second reader of the same product
            hits += first == score(a[::-1][len(a) - 1 - i], b[i])
    return hits


def at_a_constant_index(x, y):
    q = np.arange(600) * 0.1 + 0.3
    return [(q == q[k]).sum() for k in (3, 7, 11, 13, 17, 19, 23)]


def equal_products_cancel(x, y):
    a, b = x[:, 0], x[:, 1]
    t = a * b
    return a * b - b * a, a * b - t


CASES = [best_bonus, less_its_element, less_its_maximum, through_jax, a_helper_in_two_places]
CASES += [at_a_constant_index, equal_products_cancel]


def test_a_value_equals_itself_by_another_route(backend, x64):
    kernels = [loopax.kernel(f) for f in CASES]
    every = loopax.kernel(lambda x, y: [k(x, y) for k in kernels])
    same(every(X, Y), [f(X, Y) for f in CASES], rtol=1e-12)


@pytest.mark.parametrize(
    ("f", "fused"),
    [
        (lambda x, y: x * y + y, 1),
        (lambda x, y: y - x**2, 1),
        (lambda x, y: x[0, 0] * y[0, 0] + x[0, 1] * y[0, 1], 1),
        (lambda x, y: x[0, :3] @ y[0, :3], 2),
        (jax.jit(lambda x, y: x * y + y), 1),
        (lambda x, y: (t := x * y) + y + t, 0),
    ],
)
def test_only_a_product_that_is_written_as_a_term_fuses(f, fused):
    (launch,) = (
        e.params["launch"] for e in jax.make_jaxpr(loopax.kernel(f))(X, Y).eqns if e.primitive is launch_p
    )
    assert sum(getattr(op, "kind", None) == "fma" for op in launch.program.body.walk()) == fused
