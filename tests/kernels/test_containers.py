"""Lists, dicts, sets, None, generators and linked objects, against plain Python."""

import bisect
import collections
import dataclasses
import enum
import functools
import heapq
import itertools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import backends
from support.oracles import fails, load
from support.programs import running_on

import loopax
from loopax._src.frontend import containers

X = np.array([3.107, 4.613, 2.251, 1.057, 0.553, 6.211, 2.803, 0.157, 5.309])
PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


def weighed(items):
    """A number that tells the items and their order."""
    return sum((k + 1) * item for k, item in enumerate(items))


class Body:
    def __init__(self, mass, position):
        self.mass, self.position, self.velocity = mass, position.copy(), np.zeros(2)

    def push(self, force):
        self.velocity += force / self.mass
        self.position = self.position + 0.1 * self.velocity


class Node:
    left = right = None

    def __init__(self, key):
        self.key = key


@dataclasses.dataclass(frozen=True)
class Cell:
    value: float
    rest: "Cell | None"


class Point(NamedTuple):
    x: float
    y: float


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass(order=True)
class Task:
    level: int
    worth: float = dataclasses.field(compare=False)


# None


def first_above(x, level):
    for v in x:
        if v > level:
            return v


@program
def none_on_one_path(x):
    best = None
    for level in (2.0, 9.0, 5.0):
        if (found := first_above(x, level)) is not None:
            best = found if best is None else max(best, found)
    return best + (first_above(x, 9.0) or 0.5) + (first_above(x, 9.0) == None) + (first_above(x, 1) != 0)  # noqa: E711


@program
def none_or_an_array_or_a_record(x):
    previous, nearest, total = None, None, 0.0
    for i in range(len(x) - 1):
        if previous is not None:
            total += previous @ x[i : i + 2]
        previous = x[i : i + 2] * 2 if x[i] > 1 else None
        if nearest is None or x[i] < nearest.x:
            nearest = Point(x[i], x[i + 1])
    return total + nearest.y


@program
def none_in_a_list(x):
    slots = [None] * 20
    for v in x:
        slots[int(3 * v)] = v
    return weighed(v for v in slots if v is not None) + slots.count(None)


# Lists


def push(stack, value):
    stack.append(value)


@program
def a_list_that_helpers_change(x):
    stack = [0.0]
    same = stack
    for v in x:
        push(stack, v * same[-1] + 1)
        if v < 1:
            same.pop(0)
    return weighed(stack)


@program
def a_short_list_of_mixed_things(x):
    parts = [x[0], x[:3], (x[1], 2)]
    parts[0] = parts[0] * 2
    parts.append(math.sin)
    parts.insert(1, "name")
    del parts[1]
    return parts[0] + parts[1].sum() + parts[2][0] + parts[-1](x[2]) + len(parts)


@program
def a_short_loop_fills_a_list_with_unlike_arrays(x):
    parts = []
    for k in range(1, 4):
        parts.append(x[:k] * k)
    return weighed(np.concatenate(parts))


@program
def slices_of_lists(x):
    items = list(x)
    n = int(x[0])
    items[1:n] = [x[0]]
    del items[::3]
    items += items[n:0:-1]
    items[:2] = items[-2:]
    return weighed([*items, *(items * 2)[::2], 1.0] + [x[1]] * n)


@program
def a_table_of_lists(x):
    table = [[0.0] * (len(x) + 1) for _ in range(20)]
    for i in range(1, 20):
        for j, v in enumerate(x):
            table[i][j + 1] = max(table[i - 1][j] + v, 0.9 * table[i][j])
    return table[-1][-1] + np.array(table).sum()


@program
def rows_that_are_one_list(x):
    rows = [[0.0, 0.0]] * 3
    for v in x:
        rows[int(v) % 3][int(v) % 2] += v
    return weighed(rows[0]) + rows[1][0]


@program
def a_search_of_a_graph(x):
    edges = [[] for _ in x]
    for i, j in itertools.combinations(range(len(x)), 2):
        if abs(x[i] - x[j]) < 1.3:
            edges[i].append(j)
            edges[j].append(i)
    queue, seen = [0], {0}
    for node in queue:
        for other in edges[node]:
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return weighed(x[k] for k in queue) + len(np.concatenate([sorted(row) for row in edges]))


