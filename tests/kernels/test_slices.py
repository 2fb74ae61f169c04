"""Slices and selections whose length is known only at run time, against plain Python."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import agrees, check_derivatives, fails, same

import loopax

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of empty slices

rng = np.random.default_rng(0)


def every(*ranges):
    return tuple(np.array(list(itertools.product(*ranges))).T)


def with_all_bounds(k, *shape):
    """Maps `k(x, a, b)` over bounds from before the first axis to past it."""
    a, b = every(*[range(-shape[0] - 2, shape[0] + 3)] * 2)
    agrees(k, rng.normal(size=(len(a), *shape)), a, b, rtol=1e-12, atol=1e-12)


def test_a_slice_takes_the_elements_that_python_takes(backend, x64):
    @loopax.kernel
    def digits(x, a, b, step):
        found = np.zeros(7, np.int64)
        slices = x[a:b:step], x[a::step], x[:b:step], x[a:b], x[a:b:-2], x[a:][:b][::-1], x[::step][1:-1]
        for k, part in enumerate(slices):
            for v in part:
                found[k] = 10 * found[k] + v
        return found, len(x[a:b:step])

    bounds = [*range(-7, 8), -(2**63), 2**32, 2**63 - 1]
    steps = [-(2**63), -3, -2, -1, 1, 2, 5, 2**32]
    agrees(digits, np.arange(1, 6), *every(bounds, bounds, steps), in_axes=(None, 0, 0, 0))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32])
def test_bounds_of_any_integer_dtype(dtype):
    k = loopax.kernel(lambda x, a, b: x[a:b].sum() + x[b:a:-1].sum() + x[a : 10**30].size)
    ends = [np.iinfo(dtype).min, 0, 100, np.iinfo(dtype).max]
    a, b = (x.astype(dtype) for x in every(ends, ends))
    agrees(k, np.arange(300, dtype=np.int32), a, b, in_axes=(None, 0, 0))


@loopax.kernel
def reductions(x, a, b):
    w = x[a:b]
    total = w.sum() + np.prod(w) + sum(w * w) + (w > 0).any() + np.count_nonzero(w < 0) + (x[0] in w)
    total += np.dot(w, np.exp(-abs(w))) + w @ w[::-1] + np.where(w > 0, w, 0.5).sum() + w.shape[0]
    if len(w) > 1:
        total += w.max() + min(w) + np.argmin(-w) + w.std(ddof=1) + np.var(2 * w) + np.linalg.norm(w - 1)
        total += w[-1] * w[1] + (w[1:] - w[:-1]).mean() + (w * w[:1]).sum() + w[np.array([1, -1])].sum()
    return total


@loopax.kernel
def writes(x, a, b):
    y, z = x.copy(), np.ones(len(x))
    z[a:b] = 0
    z[a:] -= 2 * x[a:]
    y[a:b] = y[a:b][::-1]
    y[a:b][1:] += y[a:b][:-1]
    y[:a] = np.sin(y[:a][::-1]) * y[0]
    w = z[:b]
    w *= y[:b]
    w[w > 0.5] = 0.25
    return y, z


@loopax.kernel
def double(y):
    y *= 2
    return 1.0


@loopax.kernel
def aliases(x, a, b):
    y = x.copy()
    view, value, kept, chosen = y[a:b], y[a:b] + 1, y[a:b].copy(), y[y > 0]
    y[:] = np.cos(y)
    total = ((y[a:b] + 1) * double(y)).sum() + np.dot(y[a:b] - 1, x[a:b] * double(y))
    total += (y[a:b] ** 2).dot(x[a:b] * double(y))
    y[int(double(y)) - 1 :][a:b] = y[a:b] + 1
    y[a:b], y[:] = y[a:b] * 2, y[::-1]
    for v in y[a:b] * 3:
        y += v / 10
    for v in view:
        y -= v / 10
    value[:1] = 7
    return y, total, view.sum(), value.sum(), kept.sum(), chosen.sum()


@loopax.kernel
def carried(x, a, b):
    y = x.copy()
    rest = y if b > 0 else y[:a]
    older, newer = x[a:b], x[a:b] * 2
    while len(rest):
        rest[0] += older.sum()
        older, newer = newer, np.tanh(newer + older)
        rest = rest[2:]
    return y, newer.sum()


@loopax.kernel
def blocks(m, a, b):
    u = m.copy()
    u[a:, b:] -= np.outer(u[a:, 0], u[0, b:]) / 4
    u[:a] += u[:a, :1] * m[0]
    u[a:, 1] = m[a:, :b] @ u[1, :b]
    rows = m[m[:, 0] > 0]
    return u, m[a:b].sum(axis=0), (m[a:, :b] * 2).sum(axis=1, keepdims=True).sum(), rows.T @ rows


# Small arrays are kept in another way than large ones.
@pytest.mark.parametrize(
    ("k", "size"), [(reductions, 5), (writes, 5), (aliases, 18), (carried, 5), (carried, 18)]
)
def test_vectors(k, size, x64):
    with backends.use("simd" if size == 5 else "scalar"):
        with_all_bounds(k, size)


def test_matrices(x64):
    with_all_bounds(blocks, 4, 3)


@pytest.mark.parametrize("k", [reductions, writes, carried])
def test_derivatives(k, x64):
    a, b = every([-9, -3, 0, 1, 6], [-1, 0, 3, 9])
    with backends.use("scalar"):
        check_derivatives(k, rng.normal(size=(len(a), 5)), a, b)


def test_cholesky(backend, x64):
    @loopax.kernel
    def cholesky(a):
        low = np.zeros_like(a)
        for j in range(len(a)):
            low[j, j] = math.sqrt(a[j, j] - np.sum(low[j, :j] * low[j, :j]))
            low[j + 1 :, j] = (a[j + 1 :, j] - low[j + 1 :, :j] @ low[j, :j]) / low[j, j]
        return low

    m = rng.normal(size=(3, 6, 6))
    a = m @ m.mT + np.eye(6)
    same(jax.vmap(cholesky)(a), np.linalg.cholesky(a), 1e-12)


def test_the_mean_of_nothing_is_nan(x64):
    k = loopax.kernel(lambda x, labels, g: (x[labels == g].mean(), x[g:2].mean(), x[g:2].std()))
    agrees(k, rng.normal(size=6), np.arange(6) % 3, np.arange(4), in_axes=(None, None, 0), rtol=1e-12)


@loopax.kernel
def misfit(x, n):
    y = x.copy()
    y[:n] = x[:3]
    return y


@pytest.mark.parametrize(
    ("f", "good", "bad", "message"),
    [
        (lambda x, n: (x[:n] + x[2:]).sum(), 1, 2, "ValueError: could not broadcast .* 2 to length 3"),
        (lambda x, n: (x[:n] + x[n:]).sum(), 4, 2, "ValueError: could not broadcast .* 3 to length 2"),
        (misfit.py_func, 3, 1, "ValueError: could not broadcast .* 3 to length 1"),
        (lambda x, n: x[:n] @ x[2:], 3, 1, "ValueError: .* differ: 1 and 3"),
        (lambda x, n: x[n:].max(), 4, 5, "ValueError: an empty array has no max"),
        (lambda x, n: x[:n][2], 3, 2, "IndexError: index 2 .* size 2"),
        (lambda x, n: x[:n][x > 2].sum(), 9, 4, "IndexError: a mask of length 5 .* size 4"),
        (lambda x, n: len(x[x[:n]]), 4, 5, "IndexError: index 5"),
        (lambda x, n: x[::n].sum(), -1, 0, "ValueError: slice step"),
        (
            lambda x, n: x[(k := int(x[0] > 99) + n) : k + 2].sum(),
            3,
            4,
            r"IndexError: slice 4:6 .* min\(\.\.\., 5\)",
        ),
    ],
)
def test_it_fails_at_run_time(f, good, bad, message):
    k, x = loopax.kernel(f), np.arange(1, 6, dtype=np.int32)
    with backends.use("scalar"):
        same(k(x, good), f(x, good))
        with fails(message):
            k(x, bad).block_until_ready()


def test_a_fixed_slice_whose_stop_wraps_fails():
    with backends.use("scalar"), fails("slice 254:1"):
        loopax.kernel(lambda x, i: x[i : i + 3].sum())(np.ones(300), np.uint8(254)).block_until_ready()


def test_an_expression_of_slices_takes_no_memory():
    @loopax.kernel
    def row(i, data, columns, starts, x):
        a, b = starts[i], starts[i + 1]
        return np.dot(data[a:b] - data[a:b].mean(), np.abs(x[columns[a:b]])) + (data[a:b] * 2).std()

    huge = 2**29  # a local of this size is refused
    shapes = [((huge,), np.float32), ((huge,), np.int32), ((9,), np.int32), ((huge,), np.float32)]
    slope = jax.grad(lambda *args: loopax.grid(row, 8, sum=True)(*args))
    assert jax.eval_shape(slope, *itertools.starmap(jax.ShapeDtypeStruct, shapes)).shape == (huge,)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: (1, x[x > n]),
        lambda x, n: jnp.fft.fft(x[:n] * 2)[0],
        lambda x, n: np.zeros(len(x[:n])),
    ],
)
def test_it_is_refused_where_a_shape_must_be_static(f):
    with pytest.raises(loopax.KernelError, match=f"(?s)static.*line {f.__code__.co_firstlineno},.*Fix: "):
        jax.eval_shape(loopax.kernel(f), np.ones(3), 1)
