"""Stencils, nests and factorisations that outgrow the cache are cut to fit it."""

import jax
import numpy as np
import pytest
import scipy.linalg
from support.compiled import compiled
from support.oracles import same

import loopax
from loopax._src import ir

RNG = np.random.default_rng(0)
GRID = RNG.integers(-8, 8, (603, 500)).astype(np.float32)


def scheduled(f, *args):
    return compiled(loopax.kernel(f), *args, lanes=None).schedule.program.body


def smooth(u):
    u = u.copy()
    for _ in range(3):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    return u


def leapfrog(u):
    u, v = u.copy(), u / 2
    for _ in range(3):
        v[2:, 1:] -= (u[:-2, 1:] - u[2:, :-1]) / 2
        u[:-1, :-1] -= (v[1:, :-1] - v[:-1, 1:]) / 2
    return u, v


def test_a_stencil_in_place_keeps_only_a_few_rows_aside():
    same(loopax.kernel(smooth)(GRID), smooth(GRID), 0, 0)
    assert 0 < sum(op.buffer.buffer.size for op in scheduled(smooth, GRID).find(ir.Alloc)) < 0.6 * GRID.size


def test_two_sweeps_pass_through_memory_once():
    same(loopax.kernel(leapfrog)(GRID), leapfrog(GRID), 0, 0)
    forks = [op for op in scheduled(leapfrog, GRID).find(ir.Map) if op.spreading.threads]
    assert any(len({store.buffer for store in op.body.find(ir.Store)}) == 2 for op in forks[-2:])


def multiply(a, b):
    c = np.zeros((len(a), b.shape[1]), np.float32)
    for i in range(len(a)):
        for j in range(b.shape[1]):
            for k in range(len(b)):
                c[i, j] += a[i, k] * b[k, j]
    return c


def test_a_nest_walks_a_copy_of_one_tile_and_adds_in_a_register():
    a = GRID[:, :40].T.copy()
    same(loopax.kernel(multiply)(a, GRID), a @ GRID, 0, 0)
    body = scheduled(multiply, a, GRID)
    (sums,) = (op for op in body.find(ir.Loop) if op.carries and not op.body.has(ir.Repeat))
    assert not sums.body.has(ir.Store)
    copies = [x.buffer.buffer for x in sums.body.find(ir.Load) if x.buffer.buffer.kind == "local"]
    assert any(len(GRID) < copy.size < GRID.size / 4 for copy in copies)


def test_a_loose_bound_is_not_copied():
    def windows(y, k):
        out, n = np.zeros((9, 64), np.float32), min(k, 50_000)
        for i in range(9):
            for j in range(64):
                total = np.float32(i)
                for a in range(n):
                    for b in range(n):
                        total += abs(i - y[j + a + b])
                out[i, j] = total
        return out

    same(loopax.kernel(windows)(GRID.ravel(), 3), windows(GRID.ravel(), 3))


@pytest.mark.usefixtures("x64")
def test_factorisations_and_solves_in_blocks():
    def factor(a, b):
        lower = np.linalg.cholesky(a)
        solved = jax.scipy.linalg.solve_triangular(lower, b, lower=True, trans=1)
        return lower, solved, *jax.lax.linalg.lu(b)[:2]

    b = RNG.normal(size=(110, 131))
    a, k = b @ b.T + np.eye(110), loopax.kernel(factor)
    lower = np.linalg.cholesky(a)
    same(k(a, b), (lower, np.linalg.solve(lower.T, b), *scipy.linalg.lu_factor(b)), 1e-9, 1e-9)
    loops = compiled(k, a, b, lanes=None).schedule.program.body.find(ir.Loop)
    assert sum(len(op.carries) >= 6 for op in loops) == 4  # the tiles of as many products


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("n", [97, 128])
def test_blocks_in_every_orientation_and_their_derivatives(n):
    a, b = RNG.normal(size=(n, n)) / n + np.eye(n), RNG.normal(size=(n, n))
    linalg = jax.lax.linalg
    cases = [
        lambda a, b: linalg.cholesky(a),
        lambda a, b: linalg.lu(jax.numpy.concatenate([a, b]))[0],
        lambda a, b: linalg.triangular_solve(a, b, lower=True, unit_diagonal=True),
        lambda a, b: linalg.triangular_solve(a, b, transpose_a=True),
        lambda a, b: linalg.triangular_solve(a, b, left_side=True),
    ]
    for f in cases:
        slopes = (jax.grad(lambda a, b, g=g: (g(a, b) ** 3).sum(), (0, 1)) for g in (loopax.kernel(f), f))
        same(*(jax.jit(slope)(a, b) for slope in slopes), 1e-8, 1e-8)
        stacks = np.stack([a, 2 * a, -a] * 4), np.stack([b] * 12)
        same(jax.vmap(loopax.kernel(f))(*stacks), jax.vmap(f)(*stacks), 1e-8, 1e-8)