@program
def a_list_of_arrays(x):
    frames = [x]
    while frames[-1].sum() > 1:
        frames.append(0.4 * frames[-1])
    return np.array(frames).sum() + weighed(frames)[1]


@program
def arrays_that_change_in_a_list(x):
    sums = [np.zeros(2) for _ in range(20)]
    for v in x:
        sums[int(v)] += v
        sums[int(v) + 1][0] *= 2
        sums[0] = sums[0] + sums[3]
    return weighed(sums) @ x[:2]


@program
def a_path_of_known_length(x):
    path, u = [], x[:2]
    for v in x:
        u = u * 0.5 + v
        path.append(u)
    first, *_, last = path
    return jnp.sum(jnp.stack(path) ** 2) + first @ last


@program
def sorting(x):
    low, high = sorted([x[1], x[0]])
    by_size = sorted(((int(v) % 3, v) for v in np.tile(x, 3) * np.arange(27)), key=lambda pair: pair[0])
    falling = sorted(x, key=int, reverse=True)
    return (
        low
        - high
        + weighed(v for _, v in by_size)
        + weighed(falling)
        + max(x, key=lambda v: -v)
        + min((x[0], 1), (x[1], 0))[1]
    )


@program
def heaps_and_bisection(x):
    heap, kept = [], []
    for v in x:
        heapq.heappush(heap, Task(int(v) % 3, v))
        bisect.insort(kept, v)
    order = [heapq.heappop(heap).worth for _ in range(5)]
    return weighed(order) + weighed(kept) + bisect.bisect(kept, 2.0) + sum(heapq.nlargest(2, kept))


@program
def members_and_complex_numbers(x):
    marks = []
    for v in x:
        marks.append((Colour.RED if v > 2 else Colour.BLUE, complex(v, 1)))
    return sum(abs(z) for colour, z in marks if colour is Colour.RED)


PRIMES = [n for n in range(2, 600) if all(n % d for d in range(2, n))]
NEIGHBOURS = [[1, 2], [0], [0, 3, 4], [2], []]


@program
def tables_from_outside(x):
    total = sum(x[p % 9] / p for p in PRIMES)
    for v in x:
        total += v * PRIMES[int(10 * v)] + sum(x[k] for k in NEIGHBOURS[int(v) % 5])
    return total + math.comb(int(x[1]) * 10, 20) / math.factorial(int(x[0]) + 12) + math.perm(int(x[0]), 4)


@program
def sums_of_arrays_that_start_at_zero(x):
    forces, total = np.zeros((len(x), 2)), 0.0
    for i in range(len(x)):
        force = 0
        for j in range(len(x)):
            if 0 < abs(x[i] - x[j]) < 0.6:
                force += x[:2] * x[j]
        forces[i] = -force / 2
        total = total + forces[i]
    return (forces**2).sum() + total[1]


@functools.cache
def ways(n, k):
    return 1 if k in (0, n) else ways(n - 1, k - 1) + ways(n - 1, k)


@program
def recursion_with_a_cache(x):
    @functools.cache
    def best(i):
        return 0.0 if i >= 60 else max(best(i + 1), x[i % 9] + best(i + 2))

    return best(int(x[0])) + ways(50, int(x[1]) + 20) / 1e14


# Objects in memory


@program
def bodies(x):
    bodies = [Body(v, x[:2] * v) for v in x if v > 1]
    for _ in range(3):
        for a in bodies:
            for b in bodies:
                if a is not b:
                    a.push(b.position - a.position)
    return weighed(body.position[0] for body in bodies)


@program
def a_search_tree(x):
    root = Node(x[0])
    for v in x[1:]:
        node = root
        while (child := node.left if v < node.key else node.right) is not None:
            node = child
        if v < node.key:
            node.left = Node(v)
        else:
            node.right = Node(v)
    stack, order = [root], []
    while stack:
        order.append((node := stack.pop()).key)
        stack.extend(child for child in (node.left, node.right) if child)
    return weighed(order)


@program
def a_linked_list_that_never_changes(x):
    head, total = None, 0.0
    for v in x:
        head = Cell(v, head)
    while head:
        total, head = 0.5 * total + head.value, head.rest
    return total


