"""Launches that are split into stages, on the CUDA plan and on a GPU where there is one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import built, gpu_free, warp_trace
from support.on_gpu import normal, on_the_cpu, points, summary
from support.oracles import same

import loopax
from loopax._src import ir
from loopax._src.base import settings

f32, i32 = np.dtype(np.float32), np.dtype(np.int32)
pytestmark = pytest.mark.usefixtures("cuda_plan")


@pytest.fixture(params=[1, pytest.param(64, marks=pytest.mark.slow)], autouse=True)
def team(request):
    """Launches are split as if there were no teams, which would take these small cases whole."""
    with settings.override(team=request.param, host=False):
        yield


def smooth(x):
    u = x.copy()
    for _ in range(5):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def test_a_time_loop_is_xlas_and_its_steps_are_parallel():
    x, k = normal(66, 50), loopax.kernel(smooth)
    assert set(points(k, x)) == {66 * 50, 64 * 48}
    assert "a loop of 5 steps" in summary(k, x) and "wait:" not in summary(k, x)
    np.testing.assert_allclose(k(x), smooth(x), atol=1e-6)


def test_small_maps_and_large_batches_stay_one_launch():
    k = loopax.kernel(smooth)
    assert points(k, normal(8, 8)) == [1]
    assert points(jax.vmap(k), jax.ShapeDtypeStruct((100_000, 66, 50), f32)) == [100_000]


def settle(x, limit):
    u, steps = x.copy(), 0
    while np.abs(u).max() > limit:
        if steps % 2:
            u *= np.float32(0.5)
        else:
            u -= u.mean()
        steps += 1
    return u, steps


def test_each_item_leaves_a_loop_and_takes_a_branch_by_itself():
    x, limits, k = normal(3, 3000) + 1, np.array([0.3, 100, 1], f32), jax.vmap(loopax.kernel(settle))
    assert 3 * 3000 in points(k, x, limits)
    for (u, steps), *found in zip(map(settle, x, limits), *k(x, limits), strict=True):
        np.testing.assert_allclose(found[0], u, atol=1e-5)
        assert found[1] == steps


def softmax(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True), x.sum(), x.argmax()


def test_reductions_use_threads_and_keep_their_bits():
    x, k = normal(40, 700), loopax.kernel(softmax)
    assert 40 * 700 in points(k, x)
    wanted = on_the_cpu(k, x)
    jax.tree.map(np.testing.assert_array_equal, k(x), wanted)
    np.testing.assert_allclose(wanted[0], softmax(x)[0], rtol=1e-5)


def test_a_gradient_is_split_and_sums_over_items():
    def loss(w, x):
        return (np.tanh(w * x)[1:] * x[:-1]).sum()

    def total(f):
        return jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum())

    w, x, ours = normal(4000), normal(2, 4000), total(loopax.kernel(loss))
    assert max(points(ours, w, x)) > 4000
    wanted = total(lambda w, x: (jnp.tanh(w * x)[1:] * x[:-1]).sum())(w, x)
    np.testing.assert_allclose(ours(w, x), wanted, atol=1e-5)


@pytest.mark.parametrize("dtype", [f32, np.dtype(np.uint32), np.dtype(np.int8)])
def test_colliding_updates_are_atomic(dtype):
    kinds = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}

    def build(b, at, x, n, *outputs):
        bins = [b.alloc(dtype, 300) for _ in kinds]
        for h in bins:
            b.repeat(300, lambda i, h=h: b.store(h, i, ir.Const(dtype, 1)))

        def update(i):
            for kind, h in zip(kinds, bins, strict=True):
                b.store(h, b.load(at, i), b.load(x, i), kind)

        b.map(b.load(n, 0), update)  # its count has no bound
        for output, h in zip(outputs, bins, strict=True):
            b.copy(output, h)

    rng = np.random.default_rng(0)
    at, x = rng.integers(0, 300, 200_000, i32), rng.choice([1] * 500 + [-1, 2], 200_000).astype(dtype)
    f, n = built.function(build, *[((300,), dtype)] * 4), np.array(150_000, i32)
    with settings.override(stages=1):
        assert (".cas" in loopax.inspect(f, at, x, n, platform="cuda")[0].assembly) == (dtype.itemsize == 4)
        for found, ufunc in zip(f(at, x, n), kinds.values(), strict=True):
            ufunc.at(wanted := np.ones(300, dtype), at[:n], x[:n])
            np.testing.assert_array_equal(found, wanted)


def chase(at, x):
    """It would never end, and would read far outside `x`, if it went on after a failure."""
    u, place = x.copy(), at.copy()
    while u.sum() < 1e5:
        place[:] = at[place]
        u += x[place]
    return u


def test_nothing_runs_after_a_failure():
    at, x = np.tile(np.arange(3000, dtype=i32)[::-1], (2, 1)), np.full(3000, 10, f32)
    at[1, 7] = 2**30
    lenient = jax.vmap(loopax.kernel(chase, on_error="nan"), (0, None))
    assert 2 * 3000 in points(lenient, at, x)
    np.testing.assert_array_equal(lenient(at, x), [chase(at[0], x), np.full(3000, np.nan)])
    with pytest.raises(Exception, match="IndexError"):
        loopax.kernel(chase)(at[1], x).block_until_ready()


def products(a, b, times):
    c = a[1:].T @ b
    if times > 0:
        c = c @ b
    return c


def test_large_products_go_to_xla_unless_they_decide_a_branch():
    a, b, times = normal(257, 256), normal(256, 256), np.array([0, 1], i32)
    k = jax.vmap(loopax.kernel(products), (None, None, 0))
    assert summary(k, a, b, times).count("XLA's matrix product") == 2
    np.testing.assert_allclose(k(a, b, times), [products(a, b, t) for t in times], rtol=1e-4, atol=1e-2)
    deciding = loopax.kernel(lambda b: b @ b > 0)
    assert "XLA's" not in summary(deciding, b) and 256 * 256 in points(deciding, b)


@pytest.mark.slow
def test_a_pullback_takes_no_residual_and_does_not_wait():
    def layers(w, x, xp=np):
        return xp.tanh(xp.tanh(x @ w) @ w)

    def slope(f):
        return lambda w, x: jax.vjp(f, w, x)[1](x)

    w, x, ours = normal(1024, 1024) / 8, normal(1024, 1024, seed=1), slope(loopax.kernel(layers))
    assert "XLA's matrix product" in summary(ours, w, x) and "wait:" not in summary(ours, w, x)
    text = jax.jit(ours).trace(w, x).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.case" not in text
    w, x = w[:40, :40], x[:200, :40]
    same(ours(w, x), slope(lambda w, x: layers(w, x, jnp))(w, x), 1e-4, 1e-4)


def batched(a, b):
    return a @ b, a[0] @ b


def test_a_batch_of_products_goes_to_xla():
    a, b, k = normal(2, 40, 64, 100), normal(40, 100, 64, seed=1), jax.vmap(loopax.kernel(batched), (0, None))
    assert summary(k, a, b).count("XLA's matrix product") == 2
    same(k(a, b), (a @ b, a[:, :1] @ b), 1e-4, 1e-4)


def ranks(x, keys):
    return np.sort(x), np.argsort(keys, kind="stable"), np.argsort(x[x > 0], kind="stable")[:100].sum()


def test_large_sorts_go_to_xla(x64):
    x, keys = np.round(normal(2, 3000), 1), np.random.default_rng(0).integers(-9, 9, (2, 500))
    x[:, :4], k = [np.nan, -0.0, np.inf, 0.0], jax.vmap(loopax.kernel(ranks))
    assert summary(k, x, keys).count("XLA's sort") == 3
    for item, found in enumerate(zip(*k(x, keys), strict=True)):
        jax.tree.map(np.testing.assert_array_equal, found, ranks(x[item], keys[item]))


@pytest.mark.slow
def test_sorts_by_several_keys_and_their_gradient():
    def middle(x, y):
        total = 0.0
        for k in range(2):
            total += (jax.lax.sort((y + k, x), num_keys=2)[1] * np.arange(len(x))).sum()
        return total

    x, y, slope = normal(2000), np.round(normal(2000, seed=1)), jax.grad(loopax.kernel(middle))
    assert "XLA's sort" in summary(slope, x, y)
    np.testing.assert_array_equal(slope(x, y), jax.grad(middle)(x, y))


def damp(x, n):
    u = x.copy()
    for _ in range(n):
        u *= np.float32(0.9)
    return u


def test_a_loop_of_unknown_length_waits_once_in_eight_steps():
    x, n, k = normal(3, 2000), np.array([0, 8, 19], i32), jax.vmap(loopax.kernel(damp))
    assert "wait: every 8 steps" in summary(k, x, n)
    np.testing.assert_allclose(k(x, n), list(map(damp, x, n)), rtol=1e-5)
    bounded = jax.vmap(loopax.kernel(lambda x, n: damp(x, min(n, 20))))
    assert "wait:" not in summary(bounded, x, n)
    np.testing.assert_array_equal(bounded(x, n), k(x, n))


def test_a_long_fixed_loop_with_a_check_seldom_waits():
    def follow(at, steps):
        place = at.copy()
        for _ in range(steps):
            place[:] = at[place]
        return place

    k, at = loopax.kernel(follow, static_argnames="steps"), np.arange(2000, dtype=i32)
    assert re.findall("wait: [^,]*", summary(k, at, 10_000)) == ["wait: once"]
    assert re.findall("wait: .*? ", summary(k, at, 10**9)) == ["wait: every ", "wait: once, "]
    at[5] = 2000
    with pytest.raises(Exception, match="IndexError"):
        k(at, 10**9).block_until_ready()


def along_rows(a, x, lengths):
    y, z = np.zeros(len(a), f32), np.zeros_like(a)
    for i in range(len(a)):
        total = a[i, 0]
        for j in range(min(max(lengths[i], 0), len(x)) - 1, -1, -1):
            total = total * np.float32(0.5) + a[i, j] * x[j]
            z[i, j] = total
        y[i] = total - a[i, 0]
    return y, z


def test_rows_that_threads_walk_pass_through_tiles():
    a, x, k = normal(70, 150), normal(150), loopax.kernel(along_rows)
    lengths = np.random.default_rng(0).integers(-20, 170, 70, i32)
    with settings.override(team=0, stages=1):
        assert "ld.shared" in loopax.inspect(k, a, x, lengths, platform="cuda")[0].assembly
        same(k(a, x, lengths), along_rows(a, x, lengths), 1e-5, 1e-5)


def test_a_warp_reads_a_matrix_in_four_sectors_where_each_thread_sums_a_row():
    def times(a, x):
        y = np.empty(len(a), f32)
        for i in range(len(a)):
            total = np.float32(0)
            for j in range(len(x)):
                total += a[i, j] * x[j]
            y[i] = total
        return y

    a, x, k = normal(2048, 256), normal(256), loopax.kernel(times)
    with settings.override(team=0):
        found, trace = warp_trace.run(k, a, x)
    np.testing.assert_array_equal(found, on_the_cpu(k, a, x))
    assert max(trace.sectors) == 4


def programs(mesh):
    k, sharding = loopax.kernel(settle), jax.NamedSharding(mesh, jax.P("x"))
    rows, limits = (jax.ShapeDtypeStruct(shape, f32, sharding=sharding) for shape in ((4, 3_000_000), (4,)))
    exported = jax.export.export(
        jax.jit(loopax.kernel(smooth)), platforms=["cuda"], disabled_checks=loopax.export_checks()
    )(normal(660, 500))
    return {"sharded": (jax.vmap(k), rows, limits), "exported": (exported.call, normal(660, 500))}


@pytest.mark.slow
@gpu_free.needs_gpu_compiler
def test_xla_compiles_stages_for_two_gpus_and_updates_in_place():
    compiled = gpu_free.compile_for_gpu(programs, gpus=2)
    assert len(compiled["sharded"].launches) > 2 and "all-gather" not in compiled["sharded"].hlo
    assert "kWhile" in compiled["exported"].thunks
    assert not re.search(r"f32\[(660,500|3\d{5})\]\S* copy\(", compiled["exported"].hlo)
