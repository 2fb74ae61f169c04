"""Searches, packing, scans, ragged rows and sweeps get lanes and threads, and keep Python's bits."""

import math

import jax
import numpy as np
import pytest
from support import backends
from support.compiled import compiled
from support.oracles import fails, same

import loopax
from loopax._src import ir

RNG = np.random.default_rng(0)
X = RNG.integers(-64, 64, 70_001).astype(np.float32) / 8


def maps(f, *args):
    """Those of the program that `f` compiles to, once it has given plain Python's very bits."""
    k = loopax.kernel(f)
    same(k(*args), f(*args), 0, 0)
    return list(compiled(k, *args, lanes=None).schedule.program.body.find(ir.Map))


def skips(found):
    return any(op.kinds == ("bits",) for op in found)


def has_threads(found, line_of):
    """Whether threads share a loop of this function."""
    first = line_of.__code__.co_firstlineno
    return any(op.spreading.threads and op.origin and op.origin.location.line > first for op in found)


def find(x, low, n):
    for i in range(n):
        if x[i] > low and x[i - 1] < 0:
            return i
    return -1


def test_the_first_hit_of_a_search_on_lanes_wins():
    x = np.full(200, -1, np.float32)
    assert skips(maps(find, x, np.float32(0), np.int32(200)))
    k = loopax.kernel(find)
    for first in (0, 1, 15, 16, 63, 64, 65, 190, 199):
        y = x.copy()
        y[first::3] = 1
        for n in (0, first, first + 1, 200):
            assert k(y, 0.0, n) == find(y, 0.0, n)


def test_a_search_fails_only_where_python_gets_to():
    x, k = np.full(100, -1, np.float32), loopax.kernel(find)
    with fails("index 100 is out of bounds"):
        k(x, 0.0, 500)
    x[98] = 1
    assert k(x, 0.0, 500) == 98


def test_a_search_leaves_its_variables_as_python_does():
    def last_seen(x, low):
        for i in range(len(x)):
            seen = 2 * x[i]
            if seen > low:
                break
        return i, seen

    for low in (15, 99):
        assert skips(maps(last_seen, X[:333], np.float32(low)))


