"""Less common parts of Python. Each case is a function of a row of floats and an integer."""

import dataclasses
import enum
import itertools
import math

import jax
import numpy as np
import pytest
from support import backends
from support.oracles import check_derivatives, fails, same

import loopax

ROWS = np.random.default_rng(0).uniform(-1, 1, (5, 6))
COUNTS = np.array([1, 3, 2, 5, 4])


def set_on_the_first_turn(x, n):
    for i in range(n):
        if i == 0:
            level, best = x[0], x[:2]
        else:
            level = (level + x[i]) / 2
            if x[i] > 0:
                best = best * level
    return level * i + best.sum()


def range_by_path(x, n):
    if n > 3:
        steps = range(n - 2)
    elif n > 1:
        steps = range(5, n, -2)
    else:
        steps = range(4)
    return sum(x[i] * i for i in steps) + sum(x[i] for i in reversed(steps))


def dtype_by_path(x, n):
    if n > 2:
        y = np.full(6, n, np.float32)
    else:
        y = x * 2
        y[n] = 1
    y[0] = 0.5
    return y


def size_from_a_loop(x, n):
    size = 1
    while size < len(x):
        size *= 2
    for k in range(3):
        size += k
    out = np.zeros(size)
    out[:6] = x * n
    return out


def plain_helper(v):
    if v > 0:
        return math.sqrt(v)
    return math.exp(v)


def branching_helper(x, n):
    return plain_helper(x[n])


@loopax.kernel
def halves(x):
    if len(x) == 1:
        return x[0]
    return halves(x[: len(x) // 2]) * 0.5 + halves(x[len(x) // 2 :]) ** 2


def recursion(x, n):
    return halves(x) + descend(x, 2)


def descend(x, depth):
    return x[0] if depth == 0 or x[0] > 0.5 else descend(x[1:], depth - 1) * descend(x[2:], depth - 1)


def products(x, n):
    total, y = 0.0, x.copy()
    for i, v, j in itertools.product(range(n), y, range(n - 2, 3)):
        total = total * 0.5 + x[i] * v * j
        y[3] = 0
    for a, b in itertools.product((1, 2.5), repeat=2):
        total = total * a + b
    return total


def walrus(x, n):
    i, total = 0, 0.0
    while i < n and (v := x[i]) > -0.5:
        total += v if (w := v * v) > 0.2 else (w := w + 1)
        total += w
        i += 1
    return total + v + sum([last := z for z in (x[0], x[1])]) + last


class Phase(enum.Enum):
    FLAT = 0.5
    UP = 2
    DOWN = -3


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 4


def next_phase(phase, v):
    match phase:
        case Phase.FLAT | Phase.DOWN if v > 0:
            return Phase.UP
        case Phase.UP:
            return Phase.DOWN
    return phase


def states(x, n):
    phase, level, total = Phase.FLAT, Level.LOW, 0.0
    for v in x:
        phase = next_phase(phase, v)
        if phase is Phase.UP or level is Level.HIGH:
            level = Level.HIGH if phase not in (Phase.DOWN, Phase.FLAT) else Level.LOW
        total += v * phase.value * level.value
        match n, phase:
            case 1 | 2, _:
                continue
            case k, Phase.DOWN:
                total *= k
            case 5, _:
                break
    return total


def shared(x, n):
    total, calls = 0.0, 0

    def add(v):
        nonlocal total, calls
        calls += 1
        if v < -0.5:
            return False
        total += v * calls
        return True

    def twice(v):
        for _ in range(2):
            add(v * total)

    for i in range(n):
        if x[i] > 0.5 or add(x[i]):
            twice(x[i])
    return total + calls


@dataclasses.dataclass
class Body:
    x: float
    v: float


def fields(x, n):
    p = Body(0.0, 1.0)
    q = Body(x[0], 0.0)
    for i in range(n):
        p.v += x[i] - p.x
        if p.v > 1:
            p.x, q.x = q.x, p.x + p.v
    return p.x * p.v + q.x


CASES = [set_on_the_first_turn, range_by_path, dtype_by_path, size_from_a_loop, branching_helper, recursion]
CASES += [products, walrus, states, shared, fields]
KERNELS = [loopax.kernel(case) for case in CASES]


@loopax.kernel
def every_case(x, n):
    return [k(x, n) for k in KERNELS]


@backends.mostly("ptx")
def test_values_and_derivatives(backend, x64):
    check_derivatives(every_case, ROWS, COUNTS)


def test_an_unset_variable_raises_at_run_time(backend):
    k = loopax.kernel(set_on_the_first_turn)
    with fails("UnboundLocalError.*'level'"):
        jax.vmap(k)(ROWS, COUNTS - 1).block_until_ready()


def test_only_the_items_with_an_unset_variable_fail(backend):
    @loopax.kernel(on_error="nan")
    def k(x, n):
        for i in range(4):
            if i == n:
                break
            y = x[i:] if i else x.copy()
            if i == 3:
                del y
        return y[0]

    same(jax.vmap(k, (None, 0))(np.float32([5, 6, 7, 8]), np.arange(5)), np.array([np.nan, 5, 6, 7, np.nan]))


def test_vectorized_callees(x64):
    numba = pytest.importorskip("numba")

    @numba.vectorize(["int32(int32, float64)"])
    def steps(a, b):
        return a * b if b > 0 else a + 100

    k = loopax.kernel(lambda a, x: (steps(a, x), steps(a[0], x[0, 0])))
    args = np.arange(6, dtype=np.int32) * 7, ROWS
    same(k(*args), k.py_func(*args))
