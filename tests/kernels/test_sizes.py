"""Locals whose shape only the running kernel knows, against plain Python."""

import jax
import numpy as np
import pytest
from support import backends, compiled, library_rows
from support.oracles import agrees, check_derivatives, fails, load, same

import loopax
from loopax._src import frontend, ir
from loopax._src.base import limits, settings
from loopax._src.runtime.handler import HANDLER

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
    assert sizes == {30, 60, 70, limits.MOST_ELEMENTS}


@loopax.kernel
def stepper(x, n, steps):
    """Its state and its temporaries have a length that nothing bounds, and which changes."""
    u, seen = np.linspace(0.0, 1.0, n) * x[0], [x[1]]
    for t in range(steps):
        w = np.sin(u * x[1]) + seen[t // 2]
        u = np.cos(w) * w[::-1] if t % 5 else np.append(w, x[2])
        u[0] = u[-1] * u[0]
        seen.append(u.mean())
    return (u * u).sum() + seen[-1]


@loopax.kernel
def frontiers(x, n, steps):
    """Two lists that swap names, and grow in turn."""
    old, new = [x[0], x[1]], [x[2]]
    for t in range(steps):
        for v in old:
            if len(new) < n + 3 * t:
                new.append(np.sin(v * new[-1]) + x[t % 3])
        old, new = new, old
    return np.sum(np.array(old) ** 2) + new[-1]


@backends.mostly("scalar")
@pytest.mark.parametrize("k", [pytest.param(stepper, marks=pytest.mark.slow), frontiers])
def test_derivatives_through_memory_that_grows(backend, k, x64):
    check_derivatives(k, rng.normal(size=(3, 3)), np.array([2, 40, 7]), np.array([0, 12, 23]))


@pytest.mark.slow
@pytest.mark.parametrize("k", [stepper, frontiers])
def test_checkpoints_of_such_memory_change_no_bit(k, x64):
    args = rng.normal(size=3), np.int64(20), np.int64(150)
    whole, cut = (jax.grad(loopax.kernel(k.py_func, tape_bytes=size))(*args) for size in (2**30, 2**8))
    assert np.all(whole != 0)
    same(cut, whole)


def test_a_gradient_touches_no_static_stand_in():
    def k(x):
        s = x[0]
        for i in range(len(x)):
            low, high = sorted([s, x[i]])
            s = 0.9 * low + np.zeros(int(high) + 1).sum() + high
        return s

    plan = compiled.compiled(jax.grad(loopax.kernel(k)), np.ones(10_000, np.float32)).schedule
    static = [
        op.buffer.buffer for op in plan.program.body.find(ir.Alloc) if not op.buffer.buffer.is_unbounded
    ]
    assert sum(buffer.size for buffer in static) < 100_000


@loopax.kernel
def ones(n, m):
    a = np.ones((n, m), np.int8)
    a[0, 0] = 2
    return a.sum()


def test_a_local_takes_any_size_from_one_compilation(monkeypatch):
    assert ones(10, 10) == 101
    monkeypatch.setattr(frontend, "trace", None)
    assert ones(5000, 6000) == 30_000_001


def test_a_negative_or_huge_length_fails(x64):
    for n, m, message in [
        (-1, 2, "length -1"),
        (2**40, 1, "MemoryError"),
        (2**20, 2**20, "passes the limit"),
    ]:
        with fails(f"{message}(.|\n)*np.ones"):
            jax.block_until_ready(ones(n, m))
    with pytest.raises(loopax.KernelError, match="larger than any machine"):
        loopax.kernel(ones.py_func, static_argnames=["n", "m"])(2**30, 2**30)


def test_a_length_past_the_machines_memory_fails(x64):
    @loopax.kernel
    def k(n):
        wide, a = np.ones(2**31, np.int8), np.empty(n)  # the first makes indices 64 bits wide
        a[n % 5] = 2.0
        return wide[n % 7] + a[n % 5]

    assert k(100) == 3
    with fails("no memory for 8796093022208 elements of float64(.|\n)*np.empty"):
        jax.block_until_ready(k(2**43))
    assert k(100) == 3


def test_locals_that_never_live_together_share_memory():
    @loopax.kernel
    def k(n):
        u = np.ones(n, np.float32)
        u = np.cumsum(np.cumsum(np.cumsum(np.cumsum(np.cumsum(np.cumsum(u) % 2) % 2) % 2) % 2) % 2)
        return u[-1]

    HANDLER.free_kept_memory()
    for _ in range(3):
        assert k(10**6) == k.py_func(10**6)
    assert 4 * 10**6 < HANDLER.free_kept_memory() < 3 * 4 * 10**6


def test_a_gpu_states_its_capacity():
    with backends.use("ptx"):
        k = loopax.kernel(ones.py_func)
        assert k(30, 30) == 901
        with pytest.raises(Exception, match="pass the 1,048,576 that a GPU holds"):
            jax.block_until_ready(k(1025, 1024))


def test_a_kernel_that_prints_has_an_arena(capsys):
    @loopax.kernel
    def k(n):
        squares = []
        for i in range(n):
            squares.append(i * i % 1000)
        print(squares[3], squares[-1])

    k(10_000)
    assert capsys.readouterr().out == "9 1\n"


@pytest.mark.slow
def test_arrays_past_two_gibibytes():
    @loopax.kernel
    def k(step):
        out = np.zeros(2**31 + 5, np.int8)
        out[-1] = out[2**31 - step] = step
        return out

    out = np.asarray(k(3))
    assert out[-1] == out[-8] == 3 and np.count_nonzero(out) == 2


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
