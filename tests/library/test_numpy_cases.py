"""Where the library once differed from NumPy, at sizes and values that the tables do not reach."""

import itertools

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
import scipy.special
from support.oracles import fails, same

import loopax
from loopax._src.frontend.library import routed


def agree(f, *args, rtol=0.0):
    same(jax.tree.leaves(loopax.kernel(f)(*args)), jax.tree.leaves(f(*args)), rtol)


TIES = {
    "columns": ((20, 20), lambda m, n: m[:, 1:].max()),
    "pairs": ((20, 3), lambda m, n: m[:, 1:].max()),
    "two rows": ((2, 30), lambda m, n: -(-m[:, 1:]).min()),
    "transposed": ((20, 20), lambda m, n: jnp.exp(m.T[1:]).max()),
    "three axes": ((6, 24), lambda m, n: m.reshape(6, 6, 4)[:, :5, 1:].max()),
    "two of three": ((24, 24), lambda m, n: m.reshape(4, 6, 24)[:, :5, 1:].max((1, 2)).sum()),
    "run-time": ((20, 20), lambda m, n: m[:n, 1:n].max()),
    "short run-time": ((3, 3), lambda m, n: m[:n, 1:n].max()),
    "small factors": ((2, 30), lambda m, n: (m[:, 1:] * (m[:, :1] + 1)).max()),
    "a pair of factors": ((20, 3), lambda m, n: (m[:, 1:] * (m[5, 1:] + 1)).max()),
    "one after another": ((20, 20), lambda m, n: m[:, 1:].max(1).max()),
}


@pytest.mark.parametrize("name", TIES)
def test_a_tie_over_several_axes_is_shared_evenly(name):
    shape, f = TIES[name]
    m = jnp.zeros(shape).at[0, 1].set(1).at[0, 2].set(1).at[1, 1].set(1)
    same(jax.jit(jax.grad(loopax.kernel(f)))(m, 5), jax.grad(f)(m, 5), 1e-6)


def test_many_halves_are_counted_exactly():
    h = np.tile(np.float16([0.25, 0.5]), 35_000)

    @loopax.kernel
    def k(h):
        means = np.nanmean(h), np.average(h, weights=h > 0), np.median(h), np.nanquantile(h, 0.75)
        return means, (np.nanvar(h), h[h > 0].var(), np.cov(h), np.linalg.norm(h * 4) / 2**8)

    means, spreads = k(h)
    assert means == (0.375, 0.375, 0.375, 0.5) and {x.dtype for x in means} == {np.dtype(np.float16)}
    np.testing.assert_allclose(spreads, [1 / 64, 1 / 64, 1 / 64, 175_000**0.5 / 2**8], rtol=2e-3)


@pytest.mark.parametrize("x64", [False, True])
def test_statistics_of_large_integers(x64):
    def f(t):
        spreads = (
            np.std(t),
            np.nanvar(t),
            np.cov(t),
            np.corrcoef(t, t % 7),
            np.interp(t[3], t[::2], t[::2] % 9),
        )
        return np.histogram(t, 4)[0], np.digitize(t, [1.7e9 + 1.5, 1.7e9 + 50.5]), spreads

    t = np.int32(1_700_000_000 + np.arange(100))
    with jax.enable_x64(x64):
        agree(f, t, rtol=1e-6)
        assert loopax.kernel(lambda t: np.median(t))(t).dtype == (np.float64 if x64 else np.float32)
        if x64:
            agree(lambda t: (np.median(t), np.mean(t), np.average(t, weights=t % 3), np.percentile(t, 30)), t)


def test_integers_are_summed_in_64_bits():
    image = np.full((5000, 5000), 200, np.uint8)
    assert loopax.kernel(lambda x: x.sum() / x.size)(image) == 200
    large = np.int32([[2_000_000_000] * 3, [7] * 3])
    agree(
        lambda x: (x.sum(1) // 4, np.cumsum(x) // 4, np.trace(x[[0, 0]]) // 4, np.prod(x[:, 0]) // 8), large
    )
    with fails("OverflowError"):
        loopax.kernel(lambda x: x.sum(1))(large).block_until_ready()


def test_edges_and_positions_are_numpys():
    tenths, ranks = np.float32(np.arange(11) / 10), np.arange(101, dtype=np.float32)
    agree(lambda x: (np.histogram(x, 10, (0, 1))[0], np.histogram(x, 10)[0]), tenths)
    agree(
        lambda x: (x == np.linspace(0, 1, 11).astype(x.dtype), x == np.arange(0, 1.05, 0.1).astype(x.dtype)),
        tenths,
    )
    agree(lambda x: np.quantile(x, [0.53, 0.59, 0.29], method="lower"), ranks)
    agree(lambda x, q: np.quantile(x, q, method="higher"), ranks, ranks / 100)
    agree(lambda x, q: np.percentile(x, q, method="higher"), ranks[:11], 10.0)


def test_mixed_signs_compare_by_value():
    def f(table, v):
        joined = np.union1d(table, v)
        return np.searchsorted(table, v), np.digitize(v, table), np.isin(v, table), len(joined), joined[0]

    agree(f, np.uint32([1, 5, 3_000_000_000]), np.int32([7, -1, 3_000_000_000 - 2**32]))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.complex64])
