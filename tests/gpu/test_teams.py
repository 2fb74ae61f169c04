"""Items that a warp or a block shares. On the translator, a missing barrier fails the launch as a race."""

import itertools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends, nests
from support.on_gpu import ORDERS, normal, on_the_cpu, summary, teams
from support.oracles import load, same

import loopax
from loopax._src.codegen import barriers

f32 = np.float32
COUNT, SEED = int(os.environ.get("LOOPAX_PROGRAMS", 48)), int(os.environ.get("LOOPAX_SEED", 0))
WAYS = list(itertools.product((32, 64), [*ORDERS, *({"gpu"} & set(backends.NAMES))]))


def ways(quick):
    """Each size of team in each order. Of those on the CPU, all but one are slow."""
    cases = [pytest.param(*x, marks=[] if x == quick or "gpu" in x else pytest.mark.slow) for x in WAYS]
    return pytest.mark.parametrize(("size", "order"), cases)


def reductions(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True), x.sum(), x.argmax(), (x > 2).any(), x.astype(np.int8).min()


@ways((64, "shuffled"))
def test_reductions_have_the_cpus_bits(size, order):
    x, k = normal(3, 17, 70), jax.vmap(loopax.kernel(reductions))
    with teams(size, order):
        assert f"in teams of {size}" in summary(k, x)
        found = k(x)
    jax.tree.map(np.testing.assert_array_equal, found, on_the_cpu(k, x))
    same([y[1] for y in found], list(reductions(x[1])), 1e-5, 1e-4)


def eliminate(a, n):
    """Its items differ in length, leave early, and have serial code between their maps."""
    a, swaps = a.copy(), 0
    for k in range(n):
        best = k + np.abs(a[k:n, k]).argmax()
        if abs(a[best, k]) < 1e-3:
            return a, -1
        if best != k:
            row = a[k].copy()
            a[k], a[best], swaps = a[best], row, swaps + 1
        a[k, k] = 1 / a[k, k]
        for i in range(k + 1, n):
            a[i, k + 1 :] -= a[i, k] * a[k, k] * a[k, k + 1 :]
    return a, swaps


@ways((32, "reverse"))
def test_ragged_items_and_early_exits_leave_no_barrier_waiting(size, order):
    a, n = normal(5, 18, 18), np.array([18, 0, 7, 18, 1], np.int32)
    a[3, :, 5] = 0
    with teams(size, order):
        found = jax.vmap(loopax.kernel(eliminate))(a, n)
    for k, wanted in enumerate(map(eliminate, a, n)):
        same([y[k] for y in found], list(wanted), 1e-3, 1e-3)
    assert found[1][3] == -1


def lookups(table, at, start):
    """It may fail in a thread's map, in a warp's map, or in the scalar code between."""
    first = table[at[0]]
    y = np.empty(len(at), f32)
    for i in range(len(at)):
        y[i] = table[at[i]].sum() * first[i]
    assert y[start] != 0
    return y / y.sum()


@ways((64, "forward"))
def test_a_failed_check_leaves_no_barrier_waiting(size, order):
    table, start = normal(50), np.array([0, 0, 0, 99, 1], np.int32)
    at = np.random.default_rng(0).integers(0, 50, (5, 20, 40), np.int32)
    at[1, 0, 39] = at[2, 13, 5] = 2**30
    with teams(size, order):
        found = jax.vmap(loopax.kernel(lookups, on_error="nan"), (None, 0, 0))(table, at, start)
    assert np.isnan(found[1:4]).all()
    for k in (0, 4):
        np.testing.assert_allclose(found[k], lookups(table, at[k], start[k]), rtol=1e-3)


@ways((32, "forward"))
def test_a_failed_check_raises(size, order):
    k, at = jax.vmap(loopax.kernel(lambda x, at: x[at] / x[at].sum()), (None, 0)), np.ones((6, 40), np.int32)
    at[1::2, 33] = 2
    with teams(size, order):
        np.testing.assert_allclose(k(normal(3), at).sum(1), 1, rtol=1e-5)
        with pytest.raises(Exception, match="IndexError"):
            k(normal(2), at).block_until_ready()


def steps(w, x, xp=np):
    for _ in range(3):
        x = xp.tanh(x @ w.T)
    return (x[1:] * x[:-1]).sum()