@program
def two_names_that_may_be_one_object(x):
    a, b = Node(x[0]), Node(x[1])
    for v in x:
        chosen = a if v > 2 else b
        chosen.key += v * a.key
    return a.key - b.key


@program
def a_pool_for_each_turn(x):
    totals = np.zeros(len(x))
    for i in range(len(x)):
        nodes = [Node(v) for v in x if v > x[i]]
        for node in nodes:
            node.key *= nodes[0].key
        totals[i] = sum(node.key for node in nodes)
    return weighed(totals)


@program
def objects_that_outlive_their_turn(x):
    kept, last = [], None
    for v in x:
        node = Node(v)
        node.left, last = last, node
        if v > 2:
            kept.append(node)
        kept[0].key += node.key + (node.left.key if node.left else 0)
    return kept[0].key


# Dicts, sets and deques


@program
def a_dict_of_names(x):
    state = {"total": 0.0}
    state["count"] = 0
    for v in x:
        state["total"] += v
        if v > 2:
            state["count"] += 1
    for name, value in state.items():
        state[name] = value * 2
    return weighed((state | {"more": x[0]}).values()) + state.pop("count") + len(state)


@program
def a_dict_in_order_of_arrival(x):
    totals = {}
    for k in range(40):
        key = (int(x[k % 9] * k) % 7, k % 2)
        totals[key] = totals.get(key, 0.0) + x[k % 9]
        if k % 3 == 0:
            totals.pop((k % 7, 1), 0.0)
    key, last = totals.popitem()
    return (
        weighed(totals.values())
        + weighed(a for a, _ in totals)
        + key[0] * last
        + totals[max(totals, key=totals.get)]
    )


@program
def groups(x):
    groups, counts = collections.defaultdict(list), collections.Counter(int(v) // 2 for v in x)
    for v in x:
        groups[int(v) % 3].append(v)
    return weighed(key + weighed(group) for key, group in groups.items()) + weighed(
        k * n for k, n in counts.most_common()
    )


@program
def comprehensions_of_dicts_and_sets(x):
    squares = {int(v): v * v for v in x if v > 1}
    odd = {int(v) for v in x} - {0, 2, 4}
    sets = [set() for _ in range(20)]
    for v in x:
        sets[int(v) % 2].update((int(v), 1.0))
    return (
        weighed(squares.values())
        + weighed(sorted(odd & set(squares)))
        + weighed(map(len, sets))
        + {1: 2.0, 3: x[1]}[int(x[0])]
    )


@program
def a_window(x):
    window, total = collections.deque(maxlen=3), 0.0
    for v in x:
        window.append(v) if v > 1 else window.appendleft(v)
        total += max(window) + weighed(window) + np.mean(window)
    return total + window.popleft()


# Generators


def around(i, n):
    for j in (i - 1, i + 1):
        if 0 <= j < n:
            yield j


def halves(v):
    while True:
        yield v
        v /= 2


def flat(x):
    yield x[0]
    yield from (v * v for v in x if v > 3)


@program
def generators(x):
    total = sum(x[i] * x[j] for i in range(len(x)) for j in around(i, len(x)))
    for v in halves(total):
        if v < 1:
            break
        if v > 20:
            continue
        total += v
    else:
        total = 0.0
    kept = (v + 1 for v in flat(x))
    return (
        total
        + weighed(kept)
        + next(v for v in halves(x[1]) if v < 1)
        + weighed(a * b for a, b in zip(x, halves(1.0), strict=False))
    )


@program
def a_return_from_a_generators_loop(x):
    for i in range(len(x)):
        for j in around(i, len(x)):
            if x[j] > 6:
                return x[i] * x[j]
    return 0.0


@program
def the_functions_of_itertools(x):
    rising = itertools.takewhile(lambda v: v < 12, itertools.accumulate(x))
    steps = (b - a for a, b in itertools.pairwise(x))
    some = itertools.islice(itertools.chain(filter(lambda v: v > 2, x), itertools.repeat(x[0])), 1, 9, 2)
    orders = max(weighed(order) for order in itertools.permutations(x[:4]))
    return (
        weighed(rising)
        + weighed(steps)
        + weighed(some)
        + orders
        + functools.reduce(operator.mul, map(abs, flat(x)))
        + math.prod(flat(x))
    )


class Random:
    def __init__(self):
        self.state = 1

    def uniform(self):
        self.state = self.state * 48271 % 2147483647
        return self.state / 2147483647


@program
def a_generator_that_changes_an_object(x):
    random = Random()
    total = sum(v * random.uniform() if v > 1 else 0.0 for v in x)
    return total + weighed([random.uniform() for _ in range(30)])


@program
def zip_takes_one_more_from_the_longer(x):
    random = Random()
    total = weighed(a * b for a, b in zip((random.uniform() for _ in x), x[:4], strict=False))
    return total * random.uniform()


@program
def a_dict_of_arrays_that_change(x):
    sums = {}
    for v in x:
        if int(v) % 3 not in sums:
            sums[int(v) % 3] = np.zeros(2)
        sums[int(v) % 3] += v
    return weighed(sums.values()).sum()


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


# The gradients of these take seconds to compile.
LARGE = [slices_of_lists, a_search_of_a_graph, sorting, heaps_and_bisection, a_pool_for_each_turn, groups]
LARGE += [a_dict_in_order_of_arrival, comprehensions_of_dicts_and_sets, recursion_with_a_cache]


@pytest.mark.parametrize("f", LARGE, ids=lambda f: f.__name__)
@pytest.mark.lengthy
def test_the_value_is_pythons(f):
    np.testing.assert_allclose(loopax.kernel(f)(X), f(X), rtol=1e-10)


@pytest.mark.parametrize(
    "f", [pytest.param(f, marks=[pytest.mark.slow] * (f in LARGE), id=f.__name__) for f in PROGRAMS]
)
def test_a_batch_of_values_and_gradients_is_pythons(f):
    batch = np.stack([X, X * 1.02 + 0.01])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(loopax.kernel(f))))(batch)
    np.testing.assert_allclose(values, [f(x) for x in batch], rtol=1e-10)
    direction = np.cos(np.arange(len(X)))
    differences = [(f(x + 1e-6 * direction) - f(x - 1e-6 * direction)) / 2e-6 for x in batch]
    np.testing.assert_allclose(slopes @ direction, differences, rtol=1e-5)


