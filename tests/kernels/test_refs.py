"""Arguments that are `jax.Ref`s."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import fails, same

import loopax

X = np.float32([1, 2, 3, 4])
N = 100_000
IS_OLDEST_JAX = jax.__version_info__ < (0, 11)


def new(x):
    return jax.new_ref(jnp.array(x))


@loopax.kernel
def smooth(state, rate):
    x, steps = state["x"], state["steps"]
    for i in range(1, len(x)):
        x[i] += rate * x[i - 1] ** 2
    x *= 2
    steps += 1


def smoothed(x, rate):
    state = {"x": jax.new_ref(x), "steps": jax.new_ref(jnp.int32(0))}
    assert smooth(state, rate) is None
    return state["x"][...], state["steps"][...]


def in_python(x, rate):
    state = {"x": np.array(x), "steps": np.array(0)}
    smooth.py_func(state, rate)
    return state["x"], state["steps"]


def test_values_and_derivatives(backend, x64):
    x, step = X.astype(float), np.array([1, -1, 2, 0.5])
    same(smoothed(jnp.array(x), 0.5), in_python(x, 0.5))
    slope = (in_python(x + 1e-6 * step, 0.5)[0] - in_python(x - 1e-6 * step, 0.5)[0]).sum() / 2e-6
    same(jax.jit(jax.grad(lambda x: smoothed(x, 0.5)[0].sum()))(x) @ step, slope, 1e-6)


def test_vmap_and_scan():
    rows = np.stack([X, -X])
    same(jax.vmap(smoothed, (0, None))(rows, 0.5)[0], np.stack([in_python(x, 0.5)[0] for x in rows]))
    state = {"x": new(X), "steps": new(0)}
    jax.lax.scan(lambda _, rate: (smooth(state, rate), None), None, np.float32([0.5, 0]))
    same((state["x"][...], state["steps"][...]), (in_python(X, 0.5)[0] * 2, 2))


def test_a_ref_that_is_only_read_can_be_shared():
    table, pick = new(X), loopax.kernel(lambda i, table: table[i])
    same(jax.vmap(pick, (0, None))(np.array([3, 0]), table), X[[3, 0]])
    same(loopax.grid(pick, 4)(table), X)


def test_views_swaps_closures_and_complex_numbers():
    log = new(np.zeros(2, np.complex64))

    @loopax.kernel
    def k(a, b, n):
        before = a + 0
        for _ in range(n):
            a, b = b, a
            tail = a[1:]
            tail += 1
            log[1] += 1j
        return before, a

    a, b = new(X), new(-X)
    grown = np.float32([0, 1, 1, 1])
    same(k(a, b, 3), (X, 2 * grown - X))
    same((a[...], b[...], log[...]), (X + grown, 2 * grown - X, np.array([0, 3j])))


@loopax.kernel
def shift(x, source, where):
    x[0] = 5
    for i in range(8):
        x[where[i]] += source[i]


def test_a_small_write_is_in_place(backend):
    x, where = new(np.ones(N, np.float32)), np.arange(8) * 3
    want = np.ones(N, np.float32)
    shift.py_func(want, want.copy(), where)
    jax.jit(lambda x: shift(x, x[...], where))(x)  # the source is the memory that is written to
    same(x[...], want)
    for platform in ("cpu", "cuda"):
        [launch] = loopax.inspect(shift, x, X.repeat(2), where, platform=platform)
        assert launch.scratch_bytes < N and not re.search(rf"(loop|map).* {N}\b", launch.ir)
    if backend != "gpu":
        address = x.unsafe_buffer_pointer()
        shift(x, want[:8], where)
        assert backend == "ptx" or x.unsafe_buffer_pointer() == address


def test_a_sweep_over_a_ref_copies_nothing(backend):
    @loopax.kernel
    def sweep(x):
        for _ in range(20):
            x[:] = x * 0.5 + 1

    x, want = new(np.zeros(N, np.float32)), np.zeros(N, np.float32)
    sweep(x), sweep.py_func(want)
    same(x[...], want)
    assert loopax.inspect(sweep, x)[0].ir.count("store(") == 1


def test_a_failure_in_place_is_the_first(backend):
    @loopax.kernel
    def k(x, y):
        x[0] += 1
        assert x[0] == 1, "ran twice"
        for i in range(32):
            assert y[i] != 7, "seven"
            assert y[i] != 3, "three"
            x[i + 1] = y[i]

    with fails("three"):
        x = new(np.zeros(N, np.int32))
        k(x, np.arange(32))
        x[...].block_until_ready()


def test_refusals():
    x = new(X)
    with pytest.raises(ValueError, match="only one reference"):
        shift(x, x, np.arange(8))
    with pytest.raises(loopax.KernelError, match=r"jax\.new_ref"):
        shift(jnp.array(X), X, np.arange(8))
    with pytest.raises(loopax.KernelError, match="grid cannot write"):
        loopax.grid(loopax.kernel(lambda i, x: x.fill(i)), 4)(x)


def scatter(x, where):
    for i in where:
        x[i] = 7


def assert_old_or_written(x, old):
    """After `scatter` at 1 and then out of range."""
    assert x[1] in (7, old[1])
    same(np.delete(x, 1), np.delete(old, 1))


@pytest.mark.parametrize("size", [4, N])
def test_a_failed_call_keeps_the_ref(backend, size):
    old = np.arange(1, size + 1, dtype=np.int32)
    x, table, k = new(old), new(X), loopax.kernel(scatter)
    address = x.unsafe_buffer_pointer()
    for call in (k, loopax.kernel(lambda _, where: scatter(x, where))):
        with fails("IndexError"):
            call(x if call is k else None, np.array([1, N]))
        assert_old_or_written(x[...], old)
    k(x, np.array([0, 1]))
    assert x[0] == x[1] == 7
    assert backend in ("ptx", "gpu") or x.unsafe_buffer_pointer() == address
    with fails("IndexError"):
        loopax.kernel(lambda table, i: table[i])(table, 9)
    same(table[...], X)


def test_a_guard_that_raises_keeps_the_ref():
    @loopax.kernel
    def withdraw(balances, k, amount):
        if balances[k] < amount:
            raise ValueError("insufficient funds")
        balances[k] -= amount

    balances = new(X)
    for call in (withdraw, loopax.on_cpu(withdraw)):
        with fails("insufficient funds"):
            call(balances, 1, 9.0)
        same(balances[...], X)


def test_a_print_that_raises_keeps_the_ref():
    def complain(value):
        if value > 1:
            raise ValueError("too large")

    @loopax.kernel
    def k(x, step):
        x[0] += step
        jax.debug.callback(complain, x[0])
        return {"b": x[0], "a": step}

    same(k(x := new(X), -1.0), {"a": -1, "b": 0})
    with fails("too large"):
        k(x, 5.0)
    assert x[...].tolist() == [0, 2, 3, 4]


@backends.mostly("simd")
@pytest.mark.parametrize(("size", "dtype"), [(4, np.int32), (4, np.float32), (1000, np.int32)])
def test_nan_spares_a_ref(backend, size, dtype):
    old, k = np.arange(1, size + 1, dtype=dtype), loopax.kernel(scatter, on_error="nan")
    for call in (k, jax.jit(k)):
        call(x := new(old), np.array([1, N]))
        assert_old_or_written(x[...], old)
    axis = int(not IS_OLDEST_JAX)  # which cannot write to a Ref that is mapped along a later axis
    both = new(np.stack([old, -old], axis))
    jax.vmap(k, (axis, 0))(both, np.array([[0, 2], [1, N]]))
    right, failed = np.moveaxis(both[...], axis, 0)
    same(right[:4], np.array([7, 2, 7, 4]))
    assert_old_or_written(failed, -old)


def test_a_cpu_section_takes_refs():
    @loopax.kernel
    def square(r):
        r[0] *= r[0]

    def f(x):
        r, other = jax.new_ref(x), jax.new_ref(2 * x)
        loopax.on_cpu(square)(r)
        before = loopax.on_cpu(lambda: (other[0], square(other))[0])()
        return r[0] + other[0] + before

    x = jnp.array([3.0, 1.0])
    assert f(x) == jax.jit(f)(x) == 51
    assert jax.grad(f)(x).tolist() == [32, 0]
    assert jax.vmap(f)(jnp.stack([x, -x])).tolist() == [51, 39]


def test_an_operand_from_a_failed_call_does_not_spoil_the_ref():
    @jax.jit
    def late(m):  # large enough for XLA to run it in the background
        return loopax.kernel(lambda table, i: table[i])(np.arange(2), (m @ m).sum().astype(int))[None]

    x = new(X)
    with fails("IndexError"):
        loopax.kernel(scatter)(x, late(jnp.ones((99, 99))))
    same(x[...], X)


@pytest.mark.skipif(IS_OLDEST_JAX, reason="it has views of Refs only under jit")
def test_views_of_a_ref():
    @loopax.kernel
    def bump(r):
        part = r.at[1:]
        old = part[...]
        part[0] += 1
        return old.sum()

    ref, expected = jax.new_ref(jnp.zeros((3, 4))), np.zeros((3, 4))
    for column in (2, 0, 2):
        assert bump(ref.at[:, column]) == expected[1:, column].sum()
        expected[1, column] += 1
    jax.jit(lambda r: bump(r.at[0]))(ref)
    expected[0, 1] += 1
    np.testing.assert_array_equal(ref[...], expected)
    row, column = ref.at[0], ref.at[:, 0]
    with pytest.raises(loopax.KernelError, match="two views"):
        loopax.kernel(lambda: bump(row) + column[0])()
