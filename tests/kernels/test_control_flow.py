"""Statements, against plain Python, on items that take different paths."""

import itertools

import jax
import numpy as np
from support.oracles import agrees, same

import loopax

rng = np.random.default_rng(0)
ROWS = rng.integers(-4, 9, (37, 6)).astype(np.int32)
SMALL = rng.integers(0, 7, 37).astype(np.int32)


def test_exits_and_loop_else(backend):
    @loopax.kernel
    def walk(x, n):
        trace, i, j = 0, -1, -1
        for i in range(n):
            if x[i] < 0:
                continue
            j = 0
            while j < x[i]:
                j += 1
                if j == 2:
                    continue
                if j + i == 6:
                    break
                if j == 7:
                    return trace, -i, -j
                trace += j
            else:
                trace += 100
                if x[i] == 3:
                    break
                continue
            trace += 1000
        else:
            trace += 10_000
        return trace, i, j

    agrees(walk, ROWS, SMALL)
    agrees(walk, ROWS, np.int32(5), in_axes=(0, None))


def test_exits_from_deep_inside_and_from_helpers(backend):
    @loopax.kernel
    def find(x, wanted):
        for i in range(len(x)):
            for j in range(i):
                for k in range(j):
                    if x[i] + x[j] + x[k] == wanted:
                        return i, j, k
        return -1, -1, -1

    @loopax.kernel
    def search(x, n):
        while True:
            i, j, k = find(x, n)
            if i < 0:
                break
            if k > 0:
                return n, i, j
            n += 3
        for step in (1, 2, 3):
            if x[step] == 0:
                break
            if x[step] < 0:
                continue
            n += step
        else:
            n = -n
        return n, i, k

    agrees(search, ROWS, SMALL)


def test_a_variable_keeps_the_value_that_it_had_when_its_item_left(backend):
    @loopax.kernel
    def leave(x, n):
        a, b, c, uniform, last = 1, 2, 3, 0, -1
        for i in range(20):
            a, b, c = b, c, a
            uniform += 2
            if i >= n:
                break
            if x[i] > 2:
                last = uniform
            uniform += 1
        count = 0
        for _ in range(uniform):
            count += 1
        return a, b, c, uniform, last, count, i

    agrees(leave, ROWS, SMALL)


def test_ranges(backend):
    @loopax.kernel
    def visit(start, stop, step):
        count, first, last, backwards, paired = 0, 0, 0, 0, 0
        for i in range(start, stop, step):
            first = first if count else i
            count, last = count + 1, i
        for position, i in enumerate(reversed(range(start, stop, step)), 1):
            backwards ^= i >> position
        for i, j in zip(range(start, stop, step), range(3, 0, -1), strict=False):
            paired ^= i >> j
        return count, first, last, backwards, paired

    top = 2**31 - 1
    cases = [*itertools.product((-5, 0, 4), (-6, 0, 4, 7), (-3, -1, 1, 2, 100))]
    cases += [(top - 3, top, 2), (-top - 1, top, 2**30), (top, -top - 1, -top - 1), (2 - top, -top - 1, -2)]
    agrees(visit, *np.array(cases, np.int32).T)


def test_a_range_is_fixed_when_its_loop_starts(backend):
    @loopax.kernel
    def meddle(n, unsigned, narrow):
        total = 0
        for i in range(n):
            n -= 1
            total += i
            i += 10
            total += i
        for i in range(unsigned, -2, -1):
            total += i
        for i in range(narrow):
            total += i * 100
        return total, n

    agrees(meddle, SMALL, SMALL.astype(np.uint32), (SMALL * 20).astype(np.int8))


def test_iteration(backend):
    @loopax.kernel
    def iterate(m, x):
        total = 0
        for i, (row, weight) in enumerate(zip(m, reversed(x), strict=False)):
            for value in row:
                total += i * value * weight
        for di, dj in ((0, 1), (1, -1)):
            total += m[di, dj]
        first, *middle, last = x
        live = x.copy()
        for i, value in enumerate(live):  # it sees the writes
            if i + 1 < len(live):
                live[i + 1] += value
        return total, first + last + middle[1], live

    agrees(iterate, rng.integers(-9, 9, (37, 4, 3)).astype(np.int32), ROWS)


