"""Which of the user's loops become maps, and that all of them keep Python's results."""

import math
import types
import warnings

import jax
import numpy as np
import pytest
from support import backends
from support.oracles import fails, same

import loopax
from loopax import prange
from loopax._src import frontend, ir, lower

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore:This prange loop")]

N = 48
X = np.random.default_rng(0).normal(size=N)
AT = np.random.default_rng(1).integers(0, 8, N).astype(np.int32)
ARGS = X, AT, np.int32(3)

each = range  # `spelled` puts `prange` in its place


def spelled(f, counting):
    return types.FunctionType(f.__code__, {**f.__globals__, "each": counting}, f.__name__)


def prepared(f, *args):
    traced = frontend.trace(
        loopax.kernel(f), f.__name__, None, list(map(jax.numpy.asarray, args)), {}, (), False
    )
    return lower.prepare(traced.program, ())


def wrongly_judged(f):
    """The loops that are maps but have no comment `# map`, or the reverse."""
    program = prepared(f, *ARGS)
    maps = {x for op in program.body.find(ir.Map) if op.origin for x in (op.origin, *op.origin.joined)}
    return [x.location.text for x in program.origins if (x in maps) != ("# map" in x.location.text)]


def check_value_and_gradient(f):
    rng = np.random.default_rng(2)
    want, direction = f(*ARGS), rng.normal(size=N)
    weights = [rng.normal(size=np.shape(y)) for y in want]

    def loss(f, x):
        results = f(x, *ARGS[1:])
        return sum((y * w).sum() for y, w in zip(results, weights, strict=True)), results

    with backends.use("simd"):
        gradient, got = jax.jit(jax.grad(lambda x: loss(loopax.kernel(f), x), has_aux=True))(X)
    same(got, want, 1e-12, 1e-12)
    high, low = (
        loss(lambda *args: list(map(np.asarray, f(*args))), X + h * direction)[0] for h in (1e-6, -1e-6)
    )
    same(gradient @ direction, (high - low) / 2e-6, 1e-6, 1e-6)


def through_memory(x, at, d):
    y, z, last, ring = np.zeros(N + 1), x.copy(), np.zeros(N), np.zeros(N)
    for i in each(N):
        y[i + 1] = y[i] + x[i]
    for i in each(d, N):  # map, if d is large enough
        z[i] += z[i - d]
    for i in each(N):
        last[at[i]] = x[i]
    for i in each(-N, N):
        ring[i] = x[i] * i
    m = np.outer(x[:20], x[20:40])
    for i in each(20):
        for j in each(20):  # map
            m[i, j] = m.T[i, j] * 2.0 + x[j]
    return y, z, last, ring, m


def not_private_and_not_reductions(x, at, d):
    held, y, z, scratch = 0.0, np.zeros(N), np.zeros(N), np.zeros(N)
    for i in each(N):
        if at[i] > 4:
            held = x[i]
        y[i] = held
    for i in each(N):
        for j in each(at[i]):  # map
            scratch[j] = x[i] + j
        z[i] = scratch[d]
    h, seen, kept, count = np.zeros(N), np.zeros(N), np.zeros(N), 0
    for i in each(N):
        h[at[i]] += x[i]
        seen[i] = h[d]
    for i in each(N):
        if x[i] > 0:
            kept[count] = x[i]
            count += 1
    best, where, value = -1, -1, 0.0
    for i in each(N):  # map
        if at[i] > best:
            best, where, value = at[i], i, x[i]
    return y, z, h, seen, kept, count, where, value


@pytest.mark.parametrize("counting", [range, prange])
@pytest.mark.parametrize("f", [through_memory, not_private_and_not_reductions])
def test_loops_that_must_stay_right(f, counting):
    assert not wrongly_judged(spelled(f, counting))
    check_value_and_gradient(spelled(f, counting))


def pivots(x, at, d):
    a = np.outer(x[:20], x[20:40]) + 9.0 * np.eye(20)
    for k in range(20):
        for i in range(k + 1, 20):  # map
            a[i, k] /= a[k, k]
            for j in range(k + 1, 20):  # map
                a[i, j] -= a[i, k] * a[k, j]
    for k in range(3):
        for i in range(20):  # map
            if i != k:
                a[i] -= 0.1 * a[i, k] * a[k]
    for i in range(20):  # a negative d would name a row too
        if i != d:
            a[i] += a[d]
    for i in range(20):  # map
        for j in range(i):  # map
            a[i, j] = a[j, i]
    b = np.zeros((20, 20))
    for i in range(20):  # map
        b[i:, i] = b[i, i:] = a[i, i:]
    return a, b


def strides_and_swaps(x, at, d):
    u, v, w = x.copy(), x.copy(), x.copy()
    for _ in range(d):
        for i in range(1, N - 1):  # map
            v[i] = u[i - 1] - u[i + 1]
        u, v = v, u
    for i in range(d + 2):  # map
        for j in range(d):  # map
            w[i * d + j] += x[j * (d + 2) + i]
    for i in range(0, N - 1, 2):  # map
        w[i] = w[i + 1]
    for i in range(N):  # map
        w[i - d] *= x[i]
    k = d
    for i in range(4):  # map
        for j in range(5):  # map
            u[k] += x[i] * x[j]
            k += 2
    return u, w


def scratch_arrays(x, at, d):
    out, c, table = np.zeros(N), np.empty(N), np.empty((20, 20))
    for i in range(N):  # map
        c[0] = x[i]
        for j in range(1, 20):
            c[j] = 0.5 * c[j - 1] + x[j]
        for j in range(19, -1, -1):
            out[i] = 0.5 * out[i] + c[j]
    for i in range(N):  # map
        table[0], table[:, 0] = x[:20], x[i]
        for j in range(1, 20):
            for k in range(1, 20):
                table[j, k] = 0.5 * (table[j - 1, k] + table[j, k - 1])
        out[i] += table[19, 19]
    return (out,)


