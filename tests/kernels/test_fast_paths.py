"""Shapes of code that the compiler treats specially. Each agrees with Python, and takes its short cut."""

import math

import jax
import numpy as np
import pytest
from support import backends
from support.compiled import compiled
from support.oracles import agrees, check_derivatives, fails, same, stack

import loopax

rng = np.random.default_rng(0)


def integers(*shape):
    """As floats, so that sums of them are exact."""
    return rng.integers(-9, 10, shape).astype(np.float32)


def over_grid(k, shape, *args):
    items = stack(k.py_func(*at, *args) for at in np.ndindex(shape))
    return items.reshape(*shape, *items.shape[1:])


@loopax.kernel
def edges(i, j, u):
    if j == 0 or j == u.shape[1] - 1:
        return u[i, j]
    return u[i, j - 1] - u[i, j + 1] + u[i - 1, j]


@loopax.kernel
def periodic(i, j, u):
    return u[i, j - 3] - u[i, (j + 2) % u.shape[1]]


@loopax.kernel
def wide(i, j, u):
    total = 0.0
    for d in range(-20, 21, 5):
        if 0 <= j + d < u.shape[1]:
            total += d * u[i, j + d]
    return total


@pytest.mark.parametrize(("k", "columns"), [(edges, 56), (edges, 81), (periodic, 72), (wide, 100)])
def test_a_stencil_is_right_at_its_edges_and_inside(k, columns):
    u, weights = integers(3, columns), integers(3, columns)
    with backends.use("simd"):
        value, pull = jax.vjp(loopax.grid(k, u.shape), u)
        (gradient,) = pull(weights)
    same(value, over_grid(k, u.shape, u))
    direction = integers(*u.shape)
    assert np.vdot(gradient, direction) == np.vdot(weights, over_grid(k, u.shape, direction))
    interior = compiled(loopax.grid(k, u.shape), u).interior
    # `wide` reaches too far for its test to fold, and gains only the lack of a mask.
    assert ("if(" in interior or "select(" in interior) == (k is wide)


@pytest.mark.parametrize("place", [3, 40, 98])
def test_the_first_failure_of_a_row_is_reported(place):
    k = loopax.kernel(lambda i, x, at: x[at[i]] if i > 0 else 0.0)
    at = np.arange(100)
    at[place], at[99] = 1000, 2000
    with backends.use("simd"), fails("index 1000 "):
        loopax.grid(k, 100)(np.ones(100), at).block_until_ready()
    assert "check(" in compiled(loopax.grid(k, 100), np.ones(100), at).interior


@pytest.mark.parametrize(("size", "dtype"), [(2, np.float32), (3, np.float64), (3, np.int8), (2, bool)])
def test_short_rows(size, dtype, x64):
    k, rows = loopax.kernel(lambda a: a[::-1]), integers(2, 53, size).astype(dtype)
    with backends.use("simd"):
        same(jax.vmap(jax.vmap(k))(rows), rows[..., ::-1])
        same(jax.vmap(jax.vmap(k), 1, 1)(rows.swapaxes(0, 1)), rows.swapaxes(0, 1)[..., ::-1])
    assert f"load <{16 * size} x " in compiled(jax.vmap(jax.vmap(k)), rows).report.llvm


@loopax.kernel
def own_rows(i, p, w):
    total = 0.0
    for k in range(p.shape[1]):
        if w[i] > 0:
            total += w[i] * p[i, k]
    return total


@pytest.mark.parametrize("size", [3, 20])
def test_the_gradient_by_an_array_that_items_own(size, backend):
    p, w = integers(2, 37, size), integers(37)
    by_p, by_w = jax.grad(lambda p, w: jax.vmap(loopax.grid(own_rows, 37), (0, None))(p, w).sum(), (0, 1))(
        p, w
    )
    same(by_p, np.broadcast_to(np.maximum(w, 0)[:, None], p.shape))
    same(by_w, p.sum((0, 2)) * (w > 0))


def test_it_needs_no_atomics():
    gradient = jax.grad(lambda p, w: loopax.grid(own_rows, 37)(p, w).sum(), (0, 1))
    (launch,) = loopax.inspect(gradient, integers(37, 20), integers(37), platform="cuda")
    assert "atomicrmw" not in launch.llvm


def test_a_failure_still_spoils_all_of_it(backend):
    k = loopax.kernel(lambda i, x, at: x[i] * at[at[i]], on_error="nan")
    at = np.stack([np.arange(40), np.arange(1, 41)])
    gradient = jax.vmap(jax.grad(lambda x, at: loopax.grid(k, 40)(x, at).sum()))(integers(2, 40), at)
    same(gradient, np.stack([np.arange(40.0), np.full(40, np.nan)]))


@pytest.mark.parametrize("share", [0.1, 0.9, 1.0])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_histogram_of_few_or_most_items(share, dtype):
    @loopax.kernel
    def histogram(i, x, w):
        bins = np.zeros(64, w.dtype)
        if 0 <= x[i] < 1:
            bins[int(x[i] * 64)] += w[i]
        return bins

    x, w = (rng.random(300) / share).astype(np.float32), integers(300).astype(dtype)
    with backends.use("simd"):
        summed = loopax.grid(histogram, 300, sum=True)
        same(summed(x, w), np.bincount((x[x < 1] * 64).astype(int), w[x < 1], 64))
    code = compiled(summed, x, w)
    assert not code.report.checks
    assert code.calls("ctpop")  # which asks whether most lanes have a term


def test_a_while_loop_evaluates_its_test_once_in_each_iteration(backend, x64):
    @loopax.kernel
    def root(a):
        x = a
        while abs(math.exp(x) - a) > 1e-3:
            x -= (math.exp(x) - a) / math.exp(x)
        return x

    a = rng.uniform(1, 4, 21)
    check_derivatives(root, a)
    assert loopax.inspect(root, a[0])[0].ir.count("= exp(") == 2  # before the loop, and at its end


def test_a_walk_reads_each_link_once(backend):
    @loopax.kernel
    def walk(node, links):
        total = 0
        while links[node] >= 0:
            total += node
            node = links[node]
        return total, node

    links = np.array([-1, *(rng.integers(0, k) for k in range(1, 30))])
    agrees(walk, np.arange(-5, 30), links, in_axes=(0, None))
    assert loopax.inspect(walk, np.array(3), links)[0].ir.count("= load(") == 3  # the node, and two links


def test_a_16_bit_gradient_by_an_owned_array_is_summed_in_32_bits():
    @loopax.kernel
    def k(i, x, w):
        total = np.float32(0)
        for v in w:
            total += np.float32(x[i]) * v
        return total

    gradient = jax.grad(lambda x: loopax.grid(k, 5)(x, np.ones(4096, np.float32)).sum())
    same(gradient(np.ones(5, np.float16)), np.full(5, 4096.0))
