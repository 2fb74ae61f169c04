"""How values, functions and errors pass between a kernel and the JAX functions that it calls."""

import dataclasses
import functools
import random
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import loopax

X = np.float32([0.5, -1.5, 2.0])


def kepler(mean, e):
    def step(state):
        change = (state[0] - e * jnp.sin(state[0]) - mean) / (1 - e * jnp.cos(state[0]))
        return state[0] - change, jnp.abs(change)

    return lax.while_loop(lambda state: state[1] > 1e-6, step, (mean, 1.0))[0]


def test_an_existing_while_loop_gains_reverse_mode(backend):
    args = np.float32([0.5, 1, 2]), np.float32([0.3, 0.6, 0.9])
    values, slopes = jax.vmap(jax.value_and_grad(loopax.kernel(kepler)))(*args)
    np.testing.assert_allclose(values, [0.691250, 1.599749, 2.522365], rtol=1e-5)
    np.testing.assert_allclose(slopes, [1.300618, 0.982928, 0.577069], rtol=1e-5)
    assert len(loopax.inspect(jax.vmap(loopax.kernel(kepler)), *args)) == 1


def test_a_mapped_while_loop_leaves_finished_items_alone():
    def solve(mean):
        return jax.vmap(lambda m: lax.while_loop(lambda x: x < 9, lambda x: 2 * x, m))(mean)

    for x in (abs(X), np.linspace(0.1, 12, 20, dtype=np.float32)):
        np.testing.assert_array_equal(loopax.kernel(solve)(x), solve(x))


def test_forces_from_a_potential_stay_in_registers(backend):
    def potential(d):
        r2 = jnp.dot(d, d) + 0.5
        return 1 / r2**3 - 1 / jnp.sqrt(r2)

    @loopax.kernel
    def force(p, q):
        total = np.zeros(3)
        for j in range(len(q)):
            total -= jax.grad(potential)(p - q[j])
        return total

    q = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    expected = -jax.vmap(jax.vmap(jax.grad(potential)))(q[:, None] - q).sum(1)
    np.testing.assert_allclose(jax.vmap(force, (0, None))(q, q), expected, rtol=1e-4, atol=1e-5)
    if backend == "scalar":  # the others store the terms of a sum, or stage rows
        assert "alloc" not in loopax.inspect(force, q[0], q)[0].ir


def test_nested_functions_see_the_latest_values():
    @loopax.kernel
    def f(x, n):
        scale = 1.0

        def energy(y, power=2):
            return scale * jnp.sum(inner(y) ** power)

        def inner(y):
            return y + n

        slope = jax.grad(energy)
        scale = x[0]
        add = functools.partial(lambda a, b: a + b if a > 0 else b, x[0])
        return slope(x), add(1.0), jax.vjp(inner, x)[1](x)[0]

    slope, added, pulled = f(X, 2)
    np.testing.assert_allclose(slope, 2 * X[0] * (X + 2))
    assert added == 1.5 and (pulled == X).all()


def test_dicts_keep_their_order():
    def helper(d):
        return {"z": next(iter(d.values())), "a": 0.0}

    assert loopax.kernel(lambda x: list(helper({"y": x, "b": 0.0}).values()))(2.0) == [2, 0]


def test_closed_over_arrays_and_tracers():
    table = jnp.arange(40.0)

    def outer(w):
        helper = lambda i: table[i] * w  # noqa: E731
        return loopax.kernel(lambda i: helper(i) + helper(i + 100))(3)

    assert jax.value_and_grad(outer)(2.0) == (84, 42)


@pytest.mark.parametrize("n", [3, 30])
def test_results_do_not_alias_locals(n):
    @loopax.kernel
    def f(x):
        a = x.copy()
        same, changed = jnp.asarray(a), a.at[0].set(7)
        a[1] = 9
        return same, changed, a

    x = np.arange(n, dtype=np.float32)
    assert [y[:2].tolist() for y in f(x)] == [[0, 1], [7, 1], [0, 9]]


def test_an_update_is_in_place_only_where_nothing_else_reads():
    def f(x):
        y = x * 2
        before = y[::-1]
        z = lax.fori_loop(0, 30, lambda k, z: z.at[k].set(z[k - 1] + y[k]), y)
        return y.at[0].set(5.0) + before, z.at[1].set(0.0) + z

    x = np.arange(30, dtype=np.float32)
    np.testing.assert_array_equal(loopax.kernel(jax.jit(f))(x), f(jnp.asarray(x)))
    running = jax.jit(lambda x: lax.fori_loop(1, 999, lambda k, z: z.at[k].add(z[k - 1]), x))
    assert loopax.inspect(loopax.kernel(running), np.ones(999))[0].ir.count(" loop(") <= 3


