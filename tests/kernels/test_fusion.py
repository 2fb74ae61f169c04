"""Array expressions fuse where NumPy's meaning allows, and are stored where it does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import fails, same

import loopax
from loopax._src import ir

N = 4000
RNG = np.random.default_rng(0)
X, Y = RNG.random((2, N), np.float32)
M, W = RNG.random((2, 40, 40), np.float32)
INDEX = RNG.integers(0, N, N).astype(np.int32)


def traced(f, *args):
    """The body of the kernel's program, before it is fitted to a machine."""
    (launch,) = (eqn.params["launch"] for eqn in jax.make_jaxpr(loopax.kernel(f))(*args).eqns)
    return launch.program.body


def nests(block):
    """The outermost maps."""
    inner = (nests(region) for op in block.ops if not isinstance(op, ir.Map) for region in op.regions)
    return sum(isinstance(op, ir.Map) for op in block.ops) + sum(inner)


def agrees(f, *args, rtol=1e-5):
    same(loopax.kernel(f)(*args), f(*map(np.copy, args)), rtol, 1e-6)


def through_names(x, y):
    product = x * y
    shifted = product + 1
    return (shifted * shifted - product)[::-1]


def three_point(x, y):
    a, b = x.copy(), y.copy()
    a[0] = b[0] = 0
    b[1:-1] = a[:-2] + a[2:]
    return b