def totals(x, at, d):
    total, product, costly, cheap, count, t = 0.0, 1.0, 0.0, 0.0, 0, 0.0
    for i in prange(N):  # map
        t = x[i] * x[i]
        product *= 1.0 + 0.1 * t
        for j in range(i):  # map
            if at[j] > 2:
                total -= t * x[j]
                count += 1
    for i in range(N):  # map
        costly += math.sin(x[i]) * math.exp(x[i])
    for i in range(N):
        cheap += x[i]
    return total, product, costly, cheap, count, t


def searches(x, at, d):
    least, row, column, most, last, some, every = np.inf, -1, -1, 0.0, -1, False, True
    for i in range(6):  # map
        for j in range(8):  # map
            if at[i] > 0 and x[8 * i + j] < least:
                least, row, column = x[8 * i + j], i, j
    for i in range(N):  # map
        most = max(most, abs(x[i]))
        every = every and x[i] < 2.0
        if at[i] == d:
            last, some = i, True
    return least, row, column, most, last, some, every


def scattered(x, at, d):
    counts, sums, lows, highs = np.zeros(N, int), np.zeros(N), np.zeros(N), np.zeros(N)
    for i in range(N):  # map
        counts[at[i]] += 1
        lows[at[i]] = min(lows[at[i]], x[i])
        if x[i] > highs[at[i]]:
            highs[at[i]] = x[i]
    for i in prange(N):  # map
        sums[at[i]] += x[i]
        sums[at[i] + 1] -= x[i] * x[i]
    for i in range(N):
        sums[at[i]] += x[i]
    return counts, sums, lows, highs


@pytest.mark.parametrize("f", [pivots, strides_and_swaps, scratch_arrays, totals, searches, scattered])
def test_independent_loops_become_maps(f):
    assert not wrongly_judged(f)
    check_value_and_gradient(f)


def test_a_comparison_never_picks_nan_and_the_first_of_a_tie_gets_the_derivative():
    @loopax.kernel
    def lowest(x, start):
        best, where, bins = start, -1, np.full(N, 5.0)
        for i in range(N):
            if x[i] < best:
                best, where = x[i], i
            bins[i // 24] = min(bins[i // 24], x[i])
        return best + bins[0], where

    x = np.ones(N)
    x[[0, 7, 20, 30]] = np.nan, -1.0, -1.0, np.nan
    with backends.use("simd"):
        for start in (np.inf, -1.0, np.nan):
            same(lowest(x, start), lowest.py_func(x, start))
        same(jax.grad(lambda x: lowest(x, np.inf)[0])(x), 2.0 * (np.arange(N) == 7))


def test_a_test_before_the_loop_settles_its_checks():
    def shifted(x, start, stop):
        y = np.zeros(N)
        for i in range(start, stop):
            y[i] = x[i + 1]
        return y

    (versions,) = (op for op in prepared(shifted, X, 1, 9).body.ops if isinstance(op, ir.If))
    assert versions.then.has(ir.Map) and not versions.then.has(ir.Check)
    assert versions.other.has(ir.Check) and not versions.other.has(ir.If)
    k = loopax.kernel(shifted)
    with backends.use("simd"):
        for bounds in ((0, N - 1), (-5, 9), (-N, N - 1), (9, 2), (2**62, -(2**62))):
            same(k(X, *bounds), shifted(X, *bounds))
        with fails(f"index {N} is out of bounds"):
            jax.block_until_ready(k(X, 3, 200))


def test_an_index_that_wraps_around_meets_itself():
    def wrapping(x, at, d):
        y = np.zeros(300)
        for i in range(300):
            y[np.uint8(i)] = i
        for i in range(4):
            y[np.int32(i) * np.int32(2**30) * np.int32(2) & 7] = i
        return y

    assert not wrongly_judged(wrapping)


def test_a_serial_prange_warns_once_with_both_accesses():
    @loopax.kernel
    def running(x):
        y = x.copy()
        for _ in range(2):
            for i in prange(1, N):
                y[i] = y[i - 1] + x[i]
        return y

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        running(X), running(X)
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, running.py_func.__code__.co_firstlineno + 4)
    assert "`y[i]`" in str(warning.message) and "`y[i - 1]`" in str(warning.message)


def test_inspect_has_a_line_for_each_loop():
    @loopax.kernel
    def smooth(x):
        u, new, held, small = x.copy(), x.copy(), 0.0, np.zeros(3)
        for _ in range(5):
            for i in range(1, len(x) - 1):
                new[i] = math.exp(u[i - 1] + u[i + 1])
            u, new = new, u
        for i in range(len(x)):
            if x[i] > 0:
                held = x[i]
            u[i] += held
        for k in range(3):
            small[k] = u[k]
        return u, small

    report = loopax.inspect(smooth, np.ones(100_000))
    steps, points, holding, short = report[0].loops
    assert points.threads and points.lanes > 1 and not points.reason
    assert not steps.threads and steps.lanes == 1 and "changes which arrays" in steps.reason
    assert "`held` passes" in holding.reason and "unrolled" in short.reason
    assert f"line {points.line}, `for i in range(1, len(x) - 1)`: threads and" in repr(report)
    mapped = loopax.inspect(jax.vmap(smooth), np.ones((4096, 24)))[0].loops[1]
    assert not mapped.threads and "independent" in mapped.reason