@backends.mostly("ptx")
def test_on_each_back_end(backend):
    batch = np.stack([X, X[::-1]])
    for f in (a_list_of_arrays, a_search_tree, a_window, none_in_a_list):
        np.testing.assert_allclose(jax.vmap(loopax.kernel(f))(batch), [f(x) for x in batch], rtol=1e-10)


def test_containers_of_fixed_length_are_returned():
    @loopax.kernel
    def f(x):
        sums, table = [], {"b": x[0]}
        for v in x:
            sums.append(v + (sums[-1] if sums else 0.0))
        table["a"] = sums
        return table

    found, expected = jax.jit(f)(X), f.py_func(X)
    assert type(found["a"]) is list
    jax.tree.map(np.testing.assert_allclose, found, expected)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: first_above(x, 9.0) + 1, "TypeError"),
        (lambda x: first_above(x, 9.0), "TypeError"),
        (
            lambda x: (Point(1.0, 2.0) if x[0] < 0 else None).x,
            "AttributeError: 'NoneType' object has no attribute 'x'",
        ),
        (lambda x: {int(v): v for v in x}[7], "KeyError"),
        (lambda x: max(v for v in x if v > 9), "ValueError"),
        (lambda x: collections.deque(v for v in x if v > 9).pop(), "IndexError"),
    ],
)
def test_it_fails_as_python_does(f, message):
    with fails(message):
        jax.block_until_ready(loopax.kernel(f)(X))


def test_a_pool_that_no_turn_hands_on_leaves_the_loop_parallel():
    (report,) = loopax.inspect(loopax.kernel(a_pool_for_each_turn), np.ones(10_000))
    assert not report.loops[0].reason


def test_many_lists_take_no_more_traces_than_one(tmp_path, monkeypatch):
    traces = []
    monkeypatch.setattr(
        containers.pools, "start", lambda cx: traces.append(cx) if not cx.guesses.path else None
    )
    lines = [
        f"a{k} = []\n    for v in x:\n        if v > {k}: a{k}.append(v)\n    s += sum(a{k})"
        for k in range(8)
    ]
    f = load(tmp_path / "user.py", "def f(x):\n    s = 0.0\n    " + "\n    ".join(lines) + "\n    return s").f
    np.testing.assert_allclose(jax.jit(loopax.kernel(f))(X), f(X))
    assert len(traces) == 2


