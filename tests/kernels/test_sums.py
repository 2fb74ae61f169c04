"""Summed results of `grid`."""

import jax
import numpy as np
import pytest
from support.compiled import compiled
from support.oracles import same, stack

import loopax

rng = np.random.default_rng(0)
BINS = 100_000


def summed_in_python(k, count, *args):
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda x: x.sum(axis=0), stack(k.py_func(i, *args) for i in range(count)))


def test_every_kind_of_sum(backend):
    @loopax.kernel
    def tally(i, x):
        few, many, narrow = np.zeros(3), np.zeros((5, 9), np.int32), np.zeros(3, np.uint8)
        few[x[i] % 3] += 0.5
        for j in range(x[i] % 4):
            many[j, x[i] % 9] -= x[j]
        narrow[i % 3] += 200
        narrow[x[i] % 3] += 100  # wraps within the item, but not between items
        stored, started, reread = np.zeros(40), np.ones(40), np.zeros(40)
        stored[x[i]] += 5
        stored[x[i - 1]] = 1
        started[x[i]] += 1
        reread[x[i]] += 1
        reread[x[i - 1]] += reread[x[i]]
        narrowed = np.zeros(2, np.int32)
        for _ in range(2):
            narrowed[i % 2] = np.int8(narrowed[i % 2]) + np.int8(100)
        return few, many, narrow, narrowed, stored, started, reread, x[i] > 7, np.int8(x[i]), 1, x

    x = rng.integers(0, 12, 301).astype(np.int32)
    same(loopax.grid(tally, 301, sum=True)(x), summed_in_python(tally, 301, x))


def test_each_lane_keeps_its_own_part_of_a_small_sum():
    total = loopax.grid(loopax.kernel(lambda i, x: x[i] * x[i]), 1000, sum=True)
    for platform in ("cpu", "cuda"):
        assert len(compiled(total, np.ones(1000), platform=platform).schedule.partials) == 1


def test_only_the_returned_array_counts(backend):
    @loopax.kernel
    def choose(i, x):
        a, b, dropped = np.zeros(20), np.zeros(20), np.zeros(20)
        a[x[i]] += 1
        b[x[i]] += 10
        dropped[x[i]] += 100
        if i % 3 == 0:
            return a, np.zeros(20)
        if i % 3 == 1:
            return b, dropped
        return a, a

    x = rng.integers(0, 20, 50)
    same(loopax.grid(choose, 50, sum=True)(x), summed_in_python(choose, 50, x))


def test_some_results_summed_under_a_map(backend, x64):
    @loopax.kernel
    def entry(i, j, m):
        rows = np.zeros(len(m))
        rows[i] += m[i, j]
        return {"stacked": m[i, j] * 2, "totals": (rows, int(m[i, j]) << 33)}

    f = jax.vmap(loopax.grid(entry, (3, 35), sum={"stacked": False, "totals": True}))
    for batch in (2, 40):
        m = rng.integers(0, 9, (batch, 3, 35))
        same(f(m.astype(float)), {"stacked": 2 * m, "totals": (m.sum(2), m.sum((1, 2)) << 33)})


def test_sums_repeat_bit_for_bit():
    @loopax.kernel
    def deposit(i, x):
        h = np.zeros(64)
        h[i * 7 % 64] += np.sin(x[i])
        return h, x[i]

    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.asarray(rng.normal(size=300_000), np.float32)
        first, *others = (jax.device_get(loopax.grid(deposit, len(x), sum=True)(x)) for _ in range(12))
    same(others, [first] * 11)
    same(first[0], np.bincount(np.arange(len(x)) * 7 % 64, np.sin(np.float64(x))), atol=1e-3)


def test_a_long_float32_count_does_not_stall():
    count = 2**26
    assert loopax.grid(loopax.kernel(lambda i: 1.0), count, sum=True)() == count


@loopax.kernel
def add_to(h, k, weight):
    h[k] += weight


def guarded(i, x):
    h = np.zeros(BINS)
    if 0 <= x[i] < BINS:
        h[x[i]] += 1
    return h


def returned_early(i, x):
    h = np.zeros(BINS)
    if x[i] < 3:
        return h
    h[x[i]] -= 2
    if x[i] > 6:
        return h
    h[0] += 1
    return h


def returned_from_a_loop(i, x):
    h = np.zeros(BINS)
    for k in range(x[i]):
        h[k] += 1
        if k == 4:
            return h
    return h


def through_a_helper_and_a_view(i, x):
    h = np.zeros((2, BINS // 2))
    add_to(h[i % 2], x[i], 3)
    h[1, x[i] : x[i] + 3] += x[:3]
    h[:, 0] -= 1
    return h


def with_effects_in_the_term(i, x):
    h = np.zeros(BINS, np.int32)
    h[x[i]] += 1 if x[i - 1] > 3 else x[x[i]]
    h[1] += sum(x[k] for k in range(i))
    return h


def of_64_bit_integers(i, x):
    h = np.zeros(BINS, np.int64)
    h[x[i]] += 1
    return h


@pytest.mark.parametrize(
    "f",
    [
        guarded,
        returned_early,
        returned_from_a_loop,
        through_a_helper_and_a_view,
        with_effects_in_the_term,
        of_64_bit_integers,
    ],
)
def test_an_accumulator_has_no_copy_for_each_item(f):
    k, x = loopax.kernel(f), rng.integers(0, 9, 20).astype(np.int32)
    total = loopax.grid(k, 20, sum=True)
    same(total(x), summed_in_python(k, 20, x))
    for platform in ("cpu", "cuda"):
        assert loopax.inspect(total, x, platform=platform)[0].scratch_bytes < BINS


def test_a_failure_leaves_the_sums_of_its_neighbours_alone(backend):
    @loopax.kernel(on_error="nan")
    def filled(i, x):
        row = np.zeros(40)
        for k in range(40):
            row[k] = x * k
        assert x > 0
        return row

    x = np.ones(64, np.float32)
    x[1] = -1
    same(jax.vmap(loopax.grid(filled, 3, sum=True))(x), np.where(x > 0, 3.0, np.nan)[:, None] * np.arange(40))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
def test_weighted_counts_are_as_accurate_as_numpys(dtype):
    def binned(bins, weights):
        return np.histogram(bins, 2, weights=weights)[0].real, np.bincount(bins, weights.real)[1]

    bins, weights = np.arange(500_000) % 2, np.full(500_000, 0.1, dtype)
    same(loopax.kernel(binned)(bins, weights), binned(bins, weights), 2e-3 if dtype == np.float16 else 1e-6)
