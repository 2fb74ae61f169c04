"""The shape of the code for a thread on a GPU, held by counts, and the accuracy of its sums."""

import itertools
import math
import re

import jax
import numpy as np
import pytest
from support import gpu_free, warp_trace

import loopax
from loopax._src.base import settings

f32 = np.float32


@pytest.fixture(autouse=True)
def a_thread_each():
    with settings.override(team=1, host=False):
        yield


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, f32)


def report(f, *args):
    (launch,) = loopax.inspect(f, *args, platform="cuda")
    return launch


@loopax.kernel
def pick(k, w):
    return w[k % len(w)]


def mean_gradient(w, at):
    return jax.grad(lambda w: jax.vmap(pick, (0, None))(at, w).mean())(w)


@pytest.mark.parametrize(("weights", "items"), [(33, 4_000_000), (300, 100_000)])
def test_the_gradient_of_a_mean_is_right(cuda_plan, weights, items):
    at = np.where(np.arange(items) % 10 == 3, 7, 0).astype(np.int32)
    wanted = np.bincount(at, minlength=weights) / items
    np.testing.assert_allclose(mean_gradient(np.ones(weights, f32), at), wanted, rtol=2e-6)


def test_a_sum_under_vmap_counts_past_the_precision_of_float32(cuda_plan):
    total = jax.vmap(loopax.grid(loopax.kernel(lambda i, x: x), 20_000_000, sum=True))
    assert total(np.array([1, 2], f32)).tolist() == [20_000_000, 40_000_000]


def test_small_sums_take_no_atomics_whatever_axes_they_keep(cuda_plan):
    def loss(f):
        def total(w, v, x):
            return jax.vmap(jax.vmap(f, (None, None, 0)), (1, None, 0))(w, v, x).sum()

        return jax.jit(jax.grad(total, (0, 1)))

    def item(w, v, x):
        return (w * x).sum() * (v * v * x).sum()

    rng = np.random.default_rng(0)
    args = [rng.random(shape, f32) for shape in ((40, 3), (5,), (3, 700))]
    ours = loss(loopax.kernel(item))
    assert not re.search(r"\b(atom|red)\.", report(ours, *args).assembly)
    for found, again, wanted in zip(ours(*args), ours(*args), loss(item)(*args), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)
        np.testing.assert_array_equal(found, again)


def scatter(k, x, n, bins):
    """Neighbouring threads leave the loop apart, take different branches, and add to a few addresses."""
    h = np.zeros(bins, x.dtype)
    for j in range(n):
        if (k + j) % 3:
            h[(k * j) % 5] += x
        else:
            h[bins - 1 - j] -= x
    return h


@pytest.mark.parametrize(
    ("dtype", "bins", "items"),
    [
        (np.int32, 300, 1061),
        (np.float64, 20, 33),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in itertools.product((f32, np.float64, np.int64, np.int8), (20, 300), (1, 31, 129, 9001))
        ),
    ],
)
def test_sums_are_right_where_threads_diverge_and_warps_are_not_full(cuda_plan, x64, dtype, bins, items):
    rng = np.random.default_rng(0)
    x, n = rng.integers(-3, 4, items).astype(dtype), rng.integers(0, 9, items)
    total = loopax.grid(loopax.kernel(lambda i, x, n: scatter(i, x[i], n[i], bins)), items, sum=True)
    wanted = np.sum([scatter(i, x[i], n[i], bins) for i in range(items)], 0)
    np.testing.assert_array_equal(total(x, n), wanted)


def test_a_large_sum_of_few_items_counts_past_the_precision_of_float32(cuda_plan):
    @loopax.kernel
    def visits(i, successors):
        h, place = np.zeros(300, f32), i % 2
        for _ in range(2000):
            h[place] += 0.1
            place = successors[place]
        return h

    found = loopax.grid(visits, 1000, sum=True)(np.zeros(300, np.int32))
    np.testing.assert_allclose(found[:2], [199_950, 50], rtol=1e-6)