def in_blocks(x):
    y, total = np.zeros(len(x)), 0.0
    for i in range(0, len(x), 4):
        block = x[i : i + 4]
        y[i : i + 4] = block - block.mean()
    for i in range(len(x)):
        total += sum(x[j : j + 2].max() for j in range(i, len(x), 3))
    return y @ x + total


def test_a_short_last_slice_is_cut():
    test_a_batch_of_values_and_gradients_is_pythons(in_blocks)


def test_a_list_whose_length_has_a_small_bound_gets_lanes():
    @loopax.kernel
    def f(x):
        kept = []
        for v in x:
            if v > 1:
                kept.append(v)
        return kept[-1]

    (report,) = loopax.inspect(jax.vmap(f), np.ones((1000, 8), np.float32))
    assert report.lanes > 1 and "grow" not in report.ir.lower()


def test_containers_and_a_choice_of_strings_print_as_in_python(capsys):
    def f(x):
        trend, kept, table = "none", [], {}
        for v in x[:4]:
            trend = "flat" if trend == "up" else "up" if v > 3 else trend
            kept.append([int(v)] if v > 3 else None)
            table[int(v) % 2] = len(kept)
            print(trend + "!", f"{trend:>6}", kept, table, {int(v)} - {4}, collections.deque(table))
        return x

    f(X)
    expected = capsys.readouterr().out
    jax.block_until_ready(loopax.kernel(f)(X))
    jax.effects_barrier()
    assert capsys.readouterr().out == expected


def test_an_object_as_an_argument_is_read_anew_in_each_call():
    body, k = Body(2.0, X[:2]), loopax.kernel(lambda body: body.mass * body.position.sum())
    for _ in range(2):
        np.testing.assert_allclose(k(body), k.py_func(body))
        body.mass += 1
        body.position[0] += 1
    np.testing.assert_allclose(jax.grad(lambda mass: k(Body(mass, X[:2])))(1.0), X[:2].sum())
    made = loopax.kernel(lambda x: Body(x[0], x[:2]))(X)
    assert type(made) is Body and made.mass == X[0]
    with pytest.raises(loopax.KernelError, match="elsewhere"):
        loopax.kernel(lambda body: body.push(X[:2]))(body)
    body.twin = body
    with pytest.raises(loopax.KernelError, match="back to itself"):
        k(body)


def test_a_serial_loop_is_not_blamed_on_a_variable_that_each_turn_sets_first():
    @loopax.kernel
    def f(x):
        y, t = np.zeros(1000), 0.0
        for i in range(1000):
            for j in range(3):
                t = t * 0.5 + j * x[j]
            y[i] = t
        return y

    assert loopax.inspect(f, X)[0].loops[0].reason.startswith("`t` passes")


def test_an_argument_may_decide_on_none_as_a_result_or_an_option():
    k = loopax.kernel(lambda m, flag: (m.sum(0 if flag else None), m[0] if flag else None))
    for flag in (True, False):
        jax.tree.map(np.testing.assert_allclose, k(m := X.reshape(3, 3), flag), k.py_func(m, flag))


@pytest.mark.slow
@pytest.mark.parametrize("f", PROGRAMS, ids=lambda f: f.__name__)
def test_each_program_on_the_cuda_plan(f):
    with running_on("ptx"):
        test_a_batch_of_values_and_gradients_is_pythons(f)


def test_a_function_that_checks_its_arguments():
    @loopax.kernel
    def flips(items, n):
        if not isinstance(n, int) or type(items[0]) is not float or isinstance(items[0], int | str) or n < 0:
            message = f"{n} is no count"
            raise ValueError(message)
        for k in range(n):
            items = items[k::-1] + items[k + 1 :]
        return weighed(items) + np.shape(items)[0]

    items = X[:5].tolist()
    np.testing.assert_allclose(jax.jit(flips)(items, 4), flips.py_func(items, 4))
    with fails("-2 is no count"):
        jax.block_until_ready(flips(items, -2))
    assert loopax.kernel(ways)(30, 15) == math.comb(30, 15)
