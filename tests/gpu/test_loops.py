"""Serial loops that get a GPU's threads after all, and loops that might mislead the model."""

import heapq
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.on_gpu import ORDERS, normal, on_the_cpu, points, summary, teams
from support.oracles import same

import loopax
from loopax._src.base import settings

f32, i32 = np.float32, np.int32
orders = pytest.mark.parametrize(
    "order", [pytest.param(x, marks=[pytest.mark.slow] * (x != "shuffled")) for x in ORDERS]
)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, f32)


def most_work(f, *args):
    """Of a GPU thread. There must be no stage on the host."""
    text = summary(f, *args)
    assert "the host" not in text
    return max(int(n.replace(",", "")) for n in re.findall(r"about ([\d,]+) operations", text))


def warp(x, y):
    d = np.full((len(x) + 1, len(y) + 1), np.inf, f32)
    d[0, 0] = 0
    for i in range(len(x)):
        for j in range(len(y)):
            d[i + 1, j + 1] = abs(x[i] - y[j]) + min(d[i, j], d[i, j + 1], d[i + 1, j])
    return d


def relax(a):
    a, largest = a.copy(), f32(0)
    for _ in range(2):
        for i in range(1, len(a) - 1):
            for j in range(1, a.shape[1] - 1):
                a[i, j] = (a[i - 1, j + 1] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]) / 4
                largest = max(largest, a[i, j])
    return a, largest


@orders
def test_a_sweep_is_a_wavefront(order):
    x, y, a = normal(2, 70), normal(2, 45, seed=1), normal(40, 75)
    with teams(64, order):
        np.testing.assert_array_equal(jax.vmap(loopax.kernel(warp))(x, y), list(map(warp, x, y)))
        same(loopax.kernel(relax)(a), relax(a), 0, 0)
    assert most_work(loopax.kernel(warp), floats(1024), floats(1024)) < 1024**2
    assert most_work(jax.vmap(loopax.kernel(relax)), floats(64, 1024, 1024)) < 2 * 1024**2


def pack(x):
    out, count = np.zeros(len(x), f32), 0
    for i in range(len(x)):
        if x[i] > 0:
            out[count] = x[i]
            count += 1
    return out, count


def means(x):
    return np.array([x[x > k / 8].mean() for k in range(20)], f32)


@orders
def test_a_team_packs(order):
    x = normal(3, 1000)
    x[1] = -1
    with teams(32, order):
        found = jax.vmap(loopax.kernel(pack))(x)
    same(found, tuple(map(np.array, zip(*map(pack, x), strict=True))), 0, 0)
    assert most_work(loopax.kernel(pack), floats(50_000)) < 50_000
    assert most_work(loopax.kernel(means), floats(10**6)) < 10**6


@pytest.mark.slow
def test_long_scans_take_several_launches_and_have_the_cpus_bits(cuda_plan):
    def scans(x):
        return pack(x), np.cumsum(x)

    x, k = normal(300_001), loopax.kernel(scans)
    with settings.override(team=1):
        assert len(points(k, x)) > 3
        found = k(x)
    same(found, on_the_cpu(k, x), 0, 0)
    same(found, scans(x), 1e-4, 0.1)


def squares(x):
    total = f32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


def test_the_gradient_of_a_sum_in_order_is_a_map(cuda_plan):
    slope, x = jax.grad(loopax.kernel(squares)), normal(100_000)
    assert points(slope, x) == [100_000]
    np.testing.assert_array_equal(slope(x), 2 * x)


def smooth(u, steps, xp=np):
    for _ in range(steps):
        u = (xp.roll(u, 1) + u + 2 * xp.roll(u, -1)) / 4
    return u


