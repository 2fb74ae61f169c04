"""Local arrays, views and aliases. Small ones live in registers, and take other paths than large ones."""

import contextlib

import jax
import numpy as np
import pytest
from support.oracles import agrees, same

import loopax

sizes = pytest.mark.parametrize("size", [3, 40])


def items(size, count=21):
    rng = np.random.default_rng(size)
    return rng.integers(-9, 10, (count, size)).astype(np.int32), rng.integers(0, 7, count).astype(np.int32)


def test_constructors(backend):
    @loopax.kernel
    def make(x, n):
        made = [
            *(np.zeros((2, 3)), np.ones(20, np.int8), np.full((2, 2), n), np.full(3, 1.5), np.full(2, True)),
            *(np.zeros_like(x), np.ones_like(x, dtype=np.float32), np.full_like(x, 2.9), x.copy()),
            *(np.array([n, 2, x[0]]), np.array([[1.5, n], [0, 1]]), np.array(x), np.array([x, x])),
        ]
        for a in made:
            a[n % len(a)] = 0
        return made, np.empty_like(x).shape[0]

    made, _ = agrees(make, *items(3))
    assert [a.dtype for a in made[:5]] == [np.float32, np.int8, np.int32, np.float32, np.bool_]


@sizes
def test_swapped_buffers(backend, size):
    @loopax.kernel
    def rotate(x, n):
        old, previous, current = np.ones_like(x), x.copy(), np.zeros_like(x)
        first = previous
        for step in range(n):
            for i in range(len(x)):
                current[i] = previous[i - 1] + old[i] + step
            if current[0] % 2:
                previous, current = current, previous
            else:
                old, previous, current = previous, current, old
        first[-1] += 1000
        return old, previous, current, first

    agrees(rotate, *items(size))


@sizes
def test_names_alias(backend, size):
    @loopax.kernel
    def either(a, b, flag):
        if flag:
            return a
        b[0] += 1
        return b

    @loopax.kernel
    def alias(x, n):
        a, b = x.copy(), np.zeros_like(x)
        c = a if n % 2 else b
        d = either(c, a, n > 3)
        c[1] += 10
        seen = a[1], b[1], d[1]
        a[2] = 20
        d[n % 3] -= c[2]
        c += 1
        c += d
        e = c
        c = c + 1
        c[0] = 99
        return a, b, c, d, e, seen

    agrees(alias, *items(size))


@sizes
def test_arrays_made_in_a_loop_are_distinct(backend, size):
    @loopax.kernel
    def keep_best(x, n):
        best = previous = np.zeros_like(x)
        for step in range(n):
            fresh = np.zeros_like(x)
            fresh[step % len(x)] += previous[(step - 1) % len(x)] + x[step % len(x)]
            if x[step % len(x)] > 0:
                best = fresh
            if x[step % len(x)] == -3:
                continue
            if x[step % len(x)] < -7:
                return fresh, best
            previous[0] += 1
            previous = fresh
        return best, previous

    agrees(keep_best, *items(size))


@sizes
def test_views(backend, size):
    @loopax.kernel
    def scale(row, factor):
        for i in range(len(row)):
            row[i] *= factor

    @loopax.kernel
    def views(x, n):
        m = np.zeros((3, len(x)), np.int32)
        m[0] = x
        above, below = m[0], m[n % 2 + 1]
        for step in range(n):
            below[step % 3] += above[-1] + 1
            above, below = below, above
        scale(m[n % 3], 2)
        scale(m[:, -1], 3)
        m[0], m[1] = m[1], m[0]  # as in NumPy, this is no swap
        side = m[2] if n > 2 else m[0, ::-1]
        side[1] = 7
        m[2, 1:] += m[2, :-1]
        m[-1][-2] -= 5
        return m, above, side

    agrees(views, *items(size))