def in_place(x, y):
    a = np.zeros(N, np.float32)
    a += x * y
    a[a > 0.5] = 0
    a[: N // 2] = a[N // 2 :] * 2
    return a


def pairwise(x, y):
    return np.abs(x[:, None] - y[None, :500]).sum(axis=1)


@pytest.mark.parametrize(
    ("f", "maps", "arrays"),
    [
        (lambda x, y: sum((x * y + 1) ** 2), 1, 0),
        (lambda x, y: np.sum((x * y + 1) ** 2), 1, 0),
        (lambda x, y: jnp.sum(jnp.tanh(x * y) + 1), 1, 0),
        (lambda x, y: jnp.where(x > y, np.exp(x), y) * 2, 1, 0),
        (lambda x, y: np.linalg.norm(x - y), 1, 0),
        (lambda x, y: (x - x.mean()) / y.max(), 3, 0),
        (lambda x, y: np.var(x * y), 2, 0),
        (lambda x, y: np.diff(x + y) @ y[1:], 1, 0),
        (through_names, 1, 0),
        (pairwise, 1, 0),
        (three_point, 1, 2),
        (in_place, 3, 1),
    ],
)
def test_expressions_share_one_loop(f, maps, arrays):
    agrees(f, X, Y)
    body = traced(f, X, Y)
    assert (nests(body), len(list(body.find(ir.Alloc)))) == (maps, arrays)
    if not arrays:
        assert loopax.inspect(loopax.kernel(f), X, Y)[0].scratch_bytes < X.nbytes


def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


def by_rows(x):
    e = np.exp(x.reshape(40, -1))
    return e / e.sum(axis=1, keepdims=True)


def in_a_loop(x):
    e, total = np.exp(x), 0.0
    for i in range(10):
        total += (e * i).sum()
    return total


def twice_at_one_index(x):
    e = np.exp(x)
    return e / (1 + e)


@pytest.mark.parametrize(
    ("f", "arrays"),
    [
        (softmax, 1),
        (by_rows, 1),
        (lambda x: jnp.var(jnp.exp(x)), 1),
        (lambda x: (np.exp(x)[:, None] * x[:100]).sum(axis=0), 1),
        (in_a_loop, 1),
        (twice_at_one_index, 0),
    ],
)
def test_a_costly_element_is_computed_once(f, arrays):
    agrees(f, X)
    body = traced(f, X)
    assert [op.kind for op in body.find(ir.Apply)].count("exp") == 1
    assert sum(op.buffer.buffer.size >= N for op in body.find(ir.Alloc)) == arrays


def test_a_product_rounds_alike_wherever_it_is_computed():
    def f(x, y):
        t = x * y
        return (t.max() - t).min(), (t - t.min()).min()

    assert loopax.kernel(f)(X, Y) == (0, 0)


def test_a_linear_expression_that_is_read_twice_has_a_transpose():
    def f(x):
        t = x * 3
        return t[1:] - t[:-1]

    same(*(jax.linear_transpose(g, X)(Y[1:]) for g in (loopax.kernel(f), f)), 1e-5, 1e-6)


def euler(u, f):
    for _ in range(5):
        slope = np.sin(u) * f
        u = u + 0.1 * slope
        if u[0] > 100:
            break
    return u


def swapped(x, f):
    u, v, source = x.copy(), x.copy(), f.copy()
    source[0] = 0
    for _ in range(5):
        v[1:-1] = (u[:-2] + u[2:]) / 2 + source[2:]
        u, v = v, u
    return u


def rows_in_time(x, f):
    u = np.zeros((6, N), np.float32)
    for t in range(5):
        u[t + 1, 1:] = u[t + 1, 1:] + x[1:]
        u[t] -= u[t // 2] * f
    return u


@pytest.mark.parametrize(("f", "maps"), [(euler, 1), (swapped, 1), (rows_in_time, 2)])
def test_a_time_step_needs_no_temporary(f, maps):
    agrees(f, X, Y)
    (loop,) = (op for op in traced(f, X, Y).ops if isinstance(op, ir.Loop))
    assert nests(loop.body) == maps
    assert not loop.body.has(ir.Copy)


def test_large_products_are_one_op_and_small_ones_unroll():
    for f in (
        lambda a, b: a.T @ b,
        lambda a, b: np.dot(a[::2], b + 1),
        lambda a, b: np.einsum("ij,kj->ik", a, b),
        lambda a, b: jnp.matmul(a.reshape(2, 20, 40), b.reshape(2, 40, 20)),
    ):
        agrees(f, M, W)
        assert len(list(traced(f, M, W).find(ir.Product))) == 1
    assert not traced(lambda a, b: a @ b @ a.T, M[:4, :4], W[:4, :4]).has(ir.Product, ir.Repeat, ir.Alloc)
    assert not traced(lambda a, b: b[0] @ (a * 2) + a @ b[1], M, W).has(ir.Product, ir.Alloc)


def test_a_product_of_run_time_lengths():
    agrees(lambda a, b, n: (a[:n, 2:n] @ b[2:n, n:]).sum(axis=0).max(), M, W, 25)


# Never a stale read


def input_changes(x, n):
    a = x.copy()
    t = a * 2
    before = t.sum()
    a[3] = 100
    return before, t


def operand_is_written(x, n):
    t = x + 1
    u = t * t
    t[::2] = 0
    return u, t


def changes_later_in_a_loop(x, n):
    a, ones, total = x.copy(), np.ones(len(x)), 0.0
    t = a + 1
    for i in range(n):
        total += t[0] + ones[0]
        a[0], ones[0] = i, i
    return total


def changes_through_a_branch(x, n):
    a, b = x.copy(), x * 3
    t = a - b
    either = a if n > 1 else b
    either[:] = 0
    return t


def carries_that_meet(x, n):
    u, v = x.copy(), x * 2
    for _ in range(n):
        t = u + 1
        v[1:] = u[:-1]
        v[0] = t[1]
        u = v
    return u


def shifted_onto_itself(x, n):
    a = x.copy()
    a[1:] = a[:-1] + 1
    a[::-1] += a
    a[n:] = (a * 2)[: len(a) - n]
    a -= a[:1]
    return a


def jax_result_outlives_a_write(x, n):
    a = x.copy()
    flipped, doubled = jnp.flip(a), jnp.multiply(a, 2)
    a[:] = 0
    return flipped, doubled


def a_rank_one_update(x, n):
    m = x[:, None] * x[:20] + 1
    for k in range(n):
        m[k:, k:] -= m[k:, k : k + 1] * m[k, k:] / 9
    return m


def stored_after_it_was_read(x, n):
    e = np.exp(x)
    first, total = e[2], e.sum()
    e[2] = 0
    return first, total, e


@pytest.mark.parametrize("size", [5, 50])
@pytest.mark.parametrize(
    "f",
    [
        input_changes,
        operand_is_written,
        changes_later_in_a_loop,
        changes_through_a_branch,
        carries_that_meet,
        shifted_onto_itself,
        jax_result_outlives_a_write,
        a_rank_one_update,
        stored_after_it_was_read,
    ],
)
def test_a_lazy_array_keeps_the_values_of_its_own_line(f, size):
    agrees(f, X[:size], 3)


# Never a skipped check


def never_read(x, index, i):
    _ = x[index]
    return x[0]


def read_on_one_path(x, index, i):
    chosen = x[index]
    return chosen.sum() if i > 0 else 0.0


@pytest.mark.parametrize(
    "f",
    [
        never_read,
        read_on_one_path,
        lambda x, index, i: x[index][0],
        lambda x, index, i: (x[index] + 1)[:5].sum(),
        lambda x, index, i: (x[index[i - 1 :]] * x[i:i]).sum(),
        lambda x, index, i: x[:, None][:, i:i][index].sum(),
    ],
)
def test_every_index_of_a_gather_is_checked(f):
    with fails("IndexError: index 4000"):
        jax.block_until_ready(loopax.kernel(f)(X, np.append(INDEX, N), 0))


def test_a_division_that_nothing_reads_still_fails():
    with fails("ZeroDivisionError"):
        jax.block_until_ready(loopax.kernel(lambda n: (7 // n)[1])(np.arange(40)))


def test_a_reader_of_every_element_runs_the_checks_itself():
    def f(x, index, a, b):
        return np.dot(x[a:b], x[index[a:b]])

    agrees(f, X, INDEX, 5, 900)
    assert nests(traced(f, X, INDEX, 5, 900)) == 1


# Order in memory


def ravel_copies(m):
    b = m.T + 1
    b.ravel()[0] = 99
    return b


def reshape_is_a_view(m):
    b, c, d = np.zeros_like(m.T), m.T.astype(np.int32), np.sort(m.T)
    for a in (b, c, d):
        a.T.reshape(-1)[1] = 99
    return b, c, d


def flat_is_live(m):
    a, total = m.copy(), 0.0
    for v in a.T.flat:
        a[1, 2] = 100
        total += v
    a.T.flat[1] = 7
    part = a.flat[:3]
    a[0, 0] = 9
    return total, a, part


@pytest.mark.parametrize("shape", [(2, 3), (5, 8)])
@pytest.mark.parametrize("f", [ravel_copies, reshape_is_a_view, flat_is_live])
def test_results_have_numpys_order(f, shape):
    agrees(f, M[: shape[0], : shape[1]].copy())


# Sums and ties


def test_float32_sums_are_as_accurate_as_numpys():
    def f(x, tenths, n):
        ours = x.std(), np.var(x[:n]), x.mean(), tenths.sum(), tenths @ tenths, np.linalg.norm(tenths)
        return *ours, jnp.std(x), jnp.sum(tenths), sum(tenths), x.reshape(1000, -1).T.sum()

    x, tenths = (RNG.normal(size=10**6) + 1000).astype(np.float32), np.full(10**6, 0.1, np.float32)
    with jax.enable_x64():
        exact = f(x.astype(float), tenths.astype(float), 999_999)
    np.testing.assert_allclose(loopax.kernel(f)(x, tenths, 999_999), exact, rtol=1e-5)


def test_a_long_mean_does_not_stall():
    assert loopax.kernel(lambda x: np.full(24_000_000, x).mean())(1.0) == 1


@pytest.mark.parametrize("shape", [(3,), (2, 3), (50,), (9, 3)])
@pytest.mark.parametrize("f", [lambda x: (x + 1).max(), lambda x: jnp.min(x)])
def test_an_extreme_shares_a_tie_evenly(f, shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_allclose(jax.grad(loopax.kernel(f))(x), x / x.size, rtol=1e-6)


def test_a_python_int_in_a_list_is_not_cut_to_its_neighbours_dtype():
    agrees(lambda x, n: np.array([x[0], int(n), 300]), np.array([7], np.uint8), 1000)


# Sorting


@pytest.mark.parametrize(("dtype", "n"), [("float32", 300), ("float64", 9000), ("int16", 300), ("bool", 300)])
def test_a_long_sort_is_stable_and_puts_nan_last(dtype, n):
    x = RNG.normal(size=n) * 3
    x = np.where(RNG.random(n) < 0.5, x.round(), x).astype(dtype)
    if x.dtype.kind == "f":
        x[:6] = np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0
    with jax.enable_x64():
        got = loopax.kernel(lambda x: (np.sort(x), np.argsort(x)))(x)
    same(got, (np.sort(x), np.argsort(x, kind="stable")))


def test_a_long_sort_by_several_keys():
    def f(a, b):
        return jax.lax.sort((a, b, a + b), 0, num_keys=2), jax.lax.top_k(a.T, 9)

    a, b = RNG.integers(-5, 5, (2, 300, 2)).astype(np.int32)
    same(loopax.kernel(jax.jit(f))(a, b), f(a, b))