def test_llvm_prints_no_warning_for_a_loop_that_sums_by_warp(capfd):
    @loopax.kernel
    def ramp(i, n):
        h = np.zeros(300, f32)
        for j in range(min(n[0], 300)):
            h[j] += n[j]
        return h

    with settings.override(stages=-1):
        assert "match.any" in report(loopax.grid(ramp, 10_000, sum=True), np.zeros(300, np.int32)).assembly
    assert not capfd.readouterr().err


@loopax.kernel
def potential(p, points):
    total = f32(0)
    for j in range(len(points)):
        d = p - points[j]
        if d > 0.1:
            total += 1 / math.sqrt(d)
    return total


def test_no_two_threads_of_a_warp_send_an_atomic_to_one_address():
    p, points = np.random.default_rng(0).random((2, 300), f32)
    gradient = jax.grad(lambda points, p: jax.vmap(potential, (0, None))(p, points).sum())
    with settings.override(stages=-1):  # as for a large batch
        found, trace = warp_trace.run(gradient, points, p[:64])
        assert ".cas" not in report(gradient, points, p[:64]).assembly
    d = p[:64, None] - points
    np.testing.assert_allclose(found, 0.5 * np.where(d > 0.1, np.abs(d) ** -1.5, 0).sum(0), rtol=1e-4)
    assert 0 < len(trace.atomics) == len(set(trace.atomics)) <= 300


@loopax.kernel
def running_total(row):
    out, total = np.empty_like(row), f32(0)
    for k in range(len(row)):
        total += row[k]
        out[k] = total
    return out


def test_a_warp_reads_and_writes_rows_in_four_sectors():
    x = np.random.default_rng(0).random((1024, 40), f32)
    found, trace = warp_trace.run(jax.vmap(running_total), x)
    np.testing.assert_allclose(found, x.cumsum(1), rtol=1e-5)
    assert len(trace.sectors) >= 80 and max(trace.sectors) == 4


def test_a_large_local_is_not_loaded_just_after_it_is_stored():
    def decay(row):
        u = np.empty_like(row)
        u[0] = row[0]
        for k in range(1, len(row)):
            u[k] = u[k - 1] * 0.5 + row[k]
        return u[len(u) - 1 - int(row[0] > 0.5)]

    x = np.random.default_rng(0).random((32, 200), f32)
    found, trace = warp_trace.run(jax.vmap(loopax.kernel(decay)), x)
    np.testing.assert_allclose(found, list(map(decay, x)), rtol=1e-5)
    assert 200 <= trace.loads < 210  # those of the row


def in_order(row, n):
    total = f32(0)
    for k in range(n):
        total += row[k]
    return total


@gpu_free.needs_nvdisasm
@pytest.mark.parametrize("total", [in_order, lambda row, n: row.sum(), lambda row, n: row[:n].sum()])
def test_a_row_sum_has_many_loads_in_a_trip(total):
    text = report(jax.vmap(loopax.kernel(total), (0, None)), floats(100_000, 1000), np.array(5)).assembly
    assert gpu_free.most_loads_in_a_trip(text) >= 32
    assert ".local" not in text


def test_the_readmes_gradient_needs_little_scratch():
    @loopax.kernel
    def kepler(mean, e):
        anomaly, step = mean, 1.0
        while abs(step) > 1e-5:
            step = (anomaly - e * math.sin(anomaly) - mean) / (1 - e * math.cos(anomaly))
            anomaly -= step
        return anomaly

    slopes = jax.vmap(jax.grad(kepler), (0, None))
    assert report(slopes, floats(100_000), 0.3).scratch_bytes <= 128e6
    assert report(slopes, floats(100_000_000), 0.3).scratch_bytes <= 256e6


def programs(mesh):
    lookup = jax.vmap(loopax.kernel(lambda k, w: w[k]), (0, None))
    return {"checked": (lookup, np.zeros(1000, np.int32), floats(50))}


@pytest.mark.slow
@gpu_free.needs_gpu_compiler
def test_a_check_takes_four_thunks():
    thunks = gpu_free.compile_for_gpu(programs)["checked"].thunks
    assert len(re.findall(r"\d+: k[A-Z]", thunks)) == 4, thunks
