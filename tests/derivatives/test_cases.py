"""Small inputs for the kinds of wrong gradient that users report in similar tools."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import same

import loopax

pytestmark = pytest.mark.usefixtures("x64")


def close(got, want):
    same(np.array(got, float), np.array(want, float), atol=1e-6)


def test_product_with_a_run_time_bound(backend):
    @loopax.kernel
    def product(x, n):
        p = 1.0
        for i in range(n):
            p *= x[i]
        return p

    close(jax.grad(product)(np.array([2.0, 3, 4]), 3), (12, 8, 6))


def test_overwritten_array(backend):
    @loopax.kernel
    def fourth(x):
        o = x.copy()
        for _ in range(3):
            for i in range(len(x)):
                o[i] = o[i] * x[i]
        return o

    close(jax.grad(lambda x: fourth(x).sum())(np.array([2.0, 3])), (32, 108))


def test_kepler(backend):
    @loopax.kernel
    def kepler(mean, e):
        anomaly = mean
        while True:
            step = (anomaly - e * math.sin(anomaly) - mean) / (1 - e * math.cos(anomaly))
            anomaly -= step
            if abs(step) < 1e-12:
                return anomaly

    args = np.array([0.5, 1, 2]), np.array([0.3, 0.6, 0.9])
    close(jax.vmap(kepler)(*args), (0.691250, 1.599749, 2.522365))
    close(jax.vmap(jax.grad(kepler))(*args), (1.300618, 0.982928, 0.577069))
    close(jax.vmap(jax.grad(jax.grad(kepler)))(*args), (-0.420777, -0.569553, -0.100383))


def test_tridiagonal_solve(backend):
    @loopax.kernel
    def thomas(a, b, c, d):
        b, x = b.copy(), d.copy()
        for k in range(1, len(x)):
            w = a[k] / b[k - 1]
            b[k] -= w * c[k - 1]
            x[k] -= w * x[k - 1]
        x[-1] /= b[-1]
        for k in range(len(x) - 2, -1, -1):
            x[k] = (x[k] - c[k] * x[k + 1]) / b[k]
        return x

    def dense(a, b, c, d):
        return jnp.linalg.solve(jnp.diag(a[1:], -1) + jnp.diag(b) + jnp.diag(c[:-1], 1), d)

    args = -np.ones(5), np.full(5, 2.0), -np.ones(5), np.array([1.0, 0, 0, 0, 1])
    got, want = (jax.jit(jax.grad(lambda args, f=f: f(*args).sum()))(args) for f in (thomas, dense))
    close(thomas(*args), np.ones(5))
    close(got[3], (2.5, 4, 4.5, 4, 2.5))
    close(got, want)


def test_ragged_products(backend):
    @loopax.kernel
    def segment(i, x, starts):
        p = 1.0
        for j in range(starts[i], starts[i + 1]):
            p *= x[j]
        return p

    y, pull = jax.vjp(lambda x: loopax.grid(segment, 3)(x, np.array([0, 2, 2, 5])), np.arange(2.0, 7))
    close(y, (6, 1, 120))
    close(pull(np.ones(3))[0], (3, 2, 30, 24, 20))


def test_a_value_from_before_a_loop(backend):
    @loopax.kernel
    def quotient(x, w, n):
        top, bottom = x * x, 1.0
        for i in range(n):
            bottom += w[i]
        return top / bottom

    f = jax.vmap(jax.value_and_grad(quotient, (0, 1)), (None, None, 0))
    y, (by_x, by_w) = f(3.0, np.array([1.0, 2]), np.array([2, 0]))
    close((y, by_x, *by_w), ((2.25, 9), (1.5, 6), (-0.5625, -0.5625), (0, 0)))


def test_no_step_limit(backend):
    @loopax.kernel
    def power(a, n):
        p = 1.0
        for _ in range(n):
            p *= a
        return p

    slope = jax.jit(jax.grad(power))
    for n in (0, 1, 33, 1000, 10**7):
        assert slope(1.0, n) == n


@backends.mostly("simd")
def test_geometric_series_in_every_mode_order(backend):
    @loopax.kernel
    def series(x):
        total, term = 0.0, 1.0
        while term >= 1e-14:
            total += term
            term *= x
        return total

    modes = (jax.jacfwd, jax.jacrev)
    functions = [
        series,
        *(d(series) for d in modes),
        *(d(e(series)) for d, e in itertools.product(modes, modes)),
    ]
    close(jax.jit(lambda x: [f(x) for f in functions])(0.5), (2, 4, 4, 16, 16, 16, 16))


def test_euler(backend):
    @loopax.kernel
    def decay(k):
        y = 1.0
        for _ in range(1000):
            y -= 0.001 * k * y
        return y

    close(jax.value_and_grad(decay)(2.0), (0.135065, -0.135335))


def test_an_overwritten_factor(backend):
    @loopax.kernel
    def both(x, b):
        slots = np.array([0.0, b])
        slots[0] = x * slots[1]
        slots[1] = slots[1] * slots[1]
        return slots[0] + slots[1]

    close(jax.tree.leaves(jax.value_and_grad(both, (0, 1))(2.0, 5.0)), (35, 5, 12))


def guarded_by_expression(x, t):
    return x / t if t != 0 else x


def guarded_by_statement(x, t):
    if t != 0:  # noqa: SIM108
        y = x / t
    else:
        y = x
    return y


@pytest.mark.parametrize("f", [guarded_by_expression, guarded_by_statement])
def test_a_branch_not_taken_gives_no_nan(backend, f):
    slopes = jax.vmap(jax.grad(loopax.kernel(f), (0, 1)))(np.array([6.0, 6]), np.array([2.0, 0]))
    close(slopes, ((0.5, 1), (-1.5, 0)))


def test_hessian(backend):
    @loopax.kernel
    def monomial(v):
        p = 1.0
        for i in range(2):
            for _ in range(i + 2):
                p *= v[i]
        return p

    close(jax.grad(monomial)(np.array([1.0, 2])), (16, 12))
    close(jax.hessian(monomial)(np.array([1.0, 2])), ((16, 24), (24, 12)))


def test_vmap_and_grad_commute(backend):
    @loopax.kernel
    def horner(a):
        y = 0
        for _ in range(3):
            y = a * y + 1
        return y

    a = np.array([0, 0.5, 1])
    close(jax.vmap(horner)(a), (1, 1.75, 3))
    close(jax.vmap(jax.grad(horner))(a), (1, 2, 3))
    close(jax.grad(lambda a: jax.vmap(horner)(a).sum())(a), (1, 2, 3))
    close(jax.jacfwd(jax.vmap(horner))(a), np.diag([1, 2, 3]))


def test_spikes(backend):
    @loopax.kernel
    def deliver(i, weights, spikes, targets):
        out = np.zeros(3)
        if spikes[i]:
            for weight, target in zip(weights[i], targets[i], strict=True):
                out[target] += weight
        return out

    spikes, targets = np.array([True, False, True]), np.array([[0, 1], [1, 2], [1, 1]])
    total = loopax.grid(deliver, 3, sum=True)
    y, pull = jax.vjp(lambda w: total(w, spikes, targets), np.array([[1.0, 2], [3, 4], [5, 6]]))
    close(y, (1, 13, 0))
    close(pull(np.ones(3))[0], ((1, 1), (0, 0), (1, 1)))


@loopax.kernel(tape_bytes=2**16)
def nearest(x, targets):
    best = math.inf
    for target in targets:
        best = min(best, (x - target) ** 2)
    return best


@pytest.mark.parametrize("points", [40, pytest.param(20_000, marks=pytest.mark.slow)])
def test_nearest_target(backend, points):
    f = jax.vmap(jax.value_and_grad(nearest), (0, None))
    close(f(np.zeros(points), np.arange(1.0, 20_001)), np.repeat([[1], [-2]], points, axis=1))


def test_memory_does_not_grow_with_the_pairs():
    f, targets = jax.vmap(jax.grad(nearest), (0, None)), np.arange(1.0, 20_001)
    with jax.default_device(jax.devices("cpu")[0]):
        temporary = jax.jit(f).lower(np.zeros(20_000), targets).compile().memory_analysis().temp_size_in_bytes
    few, many = (
        max(launch.scratch_bytes for launch in loopax.inspect(f, np.zeros(points), targets))
        for points in (2000, 20_000)
    )
    assert temporary < 2**20
    assert few == many < 2**24