@ways((64, "reverse"))
def test_a_time_loop_around_products_and_its_gradient(size, order):
    def total(f):
        return jax.jit(jax.value_and_grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum(), (0, 1)))

    w, x = normal(17, 17) / 4, normal(2, 18, 17, seed=1)
    with teams(size, order):
        found = total(loopax.kernel(steps))(w, x)
    same(found, total(lambda w, x: steps(w, x, jnp))(w, x), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(33, 20, 35), pytest.param(20, 300, 66, marks=pytest.mark.slow)]
)
def test_products_have_the_cpus_bits(rows, depth, columns):
    a, b, k = normal(rows, depth), normal(columns, depth, seed=1), loopax.kernel(lambda a, b: a @ b.T)
    with teams(32, "shuffled"):
        found = k(a, b)
    np.testing.assert_array_equal(found, on_the_cpu(k, a, b))
    np.testing.assert_allclose(found, a @ b.T, atol=1e-4)


def bins(at, w):
    counts, largest = np.zeros(40, np.int32), np.zeros(40, f32)
    for i in loopax.prange(len(at)):
        counts[at[i]] += 1
        largest[at[i]] = max(largest[at[i]], w[i])
    return counts[::-1] * largest


@ways((64, "shuffled"))
def test_colliding_updates_of_a_local_are_atomic(size, order):
    at, w = np.random.default_rng(0).integers(0, 40, 300, np.int32), normal(300)
    with teams(size, order):
        np.testing.assert_allclose(loopax.kernel(bins)(at, w), bins(at, w), rtol=1e-6)


def mirrored(x):
    y = x.copy()
    for _ in range(3):
        y = y[::-1] * f32(0.5) + y
    return y


@pytest.mark.parametrize("n", [100, 20_000], ids=["shared", "scratch"])
def test_locals_lie_in_shared_memory_if_they_fit(n):
    x, k = normal(5, n), jax.vmap(loopax.kernel(mirrored))
    with teams(32, "shuffled"):
        (launch,) = loopax.inspect(k, x, platform="cuda")
        np.testing.assert_allclose(k(x), list(map(mirrored, x)), atol=1e-5)
    assert ("ld.shared" in launch.assembly, launch.scratch_bytes == 0) == (n == 100, n == 100)


def test_a_team_takes_item_after_item_in_the_same_memory():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 100"), f32)
    with teams(32, "reverse"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("loopax._src.codegen.ptx._MOST_BLOCKS", 2)
        f = jax.jit(jax.vmap(loopax.kernel(mirrored)))
        exported = jax.export.export(f, disabled_checks=loopax.export_checks())(rows)
    x = normal(21, 100)
    np.testing.assert_allclose(exported.call(x), list(map(mirrored, x)), atol=1e-5)


@pytest.mark.parametrize("size", [32, 64])
def test_a_missing_barrier_is_found(size, monkeypatch):
    monkeypatch.setattr(barriers._Touched, "conflicts", lambda self, later: False)
    with teams(size, "forward"), pytest.raises(Exception, match="races with another thread"):
        loopax.kernel(lambda x: mirrored(x) + size)(normal(100)).block_until_ready()


def test_a_column_of_a_local_lies_in_many_banks():
    def columns(a):
        a = a * a
        for k in range(1, 64):
            a[:, k] += a[:, k - 1] * a[0, 0]
        return a

    with teams(64, "forward"):
        (launch,) = loopax.inspect(k := loopax.kernel(columns), a := normal(64, 64) / 4, platform="cuda")
        np.testing.assert_allclose(k(a), columns(a), rtol=1e-5)
    assert f"[{4 * 64 * 65}]" in "".join(re.findall(r"\.shared .*", launch.assembly))


@pytest.mark.filterwarnings("ignore:This prange loop")
@pytest.mark.parametrize("k", [pytest.param(k, marks=[pytest.mark.slow] * (k >= 3)) for k in range(COUNT)])
def test_random_nests(tmp_path, x64, k):
    text, rng = nests.source("nest", f"teams {SEED} {k}"), np.random.default_rng([SEED, k])
    f = load(tmp_path / f"team_nest{k}.py", f"{nests.HEADER}\n{text}".encode()).nest
    batch, wanted = [nests.arguments(rng) for _ in range(4)], []
    for args in batch:
        try:
            wanted.append([np.asarray(y, float) for y in f(*args)])
        except IndexError:
            wanted.append(None)
    print(text)
    with teams(*WAYS[k % len(WAYS)]):
        try:
            found = jax.vmap(loopax.kernel(f, on_error="nan"))(*map(np.stack, zip(*batch, strict=True)))
        except loopax.KernelError as error:
            assert "always raises IndexError" in str(error)
            return
    for item, values in enumerate(wanted):
        if values is None:
            assert np.isnan(found[0][item]).all()
        else:
            scale = max(1, *(np.abs(y).max() for y in values))
            same([np.asarray(y[item], float) for y in found], values, 1e-11, 1e-11 * scale)
