"""Helpers that are called many times are compiled once, and mean what they mean in Python."""

import collections
import dataclasses
import sys

import jax
import numpy as np
import pytest
from support import backends, compiled
from support.oracles import agrees, check_derivatives, fails, load, same

import loopax
from loopax._src import frontend, ir

rng = np.random.default_rng(0)
Settings = collections.namedtuple("Settings", "rate shift")
TURNS = tuple((k, (0,) * k) for k in range(14))  # of unlike items, so a `for` over them stays unrolled


def smooth(u, settings):
    v = np.empty(len(u))
    for i in range(len(u)):
        v[i] = u[i] + settings.rate * np.sin(u[i - settings.shift] - u[i])
    total = 0.0
    for i in range(len(v)):
        total = 0.5 * total + v[i]
    return v + 1e-2 * total, total


def in_a_row(x):
    u, first, total = x * 1, None, 0.0
    for k, _ in TURNS:
        u, part = smooth(u, Settings(0.1 * k, k % 3))
        first, total = (u if k == 0 else first), total + part  # it must outlast the later calls
    return u * first + total


def in_branches(x):
    u, w = x * 1, x * x
    for k, _ in TURNS:
        if u[k] > 0:
            u, w = smooth(w, Settings(u[0], 1))[0], u
        u[k] = w[k] * 0.5
    return u + w


def _twice(u, k):
    a, b = smooth(u, Settings(0.3, 1))[0], smooth(u[::-1] * 1, Settings(0.2, 1))[0]
    return (a if a[k] > 0 else b), a


def nested(x):
    u = x * 1
    for k, _ in TURNS:
        u, maybe_the_same = _twice(u, k)
        maybe_the_same[k] = 0.25
    return u


def run_time_lengths(x):
    u = np.append(x, np.full(int(abs(x[0]) * 9), x[1]))
    for k, _ in TURNS:
        u = smooth(u, Settings(0.1 * k, 1))[0]
    return u[:5].sum()


def _bump(u, k):
    for i in range(len(u)):
        u[i] = np.sin(u[i] + u[i - 1]) * 0.9 + u[(i + k) % len(u)] * 0.1
    return u


def changes_its_argument(x):
    u = x * 1
    for k, _ in TURNS:
        _bump(u, k)[k] += 1
    return u


def functions(k, *args):
    return len(list(frontend.trace(k, "k", None, args, {}, (), False).program.body.find(ir.Function)))


CASES = {in_a_row: True, in_branches: True, nested: True, run_time_lengths: True, changes_its_argument: False}


@pytest.mark.parametrize("f", [nested, pytest.param(changes_its_argument, marks=pytest.mark.slow)])
def test_values(f, x64):
    x = rng.normal(size=(3, 70))
    with backends.use("simd"):
        agrees(loopax.kernel(f), x, rtol=1e-10, atol=1e-12)
    assert bool(functions(f, x[0])) == CASES[f]


@backends.mostly("scalar")
@pytest.mark.parametrize("f", [in_a_row, *(pytest.param(f, marks=pytest.mark.slow) for f in [*CASES][1:4])])
def test_derivatives(backend, f, x64):
    check_derivatives(loopax.kernel(f), x := rng.normal(size=(2, 70)))
    assert functions(f, x[0])


@pytest.mark.slow
def test_a_loop_that_calls_one_stays_parallel(x64):
    @loopax.kernel
    def k(rows):
        out = np.empty(rows.shape)
        for i in range(len(rows)):
            out[i] = in_a_row(rows[i])
        return out

    rows = rng.normal(size=(40, 70))
    same(k(rows), k.py_func(rows), 1e-10, 1e-12)
    maps = compiled.compiled(k, rows, lanes=None).schedule.program.body.find(ir.Map)
    assert any(op.static_count == 40 and op.body.has(ir.Loop) for op in maps)


def test_a_failure_names_the_helpers_line():
    @loopax.kernel
    def k(x, far):
        for j, _ in TURNS:
            x = smooth(x * 1, Settings(0.1, far * (j == 13)))[0]
        return x

    with fails(r"index -100 is out of(.|\n)*in smooth"):
        jax.block_until_ready(k(np.ones(70), 100))


def test_an_integer_that_sets_a_shape_stays_static():
    def head(x, n):
        out = np.zeros(70 + n)
        for i in range(70):
            out[i] = x[i] * x[i - 1] + np.sin(x[i - 2]) * n
        return out

    k, x = loopax.kernel(lambda x: [head(x, n) for n, _ in TURNS]), rng.normal(size=70)
    same(k(x), k.py_func(x), 1e-4, 1e-5)


@pytest.mark.slow
def test_calls_that_double_at_each_level(tmp_path, x64):
    levels = (f"def g{k + 1}(s):\n    return g{k}(g{k}(s) + 1) * 0.5\n" for k in range(16))
    module = load(tmp_path / "levels.py", "def g0(s):\n    return np.sin(s)\n" + "".join(levels))
    same(loopax.kernel(module.g16)(0.3), module.g16(0.3), 1e-10)


def test_a_math_routine_is_inlined_only_so_often(x64):
    def chain(x):
        for k, _ in TURNS * 10:
            x = np.exp(-x) + k
        return x

    k = loopax.kernel(chain)
    assert loopax.inspect(k, 0.5)[0].llvm.count('call double @"loopax_exp_f64_shared"') == 12
    same(k(0.5), chain(0.5), 1e-14)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    rate: float
    shift: int = dataclasses.field(metadata={"static": True})


@pytest.mark.slow
def test_records_that_differ_in_a_static_field_share_nothing(x64):
    def f(x):
        for k, _ in TURNS * 2:
            x = smooth(x * 1, Step(0.1 * k, 1 + (k == 13)))[0]
        return x

    x = rng.normal(size=70)
    same(loopax.kernel(f)(x), f(x), 1e-10, 1e-12)
    assert functions(f, x)


def test_an_argument_that_a_helper_ignores_stays_outside():
    extras = (np.array(["a name"]), np.array([2**40]))

    def first(x, extras):
        return x[0]

    assert loopax.kernel(lambda x: first(x, extras))(np.ones(2)) == 1


def test_calls_nest_as_deep_as_the_limit_says(tmp_path):
    levels = (f"def g{k + 1}(s):\n    return 1 + g{k}(s * 1) * 1\n" for k in range(60))
    module, limit = (
        load(tmp_path / "chain.py", "def g0(s):\n    return s\n" + "".join(levels)),
        sys.getrecursionlimit(),
    )
    assert loopax.kernel(module.g60)(0.5) == 60.5
    assert sys.getrecursionlimit() == limit