def test_a_sum_under_a_test_of_the_data_keeps_its_order():
    def total(x):
        s, hits = np.float32(0), []
        for i in range(len(x)):
            if x[i] > 3:
                s += x[i]
                hits.append(i)
        return s, hits[len(hits) // 2]

    assert skips(maps(total, RNG.normal(0, 4, 999).astype(np.float32)))


def test_a_test_that_the_loop_changes_is_not_asked_ahead():
    def clear(x):
        x, count = x.copy(), 0
        for i in range(len(x) - 1):
            if x[i] > 0:
                x[i + 1], count = -x[i + 1], count + 1
        return x, count

    assert not skips(maps(clear, X[:999]))


def pack(x):
    out, count = np.zeros((len(x), 2), np.float32), 0
    for i in range(len(x)):
        if x[i] > 1:
            out[count] = i, x[i]
            count += 1
    return out, count


def ranks(x, n):
    out, count = np.zeros(len(x), np.int32), 0
    for i in range(n):
        count += int(x[i] > 0) - int(x[i] < -2)
        out[i] = count
    return out


def test_packing_runs_on_lanes_and_threads():
    found = maps(pack, X)
    assert skips(found) and has_threads(found, pack)


def test_a_running_count_runs_on_threads():
    x = np.tile(X, 4)
    assert has_threads(maps(ranks, x, np.int32(len(x) - 5)), ranks)
    with fails(f"index {len(x)} is out of bounds"):
        loopax.kernel(ranks)(x, np.int32(len(x) + 1)).block_until_ready()


@pytest.mark.parametrize("shape", [(70_000,), (700, 100)])
def test_a_mask_packs_on_lanes_and_threads(shape):
    def chosen(x):
        y = x[x > 2]
        return y[::97].sum(), y[-1], len(y)

    found = maps(chosen, X[:70_000].reshape(shape))
    assert skips(found) and any(op.spreading.threads and skips(op.body.find(ir.Map)) for op in found)


def test_a_mask_is_written_through_by_a_map():
    def root(x):
        y = x.copy()
        y[x > 2] = np.sqrt(y[x > 2]) + y[::-1][x > 2]
        return y

    assert any(op.kind == "sqrt" for found in maps(root, X) for op in found.body.find(ir.Apply))


@pytest.mark.parametrize("n", [32_256, 40_001])
def test_long_running_totals(n):
    def totals(x, n):
        return np.cumsum(x), np.cumsum(x[:n] > 0)[-1], np.cumsum(x[::-1].astype(np.float16))[:9]

    found = maps(totals, X[:n], np.int32(n - 1500))
    assert any(op.spreading.lanes > 1 and op.body.has(ir.Loop) for op in found)
    for f in (jax.lax.cummax, jax.lax.cumsum):
        same(loopax.kernel(lambda x, f=f: f(x, reverse=True))(X[:n]), f(X[:n], reverse=True))


def test_a_long_running_sum_never_falls_and_has_its_gradient():
    x = (RNG.random(50_000) ** 40).astype(np.float32)
    k = loopax.kernel(lambda x: np.cumsum(x))
    assert (np.diff(k(x)) >= 0).all()
    same(jax.grad(lambda x: k(x) @ X[:50_000])(x), np.cumsum(X[:50_000][::-1])[::-1])


def scale_rows(x, starts):
    y = x.copy()
    for i in range(len(starts) - 1):
        top = np.float32(0)
        for k in range(starts[i], starts[i + 1]):
            top = max(top, y[k])
            y[k] -= top
    return y


def test_ragged_rows_are_shared_after_one_test():
    starts = np.sort(RNG.integers(0, len(X), 9000)).astype(np.int32)
    assert has_threads(maps(scale_rows, X, starts), scale_rows)
    k = loopax.kernel(scale_rows)
    for position, start in ((4000, 5), (0, -3)):  # rows that overlap, or that wrap round
        other = starts.copy()
        other[position] = start
        same(k(X, other), scale_rows(X, other))
    starts[-1] = len(X) + 1
    with fails("IndexError"):
        jax.block_until_ready(k(X, starts))


def warp(x, y):
    cost = np.full((len(x) + 1, len(y) + 1), np.inf, np.float32)
    cost[0, 0] = 0
    for i in range(1, len(x) + 1):
        for j in range(1, len(y) + 1):
            cost[i, j] = abs(x[i - 1] - y[j - 1]) + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost


def align(x, y, n):
    score, best, where = np.zeros((len(x) + 1, len(y) + 1), np.int32), 0, 0
    for i in range(1, n):
        score[i, 0] = i % 3
        for j in range(1, len(y) + 1):
            match = score[i - 1, j - 1] + (2 if x[i - 1] * y[j - 1] > 9 else -1)
            score[i, j] = max(0, match, score[i - 1, j] - 1, score[i, j - 1] - 1)
            if score[i, j] > best:
                best, where = score[i, j], 1000 * i + j
    return best, where


def relax(u):
    u = u.copy()
    for i in range(len(u) - 2, 0, -1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = (u[i - 1, j - 1] + u[i + 1, j + 1] + u[i, j - 1] + u[i - 1, j + 1]) / 4
    return u


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (warp, (X[:131], X[200:777])),
        (align, (X[:131], X[200:777], np.int32(125))),
        (relax, (RNG.normal(size=(101, 601)).astype(np.float32),)),
    ],
)
def test_a_sweep_runs_along_its_diagonals(f, args):
    assert has_threads(maps(f, *args), f)


def test_a_costly_sweep_gets_lanes():
    def soft(x):
        r = np.zeros((100, 300), np.float32)
        for i in range(1, 100):
            for j in range(1, 300):
                r[i, j] = x[i + j] + math.log(math.exp(-r[i - 1, j]) + math.exp(-r[i, j - 1]) + 9) / 2
        return r

    k = loopax.kernel(soft)
    with backends.use("scalar"):
        expected = k(X)
    same(k(X), expected, 0, 0)
    same(expected, soft(X), 1e-4, 1e-4)
    assert compiled(k, X, lanes=None).report.loops[1].lanes > 1


def test_a_row_that_runs_into_the_next_is_not_skewed():
    def flat(x, n):
        y = x.copy()
        for i in range(1, 200):
            for j in range(n):
                y[100 * i + j] = (y[100 * i + j - 1] + y[100 * i + j - 100] + x[j]) / 2
        return y

    k = loopax.kernel(flat)
    for n in (99, 100, 101, 150):
        same(k(X[:21_000], n), flat(X[:21_000], n), 0, 0)


def test_a_few_turns_stay_off_the_lanes():
    def nearest(x, first, count):
        best = np.float32(np.inf)
        for q in range(len(first)):
            for p in range(first[q], first[q] + 3):
                best = min(best, abs(x[p] - best))
            best += np.exp(x[first[q] : first[q] + count[q]]).max()
        return best

    first, count = RNG.integers(1, 40, (2, 50)).astype(np.int32)
    k = loopax.kernel(nearest)
    same(k(X, first, count), nearest(X, first, count), 1e-5)
    body = compiled(k, X, first, count, lanes=None).schedule.program.body
    assert not any(op.most == 3 for op in body.find(ir.Repeat))
    assert any(
        op.other.has(ir.Map) and op.then.has(ir.Loop) and not op.then.has(ir.Map) for op in body.find(ir.If)
    )