def test_arrays_that_are_swapped_take_no_launch_of_their_own(cuda_plan):
    def in_loops(f, *args):
        return re.findall(r"\n    stage: ([^,]*)", summary(f, *args))

    def slope(f):
        return jax.grad(lambda u: (f(u, 5) * x).sum())

    k, x, steps = loopax.kernel(smooth), normal(3000), i32([-1, 0, 3, 4])
    fixed = loopax.kernel(smooth, static_argnames="steps")
    with settings.override(team=1):
        assert len(in_loops(k, x, np.array(5))) == 1
        assert (found := in_loops(slope(fixed), x)) and "a single GPU thread" not in found
        same(jax.vmap(k, (None, 0))(x, steps), np.array([smooth(x, n) for n in steps]), 1e-5, 1e-6)
        same(slope(fixed)(x), slope(lambda u, n: smooth(u, n, jnp))(x), 1e-5, 1e-6)


def test_a_nest_of_run_time_lengths_is_one_map(cuda_plan):
    def scaled(x, rows, columns):
        y = np.zeros_like(x)
        for i in range(rows):
            for j in range(columns):
                y[i * columns + j] = x[i * columns + j] * f32(i) + f32(j)
        return y

    k, x = jax.vmap(loopax.kernel(scaled), (None, 0, 0)), normal(6000)
    sizes = i32([60, 0, -3, 1, 70, 6000]), i32([100, 2**30, -3, 6000, 3, 1])
    with settings.override(team=1, stages=1):
        for part in (slice(3), slice(3, 6)):
            rows, columns = (n[part] for n in sizes)
            same(
                k(x, rows, columns),
                np.array([scaled(x, *n) for n in zip(rows, columns, strict=True)]),
                1e-6,
                1e-4,
            )
    assert points(loopax.kernel(scaled), floats(10**7), np.array(1), np.array(1)).count(10**7) == 2


def test_a_product_of_run_time_lengths_has_a_thread_for_each_tile(cuda_plan):
    def corner(a, n, m):
        c = np.zeros_like(a)
        c[:n, :m] = a[:n] @ a[:, :m]
        return c

    a, k = normal(90, 90), loopax.kernel(corner)
    assert most_work(k, floats(1024, 1024), np.array(1), np.array(1)) < 10**6
    for n, m in ((90, 90), (1, 89), (37, 0), (5, 3)):
        same(k(a, i32(n), i32(m)), corner(a, n, m), 1e-4, 1e-4)


def test_only_the_fallback_of_a_tested_loop_runs_on_the_host(cuda_plan):
    def shifted(x, k, n):
        y = x.copy()
        for i in range(n):
            y[i + k] = np.sin(y[i])
        return y

    k, x = loopax.kernel(shifted), normal(40_000)
    with settings.override(host=True):
        assert re.search("wait: to learn whether this branch.*\n    stage: the host", summary(k, x, 1, 1))
        for shift in (20_000, 3):
            same(k(x, shift, 20_000), shifted(x, shift, 20_000), 1e-5, 1e-6)


@pytest.mark.slow
def test_checkpoints_do_not_keep_a_serial_gradient_from_the_host():
    def last(x, n):
        d = np.zeros((len(x), len(x)), f32)
        for i in range(1, n):
            for j in range(1, n):
                d[i, j] = (x[i] - x[j]) ** 2 + min(d[i - 1, j], d[i, j - 1])
        return d[n - 1, n - 1]

    def searches(x, n):
        total = f32(0)
        for k in loopax.prange(len(x)):
            heap, best = [(x[k, 0], 0)], np.full(x.shape[1], np.inf, f32)
            while heap:
                cost, i = heapq.heappop(heap)
                for j in (i + 1, i + 2):
                    if j < n and cost * x[k, j] < best[j]:
                        best[j] = cost * x[k, j]
                        heapq.heappush(heap, (best[j], j))
            total += best[-1]
        return total

    for f, x in ((last, floats(2048)), (searches, floats(8, 65536))):
        text = summary(jax.grad(loopax.kernel(f)), x, np.array(1))
        assert "the host" in text and "loop goes on" not in text
