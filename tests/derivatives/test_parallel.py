"""Derivatives of maps, products and copies: they are right, they are parallel, and they save little."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from support import backends, built
from support.oracles import same

import loopax
from loopax._src import ir

pytestmark = pytest.mark.usefixtures("x64")
rng = np.random.default_rng(0)
f64 = np.dtype(np.float64)


def launches(jaxpr):
    for equation in jaxpr.eqns:
        if "launch" in equation.params:
            yield equation.params["launch"]
        for inner in jaxprs_in_params(equation.params):
            yield from launches(inner)


def backward(f, *args, platform="cpu"):
    """The program of the gradient of `f` as one launch, before it is scheduled."""
    argnums = tuple(k for k, x in enumerate(args) if x.dtype.kind == "f")
    jaxpr = jax.make_jaxpr(jax.grad(lambda *args: f(*args).sum(), argnums))(*args).jaxpr
    return list(launches(jaxpr))[-1].without_residual().runnable(platform).body


def local_elements(body):
    return sum(op.buffer.buffer.size for op in body.find(ir.Alloc))


def check_gradient(k, *args):
    """Against central differences of plain Python."""
    directions = [rng.normal(size=x.shape) for x in args]
    weights = rng.normal(size=np.shape(k.py_func(*args)))
    ahead, behind = (
        k.py_func(*(x + h * v for x, v in zip(args, directions, strict=True))) for h in (1e-6, -1e-6)
    )
    gradient = jax.jit(lambda *args: jax.vjp(k, *args)[1](weights))(*args)
    same(sum(map(np.vdot, gradient, directions)), np.vdot(ahead - behind, weights) / 2e-6, 1e-6, 1e-7)


def wave(u, c):
    old, new = u.copy(), u.copy()
    for _ in range(5):
        around = new[:-2, 1:-1] + new[2:, 1:-1] + new[1:-1, :-2] + new[1:-1, 2:] - 4 * new[1:-1, 1:-1]
        old[1:-1, 1:-1] = 2 * new[1:-1, 1:-1] - old[1:-1, 1:-1] + c[1:-1, 1:-1] * around
        old, new = new, old
    return new


def chain(x, w):
    for _ in range(4):
        x = np.tanh(x @ w.T) @ x[::-1] / 9
    return x


def elimination(a, b):
    a = a + 20 * np.eye(len(a))
    for k in range(len(a) - 1):
        a[k + 1 :] -= np.outer(a[:, k] / a[k, k], a[k])[k + 1 :]
        a[k, :] *= b[k]
    return a


def softmax_rows(x, w):
    h = x.copy()
    for step in range(3):
        if h[step, 0] > 0:
            e = np.exp(h - h.max(axis=1, keepdims=True))
            h[:] = e / e.sum(axis=1, keepdims=True) * w
        h[step] = h[step] * h[step - 1] + np.broadcast_to(h[0], h.shape)[step] @ w
    return h


def growing(x, w):
    h, n = x.copy(), 3
    while n < len(x):
        h[:n, :n] = h[:n, :n] * np.sin(h[:n, :n]) + (h[n, :n] * w[n, :n]).sum()
        n += 5
    return np.broadcast_to(h[3], h.shape) @ w


@pytest.mark.parametrize(
    ("name", "f"), backends.in_turn([wave], [elimination], [chain], [softmax_rows], [growing])
)
def test_arrays_that_change(name, f):
    args = rng.uniform(-0.5, 0.5, (2, 19, 19))
    with backends.use(name):
        check_gradient(loopax.kernel(f, tape_bytes=1 if name == "ptx" else None), *args)


def test_second_order():
    def curvature(f, x, w):
        return jax.jit(jax.grad(lambda w: (jax.grad(lambda x: (f(x, w) ** 2).sum())(x) * x).sum()))(w)

    def layers(x, w):
        for _ in range(3):
            x = jnp.tanh(x @ w)
        return x

    x, w = rng.uniform(-0.5, 0.5, (2, 20, 20))
    with backends.use("simd"):
        same(curvature(loopax.kernel(layers), x, w), curvature(layers, x, w), 1e-10, 1e-10)


def test_array_expressions_tape_nothing_and_stay_maps():
    @loopax.kernel
    def loss(x, w):
        h = np.tanh(x @ w)
        return np.log(np.exp(h - h.max(axis=1, keepdims=True)).sum(axis=1)).mean()

    body = backward(loss, *rng.normal(size=(2, 40, 40)))
    assert not body.has(ir.Push)
    assert not any(op.reverse for op in body.find(ir.Loop))
    assert len(list(body.find(ir.Product))) == 3


def test_the_adjoint_of_a_stencil_gathers():
    body = backward(loopax.kernel(wave), *rng.normal(size=(2, 40, 40)))
    for op in body.find(ir.Map):
        updated = [store.buffer for store in op.body.find(ir.Store) if store.combine]
        assert len(updated) <= len(set(updated)) + 1


def test_so_does_that_of_a_filter():
    @loopax.kernel
    def blur(image, weights):
        out = np.zeros((len(image) - 2, len(image) - 2))
        for i in range(len(out)):
            for j in range(len(out)):
                total = 0.0
                for di in range(3):
                    for dj in range(3):
                        total += weights[di, dj] * image[i + di, j + dj]
                out[i, j] = total
        return out

    args = rng.normal(size=(70, 70)), rng.normal(size=(3, 3))
    assert not backward(blur, *args).has(ir.Loop)
    check_gradient(blur, *args)


def test_a_minimum_reverses_its_winner_without_a_loop():
    @loopax.kernel
    def nearest(points, x):
        return ((points - x) ** 2).sum(axis=1).min()

    points = rng.normal(size=(50, 3))
    arms = [arm for op in backward(nearest, points, points[0]).find(ir.If) for arm in op.regions]
    assert any(arm.has(ir.Store) and not arm.has(ir.Repeat) for arm in arms)
    points[[7, 9]] = [[0, 0, 0.01], [0, 0.01, 0]]
    for x in (np.zeros(3), np.ones(3)):  # with a tie, and without
        same(jax.grad(nearest, (0, 1))(points, x), jax.grad(nearest.py_func, (0, 1))(points, x), 1e-12, 1e-12)


def test_one_row_of_a_large_local_saves_one_row():
    @loopax.kernel
    def rows(x):
        a = x.copy()
        for k in range(1, len(a)):
            a[k] = np.sin(a[k - 1]) * a[k]
        return a

    assert local_elements(backward(rows, np.ones((300, 50)))) < 6 * 300 * 50
    check_gradient(rows, rng.normal(size=(30, 50)))


@pytest.mark.slow
def test_a_map_of_unknown_length_in_a_loop_is_taped():
    """Nothing bounds what it reads, and copying the array at each step would cost far more than the step."""

    def build(b, x, lengths, out):
        y = b.alloc(f64, 2000)
        b.copy(y, x)

        def step(k):
            def term(j):
                return [b.op("sin", b.load(y, b.op("mod", b.op("add", k, b.convert(j, k.dtype)), 2000)))]

            b.store(y, k, b.map(b.load(lengths, k), term, [("add", ir.Const(f64, 0))])[0])

        b.repeat(50, step)
        b.copy(out, y)

    def in_jax(x):
        for k, n in enumerate(lengths):
            x = x.at[k].set(jnp.sin(x[k : k + n]).sum())
        return x

    def ours(x):
        return built.function(build, ((2000,), f64))(x, lengths)[0]

    x, lengths = rng.normal(size=2000), np.arange(50) % 4
    assert any(op.body.has(ir.Push) for op in backward(ours, x).find(ir.Loop))
    same(*(jax.jit(jax.grad(lambda x, f=f: (f(x) ** 2).sum()))(x) for f in (ours, in_jax)), 1e-12, 1e-12)


def test_a_pick_reverses_only_the_winner(backend):
    def build(b, x, n, out):
        def term(i):
            return [y := b.op("sqrt", b.load(x, i)), b.op("mul", y, 3)]

        found = b.map(b.load(n, 0), term, [("argmax", ir.Const(n.dtype, 0)), ("pick", b.load(x, 1))])
        b.store(out, 0, found[1])

    def largest(x, n):
        return built.function(build, ((), f64))(x, n)[0]

    x = np.array([0.0, 1, 4, 4, 0, 9, 2])  # a slope is infinite at 0
    slopes = jax.vmap(jax.grad(largest), (None, 0))(x, np.array([0, 5, 7]))
    same(slopes, np.eye(7)[[1, 2, 5]] * [[1], [0.75], [0.5]])
    assert len(list(backward(largest, x, np.array(7)).find(ir.Repeat))) == 1


def test_a_maximum_beside_an_update():
    def build(b, x, out, largest):
        y = b.alloc(f64, 40)
        b.copy(y, x)

        def term(i):
            b.store(y, i, square := b.op("mul", b.load(y, i), b.load(y, i)))
            return [square]

        b.store(largest, 0, b.map(40, term, [("max", ir.Const(f64, -np.inf))])[0])
        b.copy(out, y)

    ours, x = built.function(build, ((40,), f64), ((), f64)), rng.integers(-3, 4, 40).astype(f64)
    for mode in (jax.jacfwd, jax.jacrev):
        same(mode(ours)(x), mode(lambda x: [x * x, (x * x).max()])(x), 1e-12)


@pytest.mark.parametrize("columns", [1, 30])
def test_a_product_spreads_no_nan_from_rows_that_go_unused(columns):
    @loopax.kernel
    def loss(w, data, is_valid):
        return np.where(is_valid[:, None], data @ w, 0).sum()

    data, is_valid = rng.normal(size=(25, 30)), np.arange(25) % 3 > 0
    data[~is_valid] = np.nan
    wanted = np.repeat(data[is_valid].sum(0)[:, None], columns, 1)
    same(jax.grad(loss)(np.ones((30, columns)), data, is_valid), wanted, 1e-12)


@pytest.mark.parametrize(("name", "n"), [("simd", 24), pytest.param("ptx", 100, marks=pytest.mark.slow)])
def test_special_factors_count_where_the_cotangent_is_not_zero(name, n):
    ct, w = rng.normal(size=(2, n, n)) * (rng.random((2, n, n)) < 0.5)
    w[rng.integers(n, size=12), rng.integers(n, size=12)] = [np.inf, -np.inf, np.nan] * 4
    ct[3], ct[:, 5], w[:, 5] = 0, 0, np.nan
    with np.errstate(invalid="ignore"):
        wanted = np.where(ct[:, None] == 0, 0, ct[:, None] * w).sum(2)
    k = loopax.kernel(lambda x, w: (x @ w) * 2)
    with backends.use(name):
        same(jax.vjp(lambda x: k(x, w), np.ones((n, n)))[1](ct / 2)[0], wanted, 1e-12, 1e-12)
    assert not any(arm.has(ir.Product) for op in backward(k, ct, w).find(ir.If) for arm in op.regions)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
@backends.mostly("simd")
def test_16_bit_gradients_add_in_32_bits(backend, dtype):
    @loopax.kernel
    def uses(scale, table, w, x, at):
        local, total = table.copy(), (x * scale).sum() + (x.reshape(-1, 20) @ w).sum()
        for i in at:
            total += local[i] + scale
        return total

    ones = [jnp.ones(shape, dtype) for shape in ((), 70, (20, 3), 3000)]
    scale, table, w = jax.grad(uses, (0, 1, 2))(*ones, np.zeros(3000, np.int32))
    assert (scale, table[0], w[0, 0]) == (dtype(6000), dtype(3000), 150)


def test_a_shared_element_is_updated_once_after_the_loop():
    @loopax.kernel
    def decay(w, k, n):
        y = 1.0
        for _ in range(n):
            y = y * w[k] + w[k + 1]
        return y

    args = np.full(100, 0.5), np.array(7), np.array(3)
    loops = backward(decay, *args).find(ir.Loop)
    assert not any(store.combine for op in loops for store in op.body.find(ir.Store))
    same(jax.grad(decay)(*args)[6:10], np.array([0, 1.75, 1.75, 0]))
    assert not jax.grad(decay)(args[0], 1000, 0).any()  # no iteration reaches the element


def test_an_unchanged_local_is_read_again():
    @loopax.kernel
    def filtered(x, w):
        table, y = np.sin(x), 0.0
        table[0] = 1
        for i in range(len(x)):
            y = y / 2 + table[i] * w[i]
        return y

    assert not backward(filtered, np.ones(100), np.ones(100)).has(ir.Push)
    check_gradient(filtered, *rng.normal(size=(2, 100)))


def test_the_adjoint_of_a_scatter_gathers_in_parallel():
    @loopax.kernel
    def binned(x):
        bins = np.zeros(30)
        for v in x:
            k = int(30 * v)
            bins[k] = v * v + bins[k] - math.sin(v)
        return bins

    x = rng.random(100)
    assert not any(op.reverse for op in backward(binned, x).find(ir.Loop))
    check_gradient(binned, x)


def test_elimination_saves_a_row_and_a_column_for_each_step():
    @loopax.kernel
    def factored(matrix):
        a = matrix.copy()
        for k in range(len(a) - 1):
            for i in loopax.prange(k + 1, len(a)):
                a[i, k] /= a[k, k]
                for j in range(k + 1, len(a)):
                    a[i, j] -= a[i, k] * a[k, j]
        return a

    a = rng.random((40, 40)) + 40 * np.eye(40)
    assert local_elements(backward(factored, a)) < 8 * a.size
    check_gradient(factored, a)


def test_stages_share_a_saved_array_and_zero_no_other():
    @loopax.kernel
    def stepped(y):
        for _ in range(10):
            slope = np.empty_like(y)
            slope[0], slope[1:] = 1, y[:-1] ** 2
            later = np.empty_like(y)
            later[0], later[1:] = 1, y[:-1] * slope[:-1]
            y = y + (slope + later[::-1]) / 20
        return y

    body = backward(stepped, np.ones(100))
    assert local_elements(body) < 29 * 100
    assert not any(op.zeroed for loop in body.find(ir.Loop) for op in loop.body.find(ir.Alloc))
    check_gradient(stepped, rng.random(100))


def warping(x, y):
    cost = np.zeros((len(x) + 1, len(y) + 1))
    for _ in range(2):
        for i in range(len(x)):
            for j in range(len(y)):
                cost[i + 1, j + 1] += x[i] * y[j] + math.sin(
                    min(cost[i, j + 1], cost[i + 1, j] + 0.1, cost[i, j])
                )
    return cost[-1]


@pytest.mark.parametrize(("name",), backends.in_turn(()))
def test_a_table_is_recorded_so_that_it_can_run_along_diagonals(name):
    x, y = rng.normal(size=33), rng.normal(size=40)
    body = backward(k := loopax.kernel(warping), x, y)
    assert not body.has(ir.Push) and [op.static_count for op in body.find(ir.Loop) if op.reverse] == [2]
    with backends.use(name):
        check_gradient(k, x, y)


def test_a_stencil_stores_a_scaled_share_once():
    @loopax.kernel
    def weighted(u, c):
        return c * (u[:-2] + u[2:] - 3 * u[1:-1] - 2 * u[:-2])

    u, c = rng.normal(size=1002), rng.normal(size=1000)
    assert local_elements(backward(weighted, u, c)) < 1.5 * u.size
    check_gradient(weighted, u, c)


def test_a_segment_fits_the_cache_if_each_can_have_a_slot():
    @loopax.kernel
    def stepped(y):
        for _ in range(100):
            a, b, c = np.empty_like(y), np.empty_like(y), np.empty_like(y)
            a[0], a[1:] = 1, y[:-1] * y[1:]
            b[0], b[1:] = 1, y[:-1] * a[:-1]
            c[0], c[1:] = 1, a[:-1] * b[:-1]
            y += b * c
        return y

    body = backward(stepped, np.ones(40_000))
    assert 0 < min(op.most or 100 for op in body.find(ir.Loop) if op.reverse) <= 4


def test_an_element_that_is_read_and_overwritten_takes_one_store():
    @loopax.kernel
    def bent(x):
        a = x.copy()
        for _ in range(3):
            for i in range(len(a)):
                a[i] = math.sin(a[i]) * x[i]
        return a

    x = rng.normal(size=50)
    (loop,) = (op for op in backward(bent, x).find(ir.Loop) if op.reverse)
    assert len(list(loop.body.find(ir.Store))) == 2  # for a[i] and for x[i]
    check_gradient(bent, x)
