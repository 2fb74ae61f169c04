"""Maps and products give the bits that Note [Order of sums] describes, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import built

from loopax._src import ir
from loopax._src.ir.reductions import BLOCK, SHORT, width_for

f32, i32 = np.dtype(np.float32), np.dtype(np.int32)


def in_order(terms):
    return np.cumsum(np.concatenate([[0], terms]), dtype=f32)[-1]


def one_block(terms, width):
    partials = np.array([in_order(terms[k::width]) for k in range(width)])
    while len(partials) > 1:
        partials = partials[: len(partials) // 2] + partials[len(partials) // 2 :]
    return partials[0]


def documented_sum(terms, width):
    if len(terms) <= SHORT:
        return in_order(terms)
    totals = [one_block(terms[k : k + BLOCK], width) for k in range(0, len(terms), BLOCK)]
    per_run = -(-len(totals) // BLOCK)
    return one_block(
        np.array([in_order(totals[k : k + per_run]) for k in range(0, len(totals), per_run)]), width
    )


def reduction(*kinds, counted=False):
    """Reduces x, or its first n elements. A pick takes twice the element."""

    def build(b, x, n, *outputs):
        count = b.op("min", b.load(n, 0), x.buffer.size) if counted else x.buffer.size
        pairs = [
            (kind, ir.Const(i32, 0) if kind.startswith("arg") else ir.reductions.identity(kind, f32))
            for kind in kinds
        ]
        results = b.map(count, lambda i: [b.op("mul", b.load(x, i), 1 + (k == "pick")) for k in kinds], pairs)
        for output, result in zip(outputs, results, strict=True):
            b.store(output, 0, result)

    return jax.jit(built.function(build, *(((), i32 if kind.startswith("arg") else f32) for kind in kinds)))


@pytest.mark.parametrize("n", [9, 45, 200, 1000, 5000])
def test_a_sum_has_the_documented_order(backend, n):
    rows = np.random.default_rng(n).normal(size=(20, n)).astype(f32)
    wanted = [documented_sum(row, width_for(n)) for row in rows]
    total = reduction("add")
    assert total(rows[0], np.int32(0))[0] == wanted[0]
    assert jax.vmap(total, (0, None))(rows, np.int32(0))[0].tolist() == wanted


def test_so_has_one_of_run_time_length(backend):
    x = np.random.default_rng(0).normal(size=BLOCK * BLOCK + 3000).astype(f32)
    lengths, total = np.array([-1, 0, 5, 17, 1024, 1025, 70_000, len(x)], i32), reduction("add", counted=True)
    wanted = [documented_sum(x[: max(n, 0)], 32) for n in lengths]
    assert [total(x, n)[0] for n in lengths] == wanted
    assert jax.vmap(total, (None, 0))(x, lengths)[0].tolist() == wanted


@pytest.mark.parametrize("n", [7, 100, 70_001])
def test_a_search_finds_the_first_extreme_or_nan(backend, n):
    search = reduction("argmin", "pick", "argmax", "max", "add")
    x = np.random.default_rng(n).integers(0, 5, n).astype(f32)
    for case in (x, np.where(np.arange(n) % 40 == 6, np.nan, x).astype(f32), np.full(n, np.inf, f32)):
        wanted = [case.argmin(), 2 * case[case.argmin()], case.argmax(), case.max(), case.sum()]
        np.testing.assert_array_equal(search(case, np.int32(0)), wanted)


@pytest.mark.parametrize(("kind", "twin"), [("add", jnp.sum), ("mul", jnp.prod), ("min", jnp.min)])
def test_derivatives_are_those_of_jax(backend, kind, twin):
    x = np.random.default_rng(0).choice([0.9, 1.0, 1.1], 50).astype(f32)
    for mode in (jax.grad, jax.jacfwd):
        got = mode(lambda x: reduction(kind)(x, np.int32(0))[0])(x)
        np.testing.assert_allclose(got, mode(twin)(x), rtol=1e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 9), (37, 300, 70)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.lengthy
def test_a_product_and_its_gradient(backend, m, k, n, transposed):
    def build(b, x, y, out):
        result = b.alloc(f32, m * n)
        b.product(
            built.matrix(result, (m, n)),
            built.matrix(x, (m, k), transposed),
            built.matrix(y, (k, n), transposed),
        )
        b.copy(out, result)

    def ours(x, y):
        return built.function(build, ((m, n), f32))(*((x.T, y.T) if transposed else (x, y)))[0]

    rng = np.random.default_rng(0)
    x, y, weights = (rng.normal(size=shape).astype(f32) for shape in ((m, k), (k, n), (m, n)))
    got, pull = jax.vjp(ours, x, y)
    for found, wanted in zip((got, *pull(weights)), (x @ y, weights @ y.T, x.T @ weights), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    np.testing.assert_array_equal(jax.vmap(ours, (0, None))(np.stack([x] * 16), y)[3], got)