def test_short_circuits(backend):
    @loopax.kernel
    def bump(calls, value):
        calls[0] += 1
        return value

    @loopax.kernel
    def lazy(x, i, d):
        calls = np.zeros(1, np.int32)
        return (
            i < len(x) and x[i] > 0,
            i >= len(x) or x[i] > 0,
            0 <= i < len(x) > x[i],
            x[i] if i < len(x) else -1,
            d and 12 // d,
            d or i or 5,
            not d,
            0 < bump(calls, d) < bump(calls, 4) < 9,
            calls[0],
        )

    agrees(lazy, ROWS, SMALL * 2, SMALL[::-1])


def test_order_of_evaluation(backend):
    @loopax.kernel
    def take(a):
        a[0] += 1
        return a[0] % 6

    @loopax.kernel
    def order(x, i):
        a, i = x.copy(), i % 6
        i, a[i] = (i + 1) % 6, 50
        a[i], a[0] = a[0], a[i]
        a[take(a)] = take(a)
        a[0] += take(a)
        before = a[0] + take(a) * a[0]
        j = a[j] = take(a)
        a[take(a)] += 7
        return a, before, j

    agrees(order, ROWS, SMALL)


def test_conditions_known_at_trace_time_fold_away():
    @loopax.kernel(static_argnames="mode")
    def choose(x, weights=None, mode="first"):
        if weights is not None and mode == "weighted":
            return x[0] * weights[0]
        if x.ndim == 2 and x.shape[1] > 1:
            return x[0, 1]
        if x.dtype == np.int32:
            return x
        return x[0] if len(x) else -1.0

    x = np.array([2.0, 3.0])
    got = choose(x), choose(x, x, "weighted"), choose(x[None]), choose(np.array([4, 5])), choose(x[:0])
    same(got, (2, 4, 3, np.array([4, 5]), -1))


def test_inactive_items_never_fault(backend):
    @loopax.kernel
    def guarded(table, i, d):
        local, out = np.zeros(40, np.int32), 0
        if 0 <= i < len(table):
            local[i] = table[i]
            out += local[i]
        if d != 0 and d != -1:
            out += i // d + i % d
            assert d != 0
        while 0 <= i < len(table):
            out += table[i]
            i += 2**30 if d else 1
        if d > 1000:
            out += table[10**9] // (len(table) - 6)
            raise ValueError("no item gets here")
        return out, local

    pairs = itertools.product((-(2**31), -7, 0, 5, 6, 41, 2**31 - 1), (0, -1, 3))
    i, d = np.array(list(pairs), np.int32).T
    agrees(guarded, ROWS[0], i, d, in_axes=(None, 0, 0))
    agrees(guarded, ROWS[:21], i, d)


def test_items_past_the_end_of_the_batch_never_run(backend):
    @loopax.kernel
    def halve(n):
        assert n > 0
        steps = 0
        while n != 1:  # endless for a padding of zeros
            n //= 2
            steps += 1
        return steps + 100 // n

    assert jax.vmap(halve)(np.array([1, 8, 5])).tolist() == [100, 103, 102]


def test_tuples_and_dicts_pass_through_loops():
    @loopax.kernel
    def carry(x, n):
        pair, state = (0, 1), {"b": 0, "a": 1}
        for i in range(n):
            pair = (pair[1] + x[i], pair[0])
            state = {"b": state["b"] + x[i], "a": state["a"] * 2}
        first, second = state.values()
        return pair, first, second

    agrees(carry, ROWS, SMALL)


def test_inner_functions_see_the_latest_values():
    @loopax.kernel
    def count(x, n):
        def more():
            return k < n

        k = total = 0
        while more():
            total += sum(x[k] for k in range(2)) * k
            k += 1
        return total, k

    agrees(count, ROWS, SMALL)


def test_what_a_branch_learns_of_a_widened_integer_ends_with_it(x64):
    @loopax.kernel
    def k(w):
        wide, total = np.int64(w), 0
        if w >= 5:
            assert wide + 2**40 < 2**40 + 10
            total = 1
        return total, min(wide, 3)

    for w in np.int32([0, 5, 6, 9]):
        same(k(w), k.py_func(w))