def test_long_rows_of_run_time_length_are_sorted_and_searched(dtype):
    @loopax.kernel
    def k(x, n):
        order, places = np.zeros(len(x), int), np.searchsorted(np.sort(x[:n]), x, "right")
        order[:n] = np.argsort(x[:n], stable=True)
        return order, places

    x = np.random.default_rng(0).integers(-40, 40, (2, 400))
    x = (x[0] + 1j * x[1] if dtype == np.complex64 else x[0]).astype(dtype)
    x[::50] = 0 if dtype == np.int8 else np.nan
    for n in (0, 96, 97, 400):
        same(k(x, np.int32(n)), k.py_func(x, n))


@pytest.mark.parametrize(
    "f",
    [
        lambda n: np.zeros(n).sum(),
        lambda n: np.zeros(True).sum() + n,
        lambda n: np.ones((2, True)).sum() + n,
        lambda n: np.eye(True).sum() + n,
        lambda n: np.broadcast_to(n, True).sum(),
        lambda n: np.ones((2, 2)).sum(True) + n,
    ],
)
def test_a_bool_is_no_length_and_no_axis(f):
    with pytest.raises(TypeError):
        f(True)
    with pytest.raises(loopax.KernelError, match="Fix: "):
        loopax.kernel(f)(True)


def test_a_bool_is_a_count():
    def f(x, n):
        rolled = np.roll(x, n) + np.linspace(1, 2, n).sum() + np.arange(n, 3).sum()
        return rolled, np.repeat(x, n).sum(), np.tile(x, n).sum(), np.eye(3, k=n), np.trace(np.outer(x, x), n)

    agree(f, np.float32([1, 2, 4]), True)


def test_functions_of_literals_give_locals_of_fixed_shape():
    def f(x):
        a, b = np.tile([1.0, 2.0], 20), np.unique([3, 1, 3])
        a[b] = x
        return a, np.zeros(np.diff([1, 3])[0])

    agree(f, 5.0)


def test_a_keyword_that_only_numpy_has_is_named():
    for f in (
        lambda x: np.sort(x, order="a"),
        lambda x: x.astype(int, order="C"),
        lambda x: np.cov(x, fweights=x),
    ):
        with pytest.raises(loopax.KernelError, match=r"NumPy's `\w+` takes `(order|fweights)=`, but"):
            loopax.kernel(f)(np.ones(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in routed._SPECIAL.split() if hasattr(jax.scipy.special, name)]
)
def test_each_special_function_has_scipys_values(name, x64):
    f = getattr(scipy.special, name)
    count = getattr(f, "nin", 1 + (name == "comb"))
    args = np.array(list(itertools.product([0.3, 0.9, 1.0, 4.5], repeat=count))).T
    np.testing.assert_allclose(loopax.kernel(lambda *args: f(*args))(*args), f(*args), rtol=1e-7, atol=1e-12)


def test_scipys_special_functions_of_arrays(x64):
    s = scipy.special

    def f(m):
        totals = s.logsumexp(m), s.logsumexp(m, axis=1, keepdims=True), s.logsumexp(m, b=m)
        return (
            *totals,
            s.softmax(m),
            s.log_softmax(m, 0),
            s.beta(m, 2.0),
            np.ones(s.comb(4, 2, exact=True)),
            s.psi(m),
        )

    agree(f, np.linspace(0.2, 3, 6).reshape(2, 3), rtol=1e-9)


def test_scipys_special_functions(x64):
    s = scipy.special

    def f(x, n):
        x, y = x[:n], x[:n] + 1
        anywhere = (
            s.erf(x),
            s.erfc(x),
            s.expit(x),
            s.ndtr(x),
            s.log_ndtr(x),
            s.i0(x),
            s.i0e(x),
            s.i1(x),
            s.i1e(x),
        )
        gammas = s.gamma(x), s.gammaln(x), s.digamma(x), s.gammainc(y, x), s.gammaincc(y, x), s.betaln(x, y)
        shares = s.erfinv(x), s.logit(x), s.ndtri(x), s.betainc(y, 2, x), s.entr(x), s.rel_entr(x, y)
        return np.array([r[-1] for r in (*anywhere, *gammas, *shares, s.xlogy(x, y), s.xlog1py(x, y))])

    x = np.array([0.3, 0.9, 0.0, 1.0, 2.5, -0.5, -2.0, np.inf, np.nan])
    if jax.__version_info__ < (0, 11):  # its own functions differ from SciPy's at poles and infinities
        x = np.array([0.3, 0.9, 1.0, 2.5, -0.5])
    counts = np.arange(1, len(x) + 1)
    same(jax.vmap(loopax.kernel(f), (None, 0))(x, counts), np.stack([f(x, n) for n in counts]), 1e-10)


def test_tolist_gives_lists_of_pythons_numbers():
    def f(m, n):
        rows = m[:n].tolist()
        rows[0][1] = 7
        rows[1].append(2)
        return rows[0][1] + rows[1][-1] + len(rows), m[0, 1], rows[2][0] * 300

    m = np.ones((30, 3), np.uint8)
    assert loopax.kernel(f)(m, 5) == f(m, 5)
