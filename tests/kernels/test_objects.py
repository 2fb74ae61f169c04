"""Classes mean what they mean in Python. Each case is a function of a row of floats and an integer."""

import dataclasses
import enum
import functools
import itertools
import math
import operator
import types
from typing import NamedTuple

import jax
import numpy as np
import pytest
from support import backends
from support.oracles import check_derivatives, same

import loopax

ROWS = np.random.default_rng(0).uniform(-1, 1, (5, 6))
COUNTS = np.array([1, 3, 2, 5, 4])


class Random:
    def __init__(self, seed):
        self.state = seed

    def uniform(self):
        self.state = (self.state * 1103515245 + 12345) % 2**31
        return self.state / 2**31


def monte_carlo(x, n):
    random, hits = Random(n), 0
    for _ in range(200):
        if random.uniform() ** 2 + random.uniform() ** 2 < 1:
            hits += 1
    return x[0] * 4 * hits / 200


class Store:
    calls = 0

    def __init__(self, size):
        self.size, self.history = size, np.zeros(3)
        self.reset()

    def reset(self):
        self._level = 0.0

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        self._level = min(value, self.size)

    def fill(self, rain):
        if rain > 0:
            self.calls += 1
        self.level += rain
        self.history += rain
        return self

    @classmethod
    def unit(cls):
        return cls(1.0)

    @staticmethod
    def rate():
        return 0.5


class Leaky(Store):
    def __init__(self, size, leak=0.1):
        super().__init__(size)
        self.leak = leak

    def fill(self, rain):
        super().fill(rain)
        self.history = self.history * (1 - self.leak)
        return self


def methods_and_properties(x, n):
    lake, other = Leaky.unit(), Store(x[0])
    same_lake, pour = lake, other.fill
    for i in range(n):
        same_lake.fill(x[i]).fill(Store.rate())
        pour(lake.level)
    return (
        lake.level * lake.calls + lake.history.sum() + other.level + isinstance(lake, Store) + (lake is other)
    )


@dataclasses.dataclass(slots=True)
class Vec:
    x: float
    y: float

    def __add__(self, other):
        return Vec(self.x + other.x, self.y + other.y) if isinstance(other, Vec) else NotImplemented

    def __radd__(self, zero):
        return self

    def __rmul__(self, k):
        return type(self)(k * self.x, k * self.y)

    def __neg__(self):
        return -1 * self

    def __abs__(self):
        return math.hypot(self.x, self.y)

    def __getitem__(self, k):
        return self.x if k == 0 else self.y

    def __iter__(self):
        return iter((self.x, self.y))

    def __bool__(self):
        return bool(self.x > 0)

    def __lt__(self, other):
        return self.y < other.y


class Turn(NamedTuple):
    c: float
    s: float

    def __matmul__(self, v):
        return np.array([self.c * v[0] - self.s * v[1], self.s * v[0] + self.c * v[1]])

    def __add__(self, other):
        return Turn(self.c + other.c, self.s - other.s)

    def __eq__(self, other):
        return self.c == other.c

    def __len__(self):
        return 7

    def __contains__(self, v):
        return v < self.c


def operators(x, n):
    p = Vec(0.0, 1.0)
    for i in range(n):
        p += x[i] * Vec(p.y, 0.5)
        p = p if p else -p
    a, b = sum([p, Vec(x[0], x[1])])
    turn = Turn(x[0], x[1]) + Turn(x[2], x[3])
    flags = (p > Vec(0.0, 1.0), p == Vec(p.x, p.y), p != -p, turn != Turn(turn.c, 9.0), x[4] in turn)
    return (
        a * b + abs(p) + p[n % 2] + (turn @ x[2:4]).sum() * len(turn) + np.array(flags) @ 2.0 ** np.arange(5)
    )


@dataclasses.dataclass
class Body:
    x: float
    v: float = 0.0
    trail: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    scale: dataclasses.InitVar[float] = 1.0

    def __post_init__(self, scale):
        self.x *= scale

    def __iadd__(self, kick):
        self.v += kick
        return self


@dataclasses.dataclass(frozen=True)
class Pair:
    first: Body
    second: Body

    def __post_init__(self):
        object.__setattr__(self, "gap", self.first.x - self.second.x)


def drift(body, h):
    body.x += h * body.v
    body.trail[0] = body.x


def objects_in_objects(x, n):
    p, q = Body(x[0], scale=2.0), Body(x[1], 1.0)
    both, later = Pair(p, q), functools.partial(drift, q)
    for i in range(n):
        p += x[i]
        for body in (both.first, both.second):
            drift(body, 0.1)
        later(0.2)
    return p.x + q.trail[0] * both.gap + dataclasses.replace(q, v=3.0).x


def nearest(x, n):
    best = Body(9.0)
    for i in range(n):
        if x[i] < -0.8:
            return Body(-1.0, x[i])
        found = Body(x[i])
        found.v = i * 1.0
        if found.x < best.x:
            best = found
    return best