@sizes
def test_arguments_meet_locals(backend, size):
    @loopax.kernel
    def smooth(x, y, n):
        source = x if n % 2 else y
        picked = source[n % 3]
        for _ in range(n // 2):
            out = np.empty_like(x)
            for i in range(len(x)):
                out[i] = source[i] + source[i - 1]
            source = out
        return source, picked

    x, n = items(size)
    agrees(smooth, x, x[3], n, in_axes=(0, None, 0))


def test_augmenting_an_argument_rebinds_it(backend):
    @loopax.kernel
    def shift(x):
        original = x
        x += 1
        return x, original

    with pytest.warns(UserWarning, match="would also reach `original`"):
        same(jax.jit(shift)(np.arange(3)), (np.arange(1, 4), np.arange(3)))


def test_stores_convert_as_in_numpy(backend):
    @loopax.kernel
    def store(x):
        whole, flags = np.zeros(2, np.int32), np.zeros(2, np.bool_)
        whole[0], flags[0] = x, x
        whole[1] += x * 2
        return whole, flags

    agrees(store, np.array([-1.75, 0, 0.25, 2.5], np.float32))


def test_every_element_width_with_indices_from_data(backend, x64):
    @loopax.kernel
    def permute(rows, tables, order):
        outs = [np.zeros_like(row) for row in rows]
        for out, row, table in zip(outs, rows, tables, strict=True):
            for i, j in enumerate(order):
                out[j] = row[i] + row[j] + table[j]
        return outs

    x, _ = items(19)
    rows = [(x % 3).astype(dtype) for dtype in (np.bool_, np.uint8, np.int16, np.float32, np.float64)]
    order, tables = np.argsort(x).astype(np.int8) - 19, [row[0] for row in rows]
    got = jax.vmap(permute, (0, None, 0))(rows, tables, order)
    for i in range(len(x)):
        same([y[i] for y in got], permute.py_func([row[i] for row in rows], tables, order[i]))


def test_a_local_larger_than_any_stack(backend):
    @loopax.kernel
    def far(i):
        a = np.zeros(3_000_000, np.int32)
        a[i] = i
        a[-1] += 1
        return a[i] + a[i - 1] + a[-1]

    agrees(far, np.array([0, 5, 2_999_999], np.int32))


def test_results_may_repeat_and_be_arguments(backend):
    @loopax.kernel
    def echo(x, n):
        a = x.copy()
        a[n] = 0
        return a, a, a[1:], x, n, 3, np.zeros(40)

    agrees(echo, *items(40))


def test_empty_arrays(backend):
    @loopax.kernel
    def nothing(x, m, n):
        total, y = 0.0, x.copy()
        for value in x:
            total += value
        for row in m:
            total += len(row) + 1
        if n < 0:
            y[n] = x[n]
        return total, y, np.zeros((0, 3)), m[1]

    agrees(nothing, np.zeros((5, 0), np.float32), np.zeros((5, 2, 0), np.float32), np.arange(5))


def test_a_sort_and_a_stack(backend):
    @loopax.kernel
    def quicksort(x):
        a, stack, top = x.copy(), np.zeros((len(x), 2), np.int32), 1
        stack[0, 1] = len(a) - 1
        while top:
            top -= 1
            low, high = stack[top]
            if low >= high:
                continue
            split = low
            for i in range(low, high):
                if a[i] < a[high]:
                    a[i], a[split] = a[split], a[i]
                    split += 1
            a[split], a[high] = a[high], a[split]
            stack[top], stack[top + 1] = (low, split - 1), (split + 1, high)
            top += 2
        return a

    x, _ = items(50, 70)
    same(jax.vmap(quicksort)(x), np.sort(x))


def test_an_array_of_no_axes_aliases_or_is_refused():
    @loopax.kernel
    def bump(x):
        total = np.zeros(())
        alias = total
        alias += x
        return total

    with contextlib.suppress(loopax.KernelError):
        assert bump(2.0) == 2


@sizes
def test_a_number_is_written_through_a_mask(size):
    @loopax.kernel
    def f(x):
        y = x.copy()
        y[y > 1] = -1
        return y, sum(v for v in y.reshape(1, -1).T.flat)

    x = np.arange(size, dtype=np.float32) % 5
    same(f(x), f.py_func(x))


def test_a_reshape_is_a_view_on_the_paths_where_numpys_is():
    def flipped(x, n):
        u = x.copy()
        for _ in range(n):
            u = u.T
        flat, split = u.reshape(-1), u.reshape(2, 3, 1, 6)
        flat[1] = -1
        split[1, 2, 0, 3] = -2
        u[2, 4] = -3
        return u, flat, split

    def relaxed(x, n):
        u = x.copy()
        for _ in range(n):
            u = u.T * 0.5 + 1
        return u.reshape(-1)

    x = np.arange(36, dtype=np.float32).reshape(6, 6)
    for n in range(3):
        same(loopax.kernel(relaxed)(x, n), relaxed(x, n))
        for got, wanted in zip(loopax.kernel(flipped)(x, n), flipped(x, n), strict=True):
            np.testing.assert_array_equal(got, wanted)