def test_weak_types_and_64_bits():
    @loopax.kernel
    def f(h, x):
        s = 0.0
        for k in range(3):
            s += float(k)
        wide = np.float64(x) + 2.0**-30
        return h * jnp.negative(s), jnp.add(wide, -x), np.diff(np.array([x, wide]))[0]

    half, narrowed, kept = f(np.float16(2), np.float32(1))
    assert (half.dtype, half, narrowed, kept) == (np.float16, -6, 0, 2.0**-30)


def test_kernels_inside_jax_functions_are_inlined():
    @loopax.kernel
    def power(x, n):
        y = 1.0
        for _ in range(n):
            y *= x
        return y

    @loopax.kernel
    def term(i, x):
        return i * x[i]

    def helper(x):
        return (
            jax.vmap(power, (0, None))(x, 3).sum()
            + loopax.grid(term, 3, sum=True)(x)
            + jax.jacfwd(power)(x[0], 2)
        )

    outer = loopax.kernel(lambda x: helper(x))
    for found, expected in zip(jax.value_and_grad(outer)(X), jax.value_and_grad(helper)(X), strict=True):
        np.testing.assert_allclose(found, expected)
    assert len(loopax.inspect(outer, X)) == 1


class Point(NamedTuple):
    x: float
    v: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Spring:
    k: float
    state: Point

    @property
    def energy(self):
        return (self.k * self.state.x**2 + self.state.v**2) / 2

    def pull(self, h):
        return -h * self.k * self.state.x


def test_pytrees_are_arguments_carries_and_results():
    def simulate(spring, options):
        log = {"top": 0.0}
        for _ in range(options["steps"]):
            v = spring.state.v + spring.pull(options["h"])
            spring = dataclasses.replace(spring, state=Point(spring.state.x + options["h"] * v, v))
            log = {"top": max(log["top"], spring.energy)}
        return Spring(spring.k, jax.tree.map(lambda z: z * options["h"], spring.state)), log

    args = Spring(2.0, Point(1.0, 0.0)), {"steps": 9, "h": 0.1}
    found, expected = loopax.kernel(simulate)(*args), simulate(*args)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-5)


def branches(x):
    return x if x[0] > 0 else -x


def writes(x):
    x[0] = 1
    return x


def calls_numpy(x):
    return np.sin(x)


def test_a_helper_that_jax_cannot_trace_is_inlined():
    k = loopax.kernel(lambda x: calls_numpy(branches(writes(x.copy()))))
    np.testing.assert_allclose(k(X), k.py_func(np.array(X)), rtol=1e-6)


def calls_back(x):
    io_callback(print, None, x)
    return x


def spectrum(x):
    return jax.lax.linalg.schur(jnp.outer(x, x))[0]


@pytest.mark.parametrize(
    ("f", "problem", "fix"),
    [
        (lambda x: jax.jit(branches)(x), "`branches` .* branches", "loopax.kernel"),
        (lambda x: jax.jit(writes)(x.copy()), "`writes`", "loopax.kernel"),
        (lambda x: jax.jit(calls_numpy)(x), "`calls_numpy` .* NumPy", "jax.numpy"),
        (lambda x: calls_back(x), "has a side effect", "outside"),
        (lambda x: spectrum(x), "`spectrum` uses the primitive `schur`", "outside the kernel"),
        (lambda x: jnp.zeros(int(x[0])), "`zeros`", "jit|static"),
        (lambda x: x[: int(x[0])], "length of this result", "fixed length"),
        (lambda x: x + np.random.rand(), "`rand`", "jax.random"),
        (lambda x: x + np.random.default_rng(0).normal(), "`default_rng`", "jax.random"),
        (lambda x: x + random.random(), "`random`", "jax.random"),
        (lambda x: x + time.time(), "`time` would run once", "outside"),
        (lambda x: np.unique(x), "length of this result", "size=n"),
        (lambda x: jnp.sin(x).fill(0), "immutable", "copy"),
    ],
)
def test_errors_name_the_function_the_line_and_the_fix(f, problem, fix):
    with pytest.raises(
        loopax.KernelError, match=f"(?s){problem}.*line {f.__code__.co_firstlineno},.*Fix: .*({fix})"
    ):
        jax.jit(loopax.kernel(f))(X)


@pytest.mark.parametrize("draw", [np.random.normal, np.random.default_rng(0).normal], ids=["global", "own"])
@pytest.mark.parametrize("shape", [None, 3])
def test_a_helper_with_hidden_state_is_refused(draw, shape):
    def noisy(x):
        return jnp.sin(x) + draw(size=shape)

    with pytest.raises(loopax.KernelError, match=r"(?s)`noisy` calls `normal`.*jax\.random"):
        loopax.kernel(lambda x: noisy(x))(1.0)
