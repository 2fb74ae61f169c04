"""Recursion whose depth the data decides, against plain Python."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
from support import backends, compiled
from support.oracles import agrees, check_derivatives, fails, same

import loopax
from loopax._src import ir
from loopax._src.frontend import calls

rng = np.random.default_rng(0)


def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def _quicksort(a, low, high):
    if low < high:
        pivot, i = a[high], low
        for j in range(low, high):
            if a[j] < pivot:
                a[i], a[j] = a[j], a[i]
                i += 1
        a[i], a[high] = a[high], a[i]
        _quicksort(a, low, i - 1)
        _quicksort(a, i + 1, high)


def in_place(x):
    a = x.copy()
    before = a * 2  # it must not see the sort
    _quicksort(a, 0, len(a) - 1)
    return a + before


def _simpson(f, a, b, whole, tolerance):
    m = (a + b) / 2
    left, right = ((q - p) / 6 * (f(p) + 4 * f((p + q) / 2) + f(q)) for p, q in ((a, m), (m, b)))
    if abs(left + right - whole) < tolerance:
        return left + right
    return _simpson(f, a, m, left, tolerance / 2) + _simpson(f, m, b, right, tolerance / 2)


def closure(x):
    return _simpson(lambda t: np.sin(x[0] * t) * np.exp(x[1] * t), 0, 1 + x[2] ** 2, 0.0, 1e-4)


def within_itself(x):
    def row(s):
        return _simpson(lambda t: np.cos(x[0] * s * t), 0.0, 2.0, 0.0, 1e-2)

    return _simpson(row, 0.0, x[1] ** 2 + 1, 0.0, 1e-2)


def _merge_sort(x):
    if len(x) <= 1:
        return x.copy()
    left, right = _merge_sort(x[: len(x) // 2]), _merge_sort(x[len(x) // 2 :])
    out, i, j = np.empty(len(x)), 0, 0
    for k in range(len(x)):
        if j == len(right) or (i < len(left) and left[i] <= right[j]):
            out[k], i = left[i], i + 1
        else:
            out[k], j = right[j], j + 1
    return out


def new_arrays(x):
    return (_merge_sort(x[: 3 + int(x[0] > 0) * 4]) ** 3)[:3].sum() + _merge_sort(x[x > -9])[2]


def _reverse_halves(a):
    if len(a) > 1:
        a[0], a[-1] = a[-1] * 1.5, np.sin(a[0])
        middle = a[1:] + 1  # the calls below change `a`
        _reverse_halves(a[: len(a) // 2])
        _reverse_halves(a[len(a) // 2 :])
        a[0] += middle[0]


def views(x):
    a = x.copy()
    _reverse_halves(a[int(x[0] > 0) :])
    return a


def _swapping(a, b, n):
    if n == 0:
        return a, b
    own = np.sin(a) + b[::-1]
    b[n % 3] *= 0.5
    p, q = _swapping(own, a, n - 1)
    p[0] += own[1]
    return (q, p) if n % 3 else (p, p)


def aliased_results(x):
    a, b = x[:3].copy(), x[3:6].copy()
    p, q = _swapping(a, b, int(abs(x[6]) * 5))
    p[1] *= 2
    return p + 2 * q + 3 * a + 4 * b


def in_a_loop(x):
    best, visits = 0.0, 0

    def search(start, total):
        nonlocal best, visits
        best = max(best, np.sin(total))
        for k in range(start, len(x)):
            if x[k] < -1:
                break
            if k % 3 != 1:
                search(k + 1, total + x[k])
        visits += 1

    search(0, 0.0)
    return best * visits


def _even(x, n):
    return x if n <= 0 else _odd(np.sin(x), n - 1) * x


def _odd(x, n):
    if n % 4 == 1 and n > 0:
        return _odd(x + 1, n - 2) + _even(x, n - 3)
    return x * x if n <= 0 else _even(x * 1.1, n - 1)


def mutual(x):
    return _even(x[0], int(abs(x[1]) * 9) + 2)


def _collect(x, low, high, found):
    if high - low == 1:
        if x[low] > -0.5:
            found.append(x[low] * len(found))
        return 0
    own = [x[low]]
    for k in range(high - low):
        own.append(own[-1] * 0.5 + x[low + k])
    depth = _collect(x, low, (low + high) // 2, found)
    depth = max(depth, _collect(x, (low + high) // 2, high, found))
    found.append(own[-1])
    return depth + 1


def lists(x):
    found = []
    found.append(1.0)
    return _collect(x, 0, 5 + int(x[0] > 0), found) * np.sum(np.array(found) ** 2)


Ray = collections.namedtuple("Ray", "at colour")


def _bounce(ray, n):
    glow = jax.nn.relu(np.asarray(ray.colour))
    if n <= 0 or abs(ray.at) > 3:
        return Ray(ray.at, glow + 0)
    deeper = _bounce(Ray(ray.at * 1.5 + 0.1j, ray.colour[::-1] * 0.9), n - 1)
    return Ray(deeper.at * ray.at, deeper.colour * ray.colour + glow)


def records(x):
    ray = _bounce(Ray(x[0] + 0j, x[1:4] * 1), 40)
    return ray.at.imag * 1e-3 + ray.colour.sum()


CASES = [
    in_place,
    closure,
    within_itself,
    new_arrays,
    views,
    aliased_results,
    in_a_loop,
    mutual,
    lists,
    records,
]


@pytest.mark.parametrize(
    "f", [f for f in CASES if f not in (within_itself, lists, new_arrays, records, mutual)]
)
def test_values(f, x64):
    with backends.use("scalar"):
        agrees(loopax.kernel(f), rng.normal(size=(6, 8)), rtol=1e-11)


@pytest.mark.parametrize(
    ("backend", "f"),
    [
        pytest.param(name, f, marks=[pytest.mark.slow] * ((name, f) != ("scalar", mutual)))
        for f in CASES
        for name in backends.NAMES
    ],
    indirect=["backend"],
)
def test_derivatives(backend, f, x64):
    check_derivatives(loopax.kernel(f), np.random.default_rng(1).normal(size=(5, 8)))


def power(x, n):
    if n == 0:
        return 1.0
    half = power(x, n // 2)
    return half * half * (x if n % 2 else 1)


@pytest.mark.slow
def test_derivatives_of_higher_order(x64):
    k = loopax.kernel(power)
    assert jax.grad(jax.grad(jax.grad(k)))(1.5, 7) == 7 * 6 * 5 * 1.5**4


def test_a_grid_and_a_loop_of_calls_stay_parallel(backend):
    @loopax.kernel
    def each(ns):
        out = np.zeros(len(ns), np.int32)
        for i in range(len(ns)):
            out[i] = fib(ns[i])
        return out

    want = np.array([fib(n) for n in range(20)])
    same(loopax.grid(loopax.kernel(fib), 20)(), want)
    same(each(np.arange(20)), want)
    if backend == "scalar":
        with backends.use("simd"):
            assert compiled.compiled(each, np.arange(20), lanes=1).schedule.forks


def chain(x, n):
    return x if n == 0 else chain(x, n - 1) + 1


def test_a_million_calls_deep(x64):
    assert jax.value_and_grad(loopax.kernel(chain))(0.5, 10**6) == (10**6 + 0.5, 1)


@pytest.mark.parametrize(("name", "limit"), [("scalar", 2**23), ("ptx", 2**10)])
def test_an_endless_recursion_fails_at_its_line(name, limit):
    with backends.use(name):
        k = loopax.kernel(chain)
        assert k(0.0, limit - 1) == limit - 1
        with pytest.raises(Exception, match=r"RecursionError(.|\n)*in chain"):
            jax.block_until_ready(k(0.0, -1))
    same(
        jax.vmap(loopax.kernel(chain, on_error="nan"))(np.zeros(2), np.array([-1, 2])), np.array([np.nan, 2])
    )


def test_a_failure_deep_down_names_its_line():
    def walk(links, i):
        return 0 if i < 0 else walk(links, links[i]) + 1

    with fails(r"index 7 is out of(.|\n)*links\[i\]"):
        jax.block_until_ready(loopax.kernel(walk)(np.array([1, 2, 7]), 0))


def test_prints_come_in_pythons_order(capsys):
    def hanoi(n, source, target):
        if n > 0:
            hanoi(n - 1, source, 3 - source - target)
            print(n, source, target)
            hanoi(n - 1, 3 - source - target, target)

    hanoi(3, 0, 2)
    want = capsys.readouterr().out
    loopax.kernel(hanoi)(3, 0, 2)
    jax.effects_barrier()
    assert capsys.readouterr().out == want


def test_a_numpy_argument_is_sorted_in_place():
    x = rng.normal(size=1000).astype(np.float32)
    want = np.sort(x)
    loopax.kernel(_quicksort)(x, 0, 999)
    same(x, want)


def test_a_short_static_recursion_is_inlined():
    k = loopax.kernel(lambda x: power(x, 13))
    assert not compiled.compiled(k, 2.0).schedule.program.body.has(ir.Loop)


def endless(n):
    return endless(n - 1) + 1


def longer(items, n):
    return len(items) if n == 0 else longer((*items, n), n - 1)


def linked(n):
    return None if n == 0 else (n, linked(n - 1), linked(n // 2))


def deeper(x, n):
    return x if n == 0 else np.ones(2) * deeper(x, n - 1)


@pytest.mark.parametrize(
    ("f", "args", "message"),
    [
        (endless, (3,), "never returns"),
        (longer, ((), 3), "`items` is a tuple of \\d+ in one call"),
        (linked, (3,), "nests tuples"),
        (deeper, (1.0, 3), "result is a scalar"),
    ],
)
def test_refusals(f, args, message):
    with pytest.raises(loopax.KernelError, match=message):
        jax.jit(loopax.kernel(f))(*args)


class Node:
    def __init__(self, key):
        self.key, self.left, self.right = key, None, None

    def total(self, depth=1):
        below = sum(child.total(depth + 1) for child in (self.left, self.right) if child is not None)
        return np.sin(self.key * depth) + below


def _insert(node, key):
    if node is None:
        return Node(key)
    if key < node.key:
        node.left = _insert(node.left, key)
    else:
        node.right = _insert(node.right, key)
    return node


def search_tree(x):
    root = None
    for key in x:
        root = _insert(root, key)
    return root.total()


@dataclasses.dataclass(frozen=True)
class Tree:
    value: float
    left: object
    right: object


def _build(x, low, high):
    if low >= high:
        return None
    middle = low + int(abs(x[low]) * 7) % (high - low)
    return Tree(x[middle], _build(x, low, middle), _build(x, middle + 1, high))


def _fold(tree):
    return 0.1 if tree is None else tree.value * _fold(tree.left) + np.cos(_fold(tree.right))


def frozen_tree(x):
    return _fold(_build(x, 0, len(x)))


class Cell:
    def __init__(self, low, high):
        self.low, self.high, self.mass, self.points, self.children = low, high, 0.0, [], []

    def add(self, point):
        self.mass += point * point
        if self.children:
            self.children[int(point >= (self.low + self.high) / 2)].add(point)
            return
        self.points.append(point)
        if len(self.points) > 2:
            middle = (self.low + self.high) / 2
            self.children = [Cell(self.low, middle), Cell(middle, self.high)]
            for old in self.points:
                self.children[int(old >= middle)].add(old)

    def weight(self):
        total = self.mass
        for child in self.children:
            total += 0.5 * child.weight()
        return total


def cells(x):
    root = Cell(-5.0, 5.0)
    for point in x:
        root.add(point)
    return root.weight()


def _paths(x, i, j, known):
    if i < 0 or j < 0:
        return 1.0
    if (i, j) not in known:
        known[i, j] = x[i] * _paths(x, i - 1, j, known) + x[j] * _paths(x, i, j - 1, known)
    return known[i, j]


def memoised(x):
    return _paths(x, 7, 6 + int(x[0] > 0), {})


def _sorted(items):
    if len(items) <= 1:
        return items
    pivot = items[0]
    return [
        *_sorted([v for v in items[1:] if v < pivot]),
        pivot,
        *_sorted([v for v in items[1:] if v >= pivot]),
    ]


def new_lists(x):
    found = _sorted([v for v in x if v > -9])
    return found[0] + found[1] ** 2 + found[-1] ** 3


def _first_above(x, i, level):
    if i == len(x):
        return None
    return x[i] * i if x[i] > level else _first_above(x, i + 1, level)


def optional(x):
    found = _first_above(x, int(x[0] > 0), 1.0)
    return x[0] if found is None else found


def _spread(queue, x, n):
    if len(queue) < 9:
        queue.append(x[n] * queue[-1])
    total = 0.0
    if n > 0:
        for v in queue:  # the inner call makes it longer
            total += v + (_spread(queue, x, n - 1) if v == queue[0] else 0.0)
    return total


def walked_while_it_grows(x):
    return _spread([x[0]], x, 3 + int(x[1] > 0))


class Counter:
    def __init__(self):
        self.visits, self.total = 0, 0.0


def _backtrack(x, chosen, counter):
    counter.visits += 1
    counter.total += sum(chosen)
    for v in x[:4]:
        if len(chosen) < 3 and (not chosen or v > chosen[-1]):
            chosen.append(v)
            _backtrack(x, chosen, counter)
            chosen.pop()


def backtracking(x):
    _backtrack(x, [], counter := Counter())
    return counter.total * counter.visits


OBJECTS = [
    search_tree,
    frozen_tree,
    cells,
    memoised,
    new_lists,
    optional,
    walked_while_it_grows,
    backtracking,
]


@pytest.mark.parametrize("f", [search_tree, optional, backtracking])
def test_objects_and_containers(f, x64):
    with backends.use("scalar"):
        agrees(loopax.kernel(f), rng.normal(size=(6, 8)), rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("f", OBJECTS)
def test_derivatives_through_objects(f, x64):
    with backends.use("scalar"):
        check_derivatives(loopax.kernel(f), rng.normal(size=(4, 8)))


def test_a_recursion_that_data_steers_is_not_inlined_first(monkeypatch):
    bodies, run = [], calls._run_body
    monkeypatch.setattr(calls, "_run_body", lambda f: bodies.append(f) or run(f))
    assert loopax.kernel(fib)(10) == 55
    assert len(bodies) < 8


def test_a_call_that_ends_at_once_needs_no_stack():
    k = loopax.kernel(lambda x, n: (chain(x, n), chain(x, 0)))
    same(k(1.0, 5), (6.0, 1.0))
    assert compiled.compiled(k, 1.0, 5).ops("loop") == 1
