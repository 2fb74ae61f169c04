"""A gradient does a few times the work of its value. These tests count ops and bytes, not time."""

import heapq
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.counts import check_cost, counted
from support.oracles import same

import loopax

pytestmark = pytest.mark.usefixtures("x64")
rng = np.random.default_rng(0)


def check_slope(f, gradient, x, *rest):
    v = rng.normal(size=x.shape)
    same(np.vdot(gradient, v), (f(x + 1e-8 * v, *rest) - f(x - 1e-8 * v, *rest)) / 2e-8, 1e-4, 1e-5)


def walks(x):
    """Short walks of uneven length, each of which changes a few elements of a large array."""
    a = x.copy()
    for i in range(len(a)):
        j = i
        while j % 7 > 1:
            pair = np.sin(a[j - 1 : j + 1] * np.ones((20, 1)))
            a[j] += (pair[:, 0] * pair[:, 1]).mean() / 4
            j -= 1 + (a[j] > 0)
    return (a * x).sum()


def merges(x):
    """Huffman's cost, from a heap."""
    heap, total = list(x), 0.0
    heapq.heapify(heap)
    while len(heap) > 1:
        joined = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, joined)
        total += joined
    return total / len(x)


def ranked(x):
    total = 0.0
    for k, value in enumerate(sorted(list(x))):
        total += math.cos(k) * value
    return total


def rows(x):
    """Each step reads one row of an array whose size only the data tell."""
    n = int(x[0] * 0) + 60
    a = np.ones((n, n))
    for k in range(1, n):
        a[k] = np.sin(a[k - 1] * x[k])
    return a.sum()


@pytest.mark.parametrize(
    "f", [walks, rows, *(pytest.param(f, marks=pytest.mark.slow) for f in (merges, ranked))]
)
def test_a_structure_costs_what_is_touched(f):
    """The budget is far less than the tape, so there are checkpoints too."""
    x = rng.uniform(0.1, 1, 3000)
    with backends.use("scalar"):
        (gradient,), *_ = check_cost(loopax.kernel(f, tape_bytes=2**17), x, times=6)
    check_slope(f, gradient, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", backends.NAMES)
@pytest.mark.parametrize("f", [walks, merges])
def test_a_meter_changes_no_bit(name, f):
    x = rng.uniform(-1 if f is walks else 0.1, 1, (3, 700))
    with backends.use(name):
        small, large = (jax.vmap(jax.grad(loopax.kernel(f, tape_bytes=n)))(x) for n in (1, 2**24))
    same(small, large)
    check_slope(f, small[2], x[2])


def sines(f, *args, **options):
    """The gradient, and how many times the value's sines it computes."""
    k = loopax.kernel(f, **options)
    with backends.use("scalar"):
        (gradient,), counts = counted(jax.grad(k), *args)
        return gradient, counts.sines / counted(k, *args)[1].sines


def test_a_costly_function_is_recorded():
    def iterated(x):
        y = 0.5
        for value in x:
            y = math.sin(y) * value
        return y

    gradient, runs = sines(iterated, x := rng.uniform(1, 2, 50))
    assert runs <= 1
    check_slope(iterated, gradient, x)


def test_a_search_is_kept_if_it_fits():
    def found(x):
        y = np.empty(len(x))
        for i in loopax.prange(len(x)):
            k = 0
            while math.sin(k * x[i]) < 0.99:
                k += 1
            y[i] = x[k % len(x)] * x[i]
        return (y * y[::-1]).sum()

    x = rng.uniform(1, 1.2, 50)
    (kept, once), (again, twice) = sines(found, x), sines(found, x, tape_bytes=64)
    assert (once, twice) == (1, 2)
    same(kept, again)
    check_slope(found, kept, x)


def test_a_product_in_a_map_is_kept():
    @loopax.kernel
    def heads(x, w):
        y = np.empty(len(x))
        for i in loopax.prange(len(x)):
            y[i] = np.tanh(x[i] @ w).sum()
        return (y * y[::-1]).sum()

    x, w = rng.normal(size=(20, 20, 256)) / 16, rng.normal(size=(256, 20))
    with backends.use("scalar"):
        (gradient,), counts = counted(jax.grad(heads), x, w)
    assert counts.work < 2.9 * x.size * 20
    check_slope(heads.py_func, gradient, x, w)


def test_a_map_that_only_checks_runs_once_and_still_fails():
    def picked(x, at):
        total = 0.0
        for i in loopax.prange(len(at)):
            total += x[int(at[i] * math.sin(x[i]))] ** 2
        return total

    x, at = rng.uniform(1, 2, 40), np.arange(40)
    gradient, runs = sines(picked, x, at)
    assert runs == 1
    check_slope(picked, gradient, x, at)
    with pytest.raises(Exception, match="IndexError"):
        jax.grad(loopax.kernel(picked))(x, 2 * at).block_until_ready()


@pytest.mark.parametrize("is_honest", [True, False])
def test_a_rule_takes_the_value_that_it_asks_for(is_honest):
    @jax.custom_jvp
    def wave(x):
        return jnp.sin(x)

    @wave.defjvp
    def _(xs, ts):
        y = wave(*xs) if is_honest else jnp.sin(2 * xs[0])
        return y, y * ts[0]

    x = rng.random(40)
    gradient, runs = sines(lambda x: (wave(x) * x).sum(), x)
    assert runs == 2 - is_honest
    same(gradient, np.sin(x) + x * np.sin(x * (2 - is_honest)), 1e-12)
