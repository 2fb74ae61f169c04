"""Failures at run time, with either value of `on_error`."""

import jax
import numpy as np
import pytest
from support import backends
from support.oracles import fails, load, same

import loopax


def risky(x, i, mode):
    local = np.zeros((2, 20))
    if mode == 1:
        return x[i], 1
    if mode == 2:
        local[0, i] = 1
    if mode == 3:
        return 1.0, 7 // i + 7 % i
    if mode == 4:
        for _ in range(0, 5, i):
            local[0, 0] += 1
    assert mode != 5, f"{i} is odd, and {x[1]} is {i > 0}"
    if mode == 6:
        raise OverflowError("too much", i)
    return x[0] + local[0, 1], 2


RAISING, NAN = loopax.kernel(risky), loopax.kernel(risky, on_error="nan")
FAILURES = [
    (1, 3, 3, "IndexError: index 3 is out of bounds for axis 0 with size 3"),
    (1, -(2**31), 3, "IndexError: index -2147483648 "),
    (2, 20, 5, "IndexError: index 20 is out of bounds for axis 1 with size 20"),
    (2, 2**31 - 1, 5, "IndexError: index 2147483647 "),
    (3, 0, 7, "ZeroDivisionError"),
    (4, 0, 9, "ValueError: range"),
    (5, 7, 11, "AssertionError: 7 is odd, and 2.5 is True"),
    (6, -9, 13, "OverflowError: too much -9"),
]
X = np.array([1.5, 2.5, 3.5], np.float32)


def test_each_failure_raises_and_the_next_call_works(backend):
    f = jax.jit(jax.vmap(RAISING, (None, 0, 0)))
    for mode, i, line, message in FAILURES:
        with fails() as caught:
            chosen = np.arange(40) == 21
            jax.block_until_ready(f(X, np.where(chosen, i, 1), np.where(chosen, mode, 0)))
        text = str(caught.value)
        assert "risky" in text and __file__ in text
        if backend in ("scalar", "simd"):
            assert message in text and f"line {risky.__code__.co_firstlineno + line}," in text
        same(f(X, np.ones(40, int), np.zeros(40, int)), (np.full(40, 1.5), np.full(40, 2)))


def test_nan_spoils_only_the_items_that_fail(backend):
    modes = np.array([[mode, 0, min(mode, 2)] for mode, *_ in FAILURES])
    i = np.array([[i, i, 1] for _, i, *_ in FAILURES])
    want = np.array([[np.nan, 1.5, 2.5]] * 8), np.array([[0, 2, min(mode, 2)] for mode, *_ in FAILURES])
    mapped = jax.vmap(NAN, (None, 0, 0))
    same(mapped(X, i.ravel(), modes.ravel()), (want[0].ravel(), want[1].ravel()))
    same(jax.vmap(mapped, (None, 1, 1), 1)(X, i, modes), want)


def deposit(i, x):
    few, many = np.zeros(2), np.zeros(50, np.int32)
    few[i % 2] += 1
    many[i] += 1
    assert x[i] >= 0
    return x[i], x[i], few, many


@pytest.mark.parametrize(("batch", "count"), [(3, 40), (40, 3)])
def test_a_failure_spoils_its_own_sum(backend, batch, count):
    x = np.ones((batch, count), np.float32)
    x[1, 2] = -1
    f = loopax.grid(loopax.kernel(deposit, on_error="nan"), count, sum=(False, True, True, True))
    good = np.arange(batch) != 1
    want = (
        np.where(x < 0, np.nan, x),
        np.where(good, count, np.nan),
        np.where(good[:, None], np.bincount(np.arange(count) % 2), np.nan),
        good[:, None] * (np.arange(50) < count),
    )
    same(jax.vmap(f)(x), want)


def power(x, w, n):
    p = x
    for i in range(n):
        p *= w[i]
    return p


def test_failures_in_derivatives(backend):
    x, w, n = np.ones(20, np.float32), np.array([2, 3], np.float32), np.array([0, 1, 2, 3] * 5)
    k, want = loopax.kernel(power, on_error="nan"), np.array([1, 2, 6, np.nan] * 5)
    by_x, by_w = jax.vmap(jax.grad(k, (0, 1)), (0, None, 0))(x, w, n)
    same((by_x, by_w), (want, np.array([[0, 0], [1, 0], [3, 2], [np.nan] * 2] * 5)))
    by_x, by_w = jax.grad(lambda x, w: jax.vmap(k, (0, None, 0))(x, w, n).sum(), (0, 1))(x, w)
    same((by_x, by_w), (want, np.full(2, np.nan)))
    same(jax.jvp(lambda x: jax.vmap(k, (0, None, 0))(x, w, n), (x,), (x,)), (want, want))
    with fails("IndexError"):
        jax.jit(jax.vmap(jax.grad(loopax.kernel(power)), (0, None, 0)))(x, w, n).block_until_ready()


