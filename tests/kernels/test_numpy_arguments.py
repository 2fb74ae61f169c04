"""In a direct call, a kernel writes to NumPy arrays as plain Python does."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracles import fails, same

import loopax

X = np.random.default_rng(0).normal(size=300)


def as_python(k, make):
    """`make` gives the arrays that own the memory, and the arguments."""
    (got, args), (want, others) = make(), make()
    same(k(*args), k.py_func(*others), 1e-6)
    same(got, want)


@loopax.kernel
def accumulate(a):
    for i in range(1, len(a)):
        a[i] += a[i - 1]


@loopax.kernel
def add(a, b):
    a += b
    return a.sum()


@pytest.mark.parametrize("is_wide", [False, True])
def test_every_bit_is_pythons(backend, is_wide):
    with jax.enable_x64(is_wide):
        for x in (X, (X * 1e15).astype(int), np.float32(X[:5]), X[:5] * (1 + 2j)):
            as_python(accumulate, lambda x=x: (a := x.copy(), [a]))


def test_what_is_not_written_keeps_its_bits_with_x64_off():
    @loopax.kernel
    def clear(a, i):
        a[i] = 0

    with jax.enable_x64(False):
        for x in ([1e-60, 1e300, 1 + 1e-15], [2**32, 2**62 + 1, -1], [True, True], np.float16([1, 2]), []):
            if len(x):
                as_python(clear, lambda x=x: (a := np.array(x), [a, 0]))
            as_python(loopax.kernel(lambda a: a.fill(1)), lambda x=x: (a := np.array(x), [a]))


def test_updates_views_helpers_and_pytrees():
    def center(row):
        row -= row[0]

    @loopax.kernel
    def k(state, x, n):
        for row in state["m"]:
            center(row)
        p, q = state["pair"]
        for _ in range(n):
            p, q = q, p
            p += x
        x = x + 1
        return p, x

    def make():
        owners = [np.float32([[1, 3], [2, 7]]), np.float32([1, 2]), np.float32([5, 3]), np.float32([1, -1])]
        owners[3].flags.writeable = False
        return owners, [{"pair": owners[1:3], "m": owners[0]}, owners[3], 3]

    as_python(k, make)


def test_the_kind_of_array_decides_in_each_call():
    for _ in range(2):
        a, fixed = np.float32([1, 2]), jnp.float32([1, 2])
        assert (add(fixed, 1.0), add(a, 1.0), add(fixed, a)) == (5, 5, 8)
        assert (a.tolist(), fixed.tolist()) == ([2, 3], [1, 2])
        assert jax.jit(add)(a, 1.0) == 7 and a.tolist() == [2, 3]


@loopax.kernel
def through_reshapes(a):
    a[0, 1] = -1
    a.ravel()[2] = -2
    a.reshape(-1)[3] = -3
    a.T.reshape(-1)[1] = -4
    a[:, ::2].reshape(-1)[0] = -5
    return a.sum()


def test_layouts_give_views_where_numpy_does():
    rows = [np.s_[:3], np.s_[::2], np.s_[2::-1]]
    columns = [np.s_[:3], np.s_[::2], np.s_[2::-1], np.s_[:-4:-1]]
    cases = list(itertools.product([(6, 6), (5, 3), (5, 4), (6, 5), (6, 40)], "CF", rows, columns))
    for k in np.random.default_rng(0).permutation(len(cases))[: int(os.environ.get("LOOPAX_PROGRAMS", 8))]:
        shape, order, *index = cases[k]
        whole = np.arange(np.prod(shape), dtype=float).reshape(shape).copy(order)
        as_python(through_reshapes, lambda m=whole, index=index: (m := m.copy("K"), [m[*index]]))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T.ravel(),
        lambda a: a.T.reshape(-1),
        lambda a: np.ascontiguousarray(a.T),
        lambda a: np.asarray(a, np.float64).T.ravel(),
        lambda a: np.asarray(a, float),
        lambda a: a.astype(np.float64, copy=False),
    ],
)
def test_a_view_that_only_the_real_dtype_and_order_show(view):
    def bump(a, n):
        v, other = view(a), view(a).copy()
        for _ in range(n):
            v, other = other, v
        other += 1

    with jax.enable_x64(False):
        as_python(loopax.kernel(bump), lambda: (a := X[:6].reshape(2, 3).copy("F"), [a, 1]))


def test_shared_memory_is_right_or_refused():
    @loopax.kernel
    def shift(source, target):
        for i in range(1, len(source)):
            target[i] = source[i - 1]

    as_python(shift, lambda: (a := np.arange(6.0), [a, a]))
    as_python(shift, lambda: (a := np.arange(6.0), [a[::2], a[1::2]]))
    as_python(shift, lambda: (a := np.arange(12.0), [a[:6], a[6:]]))
    a = np.arange(6.0)
    repeated = np.lib.stride_tricks.as_strided(a, (5,), (0,))
    around = loopax.kernel(lambda target: shift(a, target))
    for call in (lambda: shift(a[1:], a[:-1]), lambda: shift(np.ones(5), repeated), lambda: around(a)):
        with pytest.raises(loopax.KernelError, match="reach in another way"):
            call()
    assert a.tolist() == list(range(6))


def test_a_read_only_array_raises():
    accumulate(a := X.copy())
    a.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        accumulate(a)


def test_a_failure_leaves_old_or_written_values(backend):
    def scatter(a, where):
        for i in where:
            a[i] = 7

    for x in (X, X[:4]):
        with fails("IndexError"):
            loopax.kernel(scatter)(a := x.copy(), np.array([1, 999]))
        loopax.kernel(scatter, on_error="nan")(b := x.copy(), np.array([1, 999]))
        for after in (a, b):
            assert after[1] in (7, x[1])
            same(np.delete(after, 1), np.delete(x, 1))


def test_a_transformation_refuses_the_write():
    a, ones = np.float32([1, 2]), jnp.ones(2)
    for call in (lambda: accumulate(ones), lambda: jax.jit(accumulate)(a), jax.jit(lambda: accumulate(a))):
        with pytest.raises(loopax.KernelError, match=r"(?s)read-only.*a\[i\] \+=.*jax\.new_ref") as caught:
            call()
        assert caught.type is loopax.KernelError
    for call in (lambda: jax.vmap(add, (None, 0))(a, ones), lambda: jax.grad(add, 1)(a, 1.0)):
        with pytest.raises(loopax.KernelError, match=r"`a = a \+ b`"):
            call()
    with pytest.raises(loopax.KernelError, match="grid cannot write"):
        loopax.grid(loopax.kernel(lambda i, a: add(a, i)), 2)(a)
    assert a.tolist() == [1, 2]


def test_static_sizes_prints_inspect_and_disable_jit(capsys):
    @loopax.kernel
    def k(a, n):
        a[n] += 1
        print(a[n])
        return np.ones(n)

    as_python(k, lambda: (a := np.arange(4.0), [a, 2]))
    assert capsys.readouterr().out.split() == ["3.0", "3.0"]
    assert "store" in loopax.inspect(accumulate, X)[0].ir
    with jax.disable_jit():
        as_python(accumulate, lambda: (a := X[:3].copy(), [a]))