def objects_that_paths_choose(x, n):
    p, q = nearest(x, n), Body(1.0)
    for i in range(n):
        p.x += q.x * x[i]
        p, q = q, p
        if x[i] > 0.5:
            p = Body(p.x, 2.0)
    return p.x + 2 * q.x + p.v


def factory(g, k):
    scale = 1.0
    if k > 0:
        k = 2 * k

    def configure(v):
        nonlocal scale
        scale += v
        return g(v)

    return configure, lambda v: g(v) * scale * k


def closures_that_outlive_their_call(x, n):
    configure, apply = factory(lambda v: v + x[0], x[1])
    _, other = factory(math.sin, 1.0)
    total = 0.0
    for i in range(n):
        total += apply(configure(x[i])) + other(x[i])
    return total


class Shape(enum.Enum):
    DISC, SQUARE = math.pi, 4.0

    def area(self, r):
        return self.value * r * r


def functional(x, n):
    space = types.SimpleNamespace(k=x[0])
    squares = {name: v * v for name, v in (("a", x[0]), ("b", x[1]))}
    pairs = sum(a * b for a, b in itertools.combinations(x[:4], 2))
    total = functools.reduce(lambda s, v: s * 0.5 + v, map(operator.mul, x[:n], x))
    return Shape.DISC.area(space.k) + next(iter(squares.values())) + pairs + total + squares.get("c", x[2])


CASES = [monte_carlo, methods_and_properties, operators, objects_in_objects, objects_that_paths_choose]
CASES += [closures_that_outlive_their_call, functional]
KERNELS = [loopax.kernel(case) for case in CASES]


@loopax.kernel
def every_case(x, n):
    return [k(x, n) for k in KERNELS]


@backends.mostly("simd")
def test_values_and_derivatives(backend, x64):
    check_derivatives(every_case, ROWS, COUNTS)


def test_an_object_costs_what_its_fields_would():
    @loopax.kernel
    def noise(out):
        out = out.copy()
        for i in range(len(out)):
            random = Random(i)
            for _ in range(8):
                out[i] += random.uniform()
        return out

    (report,) = loopax.inspect(noise, np.zeros(100_000, np.float32))
    assert "alloc" not in report.ir and report.loops[0].lanes > 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Totals:
    count: int
    weight: float

    def add(self, v):
        self.count += 1
        self.weight += v


def test_a_pytree_that_has_changed_is_passed_and_returned_as_it_is_now():
    @loopax.kernel
    def f(x, start):
        totals = Totals(start.count, 0.0)
        for v in x:
            totals.add(v)
        return totals, jax.tree.map(lambda z: 2 * z, totals), (totals if x[0] > 0 else start).weight

    args = np.float32([1, 2]), Totals(3, 9.0)
    same(f(*args), f.py_func(*args))
    with pytest.raises(loopax.KernelError, match="may come from elsewhere"):
        loopax.kernel(lambda start: start.add(1.0) or start)(args[1])


class Clock:
    ticks = 0

    @property
    def now(self):
        self.ticks += 1
        return self.ticks


CLOCK = Clock()


def chosen_then_changed(x):
    p, q = Body(1.0), Body(2.0)
    r = p if x[0] > 0 else q
    r.x = 5.0
    return p.x


def kept_from_an_earlier_turn(x):
    p = last = Body(0.0)
    for v in x:
        p.x += v
        total, last = last.x, p
        p = Body(1.0) if v > 0 else p
    return total


def same_one_by_path(x):
    p = Vec(x[0], 0.0)
    return (p if x[0] > 0 else Vec(x[1], 0.0)) is p


@pytest.mark.parametrize(
    "f",
    [
        chosen_then_changed,
        kept_from_an_earlier_turn,
        same_one_by_path,
        lambda x: min(Vec(1.0, 2.0), Vec(2.0, 1.0)).x,
        lambda x: sorted(Turn(v, v) for v in x)[0].c,
        lambda x: sum(CLOCK.ticks + r.uniform() for r in [Random(1)] for _ in range(int(abs(x[0])))),
    ],
)
def test_identity_and_order_are_pythons(f):
    for x in np.float32([[1, 2], [-2, 3], [2, -1]]):
        np.testing.assert_allclose(loopax.kernel(f)(x), f(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x * CLOCK.now, "may come from elsewhere"),
        (lambda x: Vec(1.0, x[0]) - Vec(1.0, 2.0), "__sub__"),
        (lambda x: x * Vec(1.0, 2.0), "__array_ufunc__"),
        (lambda x: np.array(Turn(x[0], x[1])), "__len__"),
    ],
)
def test_what_cannot_be_followed_is_refused(f, words):
    with pytest.raises(loopax.KernelError, match=words):
        jax.eval_shape(loopax.kernel(f), np.float32([1, 2]))
    assert CLOCK.ticks == 0