def test_a_failed_item_has_nan_derivatives_even_where_they_would_be_zero():
    k = loopax.kernel(lambda x, table, i: (x * table[0], table[i]), on_error="nan")
    same(jax.jacfwd(k)(1.0, X, 5), (np.nan, np.nan))


def test_a_check_stays_though_its_value_is_unused(backend):
    @loopax.kernel
    def touch(x, i):
        for k in range(i):
            _ = x[k]
        return x[0]

    with fails("IndexError"):
        touch(X, 4).block_until_ready()


def test_an_endless_loop_ends_by_failing(backend):
    @loopax.kernel(on_error="nan")
    def first_negative(x):
        i = 0
        while x[i] >= 0:
            i += 1
        return float(i)

    same(jax.vmap(first_negative)(np.array([[1, -1], [1, 1], [-1, 1]])), np.array([1, np.nan, 0]))


def test_the_outermost_kernel_decides():
    same(loopax.kernel(lambda i: RAISING(X, i, 1), on_error="nan")(3), (np.nan, 0))
    with fails("IndexError"):
        jax.block_until_ready(loopax.kernel(lambda i: NAN(X, i, 1))(3))


def test_raising_is_not_an_effect():
    assert not jax.make_jaxpr(RAISING)(X, 3, 1).effects
    assert jax.jit(lambda i: (RAISING(X, i, 1), i)[1])(3) == 3


def test_a_failure_in_a_scan(backend):
    scan = jax.jit(lambda i: jax.lax.scan(lambda c, i: (c + RAISING(X, i, 1)[0], None), 0.0, i)[0])
    assert scan(np.array([0, 1, 2])) == 7.5
    with fails("risky"):
        scan(np.array([0, 3, 2])).block_until_ready()


def test_a_gpu_never_waits_for_the_host_with_nan():
    def text(k):
        many = jax.jit(jax.vmap(k, (None, 0, None)))
        return many.trace(X, np.arange(1000), 1).lower(lowering_platforms=("cuda",)).as_text()

    assert "assert" in text(RAISING) and "assert" not in text(NAN)


def test_odd_names_and_messages(backend, tmp_path):
    source = r"""
        @loopax.kernel
        def größe(π):
            assert π != 1, "%s %n 100% \"quoted\" \\ {} \n naïve ✓"
            assert π != 2, "before\0after %s"
            assert π != 3, "✓" * 5000
            assert π != 4, "\ud800"
            assert π % 7 != 5
            return π
    """
    k = load(tmp_path / 'odd %s "näme".py', source).größe
    assert k(0) == 0
    wanted = [
        '%s %n 100% "quoted" \\ {} \n naïve ✓',
        "after %s",
        "✓✓✓",
        "AssertionError",
        "assert π % 7 != 5",
    ]
    for x, message in enumerate(wanted, 1):
        with fails() as caught:
            k(x).block_until_ready()
        assert "größe" in str(caught.value) and 'odd %s "näme".py' in str(caught.value)
        assert message in str(caught.value) or backend not in ("scalar", "simd")


def test_a_function_may_have_any_name():
    def identity(x):
        return x + 1

    for name in ("snprintf", "work", 'a"b\n@c {', "\0", ""):
        identity.__name__ = name
        with backends.use("ptx"):
            assert loopax.kernel(identity)(1) == 2
        assert loopax.kernel(identity)(1) == 2


def test_a_run_time_range_is_checked_at_both_ends(backend):
    """One lane runs such a loop without checks when its first and last index are in range."""

    @loopax.kernel(on_error="nan")
    def total(start, stop, x, y):
        s = 0.0
        for k in range(start, stop):
            s += x[k] * y[k]
        for k in range(stop):
            s += x[k + 1]
        return s

    def expected(*args):
        try:
            return total.py_func(*args)
        except IndexError:
            return np.nan

    x, y = np.arange(1, 7, dtype=np.float32), np.arange(2, 7, dtype=np.float32)
    starts, stops = np.mgrid[-7:8, -7:8].reshape(2, -1).astype(np.int32)
    found = jax.vmap(total, (0, 0, None, None))(starts, stops, x, y)
    np.testing.assert_array_equal(found, [expected(*ends, x, y) for ends in zip(starts, stops, strict=True)])
