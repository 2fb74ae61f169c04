"""Locals whose shape only the running kernel knows, against plain Python."""

import jax
import numpy as np
import pytest
from support import backends, library_rows
from support.oracles import agrees, check_derivatives, fails, load

import loopax
from loopax._src import frontend, ir
from loopax._src.base import limits, settings

rng = np.random.default_rng(0)


@loopax.kernel
def scratch(x, n, m):
    table = np.zeros((n, m + 1))
    for i in range(n):
        for j in range(m):
            table[i, j + 1] = table[i - 1, j] * x[i] + x[j]
    flat = table.reshape(-1)
    flat[::2] *= x[0]
    grown = x[:2].copy() if m % 2 else np.ones(3)
    for i in range(n):
        grown = np.append(grown, grown[i] * x[i])
    return (table**2).sum() + grown.sum()


@backends.mostly("scalar")
def test_scratch_and_its_derivatives(backend, x64):
    check_derivatives(scratch, rng.normal(size=(4, 5)), np.array([0, 1, 3, 5]), np.array([2, 0, 5, 4]))


def allocs(k, *args):
    return list(frontend.trace(k, "k", None, args, {}, (), False).program.body.find(ir.Alloc))


def test_a_length_that_shapes_bound_takes_only_that_much_room():
    @loopax.kernel
    def k(x, n):
        total = 0.0
        for i in range(len(x)):
            for size in (i + 1, 2 * len(x[x > 0]), min(n, 70), n):
                a = np.zeros(size)
                a[n] = 1
                total += a.sum()
        return total

    sizes = {
        op.buffer.buffer.size
        for op in allocs(k, np.ones(30, np.float32), np.array([1])[0] + jax.numpy.int32(0))
    }
    assert sizes == {30, 60, 70, limits.RESERVE}


def test_reverse_mode_zeroes_only_what_is_used(monkeypatch):
    @loopax.kernel
    def k(x, n):
        a, named = np.zeros(n), x[:n] * 2
        for i in range(n):
            a[i] = a[i - 1] * named[i] + x[i]
        return a.sum()

    sizes, alloc = [], ir.Builder.alloc

    def watched(b, dtype, size, zeroed=False, used=None):
        sizes.append(size * zeroed)
        return alloc(b, dtype, size, zeroed, used)

    monkeypatch.setattr(ir.Builder, "alloc", watched)
    jax.jit(jax.grad(k)).lower(np.ones(1000, np.float32), np.int32(3))
    assert sizes and max(sizes) < 1000


def test_a_negative_or_huge_length_fails(x64):
    @loopax.kernel
    def k(n, m):
        a = np.ones((n, m))
        a[0, 0] = 2
        return a.sum()

    assert k(np.int64(1000), np.int64(1000)) == 1_000_001
    for n, m, message in [(-1, 2, "length -1"), (2**40, 1, "MemoryError"), (2**20, 2**20, "state a bound")]:
        with fails(message):
            jax.block_until_ready(jax.jit(k)(np.int64(n), np.int64(m)))
    with pytest.raises(loopax.KernelError, match="passes the limit"):
        k(2**20, 2**20)


def test_a_stated_bound_gives_more_room():
    @loopax.kernel
    def k(n):
        a = np.ones(min(n, 50_000_000), np.int8)
        a[-1] = 2
        return a.sum()

    assert k(np.int32(3_000_000)) == 3_000_001


ROWS = library_rows.RUN_TIME_LENGTHS
QUICK = ["np.argsort(x)", "np.flip(z, 1)", "np.concatenate((z, z), 1)", "np.linalg.norm(x, 3)"]


@pytest.mark.parametrize(
    "rows", [QUICK, *(pytest.param([row], id=row, marks=pytest.mark.slow) for row in ROWS)]
)
def test_functions_of_run_time_lengths(tmp_path, x64, rows):
    source = f"""
        @loopax.kernel
        def summary(r):
            flat = np.asarray(r).flatten()
            return np.sum(flat * np.sqrt(np.arange(len(flat)) + 1.0)) + sum(np.shape(r)[:1])

        @loopax.kernel
        def k(m, n):
            x, y, z = m[0, : n + 1], m[1, : n + 1], m[2 : 3 + n % 3, n:]
            return [{", ".join(f"summary({row})" for row in rows)}]
    """
    module = load(tmp_path / "rows.py", source)
    with settings.override(lanes=1, verify=True):
        m, n = rng.normal(size=(6, 5, 7)), np.arange(6)
        if len(rows) > 1:
            agrees(module.k, m, n, rtol=1e-12)
        else:
            check_derivatives(module.k, m, n)
